"""A true, and very loose, bound on how fast the logits can change. A layer without a rule is refused."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from keras import ops
from scipy import special

from kerascov._src.backend.layers import graph_of, is_stock
from kerascov._src.core.errors import InputError, one_of, real_number, warn
from kerascov._src.core.results import Result, frame_of
from kerascov._src.problem.checks import keras_model, position, refuse_black_box
from kerascov._src.problem.graph import (
    IDLE_IN_INFERENCE,
    REARRANGING,
    NoRule,
    check_call,
    check_inference,
    family,
    readable_graph,
    walk,
)

_NORMS = {"l1": 1.0, "l2": 2.0, "linf": math.inf}
_SUMS = ("Add", "Subtract", "Average")
_STACKS = ("Concatenate", "Maximum", "Minimum")
_PASSING_ON = ("Identity", "Flatten", "Reshape", "Dropout", "Activation")
_SLOPES = {
    **dict.fromkeys(("linear", "relu", "relu6", "tanh", "softplus", "softsign", "elu", "leaky_relu"), 1.0),
    **{"sigmoid": 0.25, "softmax": 0.5, "silu": 1.1, "gelu": 1.13, "selu": 1.7581},
}
# The Fourier bound is one SVD per frequency. Past this much work the other bound, which is as true, stands alone.
_MOST_FOURIER_WORK = 2e10


def _array(value: Any) -> np.ndarray:
    return np.asarray(ops.convert_to_numpy(value) if ops.is_tensor(value) else value, dtype=np.float64)


def slope(activation: Any) -> float:
    if activation is None:
        return 1.0
    for name, value in _SLOPES.items():
        if activation is getattr(keras.activations, name):
            return value
    raise NoRule(f"its activation {getattr(activation, '__name__', activation)!r} has no known slope")


def _layer_factor(layer: Any, shape: tuple[Any, ...], p: float) -> float:
    """The factor of a one-input layer, without its activation. Types match exactly: a subclass may differ."""
    if getattr(layer, "quantization_mode", None):
        raise NoRule("it is quantised")
    for kinds, rule in _FACTORS.items():
        if is_stock(layer) and isinstance(layer, keras.Layer) and type(layer).__name__ in kinds:
            return float(rule(layer, shape, p))
    raise NoRule


def _depthwise(layer: Any, shape: tuple[Any, ...], p: float) -> float:
    is_separable = hasattr(layer, "pointwise_kernel")
    kernel = _array(layer.depthwise_kernel if is_separable else layer.kernel)
    factor = _convolution(layer, kernel.reshape(*kernel.shape[:-2], 1, -1), kernel.shape[-2], shape, p)
    if is_separable:
        factor *= _matrix(_array(layer.pointwise_kernel).reshape(layer.pointwise_kernel.shape[-2:]), p)
    return factor


def _batch_norm(layer: Any, *_: Any) -> float:
    gamma = _array(layer.gamma) if layer.scale else 1.0
    return np.max(np.abs(gamma) / np.sqrt(_array(layer.moving_variance) + layer.epsilon))


def _normalisation(layer: Any, *_: Any) -> float:
    deviation = np.maximum(np.sqrt(_array(layer.variance)), keras.config.epsilon())
    return deviation.max() if layer.invert else 1 / deviation.min()


def _rectifier(layer: Any, *_: Any) -> float:
    if getattr(layer, "threshold", 0):
        raise NoRule("a ReLU with a threshold jumps, so it has no bound")
    return max(1.0, np.abs(_array(layer.negative_slope if hasattr(layer, "negative_slope") else layer.alpha)).max())


_UNCHANGED = *IDLE_IN_INFERENCE, *REARRANGING, *family("GlobalMaxPooling{}"), "InputLayer", "Activation", "Softmax"
_FACTORS: dict[tuple[str, ...], Callable[[Any, tuple[Any, ...], float], Any]] = {
    _UNCHANGED: lambda *_: 1,
    ("Dense",): lambda layer, _, p: _matrix(_array(layer.kernel), p),
    family("Conv{}"): lambda layer, shape, p: _convolution(layer, _array(layer.kernel), layer.groups, shape, p),
    family("DepthwiseConv{}", "SeparableConv{}"): _depthwise,
    ("BatchNormalization",): _batch_norm,
    ("Rescaling",): lambda layer, *_: np.abs(_array(layer.scale)).max(),
    ("Normalization",): _normalisation,
    family("MaxPooling{}"): lambda layer, _, p: _overlap(layer.pool_size, layer.strides) ** (1 / p),
    family("AveragePooling{}"): lambda layer, shape, p: (
        (_overlap(layer.pool_size, layer.strides) / _fewest_cells(layer, shape)) ** (1 / p)
    ),
    family("GlobalAveragePooling{}"): lambda layer, shape, p: (
        math.prod(size or 1 for size in _spatial(layer, shape)) ** (-1 / p)
    ),
    ("ReLU", "LeakyReLU", "PReLU", "ELU"): _rectifier,
}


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


@dataclass(frozen=True, eq=False, repr=False)
class Lipschitz(Result):
    """‖Z(x) − Z(x′)‖ ≤ bound · ‖x − x′‖ for all inputs, with Z the logits, in the model's own units.

    Attributes:
        bound: The factor in that inequality.
        log_bound: Its logarithm, which stays finite where a deep network's bound overflows.
        norm: The norm on both sides.
        factors: Each one-input layer's own factor, by path.
    """

    bound: float
    log_bound: float
    norm: str
    factors: dict[str, float] = field(repr=False)

    def to_frame(self) -> Any:
        return frame_of({"factor": self.factors}, None)


@dataclass(frozen=True)
class _Bound:
    """Logarithms of the bound at a tensor, and at the logits if the tensor is their softmax or sigmoid."""

    log: float
    before_squash: float | None = None
    mixes_probabilities: bool = False


def lipschitz(model: Any, norm: str = "linf", *, factors: Mapping[str, float] | None = None) -> Lipschitz:
    """Bound how fast the logits can change with the input. The bound is true, and very loose.

    It is the product of the layers' factors along the graph, through residual and inception blocks. A layer with no
    known factor is refused, never assumed to be 1. Several inputs count as one joined vector.

    Args:
        model: A Sequential or Functional model, or a `kc.Classifier` naming the head of one.
        norm: "l1", "l2" or "linf", for the inputs and the logits alike.
        factors: Your own bounds for layers, by name or path. For a layer of several inputs, it bounds the change in its
            output by the sum of the changes in those.

    Returns:
        A `Lipschitz`.

    Example:
        ```python
        kc.metrics.lipschitz(model, "l2").bound
        ```
    """
    refuse_black_box(model, "A Lipschitz bound", "weights")
    given = {name: real_number(f"factors[{name!r}]", value, 0) for name, value in (factors or {}).items()}
    reader, network = _Factors(_NORMS[one_of("norm", norm, _NORMS)], given), keras_model(model)
    graph = readable_graph(network, "estimate robustness with kc.metrics.clever")
    heads = walk(graph, [_Bound(0.0)] * len(graph.inputs), reader.visit)
    names = sorted(graph.output) if isinstance(graph.output, dict) else list(graph.output_names)
    head = heads[position("output", getattr(model, "output", None) if model is not network else None, names)]
    if unused := set(given) - reader.used:
        raise InputError(
            f"factors names {sorted(unused)}, but the model has no such layer. It has {list(reader.factors)}."
        )
    if head.mixes_probabilities:
        warn("The output merges several softmaxes or sigmoids, so the bound is on probabilities, not on logits.")
    log = head.log if head.before_squash is None else head.before_squash
    with np.errstate(over="ignore"):
        return Lipschitz(float(np.exp(log)), log, norm, reader.factors)


def _log(value: float) -> float:
    return math.log(value) if value else -math.inf


class _Factors:
    def __init__(self, p: float, given: dict[str, float]) -> None:
        self._p, self._given = p, given
        self.used: set[str] = set()
        self.factors: dict[str, float] = {}

    def visit(self, node: Any, inputs: list[_Bound], path: str) -> list[_Bound] | None:
        try:
            return self._node(node, inputs, path)
        except NoRule as reason:
            raise InputError(
                f"There is no Lipschitz bound for the layer {path!r} ({type(node.operation).__name__})"
                f"{': ' if reason.args else ''}{reason}. If you know one, pass factors={{{path!r}: ...}}."
            ) from None

    def _node(self, node: Any, inputs: list[_Bound], path: str) -> list[_Bound] | None:
        layer, logs = node.operation, np.array([bound.log for bound in inputs])
        name = next((name for name in (path, layer.name) if name in self._given), None)
        if name is not None:
            self.used.add(name)
            self.factors[path] = self._given[name]
            return [_Bound(float(special.logsumexp(logs)) + _log(self._given[name]))] * len(node.outputs)
        check_inference(node)
        check_call(node)
        if graph_of(layer) is not None:
            return None
        kind, stock = type(layer).__name__, is_stock(layer)
        if stock and (kind in _SUMS or kind in _STACKS):
            mixes = all(bound.before_squash is not None or bound.mixes_probabilities for bound in inputs)
            return [_Bound(self._merge(kind, node, logs), None, mixes)]
        if stock and not isinstance(layer, keras.Layer) and kind in ("Softmax", "Sigmoid", "Relu"):
            factor, activation = 1.0, getattr(keras.activations, kind.lower())
        elif len(inputs) == 1:
            factor = _layer_factor(layer, tuple(node.input_tensors[0].shape), self._p)
            activation = keras.activations.softmax if kind == "Softmax" else getattr(layer, "activation", None)
        else:
            raise NoRule
        if math.isnan(factor):
            raise NoRule("its weights hold NaN")
        self.factors[path] = factor * slope(activation)
        linear = inputs[0].log + _log(factor)
        if activation in (keras.activations.softmax, keras.activations.sigmoid):
            return [_Bound(linear + _log(slope(activation)), linear)]
        if kind in _PASSING_ON and isinstance(layer, keras.Layer) and activation in (None, keras.activations.linear):
            return inputs
        return [_Bound(linear + _log(slope(activation)))]

    def _merge(self, kind: str, node: Any, logs: np.ndarray) -> float:
        if kind != "Concatenate":
            # A branch that is broadcast counts once for each copy.
            output = node.outputs[0].shape[1:]
            for i, tensor in enumerate(node.input_tensors):
                if len(tensor.shape) != len(output) + 1:
                    raise NoRule("its inputs differ in rank")
                copies = [want for have, want in zip(tensor.shape[1:], output, strict=True) if have == 1]
                if None in copies:
                    raise NoRule("it broadcasts over an axis of unknown size")
                logs[i] += math.log(math.prod(copies)) / self._p
        if kind in _SUMS:
            return float(special.logsumexp(logs)) - (math.log(len(logs)) if kind == "Average" else 0)
        return float(logs.max() if self._p == math.inf else special.logsumexp(self._p * logs) / self._p)
