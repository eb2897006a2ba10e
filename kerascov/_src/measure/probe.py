"""One forward pass that reads the neurons of any Keras model."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops, tree

from kerascov._src import backend
from kerascov._src.backend.calling import Call, recording
from kerascov._src.backend.running import trace_only
from kerascov._src.core.context import overlapped
from kerascov._src.core.errors import First, InputError, NotFinite, row_number, warn
from kerascov._src.measure.neurons import NeuronLayout, Neurons, Reducer
from kerascov._src.measure.taps import Layers, Taps, is_preset, tensors_by_path
from kerascov._src.problem import data, frames
from kerascov._src.problem.checks import declared_inputs, explained, keras_model, refuse_black_box
from kerascov._src.problem.fidelity import examine
from kerascov._src.problem.logits import LogitSource
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.source import Source
from kerascov._src.problem.wrappers import Classifier, Wrapper

#: As text, which files can hold. None where there is no order to keep.
Columns = list[str] | None
#: Tensors or arrays with one row per input: "values0" for the first view, and so on.
Activations = dict[str, Any]

# The batch size of the discovery trace: a prime that is unlikely to be any other dimension.
_ROWS = 101
# Batches are split to this many neuron values, which only a large model read per element reaches.
_READING_VALUES = 1 << 24


def columns_of(model: Any, reference: Any) -> Columns:
    """None for anything but a frame, and where the model picks columns by their names."""
    if not data.is_frame(frame := data.unpack(reference)[0]):
        return None
    return None if frames.takes_columns(keras_model(model), frame) else list(map(str, frame.columns))


def in_order(columns: Columns, x: Any) -> Any:
    """A frame, alone or with its labels, with these columns alone. Other data stays as it is."""
    if isinstance(x, tuple) and x:
        return in_order(columns, x[0]), *x[1:]
    if columns is None or not data.is_frame(x) or list(map(str, x.columns)) == columns:
        return x
    return frames.in_order(x.rename(columns=str), columns, "the reference data has")


class View(NamedTuple):
    layout: NeuronLayout
    scaled: bool = False  # whether each layer's extremes are read too


def has_classes(model: Any) -> bool:
    return isinstance(model, Classifier) or not isinstance(model, Wrapper)


class Probe:
    """Reads neurons from a model, or from a wrapper such as `Classifier`.

    Args:
        sample: A checked batch, such as a `Source` yields.
        classes_for: The name of a method that needs predicted classes. Readings then hold "classes". All inputs of a
            task are of class 0.
    """

    def __init__(self, model: Any, sample: Any, classes_for: str = "") -> None:
        refuse_black_box(model, classes_for or "Reading activations", "neurons")
        self.model, self._spec, self._classes_for = keras_model(model), model, classes_for
        self._bind(sample)

    def _bind(self, sample: Any) -> None:
        model, classes_for = self._spec, self._classes_for
        method = classes_for if has_classes(model) else ""
        self._problem = Problem(model, sample, classes_for=method) if classes_for else None
        form = repr(tree.map_structure(lambda array: f"{tuple(array.shape[1:])} {array.dtype}", sample))
        self.key = form, self._problem and self._problem.key
        self._known = known = backend.memo(self.model, ("taps", self.key))
        if not known:
            known["taps"] = self._discover(sample)
        self.taps: Taps = known["taps"]
        self._compiled: dict[tuple[View, ...], backend.Compiled] = {}

    def watch(self, forward: Callable[[], Any], views: Sequence[View]) -> tuple[Any, Activations]:
        """Inside a compiled function: the result of `forward()`, and the neurons of the pass it made.

        `forward` calls the model once. The neurons are differentiable.
        """
        with recording(self.model) as calls:
            result = forward()
        return result, reduce_calls(calls, self.taps, views, promptly=True)

    def read(self, x: Any, views: Sequence[View]) -> Activations:
        """The neurons of one batch of arrays."""
        views = tuple(views)
        if views not in self._compiled:

            def step(rows: Any, _: Any) -> Activations:
                with backend.fast_kernels(exact=True):  # other rounding would break ties between neurons
                    outputs, reading = self.watch(lambda: self._forward(rows), views)
                if self._problem is not None:
                    if not self._problem.classes:
                        outputs = ops.mean(ops.reshape(outputs, (ops.shape(outputs)[0], -1)), axis=1, keepdims=True)
                    reading["classes"] = ops.argmax(outputs, axis=1)
                    # A NaN output has an argmax too, which must not pass for a prediction.
                    reading["margin"] = ops.amax(outputs, axis=1)
                return reading

            self._compiled[views] = backend.compile(step, self.model, key=("probe", self.key, views))
        with explained(x):
            return self._compiled[views](x)

    def stream(self, batches: Iterator[data.Batch], views: Sequence[View]) -> Iterator[Activations]:
        """The checked reading of each batch, in order."""

        def work(batch: data.Batch) -> Activations:
            return checked(self.read(batch.x, views), views, batch.indices)

        def examined() -> Iterator[data.Batch]:
            for number, batch in enumerate(batches):
                if not number:
                    self._examine(batch.x)
                yield batch

        most = max(1, _READING_VALUES // sum(view.layout.size for view in views))
        return overlapped(work, (part for batch in examined() for part in batch.split(most)), lambda batch: batch.x)

    def _examine(self, sample: Any) -> None:
        """A tracker keeps its probe from call to call, and the model may be edited in between."""
        if backend.memo(self.model, ("taps", self.key)) is not self._known:
            self._bind(sample)
        if self._problem is None:
            for doubt in examine(self.model, sample).doubts:
                warn(doubt)

    def classes_of(self, outputs: list[Any]) -> Any:
        """The predicted classes, from the flattened outputs of a pass that someone else made."""
        if self._problem is None:
            raise InputError("This probe was not made for classes.")
        if not self._problem.classes:
            return ops.zeros(ops.shape(outputs[0])[:1], "int32")
        activated = self._problem.inspection.logit_source.source != "output"
        logits = LogitSource("logarithm" if activated else "output").logits(outputs[self._problem.inspection.head], [])
        return ops.argmax(self._problem.objective.decision(logits), axis=1)

    def _forward(self, x: Any) -> Any:
        if self._problem is None:
            return backend.call(self.model, x)
        first, *others = tree.flatten(x)
        return self._problem.outputs(first, others)

    def _discover(self, sample: Any) -> Taps:
        rows = next((tensor.shape[0] for tensor in declared_inputs(self.model) if tensor.shape[0]), _ROWS)
        found = []

        def inspect(x: Any) -> None:
            with recording(self.model) as calls:
                backend.call(self.model, x)
            heads = calls[-1].outputs if calls else []
            head = heads[self._problem.inspection.head] if self._problem else heads[0] if len(heads) == 1 else None
            found.append(Taps(self.model, calls, rows, head))

        with explained(sample):
            trace_only(inspect, sample, rows)
        return found[-1]


def reduce_calls(calls: list[Call], taps: Taps, views: Sequence[View], promptly: bool = False) -> Activations:
    """Reduce recorded layer outputs to neurons. Views that share a layer share the work."""
    tensors = tensors_by_path(calls)
    reducer = Reducer(list(tensors.values()), promptly)
    reading = {}
    for index, (layout, scaled) in enumerate(views):
        columns, ends = [], []
        for path, width in zip(layout.paths, layout.widths, strict=True):
            if path not in tensors or not tensors[path][0].reachable:
                raise InputError(f"Layer '{path}' did not run in this pass. Leave it out with layers=[...].")
            values = reducer.values(*tensors[path], taps.taps[path].axis, layout.granularity)
            columns.append(_of_width(values, width, path))
            if scaled:
                ends.append(reducer.limits(*tensors[path]))
        reading[f"values{index}"] = ops.concatenate(columns, axis=1)
        if scaled:
            reading[f"low{index}"], reading[f"high{index}"] = (ops.stack(e, axis=1) for e in zip(*ends, strict=True))
    return reading


def _of_width(values: Any, width: int, path: str) -> Any:
    if values.shape[1] is None:
        return ops.reshape(values, (ops.shape(values)[0], width))
    if values.shape[1] != width:
        raise InputError(
            f"Layer '{path}' had {width} neurons, but has {values.shape[1]} on these inputs. Give all inputs "
            "one shape, or use granularity='channel'."
        )
    return values


def neurons_of(reading: Activations, views: Sequence[View], index: int) -> Neurons:
    values, low, high = (reading.get(f"{part}{index}") for part in ("values", "low", "high"))
    return Neurons(views[index].layout, values, low, high, reading.get("classes"))


def checked(reading: Activations, views: Sequence[View], first: First = 0) -> Activations:
    """Refuse NaN and infinity, naming the layer and the input. `first` is the index of row 0."""
    owners = {f"values{index}": view.layout for index, view in enumerate(views)} | {"margin": None}
    for name, layout in owners.items():
        if name in reading and not np.isfinite(reading[name]).all():
            row, *column = np.argwhere(~np.isfinite(reading[name]))[0]
            where = f"Layer '{layout.paths[layout.layer_of[column[0]]]}'" if layout else "The model's output"
            raise NotFinite(
                f"{where} is NaN or infinite for input {row_number(first, row)}. Check the model's weights and the "
                "data's scale."
            )
    return reading


def peeked(model: Any, x: Any, batch_size: int | None) -> tuple[Any, Iterator[data.Batch]]:
    """The first batch's inputs, and all the batches, from a single pass over the data."""
    batches = Source(model, x).batches(batch_size)
    first = next(batches)
    return first.x, itertools.chain([first], batches)


