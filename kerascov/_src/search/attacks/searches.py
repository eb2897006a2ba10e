"""Searches that try a threat's own variations, and so suit any threat."""

from typing import Any

import numpy as np
from keras import ops

from kerascov._src.backend import Tensor
from kerascov._src.core.errors import whole_number
from kerascov._src.problem.threats.base import FiniteThreat, ThreatModel
from kerascov._src.search.attacks.batch import AttackBatch
from kerascov._src.search.attacks.loop import StepAttack
from kerascov._src.search.attacks.method import VARIATION, LossAndGradient, MethodState, Step, StepContext


class RandomDraws(StepAttack):
    """Tries random variations that the threat allows. It is the baseline that other attacks should beat.

    Args:
        draws: The most variations to try for each input.

    Example:
        ```python
        kc.attacks.RandomDraws(threat, draws=100)(model, x, y).flipped.mean()
        ```
    """

    backward_passes = 0
    draws_from_threat = True

    def __init__(self, threat: ThreatModel, draws: int = 100) -> None:
        super().__init__(threat)
        self.draws = whole_number("draws", draws, 2)

    def trace_key(self) -> tuple[()]:
        return ()

    def settings(self, batch: AttackBatch) -> dict[str, Any]:
        return {"draws": self.draws}

    def start(self, context: StepContext) -> tuple[Tensor, MethodState]:
        return self._drawn(context, context.key)

    def step(self, context: StepContext, x: Tensor, seen: LossAndGradient, memory: MethodState) -> Step:
        return Step(*self._drawn(context, context.step_key), context.step + 2 >= context.settings["draws"])

    def _drawn(self, context: StepContext, key: Tensor) -> tuple[Tensor, MethodState]:
        return context.region.draw(context.x0, key), {VARIATION: context.region.variation_drawn(context.x0, key)}


class Exhaustive(StepAttack):
    """Tries every variation of a finite threat in turn. It leaves each input at its first success.

    Example:
        ```python
        kc.attacks.Exhaustive(kc.threats.Occlusion())(model, x, y).flipped.mean()
        ```
    """

    backward_passes = 0
    draws_from_threat = True
    threat_kind = FiniteThreat
    threat: FiniteThreat

    def __init__(self, threat: FiniteThreat) -> None:
        super().__init__(threat)

    @property
    def is_exhaustive(self) -> bool:
        return True

    def trace_key(self) -> tuple[()]:
        return ()

    def settings(self, batch: AttackBatch) -> dict[str, Any]:
        return {"order": np.array(self.threat.search_order(batch.problem.shape), "int32")}

    def start(self, context: StepContext) -> tuple[Tensor, MethodState]:
        return self._nth(context, context.step)

    def step(self, context: StepContext, x: Tensor, seen: LossAndGradient, memory: MethodState) -> Step:
        following, last = context.step + 1, context.settings["order"].shape[0] - 1
        return Step(*self._nth(context, ops.minimum(following, last)), following >= last)

    def _nth(self, context: StepContext, number: Tensor) -> tuple[Tensor, MethodState]:
        variation = ops.take(context.settings["order"], number)
        return context.region.threat.apply(context.x0, variation), {VARIATION: variation}
