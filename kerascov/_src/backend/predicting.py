"""The function that `model.predict` computes, which may be more than the model's `call`."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import keras
from keras import tree

from kerascov._src.backend.layers import layers_of
from kerascov._src.backend.native import native
from kerascov._src.backend.patching import own_attributes, shadowed, wrapped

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
