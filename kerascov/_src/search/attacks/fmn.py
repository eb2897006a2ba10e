"""The fast minimum-norm attack (Pintor et al.), which finds the smallest change that breaks each input.

In the norms' functions, `room` is how far each feature may move in the direction at hand, and may be infinite.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.core import losses, random, rows
from kerascov._src.core.errors import InputError, one_of, whole_number
from kerascov._src.problem import fidelity
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.search.attacks.base import AttackBatch, AttackResult, BestSoFar
from kerascov._src.search.attacks.loop import LossAndGradient, MethodState, Step, StepAttack, StepContext, filled

NORMS = ("linf", "l2", "l1", "l0")
_TINY = 1e-30
_OCTAVES = 32.0
# The first and the last value of each. Steps are in radii, so that they suit data of any scale.
_GAMMA = 0.05, 0.002
_STEP = 1.0, 0.05


def _size(norm: str, change: Tensor) -> Tensor:
    if norm in ("linf", "l2"):
        return (rows.largest if norm == "linf" else rows.length)(change)
    return rows.total(ops.abs(change) if norm == "l1" else ops.cast(change != 0, "float32"))


def _projected(norm: str, change: Tensor, room: Tensor, radius: Tensor) -> Tensor:
    """The change, brought within its room and within the radius."""
    wanted = ops.abs(change)
    allowed = ops.minimum(wanted, room)
    if norm == "linf":
        return ops.sign(change) * ops.minimum(allowed, rows.per_row(radius, change))
    if norm == "l0":
        worth = allowed * (2 * wanted - allowed)  # how much nearer to the change a feature brings the result
        cut = _least(lambda cut: rows.total(ops.cast(worth > cut, "float32")) <= radius, rows.largest(worth), worth, 22)
        return ops.where(worth > cut, ops.sign(change) * allowed, 0.0)
    if norm == "l1":

        def shrunk(cut: Tensor) -> Tensor:
            return ops.minimum(ops.maximum(wanted - cut, 0.0), room)

        # The cut is a little too low, and the scaling below makes up for that.
        allowed = shrunk(0.998 * _least(lambda cut: rows.total(shrunk(cut)) <= radius, rows.largest(wanted), room, 14))
    return ops.sign(change) * allowed * rows.per_row(ops.minimum(radius / (_size(norm, allowed) + _TINY), 1.0), change)


def _linear_distance(norm: str, slope: Tensor, room: Tensor, gap: Tensor, needed: Tensor) -> Tensor:
    """The least size of a change that gains `gap`, if each feature gains `slope` for each unit that it moves.

    Where the room is too small for that, it is scaled up by the shortfall. It is worked out only if `needed`.
    """
    gap = ops.maximum(gap, _TINY)
    room = ops.where(slope > 0, ops.minimum(room, rows.per_row(gap, slope) / (slope + _TINY)), 0.0)
    rounds, most = ops.where(needed, 16, 0), rows.total(slope * room)
    if norm in ("linf", "l2"):
        shape = 1.0 if norm == "linf" else slope / rows.per_row(rows.largest(slope) + _TINY, slope)
        far = 2**16 * gap / (rows.largest(slope) + _TINY)
        reach = _least(lambda reach: rows.total(slope * ops.minimum(room, reach * shape)) >= gap, far, room, rounds)
        found = _size(norm, ops.minimum(room, reach * shape))
    else:  # the best features move all the way, and the next one as far as is still needed
        worth = slope if norm == "l1" else slope * room
        gains, top = slope * room, rows.largest(worth)
        cut = _least(lambda cut: rows.total(ops.where(worth > cut, gains, 0.0)) < gap, top, room, rounds)
        taken = ops.where(worth > cut, room, 0.0)
        rest = ops.minimum(gap, most) - rows.total(slope * taken)
        found = _size(norm, taken) + rest / (ops.reshape(cut, (-1,)) + _TINY)
    return ops.where(most > 0, found * ops.maximum(gap / (most + _TINY), 1.0), float("inf"))


def _least(holds: Callable[[Tensor], Tensor], top: Tensor, like: Tensor, rounds: Tensor) -> Tensor:
    """The least value up to `top` for which a test holds, by halving its exponent's range. Shaped to fit `like`."""

    def value(exponent: Tensor) -> Tensor:
        return rows.per_row(top * 2.0**exponent, like)

    def halved(state: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        done, exponent, span = state
        return done + 1, ops.where(holds(value(exponent - span)), exponent - span, exponent), span / 2

    start = ops.zeros((), "int32"), ops.zeros_like(top), ops.convert_to_tensor(_OCTAVES / 2)
    return value(backend.while_loop(lambda state: state[0] < rounds, halved, start)[1])


@dataclass(frozen=True, eq=False, repr=False)
class NearestResult(AttackResult):
    """An `AttackResult` with the size of each change.

    Attributes:
        distance: From each input to its row of `x`, in the units of the bounds; in L0, the number of values changed.
            It is 0 for a clean error, infinite where no failure was found, and NaN where the attack had no gradient
            or was cut short before a success.
    """

    distance: np.ndarray

    @property
    def breaking_point(self) -> float:
        """The smallest change that undoes half of the right answers. NaN if that is not known."""
        return breaking_point(self.distance[~self.clean_error])

    def to_frame(self) -> Any:
        return super().to_frame().assign(distance=self.distance)


def breaking_point(distances: np.ndarray) -> float:
    """Inputs of unknown distance sort last, so the figure stays an upper bound."""
    return float(np.sort(distances)[(len(distances) - 1) // 2]) if len(distances) else math.nan


class FMN(StepAttack):
    """Finds the nearest failing input. Its result is a `NearestResult`, whose `distance` says how near that is.

    Each input has a radius, which shrinks while its point fails and grows while it does not. Each step climbs the
    margin and is projected onto that radius. The distances are upper bounds: a nearer failure may exist.

    Args:
        norm: "linf", "l2", "l1" or "l0". It may also be a `kc.Threat`, whose norm, bounds and mask are then used;
            only failures within its budget count.
        space: The bounds, and the units of the distances. The bounds are (0, 1) by default.
        steps: Gradient steps for each input. More steps find slightly smaller changes.
        rivals: So many of the likeliest wrong classes get one gradient each at the start, and the attack aims at the
            one whose boundary seems nearest.

    Example:
        ```python
        found = kc.attacks.FMN("l2")(model, x, y)
        found.distance, found.breaking_point
        ```
    """

    needs_classes = True
    threat_kind = Threat
    stays_in_ball = False
    seeks_nearest = True
    stops_at_success = False
    traced = ("norm",)
    _result = NearestResult

    def __init__(
        self, norm: str | Threat = "l2", space: InputSpace | None = None, *, steps: int = 50, rivals: int = 9
    ) -> None:
        super().__init__(None if isinstance(norm, str) else norm, space, optional=True)
        self.norm = one_of("norm", norm, NORMS) if isinstance(norm, str) else norm.norm
        self.steps, self.rivals = whole_number("steps", steps), whole_number("rivals", rivals)

    def settings(self, batch: AttackBatch) -> dict[str, Any]:
        region = batch.problem.region(self.limits)
        if self.norm == "l0" and not np.isfinite(region.high - region.low).all():
            raise InputError("In L0, FMN needs finite bounds. Give them with space=kc.InputSpace((lowest, highest)).")
        rivals = min(self.rivals, batch.problem.classes - 1) if batch.target is None else 1
        return {"steps": self.steps, "rivals": rivals, "tie": max(fidelity.safe_lead(), 1e-5)}

    def _further_rows(self, batch: AttackBatch, found: BestSoFar) -> dict[str, np.ndarray]:
        return {"distance": distances(self, batch, found)}

    # The rest is traced.

    def distance(self, context: StepContext, x: Tensor) -> Tensor:
        return _size(self.norm, context.region.relative(x - context.x0))

    def start(self, context: StepContext) -> tuple[Tensor, MethodState]:
        return context.x0, {
            "aim": filled(context, -1, "int32"),
            "nearest_aim": filled(context, -1, "int32"),
            "radius": filled(context, math.inf),
            "nearest": filled(context, math.inf),
            "clean_size": filled(context, 0.0),
            "change": ops.zeros_like(context.x0),
            "slope": ops.zeros_like(context.x0),
        }

    def loss_of(self, context: StepContext, outputs: Tensor) -> Tensor:
        if context.targeted:
            return context.margin(outputs)
        aimed = losses.pick(outputs, context.aim) - losses.pick(outputs, context.y)
        return ops.where(context.aim < 0, context.margin(outputs), aimed)

    def loss_and_gradient(
        self, context: StepContext, x: Tensor, memory: MethodState, differentiate: bool
    ) -> LossAndGradient:
        aimed = context if context.targeted else dataclasses.replace(context, aim=memory["aim"])
        seen = super().loss_and_gradient(aimed, x, memory, differentiate)
        # A tie is no finding, since a pass with other rounding could undo it.
        tie = context.settings["tie"] * ops.maximum(rows.largest(seen.outputs), memory["clean_size"])
        return seen._replace(acceptable=context.margin(seen.outputs) > tie)

    def step(self, context: StepContext, x: Tensor, seen: LossAndGradient, memory: MethodState) -> Step:
        settings, region, change = context.settings, context.region, memory["change"]
        age = context.step + 1 - settings["rivals"]
        slope, here = seen.gradient * region.radius, self.distance(context, x)
        nearest = ops.where(seen.acceptable, ops.minimum(memory["nearest"], here), memory["nearest"])
        gap = ops.abs(seen.loss) + 2 * settings["tie"] * rows.largest(seen.outputs)
        unbroken = ops.isinf(nearest)
        ahead = _linear_distance(self.norm, ops.abs(slope), _room(context, x, slope), gap, ops.any(unbroken))

        # The first steps stay at the clean input, and each measures the way to another rival.
        choosing, likeliest = age <= 0, losses.predicted(losses.without(seen.outputs, context.y))
        aim = ops.where((memory["aim"] < 0) | seen.acceptable, likeliest, memory["aim"])
        nearer = choosing & ((ahead < memory["radius"]) | (context.step == 0))
        nearest_aim = ops.where(nearer, aim, memory["nearest_aim"])
        slope = rows.where(nearer | ~choosing, slope, memory["slope"])
        aim = ops.where(age < 0, _next_rival(seen.outputs, context.y, aim), ops.where(choosing, nearest_aim, aim))

        progress = ops.cast(ops.maximum(age, 0), "float32") / ops.cast(settings["steps"], "float32")
        least = 1.0 if self.norm == "l0" else 0.0
        # Far from the boundary, the radius changes faster, by half of what the slope suggests.
        gamma, off = _decayed(_GAMMA, progress), ops.abs(seen.loss) / ops.maximum(rows.total(slope * change), 1e-30)
        radius = memory["radius"]
        shift = ops.maximum(ops.minimum(ops.maximum(off / 2, gamma), 4 * gamma) * radius, least)
        grown = ops.maximum(radius + shift, ops.where(unbroken, ops.minimum(here + ahead, 2 * radius), 0.0))
        adapted = ops.where(seen.acceptable, ops.minimum(radius - shift, nearest - least), grown)
        radius = ops.maximum(ops.where(choosing, ops.where(nearer, ahead, radius), adapted), least)

        stays = ops.isinf(radius) | (age < 0)
        reach = ops.where(stays, 0.0, radius)
        moved = change + self._move(context, slope, change, ops.where(choosing, 4.0, _decayed(_STEP, progress)), reach)
        change = _projected(self.norm, moved, _room(context, context.x0, moved), reach)
        return Step(
            ops.where(change == 0, context.x0, context.x0 + change * region.radius),
            {
                "aim": aim,
                "nearest_aim": nearest_aim,
                "radius": radius,
                "nearest": nearest,
                "clean_size": ops.where(context.step == 0, rows.largest(seen.outputs), memory["clean_size"]),
                "change": change,
                "slope": slope,
            },
            (age >= settings["steps"]) | (stays & (age >= 0)),
        )

    def _move(self, context: StepContext, slope: Tensor, change: Tensor, size: Tensor, radius: Tensor) -> Tensor:
        """Along the normalised slope. A feature that is at its bound already takes no part in the normalising."""

        def normalised(by: Tensor) -> Tensor:
            return slope / rows.per_row(by + 1e-30, slope)

        if self.norm == "linf":
            return rows.per_row(size * radius, slope) * ops.clip(normalised(rows.mean(ops.abs(slope))), -1, 1)
        room = _room(context, context.x0, slope)
        free = ops.where(change * ops.sign(slope) < room, slope, 0.0)
        direction = normalised(
            ops.maximum((rows.length if self.norm == "l2" else rows.largest)(free), 1e-6 * rows.largest(slope))
        )
        if self.norm == "l0":
            jitter = 1 + 0.01 * random.uniform(context.key, tuple(slope.shape[1:]))  # parts features that are alike
            return rows.per_row(4 * size * rows.largest(room), slope) * jitter * direction
        return rows.per_row(size * radius * (2 if self.norm == "l1" else 1), slope) * direction


class UnboundedFMN(FMN):
    """It takes a threat's norm, units and mask, but a failure counts at any distance."""

    def __init__(self, threat: Threat, **options: Any) -> None:
        super().__init__(threat, **options)
        self.threat, self._bounds = None, threat


def distances(attack: FMN, batch: AttackBatch, found: BestSoFar) -> np.ndarray:
    change = batch.problem.region(attack.limits).relative(ops.convert_to_tensor(found.x - batch.x0))
    sizes = ops.convert_to_numpy(_size(attack.norm, change)) * attack.limits.budget
    return np.where(found.success, sizes, np.where(found.finished & found.had_gradient, np.inf, np.nan))


def _decayed(ends: tuple[float, float], progress: Tensor) -> Tensor:
    return ends[1] + (ends[0] - ends[1]) * (1 + ops.cos(math.pi * progress)) / 2


def _room(context: StepContext, x: Tensor, direction: Tensor) -> Tensor:
    """How far each feature may move from x in this direction, in the units of the distance."""
    region = context.region
    ahead = ops.maximum(ops.where(direction > 0, region.high - x, x - region.low), 0.0)
    return ops.where(region.radius > 0, ahead / ops.maximum(region.radius, 1e-30), 0.0)


def _next_rival(outputs: Tensor, y: Tensor, last: Tensor) -> Tensor:
    """The likeliest wrong class after `last`."""
    wrong, level = losses.without(outputs, y), ops.expand_dims(losses.pick(outputs, last), 1)
    later = ops.arange(outputs.shape[1], dtype="int32") > ops.expand_dims(last, 1)
    return losses.predicted(ops.where((wrong < level) | ((wrong == level) & later), wrong, -math.inf))
