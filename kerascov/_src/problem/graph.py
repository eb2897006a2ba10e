"""Reading a Sequential or Functional model layer by layer, for the bounds that hold for all inputs."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import keras
from keras import tree

from kerascov._src.backend.calling import preprocessor_of
from kerascov._src.backend.layers import graph_of, nodes_of, replaced_method
from kerascov._src.core.errors import InputError

Value = TypeVar("Value")

#: The Keras layers that return their input unless they are training.
IDLE_IN_INFERENCE = (
    *("Identity", "Dropout", "GaussianNoise", "GaussianDropout", "AlphaDropout", "ActivityRegularization"),
    *("SpatialDropout1D", "SpatialDropout2D", "SpatialDropout3D"),
    *("RandomFlip", "RandomRotation", "RandomTranslation", "RandomZoom", "RandomContrast", "RandomBrightness"),
)


def family(*stems: str) -> tuple[str, ...]:
    """The names of a kind of layer in one, two and three dimensions."""
    return tuple(stem.format(f"{rank}D") for stem in stems for rank in (1, 2, 3))


#: The layers that only move, drop or pad values.
REARRANGING = ("Flatten", "Reshape", "Permute", *family("ZeroPadding{}", "Cropping{}"))


class NoRule(Exception):
    """The reason, if there is more to say than that the layer's type is unknown."""


def readable_graph(model: Any, instead: str) -> Any:
    """The graph that is all that `predict` runs. `instead` is what to do without a bound, as a lower-case clause."""
    if preprocessor_of(model) is not None:
        raise InputError(
            f"The predict of {model.name!r} does more than run its layers, as a KerasHub preprocessor does, and a "
            f"bound would leave that out. Bound the layers alone as keras.Model(model.inputs, model.outputs), or "
            f"{instead}."
        )
    if (graph := graph_of(model)) is None:
        raise InputError(
            f"{model.name!r} is a subclassed model, whose code cannot be read for a bound. Rebuild it with the "
            f"Functional API, or {instead}."
        )
    if name := replaced_method(model) or replaced_method(graph):
        raise InputError(
            f"{model.name!r} has its own {name}, so its predict may do more than run its layers, and a bound would "
            f"leave that out. Bound the layers alone as keras.Model(model.inputs, model.outputs), or {instead}."
        )
    return graph


def walk(
    graph: Any, inputs: list[Value], visit: Callable[[Any, list[Value], str], list[Value] | None], prefix: str = ""
) -> list[Value]:
    """Carry a value from each input to each output.

    `visit(node, values, path)` gives those of a call's outputs, or None to have a nested model walked in its place.
    """
    values = {id(tensor): value for tensor, value in zip(graph.inputs, inputs, strict=True)}
    for node in nodes_of(graph):
        if node.operation is None or node.is_input or any(id(t) not in values for t in node.input_tensors):
            continue
        path, given = prefix + node.operation.name, [values[id(tensor)] for tensor in node.input_tensors]
        found = visit(node, given, path)
        found = walk(graph_of(node.operation), given, visit, f"{path}/") if found is None else found
        values.update(zip(map(id, node.outputs), found, strict=True))
    return [values[id(tensor)] for tensor in graph.outputs]


def check_inference(node: Any) -> None:
    by_name = node.arguments.kwargs.get("training") and _training_argument_stays()
    if by_name or any(argument is True for argument in node.arguments.args):
        raise NoRule("it is called in training mode")


def check_call(node: Any, own_class: bool = False) -> None:
    """Admit a call only if it runs the code of the layer's class, on the tensors in the order that `walk` gives."""
    layer, graph = node.operation, graph_of(node.operation)
    if name := replaced_method(layer, own_class) or (graph is not None and replaced_method(graph, own_class)):
        raise NoRule(f"it has its own {name}")
    if graph is not None:
        given = [*node.arguments.args, *(one for key, one in node.arguments.kwargs.items() if key != "training")]
        paths = [path[1:] for path, one in tree.flatten_with_path(given) if one is not None]
        by_name = any(isinstance(key, str) for path in paths for key in path)
        declared = [path for path, _ in tree.flatten_with_path(graph.input)]
        if len(paths) != len(node.input_tensors) or len(paths) != len(declared):
            raise NoRule("it is given something besides its inputs")
        if by_name and len(paths) > 1 and paths != declared:
            raise NoRule("it is given its inputs in another form than it was built with")


@functools.cache
def _training_argument_stays() -> bool:
    """Older Keras lets `predict` overrule it, and even records it for image layers that were never given it."""
    source = keras.Input((1,), name="source")
    model = keras.Model(source, keras.layers.Dropout(0.5, seed=0, name="kept")(source, training=True), name="trial")
    return float(model(keras.ops.ones((1, 1)), training=False)[0, 0]) != 1
