"""An independent copy of a model, made without pickle and without leaving safe mode."""

import contextlib
import dataclasses
import tempfile
import types
from typing import Any

import keras

from kerascov._src import backend
from kerascov._src.backend import adapted, layers
from kerascov._src.backend.patching import shadowed
from kerascov._src.core.errors import InputError
from kerascov._src.problem.checks import as_tensors, check_same_outputs, keras_model
from kerascov._src.problem.wrappers import Wrapper

_Clones = dict[int, tuple[Any, Any]]  # the id of a layer or an operation -> (it, its clone)


def _is_graph(layer: Any) -> bool:
    """A KerasHub model is a graph too, but cloning it as one would lose its class and its preprocessor."""
    from_hub = any(base.__module__.startswith("keras_hub.") for base in type(layer).__mro__)
    return isinstance(layer, keras.Sequential | keras.Function) and not from_hub


def _clone(layer: Any, clones: _Clones, by_config: bool) -> Any:
    if id(layer) in clones:
        return clones[id(layer)][1]
    if not isinstance(layer, keras.Layer):  # an operation
        clone = type(layer).from_config(layer.get_config())
    elif _is_graph(layer):
        with shadowed(layer, compiled=False):  # or Keras would fail on a loss that is not registered
            clone = keras.models.clone_model(layer, clone_function=lambda inner: _clone(inner, clones, by_config))
    elif not by_config:
        clone = layers.blank_like(layer)
        clones[id(layer)] = layer, clone  # now, since its attributes may refer back to it
        layers.copy_attributes(layer, clone, lambda value: _copied(value, clones))
    elif isinstance(layer, keras.layers.Lambda):
        clone = layer  # it has no weights, and rebuilding it from a config would mean loading code
    else:
        with keras.saving.custom_object_scope(layers.custom_objects(layer)):
            clone = type(layer).from_config(layer.get_config())
        _copy_adapted(layer, clone)  # now, since a vocabulary decides the shape of what follows
    clones[id(layer)] = layer, clone
    return clone


def _copied(value: Any, clones: _Clones) -> Any:
    """An attribute of a layer, with copies of the layers and variables in it. Other objects are shared."""
    if id(value) in clones or isinstance(value, keras.Layer):
        return _clone(value, clones, by_config=False)
    if isinstance(value, keras.Variable):
        return clones.setdefault(id(value), (value, layers.copy_variable(value)))[1]
    if isinstance(value, keras.Metric | keras.random.SeedGenerator):
        return type(value).from_config(value.get_config())
    if isinstance(value, types.MethodType):
        return types.MethodType(value.__func__, _copied(value.__self__, clones))
    if isinstance(value, types.FunctionType) and any(map(_holds_weights, closure := value.__closure__ or ())):
        cells = [types.CellType(_copied(one.cell_contents, clones)) if _holds_weights(one) else one for one in closure]
        function = types.FunctionType(value.__code__, value.__globals__, None, value.__defaults__, tuple(cells))
        function.__kwdefaults__ = value.__kwdefaults__
        return function
    if isinstance(value, dict):
        return {key: _copied(item, clones) for key, item in value.items()}
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        items = [_copied(item, clones) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _holds_weights(cell: types.CellType) -> bool:
    return cell != types.CellType() and isinstance(cell.cell_contents, keras.Layer | keras.Variable)


def _copy_adapted(layer: Any, clone: Any) -> None:
    """Statistics, bins and vocabularies. Layers made in `build` are not there yet in a clone that was never called."""
    olds, news = ([inner for inner in backend.layers_of(one) if _is_adapted(inner)] for one in (layer, clone))
    for old, new in zip(olds, news, strict=False):
        if type(old) is not type(new):
            return
        if isinstance(old, adapted.LAYERS):
            adapted.copy_state(old, new)
        else:
            with tempfile.TemporaryDirectory() as folder:
                old.save_assets(folder)
                new.load_assets(folder)


def _is_adapted(layer: Any) -> bool:
    own_files = hasattr(layer, "save_assets") and hasattr(layer, "load_assets")  # such as a KerasHub tokenizer
    return isinstance(layer, adapted.LAYERS) or (own_files and not isinstance(layer, keras.layers.TextVectorization))


def _built_clone(model: Any, sample: Any, by_config: bool = True) -> tuple[Any, list[tuple[Any, Any]]]:
    """A clone with what `adapt` learnt, and each layer beside its clone, outermost first."""
    clones: _Clones = {}
    copy, x = _clone(model, clones, by_config), as_tensors(sample)
    backend.call(copy, x)
    used = set(map(id, copy.weights)) | layers.variables_read(lambda: backend.call(copy, x))
    if shared := [weight.path for weight in model.weights if id(weight) in used]:
        raise ValueError(f"its copy still uses the original's {shared[0]!r}")
    if len(copy.weights) != len(model.weights):
        raise ValueError(f"it has {len(model.weights)} weights and its copy has {len(copy.weights)}")
    pairs = []
    for old, new in reversed(clones.values()):
        if not isinstance(old, keras.Layer) or new is old:
            continue
        if _is_graph(old) or not by_config:
            pairs.append((old, new))
        else:
            _copy_adapted(old, new)
            pairs += zip(backend.layers_of(old), backend.layers_of(new), strict=True)
    return copy, pairs


def untrained(spec: Any, sample: Any) -> Any:
    """The same architecture with new initial weights."""
    return _built_clone(keras_model(spec), sample)[0]


def _checked_copy(model: Any, sample: Any, by_config: bool) -> Any:
    copy, pairs = _built_clone(model, sample, by_config)
    for old, new in pairs:
        if new.trainable != old.trainable:
            new.trainable = old.trainable
    for old, new in pairs:
        for weight, copied in zip(layers.own_weights(old), layers.own_weights(new), strict=True):
            copied.assign(weight.numpy())  # on JAX a shared buffer would be used up by the copy's first update
            copied.trainable = weight.trainable
    check_same_outputs(model, copy, sample)
    return copy


def copy_of(spec: Any, sample: Any) -> Any:
    """A copy of a model, or of a wrapper and its model, shown to give the same outputs on `sample`."""
    model = keras_model(spec)
    try:
        try:
            copy = _checked_copy(model, sample, by_config=True)
        except Exception:  # a config may be missing or incomplete, or name a function that Keras cannot find again
            copy = _checked_copy(model, sample, by_config=False)
    except Exception as error:
        raise InputError(
            f"The model cannot be copied: {str(error).strip()}. Give its custom classes a complete get_config(), "
            "or train it in place with kc.AdversarialTraining."
        ) from error
    if getattr(model, "compiled", False):
        # A convenience: custom losses that are not registered leave the copy uncompiled.
        with contextlib.suppress(TypeError, ValueError):
            copy.compile_from_config(model.get_compile_config())
    return dataclasses.replace(spec, model=copy) if isinstance(spec, Wrapper) else copy  # type: ignore[type-var]
