"""Calling a model as `predict` does, and seeing what its layers and its softmax or sigmoid gave."""

import contextlib
import contextvars
import functools
import inspect
import itertools
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import keras
import numpy as np
from keras import ops, tree

from kerascov._src.backend.cache import own_pass
from kerascov._src.backend.layers import internal, layers_of
from kerascov._src.backend.patching import own_attributes, shadowed, wrapped
from kerascov._src.backend.running import NAME, Tensor, current_scope, native

Method = TypeVar("Method", bound=Callable[..., Any])

_AS_CALLED: set[Any] = set()


def preprocessor_of(model: Any) -> Any:
    """What a KerasHub task applies in `fit` and `predict`, but not when it is called. Other models give None."""
    return getattr(model, "preprocessor", None) if hasattr(model, "preprocess_samples") else None


def as_called(predict: Method) -> Method:
    """Marks a `predict` of ours that takes more kinds of data than Keras's does, and computes nothing but the call."""
    _AS_CALLED.add(predict)
    return predict


def overridden(model: Any, name: str) -> bool:
    """Whether a model has a method of its own in place of Keras's."""
    if not isinstance(model, keras.Model):
        return False
    return name in own_attributes(model) or getattr(type(model), name) not in (getattr(keras.Model, name), *_AS_CALLED)


def has_own_predict(model: Any) -> bool:
    """Whether `predict` runs code that `as_predict` cannot follow."""
    followed = "predict" not in vars(model) and overridden(model, "predict") and hasattr(model, "preprocess_samples")
    followed = followed and type(model).predict.__module__.startswith("keras_hub.")
    return (overridden(model, "predict") and not followed) or overridden(model, "make_predict_function")


def _preprocessed(model: Any, x: Any) -> Any:
    if not hasattr(model, "preprocess_samples"):
        return x
    return keras.utils.unpack_x_y_sample_weight(model.preprocess_samples(x))[0]


def as_fit(model: Any, x: Any, training: bool) -> Any:
    """The model's outputs as `fit` computes them."""
    return model(_preprocessed(model, x), training=training)


