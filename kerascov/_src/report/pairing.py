"""The changes from one audit to another, of which only the records are at hand."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from kerascov._src.measure import performance, resampling
from kerascov._src.problem.recipe import Recipe
from kerascov._src.report import changes, terms, wording
from kerascov._src.report.changes import Change, Judgement, LeastLoss
from kerascov._src.report.record import Record
from kerascov._src.report.trials import Metric, Trial
from kerascov._src.report.weak_classes import Count
from kerascov._src.search.evaluation.answers import CLEAN, Answers, is_shown, weights_of

_NO_LABELS = "Both audits need labels, since a model that gives every input one answer never changes it."


def judged(before: Record, after: Record, least_loss: LeastLoss) -> Judgement:
    rows: list[Change] = []
    absent, doubts = {}, []
    later = {one.model.head: one for one in after.every_head}
    for old in before.every_head:
        # An audit of one head does not name it.
        if not (new := later.get(old.model.head) if before.heads or after.heads else after):
            doubts.append(f"The later audit has no figure for the head {old.model.head!r}.")
            continue
        found = list(_changes(old, new))
        rows += [dataclasses.replace(row, head=new.model.head) for row in found if isinstance(row, Change)]
        absent[new.model.head] = new.absent_classes
        doubts += [*filter(None, [left_out(old, new)]), *(one for one in found if isinstance(one, str)), *new.doubts]
        if new.settings.plan["effort"] < old.settings.plan["effort"] and wording.effort_matters(new):
            doubts.append("The later audit's attacks had less effort, which flatters. Give it the earlier one's plan.")
    return Judgement(rows, least_loss, absent, doubts)


def _changes(before: Record, after: Record) -> Iterator[Change | str]:
    """And a sentence on each figure of the earlier audit that the later one lacks."""
    if before.accuracy.labelled != after.accuracy.labelled or _judged_otherwise(before, after):
        return
    for old, new in _trials(before, after):
        if new.name == CLEAN and not after.accuracy.labelled:
            continue
        under = changes.on_average(new.name) if new.mean_accuracy is not None else new.name
        if shared := _shared(before, after, old, new):
            was, now, labels, weights = shared
            yield from changes.paired(under, _answers(old, was), _answers(new, now), labels, after.class_names, weights)
        else:
            yield changes.unpaired(under, None, _count(old), _count(new))
            counts = [{one.names[0]: one for one in side.counts if one.inputs} for side in (old, new)]
            for name, count in counts[0].items():
                if name in counts[1]:
                    yield changes.unpaired(new.name, name, count, counts[1][name])
                elif new.name == CLEAN:
                    yield _lacking("accuracy", name, CLEAN)
        if new.name != after.settings.first or new.mean_accuracy is None:  # a first threat may be swept too
            yield from _metrics(before, after, old, new, shared)


def _answers(trial: Trial, rows: np.ndarray) -> Answers:
    undecided = None if trial.name == CLEAN else _flags(trial.open or "0" * len(trial.held))[rows]
    return Answers(_flags(trial.held)[rows], undecided)


def _flags(stored: Any) -> np.ndarray:
    return np.array(list(stored)) == "1" if isinstance(stored, str) else np.array(stored, float)


def _count(trial: Trial) -> Count:
    share = trial.robust_accuracy if trial.mean_accuracy is None else trial.mean_accuracy
    return Count([], round((share or 0) * trial.inputs), trial.undecided, trial.inputs)


def _shared(before: Record, after: Record, old: Trial, new: Trial) -> tuple[Any, ...] | None:
    """(the rows in each of the inputs that both tried, their labels or None, their weights), if those are many."""
    was, now = before.each, after.each
    if not (was and now and old.held and new.held) or before.accuracy.of_ != after.accuracy.of_:
        return None
    if any(one.undecided and not one.open for one in (old, new)):  # older files do not say which
        return None
    _, *rows = np.intersect1d(was.index[: len(old.held)], now.index[: len(new.held)], return_indices=True)
    labels = np.array(now.class_)[rows[1]]
    by_class = after.accuracy.labelled and after.model.classifies and (labels == np.array(was.class_)[rows[0]]).all()
    if 3 * len(labels) <= min(old.inputs, new.inputs) or not (by_class or before.accuracy.data == after.accuracy.data):
        return None
    return *rows, labels if by_class else None, weights_of(labels, now.totals or was.totals)


def _metrics(before: Record, after: Record, old: Trial, new: Trial, shared: Any) -> Iterator[Change | str]:
    """Paired if both kept what that needs, and otherwise from their intervals."""
    earlier, later = (
        {(one.metric, one.part): one for one in side.metrics if one.under == trial.name}
        for side, trial in ((before, old), (after, new))
    )
    earlier = earlier if before.model.scoring else _of_older_format(before, old, later)
    chosen = [*before.settings.metrics, *after.settings.metrics]
    left = [key for key, one in earlier.items() if is_shown(key[0], chosen) and None not in one.figures]
    for key in [key for key in left if key not in later or None in later[key].figures]:
        left.remove(key)
        if key[1] is None or not after.model.classifies:  # a class is judged by its accuracy too
            yield _lacking(*key, new.name)
    limit, open_ = after.model.scoring[2] if after.model.scoring else 0, old.undecided + new.undecided
    found: list[resampling.Difference] = []
    if shared and old.statistics and new.statistics:
        by, rows = performance.scorer(*after.model.scoring), [np.array(one.statistics) for one in (old, new)]
        if shared[2] is not None:
            undecided = [_answers(one, own).undecided for one, own in zip((old, new), shared, strict=False)]
            found = resampling.differences(by, [rows[0][shared[0]], rows[1][shared[1]]], shared[3], undecided)
        elif not after.model.classifies and not open_ and len(shared[0]) == old.inputs == new.inputs:
            undecided = [None if new.name == CLEAN else np.zeros(len(rows[0]), bool)] * 2
            found = resampling.differences(by, rows, np.ones(len(rows[0])), undecided)
    for change in (changes.of_metric(new.name, one, after.class_names, limit) for one in found):
        if (key := (change.metric, change.class_)) in left and not later[key].of_keras:
            left.remove(key)
            yield dataclasses.replace(change, inputs=min(later[key].inputs, len(shared[0])), undecided=open_)
    yield from (_apart(new.name, earlier[key], later[key], limit) for key in left)


def _lacking(metric: str, part: str | None, under: str) -> str:
    return (
        f"{terms.subject(metric, part, under)} is in the earlier audit and not in the later one. Give both the same "
        "data and the same names of metrics and classes, and let the attacks finish."
    )


def _of_older_format(record: Record, trial: Trial, later: dict[Any, Metric]) -> dict[Any, Metric]:
    """Formats 1 to 5 have a task's metrics without intervals, so each is taken to be as sure as the later figure.

    Under attack they are of one point for all outputs, so they are compared only if there is one output.
    """
    stated = record.accuracy.metrics if trial.name == CLEAN else {}
    if trial.name == record.settings.first and trial.mean_accuracy is None and len(record.outputs) == 1:
        stated = {name: attacked for name, (_, attacked) in record.robustness.metrics.items()}
    found = {}
    for name, value in stated.items():
        if (one := later.get((name, None))) and None not in (value, *one.figures):
            ends = (
                end * value / one.value if one.better < 0 < one.value else end + value - one.value
                for end in one.figures[1:]
            )
            found[name, None] = dataclasses.replace(one, value=value, **dict(zip(("low", "high"), ends, strict=True)))
    return found


def _apart(under: str, old: Metric, new: Metric, limit: float) -> Change:
    """Newcombe's interval, from those of the two."""
    change = new.value - old.value
    down = math.hypot(new.value - new.low, old.high - old.value)
    up = math.hypot(new.high - new.value, old.value - old.low)
    p = float(resampling.chance_of_loss(new.better * change, (up if new.better > 0 else down) / 1.96))
    figures = min(old.inputs, new.inputs), new.better, old.value, new.value, change - down, change + up, p
    found = changes.of_metric(under, resampling.Difference(new.metric, None, *figures), [], limit)
    return dataclasses.replace(found, class_=new.part)


