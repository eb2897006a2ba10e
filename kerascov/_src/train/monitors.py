"""Watches adversarial training for its known failures, and keeps its best epoch."""

import contextlib
from typing import Any

import keras
import numpy as np
from keras import ops

from kerascov._src.backend import Tensor
from kerascov._src.core.context import RunContext
from kerascov._src.core.errors import NotFinite, warn
from kerascov._src.core.statistics import gmean
from kerascov._src.problem import data
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.base import check_threat
from kerascov._src.search.attacks.pgd import PGD
from kerascov._src.search.attacks.searches import RandomDraws
from kerascov._src.train.callbacks.periodic import averaged_updates, averages_in


def held_as(method: str) -> str:
    """What the logs call an input that holds."""
    return "certified" if method == "certified" else "adversarial"


class ClassCounts(keras.metrics.Metric):
    """The inputs of each class, those that are right, and those that hold. It adds nothing to `evaluate`'s list."""

    def __init__(self, classes: int) -> None:
        super().__init__(name="class_counts", dtype="float32")
        self.classes, self.counts = classes, self.add_variable((classes, 3), "zeros")

    def update_state(self, labels: Tensor, right: Tensor, holds: Tensor) -> None:
        rows = ops.stack([ops.ones_like(right), right, holds], axis=1)
        self.counts.assign_add(ops.segment_sum(rows, labels, self.classes))

    def result(self) -> dict[str, Tensor]:
        return {}


class ClassLogs(keras.callbacks.Callback):
    def __init__(self, metric: ClassCounts) -> None:
        super().__init__()
        self._metric = metric

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        held = held_as(self.model.method)  # on JAX, this also brings the counts back from the training loop
        if f"val_{held}_accuracy" in logs:
            counts = ops.convert_to_numpy(self._metric.counts)
            inputs, right, holding = counts[counts[:, 0] > 0].T
            logs["val_clean_worst_class_accuracy"] = float((right / inputs).min())
            logs[f"val_{held}_worst_class_accuracy"] = float((holding / inputs).min())
            logs[f"val_{held}_gmean"] = gmean(holding, inputs)


_CATASTROPHIC_DROP = 0.2
_REMEDIES = {
    "collapse": "predicts one class for every input. Train for longer, so that the budget rises more slowly, or "
    "lower eps or the learning rate.",
    "catastrophic_overfitting": "lost over 20 points of accuracy under PGD in one epoch. Use method='pgd' with "
    "more steps, or lower the learning rate.",
    "diverged": "gives NaN or infinity. Lower the learning rate, or give the optimizer a clipnorm.",
}


def is_one_answer(answers: np.ndarray, labels: np.ndarray) -> bool:
    """Whether a model gives one answer to inputs whose labels differ."""
    return bool((answers == answers[:1]).all() and (labels != labels[:1]).any())


def _as_fit_leaves(trainer: Any) -> contextlib.AbstractContextManager[None]:
    return averages_in(trainer) if averaged_updates(trainer) else contextlib.nullcontext()


class CollapseMonitor(keras.callbacks.Callback):
    def __init__(self, problem: Problem, sample: data.Batch, restore_best: bool, seed: int) -> None:
        super().__init__()
        self._problem, self._sample, self._restore_best, self._seed = problem, sample, restore_best, seed
        threat = check_threat(problem.threat)
        self._attack = PGD(threat, 5, keep="first") if threat.follows_gradients else RandomDraws(threat, 10)

    def on_train_begin(self, logs: Any = None) -> None:
        self.model.stop_reason = None
        self._sound = None
        with contextlib.suppress(NotFinite):
            self._sound = None if self._has_collapsed() else self.model.get_weights()
        self._best: list[np.ndarray] | None = None
        self._best_score = self._accuracy = -1.0
        self._validated_last = False

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        trainer = self.model  # on JAX, this also brings the weights back from the training loop
        trainer.stop_reason = None
        try:
            with _as_fit_leaves(trainer):
                self._judge(trainer, logs)
        except NotFinite:
            trainer.stop_reason = "diverged"  # whether that ends the run is left to TerminateOnNaN

    def _has_collapsed(self) -> bool:
        return is_one_answer(self._problem.predict(self._sample.x), self._sample.y)

    def _judge(self, trainer: Any, logs: Any) -> None:
        if self._has_collapsed():
            trainer.stop_reason = "collapse"
            # A model that never told classes apart may just be starting out.
            trainer.stop_training = self._accuracy >= 0
            return
        found = self._attack.attack_all(self._problem, [self._sample], RunContext(None, self._seed, partial=False))
        accuracy = float(np.mean(~found.success))
        if accuracy < self._accuracy - _CATASTROPHIC_DROP:
            trainer.stop_reason, trainer.stop_training = "catastrophic_overfitting", True
            return
        self._accuracy, self._sound = accuracy, trainer.get_weights()
        held, logs = held_as(trainer.method), logs or {}
        score = logs.get(f"val_{held}_gmean", logs.get(f"val_{held}_accuracy"))
        self._validated_last = score is not None
        if score is not None and self._restore_best and score >= self._best_score:
            self._best, self._best_score = self._sound, score

    def on_train_end(self, logs: Any = None) -> None:
        trainer, weights = self.model, self._best if self._validated_last else None
        if trainer.stop_reason:
            weights = self._best or self._sound
            restored = " The last sound weights were restored." if weights else ""
            warn(f"Adversarial training failed: the model {_REMEDIES[trainer.stop_reason]}{restored}")
        if weights:
            trainer.set_weights(weights)
