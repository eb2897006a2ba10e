"""What one forward pass per input tells, and when accuracy is low, which scaling or order of classes would fit."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special
from scipy.optimize import linear_sum_assignment

from kerascov import coverage, surprise
from kerascov._src import backend
from kerascov._src.core.context import Cost, RunContext
from kerascov._src.core.errors import InputError, NotFinite, Remedy
from kerascov._src.measure.coverage.criteria import resolve
from kerascov._src.measure.performance import scorer_of
from kerascov._src.measure.probe import Activations, View, checked
from kerascov._src.measure.scores import uncertainty
from kerascov._src.problem import data
from kerascov._src.problem.logits import AS_LOGITS, without_classes
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.space import InputSpace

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
    statistics: np.ndarray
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
            if not data.has_gaps((rows.x, reference and reference.x)):
                raise
            why = "The model has layers whose neurons are NaN for an empty cell"
    if found is None:
        parts = rows.split(problem.batch_size)
        found = data.concatenate([judged(problem.predict_logits(one.x, one.indices), one.y) for one in parts])
        scores, covered, references = None, None, 0
        notes = [f"{why}, so it has no coverage and no surprise."]
    found.pop("trace", None)
    cost = Cost(references + rows.size)
    others: Any = {"surprise": scores, "coverage": covered, "references": references, "notes": notes, "cost": cost}
    return CleanPass(**found, scored_by=scored_by, **others)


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
    references = 0 if reference is None else state.adapt(readings(reference._replace(y=None), known))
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


_INPUTS = 200
_GAIN, _LEAST_GAINED = 0.1, 12  # in accuracy and in inputs, for another reading of the data to count as the right one
_NEAR = 0.3  # of the way from chance to perfect


def check_classifies(problem: Problem) -> None:
    """Without labels, only its final activation or its loss shows that a model is a classifier."""
    if problem.objective.usual_label is not None:
        problem.doubt("Without labels, a detector that always or never raises an alarm holds up. Label normal data 0.")
    loss = str(getattr(problem.model, "loss", None)).lower()
    stated = getattr(problem.spec, "from_logits", True) is not None or getattr(problem.spec, "threshold", None)
    if not problem.classes or stated or problem.inspection.logit_source.source != "output" or "entropy" in loss:
        return
    message = (
        "The model has a linear output and there are no labels, so nothing shows that it classifies. If it does, give "
        f"labels or pass {AS_LOGITS}. {without_classes('', 'Regression')}"
    )
    if math.prod(problem.output_shape[1:]) == 1:
        raise InputError(message)
    problem.doubt(f"Its largest output was taken for its class. {message}")


def explain(
    problem: Problem, rows: data.Batch, statistics: np.ndarray, space: InputSpace, run: RunContext, rest: float
) -> str | None:
    """`rest` is the accuracy outside a weak slice. A reading that only mends that slice is not the right one."""
    x, y = rows.x, rows.y
    if y is None or not problem.classes:
        return None
    predicted = statistics[:, 1].astype(int)
    accuracy, chance = float(np.mean(predicted == y)), 1 / problem.classes
    floor = chance + _NEAR * (1 - chance)

    def ranking(statistics: np.ndarray) -> float:
        """With two classes, accuracy depends on the threshold, and only the AUC shows what the model can tell apart."""
        by = scorer_of(problem.objective)
        return by.scores(by.rows(statistics)).get("auc", math.nan)

    def clearly(rows: slice) -> float:
        """What another reading must reach on these rows."""
        gained = float(np.mean(predicted[rows] == y[rows])) + max(_GAIN, _LEAST_GAINED / len(y[rows]))
        return max(gained, floor, min(rest + _GAIN / 2, 0.95))

    if accuracy + _GAIN > 1 or len(y) < 2:
        return None
    text = (
        f"Clean accuracy is {accuracy:.1%}, and chance is {chance:.1%}. The scaling of the inputs or the order of the "
        "classes is probably wrong, so the other figures mean little."
    )
    values, other_inputs = problem.split(data.take(x, slice(min(len(y), _INPUTS))))
    tried = [(0.0, "")]
    for name, scaled in _scalings(values, space) if clearly(slice(_INPUTS)) <= 1 and problem.inputs.chosen else ():
        if run.stopped():
            break
        run.spend(Cost(len(scaled)))
        with contextlib.suppress(InputError):  # the model may be undefined outside its bounds
            outputs = problem.usual_outputs(problem.join(scaled, other_inputs))
            found = problem.objective.measured(outputs, y[:_INPUTS])
            if not (np.ptp(predicted) and ranking(found) < ranking(statistics[:_INPUTS]) + _GAIN / 2):
                tried.append((float(np.mean(found[:, 1] == y[:_INPUTS])), name))
    if (best := max(tried, key=lambda entry: entry[0]))[0] >= clearly(slice(_INPUTS)):
        return f"{text} It is {best[0]:.1%} with {best[1]}."
    # An order is chosen on half of the inputs and scored on the rest, since some order fits any few.
    counts = np.zeros((problem.classes,) * 2)
    np.add.at(counts, (y[::2], predicted[::2]), 1)
    order = linear_sum_assignment(counts, maximize=True)[1]
    matched, auc = float(np.mean(order[y[1::2]] == predicted[1::2])), ranking(statistics)
    if matched >= clearly(slice(1, None, 2)) and not auc >= chance:
        moves = [f"{label} as {order[label]}" for label in np.unique(y) if order[label] != label]
        more = ", …" if len(moves) > 12 else ""
        how = Remedy("", " (--classes sets the order)")
        return f"{text} It is {matched:.1%} if label {', '.join(moves[:12])}{more} is read{how}."
    if accuracy >= floor or auc >= floor:
        return None
    resized = ""
    if values.ndim > 2:
        resized = f" If the images were resized, try {Remedy('another way', 'another --resize or --fit')}."
    return (
        f"{text} No common scaling or other order fits, so the model may be untrained or meant for other data.{resized}"
    )


def _scalings(values: np.ndarray, space: InputSpace) -> Iterator[tuple[str, np.ndarray]]:
    try:
        images = space.to_images(values)
    except InputError:
        yield (
            f"each column standardised{Remedy('', ' (--mean, --std)')}",
            (values - values.mean(0)) / (values.std(0) + 1e-12),
        )
        return

    def listed(numbers: Any) -> str:
        return ",".join(f"{number:.3f}" for number in numbers)

    own = images.mean(axis=(0, 1, 2)), images.std(axis=(0, 1, 2)) + 1e-6
    mean, std = map(listed, own)
    options: list[tuple[str, str, tuple[Any, ...]]] = [
        ("pixels from 0 to 1", "--scale 1/255, or --scale 1 for data from 0 to 1", ((0, 1),)),
        ("pixels from 0 to 255", "--scale 1, or --scale 255 for data from 0 to 1", ((0, 255),)),
        ("pixels from -1 to 1", "--mean 0.5 --std 0.5", ((0, 1), 0.5, 0.5)),
        ("the data's own mean and deviation", f"--mean {mean} --std {std}", ((0, 1), *own)),
        ("the data's own mean taken off", f"--mean {mean}", ((0, 1), own[0])),
    ]
    if images.shape[3] == 3:
        torch, caffe = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), (103.939, 116.779, 123.68)
        options.append(
            ("ImageNet's statistics", f"--mean {listed(torch[0])} --std {listed(torch[1])}", ((0, 1), *torch))
        )
        flags = f"--scale 1 --bgr --mean {listed(caffe)}, with --scale 255 for data from 0 to 1"
        options.append(("Caffe's preprocessing", flags, ((0, 255), caffe, 1, "bgr")))
    for name, flags, arguments in options:
        scaled = InputSpace(*arguments, data_format=space.data_format).from_images(images)  # type: ignore[misc]
        yield str(Remedy(name, f"{name} ({flags})")), scaled.reshape(values.shape)
    yield "the images inverted", space.from_images(1 - images).reshape(values.shape)
