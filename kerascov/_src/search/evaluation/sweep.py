"""`sweep`: accuracy under each variation of a finite threat."""

import math
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import Any

import numpy as np

from kerascov._src import backend
from kerascov._src.core.context import Advance, RunContext, ignore
from kerascov._src.core.cost import Cost
from kerascov._src.core.errors import InputError, NotFinite, warn
from kerascov._src.core.overlap import overlapped
from kerascov._src.problem import data
from kerascov._src.problem.cluster import connected
from kerascov._src.problem.data import Batch
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.base import FiniteThreat, check_threat
from kerascov._src.search.attacks.batch import AttackBatch, attack_batch
from kerascov._src.search.evaluation.sweep_result import Sweep, Tally, kind_of

_SHARD = 128


def sweep(
    model: Any,
    x: Any,
    y: Any = None,
    threat: FiniteThreat | None = None,
    *,
    seen: Any = None,
    batch_size: int | None = None,
    time_limit: float | None = None,
    ray: str | None = None,
    verbose: bool = False,
) -> Sweep:
    """Try every variation of a threat on every input, and report the accuracy under each.

    Args:
        threat: One with a list of variations, such as `kc.threats.Corruptions`, `Spatial` or `Occlusion`.
        seen: The threat that the model was trained under, or the names of its kinds. The result then gives those kinds
            apart from the others.

    Returns:
        A `Sweep`. Inputs that a time limit cuts short are left out of it.

    Example:
        ```python
        table = kc.sweep(model, x, y, kc.threats.Corruptions(["gaussian_blur", "darkness"]))
        print(table.mean_accuracy, table.to_frame())
        ```
    """
    kinds = seen_kinds(seen, check_threat(threat, FiniteThreat, "A sweep"))
    run = RunContext(time_limit, 0, verbose, connected(ray))
    problem = Problem(model, x, y, threat, batch_size=batch_size)
    # In random order, so that a time limit does not favour the start of sorted data.
    return swept(problem, map(problem.checked, problem.source.shuffled()), run, kinds)


def swept(problem: Problem, batches: Iterable[Batch], run: RunContext, kinds: frozenset[str] | None = None) -> Sweep:
    """`sweep` on checked batches."""
    threat: Any = problem.threat
    tally, whole = Tally.empty(threat), True
    with run.progress("Sweeping", problem.source.length) as advance:
        for batch in (attack_batch(problem, one, run) for one in batches):
            part = tallied(batch, advance)
            tally += part
            if not (whole := part.inputs == len(batch)):
                break
    doubts = list(problem.warnings)
    if not whole:
        doubts.append(f"The sweep stopped early ({run.stop_reason}), after {tally.inputs:,} inputs.")
        if problem.source.is_stream:
            doubts[-1] += " They are the dataset's first, so shuffle it if it is sorted by class."
        warn(doubts[-1])
    return Sweep.of(tally, threat, batch, kinds, doubts, None if whole else run.stop_reason, run.cost)


def tallied(batch: AttackBatch, advance: Advance = ignore) -> Tally:
    threat: Any = batch.problem.threat
    if batch.run.cluster is None:
        tally = _tally_of(batch, advance)
    else:
        tally = Tally.empty(threat)
        for _, part in batch.in_shards(_sweep_shard, _SHARD):
            tally += part
            advance(part.inputs)
    batch.run.spend(Cost(tally.inputs * len(threat.search_order(batch.problem.shape))))
    return tally


def _sweep_shard(batch: AttackBatch, _: None) -> Tally:
    return _tally_of(batch)


def _tally_of(batch: AttackBatch, advance: Advance = ignore) -> Tally:
    """An input counts once all its variations are done."""
    problem, region, run = batch.problem, batch.problem.region(), batch.run
    threat = region.threat
    positions, tally = np.sort(threat.search_order(problem.shape)).astype(np.int32), Tally.empty(threat)
    own_predict = problem.inspection.behaviour.needs_comparing

    def judged(given: dict[str, Any], arrays: Any) -> dict[str, Any]:
        own, x0 = region.with_arrays(arrays).only(given.get("free")), given["x0"]
        x = own.snap(own.clip(threat.apply(x0, given["variation"]), x0), x0)
        with backend.fast_kernels():
            outputs = problem.outputs(x, given["other_inputs"])
        fails, finite = problem.objective.verdict(outputs, given["y"])
        seen = {"right": ~fails, "finite": finite, "statistics": problem.objective.statistics(outputs, given["y"])}
        return seen | ({"x": x} if own_predict else {})

    compiled = backend.compile(judged, problem.model, key=("sweep", problem.key, region.key))

    def batches(block: AttackBatch) -> Iterator[dict[str, Any]]:
        inputs = {"x0": block.x0, "other_inputs": block.other_inputs, "y": block.y, **block.freedom}
        for start in range(0, len(block) * len(positions), problem.batch_size):
            if run.stopped():
                return
            pairs = np.arange(start, min(start + problem.batch_size, len(block) * len(positions)))
            yield data.take(inputs, pairs % len(block)) | {"variation": positions[pairs // len(block)]}

    # A batch of one variation is quickest, but a small block loses less at a time limit.
    size = problem.batch_size if math.isinf(run.limit) else max(1, problem.batch_size // 8)
    with run.interruptible():
        for start in range(0, len(batch), size):
            block = batch.take(slice(start, start + size))
            parts = list(overlapped(lambda given: compiled(given, region.arrays), batches(block), itemgetter("x0")))
            if sum(len(part["right"]) for part in parts) < len(block) * len(positions):
                break
            found = data.concatenate(parts)
            if not found["finite"].all():
                variation = threat.variations[positions[np.argmin(found["finite"]) // len(block)]]
                raise NotFinite(f"The variation {variation}, or the model's output on it, is NaN or infinite.")
            if own_predict:  # holds these passes against the model's own predict
                block.outputs_at(found["x"][-len(block) :])
            right = found["right"].reshape(len(positions), len(block))
            tally += Tally.of(block, threat, positions, right, np.split(found["statistics"], len(positions)))
            advance(len(block))
    return tally


def seen_kinds(seen: Any, threat: FiniteThreat) -> frozenset[str] | None:
    if seen is None:
        return None
    if isinstance(seen, FiniteThreat):
        return frozenset(map(kind_of, seen.variations))
    if not isinstance(seen, Iterable):
        raise InputError(f"seen is a threat such as kc.threats.Corruptions, or the names of its kinds; got {seen!r}.")
    kinds, known = frozenset([seen] if isinstance(seen, str) else seen), set(map(kind_of, threat.variations))
    if not kinds <= known:
        raise InputError(f"seen names {sorted(map(str, kinds - known))}, which the swept threat does not have.")
    return kinds
