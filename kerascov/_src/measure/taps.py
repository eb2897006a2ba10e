"""Decide which of a model's recorded tensors hold neurons, and where their channels lie."""

import difflib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras

from kerascov._src import backend
from kerascov._src.backend.calling import Call, all_layers, keras_names, numbered
from kerascov._src.core.errors import InputError, one_of, warn
from kerascov._src.measure.neurons import NeuronLayout

Layers = str | Sequence[Any] | None

GRANULARITIES = ("channel", "element")
PRESETS = ("default", "deepxplore", "weighted", "penultimate")

# Prefixes of Keras class names.
_REARRANGING = ("Flatten", "Reshape", "Permute", "ZeroPadding", "Cropping", "CenterCrop", "Concatenate")
_IDLE = ("Dropout", "AlphaDropout", "Gaussian", "Identity", "ActivityRegularization", "RepeatVector")
_AUGMENTING = ("Random", "RandAugment", "AugMix", "CutMix", "MixUp", "Solarization")
_WEIGHTED = ("Dense", "EinsumDense", "BaseConv", "BaseSeparableConv", "BaseDepthwise", "RNN", "Bidirectional")
_CHANNELS_LAST = ("Dense", "EinsumDense", "Embedding", "RNN", "MultiHeadAttention", "Grouped")
_NOT_FLOAT = "does not return floating-point numbers"


@dataclass(frozen=True)
class Tap:
    """One tensor that can be read."""

    path: str
    layer_id: int  # not the layer itself: taps are cached, and must not keep a model alive
    kind: str
    shape: tuple[int | None, ...]  # without the batch axis
    axis: int  # of the channels, within `shape`
    presets: frozenset[str]

    def width(self, granularity: str) -> int:
        sizes = self.shape if granularity == "element" or not self.shape else (self.shape[self.axis],)
        if None in sizes:
            raise InputError(
                f"The number of neurons in layer '{self.path}' is not fixed: its output has shape "
                f"{self.shape} per input. Use granularity='channel', or leave it out with layers=[...]."
            )
        return math.prod(size for size in sizes if size is not None)


def is_preset(layers: Layers) -> bool:
    return layers is None or (isinstance(layers, str) and layers in PRESETS)


def tensors_by_path(calls: list[Call]) -> dict[str, tuple[Call, Any]]:
    """Every recorded tensor: "path", a further output "path:1", and a dense layer's "path:input"."""
    tensors = {}
    for path, call in numbered([inner for outer in calls for inner in outer.walk()]).items():
        path = path or call.layer.name + ":output"
        if isinstance(call.layer, keras.layers.Dense) and call.inputs:
            tensors[f"{path}:input"] = (call, call.inputs[0])
        for index, tensor in enumerate(call.outputs):
            tensors[f"{path}:{index}" if index else path] = (call, tensor)
    return tensors


