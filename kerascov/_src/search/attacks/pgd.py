"""The attacks that follow a gradient within a budget: FGSM, BIM, PGD, ODI and APGD."""

import math
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from keras import ops

from kerascov._src.backend import Tensor
from kerascov._src.core import losses, random, rows
from kerascov._src.core.errors import InputError, one_of, real_number, warn, whole_number
from kerascov._src.problem.threats.base import ThreatModel
from kerascov._src.search.attacks import loop
from kerascov._src.search.attacks.base import AttackBatch
from kerascov._src.search.attacks.loop import LossAndGradient, MethodState, Step, StepAttack, StepContext, filled

# Progress comes in bursts, after each halving of the step.
_PACE_ALLOWANCE = 2.0


class _GradientSteps(StepAttack):
    traced = ()

    def __init__(
        self,
        threat: ThreatModel,
        steps: int = 40,
        step_size: float | None = None,
        random_start: bool = True,
        *,
        restarts: int = 1,
        keep: str = "best",
    ) -> None:
        super().__init__(threat)
        self.steps = whole_number("steps", steps)
        self.step_size = None if step_size is None else real_number("step_size", step_size, 0)
        self.random_start = bool(random_start)
        self.restarts = whole_number("restarts", restarts)
        self.keep = one_of("keep", keep, ("best", "last", "first"))
        if restarts > 1 and not random_start:
            raise InputError("Restarts without a random start would all be the same. Set random_start=True.")
        eps = threat.budget
        self._relative_step = 2.5 / steps if step_size is None or eps == 0 else step_size / eps
        if self._relative_step * steps < 1 - 1e-6:
            warn(f"{steps} steps of {step_size:g} cannot reach eps={eps:g}. Raise steps or step_size.")

    @property
    def keeps_last(self) -> bool:  # type: ignore[override]
        return self.keep == "last"

    @property
    def stops_at_success(self) -> bool:  # type: ignore[override]
        return self.keep == "first"

    def settings(self, batch: AttackBatch) -> dict[str, Any]:
        return {"steps": self.steps, "size": float(self._relative_step), "random_start": self.random_start}

    def restart_targets(self, batch: AttackBatch) -> Iterator[None]:
        return iter([None] * self.restarts)

    def start(self, context: StepContext) -> tuple[Tensor, MethodState]:
        return ops.where(context.settings["random_start"], context.region.draw(context.x0, context.key), context.x0), {}

    def step(self, context: StepContext, x: Tensor, seen: LossAndGradient, memory: MethodState) -> Step:
        x = x + context.settings["size"] * context.region.ascent(seen.gradient)
        return Step(x, memory, context.step + 1 >= context.settings["steps"])


class PGD(_GradientSteps):
    """Projected gradient descent (Madry et al.): small steps that raise the loss, each brought back within the threat.

    Args:
        steps: How many steps to take.
        step_size: In the units of `eps`; by default 2.5 eps / steps. If `eps` differs by feature, this is the step of
            the feature with the largest budget, and the others are in proportion.
        random_start: Whether to start from a random allowed point, rather than from the clean input.
        restarts: How many runs to make, each from another random start.
        keep: "best" returns the strongest point seen, "last" the last step's, and "first" leaves each input at its
            first success, which is the cheapest.

    Example:
        ```python
        found = kc.attacks.PGD(threat, steps=20)(model, x, y)
        print(found.success.mean(), found.x.shape)
        ```
    """


class BIM(_GradientSteps):
    """The basic iterative method (Kurakin et al.): `PGD` from the clean input.

    Args:
        steps: How many steps to take.
        step_size: In the units of `eps`; by default 2.5 eps / steps.
        keep: Which point to return: "best", "last" or "first", as for `PGD`.

    Example:
        ```python
        kc.attacks.BIM(threat)(model, x, y).flipped.mean()
        ```
    """

    def __init__(
        self, threat: ThreatModel, steps: int = 10, step_size: float | None = None, *, keep: str = "best"
    ) -> None:
        super().__init__(threat, steps, step_size, False, keep=keep)


class FGSM(_GradientSteps):
    """The fast gradient sign method (Goodfellow et al.): one step of the whole budget. It is cheap, and weak.

    Args:
        random_start: Whether to take that step from a random allowed point, as RobOT does.

    Example:
        ```python
        kc.attacks.FGSM(threat)(model, x, y).flipped.mean()
        ```
    """

    def __init__(self, threat: ThreatModel, *, random_start: bool = False) -> None:
        super().__init__(threat, 1, None, random_start, keep="last")
        self._relative_step = 1.0

    def __repr__(self) -> str:
        return f"FGSM(random_start={self.random_start})"


