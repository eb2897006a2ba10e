"""One-sided tests on counts, and Holm's correction for making many."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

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
