"""The rounds of `harden`: which was best, when to stop, and how they run as the epochs of one `fit`."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from kerascov._src.core.context import Advance, RunContext
from kerascov._src.core.cost import Cost
from kerascov._src.train.history import Round
from kerascov._src.train.round_metrics import RoundFigures

_NEARLY = 0.98


@dataclass(eq=False)
class RoundLog:
    """The limits of a run, and its rounds so far. `cut` is why the last one ended early, if it did."""

    run: RunContext
    target: float
    max_clean_drop: float
    max_class_drop: float
    rounds: int
    max_passes: float
    update_cost: Cost
    averaged: bool = False  # the threat's; its worst case may stay at 0 while the model improves
    better: int = 1  # the direction in which a task's first metric improves, which settles ties
    history: list[Round] = field(default_factory=list)
    best_round: int = 0
    best_weights: list[np.ndarray] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    cut: str | None = None
    closing: Cost = field(default_factory=Cost)  # of the work after the last round
    _judging: Cost = field(default_factory=Cost)
    _collapsed: bool = False

    def add(self, figures: RoundFigures, weights: list[np.ndarray], generated: int = 0, selected: int = 0) -> Round:
        shown: dict[str, Any] = figures.shown | {"generated": generated, "selected": selected}
        admissible = not (
            figures.collapsed or self._lost_too_much(shown["clean_accuracy"]) or shown.get("fallen_classes")
        )
        done = Round(len(self.history), **shown, admissible=admissible, cost=self.run.cost)
        if not self.history or (admissible and self._beats_best(done)):
            self.best_round, self.best_weights, self.warnings = done.round, weights, figures.warnings
        self.history.append(done)
        self._judging, self._collapsed = figures.cost, figures.collapsed
        return done

    @property
    def best(self) -> Round:
        return self.history[self.best_round]

    def stop_reason(self) -> str | None:
        last = self.history[-1]
        if self.best.robust_accuracy >= self.target:
            return "target"
        if not last.admissible and last.round:
            if self._lost_too_much(last.clean_accuracy):
                return "clean_accuracy"
            if self._collapsed or not last.fallen_classes:  # a fallen class is being lifted, so the run goes on
                return "collapse"
        return self.cut or ("rounds" if last.round >= self.rounds else self.out_of_budget())

    def out_of_budget(self) -> str | None:
        """Leaves room to judge the round."""
        needed = self.run.cost + self._judging + self.update_cost + self.closing
        if needed.seconds >= self.run.limit:
            return "time_limit"
        return "max_passes" if needed.passes >= self.max_passes else None

    def _beats_best(self, done: Round) -> bool:
        by_class = self.best.robust_gmean is not None  # not for a task, nor in a checkpoint of version 1

        def merit(one: Round) -> list[float]:
            held = one.robust_accuracy if one.certified_accuracy is None else one.certified_accuracy
            lead = one.robust_gmean if by_class else held
            own = [self.better * attacked for _, attacked in one.metrics.values()][: bool(self.best.metrics)]
            return np.nan_to_num(np.array([lead, *[one.static_accuracy] * self.averaged, *own]), nan=-1e300).tolist()

        def overall(one: Round) -> float:
            return one.clean_accuracy + one.robust_accuracy

        # One input of a rare class moves the mean as much as many of the others, so a near tie goes by them all.
        nearly = by_class and merit(done)[0] >= _NEARLY * merit(self.best)[0] and done.certified_accuracy is None
        return merit(done) > merit(self.best) or (nearly and overall(done) > overall(self.best))

    def _lost_too_much(self, clean: float) -> bool:
        return bool(self.history) and self.history[0].clean_accuracy - clean > self.max_clean_drop + 1e-9


class RoundsAsEpochs(keras.callbacks.Callback):
    """Runs each epoch inside `one_round(number)`, so that the user's callbacks see one ordinary run."""

    def __init__(
        self, one_round: Callable[[int], contextlib.AbstractContextManager[None]], log: RoundLog, advance: Advance
    ) -> None:
        super().__init__()
        self._one_round, self._log, self._advance, self._round = one_round, log, advance, contextlib.ExitStack()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._round.enter_context(self._one_round(epoch))

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._log.run.spend(self._log.update_cost)
        self._advance(1)
        if batch + 1 < self.params["steps"] and (reason := self._log.out_of_budget()):
            self._log.cut, self.model.stop_training = reason, True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        trainer = self.model  # on JAX, this also brings the weights back from the training loop
        self._round.close()
        done = None if self._log.cut == "diverged" else self._log.history[-1]
        names: tuple[str, ...] = ("clean_accuracy", "robust_accuracy", "static_accuracy")
        names += ("certified_accuracy",) * (self._log.history[0].certified_accuracy is not None)
        logs.update({f"val_{name}": getattr(done, name, math.nan) for name in names})
        if self._log.history[0].per_class:
            metrics = done.metrics if done else {}
            for name in ("balanced_accuracy", "worst_class_accuracy"):
                logs[f"val_clean_{name}"], logs[f"val_robust_{name}"] = metrics.get(name, (math.nan, math.nan))
        if self._log.stop_reason():
            trainer.stop_training = True
