"""FOL-Fuzz (Wang et al., "RobOT: Robustness-Oriented Testing for Deep Learning Systems")."""

import numpy as np
from keras import ops

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.core import rows
from kerascov._src.core.errors import InputError, one_of, real_number, whole_number
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.search.fuzzing.base import Fuzzer
from kerascov._src.search.fuzzing.context import FuzzContext, Rows, SeedState, Strategy, indices
from kerascov._src.search.fuzzing.gradient import GradientStrategy

_CONVERGED = 1e-18
_STEP_SIZES = {"budget": 0.5, "gradient": 0.1}


class FOLFuzz(Fuzzer):
    """RobOT's fuzzer (Wang et al.), which is guided by the first-order loss (FOL) in place of coverage.

    It climbs Σ p(rivals) − p(y) + weight × FOL, and queues the inputs whose FOL sets a record for their seed. FOL is
    the L2 norm of the loss gradient, so each step takes a second derivative of the model. As in the paper, a
    misclassified candidate is a finding only if it sets such a record, or its FOL is about 0.

    Args:
        threat: By default, an L2 ball of half the seed's norm, which can change an image's meaning.
        step_rule: "budget" moves `step_size` × eps in the direction of steepest ascent under the threat's norm.
            "gradient" adds `step_size` × the raw gradient as the paper does, which hardly moves a confident seed.
            Either is scaled by a random factor from 0.5 to 1.5.
        step_size: By default 0.5 for "budget" and 0.1 for "gradient".
        steps: How many steps to take from each input that comes off the queue.
        max_pops: The most inputs taken off one seed's queue.
        top_classes: How many classes are in the objective, the seed's own included.
        weight: The weight of FOL in the objective.

    Example:
        ```python
        findings = kc.fuzzing.FOLFuzz(threat)(model, x, y, budget=500)
        ```
    """

    _relative_limit = 0.5
    uses_gradients = True

    def __init__(
        self,
        threat: Threat | None = None,
        *,
        step_rule: str = "budget",
        step_size: float | None = None,
        steps: int = 3,
        max_pops: int = 50,
        top_classes: int = 5,
        weight: float = 1.0,
        space: InputSpace | None = None,
    ) -> None:
        super().__init__(threat, space=space)
        self.step_rule = one_of("step_rule", step_rule, _STEP_SIZES)
        self.step_size = _STEP_SIZES[step_rule] if step_size is None else real_number("step_size", step_size, 0)
        self.steps = whole_number("steps", steps)
        self.max_pops = whole_number("max_pops", max_pops)
        self.top_classes = whole_number("top_classes", top_classes)
        self.weight = real_number("weight", weight)

    def strategy(self, context: FuzzContext) -> Strategy:
        return _FOLStrategy(context, self)


def scores(problem: Problem, x: Tensor, given: Rows, unit: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(outputs, FOL, the gradient that it is the length of)."""

    def scaled(x: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        logits = problem.logits(x, given["other_inputs"])
        function, factor = problem.objective.first_order(logits, given["y"])
        return problem.loss_scale * function, (problem.objective.decision(logits), factor)

    _, (outputs, factor), gradient = backend.value_and_grad(scaled, x)
    gradient = gradient * (unit / problem.loss_scale)
    return outputs, factor * ops.sqrt(rows.total(gradient * gradient) + 1e-24), gradient


class _FOLStrategy(GradientStrategy):
    choosy = True
    # Differentiating the gradient runs through the network once more in each direction.
    step_passes, look_passes = (2, 2), (1, 1)

    def __init__(self, context: FuzzContext, fuzzer: FOLFuzz) -> None:
        super().__init__(context, fuzzer.steps, ("fol", fuzzer.step_rule), {"weight": fuzzer.weight}, {"fol": ()})
        self._fuzzer = fuzzer

    def look(self, given: Rows, shared: Rows) -> Rows:
        logits, fol, _ = scores(self.context.problem, given["x"], given, shared["unit"])
        return {"logits": logits, "fol": fol}

    def step(self, given: Rows, shared: Rows) -> Rows:
        context, x, unit = self.context, given["x"], shared["unit"]

        def objective(x: Tensor) -> tuple[Tensor, Rows]:
            logits, fol, slope = scores(context.problem, x, given, unit)
            rivals = rows.total(ops.softmax(logits) * given["rivals"]) if context.problem.classes else 0.0
            value = rivals + context.problem.objective.doubt(logits, given["y"]) + shared["weight"] * fol
            return context.problem.loss_scale * value, {"logits": logits, "fol": fol, "slope": slope}

        try:
            with backend.without_cudnn(context.problem.model):
                _, seen, gradient = backend.value_and_grad(objective, x)
        except (LookupError, NotImplementedError) as error:
            raise InputError(
                f"FOLFuzz needs the model's second derivative, which it does not have ({error}). "
                "If a recurrent layer is the cause, give it use_cudnn=False. DLFuzz and ADAPT need only the first."
            ) from error
        slope = seen.pop("slope")
        if context.problem.loss_scale > 1:  # a second derivative may overflow 16 bits, and the first then leads
            gradient = rows.where(ops.isfinite(rows.total(gradient)), gradient, slope)
        if self._fuzzer.step_rule == "budget":
            move = context.ball(given, shared).ascent(gradient)
        else:
            move = unit * unit * gradient / context.problem.loss_scale
        return {**seen, "next": context.confine(x + rows.per_row(given["stride"], x) * move, given, shared)}

    def open(self, active: list[SeedState]) -> None:
        super().open(active)
        for seed in active:
            seed.state.update(best=0.0, pops=0)

    def after_pop(self, active: list[SeedState]) -> None:
        for seed in active:
            seed.state["pops"] += 1
            seed.done = not seed.state["queue"] or seed.state["pops"] == self._fuzzer.max_pops

    def aim(self, active: list[SeedState], popped: list[Rows]) -> Rows:
        logits = np.stack([entry["logits"] for entry in popped])
        y, rivals = self.context.y[indices(active)], self.context.problem.objective.rivals
        return {"rivals": rivals(logits, y, self._fuzzer.top_classes - 1)}

    def stride(self, seed: SeedState, steps: int) -> np.ndarray:
        return self._fuzzer.step_size * (0.5 + seed.rng.random(steps))

    def promising(self, active: list[SeedState], seen: Rows, wrong: np.ndarray) -> np.ndarray:
        best = np.array([seed.state["best"] for seed in active])
        for seed, value in zip(active, np.maximum(best, seen["fol"]).tolist(), strict=True):
            seed.state["best"] = value
        return (seen["fol"] > best) | (seen["fol"] < _CONVERGED)
