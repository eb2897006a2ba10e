"""What one forward pass per input tells: accuracy, coverage, surprise and the order to test in."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from kerascov import backend, coverage, surprise
from kerascov.core.cost import Cost
from kerascov.core.errors import InputError
from kerascov.coverage.registry import resolve
from kerascov.models import data
from kerascov.models.bound import BoundModel
from kerascov.probe.reader import Activations, View, checked
from kerascov.selection.scores import UNCERTAINTY

_MOST_TRACE_VALUES = 2048


@dataclass(frozen=True, eq=False)
class CleanPass:
    predicted: np.ndarray
    gini: np.ndarray
    surprise: np.ndarray | None
    coverage: coverage.CoverageResult
    notes: list[str]
    cost: Cost


class CleanPassReader:
    def __init__(self, model: Any, bound: BoundModel, sample: Any, has_reference: bool, batch_size: int) -> None:
        self._bound_model, self._size = bound, batch_size
        self._tracker = coverage.Tracker(model, resolve(None, has_reference))
        self._coverage_state, probe = self._tracker._opened(sample), self._tracker._reader
        traces = [
            View(probe.taps.layout([tap.path])) for tap in probe.taps.taps.values() if "penultimate" in tap.presets
        ]
        traces = [view for view in traces if view.layout.size <= _MOST_TRACE_VALUES]
        self._views = (*self._coverage_state.views, *traces)
        self._trace = f"values{len(self._coverage_state.views)}" if traces else None

        def step(rows: Any, _: Any) -> Activations:
            (_, logits), reading = probe.watch(lambda: bound.forward(rows), self._views)
            return {**reading, "logits": logits}

        self._step = backend.compile(step, bound.model, key=("survey", bound.key, probe.key, self._views))

    def seconds_per_input(self, x: Any) -> float:
        batch = data.take(x, slice(self._size))
        self._step(batch)
        started = time.perf_counter()
        self._step(batch)
        return (time.perf_counter() - started) / data.count(batch)

    def __call__(self, x: Any, reference: Any) -> CleanPass:
        known: list[Activations] = []
        seen: list[Activations] = []
        coverage_state = self._coverage_state
        references = (
            0 if reference is None else coverage_state.adapt(coverage_state.gather(self._readings(reference, known)))
        )
        coverage_state.feed(self._readings(x, seen))
        found, scores, notes = data.concatenate(seen), None, []
        if reference is None:
            notes.append("Surprise and the range criteria need training inputs as a reference, and none were given.")
        elif self._trace is None:
            notes.append("Surprise was left out: the model has no final dense layer with at most 2,048 inputs.")
        else:
            fitted = data.concatenate(known)
            try:
                scores = surprise.DSA().adapt(fitted["trace"], fitted["class"]).score(found["trace"], found["class"])
            except InputError as error:
                notes.append(f"Surprise was left out. {error}")
        cost = Cost(references + data.count(x))
        return CleanPass(found["class"], found["gini"], scores, self._tracker.result(), notes, cost)

    def _readings(self, x: Any, kept: list[Activations]) -> Iterator[Activations]:
        for start in range(0, data.count(x), self._size):
            reading = checked(self._step(data.take(x, slice(start, start + self._size))), self._views, start)
            logits = reading.pop("logits")
            kept.append(
                {"class": self._bound_model.decision(logits).argmax(axis=1), "gini": UNCERTAINTY["deep_gini"](logits)}
            )
            if self._trace:
                kept[-1]["trace"] = reading.pop(self._trace)
            yield reading
