"""Robust accuracy over a range of budgets."""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kerascov._src.core.context import Advance, Cost, RunContext, ignore
from kerascov._src.core.errors import InputError, one_of
from kerascov._src.core.results import Result, frame_of
from kerascov._src.core.statistics import clopper_pearson
from kerascov._src.problem import data
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.base import check_threat
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.threats.space import numbers
from kerascov._src.search.attacks import fmn
from kerascov._src.search.attacks.base import AttackBatch, attack_batch
from kerascov._src.search.attacks.cascade import CascadeState, Outcome
from kerascov._src.search.evaluation.checks import SURVIVORS
from kerascov._src.search.evaluation.evaluate import Evaluator, accuracy, interval


@dataclass(frozen=True, eq=False, repr=False)
class RobustnessCurve(Result):
    """Robust accuracy over a range of budgets.

    Attributes:
        eps: The budgets, in rising order.
        robust_accuracy: At each budget.
        intervals: The 95% interval at each budget.
        undecided: At each budget, how many unbroken inputs were cut short, or gave the attacks nothing to follow.
        attacks: The attacks that were asked for.
        breaking_point: With `attacks="fmn"`, the smallest change that undoes half of the right answers. It is
            infinite if fewer broke at any size, and NaN if it was not measured.
    """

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
    breaking_point: float = math.nan

    def to_frame(self) -> Any:
        low, high = zip(*self.intervals, strict=True)
        columns = {"eps": self.eps, "robust_accuracy": self.robust_accuracy, "low": low, "high": high}
        return frame_of(columns | {"undecided": self.undecided}, None)

    def plot(self, ax: Any = None) -> Any:
        """Draw the curve and its interval, and return the figure."""
        from kerascov._src.core.plots import curve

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
        attacks: "standard" or "quick", as in `evaluate`. For a classifier, "fmn" finds each input's smallest change
            with `kc.attacks.FMN`. One run of it gives every budget and the breaking point.

    Returns:
        A `RobustnessCurve`, which has `to_frame()` and `plot()`.

    Example:
        ```python
        curve = kc.robustness_curve(model, x, y, threat, attacks="fmn")
        curve.breaking_point, curve.to_frame()
        ```
    """
    threat, run = check_threat(threat, Threat, "A curve over budgets"), RunContext(time_limit, seed, verbose)
    attacks = one_of("attacks", attacks, ("standard", "quick", "fmn"))
    budgets = np.unique(numbers("eps", np.linspace(0, 2 * threat.budget, 9) if eps is None else eps))
    if budgets[0] < 0 or threat.budget == 0:
        raise InputError("The budgets cannot be negative, and the threat's own must be above 0.")
    problem = Problem(model, x, y, threat, batch_size=batch_size)
    threat = problem.settled(threat)
    with run.progress("Attacking", problem.source.length) as advance:
        batches = (attack_batch(problem, chunk, run) for chunk in problem.chunks())
        if attacks != "fmn":
            return curve_of(batches, threat, budgets, attacks, advance)
        attack, checker, parts = fmn.UnboundedFMN(threat), Evaluator(problem, run), []
        for batch in batches:
            parts.append((nearest_failures(attack, batch, advance)[0], ~batch.wrong))
            if len(rows := batch.some(parts[-1][0] > threat.budget, SURVIVORS)):
                checker.attack(state := CascadeState(batch.take(rows)), "quick", metrics=False)
                checker.check(state, slopes=True, basics=False)
        distances, correct = data.concatenate(parts)
        distances[correct & checker.is_misled] = np.nan
        return curve_from(distances, correct, threat, budgets, batch)


def nearest_failures(attack: fmn.FMN, batch: AttackBatch, advance: Advance = ignore) -> tuple[np.ndarray, np.ndarray]:
    """(distances, points). A search that was cut short has no distance, since what it has is too large."""
    attack.check(batch)
    found = attack.attack_batch(dataclasses.replace(batch, stop_early=False), advance)
    batch.run.spend(found.cost)
    distances = fmn.distances(attack, batch, found)
    return np.where(batch.wrong, 0, np.nan if batch.run.stop_reason else distances), found.x


def curve_from(
    distances: np.ndarray, correct: np.ndarray, threat: Threat, budgets: np.ndarray, batch: AttackBatch
) -> RobustnessCurve:
    """From each input's smallest change. `batch` is any of those attacked."""
    count, unknown, run = len(distances), int(np.isnan(distances).sum()), batch.run
    held = [int((distances > budget).sum()) for budget in budgets]
    why = f"stopped early ({run.stop_reason})" if run.stop_reason else "got no sound gradient"
    measured = not unknown or unknown < correct.sum()
    return RobustnessCurve(
        eps=tuple(budgets.tolist()),
        robust_accuracy=tuple(one / count if measured else math.nan for one in held),
        intervals=tuple(clopper_pearson(one, count, unknown) for one in held),
        undecided=(unknown,) * len(held),
        clean_accuracy=float(correct.mean()),
        inputs=count,
        threat=threat,
        attacks="fmn",
        warnings=[f"FMN {why} for {unknown:,} inputs, which do not count as robust."] if unknown else [],
        labels="given" if batch.labelled else "predicted",
        stop_reason=run.stop_reason,
        cost=run.cost,
        breaking_point=fmn.breaking_point(distances[correct]),
    )


