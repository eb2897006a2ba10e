"""What Keras knows about a model's layers, but has no public name for."""

from typing import Any


def layers_of(model: Any) -> list[Any]:
    """The model itself and every layer inside it, at any depth."""
    return model._flatten_layers()


def input_structure(model: Any, default: Any = None) -> Any:
    """A functional model's symbolic inputs, in the list or dictionary that it was built with."""
    return getattr(model, "_inputs_struct", default)
