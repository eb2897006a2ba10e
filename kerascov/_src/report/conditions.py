"""What an audit asks of a model: the user's requirements, or by default that it holds up in every class."""

import dataclasses
import math
import numbers
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from kerascov._src.core import judgement
from kerascov._src.core.errors import InputError, Remedy
from kerascov._src.core.judgement import FAILED, INCONCLUSIVE, Ruling
from kerascov._src.core.statistics import ALPHA, FEWEST
from kerascov._src.measure.performance import ERRORS
from kerascov._src.report import terms, weak_classes
from kerascov._src.report.record import Record
from kerascov._src.report.trials import Metric, Requirement, Trial
from kerascov._src.report.weak_classes import FLOOR, Count
from kerascov._src.search.evaluation.answers import CLEAN, OWN, Metrics

#: The share of its right answers that a model must keep.
HELD = 0.9
#: A further threat needs so many inputs to fail a model, or to be a finding.
ENOUGH = 30
_SLACK = 0.2  # a class must be beyond doubt within this of the default floor


def requirements(
    given: Any, metrics: Metrics, threats: Collection[str], names: list[str]
) -> tuple[list[Requirement], dict[str, InputError]]:
    """(those of `require=` that fit this head, why each other key does not)."""
    if not isinstance(given or {}, Mapping):
        raise InputError(f"require is a dict such as {{'recall': 0.8}}; got {given!r}.")
    found, unfit = [], {}
    for key, limit in (given or {}).items():
        try:
            found += _stated(key, limit, metrics, threats, names)
        except InputError as error:
            unfit[key] = error
    return found, unfit


def _stated(key: str, limit: Any, metrics: Metrics, threats: Collection[str], names: list[str]) -> list[Requirement]:
    """A key is a metric, with a prefix for one threat or for clean inputs, and a class in brackets."""
    prefixes = {f"{name}_": name for name in (CLEAN, *threats)} | {"robust_": next(iter(threats))}
    name, part = re.fullmatch(r"(.*?)(?:\[(.+)\])?", str(key), re.DOTALL).groups()  # type: ignore[union-attr]
    prefix = max((one for one in prefixes if name.startswith(one) and name not in metrics.chosen), key=len, default="")
    name = name.removeprefix(prefix)
    name = metrics.checked(name) if part is None else _of_a_part(name, part, metrics, names)
    if isinstance(limit, bool) or not isinstance(limit, numbers.Real) or math.isnan(limit):
        raise InputError(f"The limit of {key!r} must be a number; got {limit!r}.")
    if (terms.is_share(name) or name == "worst_class_accuracy") and not 0 <= float(limit) <= 1:
        raise InputError(f"The limit of {key!r} is a share from 0 to 1, such as 0.8; got {limit!r}.")
    unders = [prefixes[prefix]] if prefix else [CLEAN, *threats] if metrics.fits_attacks(name) else [CLEAN]
    if unders[-1] != CLEAN:
        metrics.check_fits_attacks(name)
    return [Requirement(under, name, part, float(limit)) for under in unders]


def is_an_error(key: str) -> bool:
    """Whether a requirement's limit is the most that passes."""
    return key.partition("[")[0].endswith(ERRORS)


def _of_a_part(name: str, part: str, metrics: Metrics, names: list[str]) -> str:
    if part not in names:
        raise InputError(f"There is no class or output {part!r}. Choose among {', '.join(names[:20])}.")
    if name not in (known := metrics.of_parts):
        raise InputError(f"{name!r} has no figure for each class or output. Choose among {', '.join(known) or 'none'}.")
    return "accuracy" if name == "recall" else name


def rulings(record: Record) -> list[Ruling]:
    """For one head."""
    return list(required(record) if record.settings.require else by_default(record))


def by_default(record: Record) -> Iterator[Ruling]:
    if record.near_chance or not record.robustness.correct:
        yield Ruling(INCONCLUSIVE, "The data does not seem to fit the model, so mend that first.")
        return
    for trial in record.trials:
        yield from _no_part_is_lost(record, trial, 1)
        if trial.name != CLEAN:
            yield keeps_answers(record, trial)
            yield from _nothing_collapses(record, trial)
    for one in failing_slices(record):
        yield Ruling(FAILED, f"It gets {one.accuracy:.1%} of the slice “{one.slice}” right, and {one.rest:.1%} else.")
    yield from (Ruling(INCONCLUSIVE, one) for one in (*record.warnings, *record.doubts))


