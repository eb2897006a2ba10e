"""Models that give an input any number of labels."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from kerascov._src.backend import Tensor
from kerascov._src.backend.calling import Call
from kerascov._src.core import losses, rows
from kerascov._src.core.errors import First, InputError, Remedy, row_number
from kerascov._src.problem.frames import refuse_named
from kerascov._src.problem.logits import LogitSource, OutputActivations, Probabilities, find_scores
from kerascov._src.problem.objective import MOST_PARTS, Conditions, Head, Objective, squashed_clearance
from kerascov._src.problem.recipe import declared
from kerascov._src.problem.wrappers import Wrapper

_ALWAYS = 1e6  # the margin of a label that is not known


@dataclass(frozen=True, eq=False)
class MultiLabel(Wrapper):
    """A model with a sigmoid or a logit for each label, which fails on an input when any label is wrong.

    Pass it in place of the model. Labels are rows of 0 and 1, with NaN for one that is not known, which then counts
    nowhere. Its metrics are "f1", over all labels together, and "macro_f1", the labels' mean.

    Args:
        threshold: A label is predicted when its probability is above this: one number, or one for each label. By
            default it is the one that `harden` gave the model, or else 0.5.
        output: The name or position of the output to judge, if the model has several.
        inputs: The input or inputs to change, as for `kc.Classifier`.
        from_logits: Whether the output holds logits rather than probabilities. By default this is inferred.

    Example:
        ```python
        tagger = keras.Sequential([keras.Input((8, 8, 1)), keras.layers.Flatten(), keras.layers.Dense(2, "sigmoid")])
        tags = np.stack([y < 5, y % 2 == 0], axis=1)
        kc.evaluate(kc.tasks.MultiLabel(tagger), x, tags, threat, [kc.attacks.PGD(threat)]).metrics["f1"]
        ```
    """

    model: Any
    threshold: ArrayLike | None = None
    _: KW_ONLY
    output: str | int | None = None
    inputs: str | int | Sequence[str | int] | None = None
    from_logits: bool | None = None
    metric = "f1"

    def __post_init__(self) -> None:
        refuse_named("threshold", self.threshold)
        carried = declared(self.model).threshold_for(self.output)
        values = np.asarray((carried or 0.5) if self.threshold is None else self.threshold)
        if values.dtype.kind != "f" or values.ndim > 1 or not values.size or not ((values > 0) & (values < 1)).all():
            raise InputError(f"threshold is a probability strictly between 0 and 1; got {self.threshold!r}.")
        object.__setattr__(self, "threshold", values.tolist())

    def logit_source(self, output: Tensor, applied: OutputActivations, calls: list[Call], method: str) -> LogitSource:
        source = find_scores(output, applied, calls, self.from_logits)
        if isinstance(source, Probabilities) and source.function == "softmax":
            raise InputError(
                "MultiLabel needs a sigmoid or a logit for each label, but the model's outputs sum to 1, as a "
                "softmax's do.",
                Remedy("Pass such a classifier without kc.tasks.MultiLabel.", "Leave out --task."),
            )
        return source

    def objective(self, head: Head, source: LogitSource, method: str) -> Objective:
        return _Labels(head, np.asarray(self.threshold))


class _Labels(Objective):
    name, metric, ignores_missing = "multi-label", MultiLabel.metric, True

    def __init__(self, head: Head, threshold: np.ndarray) -> None:
        super().__init__(head)
        self.parts = math.prod(head.shape[1:])
        if len(head.shape) > 1 and self.parts != head.shape[-1]:
            raise InputError(
                f"MultiLabel needs one score for each label, but the model's output has shape {head.shape}. "
                "For a score per pixel, use",
                Remedy("kc.tasks.Segmentation.", "--task segmentation."),
            )
        if threshold.size not in (1, self.parts):
            raise InputError(f"threshold has {threshold.size} values, but the model has {self.parts} labels.")
        self._offset, self._shape = np.log(threshold / (1 - threshold)).astype(np.float32), (None, self.parts)

    def _flat(self, logits: Any) -> Any:
        return (np if isinstance(logits, np.ndarray) else ops).reshape(logits, (-1, self.parts))

    def decision(self, logits: Any) -> Any:
        """Positive where a label is predicted."""
        return self._flat(logits) - self._offset

    def _wrong(self, outputs: Tensor, y: Tensor) -> Tensor:
        # In TensorFlow, != forgets the rank of a batch of open size.
        return ops.not_equal(outputs > 0, y > 0.5) & ~ops.isnan(y)

    def fails(self, outputs: Tensor, y: Tensor) -> Tensor:
        return ops.any(self._wrong(outputs, y), axis=1)

    def predicted(self, outputs: np.ndarray) -> np.ndarray:
        return (outputs > 0).astype(np.float32)

    def in_words(self, answer: np.ndarray, names: Sequence[str]) -> str:
        return ", ".join(names[label] for label in np.flatnonzero(answer > 0).tolist()) or "no label"

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The count of wrong labels, and a fraction that grows with the margin of the weakest right one."""
        wrong = self._wrong(outputs, y)
        weakest = ops.amin(ops.where(wrong, 1e30, _leads(outputs, y)), axis=1)
        return ops.sum(ops.cast(wrong, "float32"), axis=1) + 1 / (2 + weakest)

    def doubt(self, outputs: Tensor, y: Tensor) -> Tensor:
        return ops.sigmoid(-self.support(outputs, y))

    def support(self, outputs: Tensor, y: Tensor) -> Tensor:
        return ops.amin(_leads(outputs, y), axis=1)

    def aims(self, outputs: np.ndarray, y: np.ndarray, count: int, measuring: bool = False) -> list[np.ndarray]:
        """Each label, the weakest first."""
        ranked = np.argsort((2 * y - 1) * outputs, axis=1, kind="stable")[:, : max(count, MOST_PARTS * measuring)]
        ranked = np.where(np.isnan(np.take_along_axis(y, ranked, axis=1)), ranked[:, :1], ranked)  # NaN sorts last
        return [np.nan_to_num(1 - 2 * y) * (np.arange(self.parts) == label[:, None]) for label in ranked.T]

    def badness(self, statistics: Any) -> Any:
        return (np if isinstance(statistics, np.ndarray) else ops).tile(statistics[:, self.parts :], (1, 2))

    def training_loss(self, logits: Tensor, given: Tensor) -> Tensor:
        z, y = self._flat(logits), self._flat(ops.cast(given, "float32"))
        known, y = ops.cast(~ops.isnan(y), "float32"), ops.nan_to_num(y)
        return rows.mean(known * (y * ops.softplus(-z) + (1 - y) * ops.softplus(z)))

    def divergence(self, logits: Tensor, other: Tensor) -> Tensor:
        pairs = (ops.stack([ops.zeros_like(z), z], axis=-1) for z in map(self._flat, (logits, other)))
        return rows.mean(losses.divergence(*pairs))

    def conditions(self, y: Tensor) -> Conditions:
        """Each label is on its side of the threshold. One that is not known always holds."""
        y, units = self._flat(y), np.arange(1, self.parts + 1, dtype=np.int32)
        plus, minus = (ops.cast(side, "int32") * units - 1 for side in (y > 0.5, y <= 0.5))
        return Conditions(plus, minus, ops.where(ops.isnan(y), _ALWAYS, (1 - 2 * ops.nan_to_num(y)) * self._offset))

    def clearance(self, conditions: Conditions) -> np.ndarray:
        return squashed_clearance(conditions)

    def _units(self, outputs: np.ndarray) -> np.ndarray:
        return outputs + self._offset

    def bounded_loss(self, margins: Tensor) -> Tensor:
        return rows.mean(ops.softplus(-margins))

    def choices(self, logits: np.ndarray) -> np.ndarray:
        z = self.decision(logits)
        return np.stack([np.zeros_like(z), z], axis=-1)

    def statistics(self, outputs: Tensor, y: Tensor) -> Tensor:
        """For each label its true positives, and then its mistakes."""
        return ops.cast(ops.concatenate([(outputs > 0) & (y > 0.5), self._wrong(outputs, y)], axis=1), "float32")

    @property
    def scoring(self) -> tuple[str, int, float]:
        return "labels", self.parts, 0.5

    def _checked(self, y: np.ndarray, first: First) -> np.ndarray:
        if not self.is_one_per_output(y):
            raise InputError(
                f"MultiLabel needs a 0 or a 1 for each of the model's {self.parts} labels, but the labels have shape "
                f"{y.shape}. If each input has one class,",
                Remedy("pass the model without kc.tasks.MultiLabel.", "leave out --task."),
            )
        y = self._flat(y)
        if len(outside := np.argwhere((y < 0) | (y > 1))):
            raise InputError(
                f"MultiLabel needs labels from 0 to 1, but input {row_number(first, outside[0, 0])} has "
                f"{y[tuple(outside[0])]:g}. For targets that are amounts, use",
                Remedy("kc.tasks.Regression.", "--task regression with a --tolerance."),
            )
        if len(unknown := np.flatnonzero(np.isnan(y).all(axis=1))):
            raise InputError(
                f"Every label of input {row_number(first, unknown[0])} is NaN, so it would pass whatever the model "
                "says. Leave that input out."
            )
        return np.where(np.isnan(y), np.nan, y > 0.5).astype(np.float32)

    def checked_tensor(self, given: Tensor) -> Tensor:
        y = self._flat(ops.cast(given, "float32"))
        return ops.where(ops.isnan(y), y, ops.cast(y > 0.5, "float32"))


def _leads(outputs: Tensor, y: Tensor) -> Tensor:
    """How far each label is from being wrong. An unknown one never is."""
    return ops.where(ops.isnan(y), 1e30, (2 * ops.nan_to_num(y) - 1) * outputs)
