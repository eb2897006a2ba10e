"""Coverage as fuzzers read it: from the same pass that gives the logits."""

from typing import Any

import numpy as np
from keras import ops

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.core.errors import InputError
from kerascov._src.core.identity import fingerprint
from kerascov._src.measure.coverage.criteria import resolve
from kerascov._src.measure.coverage.criterion import Criterion, State
from kerascov._src.measure.coverage.tracker import Tracker
from kerascov._src.problem.problem import Problem
from kerascov._src.search.fuzzing.context import FuzzContext, Rows


def one_criterion(criterion: Any, reference: Any) -> Criterion:
    first, *others = resolve("nc" if criterion is None else criterion)
    if others:
        raise InputError("A fuzzer follows one criterion, such as criterion='nc'; got several.")
    if first.needs_reference and reference is None:
        raise InputError(f"{first.name} needs reference data, usually the training inputs: pass reference=.")
    return first


class CoverageFeedback:
    """One criterion on one model. The suite's state is kept by the caller, so that it can be saved."""

    def __init__(
        self, context: FuzzContext, criterion: Criterion, reference: Any = None, problem: Problem | None = None
    ) -> None:
        self._problem = problem or context.problem
        tracker = Tracker(self._problem.spec, criterion, batch_size=context.batch_size)
        if criterion.needs_reference and context.references:
            tracker.adapt_to(context.references, context.sample)
        elif criterion.needs_reference:
            context.counts["forward"] += tracker.adapt(reference).result().cost.forward
        self._state, self.probe = tracker.bind(context.sample), tracker.probe
        context.references = self._state.references or context.references
        self.criterion, self.layout = self._state.criteria[criterion.name], self._state.layouts[criterion.name]
        self.key = self._state.views, self._problem.key
        ranges = [(fitted.low, fitted.high) for fitted in self._state.references.values()]
        context.basis.append([repr(self.layout), fingerprint(ranges)])

    def read(self, x: Tensor, given: Rows) -> Rows:
        """Inside a compiled function: the "logits" and the probe's reading."""
        logits, reading = self.probe.watch(lambda: self._problem.outputs(x, given["other_inputs"]), self._state.views)
        # Without classes, all inputs are of one.
        classes = ops.argmax(logits, axis=1) if self._problem.classes else ops.zeros((ops.shape(x)[0],), "int32")
        return {**reading, "logits": logits, "classes": classes}

    def neurons(self, x: Tensor, given: Rows) -> tuple[Rows, Tensor]:
        """Inside a compiled function, for NC: the "logits" and "scaled" neurons, and the raw neurons."""
        reading = self.read(x, given)
        neurons = self._state.neurons(reading, self.criterion.name)
        return {"logits": reading["logits"], "scaled": neurons.scaled}, neurons.values

    def profiles(self, reading: Rows) -> np.ndarray:
        return self._state.profiles(reading)[self.criterion.name]

    def empty(self) -> State:
        return self.criterion.start(self.layout)

    def absorb(self, suite: State, profiles: np.ndarray) -> tuple[State, np.ndarray]:
        """Add, in order, each input that still brings something new. Returns the suite and which did."""
        added = self.criterion.gain(suite, profiles) > 0
        for i in np.flatnonzero(added):
            added[i] = self.criterion.gain(suite, profiles[i : i + 1])[0] > 0
            if added[i]:
                suite = self.criterion.update(suite, profiles[i : i + 1])
        return suite, added

    def incoming_weights(self) -> np.ndarray:
        """Each neuron's mean incoming weight; 0 in a layer without a kernel."""
        parts, layers = [], {id(layer): layer for layer in backend.layers_of(self.probe.model)}
        for path, width in zip(self.layout.paths, self.layout.widths, strict=True):
            kernel = getattr(layers[self.probe.taps.taps[path].layer_id], "kernel", None)
            fits = kernel is not None and kernel.shape[-1] == width
            parts.append(ops.convert_to_numpy(kernel).reshape(-1, width).mean(0) if fits else np.zeros(width))
        return np.concatenate(parts)
