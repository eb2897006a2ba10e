"""The classes behind a model's parts. An `.h5` file gives only their names, and Keras exports only some of them."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras

from kerascov._src.backend.layers import layers_of
from kerascov._src.backend.patching import own_attributes

_FUNCTIONS = ("activation", "recurrent_activation", "function", "_output_shape", "_standardize", "_split")
_WEIGHT_SETTINGS = ("_initializer", "_regularizer", "_constraint")
# Of the attributes that every layer has, those that a subclass or its first call may have set.
_LAYER_SETTINGS = {
    *("activity_regularizer", "autocast", "supports_jit", "_supports_masking", "_input_spec", "_auto_config"),
    *("_convert_input_args", "_allow_non_tensor_positional_args", "_build_shapes_dict", "_call_context_args"),
}
_LEFT_BY_TRAINING = ("history", "optimizer", "_compile_config", "_compiled_trainable_state", "_jax_state")


def _descendants(base: Any) -> Iterator[type]:
    for child in base.__subclasses__():
        yield child
        yield from _descendants(child)


@functools.cache
def _classes_under(*packages: str) -> dict[str, type]:
    with contextlib.suppress(ImportError):
        importlib.import_module("keras.src.legacy.layers")  # RandomHeight and the like
    return {kind.__name__: kind for kind in _descendants(keras.Operation) if kind.__module__.startswith(packages)}


def operation_module(name: str) -> str | None:
    """The module of the class behind a function of `keras.ops`, such as TrueDivide."""
    kind = _classes_under("keras.src.ops.").get(name)
    return kind.__module__ if kind else None


def layer_module(name: str, settings: dict[str, Any]) -> str | None:
    """The module of Keras's layer or model of this name, exported or not."""
    if name in ("Functional", "Model"):
        return "keras.src.models.functional"
    if name == "Sequential":
        return "keras"
    if inspect.isclass(getattr(keras.layers, name, None)):
        return "keras.layers"
    kind = _classes_under("keras.src.applications.", "keras.src.legacy.layers").get(name)
    if kind is None:
        return None
    # Users have layers called LayerScale too; theirs are told apart by their arguments.
    arguments = set(inspect.signature(kind.__init__).parameters) - {"self", "kwargs"}  # type: ignore[misc]
    return kind.__module__ if arguments == set(settings) - {"name", "trainable", "dtype"} else None


def own_weights(layer: Any) -> list[Any]:
    """A layer's weights, without those of the layers inside it."""
    return layer._trainable_variables + layer._non_trainable_variables


def blank_like(layer: Any) -> Any:
    """A layer of the same class, made without that class's constructor."""
    kind: Any = type(layer)
    new = kind.__new__(kind)
    base = keras.Model if isinstance(layer, keras.Model) else keras.Layer
    base.__init__(new, name=layer.name, dtype=layer.dtype_policy, trainable=layer.trainable)
    return new


def copy_attributes(layer: Any, new: Any, copied: Callable[[Any], Any]) -> None:
    """Give a blank layer `copied` of each attribute and weight of another."""
    of_keras = set(vars(new)) - _LAYER_SETTINGS
    for variable in own_weights(layer):  # first, to keep their order
        new._track_variable(copied(variable))
    for name, value in own_attributes(layer).items():
        if name not in of_keras and name not in _LEFT_BY_TRAINING:
            setattr(new, name, copied(value))
    new.built = layer.built
    return new


def copy_variable(variable: Any) -> Any:
    copy = keras.Variable(
        variable.numpy(), None, variable.dtype, variable.trainable, variable._autocast, variable.aggregation
    )
    copy._name, copy._path = variable.name, variable.path
    copy.regularizer, copy.constraint = variable.regularizer, variable.constraint
    return copy


def variables_read(run: Callable[[], Any]) -> set[int]:
    """The ids of the variables whose values are used meanwhile."""
    read = set()

    class Watching(keras.StatelessScope):
        def get_current_value(self, variable: Any) -> Any:
            read.add(id(variable))
            return super().get_current_value(variable)

    with Watching():
        run()
    return read


def custom_objects(model: Any) -> dict[str, Any]:
    """The classes and functions inside a model that are not Keras's own, by the names that its config may use."""
    used: list[Any] = []
    for layer in layers_of(model):
        operations = layer.operations if isinstance(layer, keras.Function) else []
        used += map(type, [layer, *operations])
        for name, value in list(vars(layer).items()):
            if callable(value) and (name in _FUNCTIONS or name.endswith(_WEIGHT_SETTINGS)):
                used.append(value if hasattr(value, "__name__") else type(value))
    return {
        name: part
        for part in used
        if not str(getattr(part, "__module__", "")).startswith("keras.")
        for name in (part.__name__, keras.saving.get_registered_name(part))
    }
