"""Judging the classes of an audit's record, so that an average hides none."""

from dataclasses import dataclass, field
from typing import Any

from scipy import special

from kerascov._src.core.statistics import ALPHA, FEWEST, holm

#: A class fails if its accuracy is below this share of the overall one.
FLOOR = 2 / 3


@dataclass(frozen=True)
class ClassRow:
    name: str
    inputs: int
    clean: float
    attacked: int
    robust: Any  # None if no input was attacked
    shown: list[dict[str, Any]] = field(default_factory=list)  # some of its mistakes


def counted(classes: list[ClassRow], attacked: bool) -> list[tuple[ClassRow, float, int]]:
    """Those that have the figure, each with its accuracy and its inputs."""
    every = ((row, row.robust, row.attacked) if attacked else (row, row.clean, row.inputs) for row in classes)
    return [(row, share, count) for row, share, count in every if count and share is not None]


def below(classes: list[ClassRow], floor: float, attacked: bool = False) -> list[ClassRow]:
    """The classes that are under the floor beyond doubt, by a binomial test with Holm's correction. Worst first."""
    found = sorted(counted(classes, attacked), key=lambda one: one[1])
    p = [special.bdtr(round(share * count), count, floor) for _, share, count in found]
    return [row for (row, _, _), adjusted in zip(found, holm(p), strict=True) if adjusted <= ALPHA]


def overall(classes: list[ClassRow], attacked: bool = False) -> float:
    found = counted(classes, attacked)
    return sum(share * count for _, share, count in found) / max(sum(count for _, _, count in found), 1)


def missed(classes: list[ClassRow]) -> list[ClassRow]:
    """Those that fail on clean inputs."""
    return below(classes, FLOOR * overall(classes))


def fragile(classes: list[ClassRow]) -> list[ClassRow]:
    """Those that fail under the threat."""
    return below(classes, FLOOR * overall(classes, attacked=True), attacked=True)


def fallen(classes: list[ClassRow]) -> list[ClassRow]:
    """Those of `fragile` that the attack brought down, and that were not as bad without it. Largest fall first."""
    rows = (row for row in fragile(classes) if row.robust < FLOOR * row.clean)
    return sorted(rows, key=lambda row: row.robust - row.clean)


def ranked(classes: list[ClassRow]) -> list[ClassRow]:
    """By clean accuracy, worst first. A class with too few inputs is left out, unless even those show it to fail."""
    sure = missed(classes)
    others = (row for row in classes if row.inputs >= FEWEST and row not in sure)
    return [*sure, *sorted(others, key=lambda row: row.clean)]


def doubtful(classes: list[ClassRow]) -> list[ClassRow]:
    """Those under the floor, but on too few inputs to be sure."""
    floor, sure = FLOOR * overall(classes), missed(classes)
    return sorted((row for row in classes if row.clean < floor and row not in sure), key=lambda row: row.clean)
