"""Models that predict numbers."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from kerascov._src.backend import Tensor
from kerascov._src.core import rows
from kerascov._src.core.errors import First, InputError, Remedy
from kerascov._src.core.rows import rounding
from kerascov._src.problem.frames import refuse_named
from kerascov._src.problem.logits import LogitSource
from kerascov._src.problem.objective import MOST_PARTS, Conditions, Head, Objective
from kerascov._src.problem.wrappers import Wrapper

_AWAY = 2  # in place of a sign: whichever way the error points by then


@dataclass(frozen=True, eq=False)
class Regression(Wrapper):
    """A model of one or more numbers, which fails on an input when any error exceeds `tolerance`.

    Pass it in place of the model. Its metrics are "mae", the mean absolute error, "rmse" and "max_error".

    Args:
        tolerance: The largest error that passes, in the units of the outputs: one number, or one for each output.
        output: The name or position of the output to judge, if the model has several.
        inputs: The input or inputs to change, as for `kc.Classifier`.

    Example:
        ```python
        regressor = keras.Sequential([keras.Input((8, 8, 1)), keras.layers.GlobalAveragePooling2D()])
        task = kc.tasks.Regression(regressor, tolerance=0.05)
        kc.evaluate(task, x, x.mean(axis=(1, 2)), threat, [kc.attacks.PGD(threat)]).metrics["mae"]
        ```
    """

    model: Any
    tolerance: ArrayLike
    _: KW_ONLY
    output: str | int | None = None
    inputs: str | int | Sequence[str | int] | None = None
    metric = "mae"

    def __post_init__(self) -> None:
        refuse_named("tolerance", self.tolerance)
        values = np.asarray(self.tolerance)
        if values.dtype.kind not in "iuf" or not values.size or not ((values > 0) & np.isfinite(values)).all():
            raise InputError(f"tolerance is the largest error that passes, a positive number; got {self.tolerance!r}.")
        object.__setattr__(self, "tolerance", values.astype(float).tolist())

    def objective(self, head: Head, source: LogitSource, method: str) -> Objective:
        return _Errors(head, self.tolerance)


def _ways_of(error: np.ndarray) -> list[Any]:
    """The signs with which to raise a mean of errors. Of a few, all can be tried, which is exact on a linear model."""
    if error.shape[1] > 4:
        return [_AWAY, np.where(error < 0, -1, 1), 1, -1]
    return list(itertools.product((1, -1), repeat=error.shape[1])) if error.shape[1] > 1 else []


class _Errors(Objective):
    name, metric, better, columns_apart = "regression", Regression.metric, -1, True

    def __init__(self, head: Head, tolerance: ArrayLike) -> None:
        super().__init__(head)
        self._size, self.overlays_input = math.prod(head.shape[1:]), len(head.shape) > 3
        try:
            self._tolerance = np.broadcast_to(np.float32(tolerance), head.shape[1:] or (1,)).ravel()  # type: ignore[arg-type]
        except ValueError:
            raise InputError(
                f"tolerance has shape {np.shape(tolerance)}, but the model's output has {head.shape}. "
                "Give one number, or one for each output."
            ) from None

    def _errors(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Unlike `abs`, it has a gradient at 0, where an input begins if its own prediction is its label."""
        error = ops.reshape(outputs - y, (-1, self._size))
        return ops.where(error >= 0, error, -error)

    def fails(self, outputs: Tensor, y: Tensor) -> Tensor:
        return ops.any(self._errors(outputs, y) > self._tolerance, axis=1)

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return ops.amax(self._errors(outputs, y) / self._tolerance, axis=1)

    def aims(self, outputs: np.ndarray, y: np.ndarray, count: int, measuring: bool = False) -> list[np.ndarray]:
        """Each output, upwards and downwards."""
        error, units = (outputs - y).reshape(len(y), -1), np.arange(self._size)
        count = 2 * MOST_PARTS if measuring and self._size == self.parts else count
        ranked = np.argsort(np.hstack([-error, error]) / np.tile(self._tolerance, 2), axis=1, kind="stable")[:, :count]
        aims = [np.where(way < self._size, 1, -1)[:, None] * (units == way[:, None] % self._size) for way in ranked.T]
        parts = range(min(self.parts, MOST_PARTS) if self.parts > 1 else 0)
        for group in (units, *(units[part :: self.parts] for part in parts)) if measuring else ():
            for signs in _ways_of(error[:, group]):
                aims.append(np.zeros_like(error))
                aims[-1][:, group] = signs
        return [one.reshape(y.shape).astype(np.float32) for one in aims]

    def aimed(self, outputs: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        away = ops.where(outputs >= y, 1.0, -1.0)
        return super().aimed(outputs, y, ops.where(weights == _AWAY, away, weights))

    def training_loss(self, logits: Tensor, given: Tensor) -> Tensor:
        """The mean squared error, with more weight on an output of less tolerance."""
        weights = self._tolerance.mean() / self._tolerance
        return rows.mean(ops.square(self._errors(logits, self.checked_tensor(given)) * weights))

    def conditions(self, y: Tensor) -> Conditions:
        """Each output is not too low, and then each is not too high."""
        y, units = ops.reshape(y, (-1, self._size)), np.arange(self._size, dtype=np.int32)
        none, offset = np.full_like(units, -1), ops.concatenate([-y + self._tolerance, y + self._tolerance], axis=1)
        zeros = ops.zeros_like(offset, "int32")
        return Conditions(zeros + np.r_[units, none], zeros + np.r_[none, units], offset)

    def clearance(self, conditions: Conditions) -> np.ndarray:
        """The targets and the tolerance were rounded to float32."""
        return rounding(4) * (np.abs(conditions.offset) + 2 * np.tile(self._tolerance, 2))

    def bounded_loss(self, margins: Tensor) -> Tensor:
        errors = -ops.minimum(margins[:, : self._size], margins[:, self._size :]) + self._tolerance
        return rows.mean(ops.square(errors * (self._tolerance.mean() / self._tolerance)))

    def statistics(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The largest error and a count of 1. Then the mean errors: of all outputs, and of each on the last axis. Then
        the mean squared errors likewise.
        """
        errors = self._errors(outputs, y)
        largest = ops.amax(errors, axis=1, keepdims=True)
        errors, columns = ops.reshape(errors, (-1, self._size // self.parts, self.parts)), []
        for each in (ops.mean(errors, axis=1), ops.mean(ops.square(errors), axis=1)):
            columns += [ops.mean(each, axis=1, keepdims=True), each]
        return ops.concatenate([largest, ops.ones_like(largest), *columns], axis=1)

    @property
    def scoring(self) -> tuple[str, int, float]:
        return "errors", self.parts, float(self._tolerance.min())

    def _checked(self, y: np.ndarray, first: First) -> np.ndarray:
        if not self.is_one_per_output(y):
            raise InputError(
                f"Regression needs one target for each output, but the model's output has shape {self._shape} and the "
                f"targets have {y.shape}. If the model classifies,",
                Remedy("pass it without kc.tasks.Regression.", "leave out --task and --tolerance."),
            )
        return super()._checked(y, first)
