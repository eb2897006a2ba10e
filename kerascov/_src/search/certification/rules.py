"""Each supported layer as steps. Types match exactly, since a subclass may compute something else."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import activations, ops

from kerascov._src.backend import Tensor
from kerascov._src.backend.layers import is_stock
from kerascov._src.core.errors import InputError
from kerascov._src.problem.graph import IDLE_IN_INFERENCE, REARRANGING, NoRule, family
from kerascov._src.search.certification.steps import (
    Affine,
    BoundStep,
    Curve,
    MaxPool,
    OwnRule,
    Relu,
    Shift,
    Unbounded,
    Weighted,
)

Rule = Callable[[Any, Any, Any], tuple[Any, Any]]
OWN_RULES: dict[type, Rule] = {}


_MERGES = ("Add", "Subtract", "Average", "Concatenate")
_ARITHMETIC = ("Add", "Subtract", "Multiply", "Divide", "TrueDivide")
# name: (corners, curvature, whether it only rises)
_CURVES: dict[str, tuple[tuple[float, ...], float | None, bool]] = {
    "sigmoid": ((), 0.0963, True),
    "tanh": ((), 0.7699, True),
    "softplus": ((), 0.25, True),
    "softsign": ((0.0,), 2.0, True),
    "elu": ((0.0,), 1.0, True),
    "selu": ((0.0,), 1.7582, True),
    "exponential": ((), None, True),
    "leaky_relu": ((0.0,), 0.0, True),
    "relu6": ((0.0, 6.0), 0.0, True),
    "hard_sigmoid": ((-3.0, 3.0), 0.0, True),
    "hard_tanh": ((-1.0, 1.0), 0.0, True),
    "silu": ((-1.27846454,), 0.5, False),
    "gelu": ((-0.75179152,), 0.7979, False),
    "hard_silu": ((-3.0, -1.5, 3.0), 1 / 3, False),
}


def register_rule(layer_class: type, rule: Rule) -> None:
    """Let `kc.certify` take a layer of your own. A wrong rule gives wrong proofs.

    Args:
        layer_class: The layer's exact class. A subclass needs a rule of its own.
        rule: A function `(layer, lower, upper)` written in `keras.ops`. It returns (lower, upper) for the layer's
            output, which must hold for every input between the given ends. For a layer of several inputs those ends are
            lists.

    Example:
        ```python
        class Cube(keras.Layer):  # its output never falls when its input rises
            def call(self, x):
                return x * x * x

        kc.certification.register_rule(Cube, lambda layer, lower, upper: (layer(lower), layer(upper)))
        ```
    """
    if not (isinstance(layer_class, type) and issubclass(layer_class, keras.Layer) and callable(rule)):
        raise InputError("register_rule takes a layer's class, and a function (layer, lower, upper) -> (lower, upper).")
    OWN_RULES[layer_class] = rule


def only_rearranges(layer: Any) -> bool:
    """Whether its outputs are its inputs, flattened or not."""
    linear = type(layer) is keras.layers.Activation and layer.activation is activations.linear
    return linear or (is_stock(layer) and type(layer).__name__ in (*IDLE_IN_INFERENCE, "Flatten", "Reshape"))


def gives_floats(layer: Any) -> bool:
    """Whether it turns integers into floats before it computes with them."""
    return type(layer).__name__ in ("Rescaling", "Normalization", "Cast", "Divide", "TrueDivide", "Dense")


def reads_masks(layer: Any) -> bool:
    """Whether a Keras mask on its input may change its output in inference."""
    if not isinstance(layer, keras.Layer) or type(layer).__name__ in ("Concatenate", "BatchNormalization"):
        return False
    return (
        type(layer).__name__ in _MERGES
        or type(layer) in OWN_RULES
        or "mask" in inspect.signature(layer.call).parameters
    )


def steps_of(node: Any, shapes: list[tuple[int, ...]]) -> list[BoundStep]:
    """The first step takes the call's inputs, which have these shapes, and each later one the step before it."""
    layer, kind = node.operation, type(node.operation).__name__
    kind = "Concatenate" if kind == "TFDConcat" else kind  # with which a FeatureSpace joins its features
    given = [*node.arguments.args, *(one for name, one in node.arguments.kwargs.items() if name != "training")]
    constants = [one for one in keras.tree.flatten(given) if not isinstance(one, keras.KerasTensor | None)]
    has_options = isinstance(layer, keras.Layer) and any(one is not None for one in keras.tree.flatten(given[1:]))
    if len(node.outputs) > 1 or has_options:
        raise NoRule("it has several outputs, or a mask or another argument")
    if not (is_stock(layer) or type(layer) in OWN_RULES):
        raise NoRule
    if kind in _ARITHMETIC and not isinstance(layer, keras.Layer):
        return _arithmetic(node, kind)
    if constants:
        raise NoRule("one of its inputs is a constant. To add one, write x + constant" if kind in _MERGES else "")
    if type(layer) in OWN_RULES:
        return [OwnRule(layer, OWN_RULES[type(layer)])]
    if len(shapes) > 1 and kind not in _MERGES:
        raise NoRule
    if kind == "Concatenate" and layer.axis % (len(shapes[0]) + 1) == 0:
        raise NoRule("it joins different inputs of a batch")
    if not isinstance(layer, keras.Layer):
        return _operation(node, kind)
    if layer.compute_dtype not in ("float32", "float64"):
        raise NoRule(f"it rounds to {layer.compute_dtype}")
    if kind in _MERGES:
        return [_merge(layer, kind, len(shapes))]
    rule = next((rule for kinds, rule in LAYER_RULES.items() if kind in kinds), None)
    if rule is None:
        return _activation_layer(node, kind)
    steps = rule(layer, shapes[0])
    return [*steps, *_activation(layer.activation, node)] if rule is _with_weights else steps


