"""A cascade over all of the data, chunk by chunk: in this process, or in shards on Ray."""

import copy
import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kerascov.attacks import Attack
from kerascov.attacks.batch import Job, job_of
from kerascov.core.cost import Cost
from kerascov.distributed import Cluster, check_travels, shard_size
from kerascov.evaluation import checks as checking
from kerascov.evaluation.cascade import Attacks, Stage, Standing, attacks_for
from kerascov.models import data
from kerascov.models.bound import Subject
from kerascov.runtime.context import Clock
from kerascov.runtime.progress import Advance
from kerascov.threats import limits
from kerascov.threats.lp import Threat


@dataclass(eq=False)
class Campaign:
    """The first inputs settle the last four fields."""

    model: Any
    threat: Threat
    attacks: Attacks
    batch_size: int | None
    seed: int
    clock: Clock
    chosen: list[Attack] = dataclasses.field(default_factory=list)
    checks: tuple[checking.Check, ...] = ()
    labels: str = "given"
    cost: Cost = dataclasses.field(default_factory=Cost)

    def here(self, x: Any, y: Any, advance: Advance) -> Iterator[tuple[Standing, list[Stage]]]:
        subject = None
        for chunk in data.chunks(self.model, x, y):
            subject = subject or self._subject(chunk, x)
            standing = Standing(self._job(subject, chunk))
            yield standing, standing.cascade(self.chosen, advance)

    def on_ray(self, address: Any, x: Any, y: Any, advance: Advance) -> Iterator[tuple[Standing, list[Stage]]]:
        """Shards are joined into the chunks of `here`, so that the checks sample the same inputs."""
        cluster, chunks = Cluster(address), data.chunks(self.model, x, y)
        first = next(chunks)
        subject = self._subject(first, x)
        blank = self._job(subject, next(data.split([first], 8)))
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

        for _, group in itertools.groupby(cluster.map(Campaign._attack_shard, self, shards, unattacked), counted):
            parts = list(group)
            inputs, state = (
                {name: data.concatenate([part[kind][name] for part in parts]) for name in parts[0][kind]}
                for kind in ("job", "standing")
            )
            for doubt in (doubt for part in parts for doubt in part["doubts"]):
                subject.doubt(doubt)
            standing = Standing(dataclasses.replace(blank, **inputs))
            vars(standing).update(copy.deepcopy(state))  # a lone shard keeps Ray's read-only arrays
            yield standing, [sum(rest, one) for one, *rest in zip(*(part["stages"] for part in parts), strict=True)]

    def _subject(self, first: data.Batch, x: Any) -> Subject:
        subject = Subject(self.model, first.x)
        limits.check_mask(subject, self.threat, x)
        return subject

    def _job(self, subject: Subject, chunk: data.Batch) -> Job:
        job = job_of(subject, chunk, self.threat, self.batch_size, self.seed, self.clock)
        if not self.checks:
            self.chosen = attacks_for(self.attacks, self.threat, job)
            determinism, self.cost = checking.deterministic(job)
            self.checks = (determinism,)
            self.labels = "predicted" if chunk.y is None else "given"
        return job

    def _attack_shard(self, shard: tuple[int, data.Batch]) -> dict[str, Any]:
        chunk, rows = shard
        standing = Standing(self._job(Subject(self.model, rows.x), rows))
        stages = standing.cascade(self.chosen)
        return {
            "chunk": chunk,
            "job": standing.job.per_input,
            "standing": {name: part for name, part in vars(standing).items() if name != "job"},
            "stages": stages,
            "doubts": standing.job.subject.warnings,
            "stop_reason": self.clock.stop_reason,
        }
