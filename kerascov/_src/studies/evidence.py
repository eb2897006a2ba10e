"""The rules behind the verdicts. Each gives True, False, or None where the run cannot tell.

An observation is a parent: one model under one seed. Whatever was retrained from it belongs to that observation.
Seeds of one architecture are alike too, which a correlation must allow for: see `intervals`.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import stats

Cell = tuple[str, str]

PARENT = ["model", "seed"]
WEAK = 0.4  # Guilford's limit, which both Yan et al. and Dong et al. use
_ALPHA, _FEWEST_PARENTS, _FEWEST_POINTS = 0.05, 5, 10
_MOST_ENUMERATED, _SIGN_DRAWS, _RESAMPLES = 14, 20_000, 400


def positive(leads: Sequence[float] | pd.Series) -> bool | None:
    """Fisher's sign-flip test: whether at most 5% of all choices of signs give so large a sum, or so small a one."""
    values = np.asarray(leads, float)
    values = values[np.isfinite(values)]
    if len(values) <= _MOST_ENUMERATED:
        signs = np.array(list(itertools.product((1, -1), repeat=len(values))))
    else:
        signs = np.random.default_rng(0).choice((1, -1), (_SIGN_DRAWS, len(values)))
    excess, rounding = signs @ values - values.sum(), 1e-9 * np.abs(values).sum()
    return _decided(np.mean(excess >= -rounding) <= _ALPHA, np.mean(excess <= rounding) <= _ALPHA)


def tied(leads: pd.Series) -> bool:
    """Whether there are enough leads to decide on, and each is exactly 0."""
    return len(leads) >= _FEWEST_PARENTS and not leads.any()


def intervals(frame: pd.DataFrame, cells: Sequence[Cell], jointly: bool = False) -> pd.DataFrame:
    """Kendall's τ of each pair of columns, with the `low` and `high` ends of a 95% interval, and its `n` points.

    A few architectures can line up by chance, however many seeds each has. So under five of them, the interval also
    spans that of τ within each architecture. With `jointly`, all the intervals hold together.
    """
    (first, second), units = _columns(frame, cells), _units(frame)
    models, alpha = frame.groupby("model").ngroup().to_numpy(), _ALPHA / (len(cells) if jointly else 1)
    low, high = _jackknife(first, second, units, np.zeros_like(models), alpha)
    if 1 < len(np.unique(models)) < _FEWEST_PARENTS:
        within = _jackknife(first, second, units, models, alpha)
        low, high = np.minimum(low, within[0]), np.maximum(high, within[1])
    found = {"tau": _tau(first, second), "low": low, "high": high, "n": np.sum(np.isfinite(first + second), axis=0)}
    return pd.DataFrame(found, pd.MultiIndex.from_tuples(cells))


def linked(frame: pd.DataFrame, signs: dict[Cell, int]) -> bool | None:
    """Whether most of the cells are shown to have the given signs, or most the opposite ones."""
    shown = _signs(intervals(frame, list(signs))) * np.array(list(signs.values()))
    return _decided(np.mean(shown > 0) > 0.5, np.mean(shown < 0) > 0.5)


def all_weak(frame: pd.DataFrame, cells: Sequence[Cell], limit: float = WEAK) -> bool | None:
    """Whether every cell is shown to lie within ±limit, or one beyond it. Constant columns are left out."""
    each, joint = (intervals(frame, cells, jointly).dropna() for jointly in (False, True))
    inside = len(each) > 0 and ((each["low"] > -limit) & (each["high"] < limit)).all()
    return _decided(inside, ((joint["low"] > limit) | (joint["high"] < -limit)).any())


def mostly_weak(frame: pd.DataFrame, cells: Sequence[Cell]) -> bool | None:
    """Whether most cells are weak, or most are not, in 97.5% of the resamples."""
    (first, second), units, rng = _columns(frame, cells), _units(frame), np.random.default_rng(0)
    members = [np.flatnonzero(units == one) for one in np.unique(units)]
    if len(members) < _FEWEST_PARENTS or len(frame) < _FEWEST_POINTS:
        return None
    margins = []
    for drawn in rng.integers(len(members), size=(_RESAMPLES, len(members))):
        rows = np.concatenate([members[one] for one in drawn])
        size = np.abs(_tau(first[rows], second[rows]))
        margins.append(np.sum(size <= WEAK) - np.sum(size > WEAK))
    low, high = np.quantile(margins, [_ALPHA / 2, 1 - _ALPHA / 2])
    return _decided(low > 0, high < 0)


