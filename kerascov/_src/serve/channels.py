"""Which channel of a series is stuck, resampled or shifted, by statistics that each window has of its own."""

from typing import NamedTuple

import numpy as np

from kerascov._src.serve.fixes import Fix

_SURE = 5.0  # standard errors
_UNLIKE = 1.5
_MOST_NAMED = 6


class _Statistics(NamedTuple):
    """Each is (windows, channels)."""

    level: np.ndarray
    spread: np.ndarray
    repeats: np.ndarray  # the share of readings that equal the one before
    roughness: np.ndarray  # the logarithms of how much it moves from step to step, and of how much that changes
    bending: np.ndarray


def is_series(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and shape[0] >= 8 and shape[1] < max(8, shape[0] / 2)


def _statistics(x: np.ndarray) -> _Statistics:
    x = x.astype(np.float64)
    spread, steps, bends = (np.diff(x, order, axis=1).std(axis=1) for order in range(3))
    tiny = 1e-6 * spread.mean(axis=0) + 1e-30
    ratios = (np.log((upper + tiny) / (lower + tiny)) for upper, lower in ((steps, spread), (bends, steps)))
    return _Statistics(x.mean(axis=1), spread, (np.diff(x, axis=1) == 0).mean(axis=1), *ratios)


def _count(values: np.ndarray) -> np.ndarray:
    """How many independent windows these are worth. Consecutive ones overlap, or share the weather."""
    centred = values - values.mean(axis=0)
    alike = np.clip((centred[1:] * centred[:-1]).sum(axis=0) / (np.square(centred).sum(axis=0) + 1e-30), 0, 1)
    return np.maximum(len(values) * (1 - alike) / (1 + alike), 1)


def faulty_channels(reference: np.ndarray, requests: np.ndarray, least: float) -> tuple[Fix, float] | None:
    """With the largest effect, in deviations between windows. The fix is only of a shift."""
    ours, theirs = _statistics(reference), _statistics(requests)

    def effect(name: str, floor: float | np.ndarray) -> np.ndarray:
        own, other = getattr(ours, name), getattr(theirs, name)
        change, deviation = other.mean(axis=0) - own.mean(axis=0), np.maximum(own.std(axis=0), floor)
        error = np.sqrt(deviation**2 / _count(own) + np.maximum(other.var(axis=0), deviation**2) / _count(other))
        return np.where(np.abs(change) > np.maximum(least * deviation, _SURE * error), change / deviation, 0)

    usual, offset = ours.spread.mean(axis=0) + 1e-30, theirs.level.mean(axis=0) - ours.level.mean(axis=0)
    is_scaled = np.abs(np.log(theirs.spread.mean(axis=0) / usual + 1e-30)) > np.log(_UNLIKE)
    stuck = np.maximum(effect("repeats", 0.02), 0)
    rough, bent = effect("roughness", 0.1), effect("bending", 0.1)
    resampled = np.where(stuck, 0, np.where(np.abs(rough) > np.abs(bent), rough, bent))
    shifted = np.where((stuck != 0) | (resampled != 0) | is_scaled, 0, effect("level", 0.1 * usual))
    found = {"stuck": stuck, "resampled": resampled, "shifted": shifted}
    words = {
        "stuck": lambda at: (
            f"is stuck: {theirs.repeats[:, at].mean():.0%} of its readings repeat the one before, against "
            f"{ours.repeats[:, at].mean():.0%} in training. Check the sensor, and how its gaps are filled"
        ),
        "resampled": lambda at: (
            f"is {'smoother' if resampled[at] < 0 else 'rougher'} than in training, as if it were resampled"
            f"{'' if resampled[at] < 0 else ' or noisy'}. Check its rate and its filter"
        ),
        "shifted": lambda at: (
            f"is shifted by {offset[at]:+.4g}. Check its zero point, or whether the process has moved"
        ),
    }
    told = [f"Channel {at} {words[cause](at)}." for cause, effects in found.items() for at in np.flatnonzero(effects)]
    if not told:
        return None
    for at in np.flatnonzero(is_scaled & (stuck == 0)):
        told.append(f"Channel {at} moves {theirs.spread[:, at].mean() / usual[at]:.3g} times as far as in training.")
    cause = next(cause for cause, effects in found.items() if effects.any())
    fix = Fix(cause, " ".join(told[:_MOST_NAMED]), lambda x: x - np.where(shifted, offset, 0).astype(np.float32))
    return fix, float(np.abs(list(found.values())).max())
