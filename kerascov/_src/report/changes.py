"""Whether a new model or audit is worse than an old one: the rows of a comparison, their tests, and their words."""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from kerascov._src.core.statistics import ALPHA, FEWEST, fisher_test, holm, sign_flip_test, sign_test
from kerascov._src.problem.recipe import Recipe
from kerascov._src.report import weak_classes, wording
from kerascov._src.report.record import Record
from kerascov._src.report.stages import FurtherThreat

CLEAN = "clean"
LEAST_LOSS = 0.005
_OVERALL_SHARE = 0.4  # of the error rate. The classes share the rest
_FEWEST_CHANGED = 5  # with fewer, no outcome is significant, so the test takes no share
_LARGE_LOSS = 0.05
_NAMED = 3


@dataclass(frozen=True)
class Change:
    """One test of whether a figure fell."""

    under: str  # "clean", or a threat's name
    class_: str | None  # None for all inputs together
    inputs: int
    old: float
    new: float
    low: float
    high: float
    lost: Any  # None, as is `gained`, if the inputs could not be paired
    gained: Any
    p_value: float
    adjusted: float = 1.0
    verdict: str = ""


def on_average(threat: str) -> str:
    return f"{threat} on average"


def paired(under: str, old: np.ndarray, new: np.ndarray, labels: Any, names: Sequence[str]) -> list[Change]:
    """From whether each model is right on each input, or how often. `labels` is None for a task without classes."""

    def row(name: str | None, old: np.ndarray, new: np.ndarray) -> Change:
        change = new.astype(float) - old
        count, lost, gained = len(old), int((change < 0).sum()), int((change > 0).sum())
        # Agresti and Min's interval, which adds half an input to each cell.
        middle = change.sum() / (count + 2)
        error = math.sqrt((change @ change + 1) / (count + 2) - middle**2) / math.sqrt(count + 2)
        p = sign_test(lost, gained) if old.dtype == bool else sign_flip_test(change)
        return Change(under, name, count, float(old.mean()), float(new.mean()), *_ends(middle, error), lost, gained, p)

    classes: Any = [] if labels is None else np.unique(labels)
    return [row(None, old, new), *(row(names[c], old[labels == c], new[labels == c]) for c in classes)]


def unpaired(under: str, name: str | None, old: tuple[float, int], new: tuple[float, int]) -> Change:
    """From each model's (accuracy, inputs) alone, which needs a larger loss to be sure."""
    counts = [(round(share * count), count) for share, count in (old, new)]
    shares = [(right + 1) / (count + 2) for right, count in counts]  # Agresti and Caffo's interval
    error = math.sqrt(sum(p * (1 - p) / (count + 2) for p, (_, count) in zip(shares, counts, strict=True)))
    ends, p = _ends(shares[1] - shares[0], error), float(fisher_test(*counts[1], *counts[0]))
    return Change(under, name, min(old[1], new[1]), old[0], new[0], *ends, None, None, p)


def _ends(middle: float, error: float) -> tuple[float, float]:
    return max(middle - 1.96 * error, -1), min(middle + 1.96 * error, 1)


def judged(rows: list[Change], least_loss: float = LEAST_LOSS) -> list[Change]:
    """With verdicts. All rows share one error rate, so equally good models are called worse at most that often."""
    changed = np.array([row.inputs if row.lost is None else row.lost + row.gained for row in rows])
    tested, overall = changed >= _FEWEST_CHANGED, np.array([row.class_ is None for row in rows])
    weights = np.where(
        overall,
        _OVERALL_SHARE / max((tested & overall).sum(), 1),
        (1 - _OVERALL_SHARE) / max((tested & ~overall).sum(), 1),
    )
    adjusted = np.ones(len(rows))
    adjusted[tested] = holm(np.array([row.p_value for row in rows])[tested], weights[tested])

    def verdict(row: Change, p: float) -> str:
        if p <= ALPHA and row.old - row.new > least_loss + 1e-12:
            return "worse"
        return "too few" if row.inputs < FEWEST else "not worse"

    return [
        dataclasses.replace(row, adjusted=float(p), verdict=verdict(row, p))
        for row, p in zip(rows, adjusted, strict=True)
    ]


