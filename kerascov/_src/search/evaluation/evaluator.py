"""Runs cascades on one problem, in this process or in shards on Ray, and keeps their stages and checks."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from kerascov._src.core.context import Advance, RunContext, ignore
from kerascov._src.problem import data
from kerascov._src.problem.cluster import shard_size
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.base import ThreatModel
from kerascov._src.search.attacks.batch import AttackBatch, attack_batch
from kerascov._src.search.certification.certify import Prover
from kerascov._src.search.evaluation import checks as checking
from kerascov._src.search.evaluation.cascade import CascadeState, Outcome, Planned, Record, Stage, planned
from kerascov._src.search.evaluation.checks import Check, estimated_slopes


class Evaluator:
    def __init__(self, problem: Problem, run: RunContext, threat: ThreatModel | None = None) -> None:
        """`threat` stands in for the problem's, such as one of another budget."""
        self.problem, self.run = problem, run
        self.threat: Any = threat or problem.threat
        self._stages: dict[Any, Stage] = {}
        self._optional: set[Any] = set()
        self.has_proofs = self.is_exhaustive = False
        self._checks = {name: Check(name, "skipped", "Pass checks=True.") for name in checking.NAMES}

    def predict(self, batch: data.Batch, place: int | None = None) -> CascadeState:
        """Begin the record of checked inputs. The randomness of a sample's rows follows their `place` in it."""
        predicted = attack_batch(self.problem, batch, self.run)
        return CascadeState(
            predicted if place is None else predicted.take(slice(None), indices=place + np.arange(batch.size))
        )

    def attack(
        self, state: CascadeState, attacks: Any, salt: int = 0, advance: Advance = ignore, metrics: bool = True
    ) -> None:
        """Run `attacks=`, or an effort, on the unbroken inputs. Runs with one salt add up in the same stages.

        With `metrics`, a task that has its own is attacked for those too, and not only to find failures.
        """
        plan = planned(attacks, self.threat, state.batch)
        self.is_exhaustive |= not self.problem.is_random and any(attack.is_exhaustive for attack, _ in plan)
        measuring = metrics and bool(self.problem.objective.metric)
        run = functools.partial(self._on_ray, state) if self.run.cluster else state.cascade
        stages = run(plan, salt, advance, measuring)
        for position, (stage, (_, fallback)) in enumerate(zip(stages, plan, strict=True)):
            self.add(stage, salt + position, optional=fallback)

    def prove(self, state: CascadeState, prover: Prover, rows: np.ndarray) -> None:
        """Have bounds try these inputs, of which none is broken."""
        self.has_proofs = True
        if len(rows):
            state.record.proved[rows] = prover.prove(state.batch.take(rows)).stage >= 0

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
        if basics and (self._open("outputs_are_logits") or self.problem.warnings):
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
        size, done = shard_size(self.problem.batch_size), []
        for rows, (record, stages) in state.batch.in_shards(_attack_shard, size, state.record, plan, salt, measuring):
            data.put(state.record, rows, record)
            done.append(stages)
            advance(len(record.x))
        return [functools.reduce(Stage.__add__, stages) for stages in zip(*done, strict=True)]


def _attack_shard(
    batch: AttackBatch, record: Record, plan: list[Planned], salt: int, measuring: bool
) -> tuple[Record, list[Stage]]:
    return record, CascadeState(batch, record).cascade(plan, salt, measuring=measuring)
