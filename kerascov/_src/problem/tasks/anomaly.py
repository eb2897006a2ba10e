"""Detectors that raise an alarm when a score passes a threshold."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from keras import ops, tree
from scipy import special

from kerascov._src.backend import Tensor
from kerascov._src.backend.calling import Call
from kerascov._src.core import rows
from kerascov._src.core.errors import First, InputError, Remedy, real_number
from kerascov._src.problem.logits import LogitSource, OutputActivations
from kerascov._src.problem.objective import Classification, Conditions, Head, Objective
from kerascov._src.problem.wrappers import Wrapper

_STEEPNESS = 4.0
_FAR = (2, 4)  # deviations


@dataclass(frozen=True, eq=False)
class Anomaly(Wrapper):
    """A detector that calls an input anomalous when its score is above `threshold`. Pass it in place of the model.

    Labels are 0 for normal and 1 for anomalous. It has the metrics of two classes, and beside them "miss_rate", the
    share of anomalies that go unseen, and "false_alarm_rate", the share of normal inputs that raise an alarm.

    Args:
        threshold: In the score's own units.
        score: A function of `(inputs, output)` in `keras.ops`, which gives one number per input that is higher for a
            stranger one. By default it is the mean squared error of reconstruction, or the output itself if the model
            gives one number.
        output: The name or position of the output to judge, if the model has several.
        inputs: The input or inputs to change, as for `kc.Classifier`.

    Example:
        ```python
        autoencoder = keras.Sequential([keras.Input((8, 8, 1)), keras.layers.Conv2D(1, 3, padding="same")])
        detector = kc.tasks.Anomaly(autoencoder, threshold=0.5)
        kc.evaluate(detector, x, y == 9, threat, "quick").metrics["false_alarm_rate"]
        ```
    """

    model: Any
    threshold: float
    score: Callable[[Any, Any], Any] | None = None
    _: KW_ONLY
    output: str | int | None = None
    inputs: str | int | Sequence[str | int] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "threshold", float(real_number("threshold", self.threshold)))
        if self.score is not None and not callable(self.score):
            raise InputError(f"score is a function of (inputs, output), or None; got {self.score!r}.")

    def head(self, x: Any, output: Tensor) -> Tensor:
        output = ops.cast(output, "float32")
        score = self.score(x, output) if self.score else _usual_score(tree.flatten(x), output)
        if not len(getattr(score, "shape", ())) or math.prod(score.shape[1:]) != 1:
            raise InputError(f"score must give one value per input; got shape {tuple(getattr(score, 'shape', ()))}.")
        return ops.reshape(ops.cast(score, "float32"), (-1, 1))

    def logit_source(self, output: Tensor, applied: OutputActivations, calls: list[Call], method: str) -> LogitSource:
        return _Excess("score", threshold=self.threshold)

    def objective(self, head: Head, source: LogitSource, method: str) -> Objective:
        return _Alarms(head, method, self.threshold)


def reconstructs(inputs: list[tuple[int, ...]], output: tuple[int, ...]) -> bool:
    """Whether an output has the shape of the one input, or of that flattened. The shapes are those of one row."""
    first, own = ([side for side in shape if side != 1] for shape in (inputs[0], output))
    return len(inputs) == 1 and own in (first, [math.prod(first)])


def _usual_score(inputs: list[Tensor], output: Tensor) -> Tensor:
    if reconstructs([one.shape[1:] for one in inputs], output.shape[1:]):
        flat = (-1, math.prod(output.shape[1:]))
        return rows.mean(ops.square(ops.reshape(output, flat) - ops.reshape(ops.cast(inputs[0], "float32"), flat)))
    if math.prod(output.shape[1:]) > 1:
        raise InputError(
            f"Anomaly needs a reconstruction of one input, or one score. The model takes "
            f"{', '.join(str(tuple(one.shape[1:])) for one in inputs)} and gives {tuple(output.shape[1:])}.",
            Remedy("Give score=, a function of (inputs, output).", "Save it with a last layer that gives the score."),
        )
    return output


@dataclass(frozen=True)
class _Excess(LogitSource):
    """Logits that part exactly at the threshold, and grow as the logarithm of the score far from it."""

    threshold: float = 0.0

    def checked(self, output: Tensor, applied: OutputActivations) -> tuple[Tensor, Tensor | bool]:
        z = _STEEPNESS * ops.arcsinh((output - self.threshold) / (abs(self.threshold) or 1.0))
        return ops.concatenate([ops.zeros_like(z), z], axis=1), True


class _Alarms(Classification):
    name, class_names, usual_label = "anomaly detection", ("normal", "anomalous"), 0

    def __init__(self, head: Head, method: str, alarm: float) -> None:
        super().__init__(head, None, method)
        self._alarm = alarm

    @property
    def scoring(self) -> tuple[str, int, float]:
        return "alarms", 2, 0.0

    def measured(self, outputs: np.ndarray, y: np.ndarray) -> np.ndarray:
        """In place of a probability, a number from 0 to 1 that ranks even the highest scores."""
        rank = special.expit(outputs[:, 1].astype(np.float64) / _STEEPNESS)
        return np.column_stack([y, self.predicted(outputs), rank])

    def stand_ins(self, values: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, int] | None:
        """Normal inputs moved far, made larger, or drowned in noise. Without any anomaly, silence would be perfect."""
        if y.any():
            return None
        each = (len(values), *[1] * (values.ndim - 1))
        mean, deviation, far = values.mean(axis=0), values.std(axis=0), rng.uniform(*_FAR, each)
        ways = rng.choice([-1, 1], each) * deviation, values - mean, rng.normal(size=values.shape) * deviation / 2
        return (values + far * np.choose(rng.integers(len(ways), size=each), ways)).astype(np.float32), 1

    def conditions(self, y: Tensor) -> Conditions:
        """On the score, in its own units."""
        y = ops.cast(y, "int32")[:, None]
        return Conditions(y - 1, -y, self._alarm * ops.cast(1 - 2 * y, "float32"))

    def clearance(self, conditions: Conditions) -> np.ndarray:
        return rows.rounding(4) * np.abs(conditions.offset) + rows.TINY

    def _units(self, outputs: np.ndarray) -> np.ndarray:
        return self._alarm + (abs(self._alarm) or 1.0) * np.sinh(outputs[:, 1:].astype(np.float64) / _STEEPNESS)

    def _checked(self, y: np.ndarray, first: First) -> np.ndarray:
        if y.size != len(y) or not np.isin(y, (0, 1)).all():
            raise InputError(
                f"Anomaly needs one label for each input, 0 for normal and 1 for anomalous. These have shape {y.shape} "
                f"and run from {y.min():g} to {y.max():g}. For data that is all normal, give zeros."
            )
        return y.ravel().astype(np.int32)
