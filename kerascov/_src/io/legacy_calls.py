"""Rewrites the calls in a Keras 2 functional model into the form that Keras 3 reads in full."""

from collections.abc import Iterator
from typing import Any

from kerascov._src.io.configs import MODELS, Config

_CONSTANT = "_CONSTANT_VALUE"  # in place of a layer's name, when the first argument is no tensor
_RECURRENT = ("RNN", "SimpleRNN", "LSTM", "GRU", "Bidirectional", "ConvLSTM1D", "ConvLSTM2D", "ConvLSTM3D")
TENSORFLOW_FUNCTIONS = ("TFOpLambda", "SlicingOpLambda")


def upgrade(graph: Config) -> None:
    """Edit a functional model's settings in place."""
    _renumber_nested_calls(graph)
    for layer in graph["layers"]:
        layer["inbound_nodes"] = [_call(layer["class_name"], node) for node in layer["inbound_nodes"]]
    for end in ("input_layers", "output_layers"):  # Keras 2 unwrapped a list of one
        if isinstance(graph[end], list) and len(graph[end]) == 1:
            graph[end] = graph[end][0]


def rename(graph: Config, names: dict[str, str]) -> None:
    """Have the calls and the ends of a functional model refer to its layers by their new names."""
    calls = [layer["inbound_nodes"] for layer in graph["layers"]]
    for reference in _references([calls, graph["input_layers"], graph["output_layers"]]):
        reference[0] = names.get(reference[0], reference[0])


def _call(kind: str, node: Any) -> Config:
    """Keras 3 reads the old form too, but not tensors among its keywords, constants, or dicts of inputs."""
    if isinstance(node, dict) and set(node) == {"args", "kwargs"}:
        return node
    reference = next(_references(node))
    keywords = reference[3] if len(reference) > 3 else {}
    keywords = {key: _tensors(value) for key, value in keywords.items() if value is not None}
    first = _tensors(node)
    if kind in TENSORFLOW_FUNCTIONS:
        keywords.pop("name", None)
    elif isinstance(first, list) and len(first) == 1:
        first = first[0]
    elif kind in _RECURRENT and isinstance(first, list):
        first, keywords["initial_state"] = first[0], first[1:]
    return {"args": [first], "kwargs": keywords}


def _tensors(value: Any) -> Any:
    if _is_reference(value):
        if value[0] == _CONSTANT:
            return value[2]
        # Keras takes the shape and the type from the layer that made the tensor.
        return {
            "class_name": "__keras_tensor__",
            "config": {"shape": [], "dtype": "float32", "keras_history": value[:3]},
        }
    if isinstance(value, dict):
        return {key: _tensors(part) for key, part in value.items()}
    return [_tensors(part) for part in value] if isinstance(value, list) else value


def _renumber_nested_calls(graph: Config) -> None:
    """Keras 2 counted a nested model's own construction as call 0; Keras 3 does not."""
    inner = [ref for layer in graph["layers"] for ref in _references(layer["inbound_nodes"])]
    outer = list(_references(graph["output_layers"]))
    for layer in graph["layers"]:
        if layer["class_name"] not in MODELS:
            continue
        calls = [ref[1] for ref in inner + outer if ref[0] == layer["name"]]
        if not calls or max(calls) < len(layer["inbound_nodes"]):
            continue
        # Keras 3 makes this correction itself, but only for a functional model used as an output.
        for ref in inner + (outer if layer["class_name"] == "Sequential" else []):
            if ref[0] == layer["name"]:
                ref[1] -= 1


def _is_reference(value: Any) -> bool:
    return isinstance(value, list) and len(value) >= 3 and isinstance(value[0], str) and isinstance(value[1], int)


def _references(nodes: Any) -> Iterator[list[Any]]:
    """The [layer, call, tensor, keywords] lists in a nest of them, and those among the keywords."""
    if isinstance(nodes, dict):
        nodes = list(nodes.values())
    if _is_reference(nodes):
        yield nodes
        nodes = nodes[3:]
    if isinstance(nodes, list):
        for item in nodes:
            yield from _references(item)
