"""The shifts under which a monitor measures its own error: damaged inputs, blurred outputs, and other class shares."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from keras import tree

from kerascov._src import backend
from kerascov._src.core.errors import InputError
from kerascov._src.problem import data
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.base import FiniteThreat, ThreatModel, named_threats
from kerascov._src.problem.threats.images import Corruptions
from kerascov._src.problem.threats.sensors import SensorFaults
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.problem.threats.text import Text
from kerascov._src.serve.channels import is_series

_MOST_VARIATIONS = 48
_MOVES = (0.2, 0.4, 0.6, 0.9, 1.3, 2)
_SCALES = (1.4, 2, 3, 5)  # at which a model grows surer, and may be wrong
_SKEWS, _MOST_SKEW = 4, 8.0


def usual_threats(x: Any) -> list[ThreatModel]:
    """These only make up trouble, so the data's own range may stand for black and white."""
    if not isinstance(x, np.ndarray):
        return []
    if x.dtype.hasobject:
        return [Text(edits) for edits in (1, 3, 6, 12)] if x[:1].size == 1 else []
    if x.dtype.kind not in "fu" or not np.isfinite(x).all() or not np.ptp(x):
        return []
    if is_series(x.shape[1:]):
        return [SensorFaults(x, severities=(3, 5))]
    first = x.ndim == 4 and x.shape[1] <= 3 < x.shape[3]
    over = None if x.ndim < 4 else (0, 2, 3) if first else (0, 1, 2)
    try:
        space = InputSpace((x.min(over), x.max(over)), data_format="channels_first" if first else "channels_last")
        (threat := Corruptions(severities=(1, 3, 5), space=space)).check_shape(x.shape[1:])
    except InputError:  # these are no images
        return []
    return [threat]


def damaged(problem: Problem, x: Any, threats: Any, rng: np.random.Generator) -> Iterator[Any]:
    """The inputs under variations of each threat. Data that has no usual threat is moved and enlarged."""
    usual = usual_threats(x)
    for threat in usual if threats is None else named_threats(threats).values():
        yield from _varied(Problem(problem.spec, x, None, threat, gradients=False, batch_size=problem.batch_size), rng)
    for size in () if usual else _MOVES:
        for rows in (1, 1, 1, data.count(x)):  # all inputs alike, or each by itself
            yield tree.map_structure(functools.partial(_moved, size=size, rows=rows, rng=rng), x)
    for scale in () if usual else _SCALES:
        yield tree.map_structure(lambda part, scale=scale: part * scale if part.dtype.kind == "f" else part, x)


def _moved(part: np.ndarray, size: float, rows: int, rng: np.random.Generator) -> np.ndarray:
    """Categories and ids cannot move, so a few take another input's value."""
    if part.dtype.kind != "f":
        return np.where(rng.random(part.shape) < size / 10, rng.permutation(part), part)
    deviations = np.ma.masked_invalid(part).std(axis=0, keepdims=True).filled(0)
    return part + (size * deviations * rng.normal(size=(rows, *part.shape[1:]))).astype(part.dtype)


def _varied(problem: Problem, rng: np.random.Generator) -> Iterator[Any]:
    batch, region, threat = problem.whole(), problem.region(), problem.threat
    values, other_inputs = problem.split(batch.x)
    rows = {"x0": values} | ({} if batch.free is None else {"free": batch.free})

    def varied(given: dict[str, Any], arrays: Any) -> Any:
        own, x0 = region.with_arrays(arrays).only(given.get("free")), given["x0"]
        made = own.apply(x0, given["which"]) if isinstance(threat, FiniteThreat) else own.draw_far(x0, given["which"])
        return own.snap(own.clip(made, x0), x0)

    choices: Any = rng.integers(2**31, size=(2, batch.size))
    if isinstance(threat, FiniteThreat):
        choices = rng.permutation(threat.search_order(problem.shape))[:_MOST_VARIATIONS, None] + 0 * batch.indices
    run, size = backend.compile(varied, key=("varied", region.key)), 4 * problem.batch_size
    for which in choices.astype(np.int32):
        parts = (data.take(rows | {"which": which}, slice(at, at + size)) for at in range(0, batch.size, size))
        yield problem.join(np.concatenate([run(part, region.arrays) for part in parts]), other_inputs)


def blurred(logits: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """What damage does to outputs, as far as that can be imitated: they fade, grow noisy, and lean to some classes."""
    centred = logits - logits.mean(axis=0)
    for share in np.linspace(0.05, 0.8, 16):
        for lean in (0, 1, 2):
            pull = lean * share * centred.std() * rng.normal(size=logits.shape[1])
            noise = rng.uniform(0.5, 1.2) * share * sum(rng.permutation(centred) for _ in range(3)) / np.sqrt(3)
            yield logits - share * centred + noise + pull


def reweighted(y: np.ndarray, classes: int, rng: np.random.Generator, times: int = _SKEWS) -> Iterator[np.ndarray]:
    """Weights under which one class, or a tenth of many, is up to eight times as common or as rare, or all differ."""
    for turn in range(times):
        factors = np.exp(rng.normal(0, 0.5, classes))
        if turn % 4:
            chosen = rng.choice(classes, -(-classes // 10), replace=False)
            factors = np.where(np.isin(np.arange(classes), chosen), _MOST_SKEW ** rng.uniform(-0.5, 1), 1.0)
        yield factors[y] / factors[y].mean()
