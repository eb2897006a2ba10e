"""Whether a new model is worse than an old one: the rows of a comparison, their tests, and their words."""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from kerascov._src.core.statistics import ALPHA, FEWEST, fisher_test, holm, sign_flip_test, sign_test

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
