"""Coverage as fuzzers read it: from the same pass that gives the logits."""

from typing import Any

import numpy as np
from keras import ops

from kerascov.backend import Tensor
from kerascov.core.errors import InputError
from kerascov.coverage import NC, Criterion, Tracker
from kerascov.coverage.criterion import State
from kerascov.coverage.registry import resolve
from kerascov.fuzzing.context import Rows, Run
from kerascov.models.bound import Subject
from kerascov.runtime.identity import fingerprint


def one_criterion(criterion: Any, reference: Any) -> Criterion:
    first, *others = resolve("nc" if criterion is None else criterion)
    if others:
        raise InputError("A fuzzer follows one criterion, such as criterion='nc'; got several.")
    if first.needs_reference and reference is None:
        raise InputError(f"{first.name} needs reference data, usually the training inputs: pass reference=.")
    return first


class Guide:
    """One criterion on one model. The suite's state is kept by the caller, so that it can be saved."""

    def __init__(self, run: Run, criterion: Criterion, reference: Any = None, subject: Subject | None = None) -> None:
        self._subject = subject or run.subject
        tracker = Tracker(self._subject.spec, criterion, batch_size=run.batch_size)
        if criterion.needs_reference and run.references:
            tracker._adapt_to(run.references, run.sample)
        elif criterion.needs_reference:
            run.counts["forward"] += tracker.adapt(reference).result().cost.forward
        self._ledger, self.probe = tracker._bind(run.sample), tracker._reader
        run.references = self._ledger.references or run.references
        self.criterion, self.layout = (
            self._ledger.criteria[criterion.name],
            self._ledger.layouts[criterion.name],
        )
        self.key = self._ledger.views, self._subject.key
        ranges = [(fitted.low, fitted.high) for fitted in self._ledger.references.values()]
        run.basis.append([repr(self.layout), fingerprint(ranges)])

    def read(self, x: Tensor, given: Rows) -> Rows:
        """Inside a compiled function: the "logits" and the probe's reading."""
        logits, reading = self.probe.watch(lambda: self._subject.outputs(x, given["context"]), self._ledger.views)
        return {**reading, "logits": logits, "classes": ops.argmax(logits, axis=1)}

    def neurons(self, x: Tensor, given: Rows) -> tuple[Rows, Tensor]:
        """Inside a compiled function, for NC: the "logits" and "scaled" neurons, and the raw neurons."""
        reading = self.read(x, given)
        neurons = self._ledger.neurons(reading, self.criterion.name)
        return {"logits": reading["logits"], "scaled": neurons.scaled}, neurons.values

    def profiles(self, reading: Rows) -> np.ndarray:
        return self._ledger.profiles(reading)[self.criterion.name]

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
        parts, layers = [], {id(layer): layer for layer in self.probe.model._flatten_layers()}
        for path, width in zip(self.layout.paths, self.layout.widths, strict=True):
            kernel = getattr(layers[self.probe.taps.taps[path].layer_id], "kernel", None)
            fits = kernel is not None and kernel.shape[-1] == width
            parts.append(ops.convert_to_numpy(kernel).reshape(-1, width).mean(0) if fits else np.zeros(width))
        return np.concatenate(parts)


def neuron_guide(run: Run, threshold: float, layers: Any, subject: Subject | None = None) -> Guide:
    return Guide(run, NC(threshold, layers=layers), subject=subject)
