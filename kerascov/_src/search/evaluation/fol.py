"""RobOT's view of robustness: the first-order loss left at a model's own adversarial examples."""

from typing import Any

import numpy as np

from kerascov._src.core.context import completed
from kerascov._src.core.cost import Cost
from kerascov._src.measure.selection.scores import fol
from kerascov._src.problem import data
from kerascov._src.problem.checks import is_black_box
from kerascov._src.problem.threats import limits
from kerascov._src.problem.threats.base import ThreatModel
from kerascov._src.search.attacks.pgd import PGD

_INPUTS = 256


def fol_after_attack(
    model: Any, x: Any, y: Any, threat: ThreatModel, batch_size: int | None, seed: int
) -> tuple[np.ndarray, Cost]:
    """FOL after RobOT's PGD on the first 256 inputs. Smaller is flatter. A threat without gradients has NaN."""
    if not threat.follows_gradients or is_black_box(model):
        return np.full(1, np.nan), Cost()
    sample = next(data.batches(model, x, y, _INPUTS))
    threat = limits.for_rows(model, sample.x, threat, slice(sample.size))
    found = completed(robot_pgd(threat)(model, sample.x, sample.y, batch_size=batch_size, seed=seed))
    values = fol(model, found.x, found.y, threat, x0=found.x0, batch_size=batch_size)
    return values, found.cost + Cost(len(values), len(values))


def robot_pgd(threat: ThreatModel) -> PGD:
    """10 steps of a sixth of the budget."""
    return PGD(threat, 10, threat.budget / 6, keep="last")
