"""What an attack is given and what it gives back, between the public call and the loop."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops

from kerascov.core import data
from kerascov.core.clock import Clock
from kerascov.core.cost import Cost
from kerascov.core.errors import whole_number
from kerascov.core.region import check_inputs
from kerascov.core.subject import Subject, check_target_count
from kerascov.core.threat import Threat


@dataclass(frozen=True, eq=False)
class Job:
    """Checked inputs to attack, and how to go about it."""

    subject: Subject
    x0: np.ndarray
    context: list[np.ndarray]
    y: np.ndarray
    target: np.ndarray | None
    indices: np.ndarray
    outputs: np.ndarray  # on x0
    wrong: np.ndarray  # whether x0 already fails
    batch_size: int
    seed: int
    clock: Clock
    stop_early: bool = False  # any success will do, so leave an input at its first
    samples: int = 1  # passes to average each gradient over, for a random model

    def __len__(self) -> int:
        return len(self.x0)

    @property
    def per_input(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("x0", "context", "y", "target", "indices", "outputs", "wrong")}

    def take(self, rows: Any, **changes: Any) -> "Job":
        taken = {name: data.take(part, rows) for name, part in self.per_input.items()}
        return dataclasses.replace(self, **taken | changes)


def jobs(
    model: Any,
    x: Any,
    y: Any,
    threat: Threat,
    batch_size: int | None,
    seed: int,
    clock: Clock,
    target: Any = None,
) -> Iterator[tuple[Job, bool]]:
    """The data as jobs of bounded size, each with whether it came with labels. Costs a forward pass."""
    subject, seed = None, whole_number("seed", seed, 0)
    for chunk in data.chunks(model, x, y):
        subject = subject or Subject(model, chunk.x, classes_for="" if target is None else "A targeted attack")
        yield job_of(subject, chunk, threat, batch_size, seed, clock, target), chunk.y is not None
    check_target_count(target, chunk.first + chunk.size)


def job_of(
    subject: Subject,
    chunk: data.Batch,
    threat: Threat,
    batch_size: int | None,
    seed: int,
    clock: Clock,
    target: Any = None,
) -> Job:
    x0, context = subject.split(chunk.x)
    check_inputs(threat, x0, chunk.first)
    size = data.check_batch_size(batch_size, chunk.x)
    outputs = subject.decision(subject.predict_logits(chunk.x, size, chunk.first))
    if chunk.y is not None:
        labels = subject.labels(chunk.y, chunk.first)
    else:
        labels = outputs if subject.task else outputs.argmax(axis=1).astype(np.int32)
    wrong = ops.convert_to_numpy(subject.fails(outputs, labels)) if subject.task else outputs.argmax(1) != labels
    targets = None if target is None else subject.targets(target, labels, chunk.first)
    return Job(subject, x0, context, labels, targets, chunk.indices, outputs, wrong, size, seed, clock)


@dataclass(eq=False)
class Outcome:
    """The best point so far for each input of a job."""

    x: np.ndarray
    success: np.ndarray
    score: np.ndarray  # among equal success, higher is better
    finished: np.ndarray  # the attack ran to its end, or to a success
    had_gradient: np.ndarray  # some gradient was finite and not zero
    bad_gradient: np.ndarray  # some gradient or output was NaN or infinite
    cost: Cost = dataclasses.field(default_factory=Cost)

    @classmethod
    def untouched(cls, job: Job) -> "Outcome":
        success = job.wrong if job.target is None else job.outputs.argmax(axis=1) == job.target
        finished, had, bad = np.zeros((3, len(job)), bool)
        return cls(job.x0.copy(), success.copy(), np.full(len(job), -np.inf, np.float32), finished, had, bad)
