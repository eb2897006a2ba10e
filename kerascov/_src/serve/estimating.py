"""Accuracy from outputs alone: a few sums over them, read against trials in which the truth was known."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, sparse, special

from kerascov._src.core.errors import InputError

_TINY = 1e-7  # below it, a probability that was logged in float32 says no more
_FITTED_ROWS = 5000
_ASSUMED = 2.0  # inputs of each class, which pull the figures of a rare one towards those of all
_NEIGHBOURS = 0.08  # by weight
_OF_ALERTS, _OF_EXCESS = 0.03, 0.4  # the weights of the last two signs in a distance
_TAIL = 0.03


class Read(NamedTuple):
    """For each input, the model's answer and the calibrated chance that it is right."""

    said: np.ndarray
    chance: np.ndarray


@dataclass(frozen=True)
class Reader:
    """How a model's outputs are read. `slope` is the inverse of their temperature, and `bias` is for two classes."""

    width: int
    are_logits: bool
    sum_to_one: bool
    threshold: float
    slope: float = 1.0
    bias: float = 0.0

    @property
    def classes(self) -> int:
        return max(self.width, 2)

    def logits(self, outputs: np.ndarray, check: bool) -> np.ndarray:
        """Of finite outputs. With `check`, those that cannot be this model's are refused."""
        in_range = bool(((outputs >= -1e-3) & (outputs <= 1.001)).all())
        sum_to_one = in_range and bool((np.abs(outputs.sum(axis=1) - 1) < 0.05).all())
        if self.are_logits:
            fits = not (sum_to_one if self.width > 1 else in_range and len(outputs) >= 100) or len(outputs) < 5
        else:
            fits = in_range and (sum_to_one or not self.sum_to_one)
        if check and not fits:
            kinds = ("logits", "probabilities") if self.are_logits else ("probabilities", "other numbers")
            raise InputError(
                f"The model gives {kinds[0]}, but these outputs are {kinds[1]}. Log them as it gives them, unrounded."
            )
        if self.width == 1:
            outputs = np.hstack([0 * outputs if self.are_logits else 1 - outputs, outputs])
        return outputs if self.are_logits else np.log(np.maximum(outputs, _TINY))

    def read(self, logits: np.ndarray) -> Read:
        if self.classes > 2:
            return Read(logits.argmax(axis=1), 1 / np.exp(self.slope * (logits.T - logits.max(axis=1))).sum(axis=0))
        lead = logits[:, 1] - logits[:, 0]
        said = (lead > special.logit(self.threshold)).astype(int)
        return Read(said, special.expit((2 * said - 1) * (self.slope * lead + self.bias)))

    def fitted(self, logits: np.ndarray, y: np.ndarray) -> "Reader":
        """With the slope, and for two classes the bias, of the least cross-entropy."""
        z, y = logits[:_FITTED_ROWS].astype(np.float64), y[:_FITTED_ROWS]
        scale = np.ptp(z, axis=1).mean() or 1.0

        def loss(at: np.ndarray) -> float:
            scaled = np.exp(at[0]) / scale * z + (at[1] * np.arange(2) if self.classes == 2 else 0)
            mean = np.mean(special.logsumexp(scaled, axis=1) - scaled[np.arange(len(y)), y])
            return mean + ((at[0] - 2) ** 2 + at[1] ** 2 / 10) / len(y)  # which keeps a perfect model's finite

        slope, bias = optimize.minimize(loss, [2.0, 0.0]).x
        return Reader(
            self.width, self.are_logits, self.sum_to_one, self.threshold, float(np.exp(slope) / scale), float(bias)
        )


class Sums(NamedTuple):
    """By the class that was said: the inputs, those that count as sure, and the chances of being right."""

    said: np.ndarray
    sure: np.ndarray
    chances: np.ndarray

    def plus(self, other: "Sums") -> "Sums":
        return Sums(*map(np.add, self, other))