def _trials(before: Record, after: Record) -> list[tuple[Trial, Trial]]:
    """Clean, and under the threats that both measured, by whatever name."""
    old, new = (side.trials for side in (before, after))
    pairs = list(zip(old[:2], new[:2], strict=True))[: 2 if _same_threat(before, after) else 1]
    further = (one for one in old[2:] if not _depends_on_size(before, after, one.text))
    return pairs + [(was, now) for was in further for now in new[2:] if was.identity == now.identity]


def _depends_on_size(before: Record, after: Record, threat: str) -> bool:
    """Whether a threat, given as code, does another thing to each model's images."""
    shapes = before.model.shape, after.model.shape
    by_size = threat.startswith("Spatial(") or (threat.startswith("Corruptions(") and "side=" not in threat)
    return by_size and all(shapes) and shapes[0] != shapes[1]


def left_out(before: Record, after: Record) -> str | None:
    """Why some figure of the earlier audit, or clean accuracy, has nothing to be compared with."""
    if not (before.accuracy.labelled and after.accuracy.labelled):
        return _NO_LABELS
    if not _same_threat(before, after) or _judged_otherwise(before, after):
        return " ".join(differences(before, after))
    found = [old.name for old, _ in _trials(before, after)[2:]]
    lost = (one.name for one in before.threats if one.name not in found)
    return next((f"The later audit has no figure for the earlier one's threat {name!r}." for name in lost), None)