def _merge(layer: Any, kind: str, count: int) -> Affine:
    if kind == "Subtract":
        return Affine(lambda a, b: layer.call([a, b]), 1, absolute=lambda a, b: layer.call([a, -b]))
    return Affine(lambda *inputs: layer.call(list(inputs)), 0 if kind == "Concatenate" else count + 1)


def _averaging(layer: Any, shape: tuple[int, ...]) -> list[BoundStep]:
    sides = shape[1:] if layer.data_format == "channels_first" else shape[:-1]
    return [Affine(layer.call, math.prod(getattr(layer, "pool_size", sides)) + 2)]


def _resizing(layer: Any, shape: tuple[int, ...]) -> list[BoundStep]:
    method = getattr(layer, "interpolation", "nearest")
    if method not in ("nearest", "bilinear") or getattr(layer, "fill_value", False):
        raise NoRule("only nearest and bilinear resizing have one, with no fill value")

    def resized(x: Tensor) -> Tensor:
        return ops.cast(layer.call(x), "float32")

    # A coordinate's error grows with the side, and so does the sum when an image is shrunk smoothly.
    return [Affine(resized, 0 if method == "nearest" else 2 * max(shape) + 16, fan_out=math.inf, interpolates=True)]


def _floats(weight: Any) -> Tensor:
    """A float32 variable stays one, which the faster kernels ask for."""
    return weight if isinstance(weight, keras.Variable) and weight.dtype == "float32" else ops.cast(weight, "float32")


def _weighted(
    apply: Callable[[Tensor, Tensor], Tensor], kernel: Callable[[], Any], shift: Any = None, kind: str = ""
) -> Affine:
    *taps, inputs, outputs = kernel().shape
    inputs, outputs = {"transposed": (outputs, inputs), "depthwise": (1, outputs)}.get(kind, (inputs, outputs))
    return Weighted(apply, lambda: _floats(kernel()), shift, math.prod(taps) * inputs, math.prod(taps) * outputs)


def _with_weights(layer: Any, given: tuple[int, ...]) -> list[BoundStep]:
    kind, rank = type(layer).__name__, len(given)
    first = getattr(layer, "data_format", "") == "channels_first"
    shift = (lambda: ops.reshape(_floats(layer.bias), (-1, *[1] * (rank - 1) * first))) if layer.use_bias else None
    if kind == "Dense":
        return [_weighted(ops.matmul, lambda: layer.kernel, shift)]
    causal = layer.padding == "causal"
    options = {"strides": layer.strides, "padding": "valid" if causal else layer.padding}
    options |= {"data_format": layer.data_format, "dilation_rate": layer.dilation_rate}
    if kind.endswith("Transpose"):
        apply = functools.partial(ops.conv_transpose, output_padding=layer.output_padding, **options)
        return [_weighted(apply, lambda: layer.kernel, shift, "transposed")]
    if kind.startswith("Conv"):
        sides = [(0, 0), (layer.dilation_rate[0] * (layer.kernel_size[0] - 1), 0), (0, 0)]
        padding = [Affine(lambda x: ops.pad(x, [sides[0], *sides[1:][:: -1 if first else 1]]), 0, one_to_one=True)]
        return [*padding * causal, _weighted(functools.partial(ops.conv, **options), lambda: layer.kernel, shift)]
    depthwise = functools.partial(ops.depthwise_conv, **options)
    if kind.startswith("Depthwise"):
        return [_weighted(depthwise, lambda: layer.kernel, shift, "depthwise")]
    pointwise = functools.partial(ops.conv, data_format=layer.data_format)
    return [
        _weighted(depthwise, lambda: layer.depthwise_kernel, None, "depthwise"),
        _weighted(pointwise, lambda: layer.pointwise_kernel, shift),
    ]


