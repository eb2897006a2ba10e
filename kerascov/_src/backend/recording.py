"""Record what every layer returns while a model is traced, and leave the model as it was."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import keras

from kerascov._src.backend.layers import internal
from kerascov._src.backend.patching import wrapped
from kerascov._src.backend.predicting import preprocessor_of
from kerascov._src.backend.tracing import current_scope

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
