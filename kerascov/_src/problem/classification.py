"""The objective of a model that gives each input one class."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops
from scipy import special

from kerascov._src.backend import Tensor
from kerascov._src.core import losses
from kerascov._src.core.errors import First, InputError, row_number
from kerascov._src.core.floats import rounding
from kerascov._src.problem.logits import without_classes
from kerascov._src.problem.objective import Conditions, Head, Objective, is_smoothed


class Classification(Objective):
    """`method` names the caller, if it can take no other task."""

    name = "classification"

    def __init__(self, head: Head, threshold: float | None, method: str) -> None:
        super().__init__(head)
        self.classes, self._method = max(2, math.prod(head.shape[1:])), method
        if threshold is not None and self.classes != 2:
            raise InputError(f"threshold= is for two classes, but the model has {self.classes}.")
        self._offset = None if threshold is None else np.array([0, math.log(threshold / (1 - threshold))], np.float32)

    def decision(self, logits: Any) -> Any:
        """Logits shifted so that their argmax is the prediction under the classifier's threshold."""
        return logits if self._offset is None else logits - self._offset

    def fails(self, outputs: Tensor, y: Tensor) -> Tensor:
        return losses.predicted(outputs) != y

    def failed(self, outputs: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self.predicted(outputs) != y

    def predicted(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.argmax(axis=1).astype(np.int32)

    def in_words(self, answer: np.ndarray, names: Sequence[str]) -> str:
        return names[int(answer)]

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return losses.soft_margin(outputs, y)

    def margin(self, outputs: Tensor, y: Tensor) -> Tensor:
        return losses.margin(outputs, y)

    def rivals(self, outputs: np.ndarray, y: np.ndarray, count: int) -> np.ndarray:
        others = np.where(np.arange(self.classes) == y[:, None], -np.inf, outputs)
        best = np.argsort(-others, axis=1, kind="stable")[:, : min(count, self.classes - 1)]
        mask = np.zeros(outputs.shape, "float32")
        np.put_along_axis(mask, best, 1, axis=1)
        return mask

    def doubt(self, outputs: Tensor, y: Tensor) -> Tensor:
        """1 − p(y), from the margin, so that it does not round to 0 on a confident input."""
        return ops.sigmoid(losses.soft_margin(outputs, y))

    def support(self, outputs: Tensor, y: Tensor) -> Tensor:
        return losses.pick(outputs, y)

    def training_loss(self, logits: Tensor, given: Tensor) -> Tensor:
        return -ops.sum(self._probabilities(given) * ops.log_softmax(logits), axis=1)

    def first_order(self, logits: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        margin = losses.soft_margin(logits, y)
        return margin, ops.sigmoid(margin)

    def zero_order(self, logits: np.ndarray, y: np.ndarray) -> np.ndarray:
        logits, own = logits.astype(np.float64), np.arange(self.classes) == y[:, None]
        return np.logaddexp(0, special.logsumexp(np.where(own, -np.inf, logits), axis=1) - logits[own])

    def divergence(self, logits: Tensor, other: Tensor) -> Tensor:
        return losses.divergence(logits, other)

    def choices(self, logits: np.ndarray) -> np.ndarray:
        return logits[:, None]

    def conditions(self, y: Tensor) -> Conditions:
        """The true class against each other. With one unit, class 0 has the logit 0."""
        own, others = ops.cast(y, "int32")[:, None], np.arange(self.classes - 1, dtype=np.int32)
        rivals = others + ops.cast(own <= others, "int32")
        own, first = own + 0 * rivals, self.classes - math.prod(self._shape[1:])
        threshold = 0.0 if self._offset is None else float(self._offset[1])
        return Conditions(own - first, rivals - first, threshold * ops.cast(rivals - own, "float32"))

    def clearance(self, conditions: Conditions) -> np.ndarray:
        """A probability near 0 or 1 may be off by as much as one near a half, which is far more in logits."""
        start = special.expit(-conditions.offset.astype(np.float64))  # where the true class's probability begins to win
        return (
            special.logit(np.minimum(start + rounding(8), 1))
            + conditions.offset
            + rounding(8) * np.abs(conditions.offset)
        )

    def _units(self, outputs: np.ndarray) -> np.ndarray:
        return (outputs if self._offset is None else outputs + self._offset)[:, -math.prod(self._shape[1:]) :]

    def bounded_loss(self, margins: Tensor) -> Tensor:
        return ops.softplus(ops.logsumexp(-margins, axis=1))

    def _checked(self, y: np.ndarray, first: First) -> np.ndarray:
        shape, y = y.shape, y.reshape(len(y), -1)
        if y.shape[1] == self.classes and (y >= 0).all() and np.allclose(y.sum(axis=1), 1, atol=1e-3):
            return self.predicted(y)
        if self.classes == 2 and y.shape[1] == 1 and is_smoothed(y):
            y = np.round(y)
        if y.shape[1] != 1 or (y != np.round(y)).any():
            raise InputError(
                f"Labels must be class numbers or one-hot rows, but these, of shape {shape}, are neither for an "
                f"output of shape {self._shape}. {without_classes(self._method, self._task_like(y))}"
            )
        outside = np.flatnonzero((y < 0) | (y >= self.classes))
        if outside.size:
            advice = f" {without_classes(self._method, 'Regression')}" * (math.prod(self._shape[1:]) == 1)
            raise InputError(
                f"Input {row_number(first, outside[0])} has the label {y[outside[0], 0]:g}, out of range for a model "
                f"with {self.classes} classes. Labels run from 0 to {self.classes - 1}.{advice}"
            )
        return y[:, 0].astype(np.int32)

    def _task_like(self, y: np.ndarray) -> str:
        return "MultiLabel" if y.shape[1] > 1 and is_smoothed(y) else "Regression"

    def checked_tensor(self, given: Tensor) -> Tensor:
        return losses.predicted(self._probabilities(given))

    def _probabilities(self, given: Tensor) -> Tensor:
        if len(given.shape) > 1 and given.shape[-1] == self.classes:
            return ops.reshape(ops.cast(given, "float32"), (-1, self.classes))
        y = ops.reshape(ops.cast(given, "float32"), (-1,))
        if self.classes == 2:
            return ops.stack([1 - y, y], axis=1)
        return ops.one_hot(ops.cast(y, "int32"), self.classes, dtype="float32")
