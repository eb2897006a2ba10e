"""CLEVER (Weng et al.): an estimate of the smallest change that alters a prediction.

SciPy's Nelder-Mead would take far longer than the gradients that it serves, so the same search for the Weibull's
upper end runs here on all fits together.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from keras import ops
from scipy import stats

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.core import losses, random, rows
from kerascov._src.core.context import Cost, RunContext
from kerascov._src.core.errors import InputError, one_of, real_number, warn, whole_number
from kerascov._src.core.results import Result, frame_of
from kerascov._src.measure.deepsec import mean
from kerascov._src.problem import data
from kerascov._src.problem.checks import refuse_black_box
from kerascov._src.problem.objective import check_target_count
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.lp import LpBall, Threat
from kerascov._src.problem.threats.space import InputSpace

_START_SHAPES = np.array([0.1, 1, 5, 10, 20, 50, 100])
_MOST_ITERATIONS = 400
_TOLERANCE = 1e-4
_OUTSIDE = 7e4  # the penalty for each point outside the support, about SciPy's
_SMALLEST_P = 1e-3
_RADII = {"l1": 30.0, "l2": 3.0, "linf": 0.1}
_DUAL_NORMS = {"l1": rows.largest, "l2": rows.length, "linf": lambda g: rows.total(ops.abs(g))}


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
        moving = np.fmax(np.abs(simplex - simplex[:, :1]).max(axis=(1, 2)), np.ptp(values, axis=1)) > _TOLERANCE
        live, simplex, values = live[moving], simplex[moving], values[moving]
        if not len(live):
            break
        centre = simplex[:, :-1].mean(axis=1)
        away = centre - simplex[:, -1]
        reflected = objective(centre + away, live)
        expand, contract, outside = reflected < values[:, 0], reflected >= values[:, -2], reflected < values[:, -1]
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


@dataclass(frozen=True, eq=False, repr=False)
class Clever(Result):
    """Estimates, not certificates, in the units of the bounds. Larger is more robust.

    Attributes:
        scores: One per input, at most `radius`. NaN where the gradients are all zero, since they may be masked.
        mean: The mean score of the inputs that have one and are `correct`.
        median: Their median score.
        capped: How many of them are at `radius`.
        correct: For every input, whether it is classified correctly. Without labels, all are.
        unfitted: Where the largest slope seen stood in for a Weibull fit, as it does in a linear region.
        norm: The norm of the distances.
        radius: That of the ball that was sampled.
        batches: How many maxima each fit saw.
        samples: How many points each maximum was taken over.
    """

    scores: np.ndarray
    mean: float
    median: float
    capped: int
    correct: np.ndarray
    unfitted: np.ndarray
    norm: str
    radius: float
    batches: int
    samples: int
    cost: Cost = field(default_factory=Cost)

    def to_frame(self) -> Any:
        return frame_of({"score": self.scores, "correct": self.correct, "unfitted": self.unfitted}, None)


def ball(key: Tensor, shape: tuple[int, ...], norm: str) -> Tensor:
    """Points drawn uniformly from the unit ball."""
    if norm != "l1":
        return LpBall(None, {"radius": ops.ones(shape), "low": ops.zeros(shape)}, norm).noise(key)
    signed = 2 * random.uniform(key, shape) - 1
    gaps = -ops.log(ops.abs(signed))
    total = rows.total(gaps) - ops.log(random.uniform(random.fold(key, 1)))
    return ops.sign(signed) * gaps / rows.per_row(total, gaps)


def clever(
    model: Any,
    x: Any,
    y: Any = None,
    norm: str = "linf",
    *,
    radius: float | None = None,
    batches: int = 50,
    samples: int = 128,
    target: Any = None,
    space: InputSpace | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    verbose: bool = False,
) -> Clever:
    """Estimate the smallest change that alters each prediction, by CLEVER (Weng et al.).

    It samples the slopes of the logits around an input, which costs `batches × samples × (classes − 1)` gradients.

    Args:
        norm: How a change is measured: "l1", "l2" or "linf".
        radius: That of the ball to sample; by default 30, 3 or 0.1 times the range of the bounds, for those norms.
        batches: How many largest slopes the estimate is fitted to.
        samples: How many points each of those is taken over.
        target: A class, or one per input, to measure the distance to. By default the nearest.

    Returns:
        A `Clever`.

    Example:
        ```python
        kc.metrics.clever(model, x[:3], norm="l2", batches=10, samples=32).scores
        ```
    """
    refuse_black_box(model, "CLEVER")
    run, norm, space = RunContext(None, seed, verbose), one_of("norm", norm, _RADII), space or InputSpace()
    batches, samples = whole_number("batches", batches), whole_number("samples", samples)
    if radius is None:
        radius = _RADII[norm] * float(np.max(np.subtract(*space.bounds[::-1])))
        if not math.isfinite(radius):
            raise InputError("With open bounds there is no default radius. Pass radius=.")
    radius, parts, backward = real_number("radius", radius, 0), [], 0
    problem = Problem(model, x, y, Threat(0, space=space), classes_for="CLEVER", batch_size=batch_size)
    with run.progress("CLEVER", problem.source.length) as advance:
        for chunk in problem.chunks():
            values, other_inputs = problem.split(chunk.x)
            given = values, other_inputs, np.ones(chunk.size, bool) if chunk.free is None else chunk.free
            logits = problem.objective.decision(problem.predict_logits(chunk.x, chunk.indices))
            own = logits.argmax(axis=1).astype(np.int32)
            rivals = _rivals(problem, own, target, chunk)
            slopes = _slopes(problem, LpBall.of(Threat(radius, space=space), values.shape[1:]), norm, rivals.shape[1])
            keys, maxima = random.keys(seed, chunk.indices, "clever"), []
            for row in range(chunk.size):
                seen = slopes(data.take((*given, own, rivals, keys), row), batches * samples)
                if not np.isfinite(seen).all():
                    raise InputError(f"A gradient near input {chunk.indices[row]} is NaN or infinite.")
                maxima.append(seen.reshape(batches, samples, -1).max(axis=1).T)
                advance(1)
            ends, unfitted = (part.reshape(rivals.shape) for part in upper_end(np.concatenate(maxima)))
            gaps = logits.max(axis=1, keepdims=True).astype(float) - np.take_along_axis(logits, rivals, axis=1)
            scores = np.minimum(np.divide(gaps, ends, out=np.where(gaps > 0, np.inf, 0), where=ends > 0), radius)
            nearest = np.arange(chunk.size), scores.argmin(axis=1)
            correct = np.ones(chunk.size, bool) if chunk.y is None else own == chunk.y
            parts.append((scores[nearest], correct, unfitted[nearest], ((ends == 0) & (gaps > 0)).any(axis=1)))
            backward += rivals.size * batches * samples
    scores, correct, unfitted, flat = data.concatenate(parts)
    check_target_count(target, len(scores))
    if flat.any():
        scores[flat] = np.nan
        warn(f"CLEVER is NaN for {flat.sum()} inputs, around which the gradients are all zero. They may be masked.")
    if not correct.any():
        warn("0 inputs are classified correctly, so the mean and median are NaN.")
    counted = scores[correct & ~flat]
    median = float(np.median(counted)) if len(counted) else math.nan
    cost = Cost(len(scores) * (batches * samples + 1), backward, run.seconds)
    capped = int((counted >= radius).sum())
    return Clever(scores, mean(counted), median, capped, correct, unfitted, norm, radius, batches, samples, cost)


def _rivals(problem: Problem, own: np.ndarray, target: Any, chunk: data.Batch) -> np.ndarray:
    if target is None:
        others = np.arange(problem.classes - 1, dtype=np.int32)
        return others + (others >= own[:, None])
    return problem.objective.targets(target, own, chunk.indices)[:, None]


def _slopes(problem: Problem, region: LpBall, norm: str, rivals: int) -> Callable[[Any, int], np.ndarray]:
    """The dual norm of each rival's gradient at so many points around one input, from one forward pass per point."""

    def slopes(points: Tensor, shared: Any) -> Tensor:
        arrays, (x0, other_inputs, real, own, classes, key) = shared
        around = region.with_arrays(arrays).only(real)
        key = random.fold(ops.zeros_like(points) + key, points)
        x = around.clip(x0 + around.radius * ball(key, tuple(x0.shape), norm), x0)
        other_inputs = [ops.repeat(ops.expand_dims(part, 0), ops.shape(points)[0], axis=0) for part in other_inputs]
        with backend.fast_kernels():
            logits, pull_back = backend.vjp(lambda x: problem.logits(x, other_inputs), x)
        is_own = ops.cast(losses.is_class(logits, ops.zeros_like(points) + own), "float32")
        column = ops.arange(rivals, dtype="int32")
        unit = around.arrays["pixel"] * around.arrays["free"] / problem.loss_scale

        def one_rival(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            number, found = state
            weights = is_own - ops.one_hot(ops.take(classes, number), problem.classes)
            gradient = pull_back(problem.loss_scale * weights) * unit
            return number + 1, ops.where(column == number, ops.expand_dims(_DUAL_NORMS[norm](gradient), 1), found)

        start = ops.zeros((), "int32"), ops.zeros_like(logits[:, :rivals])
        return backend.while_loop(lambda state: state[0] < rivals, one_rival, start)[1]

    run, size = backend.compile(slopes, problem.model, key=("clever", problem.key, norm, rivals)), problem.batch_size

    def in_batches(one_input: Any, count: int) -> np.ndarray:
        points, shared = np.arange(count, dtype=np.int32), (region.arrays, one_input)
        return np.concatenate([run(points[i : i + size], shared) for i in range(0, count, size)])

    return in_batches
