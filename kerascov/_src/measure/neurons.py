"""Neuron values: how layer outputs become one row of numbers per input, and views of that row."""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from kerascov._src import backend
from kerascov._src.backend.calling import Call
from kerascov._src.backend.running import consumers, hold_back


@dataclass(frozen=True)
class NeuronLayout:
    """Which neurons are read. They are numbered layer after layer."""

    paths: tuple[str, ...]
    widths: tuple[int, ...]
    kinds: tuple[str, ...]  # class names of the layers
    positions: tuple[int, ...]  # of the layers in the forward pass
    granularity: str

    @property
    def size(self) -> int:
        return sum(self.widths)

    @property
    def slices(self) -> list[slice]:
        ends = itertools.accumulate(self.widths)
        return [slice(end - width, end) for end, width in zip(ends, self.widths, strict=True)]

    @property
    def layer_of(self) -> np.ndarray:
        """The index of each neuron's layer."""
        return np.repeat(np.arange(len(self.widths), dtype="int32"), self.widths)


def neuron_values(tensor: Any, axis: int, granularity: str) -> Any:
    """Turn a float32 layer output into (inputs, neurons). `axis` does not count the batch axis."""
    shape = tuple(tensor.shape)[1:]
    if granularity == "element" or len(shape) <= 1:
        return _flat(tensor)
    axis %= len(shape)
    if axis == len(shape) - 1 and len(shape) > 2 and None not in shape and shape[-1] % 8:
        # Summing whole rows first keeps a CPU's vector units busy when the channels are few.
        positions = int(np.prod(shape[:-1]))
        rows = ops.sum(ops.reshape(tensor, (-1, shape[0], int(np.prod(shape[1:])))), axis=1)
        return ops.sum(ops.reshape(rows, (-1, positions // shape[0], shape[-1])), axis=1) / positions
    others = [other + 1 for other in range(len(shape)) if other != axis]
    if None in shape:
        return ops.mean(tensor, axis=others)
    return ops.sum(tensor, axis=others) / (math.prod(shape) // shape[axis])  # a mean's gradient divides every value


def extremes(tensor: Any) -> tuple[Any, Any]:
    """The least and greatest value per input. A lone scalar gets 0 and 1, which leaves it unscaled."""
    flat = _flat(tensor)
    if flat.shape[1] == 1:
        return ops.zeros_like(flat[:, 0]), ops.ones_like(flat[:, 0])
    return ops.amin(flat, axis=1), ops.amax(flat, axis=1)


def _flat(tensor: Any) -> Any:
    shape = tuple(tensor.shape)[1:]
    if None in shape:
        return ops.reshape(tensor, (ops.shape(tensor)[0], -1))
    return tensor if len(shape) == 1 else ops.reshape(tensor, (-1, int(np.prod(shape))))


class _NumpyOps:
    """The part of `keras.ops` that criteria use, for values that are already on the host."""

    cast = staticmethod(np.ndarray.astype)
    convert_to_tensor = staticmethod(np.asarray)

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)


class Neurons:
    """One batch of neuron values, as a criterion sees it.

    Attributes:
        values: float32, (inputs, neurons), layer after layer.
        layout: the layers' `paths`, `widths` and `slices` of `values`.
        classes: the predicted class of each input, if the criterion sets `needs_classes`.
    """

    def __init__(self, layout: NeuronLayout, values: Any, low: Any = None, high: Any = None, classes: Any = None):
        self.layout, self.values, self.classes = layout, values, classes
        #: `keras.ops`, or its NumPy twin if `values` is an array. It lets one formula serve both.
        self.ops: Any = _NumpyOps() if isinstance(values, np.ndarray) else ops
        self._low, self._high = low, high
        self._top: dict[int, Any] = {}

    @property
    def layers(self) -> list[Any]:
        """`values`, split by layer."""
        return [self.values[:, part] for part in self.layout.slices]

    @functools.cached_property
    def scaled(self) -> Any:
        """`values` on a scale from 0 to 1, set by the extremes of each layer's output for each input."""
        if self._low is None:
            raise AttributeError("Set `needs_scaled = True` on a criterion that reads `neurons.scaled`.")
        low, span = self._low, self._high - self._low
        # Dividing by infinity maps a constant layer to 0, whatever rounding did to its means.
        span = self.ops.where(span > 0, span, np.float32("inf"))
        if isinstance(self.values, np.ndarray):
            low, span = (np.repeat(part, self.layout.widths, axis=1) for part in (low, span))
            return np.divide(np.subtract(self.values, low, out=low), span, out=low)
        parts = [(values - low[:, layers, None]) / span[:, layers, None] for values, layers in self._runs]
        return ops.concatenate([_flat(part) for part in parts], axis=1)

    def top(self, k: int) -> Any:
        """The numbers of each layer's `k` largest neurons, in one row per input. Ties go to the lower."""
        if k not in self._top:
            largest = _largest_on_host if isinstance(self.values, np.ndarray) else _largest
            starts = np.array([part.start for part in self.layout.slices], "int32")
            parts = []
            for values, layers in self._runs:
                count, width = values.shape[1:]
                chosen = largest(values, min(k, width))
                flat = self.ops.reshape(chosen, (-1, count * min(k, width)))
                parts.append(flat + np.repeat(starts[layers], min(k, width)))
            self._top[k] = self.ops.concatenate(parts, axis=1)
        return self._top[k]

    @functools.cached_property
    def _runs(self) -> list[tuple[Any, slice]]:
        """Neighbouring layers of one width as (inputs, layers, width), so a deep model needs few operations."""
        runs, layer, start = [], 0, 0
        for width, equal in itertools.groupby(self.layout.widths):
            count = len(list(equal))
            values = self.ops.reshape(self.values[:, start : start + count * width], (-1, count, width))
            runs.append((values, slice(layer, layer + count)))
            layer, start = layer + count, start + count * width
        return runs


def _largest_on_host(values: np.ndarray, k: int) -> np.ndarray:
    """The positions of the k largest along the last axis, as (inputs * layers, k)."""
    left = np.array(values, order="C").reshape(-1, values.shape[-1])
    if k > 16:
        return np.argsort(-left, axis=1, kind="stable")[:, :k].astype("int32")
    chosen, starts = np.empty((len(left), k), "int32"), np.arange(0, left.size, left.shape[1])
    for rank in range(k):
        chosen[:, rank] = best = left.argmax(axis=1)
        left.reshape(-1)[starts + best] = -np.inf
    return chosen


def _largest(values: Any, k: int) -> Any:
    width = values.shape[-1]
    values = ops.reshape(values, (-1, width))
    # Selection is slow and maxima are fast. The k largest lie in the k blocks with the largest maxima.
    block = next((size for size in range(math.isqrt(width // k), 15, -1) if width % size == 0), None)
    if block is None:
        return _top_k(values, k)
    blocks = ops.reshape(values, (-1, width // block, block))
    chosen = ops.sort(_top_k(ops.amax(blocks, axis=2), k), axis=1)
    rows = ops.arange(ops.shape(values)[0], dtype="int32")[:, None] * (width // block)
    finalists = ops.take(ops.reshape(blocks, (-1, block)), rows + chosen, axis=0)
    best = _top_k(ops.reshape(finalists, (-1, k * block)), k)
    return ops.take_along_axis(chosen, best // block, axis=1) * block + best % block


def _top_k(values: Any, k: int) -> Any:
    if backend.NAME == "jax":  # XLA's selection puts -0.0 below 0.0
        values = ops.where(values == 0, np.float32(0), values)
    return ops.cast(ops.top_k(values, k)[1], "int32")


class Reducer:
    """The reductions of one pass, each made once.

    Args:
        tensors: Every recorded tensor, with the call that made or took it.
        promptly: Sweep each output before the next layer runs, which may then overwrite it.
    """

    def __init__(self, tensors: list[tuple[Call, Any]], promptly: bool) -> None:
        self._next_steps = {id(tensor): consumers(tensor) for _, tensor in tensors if promptly}
        self._normalized = {id(call.inputs[0]) for call, _ in tensors if _is_affine(call)}
        self._values: dict[tuple[int, int, str], Any] = {}
        self._limits: dict[int, tuple[Any, Any]] = {}
        self._channel_limits: dict[int, Any] = {}  # (inputs, 2, channels)

    def values(self, call: Call, tensor: Any, axis: int, granularity: str) -> Any:
        rank = len(tensor.shape) - 1
        key = id(tensor), axis % max(rank, 1), granularity
        if key not in self._values:
            means = self._values.get((id(call.inputs[0]), rank - 1, "channel")) if _is_affine(call) else None
            if means is not None and key[1:] == (rank - 1, "channel"):
                self._values[key] = _normalized(call.layer, means)
            else:
                self._values[key] = neuron_values(ops.cast(tensor, "float32"), axis, granularity)
                self._first(tensor, self._values[key])
        return self._values[key]

    def limits(self, call: Call, tensor: Any) -> tuple[Any, Any]:
        """The least and greatest value per input."""
        if id(tensor) not in self._limits:
            self._limits[id(tensor)] = self._derived_limits(call, tensor) or self._swept_limits(tensor)
        return self._limits[id(tensor)]

    def _derived_limits(self, call: Call, tensor: Any) -> tuple[Any, Any] | None:
        source = id(call.inputs[0]) if call.inputs else None
        if source in self._channel_limits and _is_affine(call):
            return extremes(_normalized(call.layer, self._channel_limits[source]))
        if source in self._limits and _is_relu(call.layer) and any(size != 1 for size in tensor.shape[1:]):
            return ops.relu(self._limits[source][0]), ops.relu(self._limits[source][1])
        return None

    def _swept_limits(self, tensor: Any) -> tuple[Any, Any]:
        if id(tensor) not in self._normalized:
            return self._first(tensor, *extremes(ops.cast(tensor, "float32")))
        ends = self._first(tensor, ops.amin(tensor, axis=(1, 2)), ops.amax(tensor, axis=(1, 2)))
        self._channel_limits[id(tensor)] = ops.stack(ends, axis=1)
        return extremes(self._channel_limits[id(tensor)])

    def _first(self, tensor: Any, *sweeps: Any) -> Any:
        if len(tensor.shape) > 2:
            hold_back(self._next_steps.get(id(tensor), []), list(sweeps))
        return sweeps


def _is_relu(layer: Any) -> bool:
    if type(layer) is keras.layers.ReLU:
        return layer.max_value is None and not layer.negative_slope and not layer.threshold
    return type(layer) is keras.layers.Activation and layer.activation is keras.activations.relu


def _is_affine(call: Call) -> bool:
    """Whether it only scales and shifts each channel of a float32 image, whose channels fill vector registers."""
    if type(call.layer) is not keras.layers.BatchNormalization or call.training not in (None, False):
        return False
    x = call.inputs[0]
    precise = {keras.backend.standardize_dtype(x.dtype), call.layer.compute_dtype} == {"float32"}
    return precise and len(x.shape) == 4 and call.layer.axis in (-1, 3) and x.shape[3] % 8 == 0


def _normalized(layer: Any, x: Any) -> Any:
    offset, scale = layer.beta if layer.center else None, layer.gamma if layer.scale else None
    weights = (layer.moving_mean, layer.moving_variance, offset, scale)
    mean, variance, offset, scale = (None if weight is None else ops.convert_to_tensor(weight) for weight in weights)
    return ops.batch_normalization(x, mean, variance, -1, offset, scale, layer.epsilon)
