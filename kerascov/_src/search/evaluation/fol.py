"""RobOT's view of robustness: the first-order loss left at a model's own adversarial examples."""

import numpy as np

from kerascov._src.core.context import RunContext
from kerascov._src.core.cost import Cost
from kerascov._src.measure.selection.scores import fol_of
from kerascov._src.problem.data import Batch
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.base import ThreatModel
from kerascov._src.search.attacks.pgd import PGD

FOL_INPUTS = 256


def fol_after_attack(problem: Problem, batch: Batch, run: RunContext) -> np.ndarray:
    """FOL after RobOT's PGD on the first 256 inputs. Smaller is flatter. A threat without gradients has NaN."""
    if not (problem.threat and problem.threat.follows_gradients and problem.has_gradients):
        return np.full(1, np.nan)
    batch = batch.take(slice(FOL_INPUTS))
    found = robot_pgd(problem.threat).attack_all(problem, [batch], run)
    run.spend(Cost(batch.size, batch.size))
    return fol_of(problem, batch._replace(y=found.y), found.x)


def robot_pgd(threat: ThreatModel) -> PGD:
    """10 steps of a sixth of the budget."""
    return PGD(threat, 10, threat.budget / 6, keep="last")
