"""One period's figures and rulings, from its outputs and from whatever labels it has."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy import special

from kerascov._src.core.judgement import FAILED, INCONCLUSIVE, PASSED, Ruling, outcome
from kerascov._src.core.statistics import clopper_pearson
from kerascov._src.serve.estimating import Baseline, Read, Sums, Trials

NAMES = ("accuracy", "precision", "recall")
_STRANGE, _VANISHED, _DISAGREEING = 0.01, 0.1, 0.1
_FAR = 0.1  # from the nearest trial, in the units of the signs
_CHANCE, _SURE_BY_CHANCE = 0.001, 0.05
Figure = tuple[float, float, float]


@dataclass
class Period:
    """`closed` lists the rows that need no label, and `answers` has (said, chance, label) of those that have one."""

    sums: Sums
    unusable: int = 0
    strange: int = 0
    closed: list[np.ndarray] = field(default_factory=list)
    answers: list[np.ndarray] = field(default_factory=list)

    @property
    def inputs(self) -> int:
        return round(self.sums.said.sum()) + self.unusable

    @property
    def labelled(self) -> np.ndarray:
        return np.vstack([np.zeros((0, 3)), *self.answers])

    def add(self, baseline: Baseline, read: Read, labels: np.ndarray) -> None:
        self.sums = self.sums.plus(baseline.sums(read))
        self.answers.append(np.column_stack([*read, labels])[labels >= 0])

    def __add__(self, other: "Period") -> "Period":
        counts = self.unusable + other.unusable, self.strange + other.strange
        return Period(self.sums.plus(other.sums), *counts, self.closed + other.closed, self.answers + other.answers)


class Weighed(NamedTuple):
    figures: dict[str, Figure]
    rulings: list[Ruling]
    inputs: int


def weigh(period: Period, baseline: Baseline, trials: Trials, required: dict[str, float]) -> Weighed:
    sums, usable = period.sums, period.inputs - period.unusable
    guesses, signs = baseline.signs(sums)
    known = baseline.by_class[0]
    noise = 2 * math.sqrt(
        max(np.average(1 - baseline.by_class[2], weights=known), 0.02) * (1 / usable + 1 / known.sum())
    )
    found, positives = trials.corrected(guesses, signs, noise), usable * baseline.shares(sums.said)[-1]
    doubts = dict(_doubts(period, baseline, found.distance, signs[0]))
    below, above = np.max([(0, 0), *doubts.values()], axis=0)
    sizes = (usable, known.sum()), (sums.said[-1], baseline.said[-1]), (positives, known[-1])
    figures, is_settled = {}, True
    for name, value, low, high, size in zip(NAMES, *found[:3], sizes, strict=False):
        guess = _with_chance(value, low - below, high + above, *size)
        figures[name], are_random = _with_labels(name, guess, period, bool(doubts))
        is_settled &= are_random or name not in required
    for name, total in (("accuracy", usable), ("recall", positives)):
        if name in figures and period.unusable:  # each of those is wrong, and may have been a positive
            (value, low, high), share = figures[name], total / (total + period.unusable)
            figures[name] = value * usable / period.inputs, low * share, high * (share if name == "accuracy" else 1)
    rulings = [_ruling(name, figures[name], least) for name, least in required.items()]
    if not is_settled:
        rulings += [Ruling(INCONCLUSIVE, doubt) for doubt in doubts]
        if signs[2] > _DISAGREEING and any(one.status == INCONCLUSIVE for one in rulings):
            both = f"{guesses[0]:.0%} if the classes have new shares, and {guesses[0] - signs[2]:.0%} if they have not"
            rulings.append(Ruling(INCONCLUSIVE, f"The estimators disagree: accuracy is {both}."))
    return Weighed(
        {name: (float(a), float(b), float(c)) for name, (a, b, c) in figures.items()}, rulings, period.inputs
    )


def _doubts(
    period: Period, baseline: Baseline, distance: float, fall: float
) -> Iterator[tuple[str, tuple[float, float]]]:
    """What no trial covers, each with how far it widens the intervals downwards and upwards."""
    if distance > _FAR:
        yield "The outputs are unlike those of any shift that the monitor has tried.", (2 * distance, distance)
    if (share := period.strange / period.inputs) > _STRANGE:
        yield (
            f"{period.strange:,} inputs lie far outside the validation data's range. Check their scale.",
            (share, share),
        )
    unsure = period.sums.said.sum() - period.sums.sure.sum()
    expected = unsure - fall * period.sums.said.sum()
    if unsure < _VANISHED * expected and special.pdtr(unsure, expected / 2) < _SURE_BY_CHANCE:
        yield "Hardly any output shows doubt. Are these decisions, or were the inputs on another scale?", (1, 0)
    said, usual = period.sums.said, baseline.said / baseline.said.sum()
    expected = usual * said.sum()
    if (gone := (said < _VANISHED * expected) & (special.pdtr(said, expected / 2) < _CHANCE / len(said))).any():
        at = int(np.argmax(gone * expected))
        text = f"Class {at} is predicted for {said[at]:,.0f} inputs, where {expected[at]:,.0f} would be usual."
        yield text, (usual[at], 0)


def _with_chance(value: float, low: float, high: float, new: float, validation: float) -> Figure:
    """The trials share their rows with the validation data, so the luck of both samples comes on top."""
    size = 1 / (1 / max(new, 1) + 1 / max(validation, 1))
    down, up, value = value - low, high - value, min(max(value, 0), 1)
    below, above = clopper_pearson(value * size, size)
    return value, max(value - math.hypot(down, value - below), 0), min(value + math.hypot(up, above - value), 1)


def _with_labels(name: str, guess: Figure, period: Period, is_doubted: bool) -> tuple[Figure, bool]:
    """With whether the labels are a random sample. Others show only what they are themselves."""
    (said, chance, label), sums, (value, low, high) = period.labelled.T, period.sums, guess
    among = {"accuracy": label >= 0, "precision": said == 1, "recall": label == 1}[name]
    if not (count := int(among.sum())):
        return (value, low, high), False
    right, usable = (said == label)[among], sums.said.sum()
    if len(label) == usable:
        return (right.mean(),) * 3, True
    if not _are_random(said, chance, sums):
        if special.bdtr(right.sum(), count, min(low, chance[among].mean())) < _CHANCE:
            return (value, 0.0, high), False
        return (value, low, high), False
    seen, size = right.mean(), count / (1 - len(label) / usable)
    if name == "accuracy" and count >= 30 and right.var():  # prediction-powered inference (Angelopoulos et al.)
        weight = np.clip(np.cov(right, chance)[0, 1] / max(chance.var(), 1e-12), 0, 1)
        seen = np.clip(seen + weight * (sums.chances.sum() / usable - chance.mean()), 0, 1)
        size *= min(right.var() / max((right - weight * chance).var(), 1e-12), 2)
    least, most = clopper_pearson(seen * size, size)
    if is_doubted or seen < low or least > high:
        return (seen, least, most), True
    trust = (high - low) ** 2 / ((high - low) ** 2 + (most - least) ** 2)
    low, high = max(low, least), min(high, most)
    return (min(max(value + trust * (seen - value), low), high), low, high), True


def _are_random(said: np.ndarray, chance: np.ndarray, sums: Sums) -> bool:
    """Labels often come for the doubtful inputs alone, or for those that raised an alert."""
    usable, count = sums.said.sum(), len(said)
    shares, seen = sums.said / usable, np.bincount(said.astype(int), minlength=len(sums.said))
    too_many = special.bdtrc(seen - 1, count, shares) < _CHANCE / len(shares)
    mean = sums.chances.sum() / usable
    error = max(chance.std(), 1 - mean) / math.sqrt(count)
    return not too_many.any() and abs(chance.mean() - mean) <= 3.5 * error + 1e-9


def _ruling(name: str, figure: Figure, least: float) -> Ruling:
    value, low, high = figure
    status = outcome(high < least, low >= least)
    text = (
        f"{name.capitalize()} is about {value:.1%}, from {low:.1%} to {high:.1%}, and should be at least {least:.1%}."
    )
    return Ruling(status, "" if status == PASSED else text if status == FAILED else f"{text} Labels would decide it.")
