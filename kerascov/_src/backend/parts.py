"""The classes behind a model's parts. An `.h5` file gives only their names, and Keras exports only some of them."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Iterator
from typing import Any

import keras

from kerascov._src.backend.layers import layers_of

_FUNCTIONS = ("activation", "recurrent_activation", "function", "_output_shape", "_standardize", "_split")
_WEIGHT_SETTINGS = ("_initializer", "_regularizer", "_constraint")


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
