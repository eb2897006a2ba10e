"""What one forward pass per input tells: accuracy, coverage, surprise and the order to test in."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from kerascov import coverage, surprise
from kerascov._src import backend
from kerascov._src.core.context import Cost
from kerascov._src.core.errors import InputError, NotFinite
from kerascov._src.measure.coverage.criteria import resolve
from kerascov._src.measure.probe import Activations, View, checked
from kerascov._src.measure.scores import uncertainty
from kerascov._src.problem import data
from kerascov._src.problem.problem import Problem

_MOST_TRACE_VALUES = 2048


@dataclass(frozen=True, eq=False)
class CleanPass:
    """With a row per input. Without labels, none is wrong."""

    predicted: np.ndarray  # the class; 0 if the model has none
    wrong: np.ndarray
    label: np.ndarray  # in words
    answer: np.ndarray  # in words
    score: np.ndarray  # what to test first has the highest
    margin: np.ndarray  # the label's probability less the best other's; 0 without classes
    scored_by: str  # "deep_gini", or "loss" for a model that gives no probabilities
    metrics: dict[str, float]
    surprise: np.ndarray | None
    coverage: coverage.CoverageResult | None
    references: int
    notes: list[str]
    cost: Cost


def clean_pass(problem: Problem, rows: data.Batch, reference: data.Batch | None, names: Sequence[str]) -> CleanPass:
    objective, scored_by = problem.objective, "deep_gini"

    def judged(logits: np.ndarray, y: np.ndarray | None) -> Activations:
        """Outputs can be as large as images, so only what they show is kept."""
        nonlocal scored_by
        outputs, choices = objective.decision(logits), objective.choices(logits)
        answers = objective.predicted(outputs)
        labels, scored_by = answers if y is None else y, "loss" if choices is None else "deep_gini"
        return {
            "predicted": answers if problem.classes else np.zeros(len(answers), int),
            "wrong": objective.failed(outputs, labels) & (y is not None),
            "label": np.array([objective.in_words(one, names) for one in labels], object),
            "answer": np.array([objective.in_words(one, names) for one in answers], object),
            "score": objective.zero_order(logits, labels) if choices is None else uncertainty("deep_gini", choices),
            "margin": _label_margin(logits, labels) if problem.classes else np.zeros(len(answers)),
            "statistics": objective.measured(outputs, labels),
        }

    why, found = "A black box shows no neurons", None
    covered: coverage.CoverageResult | None
    if problem.has_gradients:
        try:
            found, fitted, covered, references = _with_neurons(problem, rows, reference, judged)
            scores, notes = _surprise(problem, found, fitted)
        except NotFinite:
            if not problem.inputs.has_gaps:
                raise
            why = "The model has layers whose neurons are NaN for an empty cell"
    if found is None:
        parts = rows.split(problem.batch_size)
        found = data.concatenate([judged(problem.predict_logits(one.x, one.indices), one.y) for one in parts])
        scores, covered, references = None, None, 0
        notes = [f"{why}, so it has no coverage and no surprise."]
    metrics = objective.metrics(found.pop("statistics"))
    found.pop("trace", None)
    cost = Cost(references + rows.size)
    others: Any = {"surprise": scores, "coverage": covered, "references": references, "notes": notes, "cost": cost}
    return CleanPass(**found, scored_by=scored_by, metrics=metrics, **others)


def _label_margin(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    chances = special.softmax(logits.astype(np.float64), axis=1)
    own = np.arange(logits.shape[1]) == labels[:, None]
    return chances[own] - np.where(own, 0, chances).max(axis=1)


def _with_neurons(
    problem: Problem, rows: data.Batch, reference: data.Batch | None, judged: Any
) -> tuple[Activations, Activations | None, coverage.CoverageResult, int]:
    tracker = coverage.Tracker(problem.spec, resolve(None, reference is not None))
    state, probe = tracker.open(data.few(rows.x)), tracker.probe
    traces = [View(probe.taps.layout([tap.path])) for tap in probe.taps.taps.values() if "penultimate" in tap.presets]
    views = (*state.views, *(view for view in traces if view.layout.size <= _MOST_TRACE_VALUES and problem.classes))
    trace = f"values{len(state.views)}" if len(views) > len(state.views) else None

    def step(x: Any, _: Any) -> Activations:
        (_, logits), reading = probe.watch(lambda: problem.forward(x), views)
        return {**reading, "logits": logits}

    run = backend.compile(step, problem.model, key=("clean pass", problem.key, probe.key, views))

    def readings(rows: data.Batch, kept: list[Activations]) -> Iterator[Activations]:
        for batch in rows.split(problem.batch_size):
            reading = checked(run(batch.x), views, batch.indices)
            kept.append(judged(reading.pop("logits"), batch.y))
            if trace:
                kept[-1]["trace"] = reading.pop(trace)
            yield reading

    known: list[Activations] = []
    seen: list[Activations] = []
    references = 0 if reference is None else state.adapt(state.gather(readings(reference._replace(y=None), known)))
    state.feed(readings(rows, seen))
    return data.concatenate(seen), data.concatenate(known) if known else None, tracker.result(), references


def _surprise(problem: Problem, found: Activations, fitted: Activations | None) -> tuple[Any, list[str]]:
    if not problem.classes:
        return None, ["Surprise was left out, since DSA needs one class for each input."]
    if fitted is None:
        return None, ["Surprise and the range criteria need training inputs as a reference, and none were given."]
    if "trace" not in found:
        return None, ["Surprise was left out: the model has no final dense layer with at most 2,048 inputs."]
    try:
        return surprise.DSA().adapt(fitted["trace"], fitted["predicted"]).score(found["trace"], found["predicted"]), []
    except InputError as error:
        return None, [f"Surprise was left out. {error}"]
