"""CLEVER's estimate of a maximum from batch maxima, for many samples at once.

SciPy's Nelder-Mead would take far longer than the gradients that it serves, so the same search runs here
on all fits together.
"""

from collections.abc import Callable

import numpy as np
from scipy import stats

_START_SHAPES = np.array([0.1, 1, 5, 10, 20, 50, 100])
_MOST_ITERATIONS = 400
_TOLERANCE = 1e-4
_OUTSIDE = 7e4  # the penalty for each point outside the support, about SciPy's
_SMALLEST_P = 1e-3


def upper_end(maxima: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row: the end of a fitted reverse Weibull law, and whether the row's maximum stood in for it."""
    top, spread = maxima.max(axis=1), np.ptp(maxima, axis=1)
    ends, unfitted = top.astype(np.float64), np.ones(len(maxima), bool)
    rows = np.flatnonzero(spread > 1e-6 * top)
    if len(rows):
        z = np.sort((ends[rows, None] - maxima[rows]) / spread[rows, None], axis=1)
        z, shape = np.repeat(z, len(_START_SHAPES), axis=0), np.tile(_START_SHAPES, len(rows))
        with np.errstate(all="ignore"):
            fits = _nelder_mead(lambda points, which: _objective(points, z[which]), _start(z, shape))
            distance = _ks_distance(fits, z).reshape(len(rows), -1)
        best = distance.argmin(axis=1)
        location = fits[:, 1].reshape(len(rows), -1)[np.arange(len(rows)), best]
        good = distance.min(axis=1) <= stats.kstwo.isf(_SMALLEST_P, z.shape[1])
        ends[rows[good]] -= spread[rows[good]] * np.minimum(location[good], 0)
        unfitted[rows[good]] = False
    return ends, unfitted


def _start(z: np.ndarray, shape: np.ndarray) -> np.ndarray:
    """(shape, location, scale) with the sample's mean and variance, moved if need be to hold all of it."""
    mean, variance = (np.tile(m, len(z) // len(_START_SHAPES)) for m in stats.weibull_min.stats(_START_SHAPES))
    scale = np.sqrt(z.var(axis=1) / variance)
    location = z.mean(axis=1) - scale * mean
    return np.stack([shape, np.where(location < 0, location, -0.1), scale], axis=1)


def _objective(points: np.ndarray, z: np.ndarray) -> np.ndarray:
    shape, location, scale = points[:, :1], points[:, 1:2], points[:, 2:]
    inside = z > location
    log = np.log(np.where(inside, (z - location) / scale, 1))
    terms = np.where(inside, np.log(scale / shape) - (shape - 1) * log + np.exp(shape * log), _OUTSIDE)
    value = terms.sum(axis=1) + 0.01 * points[:, 2] ** 2
    return np.where(np.isfinite(value) & (points[:, 0] > 0) & (points[:, 2] > 0), value, np.inf)


def _ks_distance(fits: np.ndarray, z: np.ndarray) -> np.ndarray:
    cdf = -np.expm1(-((np.maximum(z - fits[:, 1:2], 0) / fits[:, 2:]) ** fits[:, :1]))
    steps = np.arange(z.shape[1] + 1) / z.shape[1]
    return np.nan_to_num(np.maximum(steps[1:] - cdf, cdf - steps[:-1]).max(axis=1), nan=np.inf)


def _nelder_mead(objective: Callable[[np.ndarray, np.ndarray], np.ndarray], start: np.ndarray) -> np.ndarray:
    """Minimise from each row of `start`. `objective(points, which)` scores one point for each of some rows."""
    count, size = start.shape
    simplex = start[:, None] * (1 + 0.05 * np.eye(size + 1, size, -1))
    live, found = np.arange(count), start.copy()
    values = np.stack([objective(simplex[:, corner], live) for corner in range(size + 1)], axis=1)
    for _ in range(_MOST_ITERATIONS):
        order = np.arange(len(live))[:, None], values.argsort(axis=1, kind="stable")
        simplex, values = simplex[order], values[order]
        found[live] = simplex[:, 0]
        moving = (np.abs(simplex - simplex[:, :1]).max(axis=(1, 2)) > _TOLERANCE) | (
            np.ptp(values, axis=1) > _TOLERANCE
        )
        live, simplex, values = live[moving], simplex[moving], values[moving]
        if not len(live):
            break
        centre = simplex[:, :-1].mean(axis=1)
        away = centre - simplex[:, -1]
        reflected = objective(centre + away, live)
        expand, contract, outside = (
            reflected < values[:, 0],
            reflected >= values[:, -2],
            reflected < values[:, -1],
        )
        reach = np.where(expand, 2.0, np.where(outside, 0.5, -0.5))
        second = objective(centre + reach[:, None] * away, live)
        improved = np.where(outside, second <= reflected, second < values[:, -1])
        take, shrink = (expand | contract) & improved, contract & ~improved
        keep = ~shrink
        simplex[keep, -1] = (centre + np.where(take, reach, 1.0)[:, None] * away)[keep]
        values[keep, -1] = np.where(take, second, reflected)[keep]
        if shrink.any():
            simplex[shrink] = (simplex[shrink] + simplex[shrink, :1]) / 2
            for corner in range(1, size + 1):
                values[shrink, corner] = objective(simplex[shrink, corner], live[shrink])
    return found
