"""A cascade over all of the data, chunk by chunk: in this process, or in shards on Ray."""

import copy
import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kerascov.attacks import Attack
from kerascov.attacks.batch import AttackBatch, attack_batch
from kerascov.core.cost import Cost
from kerascov.distributed import Cluster, check_travels, shard_size
from kerascov.evaluation import checks as checking
from kerascov.evaluation.cascade import Attacks, CascadeState, Stage, attacks_for
from kerascov.models import data
from kerascov.models.bound import BoundModel
from kerascov.runtime.context import RunContext
from kerascov.runtime.progress import Advance
from kerascov.threats import limits
from kerascov.threats.lp import Threat


@dataclass(eq=False)
class Evaluator:
    """The first inputs settle the last four fields."""

    model: Any
    threat: Threat
    attacks: Attacks
    batch_size: int | None
    seed: int
    clock: RunContext
    chosen: list[Attack] = dataclasses.field(default_factory=list)
    checks: tuple[checking.Check, ...] = ()
    labels: str = "given"
    cost: Cost = dataclasses.field(default_factory=Cost)

    def here(self, x: Any, y: Any, advance: Advance) -> Iterator[tuple[CascadeState, list[Stage]]]:
        bound = None
        for chunk in data.chunks(self.model, x, y):
            bound = bound or self._bound_model(chunk, x)
            state = CascadeState(self._job(bound, chunk))
            yield state, state.cascade(self.chosen, advance)

    def on_ray(self, address: Any, x: Any, y: Any, advance: Advance) -> Iterator[tuple[CascadeState, list[Stage]]]:
        """Shards are joined into the chunks of `here`, so that the checks sample the same inputs."""
        cluster, chunks = Cluster(address), data.chunks(self.model, x, y)
        first = next(chunks)
        bound = self._bound_model(first, x)
        blank = self._job(bound, next(data.split([first], 8)))
        check_travels(self.model, first.x)
        shards = (
            (chunk.first, shard)
            for chunk in itertools.chain([first], chunks)
            for shard in data.split([chunk], shard_size(blank.batch_size))
        )

        def unattacked(shard: tuple[int, data.Batch]) -> dict[str, Any]:
            self.clock.stop_reason = "interrupted"
            return self._attack_shard(shard)

        def counted(part: dict[str, Any]) -> int:
            advance(len(part["job"]["y"]))
            self.clock.stop_reason = self.clock.stop_reason or part["stop_reason"]
            return part["chunk"]

        for _, group in itertools.groupby(cluster.map(Evaluator._attack_shard, self, shards, unattacked), counted):
            parts = list(group)
            inputs, flags = (
                {name: data.concatenate([part[kind][name] for part in parts]) for name in parts[0][kind]}
                for kind in ("job", "standing")
            )
            for doubt in (doubt for part in parts for doubt in part["doubts"]):
                bound.doubt(doubt)
            state = CascadeState(dataclasses.replace(blank, **inputs))
            vars(state).update(copy.deepcopy(flags))  # a lone shard keeps Ray's read-only arrays
            yield state, [sum(rest, one) for one, *rest in zip(*(part["stages"] for part in parts), strict=True)]

    def _bound_model(self, first: data.Batch, x: Any) -> BoundModel:
        bound = BoundModel(self.model, first.x)
        limits.check_mask(bound, self.threat, x)
        return bound

    def _job(self, bound: BoundModel, chunk: data.Batch) -> AttackBatch:
        batch = attack_batch(bound, chunk, self.threat, self.batch_size, self.seed, self.clock)
        if not self.checks:
            self.chosen = attacks_for(self.attacks, self.threat, batch)
            determinism, self.cost = checking.deterministic(batch)
            self.checks = (determinism,)
            self.labels = "predicted" if chunk.y is None else "given"
        return batch

    def _attack_shard(self, shard: tuple[int, data.Batch]) -> dict[str, Any]:
        chunk, rows = shard
        state = CascadeState(self._job(BoundModel(self.model, rows.x), rows))
        stages = state.cascade(self.chosen)
        return {
            "chunk": chunk,
            "job": state.batch.per_input,
            "standing": {name: part for name, part in vars(state).items() if name != "batch"},
            "stages": stages,
            "doubts": state.batch.bound.warnings,
            "stop_reason": self.clock.stop_reason,
        }
