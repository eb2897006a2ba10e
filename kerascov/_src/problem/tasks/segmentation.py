"""Models that give each pixel a class."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from keras import ops

from kerascov._src.backend import Tensor
from kerascov._src.backend.calling import Call
from kerascov._src.core import losses, rows
from kerascov._src.core.errors import First, InputError, Remedy, real_number, row_number
from kerascov._src.problem.logits import LogitSource, OutputActivations, Probabilities, find_scores
from kerascov._src.problem.objective import Head, Objective
from kerascov._src.problem.wrappers import Wrapper

_IGNORED = -1


@dataclass(frozen=True, eq=False)
class Segmentation(Wrapper):
    """A model with a score per pixel and class, which fails on an image whose mask it matches too poorly.

    Pass it in place of the model. One channel means two classes. Masks hold class numbers, or are one-hot. The metrics
    are "miou", "foreground_iou" without class 0, and "pixel_accuracy", over all pixels.

    A model may also end in a sigmoid for each kind of object, and have masks of 0 and 1 with those same channels. Each
    channel is then marked where its probability is above a half, so that a pixel may have no object, or several.

    Args:
        min_iou: The lowest mean intersection over union (IoU) that passes. An image's mean is over the classes in its
            mask or in the prediction, the background included.
        ignore_class: The number that marks pixels without a label, such as 255.
        output: The name or position of the output to judge, if the model has several.
        inputs: The input or inputs to change, as for `kc.Classifier`.
        from_logits: Whether the output holds logits rather than probabilities. By default this is inferred.

    Example:
        ```python
        segmenter = keras.Sequential([keras.Input((8, 8, 1)), keras.layers.Conv2D(2, 1, activation="softmax")])
        masks = (x[..., 0] > 0.2).astype("int32")
        kc.evaluate(kc.tasks.Segmentation(segmenter), x, masks, threat, [kc.attacks.PGD(threat)]).metrics["miou"]
        ```
    """

    model: Any
    min_iou: float = 0.5
    _: KW_ONLY
    ignore_class: int | None = None
    output: str | int | None = None
    inputs: str | int | Sequence[str | int] | None = None
    from_logits: bool | None = None
    metric = "miou"

    def __post_init__(self) -> None:
        real_number("min_iou", self.min_iou, 0, 1)
        if not isinstance(self.ignore_class, int | np.integer | None):
            raise InputError(f"ignore_class is a whole number, such as 255; got {self.ignore_class!r}.")

    def logit_source(self, output: Tensor, applied: OutputActivations, calls: list[Call], method: str) -> LogitSource:
        if len(output.shape) < 3:
            raise InputError(
                f"Segmentation needs a score for each pixel, but the model's output has shape "
                f"{(None, *output.shape[1:])}.",
                Remedy(
                    "Pass a classifier as it is, or see kc.tasks.MultiLabel and Regression.",
                    "Leave out --task for a classifier, or give --task multi-label or --task regression.",
                ),
            )
        return find_scores(output, applied, calls, self.from_logits)

    def objective(self, head: Head, source: LogitSource, method: str) -> Objective:
        function = source.function if isinstance(source, Probabilities) else None
        shape = (*head.shape[1:], 1) if len(head.shape) == 3 and function == "sigmoid" else head.shape[1:]
        kind = _Objects if function == "sigmoid" and shape[-1] > 1 else _Masks
        return kind(head, shape, self.min_iou, self.ignore_class, bare_logits=function is None and shape[-1] > 1)


class _Masks(Objective):
    """Outputs are (inputs, pixels, classes), and labels keep the image's shape."""

    name, metric, overlays_input = "segmentation", Segmentation.metric, True

    def __init__(
        self, head: Head, shape: tuple[int, ...], min_iou: float, ignored: int | None, bare_logits: bool
    ) -> None:
        super().__init__(head)
        self._bare_logits, self._has_ignored, self._has_objects = bare_logits, False, False
        self._sides, self._channels, self._min_iou, self._ignored = shape[:-1], shape[-1], min_iou, ignored
        self._pixels, self.parts = math.prod(self._sides), max(2, self._channels)

    def decision(self, logits: Any) -> Any:
        maths = np if isinstance(logits, np.ndarray) else ops
        z = maths.reshape(logits, (-1, self._pixels, self._channels))
        return maths.concatenate([maths.zeros_like(z), z], axis=2) if self._channels == 1 else z

    def _one_hot(self, classes: Tensor) -> Tensor:
        """All 0 for an ignored pixel."""
        return ops.cast(ops.reshape(classes, (-1, self._pixels, 1)) == np.arange(self.parts, dtype="int32"), "float32")

    def _answers(self, outputs: Tensor) -> Tensor:
        return self._one_hot(ops.cast(ops.argmax(outputs, axis=2), "int32"))

    def statistics(self, outputs: Tensor, y: Tensor) -> Tensor:
        """For each class its intersection, then its union, and last the counts of right and of labelled pixels."""
        truth = self._one_hot(y)
        answers = self._answers(outputs) * ops.sum(truth, axis=2, keepdims=True)
        both = ops.sum(truth * answers, axis=1)
        counts = ops.stack([rows.total(both), rows.total(truth)], axis=1)
        return ops.concatenate([both, ops.sum(truth + answers, axis=1) - both, counts], axis=1)

    def _iou(self, outputs: Tensor, y: Tensor) -> Tensor:
        counts = self.statistics(outputs, y)
        both, either = counts[:, : self.parts], counts[:, self.parts : -2]
        present = ops.sum(ops.cast(either > 0, "float32"), axis=1)
        return ops.where(present > 0, ops.sum(both / ops.maximum(either, 1.0), axis=1) / ops.maximum(present, 1.0), 1.0)

    def fails(self, outputs: Tensor, y: Tensor) -> Tensor:
        return self._iou(outputs, y) < self._min_iou

    def predicted(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.argmax(axis=2).astype(np.int32).reshape(-1, *self._sides)

    def in_words(self, answer: np.ndarray, names: Sequence[str]) -> str:
        shares = np.bincount(answer[answer >= 0], minlength=self.parts) / max((answer >= 0).sum(), 1)
        return ", ".join(f"{shares[c]:.0%} {names[c]}" for c in np.argsort(-shares)[:3] if shares[c])

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Cross-entropy on the pixels that are still right. Each class weighs alike, as it does in the mean IoU."""
        truth = self._one_hot(y)
        entropy = -ops.log_softmax(outputs)
        # No right pixel's cross-entropy exceeds that of an even guess, so losing a pixel never lowers the loss.
        entropy = ops.where(self._answers(outputs) > 0, entropy, math.log(self.parts))
        return rows.total(ops.sum(truth * entropy, axis=1) / ops.maximum(ops.sum(truth, axis=1), 1.0))

    def harm(self, outputs: Tensor, y: Tensor) -> Tensor:
        return 1 - self._iou(outputs, y)

    def badness(self, statistics: Any) -> Any:
        """One pixel is added to both sides, so that false alarms count for a class that the mask lacks."""
        iou, right = (statistics[:, : self.parts] + 1) / (statistics[:, self.parts : -2] + 1), statistics[:, -2:-1]
        return -(np if isinstance(statistics, np.ndarray) else ops).concatenate([iou, iou, right, right], axis=1)

    def training_loss(self, logits: Tensor, given: Tensor) -> Tensor:
        truth = self._one_hot(self.checked_tensor(given))
        return -rows.total(truth * ops.log_softmax(self.decision(logits))) / ops.maximum(rows.total(truth), 1.0)

    def divergence(self, logits: Tensor, other: Tensor) -> Tensor:
        return rows.mean(losses.divergence(self.decision(logits), self.decision(other)))

    def choices(self, logits: np.ndarray) -> np.ndarray:
        return self.decision(logits)

    @property
    def scoring(self) -> tuple[str, int, float]:
        return "objects" if isinstance(self, _Objects) else "masks", self.parts, self._min_iou

    def _is_one_hot(self, y: Any) -> bool:
        return tuple(y.shape[1:]) == (*self._sides, self.parts)

    def _checked(self, y: np.ndarray, first: First) -> np.ndarray:
        if self._is_one_hot(y):
            overlap, has_empty = (y.sum(axis=-1) > 1.01).any(), not y.any(axis=-1).all()
            if overlap or (has_empty and self._bare_logits):
                raise InputError(
                    f"These masks {'overlap' if overlap else 'give some pixels no class'}, but the model does not end "
                    "in a sigmoid for each object. If it gives their logits, pass keras.Sequential([model, "
                    "keras.layers.Activation('sigmoid')]). If a pixel has one class, give class numbers, with "
                    "ignore_class= for pixels without a label."
                )
            return np.where(y.any(axis=-1), y.argmax(axis=-1), _IGNORED).astype(np.int32)
        if tuple(y.shape[1:]) not in (self._sides, (*self._sides, 1), (self._pixels,)):
            raise InputError(
                f"The masks have shape {y.shape}, which does not fit the model's output of shape {self._shape}. "
                f"Give class numbers of shape {(len(y), *self._sides)}. The model's classes must be on its last axis."
            )
        y = y.reshape(-1, *self._sides)
        ignored = np.zeros(y.shape, bool) if self._ignored is None else y == self._ignored
        if self.parts == 2 and y.dtype.kind == "f":  # smoothed, or blurred at the edges by resizing
            y = np.where((y >= 0) & (y <= 1), np.round(y), y)
        # Checked labels come back here, so their own mark for an ignored pixel passes.
        bad = ~ignored & ((y < _IGNORED) | (y >= self.parts) | (y != np.round(y) if y.dtype.kind == "f" else False))
        if bad.any():
            raise InputError(
                f"The mask of input {row_number(first, np.argwhere(bad)[0, 0])} holds {y[bad][0]:g}, but the model's "
                f"classes run from 0 to {self.parts - 1}. Renumber the masks, as with masks // 255 if 255 marks "
                "the object. Only if that number marks pixels without a label, give it as",
                Remedy("ignore_class=.", "--ignore-class."),
            )
        y = np.where(ignored, _IGNORED, y.astype(np.int32)).astype(np.int32)
        self._has_ignored |= bool(ignored.any())
        self._has_objects |= bool((y > 0).any())
        return y

    def check_labels_seen(self) -> None:
        if self._has_ignored and not self._has_objects:
            raise InputError(
                f"The masks hold only 0 and the ignored {self._ignored}, so no object is left to find. If that number "
                f"marks the object, divide the masks by it and leave out {Remedy('ignore_class=', '--ignore-class')}."
            )

    def checked_tensor(self, given: Tensor) -> Tensor:
        y = ops.cast(given, "float32")
        if self._is_one_hot(y):
            return ops.where(ops.amax(y, axis=-1) > 0, ops.cast(ops.argmax(y, axis=-1), "int32"), _IGNORED)
        y = ops.reshape(ops.cast(ops.round(y), "int32"), (-1, *self._sides))
        return y if self._ignored is None else ops.where(y == int(self._ignored), _IGNORED, y)


class _Objects(_Masks):
    """A sigmoid for each kind of object. Masks of class numbers still give a pixel one class, that of the highest."""

    def _marked(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """(1 where an object is, 1 where it is not). Both are 0 where the mask is ignored."""
        y = ops.reshape(y, (-1, self._pixels, self.parts))
        return ops.cast(ops.equal(y, 1), "float32"), ops.cast(ops.equal(y, 0), "float32")

    def statistics(self, outputs: Tensor, y: Tensor) -> Tensor:
        if not self._is_one_hot(y):
            return super().statistics(outputs, y)
        truth, absent = self._marked(y)
        answers, labelled = ops.cast(outputs > 0, "float32") * (truth + absent), ops.amax(truth + absent, axis=2)
        both, right = ops.sum(truth * answers, axis=1), 1 - ops.amax(ops.abs(truth - answers), axis=2)
        counts = ops.stack([rows.total(right * labelled), rows.total(labelled)], axis=1)
        return ops.concatenate([both, ops.sum(truth + answers, axis=1) - both, counts], axis=1)

    def predicted(self, outputs: np.ndarray) -> np.ndarray:
        return (outputs > 0).astype(np.int8).reshape(-1, *self._sides, self.parts)

    def in_words(self, answer: np.ndarray, names: Sequence[str]) -> str:
        if answer.shape == self._sides:
            return super().in_words(answer, names)
        shares = (answer > 0).reshape(-1, self.parts).mean(axis=0)
        return ", ".join(f"{shares[c]:.0%} {names[c]}" for c in np.argsort(-shares)[:3] if shares[c]) or "no object"

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """As for classes, with each object and its absence as two."""
        if not self._is_one_hot(y):
            return super().loss(outputs, y)
        truth, absent = self._marked(y)
        entropy = ops.minimum(ops.softplus((1 - 2 * truth) * outputs), math.log(2))
        means = (ops.sum(side * entropy, axis=1) / ops.maximum(ops.sum(side, axis=1), 1.0) for side in (truth, absent))
        return rows.total(sum(means))

    def training_loss(self, logits: Tensor, given: Tensor) -> Tensor:
        if not self._is_one_hot(given):
            return super().training_loss(logits, given)
        z, (truth, absent) = self.decision(logits), self._marked(self.checked_tensor(given))
        return rows.mean(truth * ops.softplus(-z) + absent * ops.softplus(z))

    def divergence(self, logits: Tensor, other: Tensor) -> Tensor:
        pairs = (ops.stack([ops.zeros_like(z), z], axis=-1) for z in map(self.decision, (logits, other)))
        return rows.mean(losses.divergence(*pairs))

    def choices(self, logits: np.ndarray) -> np.ndarray:
        z = logits.reshape(len(logits), -1)
        return np.stack([np.zeros_like(z), z], axis=-1)

    def _checked(self, y: np.ndarray, first: First) -> np.ndarray:
        if not self._is_one_hot(y):
            return super()._checked(y, first)
        ignored = np.isin(y, [_IGNORED, _IGNORED if self._ignored is None else self._ignored])
        if len(outside := np.argwhere(~ignored & ((y < 0) | (y > 1)))):
            raise InputError(
                f"The masks of input {row_number(first, outside[0, 0])} hold {y[tuple(outside[0])]:g}, but a mask for "
                "each object holds 0 and 1. Divide them by it, or give it as ignore_class=."
            )
        return np.where(ignored, _IGNORED, y > 0.5).astype(np.int8)

    def checked_tensor(self, given: Tensor) -> Tensor:
        if not self._is_one_hot(given):
            return super().checked_tensor(given)
        y = ops.cast(given, "float32")
        ignored = (y < 0) if self._ignored is None else (y < 0) | ops.equal(y, float(self._ignored))
        return ops.cast(ops.where(ignored, _IGNORED, ops.cast(y > 0.5, "int32")), "int8")
