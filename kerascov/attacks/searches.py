"""Searches that try a threat's own variations, and so suit any threat."""

from typing import Any

from keras import ops

from kerascov.attacks.batch import AttackBatch
from kerascov.attacks.loop import StepAttack
from kerascov.attacks.method import LossAndGradient, MethodState, Step, StepContext
from kerascov.backend import Tensor
from kerascov.core.errors import whole_number
from kerascov.threats.base import FiniteThreat, ThreatModel


class RandomDraws(StepAttack):
    """The worst of so many random variations. It is the baseline that other attacks should beat."""

    backward_passes = 0
    draws_from_threat = True
    seed_name = "_Noise"

    def __init__(self, threat: ThreatModel, draws: int = 100) -> None:
        super().__init__(threat)
        self.draws = whole_number("draws", draws, 2)

    def trace_key(self) -> tuple[()]:
        return ()

    def settings(self, batch: AttackBatch) -> dict[str, Any]:
        return {"draws": self.draws}

    def start(self, context: StepContext) -> tuple[Tensor, MethodState]:
        return context.region.draw(context.x0, context.key), {}

    def step(self, context: StepContext, x: Tensor, seen: LossAndGradient, memory: MethodState) -> Step:
        x = context.region.draw(context.x0, context.step_key)
        return Step(x, memory, context.step + 2 >= context.settings["draws"])


class Exhaustive(StepAttack):
    """Every variation of a finite threat in turn. It leaves each input at its first success."""

    backward_passes = 0
    draws_from_threat = True
    threat_kind = FiniteThreat

    def __init__(self, threat: FiniteThreat) -> None:
        super().__init__(threat)

    def trace_key(self) -> tuple[()]:
        return ()

    def start(self, context: StepContext) -> tuple[Tensor, MethodState]:
        return context.region.threat.apply(context.x0, context.step), {}

    def step(self, context: StepContext, x: Tensor, seen: LossAndGradient, memory: MethodState) -> Step:
        threat = context.region.threat
        following, last = context.step + 1, len(threat.variations) - 1
        return Step(threat.apply(context.x0, ops.minimum(following, last)), memory, following >= last)
