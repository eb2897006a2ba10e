"""What reaches a model's first layers, seen by running it, so that it does not matter how they are written."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from kerascov._src import backend
from kerascov._src.backend.patching import wrapped
from kerascov._src.backend.predicting import preprocessor_of
from kerascov._src.backend.recording import all_layers, sublayers
from kerascov._src.backend.tracing import current_scope
from kerascov._src.problem.checks import as_tensors

_NORMALISING = (keras.layers.Normalization, keras.layers.BatchNormalization, keras.layers.LayerNormalization)


class Arrival(NamedTuple):
    layer: Any
    input: np.ndarray
    output: np.ndarray


class _Seen(BaseException):
    """Ends a pass early. Keras would rewrite an `Exception` on its way out."""


def kernel_of(layer: Any) -> Any:
    """The layer's own table of weights, if it has one. A mean for each channel is none."""
    if isinstance(layer, _NORMALISING):
        return None
    inner = {id(weight) for child in sublayers(layer) for weight in child.weights}
    tables = (w for w in layer.weights if id(w) not in inner and len(w.shape) > 1)
    return next((w for w in tables if "kernel" in w.name or np.prod(w.shape) > 4), None)


def at_first_kernels(model: Any, x: np.ndarray, through: Any = None) -> list[Arrival | None]:
    """For each call of a layer with a kernel, what it got and gave; None where no input reaches it directly.

    Each one's output is replaced by zeros, so that only the first on each branch still sees x. The layer `through`
    is left as it is.
    """
    arrivals: list[Arrival | None] = []

    def note(layer: Any, inputs: Any, outputs: Any) -> Any:
        given = _values(inputs)
        reached = given.shape[:1] == x.shape[:1] and (given != given[:1]).any()
        arrivals.append(Arrival(layer, given, _values(outputs)) if reached else None)
        return tree.map_structure(lambda t: ops.zeros_like(t) if ops.is_tensor(t) else t, outputs)

    _watch(model, x, lambda layer: layer is not through and kernel_of(layer) is not None, note)
    return arrivals


def at_first(model: Any, x: np.ndarray, wanted: Callable[[Any], bool]) -> Arrival | None:
    """The first call of a wanted layer. The rest of the model is not run."""
    arrivals = []

    def note(layer: Any, inputs: Any, outputs: Any) -> Any:
        arrivals.append(Arrival(layer, _values(inputs), _values(outputs)))
        raise _Seen

    _watch(model, x, wanted, note)
    return arrivals[0] if arrivals else None


def own_resizing(model: Any, shape: tuple[int | None, ...]) -> Any:
    """The `Resizing` layer that whole images meet first in a model that takes any size, or None."""
    layer = getattr(getattr(preprocessor_of(model), "image_converter", None), "resizing", None)
    if layer is None and any(isinstance(one, keras.layers.Resizing) for one in backend.layers_of(model)):
        x = np.zeros((1, *(side or 67 for side in shape)), np.float32)
        first = at_first(model, x, lambda one: isinstance(one, keras.layers.Resizing) or kernel_of(one) is not None)
        layer = first.layer if first and first.input.shape == x.shape else None
    return layer if isinstance(layer, keras.layers.Resizing) and layer.height else None


def resized_by(layer: Any, image: np.ndarray) -> np.ndarray:
    """One image, channels last."""
    axis = 0 if layer.data_format == "channels_first" else 2
    batch = ops.convert_to_tensor(np.moveaxis(image, 2, axis)[None].astype(np.float32))
    return np.moveaxis(_values(layer(batch))[0], axis, 2)


def _watch(model: Any, x: np.ndarray, wanted: Callable[[Any], bool], note: Callable[[Any, Any, Any], Any]) -> None:
    scope = current_scope()

    def hook(layer: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
        def hooked(*args: Any, **kwargs: Any) -> Any:
            outputs = forward(*args, **kwargs)
            # Inside a trace there are no values to read, and a changed output would stay in the model's graph.
            return note(layer, (args, kwargs), outputs) if current_scope() == scope else outputs

        return hooked

    with contextlib.ExitStack() as hooks:
        for layer in filter(wanted, [model, *(layer for _, layer in all_layers(model))]):
            name = "quantized_call" if getattr(layer, "quantization_mode", None) else "call"
            hooks.enter_context(wrapped(layer, name, functools.partial(hook, layer)))
        # A model that cannot run on this has shown what it can; the command's own pass explains a real fault.
        with contextlib.suppress(_Seen, Exception):
            backend.call(model, as_tensors(x))


def _values(structure: Any) -> np.ndarray:
    first = next(item for item in tree.flatten(structure) if ops.is_tensor(item))
    return ops.convert_to_numpy(ops.cast(first, "float32"))
