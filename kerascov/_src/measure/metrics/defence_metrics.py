"""The side effects of a defence on clean inputs (Ling et al., DeepSec)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from kerascov._src.core.errors import InputError, warn
from kerascov._src.measure.metrics.table import Figures, mean, outcome
from kerascov._src.problem import data
from kerascov._src.problem.problem import Problem


@dataclass(frozen=True, eq=False, repr=False)
class DefenceMetrics(Figures):
    """What a defence did to clean inputs, by the metrics of DeepSec (Ling et al.). They do not measure robustness.

    Attributes:
        cav: The change in accuracy, which is `crr - csr`.
        crr: The share of inputs that the defence made right.
        csr: The share that it made wrong.
        ccv: The mean absolute change in the true class's probability, over inputs that both get right.
        cos: The mean Jensen-Shannon divergence of the outputs, over the same inputs.
        both_correct: How many inputs both models get right.
    """

    cav: float
    crr: float
    csr: float
    ccv: float
    cos: float
    inputs: int
    both_correct: int


def defence(original: Any, defended: Any, x: Any, y: Any = None, *, batch_size: int | None = None) -> DefenceMetrics:
    """Compare a model with its defended version on clean, labelled inputs.

    Args:
        original: The classifier before hardening.
        defended: The classifier after it, with the same classes.

    Returns:
        A `DefenceMetrics`.

    Example:
        ```python
        kc.metrics.defence(model, other_model, x, y).cav
        ```
    """
    before = Problem(original, x, y, classes_for="defence", batch_size=batch_size)
    after = Problem(defended, before.sample, classes_for="defence", batch_size=batch_size)
    if before.source.first.y is None:
        raise InputError("The defence metrics need labels. Pass y, or a dataset of (x, y).")
    if before.classes != after.classes:
        raise InputError(f"The models have {before.classes} and {after.classes} classes; they must have the same.")
    parts = []
    for chunk in before.chunks():
        labels, ((p, old), (q, new)) = chunk.y, (outcome(one, chunk.x, chunk.indices) for one in (before, after))
        divergence = (special.rel_entr(p, (p + q) / 2) + special.rel_entr(q, (p + q) / 2)).sum(axis=1) / 2
        parts.append((old == labels, new == labels, np.abs(p - q)[np.arange(len(p)), labels], divergence))
    was, now, change, divergence = data.concatenate(parts)
    both = was & now
    if not both.any():
        warn("0 inputs are classified correctly by both models, so CCV and COS are NaN.")
    crr, csr = mean(~was & now), mean(was & ~now)
    return DefenceMetrics(crr - csr, crr, csr, mean(change[both]), mean(divergence[both]), len(was), int(both.sum()))
