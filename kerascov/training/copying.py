"""An independent copy of a model, made without pickle and without leaving safe mode."""

import contextlib
import dataclasses
from typing import Any

import keras

from kerascov import backend
from kerascov.core.classifier import Classifier
from kerascov.core.errors import InputError
from kerascov.core.model import as_tensors, check_same_outputs, keras_model


def _clone(layer: Any, clones: dict[int, Any]) -> Any:
    if id(layer) not in clones:
        if isinstance(layer, keras.layers.Lambda):
            # It has no weights, and rebuilding it from a config would mean loading code.
            clone = layer
        elif isinstance(layer, keras.Sequential | keras.Function):
            clone = keras.models.clone_model(layer, clone_function=lambda inner: _clone(inner, clones))
        else:
            known = {type(inner).__name__: type(inner) for inner in getattr(layer, "_flatten_layers", list)()}
            with keras.saving.custom_object_scope(known):
                clone = type(layer).from_config(layer.get_config())
        clones[id(layer)] = clone
    return clones[id(layer)]


def untrained(spec: Any, sample: Any) -> Any:
    """The same architecture with new initial weights."""
    model = _clone(keras_model(spec), {})
    model(as_tensors(sample), training=False)
    _copy_adapted(keras_model(spec), model)
    return model


def _copy_adapted(model: Any, copy: Any) -> None:
    """What `adapt` learnt is not trained, and `Normalization` works from values that it derives from its weights."""
    for old, new in zip(model._flatten_layers(), copy._flatten_layers(), strict=True):
        if isinstance(old, keras.layers.Normalization) and old.weights:
            new.set_weights(old.get_weights())
            new.finalize_state()


def copy_of(spec: Any, sample: Any) -> Any:
    """A copy of a model, or of a `Classifier` and its model, shown to give the same outputs on `sample`."""
    model, x = keras_model(spec), as_tensors(sample)
    try:
        copy = _clone(model, {})
        backend.call(copy, x) if copy.built else copy(x, training=False)
        if {id(weight) for weight in copy.weights} & {id(weight) for weight in model.weights}:
            raise ValueError("its copy shares weights with it")
        for old, new in zip(model._flatten_layers(), copy._flatten_layers(), strict=True):
            if new.trainable != old.trainable:
                new.trainable = old.trainable
        copy.set_weights(model.get_weights())
        _copy_adapted(model, copy)
        for old, new in zip(model.weights, copy.weights, strict=True):
            new.trainable = old.trainable
        check_same_outputs(model, copy, sample)
    except Exception as error:
        raise InputError(
            f"The model cannot be copied: {str(error).strip()}. Give its custom classes a complete get_config(), "
            "or train it in place with kc.AdversarialTraining."
        ) from error
    if getattr(model, "compiled", False):
        # A convenience: custom losses that are not registered leave the copy uncompiled.
        with contextlib.suppress(TypeError, ValueError):
            copy.compile_from_config(model.get_compile_config())
    return dataclasses.replace(spec, model=copy) if isinstance(spec, Classifier) else copy
