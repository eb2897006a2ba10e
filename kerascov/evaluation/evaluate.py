"""`evaluate`: clean and robust accuracy, with the evidence."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import special

from kerascov.attacks import Attack
from kerascov.core.cost import Cost
from kerascov.core.errors import whole_number
from kerascov.core.results import Result
from kerascov.distributed import check_ray
from kerascov.evaluation import checks as checking
from kerascov.evaluation.cascade import Attacks, Stage, check_attacks
from kerascov.evaluation.evaluator import Evaluator
from kerascov.evaluation.slopes import estimated_slopes
from kerascov.models import data
from kerascov.runtime.context import RunContext
from kerascov.runtime.progress import progress
from kerascov.threats.lp import Threat, check_threat


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Result):
    """A model under fresh attack.

    Attributes:
        robust_accuracy: The share of all inputs that are classified correctly and survive every attack. It is NaN
            if the attacks decided no input. For a random model, both accuracies are means over fresh passes.
        interval: Its 95% Clopper-Pearson interval. The upper end counts undecided inputs as robust.
        undecided: How many unbroken inputs were cut short or had no gradient. They do not count as robust.
        per_class: Robust accuracy by true class, for the classes present.
        x, x0, y: The worst case of each input, its clean form and its class. Of a dataset, only the
            first `keep` failures; `indices` says which.
        correct, robust: For every input.
        stages: Each attack's contribution; see `to_frame()`.
        warnings: Reasons to doubt the figure, each with its cause and remedy; `checks` has the details.
        labels: "given", or "predicted" if the model's clean predictions stood in.
        stop_reason: None, "time_limit" or "interrupted".
    """

    clean_accuracy: float
    robust_accuracy: float
    interval: tuple[float, float]
    inputs: int
    undecided: int
    threat: Threat
    per_class: dict[int, float]
    x: Any = field(repr=False)
    x0: Any = field(repr=False)
    y: np.ndarray = field(repr=False)
    indices: np.ndarray = field(repr=False)
    correct: np.ndarray = field(repr=False)
    robust: np.ndarray = field(repr=False)
    stages: tuple[Stage, ...] = field(repr=False)
    checks: tuple[checking.Check, ...] = field(repr=False)
    warnings: list[str]
    labels: str
    stop_reason: str | None
    cost: Cost
    _held: np.ndarray = field(default_factory=lambda: np.zeros(0), repr=False)  # `CascadeState.held` for every input
    _open: np.ndarray = field(default_factory=lambda: np.zeros(0, bool), repr=False)  # the undecided inputs

    def _with(self, robust: np.ndarray, held: np.ndarray, undecided: np.ndarray, **changes: Any) -> "Evaluation":
        """After further attacks on arrays, with every figure that follows from them."""
        classes = self.y if self.per_class else None
        return dataclasses.replace(self, robust=robust, **_figures(self.correct, held, undecided, classes), **changes)

    def to_frame(self) -> Any:
        """One row per attack."""
        import pandas as pd

        rows = [(s.attack, s.attacked, s.broken, s.cost.forward, s.cost.backward, s.cost.seconds) for s in self.stages]
        return pd.DataFrame(rows, columns=["attack", "attacked", "broken", "forward", "backward", "seconds"])


def accuracy(correct: np.ndarray, held: np.ndarray, undecided: np.ndarray) -> float:
    """Robust accuracy, unless every input that needed an attack is undecided."""
    return math.nan if undecided.any() and not (correct & ~undecided).any() else float(held.mean())


def _figures(correct: np.ndarray, held: np.ndarray, undecided: np.ndarray, classes: Any) -> dict[str, Any]:
    groups = {} if classes is None else {int(c): classes == c for c in np.unique(classes)}
    return {
        "robust_accuracy": accuracy(correct, held, undecided),
        "interval": interval(held.sum(), int(undecided.sum()), len(held)),
        "undecided": int(undecided.sum()),
        "per_class": {c: accuracy(correct[rows], held[rows], undecided[rows]) for c, rows in groups.items()},
        "_held": held,
        "_open": undecided,
    }


def interval(robust: float, undecided: int, inputs: int) -> tuple[float, float]:
    most = robust + undecided
    low = special.betaincinv(robust, inputs - robust + 1, 0.025) if robust else 0.0
    high = special.betaincinv(most + 1, inputs - most, 0.975) if most < inputs else 1.0
    return float(low), float(high)


def evaluate(
    model: Any,
    x: Any,
    y: Any = None,
    threat: Threat | None = None,
    attacks: Attacks = None,
    *,
    checks: bool | None = None,
    keep: int = 100,
    batch_size: int | None = None,
    seed: int = 0,
    time_limit: float | None = None,
    ray: str | None = None,
    verbose: bool = False,
) -> Evaluation:
    """Attack a model afresh, and report the worst case for each input.

    Each attack runs only on the inputs that are still standing, and leaves an input at its first success.

    Args:
        attacks: "standard" (the default: PGD, APGD, targeted APGD, then Square or random search),
            "quick" (40 APGD steps in all, and a search where there is no gradient), or a list
            of attacks built with the same threat.
        checks: Whether to run the gradient-masking checks that cost attacks of their own. By default
            they run with the standard attacks, and one short search runs with the quick ones. The others always run.
        keep: For a dataset, how many failures to return.
        time_limit: Seconds after which the remaining inputs are left undecided. Ctrl-C does the same.
        ray: "local", or the address of a Ray cluster to share the inputs over.
    """
    threat, attacks, clock = check_threat(threat), check_attacks(attacks), RunContext(time_limit)
    room = whole_number("keep", keep, 0) if data.is_stream(x) else None
    probe = attacks in (None, "standard") if checks is None else checks
    stages: list[Stage] = []
    flags: list[tuple[np.ndarray, ...]] = []
    kept, other, extra = [], Cost(), []
    probed = [checking.Check(name, "skipped", "Pass checks=True.") for name in checking.PROBES]
    logits: Any = None
    slopes: checking.Check | None = None
    with progress("Attacking", data.length(x, model), verbose) as advance:
        evaluator = Evaluator(model, threat, attacks, batch_size, whole_number("seed", seed, 0), clock)
        for state, done in evaluator.on_ray(ray, x, y, advance) if check_ray(ray) else evaluator.here(x, y, advance):
            batch, bound = state.batch, state.batch.bound
            stages = [a + b for a, b in zip(stages, done, strict=True)] if flags else done
            if probe and all(check.status == "skipped" for check in probed):
                probed, more = checking.probes(state, threat)
                extra += more
            if attacks == "quick" and checks is not False and (slopes is None or slopes.status == "skipped"):
                slopes, more = estimated_slopes(state, threat)
                extra += more
            if logits is None or bound.warnings:
                logits = checking.outputs_are_logits(batch)
            classes = batch.y if bound.classes else np.zeros(len(batch), int)
            held, cost = state.held()
            other += cost + batch.clean_cost
            states = (state.robust, held, state.undecided, state.no_gradient, state.bad_gradient)
            flags.append((classes, ~batch.wrong, batch.right, *states))
            rows = np.arange(len(batch)) if room is None else np.flatnonzero(state.broken)[:room]
            room = None if room is None else room - len(rows)
            part = batch.take(rows)
            worst, clean = (bound.join(values, part.other_inputs) for values in (state.x[rows], part.x0))
            kept.append((worst, clean, part.y, part.indices))

    classes, correct, right, robust, held, undecided, no_gradient, bad_gradient = data.concatenate(flags)
    gradients = checking.gradients_exist(stages, int(no_gradient.sum()), int(bad_gradient.sum()))
    searched = checking.black_box_is_weaker(stages, len(robust))
    results = (
        *evaluator.checks,
        logits,
        gradients,
        searched if searched.status == "warn" else slopes or searched,
        *probed,
    )
    warnings = [check.message for check in results if check.status == "warn"]
    if clock.stop_reason and undecided.any():
        warnings.append(
            f"The attacks stopped early ({clock.stop_reason}), and {undecided.sum()} undecided inputs do not count "
            "as robust. Allow more time, or evaluate fewer inputs."
        )
    worst, clean, y, indices = data.concatenate(kept)
    return Evaluation(
        clean_accuracy=float(right.mean()),
        **_figures(correct, held, undecided, classes if bound.classes else None),
        inputs=len(robust),
        threat=threat,
        x=worst,
        x0=clean,
        y=y,
        indices=indices,
        correct=correct,
        robust=robust,
        stages=(*_that_ran(stages, evaluator.chosen, clock), *(s for s in extra if s.attacked or s.cost.passes)),
        checks=results,
        warnings=warnings,
        labels=evaluator.labels,
        stop_reason=clock.stop_reason,
        cost=total_cost([*stages, *extra], evaluator.cost + other, clock),
    )


def _that_ran(stages: list[Stage], attacks: list[Attack], clock: RunContext) -> list[Stage]:
    """An attack that no input was left for keeps its row, with 0 attacked. One that was never started has none."""
    return [
        stage
        for stage, attack in zip(stages, attacks, strict=True)
        if stage.attacked or not (clock.stop_reason or attack._only_without_gradient)
    ]


def total_cost(stages: list[Stage], other: Cost, clock: RunContext) -> Cost:
    passes = sum((stage.cost for stage in stages), other)
    return Cost(passes.forward, passes.backward, clock.seconds)
