"""Guards on a model's inputs, on its activations and on its confidence."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kerascov._src.backend import Tensor
from kerascov._src.backend.adapted import Tokens
from kerascov._src.core.errors import InputError, one_of, whole_number
from kerascov._src.problem import data
from kerascov._src.problem.threats.space import InputSpace, array_bounds, check_bounds, space_config
from kerascov._src.serve.layers.guard import (
    HIGHEST_SCORE,
    Guard,
    by_channel,
    calibrate,
    channels_of,
    check_enough,
    halves,
    in_batches,
    neurons,
)

# A learnt range may be passed by this share of its width; stated bounds only by rounding.
_RANGE_SLACK, _BOUNDS_SLACK = 0.05, 1e-4
_TAIL = 0.005
_LEAST_CONTRAST = 1e-3  # of the range, so that a blank image has a finite logarithm
_MOST_FEATURES = 512
_SHRINKAGE = 1e-3


def _width(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Of each range. A feature that never moved takes its size from its value."""
    return np.where(high > low, high - low, np.maximum(np.abs(high), 1))


@keras.saving.register_keras_serializable(package="kerascov")
class InputGuard(Guard):
    """Rejects rows that are not finite, leave the range of a channel, or have an unusual brightness or contrast.

    The columns of a table count as channels. One that had empty cells in the clean inputs may have them.
    The layer returns "accepted", "reason" and "score" for each row.

    Args:
        space: A `kc.InputSpace` whose bounds are the range. Without one, `adapt` learns the range.
        data_format: "channels_last" or "channels_first"; by default that of `space`.
        fills: For each channel, the value that its empty cells are judged as, or None. `adapt` learns them.

    Example:
        ```python
        guard = kc.layers.InputGuard().adapt(x_train)
        print(guard(255 * x)["accepted"])  # a client forgot to scale its pixels
        ```
    """

    _checks = (("input_range", 1, _RANGE_SLACK), ("input_statistics", 4, 0.5))

    def __init__(
        self,
        false_alarm_rate: float = 0.01,
        *,
        space: InputSpace | dict[str, Any] | None = None,
        data_format: str | None = None,
        fills: Sequence[float | None] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(false_alarm_rate, **kwargs)
        self.fills = fills and tuple(fills)
        self.space = InputSpace(**space) if isinstance(space, dict) else space
        if not isinstance(self.space, InputSpace | None):
            raise InputError(f"space must be a kc.InputSpace; got {space!r}.")
        stated = data_format or (self.space.data_format if self.space else "channels_last")
        self.data_format = one_of("data_format", stated, ("channels_last", "channels_first"))

    def build(self, shape: Any) -> None:
        self._channels = channels_of(shape[:2] if self.data_format == "channels_first" else shape)
        self._is_table = len(shape) <= 2
        self._range = self._statistic("range", 4, self._channels)  # low, high, 1 / width, and 1 / tolerance
        self._typical = self._statistic("typical", 3, self._channels * (1 if self._is_table else 2) + 1)

    def adapt(self, x: Any) -> "InputGuard":
        """Learn from clean inputs: arrays, or a batched dataset."""
        x = self._rows(x)
        check_enough(len(x), self.false_alarm_rate, 0.5)
        fitting, held_out = halves(len(x))
        self._fit(x[fitting], x[held_out])
        self._check_bounds(x)
        calibrate([self], [x[held_out]], self.false_alarm_rate)
        return self

    def get_config(self) -> dict[str, Any]:
        space = self.space and space_config(self.space)
        return {**super().get_config(), "space": space, "data_format": self.data_format, "fills": self.fills}

    def _check_bounds(self, x: np.ndarray) -> None:
        if self.space is not None:
            check_bounds(self.space, x)

    def _fit(self, x: np.ndarray, held_out: np.ndarray) -> None:
        self._build_for(x.shape)
        self.fills = None
        self._grouped(ops.convert_to_tensor(x[:1]))
        axis = 1 if self.data_format == "channels_first" else x.ndim - 1
        others = tuple(other for other in range(x.ndim) if other != axis or not axis)
        if np.any(has_gaps := np.reshape(np.isnan(x).any(others) | np.isnan(held_out).any(others), -1)):
            usual = np.ma.median(np.ma.masked_invalid(x), others, keepdims=True).filled(0)
            self.fills = tuple(float(one) if gaps else None for one, gaps in zip(usual.flat, has_gaps, strict=True))
            x = np.where(np.isnan(x), usual, x).astype(np.float32)
        low, high = (np.reshape(end, -1) for end in (x.min(others), x.max(others)))
        stated = np.zeros(self._channels, bool)
        if self.space is not None:
            lowest, highest = (end[None] for end in array_bounds(self.space, x.shape[1:]))
            lowest, highest = lowest.min(others), highest.max(others)
            low, high = np.where(np.isfinite(lowest), lowest, low), np.where(np.isfinite(highest), highest, high)
            stated = np.isfinite(highest - lowest)
        unit = 1 / _width(low, high)
        strictness = np.where(stated, _RANGE_SLACK / _BOUNDS_SLACK, 1)
        self._range.assign(np.array([low, high, unit, unit * strictness], "float32"))
        below, middle, above = np.quantile(
            in_batches(lambda rows: self._describe(rows)[1], x), (_TAIL, 0.5, 1 - _TAIL), 0
        )
        # A statistic that hardly varies, such as the contrast of MNIST, must not make a small change look vast.
        least = np.where(np.arange(len(middle)) < self._channels, 0.02, 0.2)
        scales = 1 / np.maximum(above - middle, least), -1 / np.maximum(middle - below, least)
        self._typical.assign(np.array([middle, *scales], "float32"))

    def _grouped(self, x: Tensor) -> Tensor:
        x = ops.moveaxis(x, 1, -1) if self.data_format == "channels_first" and len(x.shape) > 2 else x
        x = by_channel(x, self._channels, self.name)
        return ops.where(ops.isnan(x), np.array(self.fills, "float32"), x) if self.fills else x  # None becomes NaN

    def _describe(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """How far each row leaves the range; and its channels' means and log deviations, and its log span."""
        low, high, unit, strictness = ops.unstack(ops.convert_to_tensor(self._range))
        # Reductions are fast along the last axis.
        values = ops.transpose(self._grouped(x), (0, 2, 1))
        lowest, highest, mean = ops.amin(values, axis=2), ops.amax(values, axis=2), ops.mean(values, axis=2)
        # Whether a maximum keeps NaN depends on the kernel; a mean always does, and turns infinity into it here.
        excess = ops.amax(ops.maximum(highest - high, low - lowest) * strictness, axis=1, keepdims=True)
        excess += ops.sum(mean, axis=1, keepdims=True) * 0
        spreads = ops.amax((highest - low) * unit, 1, keepdims=True) - ops.amin((lowest - low) * unit, 1, keepdims=True)
        if not self._is_table:
            deviation = ops.sqrt(ops.mean(ops.square(values - mean[:, :, None]), axis=2))
            spreads = ops.concatenate([deviation * unit, spreads], axis=1)
        return excess, ops.concatenate([mean * unit, ops.log(spreads + _LEAST_CONTRAST)], axis=1)

    def _measure(self, x: Tensor) -> Tensor:
        excess, features = self._describe(x)
        middle, up, down = ops.unstack(ops.convert_to_tensor(self._typical))
        offset = features - middle
        return ops.concatenate([excess, ops.amax(ops.maximum(offset * up, offset * down), 1, keepdims=True)], axis=1)


@keras.saving.register_keras_serializable(package="kerascov")
class ActivationGuard(Guard):
    """Rejects rows whose neurons leave their training ranges, or lie far from every class (Mahalanobis surprise).

    It takes a layer's output, channels last, and returns "accepted", "reason" and "score" for each row. The classes
    share one covariance, over the 512 most variable neurons at most.

    Args:
        classes: How many classes `adapt` will be given. Needed only if the layer is built before that.

    Example:
        ```python
        hidden = keras.Model(model.inputs[0], model.layers[1].output)
        guard = kc.layers.ActivationGuard().adapt(hidden(x_train))
        print(guard(hidden(x))["accepted"])
        ```
    """

    _checks = (("activation_range", 1, _RANGE_SLACK), ("surprise", 3, 1e-3))

    def __init__(self, false_alarm_rate: float = 0.01, *, classes: int = 1, **kwargs: Any) -> None:
        super().__init__(false_alarm_rate, **kwargs)
        self.classes = whole_number("classes", classes)

    def build(self, shape: Any) -> None:
        self._channels = channels_of(shape)
        kept = min(self._channels, _MOST_FEATURES)
        self._range = self._statistic("range", 2, self._channels)  # the middle, and 1 / width
        self._kept = self.add_weight(shape=(kept,), initializer="zeros", trainable=False, name="kept")
        self._whitening = self._statistic("whitening", kept, kept)
        self._centres = self._statistic("centres", self.classes, kept)

    def adapt(self, activations: Any, classes: Any = None) -> "ActivationGuard":
        """Learn from the activations of clean inputs, and the classes predicted for them."""
        values = self._rows(activations)
        labels = np.zeros(len(values), int) if classes is None else np.ravel(data.as_arrays(classes))
        if len(labels) != len(values) or labels.dtype.kind not in "iu" or labels.min() < 0:
            raise InputError(f"classes must hold one class number for each of the {len(values):,} rows.")
        if self.built and labels.max() >= self.classes:
            raise InputError(
                f"{self.name!r} was built for {self.classes} class(es). Make it with classes={labels.max() + 1}."
            )
        check_enough(len(values), self.false_alarm_rate, 0.5)
        self.classes = max(self.classes, int(labels.max()) + 1)
        fitting, held_out = halves(len(values))
        self._fit(values[fitting], labels[fitting])
        calibrate([self], [values[held_out]], self.false_alarm_rate)
        return self

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "classes": self.classes}

    def _fit(self, values: np.ndarray, labels: np.ndarray) -> None:
        self._build_for(values.shape)
        values = in_batches(lambda rows: neurons(rows, self._channels, self.name), values).astype(np.float64)
        low, high = values.min(axis=0), values.max(axis=0)
        # A dead neuron has no range of its own to be judged by.
        width = np.maximum(high - low, 0.5 * np.mean(_width(low, high)))
        self._range.assign(np.array([(low + high) / 2, 1 / width], "float32"))
        kept = np.sort(np.argsort(-values.var(axis=0), kind="stable")[:_MOST_FEATURES])
        values = ((values - (low + high) / 2) / width)[:, kept]
        seen = set(labels.tolist())
        # A class that never came up borrows the centre of one that did.
        centres = np.array([values[labels == (c if c in seen else min(seen))].mean(0) for c in range(self.classes)])
        spread = values - centres[labels]
        variances, axes = np.linalg.eigh(spread.T @ spread / len(values))
        whitening = axes / np.sqrt(np.maximum(variances, 0) + _SHRINKAGE * variances.mean() + 1e-8)
        self._kept.assign(kept.astype("float32"))
        self._whitening.assign(whitening.astype("float32"))
        self._centres.assign((centres @ whitening).astype("float32"))

    def _measure(self, x: Tensor) -> Tensor:
        middle, unit = ops.unstack(ops.convert_to_tensor(self._range))
        values = (neurons(x, self._channels, self.name) - middle) * unit
        excess = ops.amax(ops.abs(values), axis=1) - 0.5 + ops.sum(values, axis=1) * 0
        if self._channels > _MOST_FEATURES:
            values = ops.take(values, ops.cast(self._kept, "int32"), axis=1)
        white, centres = ops.matmul(values, self._whitening), ops.convert_to_tensor(self._centres)
        nearest = ops.amin(ops.sum(centres * centres, axis=1) - 2 * ops.matmul(white, ops.transpose(centres)), axis=1)
        return ops.stack([excess, ops.sqrt(ops.abs(nearest + ops.sum(white * white, axis=1)))], axis=1)


@keras.saving.register_keras_serializable(package="kerascov")
class ConfidenceGuard(Guard):
    """Rejects the rows that a classifier is least sure of, by DeepGini: 1 − Σ p².

    It takes the classifier's output, and returns "accepted", "reason" and "score" for each row.

    Args:
        from_logits: Whether the output is logits. One unit counts as two classes.

    Example:
        ```python
        guard = kc.layers.ConfidenceGuard(0.05).adapt(model(x_val))
        print(guard(model(x))["accepted"])
        ```
    """

    _checks = (("low_confidence", 1, 1e-4),)

    def __init__(self, false_alarm_rate: float = 0.01, *, from_logits: bool = False, **kwargs: Any) -> None:
        super().__init__(false_alarm_rate, **kwargs)
        self.from_logits = bool(from_logits)
        self.built = True

    def adapt(self, outputs: Any) -> "ConfidenceGuard":
        """Learn from the outputs for clean inputs that the model was not trained on."""
        outputs = self._rows(outputs)
        if outputs.ndim > 2:
            raise InputError(f"ConfidenceGuard takes one score per class; got shape {outputs.shape}.")
        sums_to_one = outputs[0].size == 1 or np.allclose(outputs.sum(axis=1), 1, atol=1e-2)
        if not self.from_logits and not (sums_to_one and 0 <= outputs.min() <= outputs.max() <= 1):
            raise InputError(
                "These outputs are not probabilities. Make the guard with from_logits=True. If the model gives no "
                "single class, ConfidenceGuard has no meaning for it: use InputGuard and ActivationGuard."
            )
        check_enough(len(outputs), self.false_alarm_rate)
        calibrate([self], [outputs], self.false_alarm_rate)
        return self

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "from_logits": self.from_logits}

    def _measure(self, x: Tensor) -> Tensor:
        x = ops.cast(x if len(x.shape) > 1 else x[:, None], "float32")
        if x.shape[1] == 1:
            p = ops.sigmoid(x) if self.from_logits else x
            return 2 * p * (1 - p)
        p = ops.softmax(x) if self.from_logits else x
        return 1 - ops.sum(p * p, axis=1, keepdims=True)


