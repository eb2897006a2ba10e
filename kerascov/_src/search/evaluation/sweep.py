"""`sweep`: accuracy under each variation of a finite threat."""

import math
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import Any

import numpy as np
from keras import ops

from kerascov._src import backend
from kerascov._src.core import rows
from kerascov._src.core.context import Advance, RunContext, ignore
from kerascov._src.core.cost import Cost
from kerascov._src.core.errors import InputError, NotFinite, warn
from kerascov._src.core.overlap import overlapped
from kerascov._src.problem import data
from kerascov._src.problem.bound import BoundModel
from kerascov._src.problem.cluster import Cluster, check_ray
from kerascov._src.problem.shipping import check_travels
from kerascov._src.problem.threats.base import FiniteThreat, check_threat
from kerascov._src.problem.threats.limits import seen_through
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
    threat, run = check_threat(threat, FiniteThreat, "A sweep"), RunContext(time_limit, 0, verbose)
    kinds, cluster = _seen_kinds(seen, threat), Cluster(ray) if (ray := check_ray(ray)) else None
    model = seen_through(model, threat, x)
    tally, bound, whole = Tally.empty(threat), None, True
    with run.progress("Sweeping", data.length(x, model)) as advance:
        # In random order, so that a time limit does not favour the start of sorted data.
        for chunk in data.shuffled_chunks(model, x, y):
            bound = bound or BoundModel(model, chunk.x)
            batch = attack_batch(bound, chunk, threat, batch_size, run)
            part = tallied(batch, threat, cluster, advance)
            tally += part
            if not (whole := part.inputs == len(batch)):
                break
    doubts = list(batch.bound.warnings)
    if not whole:
        sorted_data = " They are the dataset's first, so shuffle it if it is sorted by class." * data.is_stream(x)
        doubts.append(f"The sweep stopped early ({run.stop_reason}), after {tally.inputs:,} inputs.{sorted_data}")
        warn(doubts[-1])
    return Sweep.of(tally, threat, batch, kinds, doubts, None if whole else run.stop_reason, run.cost)


def tallied(batch: AttackBatch, threat: FiniteThreat, cluster: Cluster | None, advance: Advance = ignore) -> Tally:
    tally = _on_ray(cluster, batch, threat, advance) if cluster else _tally_of(batch, threat, advance)
    batch.run.spend(Cost(tally.inputs * len(threat.search_order(batch.bound.shape))))
    return tally


def _tally_of(batch: AttackBatch, threat: FiniteThreat, advance: Advance = ignore) -> Tally:
    """An input counts once all its variations are done."""
    bound, region, run = batch.bound, batch.region(threat), batch.run
    positions, tally = np.sort(threat.search_order(bound.shape)).astype(np.int32), Tally.empty(threat)
    own_predict = bound.inspection.behaviour.needs_comparing

    def judged(given: dict[str, Any], arrays: Any) -> dict[str, Any]:
        own, x0 = region.with_arrays(arrays).only(given.get("free")), given["x0"]
        x = own.snap(own.clip(threat.apply(x0, given["variation"]), x0), x0)
        with backend.fast_kernels():
            outputs = bound.outputs(x, given["other_inputs"])
        finite = ops.isfinite(rows.total(ops.expand_dims(outputs, -1)))
        seen = {"right": ~bound.objective.fails(outputs, given["y"]), "finite": finite}
        seen["statistics"] = bound.objective.statistics(outputs, given["y"])
        return seen | ({"x": x} if own_predict else {})

    compiled = backend.compile(judged, bound.model, key=("sweep", bound.key, region.key))

    def batches(block: AttackBatch) -> Iterator[dict[str, Any]]:
        inputs = {"x0": block.x0, "other_inputs": block.other_inputs, "y": block.y, **block.freedom}
        for start in range(0, len(block) * len(positions), block.batch_size):
            if run.stopped():
                return
            pairs = np.arange(start, min(start + block.batch_size, len(block) * len(positions)))
            yield data.take(inputs, pairs % len(block)) | {"variation": positions[pairs // len(block)]}

    # A batch of one variation is quickest, but a small block loses less at a time limit.
    size = batch.batch_size if math.isinf(run.limit) else max(1, batch.batch_size // 8)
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


def _on_ray(cluster: Cluster, batch: AttackBatch, threat: FiniteThreat, advance: Advance) -> Tally:
    inputs, tally = batch.bound.join(batch.x0, batch.other_inputs), Tally.empty(threat)
    check_travels(batch.bound.model, inputs)
    parts = (slice(start, start + _SHARD) for start in range(0, len(batch), _SHARD))
    shards = ((data.take(inputs, part), batch.take(part, bound=None), threat) for part in parts)
    for part in cluster.map(_sweep_shard, batch.bound.spec, shards, lambda shard: None):
        if part is None:
            batch.run.stop_reason = "interrupted"
            break
        tally += part
        advance(part.inputs)
    batch.run.stopped()
    return tally


def _sweep_shard(model: Any, shard: tuple[Any, AttackBatch, FiniteThreat]) -> Tally:
    x, batch, threat = shard
    return _tally_of(batch.take(slice(None), bound=BoundModel(model, x)), threat)


def _seen_kinds(seen: Any, threat: FiniteThreat) -> frozenset[str] | None:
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
