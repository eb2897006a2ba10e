"""Validation accuracy by class, in the logs of adversarial training."""

from typing import Any

import keras
from keras import ops

from kerascov._src.backend import Tensor
from kerascov._src.core.classes import gmean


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
