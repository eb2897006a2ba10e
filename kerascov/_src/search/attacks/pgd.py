"""FGSM (Goodfellow et al.), BIM (Kurakin et al.) and PGD (Madry et al.)."""

from collections.abc import Hashable, Iterator
from typing import Any

from kerascov._src.backend import Tensor
from kerascov._src.core.errors import InputError, one_of, real_number, warn, whole_number
from kerascov._src.problem.threats.base import ThreatModel
from kerascov._src.search.attacks.batch import AttackBatch
from kerascov._src.search.attacks.loop import StepAttack
from kerascov._src.search.attacks.method import LossAndGradient, MethodState, Step, StepContext


class _GradientSteps(StepAttack):
    def __init__(
        self,
        threat: ThreatModel,
        steps: int,
        step_size: float | None,
        random_start: bool,
        restarts: int,
        keep: str,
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
    def keeps_last(self) -> bool:
        return self.keep == "last"

    @property
    def stops_at_success(self) -> bool:
        return self.keep == "first"

    def trace_key(self) -> Hashable:
        return self.random_start

    def settings(self, batch: AttackBatch) -> dict[str, Any]:
        return {"steps": self.steps, "size": float(self._relative_step)}

    def restart_targets(self, batch: AttackBatch) -> Iterator[None]:
        return iter([None] * self.restarts)

    def start(self, context: StepContext) -> tuple[Tensor, MethodState]:
        return context.region.draw(context.x0, context.key) if self.random_start else context.x0, {}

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
        super().__init__(threat, steps, step_size, random_start, restarts, keep)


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
        super().__init__(threat, steps, step_size, False, 1, keep)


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
        super().__init__(threat, 1, None, random_start, 1, "last")
        self._relative_step = 1.0

    def __repr__(self) -> str:
        return f"FGSM(random_start={self.random_start})"
