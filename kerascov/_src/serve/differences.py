"""How far a served model's answers lie from the local ones, in the units of each output."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from kerascov._src.core.judgement import FAILED, INCONCLUSIVE, Ruling, outcome

_MOST_KEPT = 4096  # values of one row of an output
_FEWEST_ROWS = 10  # with fewer, a spread may be small by chance
_LEAST_PROBABILITY = 2e-7  # some sigmoids, and 1 − p, resolve no less
_OF_TASK_TOLERANCE = 0.1  # without labels, any error may be that close to the task's limit


class Allowance(NamedTuple):
    """`tolerance` and `rounding` are shares of an output's spread. `step` is a share of a 16-bit model's values."""

    tolerance: float
    rounding: float
    step: float


class Reading(NamedTuple):
    """What is declared of an output. `threshold` is a list for several labels, and `limit` a regression's tolerance."""

    classes: bool = False
    threshold: float | list[float] | None = None
    from_logits: bool | None = None
    limit: Any = None


class Differences(NamedTuple):
    differing: int
    changed: int
    largest: dict[str, float]
    rulings: list[Ruling]


class _Rows(NamedTuple):
    apart: np.ndarray
    doubtful: np.ndarray
    changed: np.ndarray
    largest: float
    varies: bool


class Answers:
    """Both sides' answers. They are judged together at the end, so that the size of a batch changes nothing."""

    def __init__(self) -> None:
        self.rows = 0
        self._kept: dict[tuple[str, tuple[int, ...]], list[tuple[np.ndarray, ...]]] = defaultdict(list)

    def add(self, expected: dict[str, np.ndarray], actual: dict[str, np.ndarray]) -> None:
        for name, ours in expected.items():
            self._kept[name, ours.shape[1:]].append((self.rows + np.arange(len(ours)), *_kept(ours, actual[name])))
        self.rows += len(ours)

    def judged(self, allowance: Allowance, readings: dict[str, Reading]) -> Differences:
        """An output without a reading is part of a guard's verdict."""
        tables = {key: [np.concatenate(part) for part in zip(*parts, strict=True)] for key, parts in self._kept.items()}
        differs, changed = np.zeros((2, self.rows), bool)
        largest: dict[str, float] = defaultdict(float)
        varied, wrong, doubted = set(), [], []
        for (name, shape), (rows, ours, theirs) in tables.items():
            if name not in readings:
                found = _of_guard(name, ours, theirs, tables["score", shape][1], allowance.tolerance)
            elif ours.dtype.kind == "f":
                found = _of_numbers(ours, theirs, shape, allowance, readings[name])
            else:
                apart = (ours != theirs).any(axis=(1, 2))
                found = _Rows(apart, np.zeros_like(apart), apart, _gaps(ours, theirs).max(), (ours != ours[0]).any())
            differs[rows] |= found.apart
            changed[rows] |= found.apart & found.changed
            largest[name] = max(largest[name], float(found.largest))
            varied |= {name} if found.varies else set()
            if found.apart.any():
                wrong.append(name)
            if found.doubtful.any():
                doubted.append(name)
        rulings = [Ruling(outcome(False, name in varied), _too_alike(name)) for name in readings]
        rulings += [Ruling(INCONCLUSIVE, _too_alike(name, largest[name])) for name in doubted if name in varied]
        if wrong:
            worst, share = max(wrong, key=largest.__getitem__), f"{changed.mean():.1%}"
            effect = f", and {share} get another class" if any(one.classes for one in readings.values()) else ""
            said = f"{differs.sum():,} of {self.rows:,} rows differ, by up to {largest[worst]:.3g} in {worst!r}"
            rulings.append(Ruling(FAILED, f"{said}{effect}."))
        return Differences(int(differs.sum()), int(changed.sum()), dict(largest), rulings)


def _too_alike(name: str, gap: float = 0.0) -> str:
    unknown = f"whether a difference of {gap:.3g} is rounding" if gap else "the served model from another"
    return (
        f"The local model's {name!r} varies too little on these inputs to tell {unknown}. "
        f"Give {_FEWEST_ROWS} or more real inputs, scaled as in training, on which its answers differ."
    )