def as_predict(model: Any, x: Any) -> Any:
    """The model's outputs as `predict` computes them.

    A `predict_step` that returns another form than the model does, such as class numbers, is followed up to its call
    of the model.
    """
    if not overridden(model, "predict_step"):
        return as_fit(model, x, training=False)
    called = []

    def noting(call: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            called.append(call(*args, **kwargs))
            return called[-1]

        return noted

    with wrapped(model, "call", noting):
        outputs = native.predict_step(model, _preprocessed(model, x))
    return called[-1] if called and _form(called[-1]) != _form(outputs) else outputs


def _form(outputs: Any) -> Any:
    return [(path, tuple(head.shape)[1:], "float" in str(head.dtype)) for path, head in tree.flatten_with_path(outputs)]


def may_predict_otherwise(model: Any) -> bool:
    """False where `predict` is nothing but the call that `as_predict` makes."""
    if not isinstance(model, keras.Model):
        return False
    # Without this argument, `predict` leaves the layers inside at their own defaults.
    takes_training = "training" in inspect.signature(model.call).parameters
    own = any(overridden(model, name) for name in ("predict", "predict_step", "make_predict_function"))
    return own or not takes_training


def predicted(model: Any, x: Any, tensors: Any) -> Any:
    """What `predict` itself gives for arrays `x`, or for their `tensors`. The model is left as it was."""
    with _restored(model):
        if not overridden(model, "predict") and not has_own_predict(model):
            return native.predict_step(model, tensors)
        parameters = inspect.signature(model.predict).parameters.values()
        quiet = any(one.name == "verbose" or one.kind is one.VAR_KEYWORD for one in parameters)
        # Eagerly, since a trace left on the model would go stale, and one made here would serve only once.
        with shadowed(model, predict_function=None, _run_eagerly=True, _jit_compile=False):
            return model.predict(x, **({"verbose": 0} if quiet else {}))


@contextlib.contextmanager
def _restored(model: Any) -> Iterator[None]:
    before = [(variable, variable.numpy()) for variable in model.non_trainable_variables if variable.dtype != "string"]
    try:
        yield
    finally:
        for variable, value in before:
            variable.assign(value)


@contextlib.contextmanager
def floats_accepted(model: Any) -> Iterator[None]:
    """Have the model's integer inputs let floats through uncast, so that a gradient reaches them."""

    def sparing(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda inputs: [
            given if "int" in str(getattr(cast, "dtype", "")) and "float" in str(given.dtype) else cast
            for given, cast in zip(inputs, convert(inputs), strict=True)
        ]

    def unless_to_integers(convert: Callable[..., Any]) -> Callable[..., Any]:
        return lambda x, autocast, dtype: convert(x, autocast and "int" not in str(dtype), dtype)

    graphs = {id(g): g for layer in layers_of(model) for g in (layer, getattr(layer, "_functional", None))}
    with contextlib.ExitStack() as stack:
        for graph in graphs.values():
            if hasattr(graph, "_convert_inputs_to_tensors"):
                stack.enter_context(wrapped(graph, "_convert_inputs_to_tensors", sparing))
            elif isinstance(graph, keras.Sequential):
                stack.enter_context(wrapped(graph.dtype_policy, "convert_input", unless_to_integers))
        yield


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
    return _swapped(_swaps(exact))


def _swaps(exact: bool) -> dict[str, Callable[..., Any]]:
    return native.swaps(exact) if os.environ.get("KERASCOV_FAST_KERNELS") != "0" else {}


def rounds_otherwise(model: Any) -> bool:
    """Whether `fast_kernels` may change the model's outputs, so that what is found with them has to be confirmed."""
    return _swaps(False).keys() != _swaps(True).keys() and any(len(one.shape) == 4 for one in model.variables)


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


in_symbolic_scope = internal("backend.common.symbolic_scope", "in_symbolic_scope", "Reading neurons")


@dataclass(eq=False)
class Call:
    """One call of one layer."""

    layer: Any
    path: str  # such as "backbone/conv"; empty for the model itself
    training: Any
    argument: Any  # the first one, in its own structure
    inputs: list[Any]
    outputs: list[Any] = field(default_factory=list)
    children: list["Call"] = field(default_factory=list)
    reachable: bool = True  # False inside a loop or a branch, whose tensors cannot be read from outside
    mask: Any = None  # the Keras mask of its first argument

    def walk(self) -> Iterator["Call"]:
        """This call and those inside it, in the order in which they finished."""
        for child in self.children:
            yield from child.walk()
        yield self


def keras_names(layer: Any) -> list[str]:
    """The names of the Keras classes that `layer` derives from."""
    return [cls.__name__ for cls in type(layer).__mro__ if cls.__module__.startswith("keras.")]


def sublayers(layer: Any) -> list[Any]:
    """The layers to descend into. Keras's own composites, such as LSTM and attention, stay whole."""
    names = keras_names(layer)
    if "Model" not in names and "Pipeline" not in names and names[0] != "Layer":
        return []
    inner = layer._flatten_layers(include_self=False, recursive=False)
    # A KerasHub task's preprocessor runs before the network, and in `fit` outside of the training step.
    outside = preprocessor_of(layer)
    return [child for child in inner if not isinstance(child, keras.layers.InputLayer) and child is not outside]


def all_layers(model: Any) -> list[tuple[str, Any]]:
    """Each distinct layer under `model`, with its path."""
    found: dict[int, tuple[str, Any]] = {}

    def visit(parent: Any, prefix: str) -> None:
        for layer in sublayers(parent):
            if id(layer) not in found and layer is not model:
                found[id(layer)] = (prefix + layer.name, layer)
                visit(layer, f"{prefix}{layer.name}/")

    visit(model, "")
    return list(found.values())


def numbered(calls: list[Call]) -> dict[str, Call]:
    """Calls by path. A second call at the same path is "path#2"."""
    seen: Counter[str] = Counter()
    named = {}
    for call in calls:
        seen[call.path] += 1
        named[call.path if seen[call.path] == 1 else f"{call.path}#{seen[call.path]}"] = call
    return named


@contextlib.contextmanager
def recording(model: Any) -> Iterator[list[Call]]:
    """Yield a list that fills with the outermost calls made to `model` or to its layers."""
    outermost: list[Call] = []
    stack: list[Call] = []
    scope = current_scope()

    def hook(layer: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
        def hooked(*args: Any, **kwargs: Any) -> Any:
            # A layer that is built on its first call runs once before that, only to infer shapes.
            if in_symbolic_scope():
                return forward(*args, **kwargs)
            prefix = f"{stack[-1].path}/" if stack and stack[-1].path else ""
            path = "" if layer is model else prefix + layer.name
            call = Call(layer, path, kwargs.get("training"), args[0] if args else None, _tensors(args or kwargs))
            call.reachable, call.mask = current_scope() == scope, kwargs.get("mask", kwargs.get("query_mask"))
            (stack[-1].children if stack else outermost).append(call)
            stack.append(call)
            try:
                outputs = forward(*args, **kwargs)
            finally:
                stack.pop()
            call.outputs = _tensors(outputs)
            return outputs

        return hooked

    with contextlib.ExitStack() as hooks:
        for layer in [model, *(layer for _, layer in all_layers(model))]:
            name = "quantized_call" if getattr(layer, "quantization_mode", None) else "call"
            hooks.enter_context(wrapped(layer, name, functools.partial(hook, layer)))
        yield outermost


def _tensors(structure: Any) -> list[Any]:
    return [item for item in keras.tree.flatten(structure) if keras.ops.is_tensor(item)]