def _scaled(scale: Callable[[], Any], shift: Callable[[], Any] | None, terms: int = 4, **more: Any) -> Affine:
    return Affine(lambda x: x * scale(), terms, shift, lambda x: x * ops.abs(scale()), one_to_one=True, **more)


def _normalisation(layer: Any, given: tuple[int, ...]) -> list[BoundStep]:
    kind, rank = type(layer).__name__, len(given) + 1
    if kind == "Rescaling":

        def by_channel(value: Any) -> Tensor:
            value = np.asarray(value, np.float32)
            first = value.ndim == 1 and keras.config.image_data_format() == "channels_first" and rank > 2
            return ops.convert_to_tensor(value.reshape(-1, *[1] * (rank - 2)) if first else value)

        return [_scaled(lambda: by_channel(layer.scale), lambda: by_channel(layer.offset))]
    if kind == "Normalization":

        def deviation() -> Tensor:
            return ops.maximum(ops.sqrt(_floats(layer.variance)), keras.config.epsilon())

        if layer.invert:
            return [_scaled(deviation, lambda: _floats(layer.mean), 8)]
        # The mean goes first, as in Keras. Scaled first, a year or a longitude would lose its last digits.
        shift = Shift(lambda: -_floats(layer.mean))
        if layer.compute_dtype != "float32":  # our mean is then rounded, and the model's is not
            shift = _scaled(lambda: ops.ones((), "float32"), shift.shift)  # type: ignore[assignment]
        return [shift, _scaled(lambda: 1 / deviation(), None, 8)]
    axis = layer.axis % rank

    def by(mean: Any, variance: Any, trained: Any = None) -> Affine:
        def scale() -> Tensor:
            return ops.rsqrt(_floats(variance) + layer.epsilon) * (_floats(layer.gamma) if layer.scale else 1.0)

        def shift(join: Callable[[Tensor, Tensor], Tensor] = ops.subtract) -> Tensor:
            product = _floats(mean) * scale()
            return ops.reshape(join(_floats(layer.beta) if layer.center else ops.zeros_like(product), product), shape)

        shape, size = (-1, *[1] * (rank - 1 - axis)), functools.partial(shift, lambda a, b: ops.abs(a) + ops.abs(b))
        return _scaled(lambda: ops.reshape(scale(), shape), shift, 12, trained=trained, shift_size=size)

    def by_batch(x: Tensor) -> Affine:
        """The clean batch's statistics serve the bounds too (Shi et al.)."""
        moments = ops.moments(x, [other for other in range(rank) if other != axis])
        for moving, now in zip((layer.moving_mean, layer.moving_variance), moments, strict=True):
            moving.assign(moving * layer.momentum + ops.cast(now, moving.dtype) * (1 - layer.momentum))
        return by(*moments)

    return [by(layer.moving_mean, layer.moving_variance, by_batch if layer.trainable else None)]


def _activation(function: Any, node: Any, axis: Any = -1) -> list[BoundStep]:
    if function is activations.linear:
        return []
    if function is activations.relu:
        return [Relu()]
    if function in (activations.softmax, activations.log_softmax):
        shape = node.outputs[0].shape
        over_row = isinstance(axis, int) and axis % len(shape) and set(np.delete(shape, axis)[1:]) <= {1}
        return [
            Unbounded("a softmax has a rule only at the end of a classifier", function.__name__ if over_row else "")
        ]
    for name, properties in _CURVES.items():
        if function is getattr(activations, name):
            return [Curve(function, *properties)]
    raise NoRule(f"its activation {getattr(function, '__name__', function)!r} has none")


def _activation_layer(node: Any, kind: str) -> list[BoundStep]:
    layer = node.operation
    if kind == "Activation":
        return _activation(layer.activation, node)
    if kind == "Softmax":
        return _activation(activations.softmax, node, layer.axis)
    if kind == "ReLU":
        if layer.threshold:
            raise NoRule("a ReLU with a threshold jumps")
        if layer.max_value is None and not layer.negative_slope:
            return [Relu()]
        return [Curve(layer.call, (0.0,) if layer.max_value is None else (0.0, float(layer.max_value)))]
    if kind in ("LeakyReLU", "PReLU"):
        return [Curve(lambda x: ops.cast(layer(x), "float32"), (0.0,), rises=False)]
    if kind == "ELU":
        return [Curve(layer.call, (0.0,), abs(float(layer.alpha)), rises=False)]
    raise NoRule


