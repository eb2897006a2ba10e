"""Which n of many scores to take. Each strategy returns exactly n distinct indices."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kerascov._src.core.errors import InputError, whole_number
from kerascov._src.core.random import keys


def _checked(scores: Any, n: int) -> np.ndarray:
    try:
        values = np.asarray(scores, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"Scores must be numbers: {error}.") from error
    if values.ndim != 1:
        raise InputError(f"Expected one score per case; got shape {values.shape}.")
    if np.isnan(values).any():
        raise InputError(f"The score of case {np.argmax(np.isnan(values))} is NaN. Leave such cases out.")
    check_size(n, len(values))
    return values


def check_size(n: int, pool: int) -> None:
    if whole_number("n", n, 0) > pool:
        raise InputError(f"Cannot select {n} cases from a pool of {pool}. Lower n, or generate more cases.")


def top(scores: ArrayLike, n: int, *, seed: int | None = None) -> np.ndarray:
    """Take the cases with the highest scores.

    Args:
        scores: One number for each case.
        n: How many cases to take.
        seed: Breaks ties at random. Without one they go to the lower index.

    Returns:
        Their indices, highest score first.

    Example:
        ```python
        kc.selection.top([0.1, 0.9, 0.5, 0.3], 2)  # [1, 2]
        ```
    """
    values = _checked(scores, n)
    order = tie_order(np.arange(len(values)), seed)
    return order[np.argsort(-values[order], kind="stable")[:n]]


def be_st(scores: ArrayLike, n: int, *, seed: int | None = 0) -> np.ndarray:
    """RobOT's bi-end strategy: take half of the cases from each end of the scores.

    Args:
        scores: One number for each case.
        n: How many cases to take.
        seed: Breaks ties, since most clipped FOLs are 0 and pools are often sorted by class. With None they go to the
            lower index.

    Returns:
        The indices of the ⌈n/2⌉ highest scores, then those of the ⌊n/2⌋ lowest.

    Example:
        ```python
        kc.selection.be_st([0.1, 0.9, 0.5, 0.3], 2)  # [1, 0]
        ```
    """
    values = _checked(scores, n)
    highest, rising = top(values, n - n // 2, seed=seed), top(-values, len(values), seed=seed)
    return np.concatenate([highest, rising[~np.isin(rising, highest)][: n // 2]])


def tie_order(indices: np.ndarray, seed: int | None) -> np.ndarray:
    """Positions in `indices`, in the order in which they win ties. It is the same for any part of a pool."""
    return np.argsort(indices if seed is None else keys(seed, indices, "ties"), kind="stable")


def random(scores: ArrayLike | int, n: int, *, seed: int = 0) -> np.ndarray:
    """Draw cases uniformly: the baseline for any other strategy.

    Args:
        scores: One number for each case, or the number of cases.
        n: How many cases to take.

    Returns:
        That many distinct indices.

    Example:
        ```python
        kc.selection.random(100, 5)
        ```
    """
    pool = whole_number("The pool size", scores, 0) if np.ndim(scores) == 0 else len(np.asarray(scores))
    return top(lots(np.arange(pool), seed), n)


def lots(indices: np.ndarray, seed: int) -> np.ndarray:
    return keys(seed, indices, "selection")


def sections_of(scores: np.ndarray, k: int) -> np.ndarray:
    if not np.isfinite(scores).all():
        raise InputError(f"KM-ST needs finite scores; that of case {np.argmin(np.isfinite(scores))} is not.")
    span = np.ptp(scores) if len(scores) else 0
    if span == 0:
        return np.zeros(len(scores), int)
    return np.minimum((k * (scores - scores.min()) / span).astype(int), k - 1)


def km_st(scores: ArrayLike, n: int, *, sections: int = 4, seed: int = 0) -> np.ndarray:
    """RobOT's k-multisection strategy: draw equally many cases at random from each section of the scores' range.

    What the sections cannot give is drawn uniformly from the cases left.

    Args:
        scores: One number for each case.
        n: How many cases to take.
        sections: How many equal parts the range has.

    Returns:
        That many distinct indices.

    Example:
        ```python
        kc.selection.km_st(kc.selection.margin(model, x), 8, sections=4)
        ```
    """
    values, k = _checked(scores, n), whole_number("sections", sections)
    shuffled = random(values, len(values), seed=seed)
    section = sections_of(values, k)[shuffled]
    chosen = np.concatenate([shuffled[section == number][: n // k] for number in range(k)])
    # A second shuffle: what is left of the first is not in uniform order.
    rest = top(keys(seed, np.arange(len(values)), "filling"), len(values))
    return np.concatenate([chosen, rest[~np.isin(rest, chosen)][: n - len(chosen)]])
