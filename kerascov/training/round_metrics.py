"""The figures of one round of `harden`."""

import math
from typing import Any

import numpy as np
from keras import tree

from kerascov import coverage
from kerascov.attacks import FGSM
from kerascov.core.cost import Cost
from kerascov.core.errors import NotFinite
from kerascov.evaluation import evaluate
from kerascov.evaluation.cascade import Attacks
from kerascov.evaluation.fol import fol_after_attack, robot_pgd
from kerascov.models import data
from kerascov.models.bound import BoundModel
from kerascov.threats import limits
from kerascov.threats.lp import Threat
from kerascov.training.monitors import collapsed

_REFERENCE_INPUTS = 1000
_STATIC_SEEDS = 1000


def robot_cases(model: Any, x: Any, y: np.ndarray, threat: Threat, seed: int) -> tuple[Any, np.ndarray, Any, Cost]:
    """(x, y, x0, cost): the successes of RobOT's two attacks, FGSM from a random start and PGD."""
    return successes(
        [attack(model, x, y, seed=seed) for attack in (FGSM(threat, random_start=True), robot_pgd(threat))]
    )


def successes(results: list[Any]) -> tuple[Any, np.ndarray, Any, Cost]:
    """(x, y, x0, cost) of the failing cases in attacks' and fuzzers' results."""
    parts = []
    for result in results:
        if getattr(result, "stop_reason", None) == "interrupted":
            raise KeyboardInterrupt
        rows = np.flatnonzero(result.success) if hasattr(result, "success") else slice(None)
        parts.append(data.take((result.x, result.y, result.x0), rows))
    x, y, x0 = data.concatenate(parts)
    return x, y, x0, sum((result.cost for result in results), Cost())


def overlap(train: Any, validation: Any) -> int:
    """How many validation inputs equal a training input."""

    def hashes(x: Any) -> list[int]:
        arrays = tree.flatten(x)
        return [
            hash(tuple(a[i].tobytes() if a.dtype != object else str(a[i]) for a in arrays))
            for i in range(len(arrays[0]))
        ]

    return int(np.isin(hashes(validation), hashes(train)).sum())


class RoundEvaluator:
    """Scores a model on the validation data. The static examples are made once, against `original`."""

    def __init__(
        self, original: Any, train: Any, validation: data.Batch, threat: Threat, attacks: Attacks, seed: int
    ) -> None:
        self._validation, self._threat, self._attacks, self._seed = validation, threat, attacks, seed
        rows = np.random.default_rng(seed).permutation(data.count(train))[:_REFERENCE_INPUTS]
        self._reference = data.take(train, rows)
        x, y = data.take((validation.x, validation.y), slice(_STATIC_SEEDS))
        self._static_x, self._static_y, _, self.cost = robot_cases(
            original, x, y, limits.for_rows(original, x, threat, slice(_STATIC_SEEDS)), seed
        )

    def __call__(self, model: Any) -> tuple[dict[str, Any], bool, list[str], Cost]:
        """(the figures of a `Round`, whether the model has collapsed, doubts about the figures, cost)."""
        x, y = self._validation.x, self._validation.y
        result = evaluate(model, x, y, self._threat, self._attacks, seed=self._seed)
        if result.stop_reason == "interrupted":
            raise KeyboardInterrupt
        try:
            fol, cost = fol_after_attack(model, x, y, self._threat, None, self._seed)
        except NotFinite:  # a gradient may be infinite behind finite outputs, and the evaluation has said so
            fol, cost = np.full(1, np.nan), Cost()
        covered = coverage.measure(model, x, reference=self._reference)
        static = math.nan
        if len(self._static_y):
            static = float(np.mean(BoundModel(model, x).predict(self._static_x) == self._static_y))
        figures = {
            "clean_accuracy": result.clean_accuracy,
            "robust_accuracy": result.robust_accuracy,
            "static_accuracy": static,
            "coverage": dict(covered),
            "fol": fol,
        }
        cost += result.cost + covered.cost + Cost(len(self._static_y) + len(y))
        return figures, collapsed(model, self._validation), result.warnings, cost
