"""The parts of an attack that differ: where it starts, what it climbs, and how it steps."""

import abc
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from keras import ops

from kerascov import backend
from kerascov.attacks.batch import Job
from kerascov.backend import Tensor
from kerascov.core import losses, random
from kerascov.models.bound import Subject
from kerascov.threats.ball import Region

Memory = dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class Scene:
    """What a method sees while it is traced. Tensors have a row per input, from `x0` on."""

    subject: Subject
    region: Region
    settings: dict[str, Tensor]
    run: Tensor  # the number of this restart
    targeted: bool
    x0: Tensor
    context: list[Tensor]
    y: Tensor
    aim: Tensor  # the target if there is one, else the class a run aims at, else y
    key: Tensor
    step: Tensor  # steps taken so far; each input has its own count

    @property
    def step_key(self) -> Tensor:
        return random.fold(self.key, self.step + 1)

    def outputs(self, x: Tensor) -> Tensor:
        return self.subject.outputs(x, self.context)

    def reached(self, outputs: Tensor) -> Tensor:
        """Whether outputs meet the attack's goal."""
        return losses.predicted(outputs) == self.aim if self.targeted else self.subject.fails(outputs, self.y)

    def loss(self, outputs: Tensor) -> Tensor:
        """Rises and falls with the cross-entropy, or with a task's loss."""
        return -losses.soft_margin(outputs, self.aim) if self.targeted else self.subject.loss(outputs, self.y)

    def margin(self, outputs: Tensor) -> Tensor:
        """Positive once the goal is met."""
        if self.subject.task:
            return self.loss(outputs)
        return -losses.margin(outputs, self.aim) if self.targeted else losses.margin(outputs, self.y)


class Look(NamedTuple):
    """The model at one point."""

    outputs: Tensor
    loss: Tensor
    gradient: Any  # one tensor, or several; none for a search
    acceptable: Tensor = True  # a further condition on success


class Move(NamedTuple):
    x: Tensor
    memory: Memory
    finished: Tensor


class Method(abc.ABC):
    """A method proposes; `loop.run` projects, judges and counts.

    Each input advances on its own, since inputs join and leave a batch at different times.
    """

    _backward_passes: int = 1  # per step
    _start_passes: ClassVar[int] = 0
    _stays_in_ball: ClassVar[bool] = True  # if not, it may search outside, though success needs the ball
    _seeks_nearest: ClassVar[bool] = False  # the best success is the nearest, not the one of highest loss
    _keeps_last: bool = False
    _stops_at_success: bool = True

    def _trace_key(self) -> Hashable:
        """Every setting that shapes the traced graph. Numbers belong in `_settings`."""
        return ()

    @abc.abstractmethod
    def _settings(self, job: Job) -> dict[str, Any]: ...

    def _aims(self, job: Job) -> Iterator[np.ndarray | None]:
        """One item per run: the classes it aims at, or None."""
        yield None

    def _start(self, scene: Scene) -> tuple[Tensor, Memory]:
        return scene.x0, {}

    def _loss(self, scene: Scene, outputs: Tensor) -> Tensor:
        return scene.loss(outputs)

    def _look(self, scene: Scene, x: Tensor, memory: Memory, differentiate: bool) -> Look:
        if not differentiate:
            outputs = scene.outputs(x)
            return Look(outputs, self._loss(scene, outputs), ())
        scale = scene.subject.loss_scale

        def scaled(x: Tensor) -> tuple[Tensor, Tensor]:
            outputs = scene.outputs(x)
            return scale * self._loss(scene, outputs), outputs

        loss, outputs, gradient = backend.value_and_grad(scaled, x)
        return Look(outputs, loss / scale, gradient if scale == 1 else gradient / scale)

    @abc.abstractmethod
    def _move(self, scene: Scene, x: Tensor, look: Look, memory: Memory) -> Move: ...

    def _distance(self, scene: Scene, x: Tensor) -> Tensor:
        """What a method that `_seeks_nearest` minimises."""
        raise NotImplementedError


def filled(scene: Scene, value: float, dtype: str = "float32") -> Tensor:
    """One value for each input."""
    return ops.full_like(scene.key, value, dtype=dtype)
