"""Robust accuracy over a range of budgets."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kerascov.attacks.batch import AttackBatch, attack_batches
from kerascov.core.cost import Cost
from kerascov.core.errors import InputError, one_of
from kerascov.core.results import Result
from kerascov.evaluation import checks as checking
from kerascov.evaluation.cascade import CascadeState, Stage, attacks_for
from kerascov.evaluation.evaluate import accuracy, interval, total_cost
from kerascov.evaluation.slopes import estimated_slopes
from kerascov.models import data
from kerascov.runtime.context import RunContext
from kerascov.runtime.progress import Advance, progress
from kerascov.threats.lp import Threat, check_threat
from kerascov.threats.space import numbers


@dataclass(frozen=True, eq=False, repr=False)
class RobustnessCurve(Result):
    """Robust accuracy at each `eps`, in rising order, with its 95% interval as in `evaluate`."""

    eps: tuple[float, ...]
    robust_accuracy: tuple[float, ...]
    intervals: tuple[tuple[float, float], ...] = field(repr=False)
    undecided: tuple[int, ...]
    clean_accuracy: float
    inputs: int
    threat: Threat
    attacks: str
    warnings: list[str]
    labels: str
    stop_reason: str | None
    cost: Cost

    def to_frame(self) -> Any:
        import pandas as pd

        low, high = zip(*self.intervals, strict=True)
        columns = {
            "robust_accuracy": self.robust_accuracy,
            "low": low,
            "high": high,
            "undecided": self.undecided,
        }
        return pd.DataFrame({"eps": self.eps, **columns})

    def plot(self, ax: Any = None) -> Any:
        """Draw the curve and its interval, and return the figure."""
        from kerascov.plots.robustness import curve

        return curve(self.eps, self.robust_accuracy, self.intervals, self.threat.norm, self.inputs, ax)


def robustness_curve(
    model: Any,
    x: Any,
    y: Any = None,
    threat: Threat | None = None,
    eps: ArrayLike | None = None,
    attacks: str = "standard",
    *,
    batch_size: int | None = None,
    seed: int = 0,
    time_limit: float | None = None,
    verbose: bool = False,
) -> RobustnessCurve:
    """Robust accuracy at several budgets, for little more than the cost of one.

    Failed attacks are the costly ones. Budgets are tried from the largest down and an input that survives
    one survives all smaller ones, so each input meets a failing cascade at most once.

    Args:
        eps: The budgets; by default nine from 0 to twice the threat's. If the threat's budget differs by
            feature, these are for the feature with the largest, and the others are in proportion.
        attacks: "standard" or "quick", as in `evaluate`.
    """
    threat, clock = check_threat(threat), RunContext(time_limit)
    attacks, largest = one_of("attacks", attacks, ("standard", "quick")), float(np.max(threat.eps))
    budgets = np.unique(numbers("eps", np.linspace(0, 2 * largest, 9) if eps is None else eps))
    if budgets[0] < 0 or largest == 0:
        raise InputError("The budgets cannot be negative, and the threat's own must be above 0.")
    threats = [threat.with_eps(threat.eps * (budget / largest)) for budget in budgets]
    stages: list[Stage] = []
    slopes: list[checking.Check] = []
    parts: list[tuple[np.ndarray, ...]] = []
    with progress("Attacking", data.length(x, model), verbose) as advance:
        for batch, labelled in attack_batches(model, x, y, threat, batch_size, seed, clock):
            if not parts:
                labels = "given" if labelled else "predicted"
                determinism, cost = checking.deterministic(batch)
            if not parts or batch.bound.warnings:
                logits = checking.outputs_are_logits(batch)
            cost += batch.clean_cost
            parts.append((~batch.wrong, batch.right, *_descend(batch, threats, attacks, stages, slopes, advance)))

    correct, right, held, undecided, no_gradient, bad_gradient = data.concatenate(parts)
    gradients = checking.gradients_exist(stages, int(no_gradient.sum()), int(bad_gradient.sum()))
    searches = [stage for stage in stages if not stage.attack.startswith("check")]
    results = (determinism, logits, gradients, checking.black_box_is_weaker(searches, held.size), *slopes)
    warnings = [check.message for check in results if check.status == "warn"]
    if clock.stop_reason:
        warnings.append(f"The attacks stopped early ({clock.stop_reason}); undecided inputs do not count as robust.")
    counts = list(zip(held.sum(axis=0).tolist(), undecided.sum(axis=0).tolist(), strict=True))
    return RobustnessCurve(
        eps=tuple(budgets.tolist()),
        robust_accuracy=tuple(accuracy(correct, *columns) for columns in zip(held.T, undecided.T, strict=True)),
        intervals=tuple(interval(*count, len(correct)) for count in counts),
        undecided=tuple(count[1] for count in counts),
        clean_accuracy=float(right.mean()),
        inputs=len(correct),
        threat=threat,
        attacks=attacks,
        warnings=warnings,
        labels=labels,
        stop_reason=clock.stop_reason,
        cost=total_cost(stages, cost, clock),
    )


def _descend(
    batch: AttackBatch,
    threats: list[Threat],
    attacks: str,
    stages: list[Stage],
    slopes: list[checking.Check],
    advance: Advance,
) -> tuple[np.ndarray, ...]:
    """(held, undecided), each (inputs, budgets), and which inputs had no gradient, or a bad one.

    Adds to `stages`, and once to `slopes`.
    """
    held, undecided = np.zeros((len(batch), len(threats))), np.zeros((len(batch), len(threats)), bool)
    # A random model's share of right passes at one budget says little about another, so it is attacked at each.
    random = batch.samples > 1
    open_, (no_gradient, bad_gradient), finding = ~batch.wrong | random, np.zeros((2, len(batch)), bool), None
    for column, threat in reversed(list(enumerate(threats))):
        rows = np.flatnonzero(open_)
        if not np.any(threat.eps):
            held[rows, column] = batch.right[rows]
            rows = rows[:0]
        elif finding is not None and len(rows) and not random:
            # A finding that also lies in this smaller ball settles the input here too.
            size = np.asarray(batch.region(threat).size(finding[rows] - batch.x0[rows]))
            rows = rows[(size > 1) | undecided[rows, column + 1]]
        if len(rows):
            state = CascadeState(batch.take(rows))
            stages += state.cascade(attacks_for(attacks, threat, batch))
            if attacks == "quick" and not slopes:
                check, more = estimated_slopes(state, threat)
                stages += more
                slopes += [check] * len(more)
            finding = batch.x0.copy() if finding is None else finding
            finding[rows], no_gradient[rows] = state.x, no_gradient[rows] | state.no_gradient
            bad_gradient[rows] |= state.bad_gradient
            shares, cost = state.held()
            stages.append(Stage("check: fresh passes", False, cost=cost))
            held[rows, : column + 1] = shares[:, None]
            undecided[rows[state.undecided], column] = True
            open_[rows[state.robust]] = random
        advance(len(batch) / len(threats))
    return held, undecided, no_gradient, bad_gradient
