"""Proving batches in this process, or in shards on Ray."""

from typing import Any

import numpy as np

from kerascov._src.backend import arithmetic
from kerascov._src.core.context import Advance, RunContext, ignore
from kerascov._src.problem import data
from kerascov._src.problem.bound import BoundModel
from kerascov._src.problem.cluster import Cluster
from kerascov._src.problem.shipping import check_travels
from kerascov._src.problem.threats import limits
from kerascov._src.problem.threats.base import ThreatModel
from kerascov._src.search.certification.cascade import MEMORY_LIMIT, Proofs, Prover
from kerascov._src.search.certification.reading import check_trace, read

_SHARD = 128


class ShardedProver:
    """Making one refuses whatever has no bound."""

    def __init__(
        self,
        bound: BoundModel,
        threat: ThreatModel,
        sample: Any,
        method: str,
        run: RunContext,
        ray: str | None = None,
        memory_limit: float = MEMORY_LIMIT,
    ) -> None:
        bits = arithmetic.operand_bits()  # the caller's, whatever device a worker has
        self._bound, self._settings, self._run = bound, (threat, method, memory_limit, bits), run
        # Padding that was only inferred is no part of the threat, so a proof lets it change.
        self._is_guessed = any(rule.inferred for rule in limits.padding_of(bound, threat).values())
        self._prover = Prover(read(bound, threat, sample, bits), threat, method, run, memory_limit)
        check_trace(bound.model, sample)
        self._cluster = Cluster(ray) if ray else None

    def prove(
        self,
        x0: np.ndarray,
        other_inputs: Any,
        free: Any,
        y: np.ndarray,
        outputs: np.ndarray,
        advance: Advance = ignore,
    ) -> Proofs:
        """`free` are the values that may change, where that differs from input to input."""
        rows = {"x0": x0, "other_inputs": other_inputs, **({} if free is None or self._is_guessed else {"free": free})}
        if self._cluster is None:
            return self._prover.prove(rows, y, outputs, advance)
        check_travels(self._bound.model, self._bound.join(x0, other_inputs))
        parts = [data.take((rows, y, outputs), slice(start, start + _SHARD)) for start in range(0, len(y), _SHARD)]
        left, done = self._run.left, []

        def unproved(shard: Any) -> Any:
            self._run.stop_reason = "interrupted"
            return self._prover.prove(*shard[0]), RunContext()

        clock = RunContext(left)
        shards = (
            (part, self._bound.join(part[0]["x0"], part[0]["other_inputs"]), self._settings, clock) for part in parts
        )
        for proofs, run in self._cluster.map(_prove_shard, self._bound.spec, shards, unproved):
            self._run.spend(run.cost)
            self._run.stop_reason = self._run.stop_reason or run.stop_reason
            done.append(proofs)
            advance(len(proofs.stage))
        return data.concatenate(done)


def _prove_shard(model: Any, shard: tuple[Any, ...]) -> tuple[Proofs, RunContext]:
    part, sample, (threat, method, memory_limit, bits), run = shard
    program = read(BoundModel(model, sample), threat, sample, bits)
    return Prover(program, threat, method, run, memory_limit).prove(*part), run