def _operation(node: Any, kind: str) -> list[BoundStep]:
    """Of `keras.ops`."""
    operation = node.operation
    if kind in ("Relu", "Sigmoid", "Tanh", "Softmax"):
        return _activation(getattr(activations, kind.lower()), node, getattr(operation, "axis", -1))
    if kind == "Cast":
        return [Affine(lambda x: x, 0, one_to_one=True)]
    keeps_rows = node.outputs[0].shape[1:], node.input_tensors[0].shape[1:]
    if kind == "Reshape" and None not in sum(keeps_rows, ()) and len(set(map(math.prod, keeps_rows))) == 1:
        return [Affine(lambda x: ops.reshape(x, (-1, *keeps_rows[0])), 0, one_to_one=True)]
    if kind == "Concatenate":
        return [Affine(lambda *inputs: operation.call(list(inputs)), 0)]
    raise NoRule


def _arithmetic(node: Any, kind: str) -> list[BoundStep]:
    """As `x + y` or `x / 255` in a Functional model gives."""
    operation, arguments = node.operation, node.arguments.args
    if len(arguments) != 2 or len(node.input_tensors) != sum(isinstance(one, keras.KerasTensor) for one in arguments):
        raise NoRule
    symbolic = [isinstance(one, keras.KerasTensor) for one in arguments]
    if all(symbolic):
        if kind not in ("Add", "Subtract") or len(arguments[0].shape) != len(arguments[1].shape):
            raise NoRule("of two tensors, only a sum or a difference of equal rank has one")
        return [Affine(operation.call, 1, absolute=ops.add)]
    given, sign = arguments[symbolic[0]], 1.0 if symbolic[0] or kind == "Add" else -1.0
    if np.ndim(given) >= len(arguments[symbolic[1]].shape) + (np.shape(given)[:1] == (1,)):
        raise NoRule("its constant has more axes than one input")

    def constant() -> Tensor:
        return ops.cast(given, "float32")

    if kind in ("Add", "Subtract"):
        shift = constant if kind == "Add" or not symbolic[0] else lambda: -constant()
        return [_scaled(lambda: sign * ops.ones_like(constant()), shift)]
    if kind != "Multiply" and not symbolic[0]:
        raise NoRule("it divides by a tensor")
    return [_scaled(constant if kind == "Multiply" else lambda: 1 / constant(), None)]


def _windows(layer: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Where a window overhangs the edge, it repeats the value there."""
    first = layer.data_format == "channels_first"
    positions = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    positions = np.moveaxis(positions, 0, -1) if first else positions
    lengths = positions.shape[:-1]
    sizes, strides = getattr(layer, "pool_size", lengths), getattr(layer, "strides", lengths)
    if getattr(layer, "padding", "valid") == "same":
        extra = [max((-(-n // s) - 1) * s + size - n, 0) for n, size, s in zip(lengths, sizes, strides, strict=True)]
        positions = np.pad(positions, [*((one // 2, one - one // 2) for one in extra), (0, 0)], "edge")
    windows = np.lib.stride_tricks.sliding_window_view(positions, tuple(sizes), tuple(range(len(lengths))))
    windows = windows[tuple(slice(None, None, stride) for stride in strides)]
    return (np.moveaxis(windows, len(lengths), 0) if first else windows).reshape(-1, math.prod(sizes))


#: By the names of stock layers with one input, what makes the steps from (the layer, the shape of one input).
LAYER_RULES: dict[tuple[str, ...], Callable[[Any, tuple[int, ...]], list[BoundStep]]] = {
    IDLE_IN_INFERENCE: lambda layer, _: [],
    REARRANGING: lambda layer, _: [Affine(layer.call, 0, one_to_one=True)],
    ("RepeatVector",): lambda layer, _: [Affine(layer.call, 0)],
    ("Resizing", *family("UpSampling{}")): _resizing,
    family("AveragePooling{}", "GlobalAveragePooling{}"): _averaging,
    family("MaxPooling{}", "GlobalMaxPooling{}"): lambda layer, _: [
        MaxPool(layer.call, functools.partial(_windows, layer))
    ],
    ("BatchNormalization", "Normalization", "Rescaling"): _normalisation,
    ("Dense", *family("Conv{}", "Conv{}Transpose", "DepthwiseConv{}", "SeparableConv{}")): _with_weights,
}
