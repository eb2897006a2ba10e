"""By how much one layer can stretch a distance. Anything without a rule raises `NoRule`."""

import math
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from kerascov._src.problem.graph import IDLE_IN_INFERENCE, NoRule

_SLOPES = {
    **dict.fromkeys(("linear", "relu", "relu6", "tanh", "softplus", "softsign", "elu", "leaky_relu"), 1.0),
    **{"sigmoid": 0.25, "softmax": 0.5, "silu": 1.1, "gelu": 1.13, "selu": 1.7581},
}
_UNCHANGED = (
    *(getattr(layers, name) for name in IDLE_IN_INFERENCE),
    *(layers.InputLayer, layers.Flatten, layers.Reshape, layers.Permute),
    *(layers.ZeroPadding1D, layers.ZeroPadding2D, layers.ZeroPadding3D),
    *(layers.Cropping1D, layers.Cropping2D, layers.Cropping3D),
    *(layers.GlobalMaxPooling1D, layers.GlobalMaxPooling2D, layers.GlobalMaxPooling3D),
)
_CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
_DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
_SEPARABLE = (layers.SeparableConv1D, layers.SeparableConv2D)
_MAX_POOLS = (layers.MaxPooling1D, layers.MaxPooling2D, layers.MaxPooling3D)
_AVERAGE_POOLS = (layers.AveragePooling1D, layers.AveragePooling2D, layers.AveragePooling3D)
_GLOBAL_AVERAGES = (
    layers.GlobalAveragePooling1D,
    layers.GlobalAveragePooling2D,
    layers.GlobalAveragePooling3D,
)
# The Fourier bound is one SVD per frequency. Past this much work the other bound, which is as true, stands alone.
_MOST_FOURIER_WORK = 2e10


def _array(value: Any) -> np.ndarray:
    return np.asarray(ops.convert_to_numpy(value) if ops.is_tensor(value) else value, dtype=np.float64)


def activation_of(layer: Any) -> Any:
    """The function that a layer with a rule ends in, if any."""
    return keras.activations.softmax if type(layer) is layers.Softmax else getattr(layer, "activation", None)


def slope(activation: Any) -> float:
    if activation is None:
        return 1.0
    for name, value in _SLOPES.items():
        if activation is getattr(keras.activations, name):
            return value
    raise NoRule(f"its activation {getattr(activation, '__name__', activation)!r} has no known slope")


def factor(layer: Any, shape: tuple[Any, ...], p: float) -> float:
    """The factor of a one-input layer, without its activation. Types match exactly: a subclass may differ."""
    kind = type(layer)
    if getattr(layer, "quantization_mode", None):
        raise NoRule("it is quantised")
    if kind in _UNCHANGED or kind in (layers.Activation, layers.Softmax):
        return 1.0
    if kind is layers.Dense:
        return _matrix(_array(layer.kernel), p)
    if kind in _CONVOLUTIONS:
        return _convolution(layer, _array(layer.kernel), layer.groups, shape, p)
    if kind in _DEPTHWISE + _SEPARABLE:
        kernel = _array(layer.kernel if kind in _DEPTHWISE else layer.depthwise_kernel)
        depthwise = _convolution(layer, kernel.reshape(*kernel.shape[:-2], 1, -1), kernel.shape[-2], shape, p)
        if kind in _DEPTHWISE:
            return depthwise
        return depthwise * _matrix(_array(layer.pointwise_kernel).reshape(layer.pointwise_kernel.shape[-2:]), p)
    if kind is layers.BatchNormalization:
        gamma = _array(layer.gamma) if layer.scale else 1.0
        return float(np.max(np.abs(gamma) / np.sqrt(_array(layer.moving_variance) + layer.epsilon)))
    if kind is layers.Rescaling:
        return float(np.abs(_array(layer.scale)).max())
    if kind is layers.Normalization:
        deviation = np.maximum(np.sqrt(_array(layer.variance)), keras.config.epsilon())
        return float(deviation.max() if layer.invert else 1 / deviation.min())
    if kind in _MAX_POOLS:
        return _overlap(layer.pool_size, layer.strides) ** (1 / p)
    if kind in _AVERAGE_POOLS:
        return (_overlap(layer.pool_size, layer.strides) / _fewest_cells(layer, shape)) ** (1 / p)
    if kind in _GLOBAL_AVERAGES:
        return math.prod(size or 1 for size in _spatial(layer, shape)) ** (-1 / p)
    if kind is layers.ReLU:
        if layer.threshold:
            raise NoRule("a ReLU with a threshold jumps, so it has no bound")
        return max(1.0, abs(float(layer.negative_slope)))
    if kind in (layers.LeakyReLU, layers.PReLU, layers.ELU):
        return max(
            1.0,
            float(np.abs(_array(layer.negative_slope if kind is layers.LeakyReLU else layer.alpha)).max()),
        )
    raise NoRule


def _matrix(weights: np.ndarray, p: float) -> float:
    return float(np.linalg.norm(weights.T, p))


def _spatial(layer: Any, shape: tuple[Any, ...]) -> tuple[Any, ...]:
    return shape[2:] if layer.data_format == "channels_first" else shape[1:-1]


def _overlap(sizes: Any, strides: Any) -> int:
    """The most windows that one cell lies in."""
    return math.prod(math.ceil(size / stride) for size, stride in zip(sizes, strides, strict=True))


def _fewest_cells(layer: Any, shape: tuple[Any, ...]) -> int:
    """The fewest cells, padding aside, that a pool averages."""
    if layer.padding == "valid":
        return math.prod(layer.pool_size)
    cells = 1
    for length, size, stride in zip(_spatial(layer, shape), layer.pool_size, layer.strides, strict=True):
        if length is not None:
            starts = np.arange(math.ceil(length / stride)) * stride
            starts -= max(starts[-1] + size - length, 0) // 2
            cells *= int((np.minimum(starts + size, length) - np.maximum(starts, 0)).min())
    return cells


def _convolution(layer: Any, kernel: np.ndarray, groups: int, shape: tuple[Any, ...], p: float) -> float:
    # Groups do not mix, so in any norm the layer stretches as much as its worst group.
    kernels = np.stack(np.split(kernel, groups, axis=-1))
    sizes, (inputs, outputs) = kernels.shape[1:-2], kernels.shape[-2:]
    flat = kernels.reshape(groups, -1, inputs, outputs)
    if p != 2:
        return float(np.abs(flat).sum(axis=(1, 3 if p == 1 else 2)).max())
    dilated = any(rate > 1 for rate in layer.dilation_rate)
    overlap = math.prod(sizes) if dilated else _overlap(sizes, layer.strides)
    bound = math.sqrt(overlap) * float(np.linalg.norm(flat.reshape(groups, -1, outputs), 2, axis=(1, 2)).max())
    if None in _spatial(layer, shape) or overlap == 1:
        return bound
    reaches = [(size - 1) * rate + 1 for size, rate in zip(sizes, layer.dilation_rate, strict=True)]
    grid = [length + reach - 1 for length, reach in zip(_spatial(layer, shape), reaches, strict=True)]
    if groups * math.prod(grid) * inputs * outputs * min(inputs, outputs) > _MOST_FOURIER_WORK:
        return bound
    spread = np.zeros((groups, *reaches, inputs, outputs))
    spread[(slice(None), *(slice(None, None, rate) for rate in layer.dilation_rate))] = kernels
    spectrum = np.fft.rfftn(spread, grid, axes=range(1, len(grid) + 1))
    return min(bound, float(np.linalg.svd(spectrum, compute_uv=False).max()))
