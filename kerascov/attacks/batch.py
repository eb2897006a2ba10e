"""What an attack is given and what it gives back, between the public call and the loop."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from kerascov.core.cost import Cost
from kerascov.core.errors import whole_number
from kerascov.models import data
from kerascov.models.bound import FRESH_PASSES, BoundModel, check_target_count
from kerascov.runtime.context import RunContext
from kerascov.threats import limits
from kerascov.threats.ball import LpBall
from kerascov.threats.lp import Threat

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
    clock: RunContext
    stop_early: bool = False  # any success will do, so leave an input at its first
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
    def clean_cost(self) -> Cost:
        return Cost(len(self) * (1 + 2 * FRESH_PASSES * self.bound.is_random))

    def region(self, threat: Threat) -> LpBall:
        return limits.region_of(self.bound, threat)

    def movable(self, threat: Threat) -> np.ndarray:
        """The inputs that the threat allows any change to."""
        allowed = self.region(threat).radius > 0
        if self.free is None:
            return np.full(len(self), allowed.any())
        return (self.free & allowed).reshape(len(self), -1).any(axis=1)

    def failure_rate(self, x: np.ndarray) -> np.ndarray:
        return self.bound.failure_rate(self.bound.join(x, self.other_inputs), self.y, self.batch_size, self.target)

    def take(self, rows: Any, **changes: Any) -> "AttackBatch":
        taken = {name: data.take(part, rows) for name, part in self.per_input.items()}
        return dataclasses.replace(self, **taken | changes)


def attack_batches(
    model: Any,
    x: Any,
    y: Any,
    threat: Threat,
    batch_size: int | None,
    seed: int,
    clock: RunContext,
    target: Any = None,
) -> Iterator[tuple[AttackBatch, bool]]:
    """The data as jobs of bounded size, each with whether it came with labels. Costs a forward pass."""
    bound, seed = None, whole_number("seed", seed, 0)
    for chunk in data.chunks(model, x, y):
        bound = bound or BoundModel(model, chunk.x, classes_for="" if target is None else "A targeted attack")
        if not chunk.first:
            limits.check_mask(bound, threat, x)
        yield attack_batch(bound, chunk, threat, batch_size, seed, clock, target), chunk.y is not None
    check_target_count(target, chunk.first + chunk.size)


def attack_batch(
    bound: BoundModel,
    chunk: data.Batch,
    threat: Threat,
    batch_size: int | None,
    seed: int,
    clock: RunContext,
    target: Any = None,
) -> AttackBatch:
    x0, other_inputs = bound.split(chunk.x)
    free, size = limits.free_features(bound, threat, chunk), data.check_batch_size(batch_size, chunk.x)
    outputs = bound.usual_outputs(chunk.x, size, chunk.first)
    if chunk.y is not None:
        labels = bound.labels(chunk.y, chunk.first)
    else:
        labels = outputs if bound.task else outputs.argmax(axis=1).astype(np.int32)
    rate = bound.failure_rate(chunk.x, labels, size) if bound.is_random else bound.failed(outputs, labels)
    targets = None if target is None else bound.targets(target, labels, chunk.first)
    rows = x0, other_inputs, labels, targets, chunk.indices, outputs, rate > 0.5, 1.0 - rate, free
    return AttackBatch(bound, *rows, size, seed, clock, samples=SAMPLES_OF_A_RANDOM_MODEL if bound.is_random else 1)


@dataclass(eq=False)
class BestSoFar:
    """The best point so far for each input of a batch."""

    x: np.ndarray
    success: np.ndarray
    score: np.ndarray  # among equal success, higher is better
    finished: np.ndarray  # the attack ran to its end, or to a success
    had_gradient: np.ndarray  # some gradient was finite and not zero
    bad_gradient: np.ndarray  # some gradient or output was NaN or infinite
    attacked: np.ndarray  # the attack took a step on it
    cost: Cost = dataclasses.field(default_factory=Cost)

    @classmethod
    def untouched(cls, batch: AttackBatch) -> "BestSoFar":
        success = batch.wrong if batch.target is None else batch.outputs.argmax(axis=1) == batch.target
        return cls(
            batch.x0.copy(), success.copy(), np.full(len(batch), -np.inf, np.float32), *np.zeros((4, len(batch)), bool)
        )
