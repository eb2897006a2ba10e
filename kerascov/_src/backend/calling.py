"""Calling a model in inference mode, and seeing what went into its softmax or sigmoid."""

import contextlib
import contextvars
import importlib
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kerascov._src.backend.cache import own_pass
from kerascov._src.backend.layers import internal, layers_of
from kerascov._src.backend.native import NAME, Tensor
from kerascov._src.backend.patching import shadowed, wrapped
from kerascov._src.backend.predicting import as_fit, as_predict
from kerascov._src.backend.tracing import current_scope

# Every softmax and sigmoid of Keras, as an activation, a layer or an op, ends in this module.
_NN = sys.modules.get(f"keras.src.backend.{NAME}.ops.nn") or sys.modules.get(f"keras.src.backend.{NAME}.nn")
_RNN = sys.modules.get(f"keras.src.backend.{NAME}.rnn")
_current_path = internal("backend.common.name_scope", "current_path", "Finding the logits of a model")
#: True during kerascov's own passes, which a counting layer must ignore.
MEASURING = contextvars.ContextVar("measuring", default=False)
_SEEDS = "seed_generator_state"
_NOISE: contextvars.ContextVar[Any] = contextvars.ContextVar("noise", default=None)
_DRAWS = itertools.count(1)


def fresh_noise() -> int:
    """Shifts the seeds of a model's random layers. The step is large, since users give their layers adjacent seeds."""
    return next(_DRAWS) * 7919 % 2**30


@contextlib.contextmanager
def noise_from(shift: Tensor) -> Iterator[None]:
    """Have the passes made meanwhile draw their random numbers from this shift of the seeds."""
    token = _NOISE.set(shift)
    try:
        yield
    finally:
        _NOISE.reset(token)


def further_noise(passes: Tensor) -> contextlib.AbstractContextManager[None]:
    """Inside a compiled loop, which would otherwise draw the same numbers in each of its passes."""
    return noise_from(_NOISE.get() + 104_729 * passes)


class Pass(keras.StatelessScope):
    """Takes the writes that a pass would make to the model's variables, and gives random layers other seeds."""

    def __init__(self, written: Iterable[tuple[Any, Tensor]] = ()) -> None:
        super().__init__(list(written))
        self._shift = fresh_noise() if _NOISE.get() is None else _NOISE.get()
        self.written: list[tuple[Any, Tensor]] = []
        self.drew_noise = False

    def add_update(self, update: tuple[Any, Tensor]) -> None:
        super().add_update(update)
        if update[0].name == _SEEDS:
            self.drew_noise = True
        else:
            self.written.append(update)

    def get_current_value(self, variable: Any) -> Tensor:
        value = super().get_current_value(variable)
        if value is not None:
            return value
        value = None if self.original_scope is None else self.original_scope.get_current_value(variable)
        seeds = variable._value if value is None else value
        if variable.name != _SEEDS or seeds is None:
            return value
        return seeds + ops.cast(ops.convert_to_tensor(self._shift) * np.array([1, 0], "int32"), variable.dtype)


def call(model: Any, x: Any, *, in_fit: bool = False, scope: Pass | None = None) -> Any:
    """The model's outputs as `predict` computes them, or `in_fit` as validation does. No variable changes."""
    token = MEASURING.set(True)
    try:
        # What a model assigns while it is being built has to last.
        with own_pass(model), (scope or Pass()) if model.built else contextlib.nullcontext():
            return as_fit(model, x, training=False) if in_fit else as_predict(model, x)
    finally:
        MEASURING.reset(token)


class OutputActivation(NamedTuple):
    function: str  # "softmax" or "sigmoid"
    layer: str  # the name of the innermost layer that applied it
    input: Tensor
    output: Tensor


@contextlib.contextmanager
def output_activations_recorded() -> Iterator[list[OutputActivation]]:
    """Collect each softmax and sigmoid that this thread applies, outside loops and nested traces."""
    calls: list[OutputActivation] = []
    scope = current_scope()

    def recording(name: str, original: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def activation(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            output = original(x, *args, **kwargs)
            if current_scope() == scope:
                calls.append(OutputActivation(name, _current_path().rpartition("/")[2], x, output))
            return output

        return activation

    with _swapped({name: partial(recording, name) for name in ("softmax", "sigmoid")}):
        yield calls


def fast_kernels(exact: bool = False) -> contextlib.AbstractContextManager[None]:
    """Around the tracing of passes that need no gradient for the weights. If `exact`, outputs round as in Keras."""
    wanted = os.environ.get("KERASCOV_FAST_KERNELS") != "0"
    return _swapped(importlib.import_module(f"kerascov._src.backend.kernels_{NAME}").swaps(exact) if wanted else {})


@contextlib.contextmanager
def without_cudnn(model: Any) -> Iterator[None]:
    """Around the tracing of a second derivative, which cuDNN's recurrent kernels lack. The weights are the same."""
    with contextlib.ExitStack() as stack:
        if hasattr(_RNN, "cudnn_ok"):
            stack.enter_context(wrapped(_RNN, "cudnn_ok", lambda _: lambda *args, **kwargs: False))
        for layer in layers_of(model):
            if getattr(layer, "use_cudnn", None) is True:  # it would refuse to run otherwise
                stack.enter_context(shadowed(layer, use_cudnn="auto"))
        yield


@contextlib.contextmanager
def _swapped(wraps: dict[str, Callable[..., Any]]) -> Iterator[None]:
    """A function that Keras has moved is left alone. Logits then come from the output, and kernels are Keras's."""
    with contextlib.ExitStack() as stack:
        for name, wrap in wraps.items():
            if hasattr(_NN, name):
                stack.enter_context(wrapped(_NN, name, wrap))
        yield
