"""Counting and sampling by class, intervals on a share, and tests on counts."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special


def sampler(seed: int) -> np.random.Generator:
    """For choosing rows. `default_rng(seed)` would repeat the very numbers that many users make their data from."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=tuple(b"kerascov")))


def in_turns(labels: np.ndarray) -> np.ndarray:
    """An order of the rows in which the classes take turns, so that its start has as many of each as it can."""
    order = np.argsort(labels, kind="stable")
    turn = np.empty(len(labels), np.int64)
    turn[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return np.argsort(turn, kind="stable")


def class_means(values: np.ndarray, labels: np.ndarray, classes: int = 0) -> np.ndarray:
    """NaN for a class without rows."""
    counts = np.bincount(labels, minlength=classes)
    return np.bincount(labels, values, classes) / np.where(counts, counts, np.nan)


def gmean(hits: np.ndarray, counts: np.ndarray) -> float:
    """The geometric mean of the classes' accuracies, which is near 0 if one class is given up.

    Half a hit and half a miss are added to each, so that one class at 0 does not hide the others.
    """
    return float(np.exp(np.log((hits + 0.5) / (counts + 1))[counts > 0].mean()))


ALPHA = 0.05
#: A class or a slice with fewer inputs is not ranked.
FEWEST = 10


def sign_test(lost: int, gained: int) -> float:
    """McNemar's exact test: the chance of losing so many of the inputs that changed, if neither side is worse."""
    return float(special.bdtr(gained, lost + gained, 0.5)) if lost else 1.0


def sign_flip_test(changes: np.ndarray) -> float:
    """McNemar's test for changes of any size, by the normal approximation: the chance of so low a sum."""
    return float(special.ndtr(changes.sum() / np.linalg.norm(changes))) if changes.any() else 1.0


def fisher_test(right: Any, inputs: Any, others_right: Any, others: Any) -> Any:
    """Fisher's exact test: the chance that a group has so few right, if it is no worse than the others."""
    from scipy import stats  # slow to import

    return stats.hypergeom.cdf(right, inputs + others, right + others_right, inputs)


def holm(p: ArrayLike, weights: ArrayLike = 1.0) -> np.ndarray:
    """The adjusted p-values. Each test gets a share of the error rate in proportion to its weight."""
    p, weights = np.broadcast_arrays(np.asarray(p, float), np.asarray(weights, float))
    order, adjusted = np.argsort(p / weights, kind="stable"), np.empty(len(p))
    left = np.cumsum(weights[order][::-1])[::-1]
    adjusted[order] = np.maximum.accumulate((p / weights)[order] * left)
    return np.minimum(adjusted, 1)


def clopper_pearson(held: float, inputs: float, undecided: float = 0) -> tuple[float, float]:
    """The 95% interval. Its upper end counts the undecided inputs as held. For fractions of inputs it is cautious."""
    most = held + undecided
    low = special.betaincinv(held, inputs - held + 1, 0.025) if held > 0 else 0.0
    high = special.betaincinv(most + 1, inputs - most, 0.975) if most < inputs - 1e-9 else 1.0
    return float(low), float(high)


def weighted_share(held: np.ndarray, undecided: Any, weights: np.ndarray) -> tuple[float, float, float]:
    """(the share, the ends of its 95% interval). Unequal weights count as fewer inputs (Korn and Graubard)."""
    if not len(weights):
        return 0.0, 0.0, 1.0
    weights = weights / weights.max()
    size = weights.sum() / (weights @ weights)
    counts = (size * float(weights @ (one * np.ones(len(weights)))) for one in (held, 1, undecided))
    return float(np.average(held, weights=weights)), *clopper_pearson(*counts)
