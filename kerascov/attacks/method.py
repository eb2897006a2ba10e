"""The parts of an attack that differ: where it starts, what it climbs, and how it steps."""

import abc
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from keras import ops

from kerascov import backend
from kerascov.attacks.batch import AttackBatch
from kerascov.backend import Tensor
from kerascov.core import losses, random
from kerascov.models.bound import BoundModel
from kerascov.threats.ball import LpBall

MethodState = dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class StepContext:
    """What a method sees while it is traced. Tensors have a row per input, from `x0` on."""

    bound: BoundModel
    region: LpBall
    settings: dict[str, Tensor]
    run: Tensor  # the number of this restart
    targeted: bool
    x0: Tensor
    other_inputs: list[Tensor]
    y: Tensor
    aim: Tensor  # the target if there is one, else the class a run aims at, else y
    key: Tensor
    step: Tensor  # steps taken so far; each input has its own count

    @property
    def step_key(self) -> Tensor:
        return random.fold(self.key, self.step + 1)

    def outputs(self, x: Tensor) -> Tensor:
        return self.bound.outputs(x, self.other_inputs)

    def reached(self, outputs: Tensor) -> Tensor:
        """Whether outputs meet the attack's goal."""
        return losses.predicted(outputs) == self.aim if self.targeted else self.bound.fails(outputs, self.y)

    def loss(self, outputs: Tensor) -> Tensor:
        """Rises and falls with the cross-entropy, or with a task's loss."""
        return -losses.soft_margin(outputs, self.aim) if self.targeted else self.bound.loss(outputs, self.y)

    def margin(self, outputs: Tensor) -> Tensor:
        """Positive once the goal is met."""
        if self.bound.task:
            return self.loss(outputs)
        return -losses.margin(outputs, self.aim) if self.targeted else losses.margin(outputs, self.y)


class LossAndGradient(NamedTuple):
    """The model at one point."""

    outputs: Tensor
    loss: Tensor
    gradient: Any  # one tensor, or several; none for a search
    acceptable: Tensor = True  # a further condition on success


class Step(NamedTuple):
    x: Tensor
    memory: MethodState
    finished: Tensor


class Method(abc.ABC):
    """A method proposes; `loop.run` projects, judges and counts.

    Each input advances on its own, since inputs join and leave a batch at different times.
    """

    backward_passes: int = 1  # per step
    start_passes: ClassVar[int] = 0
    stays_in_ball: ClassVar[bool] = True  # if not, it may search outside, though success needs the ball
    seeks_nearest: ClassVar[bool] = False  # the best success is the nearest, not the one of highest loss
    keeps_last: bool = False
    stops_at_success: bool = True

    def trace_key(self) -> Hashable:
        """Every setting that shapes the traced graph. Numbers belong in `settings`."""
        return ()

    @abc.abstractmethod
    def settings(self, batch: AttackBatch) -> dict[str, Any]: ...

    def restart_targets(self, batch: AttackBatch) -> Iterator[np.ndarray | None]:
        """One item per run: the classes it aims at, or None."""
        yield None

    def start(self, context: StepContext) -> tuple[Tensor, MethodState]:
        return context.x0, {}

    def loss_of(self, context: StepContext, outputs: Tensor) -> Tensor:
        return context.loss(outputs)

    def loss_and_gradient(
        self, context: StepContext, x: Tensor, memory: MethodState, differentiate: bool
    ) -> LossAndGradient:
        if not differentiate:
            outputs = context.outputs(x)
            return LossAndGradient(outputs, self.loss_of(context, outputs), ())
        scale = context.bound.loss_scale

        def scaled(x: Tensor) -> tuple[Tensor, Tensor]:
            outputs = context.outputs(x)
            return scale * self.loss_of(context, outputs), outputs

        loss, outputs, gradient = backend.value_and_grad(scaled, x)
        return LossAndGradient(outputs, loss / scale, gradient if scale == 1 else gradient / scale)

    @abc.abstractmethod
    def step(self, context: StepContext, x: Tensor, seen: LossAndGradient, memory: MethodState) -> Step: ...

    def distance(self, context: StepContext, x: Tensor) -> Tensor:
        """What a method that `seeks_nearest` minimises."""
        raise NotImplementedError


def filled(context: StepContext, value: float, dtype: str = "float32") -> Tensor:
    """One value for each input."""
    return ops.full_like(context.key, value, dtype=dtype)
