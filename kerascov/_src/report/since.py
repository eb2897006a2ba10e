"""What changed between two audits. Those of format 4 pair their inputs, and older ones have only counts."""

from typing import Any

import numpy as np

from kerascov._src.problem.recipe import Recipe
from kerascov._src.report import changes, weak_classes, wording
from kerascov._src.report.changes import CLEAN, Change
from kerascov._src.report.other_threats import FurtherThreat
from kerascov._src.report.record import Record


def changes_between(before: Record, after: Record) -> list[Change]:
    """Empty if no figure of the two can be compared."""
    labelled = [one.accuracy.labelled for one in (before, after)]
    if labelled[0] != labelled[1] or judged_otherwise(before, after):
        return []
    rows = _clean(before, after) if labelled[1] else []
    first = after.settings.first
    if _is_threat_compared(before, after):
        rows += _paired(first, before, after, _kept(before, after, "robust")) or _robust_counts(first, before, after)
    for old, new in _further_threats(before, after):
        under = changes.on_average(new.name) if new.worst else new.name
        counts = ((one.mean_accuracy if new.worst else one.robust_accuracy, one.inputs) for one in (old, new))
        rows += _paired(under, before, after, [old.held, new.held]) or [changes.unpaired(under, None, *counts)]
    return changes.judged(rows) if rows else []


def left_out(before: Record, after: Record) -> str | None:
    """Why some figure of the earlier audit, or clean accuracy, has nothing to be compared with."""
    if not (before.accuracy.labelled and after.accuracy.labelled):
        return "Both audits need labels, since a model that gives every input one answer never changes it."
    if not _is_threat_compared(before, after) or judged_otherwise(before, after):
        return " ".join(differences(before, after))
    found = [old for old, _ in _further_threats(before, after)]
    lost = (one.name for one in before.threats if one.robust_accuracy is not None and one not in found)
    return next((f"The later audit has no figure for the earlier one's threat {name!r}." for name in lost), None)


def _is_threat_compared(before: Record, after: Record) -> bool:
    return same_threat(before, after) and not any(map(was_cut_short, (before, after)))


def _further_threats(before: Record, after: Record) -> list[tuple[FurtherThreat, FurtherThreat]]:
    """Those that both measured, under whatever name."""
    old, new = ([one for one in side.threats if one.robust_accuracy is not None] for side in (before, after))
    return [(was, now) for was in old for now in new if was.identity == now.identity]


def _kept(before: Record, after: Record, flag: str) -> list[Any]:
    return [one.each and getattr(one.each, flag) for one in (before, after)]


def _clean(before: Record, after: Record) -> list[Change]:
    if rows := _paired(CLEAN, before, after, _kept(before, after, "right")):
        return rows
    counts = ((one.accuracy.value, one.accuracy.inputs) for one in (before, after))
    return [changes.unpaired(CLEAN, None, *counts), *_class_counts(CLEAN, before, after, attacked=False)]


def _robust_counts(under: str, before: Record, after: Record) -> list[Change]:
    counts = ((one.robustness.value or 0, one.robustness.inputs) for one in (before, after))
    return [changes.unpaired(under, None, *counts), *_class_counts(under, before, after, attacked=True)]


def _class_counts(under: str, before: Record, after: Record, attacked: bool) -> list[Change]:
    old, new = (
        {row.name: (share, count) for row, share, count in weak_classes.counted(one.classes, attacked)}
        for one in (before, after)
    )
    return [changes.unpaired(under, name, old[name], new[name]) for name in new if name in old]


def _paired(under: str, before: Record, after: Record, held: list[Any]) -> list[Change]:
    """Empty unless the audits share most of their inputs. For its first ones, each has digits or shares in `held`."""
    old, new = before.each, after.each
    if not (old and new and all(held)) or before.accuracy.of_ != after.accuracy.of_:
        return []
    flags = [np.array(list(one)) == "1" if isinstance(one, str) else np.array(one, float) for one in held]
    indices = [one.index[: len(own)] for one, own in zip((old, new), flags, strict=True)]
    _, was, now = np.intersect1d(*indices, return_indices=True)
    labels: Any = np.array(new.class_)[now]
    has_classes = after.accuracy.labelled and after.model.classifies
    by_class = has_classes and (labels == np.array(old.class_)[was]).all()
    same_data = by_class or before.accuracy.data == after.accuracy.data
    if 2 * len(now) <= min(map(len, flags)) or not same_data:
        return []
    return changes.paired(under, flags[0][was], flags[1][now], labels if by_class else None, new.class_names)


def same_threat(before: Record, after: Record) -> bool:
    stated = [record.settings.threat for record in (before, after)]
    threats = [one if one["eps"] is None else {**one, "text": ""} for one in stated]
    return threats[0] == threats[1]


def was_cut_short(record: Record) -> bool:
    """Whether its robust accuracy is too low, or unknown, for want of time."""
    found = record.robustness
    return found.value is None or (any("stopped early" in one for one in record.warnings) and found.undecided > 0)


def judged_otherwise(before: Record, after: Record) -> list[str]:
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
    if not same_threat(before, after):
        notes.append("The two audits have different threats, so their robust accuracies cannot be compared.")
    elif was_cut_short(before) or was_cut_short(after):
        notes.append("The attacks of an audit left inputs undecided, so the robust accuracies are not compared.")
    earlier = {one.name: one.identity for one in before.threats}
    for one in after.threats:
        if earlier.get(one.name, one.identity) != one.identity:
            notes.append(f"The threat {one.name!r} differs between the two audits, so its figures do too.")
    notes += judged_otherwise(before, after)
    if (before.accuracy.of_, before.accuracy.data) != (after.accuracy.of_, after.accuracy.data):
        notes.append("The two audits are of different data, or of different samples of it.")
    efforts = [record.settings.plan["effort"] for record in (before, after)]
    if efforts[1] < efforts[0] and wording.effort_matters(after):
        notes.append(
            f"The attacks had effort {efforts[0]} before and {efforts[1]} after, of 4. Less effort flatters a model."
        )
    elif efforts[1] > efforts[0] and wording.effort_matters(before):
        notes.append(
            f"The attacks had effort {efforts[0]} before and {efforts[1]} after, of 4, which alone may lower the "
            "figure. Give the later audit the earlier one's plan."
        )
    return notes