def fallen(rows: list[Change]) -> list[Change]:
    """Overall figures first, then the largest losses."""
    worse = (row for row in rows if row.verdict == "worse")
    return sorted(worse, key=lambda row: (row.class_ is not None, row.new - row.old))


def shown(rows: list[Change], most: int = 12) -> list[Change]:
    """The overall rows, and the classes that lost most."""
    classes = (row for row in rows if row.class_ is not None and row.verdict != "too few")
    ranked = sorted(classes, key=lambda row: (row.verdict != "worse", row.new - row.old))
    return [row for row in rows if row.class_ is None] + [row for row in ranked[:most] if row.new < row.old]


def verdict(rows: list[Change]) -> tuple[str, str, str]:
    """(tone, headline, what fell or what the test can tell)."""
    if worse := fallen(rows):
        more = f" In all, {len(worse):,} figures fell." if len(worse) > _NAMED else ""
        return "bad", "Worse than before", " ".join(map(_sentence, worse[:_NAMED])) + more
    overall = [row for row in rows if row.class_ is None]
    text = " ".join(map(_sentence, overall))
    small = (row for row in rows if row.verdict == "too few" and row.class_ is not None)
    if few := Counter(row.under for row in small):
        under = CLEAN if CLEAN in few else next(iter(few))
        where = "" if under == CLEAN else f" under {under}"
        text += f" There are too few inputs to judge {few[under]:,} of the classes{where}."
    if (possible := -min(row.low for row in overall)) > _LARGE_LOSS:
        doubt = f" There are too few inputs to rule out a loss of {100 * possible:.0f} points."
        return "unsure", "Not shown to be worse", text + doubt
    return "good", "No worse than before", text


def _sentence(row: Change) -> str:
    figure = "Clean accuracy" if row.under == CLEAN else f"Accuracy under {row.under}"
    of = "" if row.class_ is None else f" of the class {row.class_!r}"
    change = "fell" if row.verdict == "worse" else "went"
    counts = "" if row.lost is None else f": {row.lost:,} were lost and {row.gained:,} gained"
    return f"{figure}{of} {change} from {row.old:.1%} to {row.new:.1%} on {row.inputs:,} inputs{counts}."


def as_frame(rows: list[Change]) -> Any:
    columns = [field.name.removesuffix("_") for field in dataclasses.fields(Change)]
    frame = pd.DataFrame(map(dataclasses.astuple, rows), columns=columns)
    return frame.assign(**{"class": ["all" if row.class_ is None else row.class_ for row in rows]})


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
        under = on_average(new.name) if new.worst else new.name
        counts = ((one.mean_accuracy if new.worst else one.robust_accuracy, one.inputs) for one in (old, new))
        rows += _paired(under, before, after, [old.held, new.held]) or [unpaired(under, None, *counts)]
    return judged(rows) if rows else []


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
    return [unpaired(CLEAN, None, *counts), *_class_counts(CLEAN, before, after, attacked=False)]


def _robust_counts(under: str, before: Record, after: Record) -> list[Change]:
    counts = ((one.robustness.value or 0, one.robustness.inputs) for one in (before, after))
    return [unpaired(under, None, *counts), *_class_counts(under, before, after, attacked=True)]


def _class_counts(under: str, before: Record, after: Record, attacked: bool) -> list[Change]:
    old, new = (
        {row.name: (share, count) for row, share, count in weak_classes.counted(one.classes, attacked)}
        for one in (before, after)
    )
    return [unpaired(under, name, old[name], new[name]) for name in new if name in old]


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
    return paired(under, flags[0][was], flags[1][now], labels if by_class else None, new.class_names)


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
