"""What an attack is given and what it gives back, between the public call and the loop."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from kerascov._src import backend
from kerascov._src.core import random
from kerascov._src.core.classes import in_turns
from kerascov._src.core.context import RunContext
from kerascov._src.core.cost import Cost
from kerascov._src.problem import data
from kerascov._src.problem.bound import FRESH_PASSES, BoundModel
from kerascov._src.problem.objective import check_target_count
from kerascov._src.problem.threats import limits
from kerascov._src.problem.threats.base import ThreatModel
from kerascov._src.problem.threats.region import Region

SAMPLES_OF_A_RANDOM_MODEL = 20
_PER_INPUT = ("x0", "other_inputs", "y", "target", "indices", "outputs", "wrong", "right", "free")


@dataclass(frozen=True, eq=False)
class AttackBatch:
    """Checked inputs to attack, and how to go about it."""

    bound: BoundModel
    x0: np.ndarray
    other_inputs: list[np.ndarray]
    y: np.ndarray
    target: np.ndarray | None
    indices: np.ndarray
    outputs: np.ndarray  # on x0
    wrong: np.ndarray  # whether x0 already fails
    right: np.ndarray  # the share of passes on which it does not, which is 0 or 1 unless the model is random
    free: np.ndarray | None  # the values that may change, where that differs from input to input
    batch_size: int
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

    def region(self, threat: ThreatModel) -> Region:
        return limits.region_of(self.bound, threat)

    def movable(self, threat: ThreatModel) -> np.ndarray:
        """The inputs that the threat allows any change to."""
        allowed = self.region(threat).radius > 0
        if self.free is None:
            return np.full(len(self), allowed.any())
        return (self.free & allowed).reshape(len(self), -1).any(axis=1)

    def confined(self, threat: ThreatModel, x: np.ndarray) -> np.ndarray:
        """The valid points nearest to x."""
        region = self.region(threat)

        def confine(rows: dict[str, Any], arrays: Any) -> Any:
            own = region.with_arrays(arrays).only(rows.get("free"))
            return own.snap(own.project(rows["x"], rows["x0"]), rows["x0"])

        run = backend.compile(confine, key=("confine", region.key))
        return run({"x": x, "x0": self.x0, **self.freedom}, region.arrays)

    def outputs_at(self, x: np.ndarray) -> np.ndarray:
        """The model's outputs at other values of the inputs. They may be NaN."""
        joined = self.bound.join(x, self.other_inputs)
        return self.bound.objective.decision(self.bound.unchecked_logits(joined, self.batch_size))

    def reached(self, outputs: np.ndarray) -> np.ndarray:
        """Whether outputs meet the goal of an attack."""
        finite = np.isfinite(outputs.reshape(len(outputs), -1)).all(axis=1)
        return finite & (self.bound.objective.failed(outputs, self.aim) == (self.target is None))

    def success_rate(self, x: np.ndarray) -> np.ndarray:
        """The share of a random model's fresh passes that meet it."""
        rate = self.bound.failure_rate(self.bound.join(x, self.other_inputs), self.aim, self.batch_size)
        return rate if self.target is None else 1 - rate

    def some(self, among: np.ndarray, count: int) -> np.ndarray:
        """A seeded choice of the flagged rows, with as many of each class as can be."""
        rows = np.flatnonzero(among)
        rows = rows[np.argsort(random.keys(self.seed, self.indices[rows], "sample"))]
        return np.sort((rows[in_turns(self.y[rows])] if self.bound.classes else rows)[:count])

    def take(self, rows: Any, **changes: Any) -> "AttackBatch":
        taken = {name: data.take(part, rows) for name, part in self.per_input.items()}
        return dataclasses.replace(self, **taken | changes)


def attack_batches(
    model: Any, x: Any, y: Any, threat: ThreatModel, batch_size: int | None, run: RunContext, target: Any = None
) -> Iterator[AttackBatch]:
    """The data in batches of bounded size. The model has been through `limits.seen_through`."""
    bound = None
    for chunk in data.chunks(model, x, y):
        if bound is None:
            bound = BoundModel(model, chunk.x, classes_for="" if target is None else "A targeted attack")
            limits.check_mask(bound, threat, x)
        yield attack_batch(bound, chunk, threat, batch_size, run, target)
    check_target_count(target, chunk.first + chunk.size)


def attack_batch(
    bound: BoundModel,
    chunk: data.Batch,
    threat: ThreatModel,
    batch_size: int | None,
    run: RunContext,
    target: Any = None,
) -> AttackBatch:
    """Check clean inputs and predict them."""
    (x0, other_inputs), objective, noisy = bound.split(chunk.x), bound.objective, bound.is_random
    free, size = limits.free_features(bound, threat, chunk), data.check_batch_size(batch_size, chunk.x)
    outputs = bound.usual_outputs(chunk.x, size, chunk.first)
    labels = objective.predicted(outputs) if chunk.y is None else objective.labels(chunk.y, chunk.first)
    rate = bound.failure_rate(chunk.x, labels, size) if noisy else objective.failed(outputs, labels)
    run.spend(Cost(chunk.size * (1 + 2 * FRESH_PASSES * noisy)))
    targets = None if target is None else objective.targets(target, labels, chunk.first)
    rows = x0, other_inputs, labels, targets, chunk.indices, outputs, rate > 0.5, 1.0 - rate, free
    samples = SAMPLES_OF_A_RANDOM_MODEL if noisy else 1
    return AttackBatch(bound, *rows, size, run.seed, run, labelled=chunk.y is not None, samples=samples)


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