def figures_of(said: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Accuracy, and for two classes precision and recall, from the inputs and the right answers by the class said."""
    if len(said) > 2:
        return np.array([right.sum() / said.sum()])
    positives = right[1] + said[0] - right[0]
    return np.array([right.sum() / said.sum(), right[1] / max(said[1], 1e-9), right[1] / max(positives, 1e-9)])


@dataclass(frozen=True, eq=False)
class Baseline:
    """The validation data. `pairs` lists each (true class, class said) that occurred, with its count."""

    sure_above: float
    pairs: np.ndarray
    by_class: np.ndarray  # for each true class: its inputs, and their mean accuracy, sureness and chance

    @classmethod
    def of(cls, read: Read, y: np.ndarray, classes: int) -> "Baseline":
        """As many inputs count as sure as are right, which is ATC's threshold (Garg et al.)."""
        right = read.said == y
        above = float(np.sort(read.chance)[min(max((~right).sum(), len(y) // 100), len(y) - 1)])
        counts, columns = np.bincount(y, minlength=classes), (right, read.chance >= above, read.chance)
        means = [(np.bincount(y, one, classes) + _ASSUMED * one.mean()) / (counts + _ASSUMED) for one in columns]
        pairs, times = np.unique(np.column_stack([y, read.said]), axis=0, return_counts=True)
        return cls(above, np.column_stack([pairs, times]), np.array([counts, *means]))

    def sums(self, read: Read, weights: Any = 1.0) -> Sums:
        parts = (np.ones(len(read.said)), read.chance >= self.sure_above, read.chance)
        return Sums(*(np.bincount(read.said, weights * one, self.by_class.shape[1]) for one in parts))

    @property
    def said(self) -> np.ndarray:
        return np.bincount(self.pairs[:, 1], self.pairs[:, 2], self.by_class.shape[1])

    def shares(self, said: np.ndarray) -> np.ndarray:
        """Those of the true classes that best explain what was said, if nothing else has changed."""
        counts, size = self.by_class[0], len(said)
        confusion = sparse.csr_array((self.pairs[:, 2], self.pairs[:, :2].T), (size, size)) + sparse.identity(size)
        confusion = sparse.csr_array(confusion.multiply(1 / (counts + 1)[:, None]))
        shares, turned = (counts + 1) / (counts + 1).sum(), confusion.T.tocsr()
        for _ in range(30):
            shares = shares * (confusion @ (said / said.sum() / np.maximum(turned @ shares, 1e-12)))
        return shares

    def signs(self, sums: Sums) -> tuple[np.ndarray, np.ndarray]:
        """(first guesses at the figures; how far the outputs have moved).

        The signs are the fall in sure answers and in the mean chance that new shares of the classes do not explain, and
        the sure answers beyond their class's share in the validation data. COTT (Lu et al.) counts those as wrong.
        Two classes add how far the share of class 1 has moved.
        """
        inputs, counts = sums.said.sum(), self.by_class[0]
        accuracy, sure, chance = self.by_class[1:] @ (shares := self.shares(sums.said))
        usual = (counts + 0.5) / (counts + 0.5).sum()
        room = usual + np.sqrt(usual * (1 - usual) * (1 / inputs + 1 / counts.sum()))
        falls = sure - sums.sure.sum() / inputs, chance - sums.chances.sum() / inputs
        guesses, signs = [accuracy - falls[0]], [*falls, np.maximum(sums.sure / inputs - room, 0).sum()]
        if len(counts) == 2:  # a rare class's trouble hardly shows in the others
            alerts, recall = (sums.said[1] + 1) / (inputs + 2), self.by_class[1, 1]
            guesses += [min(shares[1] * recall / alerts, 1), recall]
            signs.append(_OF_ALERTS * (special.logit(alerts) - special.logit((self.said[1] + 1) / (counts.sum() + 2))))
        return np.array(guesses), np.array(signs)


class Figures(NamedTuple):
    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    distance: float  # to the nearest trial


@dataclass(frozen=True, eq=False)
class Trials:
    """Shifts of the validation data, each with its signs and with the error of the first guesses."""

    signs: np.ndarray
    errors: np.ndarray
    weights: np.ndarray
    caution: float  # widens the intervals

    def corrected(self, guesses: np.ndarray, signs: np.ndarray, noise: float) -> Figures:
        """By a local linear fit to the errors of the nearest trials. What that leaves of them is the interval.

        `noise` is how far chance alone moves the signs.
        """
        offsets = (self.signs - signs) * np.where(np.arange(len(signs)) == 2, _OF_EXCESS, 1)
        distances = np.linalg.norm(offsets, axis=1)
        reach = max(_quantiles(distances, self.weights, _NEIGHBOURS), noise)
        weights = self.weights * np.exp(-np.square(distances / reach))
        design = np.column_stack([np.ones(len(offsets)), offsets / reach])
        weighted = design.T * weights / weights.sum()
        fit = np.linalg.solve(weighted @ design + np.diag([0, *[0.02] * len(signs)]), weighted @ self.errors)
        left = self.errors - design @ fit
        ends = self.caution * np.array([_quantiles(column, weights, [_TAIL, 1 - _TAIL]) for column in left.T]).T
        value = guesses + fit[0]
        return Figures(value, value + np.minimum(ends[0], 0), value + np.maximum(ends[1], 0), distances.min())


def _quantiles(values: np.ndarray, weights: np.ndarray, shares: Any) -> Any:
    order = np.argsort(values)
    return values[order][np.searchsorted(np.cumsum(weights[order]) / weights.sum(), shares)]