def curve_of(
    batches: Iterable[AttackBatch], threat: Threat, budgets: np.ndarray, attacks: str, advance: Advance = ignore
) -> RobustnessCurve:
    evaluators: list[Evaluator] = []
    parts = []
    for batch in batches:
        threats = (threat.with_eps(threat.eps * (budget / threat.budget)) for budget in budgets)
        evaluators = evaluators or [Evaluator(batch.problem, batch.run, one) for one in threats]
        parts.append(_descend(batch, evaluators, attacks, advance))
    outcomes, run = data.concatenate(parts), batch.run
    checks = [check for one, outcome in zip(evaluators, outcomes, strict=True) for check in one.checks(outcome)]
    warnings = list({check.name: check.message for check in checks if check.status == "warn"}.values())
    warnings = warnings or max(map(Evaluator.warnings, evaluators, outcomes), key=len)
    if run.stop_reason:
        warnings.append(f"The attacks stopped early ({run.stop_reason}); undecided inputs do not count as robust.")
    return RobustnessCurve(
        eps=tuple(budgets.tolist()),
        robust_accuracy=tuple(map(accuracy, outcomes)),
        intervals=tuple(map(interval, outcomes)),
        undecided=tuple(int(outcome.undecided.sum()) for outcome in outcomes),
        clean_accuracy=float(outcomes[0].right.mean()),
        inputs=len(outcomes[0].right),
        threat=threat,
        attacks=attacks,
        warnings=warnings,
        labels="given" if batch.labelled else "predicted",
        stop_reason=run.stop_reason,
        cost=run.cost,
    )


def _descend(batch: AttackBatch, evaluators: list[Evaluator], attacks: str, advance: Advance) -> list[Outcome]:
    """The outcome at each evaluator's budget."""
    outcomes: list[Outcome] = []
    larger, slopes = None, attacks == "quick"
    for evaluator in reversed(evaluators):
        state, rows = CascadeState(batch), np.flatnonzero(~batch.wrong)
        # A random model's share of right passes at one budget says little about another, so it is attacked at each.
        if larger is not None and batch.samples == 1:
            # A survivor of a larger ball survives this one, and a finding that lies in this one too settles it here.
            inside = np.asarray(batch.problem.region(evaluator.threat).extent(larger.record.x, batch.x0)) <= 1
            found = larger.record.broken & inside & (evaluator.threat.budget > 0)
            data.put(state.record, found, data.take(larger.record, found))
            rows = np.flatnonzero(~state.record.broken & ~larger.robust)
        if len(rows) and evaluator.threat.budget:
            part = CascadeState(batch.take(rows))
            evaluator.attack(part, attacks, metrics=False)
            evaluator.check(part, slopes, basics=False)
            data.put(state.record, rows, part.record)
            slopes = slopes and not part.robust.any()
        if larger is None:
            evaluator.check(state)
        outcomes.insert(0, state.outcome(metrics=False))
        larger = state
        advance(len(batch) / len(evaluators))
    return outcomes
