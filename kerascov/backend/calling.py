"""Calling a model in inference mode, and seeing what went into its softmax or sigmoid."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.src import backend as keras_backend

from kerascov.backend.native import NAME, Tensor

# Every softmax and sigmoid of Keras, as an activation, a layer or an op, ends in this module.
_NN = getattr(keras_backend, "ops", keras_backend).nn
_PATCHING = threading.RLock()


def call(model: Any, x: Any) -> Any:
    """The model's outputs in inference mode. No variable changes, and no loss is left on the model."""
    if NAME == "tensorflow":
        return model(x, training=False)
    # A scope of its own keeps a random layer's new seed from leaking out of a compiled loop.
    with keras.StatelessScope([(variable, variable.value) for variable in model.variables]):
        return model(x, training=False)


@contextlib.contextmanager
def squashing_recorded() -> Iterator[list[tuple[str, Tensor, Tensor]]]:
    """Collect (name, input, output) for each softmax and sigmoid that this thread applies."""
    calls: list[tuple[str, Tensor, Tensor]] = []
    thread = threading.get_ident()

    def recording(name: str, original: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def squash(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            output = original(x, *args, **kwargs)
            if threading.get_ident() == thread:
                calls.append((name, x, output))
            return output

        return squash

    with _PATCHING:
        originals = {name: getattr(_NN, name) for name in ("softmax", "sigmoid")}
        try:
            for name, original in originals.items():
                setattr(_NN, name, recording(name, original))
            yield calls
        finally:
            for name, original in originals.items():
                setattr(_NN, name, original)
