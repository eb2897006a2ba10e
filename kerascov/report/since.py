"""What changed between two audits. Those of format 4 pair their inputs, and older ones have only counts."""

from typing import Any

import numpy as np

from kerascov.report import changes, wording
from kerascov.report.changes import CLEAN, Change
from kerascov.report.wording import Record


def changes_between(before: Record, after: Record) -> list[Change]:
    """Empty if no figure of the two can be compared."""
    labelled = [one["accuracy"]["labelled"] for one in (before, after)]
    if labelled[0] != labelled[1] or before["model"].get("judged") != after["model"].get("judged"):
        return []
    rows = _clean(before, after) if labelled[1] else []
    first = next(iter(after["settings"]["threats"]))
    if is_threat_compared(before, after):
        rows += _paired(first, before, after, "robust") or _robust_counts(first, before, after)
    earlier = {one["name"]: one for one in before["threats"]}
    for one in after["threats"]:
        both = earlier.get(one["name"]), one
        known = all(side and side["robust_accuracy"] is not None for side in both)
        if known and one["name"] != first and both[0]["identity"] == one["identity"]:  # type: ignore[index]
            rows.append(changes.unpaired(one["name"], None, *((s["robust_accuracy"], s["inputs"]) for s in both)))  # type: ignore[index]
    return changes.judged(rows) if rows else []


def is_threat_compared(before: Record, after: Record) -> bool:
    return wording.same_threat(before, after) and not any(map(wording.was_cut_short, (before, after)))


def _clean(before: Record, after: Record) -> list[Change]:
    if rows := _paired(CLEAN, before, after, "right"):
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


def _paired(under: str, before: Record, after: Record, flag: str) -> list[Change]:
    """Empty unless the audits share most of their inputs."""
    old, new = before["each"], after["each"]
    if not (old and new) or before["accuracy"]["of"] != after["accuracy"]["of"]:
        return []
    flags = [np.array(list(one[flag])) == "1" for one in (old, new)]
    indices = [one["index"][: len(own)] for one, own in zip((old, new), flags, strict=True)]
    _, was, now = np.intersect1d(*indices, return_indices=True)
    labels: Any = np.array(new["class"])[now]
    same_labels = after["accuracy"]["labelled"] and (labels == np.array(old["class"])[was]).all()
    if 2 * len(now) <= min(map(len, flags)) or not (
        same_labels or before["accuracy"]["data"] == after["accuracy"]["data"]
    ):
        return []
    by_class = wording.classifies(after) and same_labels
    return changes.paired(under, flags[0][was], flags[1][now], labels if by_class else None, new["class_names"])