def _nothing_collapses(record: Record, trial: Trial) -> Iterator[Ruling]:
    """A rare class can lose much, or be swamped by false alarms, while accuracy hardly moves."""
    for status, level, way in (
        (FAILED, ALPHA, ""),
        (INCONCLUSIVE, 0.5, " More inputs would show whether it gives way."),
    ):
        for row in weak_classes.undone(trial.classes, level):
            figures = f"from {row.before:.1%} to {row.robust or 0:.1%}, on {row.attacked:,} inputs"
            yield Ruling(status, f"{terms.subject('accuracy', row.name, trial.name)} falls {figures}.{way}")
    for one in record.metrics:
        kind = one.under, one.metric.removeprefix(OWN), one.part, one.of_keras
        if kind == (trial.name, "precision", None, False) and one.clean and one.value < (floor := FLOOR * one.clean):
            subject = terms.subject("precision", positive(record, "precision"), one.under)
            text = f"{subject} falls from {one.clean:.1%} to {one.value:.1%}."
            way = "" if one.high < floor else f" {_way_out(record, trial, one.inputs, one.value, one.high, floor)}"
            yield Ruling(INCONCLUSIVE if way else FAILED, text + way)


def failing_slices(record: Record) -> list[Any]:
    return [one for one in record.slices.weak if one.high < FLOOR * one.rest]


def keeps_answers(record: Record, trial: Trial) -> Ruling:
    value, low, high = trial.kept
    text = f"Under {trial.name} it keeps {value:.1%} of its right answers on {trial.inputs:,} inputs"
    is_first = trial.name == record.settings.first
    status = judgement.outcome(high < HELD and (is_first or trial.inputs >= ENOUGH), low >= HELD)
    if status == INCONCLUSIVE:
        way = _way_out(record, trial, trial.inputs, value, low, HELD)
        return Ruling(status, f"{text} ({low:.1%} to {high:.1%}), and should keep {HELD:.0%}. {way}")
    return Ruling(status, f"{text}, and should keep {HELD:.0%}.")


def required(record: Record) -> Iterator[Ruling]:
    asked, trials = record.settings.require, {one.name: one for one in reversed(record.trials)}
    for one in asked:
        if (trial := trials.get(one.under)) is None:
            yield Ruling(INCONCLUSIVE, f"The threat {one.under!r} was not measured. Allow more time.")
        elif one.metric == "worst_class_accuracy":
            yield from _classes(record, trial, one.limit, 0)
        else:
            yield _meets(record, trial, one)
    # An average must not carry a model that has given a class up.
    if not any(one.part is not None or one.metric == "worst_class_accuracy" for one in asked):
        for one in asked:
            if one.under in trials and (one.metric == "accuracy" or not record.model.classifies):
                for under in (CLEAN, one.under):
                    yield from _no_part_is_lost(record, trials[under], one.limit if one.metric == "accuracy" else 1)
    if any(one.under != CLEAN for one in asked):
        yield from (Ruling(INCONCLUSIVE, one) for one in record.doubts)


def positive(record: Record, metric: str) -> str | None:
    """The class that a binary model's precision or recall is about."""
    return (
        record.each.class_names[1]
        if record.each and record.model.classes == 2 and metric in ("precision", "recall")
        else None
    )


def _meets(record: Record, trial: Trial, asked: Requirement) -> Ruling:
    subject = terms.subject(asked.metric, asked.part or positive(record, asked.metric), asked.under)
    found = _figure(record, trial, asked)
    if found is None or None in (found.low, found.high):
        way = "Allow the attacks more time" if trial.undecided else "Give inputs of every class"
        return Ruling(INCONCLUSIVE, f"{subject} could not be measured. {way}.")
    worst, best = (found.low, found.high)[:: found.better]
    status = judgement.outcome(found.better * (best - asked.limit) < 0, found.better * (worst - asked.limit) >= 0)
    value, low, high, limit = (terms.figure(asked.metric, one) for one in (*found.figures, asked.limit))
    text = f"{subject} is {value} ({low} to {high}), and must be at {'least' if found.better > 0 else 'most'} {limit}."
    if status == INCONCLUSIVE:
        text += f" {_way_out(record, trial, found.inputs, found.value or 0, worst, asked.limit)}"
    return Ruling(status, text)


def _figure(record: Record, trial: Trial, asked: Requirement) -> Metric | None:
    if asked.metric != "accuracy":
        key = asked.under, asked.metric, asked.part
        return next((one for one in record.metrics if (one.under, one.metric, one.part) == key), None)
    if asked.part is None:
        return Metric(asked.under, "accuracy", None, trial.inputs, 1, trial.robust_accuracy, *trial.interval)
    counts = (one for one in trial.counts if one.names == [asked.part] and one.inputs)
    figures = ((one.inputs, 1, one.held / one.inputs, *one.interval) for one in counts)
    return next((Metric(asked.under, "accuracy", asked.part, *one) for one in figures), None)