class Taps:
    """The readable tensors of one traced forward pass, and the reasons why other layers have none.

    Args:
        rows: the batch size of that pass, or None if it was left open.
        head: the output that gives the classes, if known.
    """

    def __init__(self, model: Any, calls: list[Call], rows: int | None, head: Any = None) -> None:
        every = [inner for call in calls for inner in call.walk()]
        tensors = tensors_by_path(calls)
        ran = {id(call.layer) for call in every}
        self.skipped = {
            path: "never ran"
            for path, layer in all_layers(model)
            if id(layer) not in ran and not _is(layer, _IDLE + _AUGMENTING)
        }
        usable = {}
        for path, (call, tensor) in tensors.items():
            reason = _obstacle(call, tensor, rows)
            if reason is None:
                usable[path] = (call, tensor)
            elif not path.endswith(":input"):
                self.skipped[path] = reason
        axes = _channel_axes(every)
        readable = {call for path, (call, _) in usable.items() if not path.endswith(":input")}
        hidden = _before_pixel_head(every, head, usable)
        final = None if hidden else _final_dense(every, head)
        self.taps: dict[str, Tap] = {}
        for path, (call, tensor) in usable.items():
            if path.endswith(":input"):
                presets, axis = frozenset(["penultimate"] if call is final else []), -1
            else:
                presets, axis = _presets(call, readable), axes.get(id(tensor), -1)
                presets |= {"penultimate"} if path == hidden else set()
            kind, shape = type(call.layer).__name__, tuple(tensor.shape)[1:]
            self.taps[path] = Tap(path, id(call.layer), kind, shape, axis, presets)

    def layout(self, layers: Layers = None, granularity: str = "channel") -> NeuronLayout:
        """Resolve a preset, or names, paths and layer objects, into an ordered set of neurons."""
        one_of("granularity", granularity, GRANULARITIES)
        if is_preset(layers):
            preset = layers or "default"
            taps = [tap for tap in self.taps.values() if preset in tap.presets]
            if not taps:
                what = "final Dense layer" if preset == "penultimate" else f"layer of the kind '{preset}'"
                raise InputError(
                    f"The model has no {what} to read. Name the layers with layers=[...]; "
                    f"it has {_listing(self._paths())}."
                )
        else:
            items = list(layers) if isinstance(layers, list | tuple) else [layers]
            if not items:
                raise InputError("layers is empty. Name at least one layer, or leave it out for the default.")
            taps = list({tap.path: tap for item in items for tap in self._find(item)}.values())
        order = {path: index for index, path in enumerate(self.taps)}
        return NeuronLayout(
            paths=tuple(tap.path for tap in taps),
            widths=tuple(tap.width(granularity) for tap in taps),
            kinds=tuple(tap.kind for tap in taps),
            positions=tuple(order[tap.path] for tap in taps),
            granularity=granularity,
        )

    def warn_of_skipped(self) -> None:
        lost = [f"'{path}' {reason}" for path, reason in self.skipped.items() if reason != _NOT_FLOAT]
        if lost:
            more = f"; and {len(lost) - 5} more" if len(lost) > 5 else ""
            warn(f"Some layers are left out of the neuron count: {'; '.join(lost[:5])}{more}.")

    def _paths(self) -> list[str]:
        return [path for path in self.taps if not path.endswith((":input", ":output"))]

    def _find(self, item: Any) -> list[Tap]:
        if isinstance(item, keras.Layer):
            found = [self.taps[path] for path in self._paths() if self.taps[path].layer_id == id(item)]
            if not found:
                raise InputError(f"The layer object '{item.name}' gives no neurons in this model.")
            return found
        if not isinstance(item, str):
            raise InputError(f"layers takes names, paths or layer objects; got {item!r}.")
        # A bare path stands for all the calls and outputs of its layer.
        names = {path: path for path in self.taps}
        if "#" not in item and ":" not in item:
            names = {path: path.split("#")[0].split(":")[0] for path in self._paths()}
        matches = [path for path, name in names.items() if name == item]
        matches = matches or [path for path, name in names.items() if name.endswith("/" + item)]
        if len({names[path] for path in matches}) > 1:
            raise InputError(f"The layer name '{item}' is ambiguous. Use one of {_listing(matches)}.")
        if matches:
            return [self.taps[path] for path in matches]
        for path, reason in self.skipped.items():
            if path == item or path.endswith("/" + item):
                raise InputError(f"Layer '{path}' cannot be read: it {reason}. Choose another layer.")
        close = difflib.get_close_matches(item, self._paths(), n=len(self.taps) or 1, cutoff=0)
        raise InputError(f"The model has no layer '{item}'. Closest first, it has {_listing(close)}.")


def _listing(paths: list[str], limit: int = 20) -> str:
    more = f" and {len(paths) - limit} more" if len(paths) > limit else ""
    return (", ".join(map(repr, paths[:limit])) or "none") + more


def _is(layer: Any, prefixes: tuple[str, ...]) -> bool:
    if isinstance(layer, keras.layers.TimeDistributed):
        return _is(layer.layer, prefixes)
    return any(name.startswith(prefixes) for name in keras_names(layer))


def _obstacle(call: Call, tensor: Any, rows: int | None) -> str | None:
    if not call.reachable:
        return "runs inside a loop, a branch or a compiled function of its own"
    if "float" not in str(tensor.dtype):
        return _NOT_FLOAT
    # Ragged and sparse tensors have no rectangular block of values.
    if hasattr(tensor, "values") or hasattr(tensor, "indices") or getattr(tensor.shape, "rank", 0) is None:
        return "returns a tensor of no fixed form"
    if len(tensor.shape) == 0 or tensor.shape[0] not in (rows, None):
        return "does not return one row per input"
    return None


def _presets(call: Call, readable: set[Call]) -> frozenset[str]:
    layer = call.layer
    inner = [other for other in call.walk() if other is not call and other in readable]
    if inner:
        # A block's output repeats that of its last layer, unless it has weights or arithmetic of its own.
        own_weights = call.path and _own_weights(layer)
        idle_inside = all(_is(other.layer, _REARRANGING + _IDLE) for other in inner)
        if _is(layer, ("Functional", "Sequential", "Pipeline")) or not (own_weights or idle_inside):
            return frozenset()
    presets = set() if _is(layer, ("Flatten",)) else {"deepxplore"}
    if not _is(layer, _REARRANGING + _IDLE + _AUGMENTING):
        presets.add("default")
    if _is(layer, _WEIGHTED):
        presets.add("weighted")
    return frozenset(presets)


