"""Runs cascades on one bound model, in this process or in shards on Ray, and keeps their stages and checks."""

import copy
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from kerascov._src.core.context import Advance, RunContext, ignore
from kerascov._src.problem import data
from kerascov._src.problem.bound import BoundModel
from kerascov._src.problem.cluster import Cluster, shard_size
from kerascov._src.problem.shipping import check_travels
from kerascov._src.problem.threats.base import ThreatModel
from kerascov._src.search.attacks.batch import attack_batch
from kerascov._src.search.certification.sharding import ShardedProver
from kerascov._src.search.evaluation import checks as checking
from kerascov._src.search.evaluation.cascade import CascadeState, Outcome, Record, Stage
from kerascov._src.search.evaluation.checks import Check
from kerascov._src.search.evaluation.presets import Planned, planned
from kerascov._src.search.evaluation.slopes import estimated_slopes


class Evaluator:
    def __init__(
        self, bound: BoundModel, threat: ThreatModel, run: RunContext, batch_size: int | None, ray: str | None = None
    ) -> None:
        self.bound, self.threat, self.run, self._batch_size = bound, threat, run, batch_size
        self._cluster = Cluster(ray) if ray else None
        self._stages: dict[Any, Stage] = {}
        self._optional: set[Any] = set()
        self.has_proofs = self.is_exhaustive = False
        self._checks = {name: Check(name, "skipped", "Pass checks=True.") for name in checking.NAMES}

    def predict(self, chunk: data.Batch) -> CascadeState:
        """Check clean inputs, and begin their record."""
        return CascadeState(attack_batch(self.bound, chunk, self.threat, self._batch_size, self.run))

    def attack(
        self, state: CascadeState, attacks: Any, salt: int = 0, advance: Advance = ignore, metrics: bool = True
    ) -> None:
        """Run `attacks=`, or an effort, on the unbroken inputs. Runs with one salt add up in the same stages.

        With `metrics`, a task that has its own is attacked for those too, and not only to find failures.
        """
        plan = planned(attacks, self.threat, state.batch)
        self.is_exhaustive |= not self.bound.is_random and any(attack.is_exhaustive for attack, _ in plan)
        measuring = metrics and bool(self.bound.objective.metric)
        run = functools.partial(self._on_ray, state) if self._cluster else state.cascade
        stages = run(plan, salt, advance, measuring)
        for position, (stage, (_, fallback)) in enumerate(zip(stages, plan, strict=True)):
            self.add(stage, salt + position, optional=fallback)

    def prove(self, state: CascadeState, prover: ShardedProver, rows: np.ndarray) -> None:
        """Have bounds try these inputs, of which none is broken."""
        self.has_proofs, batch = True, state.batch.take(rows)
        if len(rows):
            proofs = prover.prove(batch.x0, batch.other_inputs, batch.free, batch.y, batch.outputs)
            state.record.proved[rows] = proofs.stage >= 0

    def add(self, stage: Stage, key: Any = None, optional: bool = True) -> None:
        """Count a stage. An optional one is listed only if it did something."""
        key = stage.attack if key is None else key
        self._stages[key] = self._stages[key] + stage if key in self._stages else stage
        self._optional |= {key} if optional else set()
        self.run.spend(stage.cost)

    def check(self, state: CascadeState, slopes: bool = False, probes: bool = False, basics: bool = True) -> None:
        """Run the checks that need inputs, unless earlier inputs have served."""
        if basics and self._open("deterministic"):
            self._note([checking.deterministic(state.batch)])
        if basics and (self._open("outputs_are_logits") or self.bound.warnings):
            self._note([checking.outputs_are_logits(state.batch)])
        if slopes and self._open("black_box_is_weaker"):
            self._note(*estimated_slopes(state, self.threat))
        if probes and self._open(*checking.PROBES):
            self._note(*checking.probes(state, self.threat))

    @property
    def stages(self) -> list[Stage]:
        """An attack that no input was left for keeps its row, with 0 attacked. One that never began has none."""
        return [
            stage
            for key, stage in self._stages.items()
            if stage.attacked or stage.cost.passes or not (key in self._optional or self.run.stop_reason)
        ]

    def checks(self, outcome: Outcome) -> list[Check]:
        cascade = [stage for key, stage in self._stages.items() if isinstance(key, int)]
        searched = checking.black_box_is_weaker(cascade, len(outcome.robust))
        estimated = self._checks[searched.name]
        return [
            self._checks["deterministic"],
            self._checks["outputs_are_logits"],
            checking.gradients_exist(cascade, int(outcome.no_gradient.sum()), int(outcome.bad_gradient.sum())),
            max(searched, estimated, key=lambda check: ("skipped", "pass", "warn").index(check.status)),
            *(self._checks[name] for name in checking.PROBES),
        ]

    @property
    def has_doubts(self) -> bool:
        """Whether a check has warned so far."""
        return any(check.status == "warn" for check in self._checks.values())

    def _open(self, *names: str) -> bool:
        return all(self._checks[name].status == "skipped" for name in names)

    def _note(self, checks: Iterable[Check], stages: Iterable[Stage] = ()) -> None:
        self._checks |= {check.name: check for check in checks}
        for stage in stages:
            self.add(stage)

    def _on_ray(
        self, state: CascadeState, plan: list[Planned], salt: int, advance: Advance, measuring: bool
    ) -> list[Stage]:
        batch, size = state.batch, shard_size(state.batch.batch_size)
        parts = [np.arange(start, min(start + size, len(batch))) for start in range(0, len(batch), size)]
        inputs = self.bound.join(batch.x0, batch.other_inputs)
        check_travels(self.bound.model, inputs)
        # A worker binds its own copy of the model, to the shard's inputs.
        shards = (
            (
                data.take(inputs, rows),
                batch.take(rows, bound=None),
                data.take(state.record, rows),
                plan,
                salt,
                measuring,
            )
            for rows in parts
        )

        def unattacked(shard: Any) -> Any:
            self.run.stop_reason = "interrupted"
            return _attack_shard(self.bound.spec, shard)

        done = []
        results = self._cluster.map(_attack_shard, self.bound.spec, shards, unattacked)  # type: ignore[union-attr]
        for rows, (record, stages, run) in zip(parts, results, strict=True):
            data.put(state.record, rows, record)
            self.run.stop_reason = self.run.stop_reason or run.stop_reason
            self.run.gradient_seconds = min(self.run.gradient_seconds, run.gradient_seconds)
            done.append(stages)
            advance(len(rows))
        return [functools.reduce(Stage.__add__, stages) for stages in zip(*done, strict=True)]


def _attack_shard(model: Any, shard: tuple[Any, ...]) -> tuple[Record, list[Stage], RunContext]:
    x, batch, record, plan, salt, measuring = shard
    # Ray's arrays are read-only.
    state = CascadeState(dataclasses.replace(batch, bound=BoundModel(model, x)), copy.deepcopy(record))
    return state.record, state.cascade(plan, salt, measuring=measuring), batch.run
