"""What changed between two audits. Those of format 4 pair their inputs, and older ones have only counts."""

from typing import Any

import numpy as np

from kerascov._src.report import changes, wording
from kerascov._src.report.changes import CLEAN, Change
from kerascov._src.report.wording import Record


def changes_between(before: Record, after: Record) -> list[Change]:
    """Empty if no figure of the two can be compared."""
    labelled = [one["accuracy"]["labelled"] for one in (before, after)]
    if labelled[0] != labelled[1] or wording.judged_otherwise(before, after):
        return []
    rows = _clean(before, after) if labelled[1] else []
    first = next(iter(after["settings"]["threats"]))
    if _is_threat_compared(before, after):
        rows += _paired(first, before, after, _kept(before, after, "robust")) or _robust_counts(first, before, after)
    for old, new in _further_threats(before, after):
        figure = "mean_accuracy" if new["worst"] else "robust_accuracy"
        under = changes.on_average(new["name"]) if new["worst"] else new["name"]
        counts = ((one[figure], one["inputs"]) for one in (old, new))
        rows += _paired(under, before, after, [old["held"], new["held"]]) or [changes.unpaired(under, None, *counts)]
    return changes.judged(rows) if rows else []


def left_out(before: Record, after: Record) -> str | None:
    """Why some figure of the earlier audit, or clean accuracy, has nothing to be compared with."""
    if not (before["accuracy"]["labelled"] and after["accuracy"]["labelled"]):
        return "Both audits need labels, since a model that gives every input one answer never changes it."
    if not _is_threat_compared(before, after) or wording.judged_otherwise(before, after):
        return " ".join(wording.differences(before, after))
    found = [old for old, _ in _further_threats(before, after)]
    lost = (one["name"] for one in before["threats"] if one["robust_accuracy"] is not None and one not in found)
    return next((f"The later audit has no figure for the earlier one's threat {name!r}." for name in lost), None)


def _is_threat_compared(before: Record, after: Record) -> bool:
    return wording.same_threat(before, after) and not any(map(wording.was_cut_short, (before, after)))


def _further_threats(before: Record, after: Record) -> list[tuple[Record, Record]]:
    """Those that both measured, under whatever name."""
    old, new = ([one for one in side["threats"] if one["robust_accuracy"] is not None] for side in (before, after))
    return [(was, now) for was in old for now in new if was["identity"] == now["identity"]]


def _kept(before: Record, after: Record, flag: str) -> list[Any]:
    return [one["each"] and one["each"][flag] for one in (before, after)]


def _clean(before: Record, after: Record) -> list[Change]:
    if rows := _paired(CLEAN, before, after, _kept(before, after, "right")):
        return rows
    counts = ((one["accuracy"]["value"], one["accuracy"]["inputs"]) for one in (before, after))
    return [changes.unpaired(CLEAN, None, *counts), *_class_counts(CLEAN, before, after, "clean", "inputs")]


def _robust_counts(under: str, before: Record, after: Record) -> list[Change]:
    counts = ((one["robustness"]["value"], one["robustness"]["inputs"]) for one in (before, after))
    return [changes.unpaired(under, None, *counts), *_class_counts(under, before, after, "robust", "attacked")]


def _class_counts(under: str, before: Record, after: Record, share: str, count: str) -> list[Change]:
    old, new = (
        {row["name"]: (row[share], row[count]) for row in one["classes"] if row[count] and row[share] is not None}
        for one in (before, after)
    )
    return [changes.unpaired(under, name, old[name], new[name]) for name in new if name in old]


def _paired(under: str, before: Record, after: Record, held: list[Any]) -> list[Change]:
    """Empty unless the audits share most of their inputs. For its first ones, each has digits or shares in `held`."""
    old, new = before["each"], after["each"]
    if not (old and new and all(held)) or before["accuracy"]["of"] != after["accuracy"]["of"]:
        return []
    flags = [np.array(list(one)) == "1" if isinstance(one, str) else np.array(one, float) for one in held]
    indices = [one["index"][: len(own)] for one, own in zip((old, new), flags, strict=True)]
    _, was, now = np.intersect1d(*indices, return_indices=True)
    labels: Any = np.array(new["class"])[now]
    has_classes = after["accuracy"]["labelled"] and wording.classifies(after)
    by_class = has_classes and (labels == np.array(old["class"])[was]).all()
    same_data = by_class or before["accuracy"]["data"] == after["accuracy"]["data"]
    if 2 * len(now) <= min(map(len, flags)) or not same_data:
        return []
    return changes.paired(under, flags[0][was], flags[1][now], labels if by_class else None, new["class_names"])
