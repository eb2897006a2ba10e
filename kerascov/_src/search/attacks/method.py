"""The parts of an attack that differ: where it starts, what it climbs, and how it steps.

Giving up on an input follows Liu et al.'s adaptive attack, which ranks inputs against each other. Here each is judged
by its own progress, so that a result does not depend on the batch or on the shard.
"""

import abc
import functools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from keras import ops

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.backend.cache import settings_of
from kerascov._src.core.random import Draws, fold
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.base import Region
from kerascov._src.search.attacks.batch import AttackBatch

MethodState = dict[str, Tensor]
#: Under this key, a method's memory may say which of a finite threat's variations its point is.
VARIATION = "kerascov_variation"


@dataclass(frozen=True, eq=False)
class StepContext:
    """What a `StepAttack` sees while it is traced. Tensors have a row per input.

    Attributes:
        x0: The clean inputs.
        y: Their labels.
        step: The steps that each input has taken so far.
        region: The threat. `ascent(gradient)` is a step of one whole budget, and `radius` each feature's budget.
        settings: What the attack's `settings` returned, as tensors.
    """

    problem: Problem
    region: Region
    settings: dict[str, Tensor]
    run: Tensor  # the number of this restart
    targeted: bool
    x0: Tensor
    other_inputs: list[Tensor]
    y: Tensor
    aim: Tensor  # the target if there is one, else what a run aims at, else y
    key: Tensor
    step: Tensor

    @property
    def step_key(self) -> Tensor:
        return fold(self.key, self.step + 1)

    @functools.cached_property
    def random(self) -> Draws:
        """Gives `uniform(shape)`, `normal(shape)` and `integers(stop)`, which follow the seed and the input."""
        return Draws(self.step_key)

    def outputs(self, x: Tensor) -> Tensor:
        return self.problem.outputs(x, self.other_inputs)

    def reached(self, outputs: Tensor) -> Tensor:
        """Whether outputs meet the attack's goal."""
        fails = self.problem.objective.fails
        return ~fails(outputs, self.aim) if self.targeted else fails(outputs, self.y)

    def loss(self, outputs: Tensor) -> Tensor:
        """Rises and falls with the cross-entropy, or with a task's loss."""
        loss = self.problem.objective.loss
        return -loss(outputs, self.aim) if self.targeted else loss(outputs, self.y)

    def harm(self, outputs: Tensor) -> Tensor:
        """Tells the better of two points that both meet the goal, or both miss it."""
        return self.loss(outputs) if self.targeted else self.problem.objective.harm(outputs, self.y)

    def margin(self, outputs: Tensor) -> Tensor:
        """Positive once the goal is met."""
        margin = self.problem.objective.margin
        return -margin(outputs, self.aim) if self.targeted else margin(outputs, self.y)


class LossAndGradient(NamedTuple):
    """The model at one point."""

    outputs: Tensor
    loss: Tensor
    gradient: Any  # one tensor, or several; none for a search
    acceptable: Tensor = True  # a further condition on success


class Step(NamedTuple):
    """What `StepAttack.step` returns.

    Attributes:
        x: The next point for each input. The loop projects it onto the threat.
        memory: A dictionary of tensors, with a row per input, that the next step is given.
        finished: True for the inputs that have no further step to take.
    """

    x: Tensor
    memory: MethodState
    finished: Tensor


class Method(abc.ABC):
    """A method proposes; the loop projects, judges and counts.

    Each input advances on its own, since inputs join and leave a batch at different times.
    """

    start_passes: ClassVar[int] = 0
    stays_in_ball: ClassVar[bool] = True  # if not, it may search outside, though success needs the ball
    draws_from_threat: ClassVar[bool] = False  # its points are the threat's own, and need no projecting
    seeks_nearest: ClassVar[bool] = False  # the best success is the nearest, not the one of highest loss

    @property
    def backward_passes(self) -> int:
        """Per step. A search has 0, and is given no gradient."""
        return 1

    @property
    def keeps_last(self) -> bool:
        return False

    @property
    def stops_at_success(self) -> bool:
        return True

    @property
    def seed_name(self) -> str:
        """Seeds the method's randomness together with `seed`, so a renamed class must keep its old one."""
        return type(self).__name__

    def trace_key(self) -> Hashable:
        """Every setting that shapes the traced graph. Numbers that change often belong in `settings`."""
        return settings_of(self)

    def settings(self, batch: AttackBatch) -> dict[str, Any]:
        """Numbers that may change without a new trace."""
        return {}

    def restart_targets(self, batch: AttackBatch) -> Iterator[np.ndarray | None]:
        """One item per run: the classes it aims at, or None."""
        yield None

    def start(self, context: StepContext) -> tuple[Tensor, MethodState]:
        """The first point, and a dictionary of tensors with a row per input to carry from step to step."""
        return context.x0, {}

    def loss_of(self, context: StepContext, outputs: Tensor) -> Tensor:
        return context.loss(outputs)

    def loss_and_gradient(
        self, context: StepContext, x: Tensor, memory: MethodState, differentiate: bool
    ) -> LossAndGradient:
        if not differentiate:
            outputs = context.outputs(x)
            return LossAndGradient(outputs, self.loss_of(context, outputs), ())
        scale = context.problem.loss_scale

        def scaled(x: Tensor) -> tuple[Tensor, Tensor]:
            outputs = context.outputs(x)
            return scale * self.loss_of(context, outputs), outputs

        loss, outputs, gradient = backend.value_and_grad(scaled, x)
        return LossAndGradient(outputs, loss / scale, gradient if scale == 1 else gradient / scale)

    @abc.abstractmethod
    def step(self, context: StepContext, x: Tensor, seen: LossAndGradient, memory: MethodState) -> Step:
        """From the point x, where the model gave `seen`. The result is projected onto the threat."""

    def distance(self, context: StepContext, x: Tensor) -> Tensor:
        """What a method that `seeks_nearest` minimises."""
        raise NotImplementedError


def filled(context: StepContext, value: float, dtype: str = "float32") -> Tensor:
    """One value for each input."""
    return ops.full_like(context.key, value, dtype=dtype)


# The share of its steps that every input gets. APGD first halves its step just before.
_GRACE = 0.23


def can_be_judged(batch: AttackBatch) -> bool:
    """A random model's margin is too noisy, and a task's own metrics need the worst point of every input."""
    return bool(batch.problem.classes) and batch.samples == 1 and not batch.measuring


def first_pace(context: StepContext) -> MethodState:
    return {"first": filled(context, -math.inf), "best": filled(context, -math.inf)}


def next_pace(context: StepContext, pace: MethodState, margin: Tensor) -> MethodState:
    """`margin` is any measure that passes 0 where the attack succeeds."""
    return {"first": ops.where(context.step == 0, margin, pace["first"]), "best": ops.maximum(pace["best"], margin)}


def too_slow(context: StepContext, pace: MethodState, steps: Tensor, allowance: float = 1.0) -> Tensor:
    """Whether the steps that are left would fall short, even at `allowance` times the mean pace so far.

    Attacks slow down as they go, so that is generous. An input that has not moved at all is kept: on a model whose
    outputs jump, a plateau says nothing about the distance to its edge.
    """
    done = ops.cast(context.step + 1, "float32") / ops.cast(steps, "float32")
    gained = pace["best"] - pace["first"]
    return (done >= _GRACE) & (gained > 0) & (-pace["best"] * done > allowance * gained * (1 - done))