def _same_threat(before: Record, after: Record) -> bool:
    stated = [record.settings.threat for record in (before, after)]
    threats = [one if one["eps"] is None else {**one, "text": ""} for one in stated]
    return threats[0] == threats[1] and not _depends_on_size(before, after, stated[0]["text"])


def _judged_otherwise(before: Record, after: Record) -> list[str]:
    """Why no figure of the two audits can be compared."""
    old, new = before.model, after.model
    if old.judged != new.judged:
        return ["The two audits have different tasks or tolerances, so their pass rates cannot be compared."]
    notes = []
    if after.model.classifies and (was := old.threshold or 0.5) != (now := new.threshold or 0.5):
        notes.append(f"The threshold was {was:g} before and {now:g} after, so the figures cannot be compared.")
    recipes = [Recipe.from_dict(one.recipe) for one in (old, new) if one.recipe]
    if len(recipes) == 2 and (parts := recipes[0].differences(recipes[1])):
        notes.append(f"The two audits differ in their {' and '.join(parts)}, so the figures cannot be compared.")
    return notes


def differences(before: Record, after: Record) -> list[str]:
    """Why two audits' figures may not be comparable."""
    notes = []
    if not _same_threat(before, after):
        notes.append("The two audits have different threats, so their robust accuracies cannot be compared.")
    earlier = {one.name: one.identity for one in before.threats}
    for one in after.threats:
        if earlier.get(one.name, one.identity) != one.identity:
            notes.append(f"The threat {one.name!r} differs between the two audits, so its figures do too.")
    if any(_depends_on_size(before, after, text) for text in before.settings.threats.values()):
        notes.append(
            "The two models take images of different sizes, to which corruptions and shifts do different things. "
            "Compare the models themselves with kerascov compare."
        )
    notes += _judged_otherwise(before, after)
    old, new = (side.trials[0] for side in (before, after))
    if before.accuracy.of_ != after.accuracy.of_ or not (
        before.accuracy.data == after.accuracy.data or _shared(before, after, old, new)
    ):
        notes.append("The two audits are of different data, or of different samples of it.")
    efforts = [record.settings.plan["effort"] for record in (before, after)]
    if efforts[1] > efforts[0] and wording.effort_matters(before):
        notes.append(
            f"The attacks had effort {efforts[0]} before and {efforts[1]} after, of 4, which alone may lower the "
            "figure. Give the later audit the earlier one's plan."
        )
    return notes
