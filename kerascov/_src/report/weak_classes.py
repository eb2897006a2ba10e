"""Judging the classes of an audit's record, so that an average hides none."""

from typing import Any

import numpy as np
from scipy import special

from kerascov._src.core.statistics import ALPHA, FEWEST, holm

Row = dict[str, Any]
#: A class fails if its accuracy is below this share of the overall one.
FLOOR = 2 / 3


def below(classes: list[Row], floor: float, share: str = "clean", count: str = "inputs") -> list[Row]:
    """The classes that are under the floor beyond doubt, by a binomial test with Holm's correction. Worst first."""
    rows = [row for row in classes if row[count] and row[share] is not None]
    p = [special.bdtr(round(row[share] * row[count]), row[count], floor) for row in rows]
    sure = (row for row, adjusted in zip(rows, holm(p), strict=True) if adjusted <= ALPHA)
    return sorted(sure, key=lambda row: row[share])


def overall(classes: list[Row], share: str = "clean", count: str = "inputs") -> float:
    rows = [row for row in classes if row[count] and row[share] is not None]
    return float(np.average([row[share] for row in rows], weights=[row[count] for row in rows])) if rows else 0.0


def missed(classes: list[Row]) -> list[Row]:
    """Those that fail on clean inputs."""
    return below(classes, FLOOR * overall(classes))


def fragile(classes: list[Row]) -> list[Row]:
    """Those that fail under the threat."""
    return below(classes, FLOOR * overall(classes, "robust", "attacked"), "robust", "attacked")


def fallen(classes: list[Row]) -> list[Row]:
    """Those of `fragile` that the attack brought down, and that were not as bad without it. Largest fall first."""
    rows = (row for row in fragile(classes) if row["robust"] < FLOOR * row["clean"])
    return sorted(rows, key=lambda row: row["robust"] - row["clean"])


def ranked(classes: list[Row]) -> list[Row]:
    """By clean accuracy, worst first. A class with too few inputs is left out, unless even those show it to fail."""
    sure = missed(classes)
    others = (row for row in classes if row["inputs"] >= FEWEST and row not in sure)
    return [*sure, *sorted(others, key=lambda row: row["clean"])]


def doubtful(classes: list[Row]) -> list[Row]:
    """Those under the floor, but on too few inputs to be sure."""
    floor, sure = FLOOR * overall(classes), missed(classes)
    return sorted((row for row in classes if row["clean"] < floor and row not in sure), key=lambda row: row["clean"])
