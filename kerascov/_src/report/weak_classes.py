"""Judging the classes of an audit's record, so that an average hides none."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from kerascov._src.core.statistics import ALPHA, FEWEST, clopper_pearson, fisher_test, holm
from kerascov._src.search.evaluation.answers import Answers

#: A class fails if its accuracy is below this share of the overall one.
FLOOR = 2 / 3
#: A small class is not pooled if luck would make any of them look as bad less often than this.
UNLIKELY = 0.25
_GAP, _KEPT = 0.1, 0.85


@dataclass(frozen=True)
class ClassRow:
    name: str
    inputs: int
    clean: float
    attacked: int
    robust: Any  # None if no input was attacked, or none was decided
    shown: list[dict[str, Any]] = field(default_factory=list)  # some of its mistakes
    undecided: int = 0
    before: Any = None  # the clean accuracy of the attacked inputs
    total: int = 0  # its inputs in all the data, if the sample was drawn by class


class Count(NamedTuple):
    names: list[str]  # several, if classes are pooled
    held: int
    undecided: int
    inputs: int

    @property
    def interval(self) -> tuple[float, float]:
        return clopper_pearson(self.held, self.inputs, self.undecided)


def class_rows(
    names: Sequence[str], labels: np.ndarray, right: np.ndarray, found: Answers, totals: Any
) -> list[ClassRow]:
    """`found` is about the first of these inputs."""
    first, undecided = labels[: len(found.held)], found.undecided
    flags = np.ones(len(first)), right[: len(first)], found.held, undecided
    attacked, before, held, open_ = (np.bincount(first, one, len(names)).astype(int) for one in flags)
    inputs, clean = np.bincount(labels, minlength=len(names)), np.bincount(labels, right, len(names))
    return [
        ClassRow(
            name=names[c],
            inputs=inputs[c],
            clean=clean[c] / inputs[c],
            attacked=attacked[c],
            robust=held[c] / attacked[c] if attacked[c] and not 0 < before[c] == open_[c] else None,
            undecided=open_[c],
            before=before[c] / attacked[c] if attacked[c] else None,
            total=totals[c] if len(totals) else 0,
        )
        for c in map(int, np.flatnonzero(inputs))
    ]


def count_of(row: ClassRow, attacked: bool) -> Count:
    if attacked:
        return Count([row.name], round((row.robust or 0) * row.attacked), row.undecided, row.attacked)
    return Count([row.name], round(row.clean * row.inputs), 0, row.inputs)


def _chance(count: Count, floor: float) -> float:
    """That of so few, if the class is at the floor."""
    return special.bdtr(count.held + count.undecided, count.inputs, floor) if count.inputs else 1.0


def below(classes: list[ClassRow], floor: float, attacked: bool = False, level: float = ALPHA) -> list[ClassRow]:
    """The classes that are under the floor beyond doubt, by a binomial test with Holm's correction. Worst first."""
    found = [(row, count) for row in classes if (count := count_of(row, attacked)).inputs]
    found.sort(key=lambda one: one[1].held / one[1].inputs)
    adjusted = holm([_chance(count, floor) for _, count in found])
    return [row for (row, _), p in zip(found, adjusted, strict=True) if p <= level]


def unproven(counts: list[Count], floor: float, slack: float) -> Iterator[Count]:
    """Those that are under the floor as measured, or not beyond doubt within `slack` of it. Small ones are pooled."""
    small = [one for one in counts if one.inputs < FEWEST]
    usual = max(floor, sum(one.held for one in counts) / max(sum(one.inputs for one in counts), 1))
    low = [one for one in small if one.held < floor * one.inputs]
    apart = [one for one in low if not slack or _chance(one, usual) * len(small) <= UNLIKELY]
    yield from apart
    judged = [one for one in counts if one.inputs >= FEWEST]
    if pooled := [one for one in small if one not in apart]:
        judged.append(Count([one.names[0] for one in pooled], *np.sum([one[1:] for one in pooled], axis=0).tolist()))
    for one in sorted(judged, key=lambda one: one.held / max(one.inputs, 1)) if floor > 0 else ():
        if one.inputs < FEWEST or one.held < floor * one.inputs or one.interval[0] < floor - slack:
            yield one


