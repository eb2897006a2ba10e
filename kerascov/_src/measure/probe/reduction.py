"""Sweeping layer outputs for their means and extremes, and deriving those of layers that keep order."""

from typing import Any

import keras
from keras import ops

from kerascov._src.backend.recording import Call
from kerascov._src.backend.tracing import consumers, hold_back
from kerascov._src.measure.probe.neurons import extremes, neuron_values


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
