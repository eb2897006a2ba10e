"""What a model does to images before its first weights. It is seen by running the model, however that is written."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from kerascov._src import backend
from kerascov._src.backend.calling import all_layers, preprocessor_of, sublayers
from kerascov._src.backend.patching import wrapped
from kerascov._src.backend.running import current_scope
from kerascov._src.problem.checks import as_tensors, declared_inputs


class Arrival(NamedTuple):
    layer: Any
    input: np.ndarray


class _Reached(BaseException):
    """Ends a pass early. Keras would rewrite an `Exception` on its way out."""


def input_shape(model: Any) -> tuple[int | None, ...] | None:
    """Of one input. A subclassed model has one if it was built on images."""
    if inputs := declared_inputs(model):
        return tuple(inputs[0].shape[1:])
    shape = (model.get_build_config() or {}).get("input_shape") or ()
    is_image = len(shape) == 4 and all(isinstance(side, int | None) for side in shape)
    return tuple(shape[1:]) if is_image else None


def hub_converter(model: Any) -> Any:
    """The layer of a KerasHub task that resizes and scales its images, or None."""
    return getattr(preprocessor_of(model), "image_converter", None)


def own_resizing(model: Any) -> Any:
    """The `Resizing` layer that whole images meet first in a model that takes any size, or None."""
    layer, shape = getattr(hub_converter(model), "resizing", None), input_shape(model) or ()
    resizes = any(isinstance(one, keras.layers.Resizing) for one in backend.layers_of(model))
    if layer is None and resizes and len(shape) == 3 and None in shape:
        x = np.zeros((1, *(side or 67 for side in shape)), np.float32)
        first = first_arrival(model, x, lambda one: isinstance(one, keras.layers.Resizing) or has_weights(one))
        layer = first.layer if first and first.input.shape == x.shape else None
    return layer if isinstance(layer, keras.layers.Resizing) and layer.height else None


def has_weights(layer: Any) -> bool:
    """Of its own, and learnt. The statistics of a `Normalization` are preprocessing."""
    inner = {id(weight) for child in sublayers(layer) for weight in child.weights}
    return not isinstance(layer, keras.layers.Normalization) and any(id(one) not in inner for one in layer.weights)


def first_arrival(model: Any, x: np.ndarray, wanted: Callable[[Any], bool]) -> Arrival | None:
    """What the first of the wanted layers gets. The rest of the model is not run."""
    return next(iter(arrivals(model, x, wanted, wanted)), None)


def arrivals(model: Any, x: np.ndarray, last: Callable[[Any], bool], wanted: Callable[[Any], bool]) -> list[Arrival]:
    """What each wanted layer gets, up to the first that is `last`."""
    found, scope = [], current_scope()

    def hook(layer: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
        def hooked(*args: Any, **kwargs: Any) -> Any:
            given = [item for item in tree.flatten((args, kwargs)) if ops.is_tensor(item)]
            if given and current_scope() == scope:  # inside a trace there are no values to read
                found.append(Arrival(layer, ops.convert_to_numpy(ops.cast(given[0], "float32"))))
                if last(layer):
                    raise _Reached
            return forward(*args, **kwargs)

        return hooked

    with contextlib.ExitStack() as hooks:
        for layer in filter(wanted, [model, *(layer for _, layer in all_layers(model))]):
            name = "quantized_call" if getattr(layer, "quantization_mode", None) else "call"
            hooks.enter_context(wrapped(layer, name, functools.partial(hook, layer)))
        # A model that cannot run on this has shown what it can; the caller's own pass explains a real fault.
        with contextlib.suppress(_Reached, Exception):
            backend.call(model, as_tensors(x))
    return found