def activations(
    model: Any, x: Any, layers: Layers = None, granularity: str = "channel", *, batch_size: int | None = None
) -> dict[str, np.ndarray]:
    """Read the raw neuron values of each layer, in inference mode.

    Args:
        layers: Names, paths or layer objects, or one of these presets. "default": all but input, rearranging and
            dropout-like layers. "deepxplore": all but input and Flatten. "weighted": conv, dense and recurrent.
            "penultimate": the input of the final dense layer, or of the final convolution if there is an output for
            each pixel.
        granularity: "channel" averages each channel over its positions; "element" keeps every scalar.

    Returns:
        For each layer's path, an array shaped (inputs, neurons). A layer inside a nested model or block has a path such
            as "backbone/conv". A layer's second call is "path#2", and its second output "path:1".

    Example:
        ```python
        for path, values in kc.activations(model, x).items():
            print(path, values.shape)
        ```
    """
    sample, batches = peeked(model, x, batch_size)
    probe = Probe(model, sample)
    layout = probe.taps.layout(layers, granularity)
    if is_preset(layers):
        probe.taps.warn_of_skipped()
    parts = [reading["values0"] for reading in probe.stream(batches, [View(layout)])]
    return {
        path: np.concatenate([values[:, columns] for values in parts])
        for path, columns in zip(layout.paths, layout.slices, strict=True)
    }
