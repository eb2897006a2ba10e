"""What Keras knows about a model's layers, but has no public name for."""

from typing import Any


def layers_of(model: Any) -> list[Any]:
    """The model itself and every layer inside it, at any depth."""
    return model._flatten_layers()
