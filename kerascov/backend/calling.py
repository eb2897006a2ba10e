"""Calling a model in inference mode, and seeing what went into its softmax or sigmoid."""

import contextlib
import contextvars
import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import keras
from keras.src import backend as keras_backend
from keras.src.backend.common.name_scope import current_path

from kerascov.backend.native import NAME, Tensor
from kerascov.backend.patching import wrapped
from kerascov.backend.tracing import current_scope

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


class Squash(NamedTuple):
    function: str  # "softmax" or "sigmoid"
    layer: str  # the name of the innermost layer that applied it
    input: Tensor
    output: Tensor


@contextlib.contextmanager
def squashing_recorded() -> Iterator[list[Squash]]:
    """Collect each softmax and sigmoid that this thread applies, outside loops and nested traces."""
    calls: list[Squash] = []
    scope = current_scope()

    def recording(name: str, original: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def squash(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            output = original(x, *args, **kwargs)
            if current_scope() == scope:
                calls.append(Squash(name, current_path().rpartition("/")[2], x, output))
            return output

        return squash

    with wrapped(_NN, "softmax", partial(recording, "softmax")), wrapped(_NN, "sigmoid", partial(recording, "sigmoid")):
        yield calls


@contextlib.contextmanager
def fast_kernels(exact: bool = False) -> Iterator[None]:
    """Around the tracing of passes that need no gradient for the weights. If `exact`, outputs round as in Keras."""
    kernels = importlib.import_module(f"kerascov.backend.kernels_{NAME}")
    with contextlib.ExitStack() as stack:
        for name, wrap in kernels.swaps(exact).items():
            stack.enter_context(wrapped(_NN, name, wrap))
        yield