class ODI(StepAttack):
    """PGD from diversified starts (Tashiro et al.), with the steps of Liu et al. It stops at an input's first success.

    The first sixth of a run pushes the logits in a random direction, so that restarts differ more than noise would make
    them. The rest climbs the margin, with a step that falls from the whole budget to nothing.

    Args:
        steps: How many steps each run takes.
        restarts: How many runs to make.

    Example:
        ```python
        kc.attacks.ODI(threat, restarts=4)(model, x, y).flipped.mean()
        ```
    """

    needs_classes = True
    traced = ()

    def __init__(self, threat: ThreatModel, steps: int = 25, *, restarts: int = 2) -> None:
        super().__init__(threat)
        self.steps, self.restarts = whole_number("steps", steps), whole_number("restarts", restarts)

    def settings(self, batch: AttackBatch) -> dict[str, Any]:
        return {"steps": self.steps, "diversifying": self.steps // 6}

    def restart_targets(self, batch: AttackBatch) -> Iterator[None]:
        return iter([None] * self.restarts)

    def start(self, context: StepContext) -> tuple[Tensor, MethodState]:
        return context.region.draw(context.x0, context.key), {}

    def loss_of(self, context: StepContext, outputs: Tensor) -> Tensor:
        # Of differences alone, since a gradient that moves all logits alike is no power over the answer.
        weights = 2 * random.uniform(random.fold(context.key, -1), outputs.shape[1:]) - 1
        weights = ops.where(losses.is_class(outputs, context.y), 0.0, weights)
        mix = ops.sum(weights * (outputs - losses.pick(outputs, context.y)[:, None]), axis=1)
        return ops.where(context.step < context.settings["diversifying"], mix, context.margin(outputs))

    def step(self, context: StepContext, x: Tensor, seen: LossAndGradient, memory: MethodState) -> Step:
        first, steps = context.settings["diversifying"], context.settings["steps"]
        done = ops.cast(ops.maximum(context.step - first, 0), "float32") / ops.cast(steps - first, "float32")
        size = rows.per_row((1 + ops.cos(math.pi * done)) / 2, x)
        return Step(x + size * context.region.ascent(seen.gradient), memory, context.step + 1 >= steps)


def windows(steps: int) -> dict[int, int]:
    """The length of each window, by the step that it ends at."""
    length, shrink, shortest = (max(int(share * steps + 1e-9), 1) for share in (0.22, 0.03, 0.06))
    ends, end = {}, length
    while end <= steps:
        ends[end] = length
        length = max(length - shrink, shortest)
        end += length
    return ends


def dlr(logits: Tensor, y: Tensor, target: Tensor | None = None) -> Tensor:
    """The difference-of-logits ratio. With too few classes for its denominator, the difference alone."""
    needed = 3 if target is None else 4
    gap = losses.margin(logits, y) if target is None else losses.pick(logits, target) - losses.pick(logits, y)
    if logits.shape[1] < needed:
        return gap
    ranked, rest = [], logits
    for _ in range(needed):
        best = losses.predicted(rest)
        ranked.append(losses.pick(rest, best))
        rest = losses.without(rest, best)
    return gap / (ranked[0] - (ranked[2] + ranked[-1]) / 2 + 1e-12)


class APGD(StepAttack):
    """Auto-PGD (Croce and Hein): `PGD` that sets its own step size. It leaves each input at its first success.

    Args:
        steps: How many steps each run takes.
        loss: "ce" (cross-entropy), "dlr" (the difference-of-logits ratio), or "targeted": one run of the targeted DLR
            loss for each of the `targets` most likely wrong classes, in which any wrong prediction counts. For a
            regression the targets are each output upwards and downwards, and for a multi-label model its weakest
            labels.
        restarts: How many times to run, each from another random start.
        targets: For the "targeted" loss, the most classes to aim at.
        give_up: For a classifier, leave an input early if twice its pace so far would not break it in the steps left.

    Example:
        ```python
        kc.attacks.APGD(threat, steps=20)(model, x, y).flipped.mean()
        ```
    """

    def __init__(
        self,
        threat: ThreatModel,
        steps: int = 100,
        *,
        loss: str = "ce",
        restarts: int = 1,
        targets: int = 9,
        give_up: bool = False,
    ) -> None:
        super().__init__(threat)
        self.loss = one_of("loss", loss, ("ce", "dlr", "targeted"))
        self.steps = whole_number("steps", steps)
        self.restarts = whole_number("restarts", restarts)
        self.targets = whole_number("targets", targets) if loss == "targeted" else None
        self.give_up = bool(give_up)

    @property
    def needs_classes(self) -> bool:  # type: ignore[override]
        return self.loss == "dlr"

    def check(self, batch: AttackBatch) -> None:
        super().check(batch)
        if self.targets and not batch.problem.classes and not batch.problem.objective.aims(batch.outputs, batch.y, 1):
            batch.problem.check_classes(repr(self))

    def trace_key(self) -> Hashable:
        return self.loss == "dlr"  # the other two follow each other in a cascade, so they share a trace

    def settings(self, batch: AttackBatch) -> dict[str, Any]:
        ends = np.full((2, 16), -1)  # of one shape for any number of steps, so that one trace serves
        found = np.array(list(windows(self.steps).items())).T
        ends = np.hstack([found, ends[:, : -found.shape[1] % 16]])
        flags = {"aimed": self.loss == "targeted", "give_up": self.give_up and loop.can_be_judged(batch)}
        return {"steps": self.steps, "ends": ends[0], "lengths": ends[1], **flags}

    def restart_targets(self, batch: AttackBatch) -> Iterator[np.ndarray | None]:
        aims: list[np.ndarray | None] = [None]
        if self.targets and not batch.problem.classes:
            aims = list(batch.problem.objective.aims(batch.outputs, batch.y, self.targets, batch.measuring))
        elif self.targets and batch.target is None:
            others = np.where(np.arange(batch.problem.classes) == batch.y[:, None], -np.inf, batch.outputs)
            ranked = np.argsort(-others, axis=1, kind="stable").astype(np.int32)
            aims = list(ranked.T[: min(self.targets, batch.problem.classes - 1)])
        return iter(aims * self.restarts)

    def loss_of(self, context: StepContext, outputs: Tensor) -> Tensor:
        if not context.problem.classes:
            if tuple(context.aim.shape[1:]) != tuple(outputs.shape[1:]):  # masks have no targets
                return context.loss(outputs)
            # In a run without an aim these are the labels, whose NaN would reach the gradient.
            weights = ops.nan_to_num(ops.cast(context.aim, "float32"))
            aimed = context.problem.objective.aimed(outputs, context.y, weights)
            return ops.where(context.settings["aimed"], aimed, context.loss(outputs))
        if self.loss == "dlr":
            return -dlr(outputs, context.aim) if context.targeted else dlr(outputs, context.y)
        aimed = -dlr(outputs, context.aim) if context.targeted else dlr(outputs, context.y, context.aim)
        return ops.where(context.settings["aimed"], aimed, context.loss(outputs))

    def start(self, context: StepContext) -> tuple[Tensor, MethodState]:
        x = context.region.project(context.region.draw_far(context.x0, context.key), context.x0)
        return x, {
            "previous": x,
            "previous_loss": filled(context, math.inf),
            "size": filled(context, 2.0),
            "rises": filled(context, 0, "int32"),
            "halved": filled(context, True, "bool"),  # which skips the stall test in the first window
            "checked_loss": filled(context, -math.inf),
            "top": {"x": x, "gradient": ops.zeros_like(x), "loss": filled(context, -math.inf)},
            "pace": loop.first_pace(context),
        }

    def step(self, context: StepContext, x: Tensor, seen: LossAndGradient, memory: MethodState) -> Step:
        region, here = context.region, {"x": x, "gradient": seen.gradient, "loss": seen.loss}
        top = rows.where(seen.loss > memory["top"]["loss"], here, memory["top"])
        rises = memory["rises"] + ops.cast(seen.loss > memory["previous_loss"], "int32")
        at_end = ops.expand_dims(context.step, 1) == context.settings["ends"]
        window = ops.sum(ops.where(at_end, context.settings["lengths"], 0), axis=1)
        check = window > 0
        stalled = ~memory["halved"] & (top["loss"] <= memory["checked_loss"])
        halve = check & ((4 * rises <= 3 * window) | stalled)
        size = ops.where(halve, memory["size"] / 2, memory["size"])
        here = rows.where(halve, top, here)

        margin = seen.loss
        if context.problem.classes:  # cross-entropy does not pass 0 at the boundary
            margin = ops.where(context.settings["aimed"], margin, context.margin(seen.outputs))
        progress, steps = loop.next_pace(context, memory["pace"], margin), context.settings["steps"]
        hopeless = context.settings["give_up"] & loop.too_slow(context, progress, steps, _PACE_ALLOWANCE)

        x = here["x"]
        ahead = region.project(x + rows.per_row(size, x) * region.ascent(here["gradient"]), context.x0)
        share = rows.per_row(ops.where(context.step == 0, 1.0, 0.75), x)
        ahead = x + share * (ahead - x) + (1 - share) * (x - memory["previous"])
        memory = {
            "previous": x,
            "previous_loss": seen.loss,
            "size": size,
            "rises": ops.where(check, 0, rises),
            "halved": ops.where(check, halve, memory["halved"]),
            "checked_loss": ops.where(check, top["loss"], memory["checked_loss"]),
            "top": top,
            "pace": progress,
        }
        return Step(ahead, memory, hopeless | (context.step + 1 >= steps))