def _own_weights(layer: Any) -> list[Any]:
    below = {id(w) for child in backend.layers_of(layer, include_self=False) for w in child.weights}
    return [weight for weight in layer.weights if id(weight) not in below]


def _declared_axis(layer: Any, rank: int) -> int | None:
    """The channel axis, counted without the batch axis, if the layer says where it is."""
    if isinstance(layer, keras.layers.TimeDistributed):
        inner = _declared_axis(layer.layer, rank - 1)
        return inner if inner is None or inner < 0 else inner + 1
    if isinstance(layer, keras.layers.BatchNormalization | keras.layers.GroupNormalization):
        return layer.axis % rank - 1 if layer.axis % rank < rank - 1 else -1
    if _is(layer, _WEIGHTED + _REARRANGING + ("BasePooling", "BaseGlobal", "UpSampling", "Resizing")):
        layer = getattr(layer, "forward_layer", layer)
        form = getattr(layer, "data_format", None)
        if form == "channels_first":
            return rank - 2 - layer.cell.rank if _is(layer, ("RNN",)) else 0  # sequences have time in front
        if form == "channels_last":
            return -1
    return -1 if _is(layer, _CHANNELS_LAST) else None


def _channel_axes(calls: list[Call]) -> dict[int, int]:
    """By tensor id. A layer with no data format, such as ReLU, keeps the axis of its input."""
    calls = [call for call in calls if call.reachable and call.outputs]
    by_id: dict[int, int] = {}
    by_shape: dict[tuple[Any, ...], int] = {}  # bridges casts and bare operations between layers
    for call in calls:
        alike = [tensor for tensor in call.inputs[:1] if _rank(tensor) == _rank(call.outputs[0])]
        for tensor in call.outputs + alike:
            axis = _declared_axis(call.layer, _rank(tensor)) if _rank(tensor) > 2 else None
            if axis is not None:
                by_id.setdefault(id(tensor), axis)
                by_shape.setdefault(tuple(tensor.shape)[1:], axis)
    for call in calls:
        for tensor in call.outputs:
            if id(tensor) in by_id or _rank(tensor) < 3:
                continue
            axis = None
            if call.inputs and _rank(call.inputs[0]) == _rank(tensor):
                axis = by_id.get(id(call.inputs[0]))
            if axis is not None and isinstance(call.layer, keras.layers.Permute):
                axis = list(call.layer.dims).index(axis % len(call.layer.dims) + 1)
            elif axis == 0 and _moved_to_end(tuple(call.inputs[0].shape)[1:], tuple(tensor.shape)[1:]):
                axis = -1
            by_id[id(tensor)] = by_shape.get(tuple(tensor.shape)[1:], -1) if axis is None else axis
    return by_id


def _moved_to_end(before: tuple[Any, ...], after: tuple[Any, ...]) -> bool:
    """Whether a custom layer has, by its shapes, turned channels_first into channels_last."""
    return before != after == (*before[1:], before[0])


def _rank(tensor: Any) -> int:
    return getattr(tensor.shape, "rank", None) or getattr(tensor, "ndim", None) or 0


def _before_pixel_head(calls: list[Call], head: Any, usable: dict[str, tuple[Call, Any]]) -> str | None:
    """In a model with an output for each pixel: the path of the tensor that its last convolution reads."""
    last = next((call for call in reversed(calls) if not call.children and _is(call.layer, _WEIGHTED)), None)
    if head is None or len(head.shape) < 3 or last is None or not _is(last.layer, ("BaseConv", "BaseSeparableConv")):
        return None
    read = (path for path, (_, tensor) in usable.items() if any(tensor is given for given in last.inputs))
    return next((path for path in read if not path.endswith(":input")), None)


def _final_dense(calls: list[Call], head: Any) -> Call | None:
    """The Dense layer that feeds `head`; failing that, the last one to run."""
    leaves = [call for call in calls if call.reachable and not call.children]
    for call in reversed(leaves):
        if head is not None and any(tensor is head for tensor in call.outputs):
            if isinstance(call.layer, keras.layers.Dense):
                return call
            head = call.inputs[0] if len(call.inputs) == 1 else None
    return next((call for call in reversed(leaves) if isinstance(call.layer, keras.layers.Dense)), None)