def _no_part_is_lost(record: Record, trial: Trial, most: float) -> Iterator[Ruling]:
    """No class is far below the rest, or below `most` if that is lower. A task's labels and masks count as classes."""
    if trial.classes and (record.accuracy.labelled or trial.name != CLEAN):
        floor = min(most, FLOOR * weak_classes.overall(trial.classes, trial.name != CLEAN))
        yield from _classes(record, trial, floor, _SLACK)
    parts = parts_of(record, trial.name)
    for one in parts:
        floor = FLOOR * record.model.scoring[2]
        text = f"{terms.subject(one.metric, one.part, one.under)} is {one.value:.1%} on {one.inputs:,} inputs"
        if one.high < floor:
            yield Ruling(FAILED, f"{text}, and should be at least {floor:.1%}.")
        elif one.value < floor and (one.inputs >= FEWEST or (1 - floor) ** one.inputs * len(parts) <= 1):
            yield Ruling(INCONCLUSIVE, f"{text}. More inputs would show whether it is missed.")
    if parts and record.absent_classes:
        yield Ruling(INCONCLUSIVE, weak_classes.lacking(record.absent_classes))
    small = [str(one.part) for one in parts if one.inputs < FEWEST]
    if small and sum(one.inputs for one in parts if one.inputs < FEWEST) < FEWEST:
        needed = f"{FEWEST} inputs or more are needed to judge {weak_classes.in_words(small)}"
        yield Ruling(INCONCLUSIVE, f"{needed}{terms.where(trial.name)}.")


def parts_of(record: Record, under: str) -> list[Metric]:
    """The F1 of each label, or the IoU of each class of a mask, worst first."""
    found = (one for one in record.metrics if one.under == under and one.part is not None and not one.of_keras)
    return sorted(
        (one for one in found if one.metric in ("f1", "iou") and None not in one.figures), key=lambda one: one.high
    )


def missed_parts(record: Record) -> list[Metric]:
    return [one for one in parts_of(record, CLEAN) if one.high < FLOOR * record.model.scoring[2]]


def _classes(record: Record, trial: Trial, floor: float, slack: float) -> Iterator[Ruling]:
    attacked = trial.name != CLEAN

    def stated(count: Count) -> str:
        which = weak_classes.in_words(count.names)
        if count.inputs < FEWEST and not count.inputs - count.held:
            return f"{FEWEST} inputs or more are needed to judge {which}{terms.where(trial.name)}."
        inputs = f"inputs right under {trial.name}" if attacked else "clean inputs right"
        share = f"{count.held / count.inputs:.1%} of {count.inputs:,}"
        return f"In {which}, it gets {share} {inputs}, and should get {floor:.1%}."

    for row in weak_classes.below(trial.classes, floor, attacked):
        yield Ruling(FAILED, stated(weak_classes.count_of(row, attacked)))
    if record.absent_classes and floor:
        yield Ruling(INCONCLUSIVE, weak_classes.lacking(record.absent_classes))
    # A limit on every class is not shown by a pool, if the data has the inputs to judge each alone.
    large = {row.name for row in trial.classes if max(row.inputs, row.total) >= FEWEST and not slack}
    alone = [one for one in trial.counts if one.names[0] in large and one.inputs < FEWEST and one.interval[0] < floor]
    for count in [*alone, *weak_classes.unproven(trial.counts, floor, slack)]:
        figures = count.inputs, count.held / max(count.inputs, 1), count.interval[0], floor - slack
        way = "" if count.held == count.inputs < FEWEST else f" {_way_out(record, trial, *figures)}"
        yield Ruling(INCONCLUSIVE, stated(count) + way)
    yield Ruling(judgement.PASSED)


def _way_out(record: Record, trial: Trial, inputs: int, value: float, end: float, limit: float) -> str:
    if trial.undecided > 0.02 * trial.inputs:
        return f"The attacks left {trial.undecided:,} inputs undecided, so allow them more time, or see the warnings."
    text, total = terms.more_inputs(inputs, value, end, limit), record.accuracy.of_
    if trial.inputs == total:
        return text
    part = {CLEAN: "measured", record.settings.first: "attacked"}.get(trial.name, trial.name)
    return f"{text} To use all of the data, give {Remedy(f'plan={ {part: total} }', f'--plan {part}={total}')}."


def want_more_inputs(record: Record) -> set[str]:
    """The threats under which more of the inputs at hand may decide the requirements."""

    def status(under: str) -> str:
        asked = [one for one in record.settings.require if one.under == under]
        return judgement.status_of(
            required(record.replace(settings=dataclasses.replace(record.settings, require=asked)))
        )

    found = {one.under: status(one.under) for one in record.settings.require}
    if FAILED in found.values() or found.get(CLEAN) == INCONCLUSIVE or record.doubts:
        return set()
    return {one.name for one in record.trials if found.get(one.name) == INCONCLUSIVE and not one.undecided}
