"""What an attack is given and what it gives back, between the public call and the loop."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from kerascov._src import backend
from kerascov._src.core import random
from kerascov._src.core.context import Cost, RunContext
from kerascov._src.core.statistics import in_turns
from kerascov._src.problem import data
from kerascov._src.problem.cluster import check_travels
from kerascov._src.problem.data import Batch
from kerascov._src.problem.problem import FRESH_PASSES, Problem
from kerascov._src.problem.threats.base import ThreatModel

SAMPLES_OF_A_RANDOM_MODEL = 20
_PER_INPUT = ("x0", "other_inputs", "y", "target", "indices", "outputs", "wrong", "right", "free")


@dataclass(frozen=True, eq=False)
class AttackBatch:
    """Checked inputs to attack, and how to go about it."""

    problem: Problem
    x0: np.ndarray
    other_inputs: list[np.ndarray]
    y: np.ndarray
    target: np.ndarray | None
    indices: np.ndarray
    outputs: np.ndarray  # on x0
    wrong: np.ndarray  # whether x0 already fails
    right: np.ndarray  # the share of passes on which it does not, which is 0 or 1 unless the model is random
    free: np.ndarray | None  # the values that may change, where that differs from input to input
    seed: int
    run: RunContext
    labelled: bool  # if not, y are the model's own answers
    stop_early: bool = False  # any success will do, so leave an input at its first
    measuring: bool = False  # the worst point is wanted for a task's metric, so go on after a success
    samples: int = 1  # passes to average each step over, for a random model

    def __len__(self) -> int:
        return len(self.x0)

    @property
    def per_input(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _PER_INPUT}

    @property
    def freedom(self) -> dict[str, np.ndarray]:
        """`free` as rows for a compiled function."""
        return {} if self.free is None else {"free": self.free}

    @property
    def aim(self) -> np.ndarray:
        """The targets, if there are any, and else the labels."""
        return self.y if self.target is None else self.target

    def movable(self, threat: ThreatModel) -> np.ndarray:
        """The inputs that the threat allows any change to."""
        allowed = self.problem.region(threat).radius > 0
        if self.free is None:
            return np.full(len(self), allowed.any())
        return (self.free & allowed).reshape(len(self), -1).any(axis=1)

    def confined(self, threat: ThreatModel, x: np.ndarray) -> np.ndarray:
        """The valid points nearest to x."""
        region = self.problem.region(threat)

        def confine(rows: dict[str, Any], arrays: Any) -> Any:
            own = region.with_arrays(arrays).only(rows.get("free"))
            return own.snap(own.project(rows["x"], rows["x0"]), rows["x0"])

        run = backend.compile(confine, key=("confine", region.key))
        return run({"x": x, "x0": self.x0, **self.freedom}, region.arrays)

    def outputs_at(self, x: np.ndarray) -> np.ndarray:
        """The model's outputs at other values of the inputs. They may be NaN."""
        joined = self.problem.join(x, self.other_inputs)
        return self.problem.objective.decision(self.problem.unchecked_logits(joined))

    def reached(self, outputs: np.ndarray) -> np.ndarray:
        """Whether outputs meet the goal of an attack."""
        return self.problem.objective.verdict(outputs, self.aim, self.target is not None)[0]

    def success_rate(self, x: np.ndarray) -> np.ndarray:
        """The share of a random model's fresh passes that meet it."""
        rate = self.problem.failure_rate(self.problem.join(x, self.other_inputs), self.aim)
        return rate if self.target is None else 1 - rate

    def some(self, among: np.ndarray, count: int) -> np.ndarray:
        """A seeded choice of the flagged rows, with as many of each class as can be."""
        rows = np.flatnonzero(among)
        rows = rows[np.argsort(random.keys(self.seed, self.indices[rows], "sample"))]
        return np.sort(rows[in_turns(self.problem.objective.groups(self.y[rows]))][:count])

    def take(self, rows: Any, **changes: Any) -> "AttackBatch":
        taken = {name: data.take(part, rows) for name, part in self.per_input.items()}
        return dataclasses.replace(self, **taken | changes)

    def clean(self) -> Batch:
        """The inputs as the model takes them, with their labels."""
        return Batch(self.problem.join(self.x0, self.other_inputs), self.y, self.indices, self.free)

    def in_shards(
        self, work: Callable[..., Any], size: int, per_input: Any = None, *settings: Any
    ) -> Iterator[tuple[slice, Any]]:
        """(rows, `work(those rows, theirs of per_input, *settings)`) for each shard, on the run's cluster."""
        problem, run = self.problem, self.run
        check_travels(problem.model, problem.sample)
        parts = [slice(start, start + size) for start in range(0, len(self), size)]
        shards = (
            (work, self.take(rows, problem=None, run=run.for_worker()), data.take(per_input, rows), settings)
            for rows in parts
        )

        def stopped(shard: tuple[Any, ...]) -> tuple[Any, RunContext]:
            shard[1].run.stop_reason = "interrupted"
            return _on_shard(problem, shard)

        for rows, (result, theirs) in zip(parts, run.cluster.map(_on_shard, problem, shards, stopped), strict=True):
            run.spend(theirs.cost)
            run.stop_reason = run.stop_reason or theirs.stop_reason
            run.gradient_seconds = min(run.gradient_seconds, theirs.gradient_seconds)
            yield rows, result


def _on_shard(problem: Problem, shard: tuple[Any, ...]) -> tuple[Any, RunContext]:
    work, batch, per_input, settings = shard
    # Ray's arrays are read-only.
    return work(dataclasses.replace(batch, problem=problem), copy.deepcopy(per_input), *settings), batch.run


def attack_batch(problem: Problem, batch: Batch, run: RunContext, target: Any = None) -> AttackBatch:
    """Predict checked inputs."""
    objective, noisy = problem.objective, problem.is_random
    outputs = problem.usual_outputs(batch.x, batch.indices)
    labels = problem.labels(batch, outputs)
    rate = problem.failure_rate(batch.x, labels) if noisy else objective.failed(outputs, labels)
    run.spend(Cost(batch.size * (1 + 2 * FRESH_PASSES * noisy)))
    targets = None if target is None else objective.targets(target, labels, batch.indices)
    x0, other_inputs = problem.split(batch.x)
    rows = x0, other_inputs, labels, targets, batch.indices, outputs, rate > 0.5, 1.0 - rate, batch.free
    samples = SAMPLES_OF_A_RANDOM_MODEL if noisy else 1
    return AttackBatch(problem, *rows, run.seed, run, labelled=batch.y is not None, samples=samples)


@dataclass(eq=False)
class BestSoFar:
    """The best point so far for each input of a batch."""

    x: np.ndarray
    success: np.ndarray
    score: np.ndarray  # among equal success, higher is better
    variation: np.ndarray  # its position in a finite threat's list, or -1
    finished: np.ndarray  # the attack ran to its end, or to a success
    had_gradient: np.ndarray  # some gradient was finite and not zero
    bad_gradient: np.ndarray  # some gradient or output was NaN or infinite
    attacked: np.ndarray  # the attack took a step on it
    cost: Cost = dataclasses.field(default_factory=Cost)

    @classmethod
    def untouched(cls, batch: AttackBatch) -> "BestSoFar":
        success = batch.wrong.copy() if batch.target is None else batch.reached(batch.outputs)
        score, variation = np.full(len(batch), -np.inf, np.float32), np.full(len(batch), -1, np.int32)
        return cls(batch.x0.copy(), success, score, variation, *np.zeros((4, len(batch)), bool))
