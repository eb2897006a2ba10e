"""The rounds of `harden`. They are the epochs of one `fit`, so that callbacks see one ordinary run."""

import dataclasses
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import tree

from kerascov.core.cost import Cost
from kerascov.core.errors import NotFinite
from kerascov.models.checks import keras_model
from kerascov.runtime.progress import Advance
from kerascov.training.checkpoint import Checkpoint
from kerascov.training.history import Round
from kerascov.training.retraining import RoundDataset
from kerascov.training.round_metrics import RoundEvaluator

# Given the model and the round's number: (x, y) to add, how many were generated, and the cost.
CaseGenerator = Callable[[Any, int], tuple[Any, np.ndarray, int, Cost]]


@dataclass(frozen=True)
class Limits:
    target: float
    max_clean_drop: float
    rounds: int
    seconds: float
    passes: float


class Rounds(keras.callbacks.Callback):
    """Generates and selects before each epoch, and judges after it."""

    def __init__(
        self,
        judged: Any,
        batches: RoundDataset,
        supply: CaseGenerator,
        judge: RoundEvaluator,
        limits: Limits,
        update_cost: Cost,
    ) -> None:
        super().__init__()
        self._judged, self._batches, self._supply, self._judge = judged, batches, supply, judge
        self._limits, self._update_cost = limits, update_cost
        self._passes, self._started = judge.cost, time.perf_counter() - judge.cost.seconds
        self._judging, self._counts = Cost(), (0, 0)
        self._cut: str | None = None
        self._file: tuple[Path, dict[str, Any]] | None = None
        self.advance: Advance = lambda _: None
        self.history: list[Round] = []
        self.best_round = 0
        self.best_weights: list[np.ndarray] = []
        self.warnings: list[str] = []

    @property
    def cost(self) -> Cost:
        return dataclasses.replace(self._passes, seconds=time.perf_counter() - self._started)

    def begin(self, trainer: Any, path: Path | None, call: dict[str, Any]) -> None:
        """Judge the model as it was given, or take up a checkpoint."""
        self.set_model(trainer)
        self._file = None if path is None else (path, call)
        if path is None or not path.exists():
            self._record()
            return
        saved = Checkpoint.load(path)
        saved.check_matches(call, path)
        for variables, values in zip(self._variables(), (saved.variables, saved.optimizer), strict=True):
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)
        self._batches.cases = tree.pack_sequence_as(self._batches.cases, saved.cases)
        self.history, self.best_round = saved.history, saved.best_round
        self.best_weights, self.warnings = saved.best_weights, saved.warnings
        self._passes = saved.history[-1].cost
        self._started = time.perf_counter() - self._passes.seconds

    def stop_reason(self) -> str | None:
        last, limits = self.history[-1], self._limits
        if self.history[self.best_round].robust_accuracy >= limits.target:
            return "target"
        if not last.admissible and last.round:
            return "clean_accuracy" if self._lost_too_much(last.clean_accuracy) else "collapse"
        return self._cut or ("rounds" if last.round >= limits.rounds else self._out_of_budget())

    def _out_of_budget(self) -> str | None:
        """Leaves room to judge the round."""
        needed = self.cost + self._judging + self._update_cost
        if needed.seconds >= self._limits.seconds:
            return "time_limit"
        return "max_passes" if needed.passes >= self._limits.passes else None

    def _lost_too_much(self, clean: float) -> bool:
        return bool(self.history) and self.history[0].clean_accuracy - clean > self._limits.max_clean_drop + 1e-9

    def _variables(self) -> tuple[list[Any], list[Any]]:
        remembered = [self.model._perturbations.variable] if self.model._perturbations else []
        return [*self.model.model.variables, *remembered], self.model.optimizer.variables

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        x, y, generated, cost = self._supply(self._judged, epoch)
        self._batches.add(x, y)
        self._batches.start_round(epoch)
        self._passes, self._counts = self._passes + cost, (generated, len(y))

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._passes += self._update_cost
        self.advance(1)
        if batch + 1 < len(self._batches) and (reason := self._out_of_budget()):
            self._cut, self.model.stop_training = reason, True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        trainer = self.model  # on JAX, this also brings the weights back from the training loop
        try:
            done = self._record()
        except NotFinite:
            done, self._cut = None, "diverged"
        names = ("clean_accuracy", "robust_accuracy", "static_accuracy")
        logs.update({f"val_{name}": getattr(done, name, math.nan) for name in names})
        if self.stop_reason():
            trainer.stop_training = True

    def _record(self) -> Round:
        figures, collapsed, doubts, self._judging = self._judge(self._judged)
        self._passes += self._judging
        done = Round(
            round=len(self.history),
            **figures,
            generated=self._counts[0],
            selected=self._counts[1],
            admissible=not collapsed and not self._lost_too_much(figures["clean_accuracy"]),
            cost=self.cost,
        )
        best = self.history[self.best_round].robust_accuracy if self.history else -math.inf
        if not self.history or (done.admissible and done.robust_accuracy > np.nan_to_num(best, nan=-1)):
            self.best_round, self.best_weights, self.warnings = (
                done.round,
                keras_model(self._judged).get_weights(),
                doubts,
            )
        self.history.append(done)
        if self._file is not None and not self._cut:
            path, call = self._file
            variables, optimizer = ([variable.numpy() for variable in group] for group in self._variables())
            cases = tree.flatten(self._batches.cases)
            Checkpoint(
                call, self.history, self.best_round, self.warnings, variables, optimizer, self.best_weights, cases
            ).save(path)
        return done