def absent(names: Sequence[str], present: Sequence[str]) -> list[str]:
    """The classes that the data lacks. Data with a few of a model's many classes is about those few."""
    missing = sorted(set(names) - set(present), key=list(names).index)
    return [] if len(missing) > len(present) > 1 else missing


def lacking(names: Sequence[str]) -> str:
    return f"The data has no input of {in_words(names)}, which the model may have lost. Add some."


def in_words(names: Sequence[str], noun: str = "class") -> str:
    if len(names) == 1:
        return f"the {noun} {names[0]!r}"
    *firsts, last = [*map(repr, names[:3]), f"{len(names) - 3:,} more"] if len(names) > 4 else map(repr, names)
    return f"the {noun}{'es' if noun == 'class' else 's'} {', '.join(firsts)} and {last}"


def overall(classes: list[ClassRow], attacked: bool = False) -> float:
    found = [(row.total or count.inputs, count) for row in classes if (count := count_of(row, attacked)).inputs]
    return sum(size * count.held / count.inputs for size, count in found) / max(sum(size for size, _ in found), 1)


def missed(classes: list[ClassRow]) -> list[ClassRow]:
    """Those that fail on clean inputs."""
    return below(classes, FLOOR * overall(classes))


def weak(classes: list[ClassRow]) -> list[ClassRow]:
    """Those that are beyond doubt ten points below the rest on clean inputs, or missed. Worst first."""
    counts, sure = [count_of(row, False) for row in classes], missed(classes)
    held, inputs = (np.array([getattr(one, name) for one in counts], int) for name in ("held", "inputs"))
    rest = held.sum() - held, inputs.sum() - inputs
    lower = holm(fisher_test(held, inputs, *rest)) <= ALPHA
    found = [classes[at] for at in np.flatnonzero(lower) if counts[at].interval[1] < rest[0][at] / rest[1][at] - _GAP]
    return [*sure, *sorted((row for row in found if row not in sure), key=lambda row: row.clean)]


def fragile(classes: list[ClassRow]) -> list[ClassRow]:
    """Those that fail under the threat."""
    low = below(classes, FLOOR * overall(classes, attacked=True), attacked=True)
    return low + [row for row in undone(classes) if row not in low]


def undone(classes: list[ClassRow], level: float = ALPHA) -> list[ClassRow]:
    """Those that keep far less of their right answers than the model does."""
    right = {row.name: round(row.before * row.attacked) for row in classes if row.before}
    kept = [
        replace(
            row, attacked=right[row.name], robust=(row.robust or 0) / row.before, total=round(row.total * row.before)
        )
        for row in classes
        if row.name in right
    ]
    found = {row.name for row in below(kept, _KEPT * overall(kept, attacked=True), True, level)}
    return [row for row in classes if row.name in found]


def before(row: ClassRow) -> float:
    return row.clean if row.before is None else row.before


def fallen(classes: list[ClassRow]) -> list[ClassRow]:
    """Those of `fragile` that the attack brought down, and that were not as bad without it. Largest fall first."""
    sure = undone(classes)
    rows = (row for row in fragile(classes) if row in sure or (row.robust or 0) < FLOOR * before(row))
    return sorted(rows, key=lambda row: (row.robust or 0) - before(row))


def ranked(classes: list[ClassRow]) -> list[ClassRow]:
    """By clean accuracy, worst first. A class with too few inputs is left out, unless even those show it to fail."""
    sure = missed(classes)
    others = (row for row in classes if row.inputs >= FEWEST and row not in sure)
    return [*sure, *sorted(others, key=lambda row: row.clean)]
