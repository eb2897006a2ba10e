"""The figures of one round of `harden`."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from keras import tree

from kerascov import coverage
from kerascov.core.cost import Cost
from kerascov.core.errors import NotFinite
from kerascov.evaluation.evaluate import evaluate
from kerascov.evaluation.fol import fol_after_attack
from kerascov.evaluation.presets import Attacks
from kerascov.evaluation.sweep import sweep
from kerascov.evaluation.sweep_result import Sweep
from kerascov.models import data
from kerascov.models.bound import BoundModel
from kerascov.runtime.context import RunContext, completed
from kerascov.threats import limits
from kerascov.threats.base import FiniteThreat, ThreatModel
from kerascov.training.cases import failing_cases, robot_attacks
from kerascov.training.monitors import collapsed

_REFERENCE_INPUTS = 1000
_STATIC_SEEDS = 1000
_LEAST_SWEPT, _MOST_SWEPT, _SWEEPS_SHARE = 20, 500, 0.2


@dataclass(frozen=True, eq=False)
class RoundFigures:
    SHOWN: ClassVar = ("clean_accuracy", "robust_accuracy", "static_accuracy", "coverage", "fol", "metrics")

    clean_accuracy: float
    robust_accuracy: float
    static_accuracy: float
    coverage: dict[str, float]
    fol: np.ndarray
    metrics: dict[str, tuple[float, float]]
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


def seen_and_unseen(model: Any, validation: data.Batch, threat: Any, count: int, run: RunContext) -> Sweep | None:
    """A repair that is scored only on the kinds that it trained on flatters itself."""
    if not count or run.stop_reason == "interrupted":
        return None
    rows = np.sort(np.random.default_rng(run.seed).permutation(validation.size)[:count])
    x, y = data.take((validation.x, validation.y), rows)
    return run.absorb(sweep(model, x, y, threat.including_unseen(), seen=threat))


class RoundEvaluator:
    """Scores a model on the validation data. The static examples are made once, against `original`."""

    def __init__(
        self, original: Any, train: Any, validation: data.Batch, threat: ThreatModel, attacks: Attacks, run: RunContext
    ) -> None:
        self._validation, self._threat, self._attacks, self._run = validation, threat, attacks, run
        self._reference = data.take(
            train, np.random.default_rng(run.seed).permutation(data.count(train))[:_REFERENCE_INPUTS]
        )
        seeds = validation.rows(slice(_STATIC_SEEDS))
        attacking = robot_attacks(limits.for_rows(original, seeds.x, threat, slice(_STATIC_SEEDS)))
        self._static = failing_cases(attacking, original, seeds.x, seeds.y, run.seed, run)

    def __call__(self, model: Any) -> RoundFigures:
        (x, y, _), seed, old = self._validation, self._run.seed, self._static
        result = completed(evaluate(model, x, y, self._threat, self._attacks, seed=seed))
        try:
            fol, cost = fol_after_attack(model, x, y, self._threat, None, seed)
        except NotFinite:  # a gradient may be infinite behind finite outputs, and the evaluation has said so
            fol, cost = np.full(1, np.nan), Cost()
        covered = coverage.measure(model, x, reference=self._reference)
        bound, static = BoundModel(model, x), math.nan
        if len(old.y):
            static = float(
                np.mean(~bound.objective.failed(bound.objective.decision(bound.predict_logits(old.x)), old.y))
            )
        cost += result.cost + covered.cost + Cost(len(old.y) + len(y))
        self._run.spend(cost)
        figures = result.clean_accuracy, result.robust_accuracy, static, dict(covered), fol, result.metrics
        return RoundFigures(*figures, collapsed(model, self._validation), result.warnings, cost)