def opposed(one: pd.DataFrame, other: pd.DataFrame, cells: Sequence[Cell]) -> bool | None:
    """Whether some cell is shown to have opposite signs in two sets of models, or most cells the same sign."""
    each, joint = (
        _signs(intervals(one, cells, jointly)) * _signs(intervals(other, cells, jointly)) for jointly in (False, True)
    )
    return _decided((joint < 0).any(), np.mean(each > 0) > 0.5)


def confirmed(frame: pd.DataFrame, cells: Sequence[Cell]) -> bool | None:
    """Whether Spearman and Pearson have the sign of every τ that is shown to have one, or of under half of them."""
    same = [
        all(np.sign(frame[a].corr(frame[b], method)) == sign for method in ("spearman", "pearson"))
        for (a, b), sign in zip(cells, _signs(intervals(frame, cells, jointly=True)), strict=True)
        if sign
    ]
    return _decided(all(same), np.mean(same) < 0.5) if same else None


def _decided(yes: object, no: object) -> bool | None:
    return True if yes else False if no else None


def _signs(found: pd.DataFrame) -> np.ndarray:
    """1 or −1 where an interval leaves out 0, and otherwise 0."""
    return (found["low"] > 0).to_numpy(int) - (found["high"] < 0).to_numpy(int)


def _units(frame: pd.DataFrame) -> np.ndarray:
    """What is resampled: architectures where there are enough, and otherwise parents."""
    by_model = frame.groupby("model")
    return (by_model if by_model.ngroups >= _FEWEST_PARENTS else frame.groupby(PARENT)).ngroup().to_numpy()


def _jackknife(
    first: np.ndarray, second: np.ndarray, units: np.ndarray, strata: np.ndarray, alpha: float
) -> tuple[np.ndarray, np.ndarray]:
    """The ends of τ's interval. The error is the jackknife's, or that of independent points if this is larger."""
    n, count = np.sum(np.isfinite(first + second), axis=0), len(np.unique(units))
    low, high = np.full(len(n), -1.0), np.ones(len(n))
    if count >= _FEWEST_PARENTS:
        kept = (units != one for one in range(count))
        without = np.array([_fisher(_tau(first[rows], second[rows], strata[rows])) for rows in kept])
        freedom = np.maximum(n - 3 - len(np.unique(strata)), 1)
        variance = np.maximum((count - 1) * without.var(axis=0), 0.437 / freedom)  # Fieller et al.
        reach = stats.t.isf(alpha / 2, count - 1) * np.sqrt(variance)
        known, centre = np.isfinite(reach) & (n >= _FEWEST_POINTS), _fisher(_tau(first, second, strata))
        low[known], high[known] = (np.tanh(centre + side * reach)[known] for side in (-1, 1))
    return low, high


def _columns(frame: pd.DataFrame, cells: Sequence[Cell]) -> tuple[np.ndarray, np.ndarray]:
    """The two sides of each cell, both NaN where either is not finite."""
    first, second = (frame.reindex(columns=list(names)).to_numpy(float) for names in zip(*cells, strict=True))
    known = np.isfinite(first) & np.isfinite(second)
    return np.where(known, first, np.nan), np.where(known, second, np.nan)


def _tau(first: np.ndarray, second: np.ndarray, strata: np.ndarray | None = None) -> np.ndarray:
    """τ-b by column, over the pairs of rows within a stratum. SciPy's is too slow for resampling."""
    i, j = np.triu_indices(len(first), 1)
    if strata is not None:
        i, j = (side[strata[i] == strata[j]] for side in (i, j))
    a, b = ((side[i] > side[j]).astype("int8") - (side[i] < side[j]) for side in (first, second))
    untied = np.count_nonzero(a, axis=0) * np.count_nonzero(b, axis=0)
    return np.sum(a * b, axis=0) / np.sqrt(np.where(untied, untied, np.nan))


def _fisher(tau: np.ndarray) -> np.ndarray:
    return np.arctanh(np.clip(tau, -0.999, 0.999))
