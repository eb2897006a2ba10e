"""The L2 attack of Carlini and Wagner, with a search for the constant that is each input's own."""

import math
from typing import Any

import numpy as np
from keras import ops

from kerascov.attacks.batch import Job
from kerascov.attacks.loop import LoopAttack
from kerascov.attacks.method import Look, Memory, Move, Scene, filled
from kerascov.backend import Tensor
from kerascov.core import rows
from kerascov.core.errors import real_number, whole_number
from kerascov.threats.lp import Threat
from kerascov.threats.space import InputSpace

_SQUEEZE = 0.999999
_BETA1, _BETA2, _ADAM_EPSILON = 0.9, 0.999, 1e-8
_LARGEST_CONSTANT = 1e10


class CW(LoopAttack):
    """Finds the nearest failing input in L2. Where it finds none, it returns the clean input.

    Args:
        threat: If given, only findings within it count. Otherwise any distance does.
        steps, rounds: Adam steps per round, and rounds of the search for the constant.
        confidence: The margin of logits that a finding must have.
        abort_early: End an input's round once its objective stops falling.
        space: The bounds, if there is no threat. They are (0, 1) by default.
    """

    _needs_classes = True
    _stays_in_ball = False
    _seeks_nearest = True
    _stops_at_success = False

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

    def _settings(self, job: Job) -> dict[str, Any]:
        region = job.region(self._limits)
        movable, width = region.radius > 0, region.high - region.low
        boxed = np.isfinite(width)
        # Distances are in budgets, rescaled so that the widest range is 1: the defaults assume that.
        spans = width[boxed & movable] / region.radius[boxed & movable]
        unit = np.where(movable, region.radius * (spans.max() if spans.size and spans.max() > 0 else 1), 1)
        with np.errstate(invalid="ignore"):
            centre, half = np.where(boxed, region.low + width / 2, 0), np.where(boxed, width / 2, unit)
        names = ("steps", "rounds", "learning_rate", "initial_constant", "confidence", "abort_early")
        geometry = {"unit": unit, "boxed": boxed, "centre": centre, "half": np.maximum(half, 1e-30)}
        return geometry | {name: getattr(self, name) for name in names}

    def _distance(self, scene: Scene, x: Tensor) -> Tensor:
        return rows.total(ops.square((x - scene.x0) / scene.settings["unit"]))

    def _loss(self, scene: Scene, outputs: Tensor) -> Tensor:
        return scene.margin(outputs)

    def _look(self, scene: Scene, x: Tensor, memory: Memory, differentiate: bool) -> Look:
        look = super()._look(scene, x, memory, differentiate)
        # A tie is no finding: a pass with other rounding could undo it.
        return look._replace(acceptable=look.loss > scene.settings["confidence"] + _tie(look.outputs))

    def _start(self, scene: Scene) -> tuple[Tensor, Memory]:
        settings = scene.settings
        centred = (scene.x0 - settings["centre"]) / settings["half"]
        origin = ops.where(settings["boxed"], ops.arctanh(_SQUEEZE * ops.clip(centred, -1, 1)), centred)
        zeros = ops.zeros_like(origin)
        return scene.x0, {
            "origin": origin,
            "offset": zeros,
            "first_moment": zeros,
            "second_moment": zeros,
            "age": filled(scene, 0, "int32"),
            "round": filled(scene, 0, "int32"),
            "checked": filled(scene, math.inf),
            "won": filled(scene, False, "bool"),
            "constant": filled(scene, 1.0) * settings["initial_constant"],
            "too_low": filled(scene, 0.0),
            "enough": filled(scene, math.inf),
        }

    def _move(self, scene: Scene, x: Tensor, look: Look, memory: Memory) -> Move:
        settings, constant, age = scene.settings, memory["constant"], memory["age"] + 1
        won = memory["won"] | look.acceptable
        shortfall = ops.where(look.acceptable, 0.0, ops.maximum(settings["confidence"] - look.loss, 0.0))
        objective = self._distance(scene, x) + constant * shortfall
        check = memory["age"] % ops.maximum(settings["steps"] // 10, 1) == 0
        stalled = settings["abort_early"] & check & (objective > 0.9999 * memory["checked"])
        ends = stalled | (age >= settings["steps"])

        pull = rows.per_row(ops.where(look.acceptable, 0.0, constant), x)
        gradient = 2 * (x - scene.x0) / ops.square(settings["unit"]) - pull * look.gradient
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
        return Move(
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
            },
            round_ >= settings["rounds"],
        )


def _tie(logits: Tensor) -> Tensor:
    return 1e-5 * ops.amax(ops.abs(logits), axis=1)
