"""What one forward pass per input tells: accuracy, coverage, surprise and the order to test in."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from kerascov import backend, coverage, surprise
from kerascov.core.cost import Cost
from kerascov.core.errors import InputError
from kerascov.coverage.registry import resolve
from kerascov.coverage.tracking import Tracking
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
    references: int
    notes: list[str]
    cost: Cost


def clean_pass(bound: BoundModel, rows: data.Batch, reference: data.Batch | None, batch_size: int) -> CleanPass:
    tracker = coverage.Tracker(bound.spec, resolve(None, reference is not None))
    tracking = Tracking(tracker)
    state, probe = tracking.open(data.few(rows.x)), tracking.probe
    traces = [View(probe.taps.layout([tap.path])) for tap in probe.taps.taps.values() if "penultimate" in tap.presets]
    views = (*state.views, *(view for view in traces if view.layout.size <= _MOST_TRACE_VALUES))
    trace = f"values{len(state.views)}" if len(views) > len(state.views) else None

    def step(x: Any, _: Any) -> Activations:
        (_, logits), reading = probe.watch(lambda: bound.forward(x), views)
        return {**reading, "logits": logits}

    run = backend.compile(step, bound.model, key=("clean pass", bound.key, probe.key, views))

    def readings(rows: data.Batch, kept: list[Activations]) -> Iterator[Activations]:
        for batch in data.split([rows], batch_size):
            reading = checked(run(batch.x), views, batch.first)
            logits = reading.pop("logits")
            classes = bound.objective.predicted(bound.objective.decision(logits))
            kept.append({"class": classes, "gini": UNCERTAINTY["deep_gini"](logits)})
            if trace:
                kept[-1]["trace"] = reading.pop(trace)
            yield reading

    known: list[Activations] = []
    seen: list[Activations] = []
    references = 0 if reference is None else state.adapt(state.gather(readings(reference, known)))
    state.feed(readings(rows, seen))
    found, scores, notes = data.concatenate(seen), None, []
    if reference is None:
        notes.append("Surprise and the range criteria need training inputs as a reference, and none were given.")
    elif trace is None:
        notes.append("Surprise was left out: the model has no final dense layer with at most 2,048 inputs.")
    else:
        fitted = data.concatenate(known)
        try:
            scores = surprise.DSA().adapt(fitted["trace"], fitted["class"]).score(found["trace"], found["class"])
        except InputError as error:
            notes.append(f"Surprise was left out. {error}")
    cost = Cost(references + rows.size)
    return CleanPass(found["class"], found["gini"], scores, tracker.result(), references, notes, cost)