# Counted as known text, so that of two messages with no known word, the longer is the stranger.
_ASSUMED_BYTES = 0.5
_FLOOR = 1e-3


@keras.saving.register_keras_serializable(package="kerascov")
class VocabularyGuard(Guard):
    """Each lookup has a limit of its own, since a new postcode may be usual where a new housing type is not.

    Args:
        lookups: Their positions among the model's lookup layers.
        texts: Those of them that belong to a `TextVectorization`.
    """

    def __init__(
        self, false_alarm_rate: float = 0.01, *, lookups: Sequence[int], texts: Sequence[int], **kwargs: Any
    ) -> None:
        # Some clean messages are one misspelt word, and the limit must get past those to catch a short encoded one.
        checks = [("unknown_tokens", 15 if position in texts else 5, _FLOOR) for position in lookups]
        checks += [("empty_text", 5, _FLOOR)] * len(texts)
        super().__init__(false_alarm_rate, checks=checks, **kwargs)
        self.lookups, self.texts, self.built = tuple(lookups), tuple(texts), True

    def statistics(self, tokens: Mapping[int, Tokens]) -> Tensor:
        """What this guard is called with: the unknown share of each lookup, and whether each text is empty."""
        counts = [tokens[position] for position in self.lookups]
        shares = [c.unknown * (not c.replaced) / ops.maximum(c.total + _ASSUMED_BYTES * c.is_text, 1) for c in counts]
        return ops.stack(shares + [ops.cast(tokens[position].total == 0, "float32") for position in self.texts], 1)

    def replaced(self, tokens: Mapping[int, Tokens]) -> list[Tensor]:
        """Columns of scores. No limit may pass a row whose prediction is that of another token."""
        counts = [tokens[position] for position in self.lookups]
        return [ops.where(c.unknown[:, None] > 0, HIGHEST_SCORE, 0.0) for c in counts if c.replaced]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "lookups": list(self.lookups), "texts": list(self.texts)}

    def _measure(self, x: Tensor) -> Tensor:
        return x
