"""Calling a model in inference mode, and seeing what went into its softmax or sigmoid."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import keras
from keras.src import backend as keras_backend

from kerascov.backend.native import NAME, Tensor
from kerascov.backend.patching import wrapped

# Every softmax and sigmoid of Keras, as an activation, a layer or an op, ends in this module.
_NN = getattr(keras_backend, "ops", keras_backend).nn
#: True during kerascov's own passes, which a counting layer must ignore.
MEASURING = contextvars.ContextVar("measuring", default=False)


def call(model: Any, x: Any) -> Any:
    """The model's outputs in inference mode. No variable changes, and no loss is left on the model."""
    token = MEASURING.set(True)
    try:
        if NAME == "tensorflow":
            return model(x, training=False)
        # A scope of its own keeps a random layer's new seed from leaking out of a compiled loop.
        with keras.StatelessScope([(variable, variable.value) for variable in model.variables]):
            return model(x, training=False)
    finally:
        MEASURING.reset(token)


@contextlib.contextmanager
def squashing_recorded() -> Iterator[list[tuple[str, Tensor, Tensor]]]:
    """Collect (name, input, output) for each softmax and sigmoid that this thread applies."""
    calls: list[tuple[str, Tensor, Tensor]] = []

    def recording(name: str, original: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def squash(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            calls.append((name, x, original(x, *args, **kwargs)))
            return calls[-1][2]

        return squash

    with wrapped(_NN, "softmax", partial(recording, "softmax")), wrapped(_NN, "sigmoid", partial(recording, "sigmoid")):
        yield calls


def fast_kernels() -> contextlib.AbstractContextManager[None]:
    """Around the tracing of an attack's passes. Gradients with respect to weights are not available there."""
    if NAME != "tensorflow":
        return contextlib.nullcontext()
    from kerascov.backend import kernels

    return wrapped(_NN, "conv", kernels.faster)