def _kept(ours: np.ndarray, theirs: np.ndarray) -> list[np.ndarray]:
    """Each as (rows, places, outputs). Of a large map, each channel keeps its largest gap and its two extremes."""
    if ours.dtype.kind in "OSU":
        ours, theirs = (np.vectorize(_bytes, [object])(one) for one in (ours, theirs))
    elif "float16" in ours.dtype.name:
        ours = ours.astype(np.float32)
    if ours.ndim < 3 or ours[0].size <= _MOST_KEPT:
        return [one.reshape(len(one), 1, -1) for one in (ours, theirs)]
    ours, theirs = (one.reshape(len(one), -1, one.shape[-1]) for one in (ours, theirs))
    places = np.stack([_gaps(ours, theirs).argmax(axis=1), ours.argmin(axis=1), ours.argmax(axis=1)], axis=1)
    return [np.take_along_axis(one, places, axis=1) for one in (ours, theirs)]


def _bytes(value: Any) -> Any:
    return value.encode() if isinstance(value, str) else value


def _gaps(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    if ours.dtype.hasobject:
        return (ours != theirs).astype(float)
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(np.abs(ours.astype(np.float64) - theirs), nan=np.inf, posinf=np.inf)


def _of_guard(name: str, ours: np.ndarray, theirs: np.ndarray, score: np.ndarray, tolerance: float) -> _Rows:
    """The unit of a score is its limit, 1. Rounding may put a row on either side of that."""
    gaps = _gaps(ours, theirs)
    if name == "score":
        apart = gaps > tolerance * np.maximum(score, 1)
    else:
        apart = (gaps := gaps * (np.abs(score - 1) > tolerance)) > 0
    none = np.zeros(len(ours), bool)
    return _Rows(apart.ravel(), none, none, gaps.max(), True)


def _of_numbers(
    ours: np.ndarray, theirs: np.ndarray, shape: tuple[int, ...], allowance: Allowance, reading: Reading
) -> _Rows:
    gaps, step = _gaps(ours, theirs), allowance.step or 8 * np.finfo(ours.dtype).eps
    values = np.nan_to_num(ours, posinf=0, neginf=0).astype(np.float64)
    chances = reading.limit is None and not reading.from_logits and 0 <= values.min() <= values.max() <= 1
    spread, sizes = np.ptp(values, axis=(0, 1)), np.abs(values)
    last_digits, least = step * sizes, _LEAST_PROBABILITY * chances
    varies = spread > 4 * (last_digits.max(axis=(0, 1)) + least)

    # A few huge values must not excuse errors in all the others.
    level = np.minimum(values, 1 - values) if chances else sizes
    level = level + 4 * np.ma.median(np.ma.masked_equal(level.reshape(-1, len(spread)), 0), axis=0).filled(0)
    scale = np.minimum(spread, level)
    if chances:  # it is the logits that are rounded
        scale = np.minimum(scale * (1 - np.log(np.clip(level, 1e-38, 1))), 1)

    decided = _other_decisions(values, theirs, chances, reading)
    if reading.limit is not None:
        limits = np.broadcast_to(reading.limit, shape or (1,)).reshape(-1, len(spread)).min(axis=0)
        decided = gaps > _OF_TASK_TOLERANCE * limits
    beyond = gaps > allowance.tolerance * scale + last_digits + least
    beyond |= decided & (gaps > allowance.rounding * scale + last_digits)
    # Without a spread to go by, only the size of the whole output bounds its rounding.
    certain = (varies & (len(ours) >= _FEWEST_ROWS)) | (gaps > max(allowance.tolerance, step) * sizes.max())
    apart, doubtful = ((beyond & one).any(axis=(1, 2)) for one in (certain, ~certain))
    return _Rows(apart, doubtful, np.any(decided, axis=(1, 2)), gaps.max(), varies.any())


def _other_decisions(ours: np.ndarray, theirs: np.ndarray, chances: bool, reading: Reading) -> np.ndarray:
    """In a shape that broadcasts to theirs."""
    threshold, width = reading.threshold or 0.5, ours.shape[-1]
    cut = np.asarray(threshold if chances else special.logit(threshold))
    if width == 1 or (isinstance(threshold, list) and len(threshold) in (1, width)):
        return (ours > cut) != (theirs > cut)
    if width == 2 and reading.threshold and not cut.ndim:
        first, second = (one[..., 1:] - (0 if chances else one[..., :1]) for one in (ours, theirs))
        return (first > cut) != (second > cut)
    return (ours.argmax(axis=-1) != theirs.argmax(axis=-1))[..., None]
