"""The figures of one round of `harden`."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import tree

from kerascov._src.core.classes import class_means, gmean, in_turns
from kerascov._src.core.context import RunContext
from kerascov._src.core.cost import Cost
from kerascov._src.core.errors import NotFinite
from kerascov._src.measure.coverage.tracker import measure
from kerascov._src.problem import data
from kerascov._src.problem.data import Batch
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.base import FiniteThreat, ThreatModel, check_threat
from kerascov._src.search.evaluation.evaluate import Evaluation, class_metrics, evaluated
from kerascov._src.search.evaluation.fol import fol_after_attack
from kerascov._src.search.evaluation.presets import Attacks
from kerascov._src.search.evaluation.sweep import seen_kinds, swept
from kerascov._src.search.evaluation.sweep_result import Sweep
from kerascov._src.train.balance import fallen_classes
from kerascov._src.train.cases import failing_cases, robot_attacks
from kerascov._src.train.monitors import is_one_answer

_REFERENCE_INPUTS = 1000
_STATIC_SEEDS = 1000
# Attacking one input costs about as much as training on 15, and should take a tenth of a round.
_LEAST_ATTACKED, _EXAMPLES_PER_ATTACKED = 500, 150
_LEAST_SWEPT, _MOST_SWEPT, _SWEEPS_SHARE = 20, 500, 0.2


@dataclass(frozen=True, eq=False)
class RoundFigures:
    shown: dict[str, Any]  # fields of a `Round`
    collapsed: bool
    warnings: list[str]
    cost: Cost


def overlap(train: Any, validation: Any) -> int:
    """How many validation inputs equal a training input."""

    def hashes(x: Any) -> list[int]:
        arrays = tree.flatten(x)
        return [
            hash(tuple(a[i].tobytes() if a.dtype != object else str(a[i]) for a in arrays))
            for i in range(len(arrays[0]))
        ]

    return int(np.isin(hashes(validation), hashes(train)).sum())


def inputs_to_sweep(threat: ThreatModel, run: RunContext, max_passes: float) -> int:
    """As many as let the two sweeps fit their share of the budget, at the speed of the run so far."""
    if not (isinstance(threat, FiniteThreat) and threat.averaged):
        return 0
    passes = min(max_passes, run.limit * run.cost.passes / run.cost.seconds)
    count = int(min(_MOST_SWEPT, _SWEEPS_SHARE * passes / 2 / (1 + len(threat.including_unseen().variations))))
    return count if count >= _LEAST_SWEPT else 0


def seen_and_unseen(problem: Problem, validation: Batch, count: int, run: RunContext) -> Sweep | None:
    """A repair that is scored only on the kinds that it trained on flatters itself."""
    if not count or run.stop_reason == "interrupted":
        return None
    seen: Any = problem.threat
    some = validation.take(np.sort(np.random.default_rng(run.seed).permutation(validation.size)[:count]))
    wider = Problem(problem.spec, some.x, some.y, seen.including_unseen())
    return run.absorb(swept(wider, map(wider.checked, wider.source.shuffled()), RunContext(), seen_kinds(seen, seen)))


def sampled_rows(groups: np.ndarray, most: int, seed: int) -> np.ndarray:
    """At most so many random rows, in order, with as many of each group as can be."""
    order = np.random.default_rng(seed).permutation(len(groups))
    return np.sort(order[in_turns(groups[order])][:most])


def inputs_to_attack(examples_per_round: int) -> int:
    return max(_LEAST_ATTACKED, examples_per_round // _EXAMPLES_PER_ATTACKED)


class RoundEvaluator:
    """Scores the problem's model, as it is now, on the validation data, of which it attacks `most`.

    Attributes:
        right: Which validation inputs the model got right at the start, when the static examples were made too.
    """

    def __init__(
        self,
        problem: Problem,
        train: Any,
        validation: Batch,
        attacks: Attacks,
        most: int,
        max_class_drop: float,
        run: RunContext,
        certify: bool = False,
    ) -> None:
        self._problem, self._validation, self._attacks, self._run = problem, validation, attacks, run
        self._max_class_drop, self._method = max_class_drop, "ibp" if certify else None
        rows = np.random.default_rng(run.seed).permutation(data.count(train))[:_REFERENCE_INPUTS]
        self._reference = data.take(train, rows)
        rows = sampled_rows(problem.objective.groups(validation.y), most, run.seed)
        self._sample = validation.take(rows).renumbered()
        attacking = robot_attacks(check_threat(problem.threat))
        self._static = failing_cases(attacking, problem, self._sample.take(slice(_STATIC_SEEDS)), run.seed, run)
        self.right = problem.is_right(validation)
        run.spend(Cost(validation.size))

    def __call__(self) -> RoundFigures:
        problem, sample, old, every = self._problem, self._sample, self._static, self._validation
        objective, own = problem.objective, RunContext(None, self._run.seed, partial=False)
        result = evaluated(problem, sample.split(), own, self._attacks, self._method)
        try:
            fol = fol_after_attack(problem, sample, own)
        except NotFinite:  # a gradient may be infinite behind finite outputs, and the evaluation has said so
            fol = np.full(1, np.nan)
        covered, static = measure(problem.spec, sample.x, reference=self._reference), math.nan
        if len(old.y):
            static = float(np.mean(~objective.failed(objective.decision(problem.predict_logits(old.x)), old.y)))
        outputs = problem.usual_outputs(every.x)
        right = ~objective.failed(outputs, every.y)
        own.spend(covered.cost + Cost(len(old.y) + every.size))
        self._run.spend(cost := own.cost)
        shown = {"static_accuracy": static, "coverage": dict(covered), "fol": fol, "attacked": sample.size}
        shown |= _accuracies(result, right, every.y)
        if result.certified is not None:
            shown |= _certified(result, every.y)
        if problem.classes:
            shown["fallen_classes"] = fallen_classes(self.right, right, every.y, self._max_class_drop)
        return RoundFigures(shown, is_one_answer(problem.objective.predicted(outputs), every.y), result.warnings, cost)


def _certified(result: Evaluation, labels: np.ndarray) -> dict[str, Any]:
    if not result.per_class:
        return {"certified_accuracy": result.certified_accuracy}
    proved, tried = np.bincount(result.y, result.certified), np.bincount(result.y)
    shares = np.bincount(labels)[: len(tried)] * (tried > 0)
    return {
        "certified_accuracy": float(np.average(proved / np.maximum(tried, 1), weights=shares)),
        "robust_gmean": gmean(proved, tried),
    }


def _accuracies(result: Evaluation, right: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    """Of all the validation inputs. Those not attacked are taken to hold as often as the attacked of their class."""
    figures = {name: getattr(result, name) for name in ("clean_accuracy", "robust_accuracy", "metrics", "per_output")}
    is_sample, classes = result.inputs < len(labels), list(result.per_class)
    holding = result.robust_accuracy / (result.clean_accuracy or 1)
    if is_sample:
        figures |= {"clean_accuracy": float(right.mean()), "robust_accuracy": float(right.mean() * holding)}
    if not classes:
        return figures
    clean, robust = (np.array(list(one.values())) for one in (result.clean_per_class, result.per_class))
    attacked = np.bincount(result.y)[classes]
    score = gmean(np.nan_to_num(robust) * attacked, attacked)
    if is_sample:
        held = np.divide(robust, clean, out=np.full(len(classes), holding), where=clean > 0)
        clean = class_means(right, labels)[classes]
        robust, counts = clean * held, np.bincount(labels)[classes]
        figures["robust_accuracy"] = float(right.mean() * (robust @ counts) / (clean @ counts or 1))
    return figures | {
        "metrics": class_metrics(clean.tolist(), robust.tolist()),
        "per_class": dict(zip(classes, zip(clean.tolist(), robust.tolist(), strict=True), strict=True)),
        "robust_gmean": score,
    }
