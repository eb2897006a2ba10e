"""RobOT's view of robustness: the first-order loss left at a model's own adversarial examples."""

from typing import Any

import numpy as np

from kerascov.attacks import PGD
from kerascov.core.cost import Cost
from kerascov.models import data
from kerascov.selection import fol
from kerascov.threats import limits
from kerascov.threats.lp import Threat

_INPUTS = 256


def fol_after_attack(
    model: Any, x: Any, y: Any, threat: Threat, batch_size: int | None, seed: int
) -> tuple[np.ndarray, Cost]:
    """FOL after RobOT's PGD (10 steps of eps / 6) on the first 256 inputs. Smaller is flatter."""
    sample = next(data.batches(model, x, y, _INPUTS))
    threat = limits.for_rows(model, sample.x, threat, slice(sample.size))
    found = robot_pgd(threat)(model, sample.x, sample.y, batch_size=batch_size, seed=seed)
    if found.stop_reason:
        raise KeyboardInterrupt
    values = fol(model, found.x, found.y, threat, x0=found.x0, batch_size=batch_size)
    return values, found.cost + Cost(len(values), len(values))


def robot_pgd(threat: Threat) -> PGD:
    return PGD(threat, 10, float(np.max(threat.eps)) / 6, keep="last")
