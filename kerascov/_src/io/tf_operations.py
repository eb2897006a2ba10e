"""The TensorFlow functions that Keras 2 stored as `TFOpLambda` layers, written in `keras.ops`."""

import inspect
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops, tree

Function = Callable[..., Any]


def _unary(function: Function) -> Function:
    return lambda x: function(x)


def _binary(function: Function) -> Function:
    def apply(x: Any, y: Any) -> Any:
        # In TensorFlow a constant takes the type of the tensor that it meets.
        dtype = keras.backend.standardize_dtype((x if ops.is_tensor(x) else y).dtype)
        return function(*(side if ops.is_tensor(side) else ops.convert_to_tensor(side, dtype) for side in (x, y)))

    return apply


def _reduction(function: Function) -> Function:
    return lambda x, axis=None, keepdims=False: function(x, axis=_axes(axis), keepdims=bool(keepdims))


def _axes(axis: Any) -> Any:
    return tuple(axis) if isinstance(axis, list | tuple) else axis


def _bias_add(x: Any, bias: Any, data_format: str = "NHWC") -> Any:
    axis = 1 if data_format.startswith("NC") else -1
    return ops.moveaxis(_binary(ops.add)(ops.moveaxis(x, axis, -1), bias), -1, axis)


def _getitem(x: Any, slice_spec: Any) -> Any:
    def index(part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        return slice(part["start"], part["stop"], part["step"]) if "start" in part else ...

    return x[tuple(map(index, slice_spec)) if isinstance(slice_spec, list | tuple) else index(slice_spec)]


def _matmul(a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    def multiply(a: Any, b: Any) -> Any:
        return ops.matmul(ops.swapaxes(a, -1, -2) if transpose_a else a, ops.swapaxes(b, -1, -2) if transpose_b else b)

    return _binary(multiply)(a, b)


def _split(x: Any, num_or_size_splits: Any, axis: int = 0) -> Any:
    if isinstance(num_or_size_splits, int):
        return list(ops.split(x, num_or_size_splits, axis))
    rest = x.shape[axis] - sum(size for size in num_or_size_splits if size >= 0)
    ends = np.cumsum([rest if size < 0 else size for size in num_or_size_splits])
    return list(ops.split(x, ends[:-1].tolist(), axis))


def _l2_normalize(x: Any, axis: Any = None, epsilon: float = 1e-12) -> Any:
    return x * ops.rsqrt(ops.maximum(ops.sum(ops.square(x), axis=_axes(axis), keepdims=True), epsilon))


_SAME_UNARY = "abs negative exp log log1p sqrt rsqrt square sign sin cos tanh erf floor ceil round reciprocal"
_SAME_ACTIVATIONS = "sigmoid softplus softsign relu relu6 elu selu silu"
_SAME_BINARY = "add subtract multiply divide maximum minimum equal not_equal greater greater_equal less less_equal"
_FUNCTIONS: dict[str, Function] = {
    **{name: _unary(getattr(ops, name)) for name in f"{_SAME_UNARY} {_SAME_ACTIVATIONS}".split()},
    **{name: _binary(getattr(ops, name)) for name in _SAME_BINARY.split()},
    **{f"reduce_{name}": _reduction(getattr(ops, name)) for name in ("mean", "sum", "max", "min", "prod", "std")},
    "reduce_variance": _reduction(ops.var),
    "truediv": _binary(ops.divide),
    "pow": _binary(ops.power),
    "squared_difference": _binary(lambda x, y: ops.square(x - y)),
    "bias_add": _bias_add,
    "matmul": _matmul,
    "l2_normalize": _l2_normalize,
    "clip_by_value": lambda x, clip_value_min, clip_value_max: ops.clip(x, clip_value_min, clip_value_max),
    "softmax": lambda x, axis=-1: ops.softmax(x, axis),
    "log_softmax": lambda x, axis=-1: ops.log_softmax(x, axis),
    "leaky_relu": lambda x, alpha=0.2: ops.leaky_relu(x, alpha),
    "gelu": lambda x, approximate=False: ops.gelu(x, approximate),
    "identity": lambda x: x,
    "cast": lambda x, dtype: ops.cast(x, dtype),
    "getitem": _getitem,
    "reshape": lambda x, shape: ops.reshape(x, tuple(shape)),
    "transpose": lambda x, perm=None, conjugate=False: ops.transpose(x, perm),
    "expand_dims": lambda x, axis: ops.expand_dims(x, axis),
    "squeeze": lambda x, axis=None: ops.squeeze(x, _axes(axis)),
    "concat": lambda values, axis: ops.concatenate(list(values), axis),
    "stack": lambda values, axis=0: ops.stack(list(values), axis),
    "split": _split,
}
_PREFIXES = ("compat.v1.", "__operators__.", "math.", "nn.", "linalg.")


def _function(name: str) -> Function | None:
    for prefix in _PREFIXES:
        name = name.removeprefix(prefix)
    return _FUNCTIONS.get(name)


def is_known(name: str, arguments: list[str]) -> bool:
    """Whether this function is written here, with all of these keyword arguments."""
    function = _function(name)
    return function is not None and set(arguments) <= set(inspect.signature(function).parameters)


@keras.saving.register_keras_serializable(package="kerascov")
class TensorFlowFunction(keras.Operation):
    """Stands for a `TFOpLambda` or `SlicingOpLambda` layer of Keras 2, on any backend."""

    def __init__(self, function: str, name: str | None = None) -> None:
        super().__init__(name=name)
        found = _function(function)
        if found is None:
            raise ValueError(f"kerascov has no counterpart of tf.{function}.")
        self.function, self._apply = function, found

    def call(self, x: Any, **arguments: Any) -> Any:
        return self._apply(x, **arguments)

    def compute_output_spec(self, x: Any, **arguments: Any) -> Any:
        """Only the tensors are traced: JAX would trace the slices and the names of types too."""
        leaves = tree.flatten((x, arguments))

        def on_tensors(*tensors: Any) -> Any:
            given = iter(tensors)
            filled = [next(given) if isinstance(leaf, keras.KerasTensor) else leaf for leaf in leaves]
            first, keywords = tree.pack_sequence_as((x, arguments), filled)
            return self.call(first, **keywords)

        traced = keras.Operation(name=self.name)
        traced.call = on_tensors
        return traced.compute_output_spec(*(leaf for leaf in leaves if isinstance(leaf, keras.KerasTensor)))

    def get_config(self) -> dict[str, Any]:
        return {"function": self.function, "name": self.name}
