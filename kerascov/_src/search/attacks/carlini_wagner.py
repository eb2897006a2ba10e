"""The L2 attack of Carlini and Wagner, with a search for the constant that is each input's own."""

import math
from typing import Any

import numpy as np
from keras import ops

from kerascov._src.backend import Tensor
from kerascov._src.core import rows
from kerascov._src.core.errors import real_number, whole_number
from kerascov._src.problem import fidelity
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.search.attacks.base import AttackBatch
from kerascov._src.search.attacks.loop import LossAndGradient, MethodState, Step, StepAttack, StepContext, filled

_SQUEEZE = 0.999999
_BETA1, _BETA2, _ADAM_EPSILON = 0.9, 0.999, 1e-8
_LARGEST_CONSTANT = 1e10


class CW(StepAttack):
    """The attack of Carlini and Wagner, which seeks the nearest failing input in L2.

    It minimises the squared distance plus a constant times the margin still missing, and searches for each input's own
    constant. Where it finds no failure, it returns the clean input.

    Args:
        threat: If given, only findings within it count. Otherwise any distance does.
        steps: Adam steps in each round.
        rounds: How many constants to try.
        learning_rate: Adam's rate.
        initial_constant: The constant of the first round.
        confidence: The margin of logits that a finding must have.
        abort_early: End an input's round once its objective stops falling.

    Example:
        ```python
        found = kc.attacks.CW(steps=100)(model, x, y)
        distances = np.linalg.norm((found.x - x).reshape(len(x), -1), axis=1)[found.flipped]
        ```
    """

    needs_classes = True
    threat_kind = Threat
    stays_in_ball = False
    seeks_nearest = True
    stops_at_success = False
    traced = ()

    def __init__(
        self,
        threat: Threat | None = None,
        steps: int = 1000,
        *,
        rounds: int = 9,
        learning_rate: float = 0.01,
        initial_constant: float = 1e-3,
        confidence: float = 0.0,
        abort_early: bool = True,
        space: InputSpace | None = None,
    ) -> None:
        super().__init__(threat, space, optional=True)
        self.steps = whole_number("steps", steps)
        self.rounds = whole_number("rounds", rounds)
        self.learning_rate = real_number("learning_rate", learning_rate, 0)
        self.initial_constant = real_number("initial_constant", initial_constant, 0)
        self.confidence = real_number("confidence", confidence, 0)
        self.abort_early = bool(abort_early)

    def settings(self, batch: AttackBatch) -> dict[str, Any]:
        region = batch.problem.region(self.limits)
        movable, width = region.radius > 0, region.high - region.low
        boxed = np.isfinite(width)
        # Distances are in budgets, rescaled so that the widest range is 1: the defaults assume that.
        spans = width[boxed & movable] / region.radius[boxed & movable]
        unit = np.where(movable, region.radius * (spans.max() if spans.size and spans.max() > 0 else 1), 1)
        with np.errstate(invalid="ignore"):
            centre, half = np.where(boxed, region.low + width / 2, 0), np.where(boxed, width / 2, unit)
        names = ("steps", "rounds", "learning_rate", "initial_constant", "confidence", "abort_early")
        geometry = {"unit": unit, "boxed": boxed, "centre": centre, "half": np.maximum(half, 1e-30)}
        return geometry | {"rounding": fidelity.safe_lead()} | {name: getattr(self, name) for name in names}

    def distance(self, context: StepContext, x: Tensor) -> Tensor:
        return rows.total(ops.square((x - context.x0) / context.settings["unit"]))

    def loss_of(self, context: StepContext, outputs: Tensor) -> Tensor:
        return context.margin(outputs)

    def loss_and_gradient(
        self, context: StepContext, x: Tensor, memory: MethodState, differentiate: bool
    ) -> LossAndGradient:
        seen = super().loss_and_gradient(context, x, memory, differentiate)
        # A tie is no finding: a pass with other rounding could undo it. Two classes' logits vanish at the boundary
        # while their rounding does not, so the clean input's give its scale too.
        size = rows.largest(seen.outputs)
        tie = ops.maximum(1e-5 * size, context.settings["rounding"] * ops.maximum(size, memory["clean_size"]))
        return seen._replace(acceptable=seen.loss > context.settings["confidence"] + tie)

    def start(self, context: StepContext) -> tuple[Tensor, MethodState]:
        settings = context.settings
        centred = (context.x0 - settings["centre"]) / settings["half"]
        origin = ops.where(settings["boxed"], ops.arctanh(_SQUEEZE * ops.clip(centred, -1, 1)), centred)
        zeros = ops.zeros_like(origin)
        return context.x0, {
            "origin": origin,
            "offset": zeros,
            "first_moment": zeros,
            "second_moment": zeros,
            "age": filled(context, 0, "int32"),
            "round": filled(context, 0, "int32"),
            "checked": filled(context, math.inf),
            "won": filled(context, False, "bool"),
            "constant": filled(context, 1.0) * settings["initial_constant"],
            "too_low": filled(context, 0.0),
            "enough": filled(context, math.inf),
            "clean_size": filled(context, 0.0),
        }

    def step(self, context: StepContext, x: Tensor, seen: LossAndGradient, memory: MethodState) -> Step:
        settings, constant, age = context.settings, memory["constant"], memory["age"] + 1
        won = memory["won"] | seen.acceptable
        shortfall = ops.where(seen.acceptable, 0.0, ops.maximum(settings["confidence"] - seen.loss, 0.0))
        objective = self.distance(context, x) + constant * shortfall
        check = memory["age"] % ops.maximum(settings["steps"] // 10, 1) == 0
        stalled = settings["abort_early"] & check & (objective > 0.9999 * memory["checked"])
        ends = stalled | (age >= settings["steps"])

        pull = rows.per_row(ops.where(seen.acceptable, 0.0, constant), x)
        gradient = 2 * (x - context.x0) / ops.square(settings["unit"]) - pull * seen.gradient
        squashed = ops.tanh(memory["origin"] + memory["offset"])
        gradient = gradient * settings["half"] * ops.where(settings["boxed"], 1 - squashed * squashed, 1.0)
        goes_on = rows.per_row(ops.cast(~ends, "float32"), x)
        first = goes_on * (_BETA1 * memory["first_moment"] + (1 - _BETA1) * gradient)
        second = goes_on * (_BETA2 * memory["second_moment"] + (1 - _BETA2) * gradient * gradient)
        updates = rows.per_row(ops.cast(age, "float32"), x)
        rate = settings["learning_rate"] * ops.sqrt(1 - _BETA2**updates) / (1 - _BETA1**updates)
        offset = goes_on * (memory["offset"] - rate * first / (ops.sqrt(second) + _ADAM_EPSILON))
        free = memory["origin"] + offset

        round_ = memory["round"] + ops.cast(ends, "int32")
        enough = ops.where(ends & won, ops.minimum(memory["enough"], constant), memory["enough"])
        too_low = ops.where(ends & ~won, ops.maximum(memory["too_low"], constant), memory["too_low"])
        following = ops.where(ops.isfinite(enough), (too_low + enough) / 2, 10 * constant)
        following = ops.where((settings["rounds"] >= 10) & (round_ == settings["rounds"] - 1), enough, following)
        return Step(
            settings["centre"] + settings["half"] * ops.where(settings["boxed"], ops.tanh(free), free),
            {
                "origin": memory["origin"],
                "offset": offset,
                "first_moment": first,
                "second_moment": second,
                "age": ops.where(ends, 0, age),
                "round": round_,
                "checked": ops.where(ends, math.inf, ops.where(check, objective, memory["checked"])),
                "won": won & ~ends,
                "constant": ops.where(ends, ops.minimum(following, _LARGEST_CONSTANT), constant),
                "too_low": too_low,
                "enough": enough,
                "clean_size": ops.where(context.step == 0, rows.largest(seen.outputs), memory["clean_size"]),
            },
            round_ >= settings["rounds"],
        )
