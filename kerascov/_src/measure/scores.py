"""One float64 score per case. For each of them, higher is more informative."""

import math
from typing import Any

import numpy as np
from scipy import special

from kerascov._src import backend
from kerascov._src.core import rows
from kerascov._src.core.errors import InputError, NotFinite
from kerascov._src.problem import data
from kerascov._src.problem.checks import refuse_black_box
from kerascov._src.problem.data import Batch
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.base import ContinuousThreat, check_threat
from kerascov._src.problem.threats.space import check_bounds

#: The least and the greatest cross-entropy of probabilities that are clipped to [1e-7, 1 − 1e-7].
CLIPPED_LOSS = (-math.log1p(-1e-7), -math.log(1e-7))
_BALL_TOLERANCE = 1e-3
UNCERTAINTY = ("deep_gini", "entropy", "margin")


def uncertainty(name: str, choices: np.ndarray) -> np.ndarray:
    """The mean over each input's choices, which are its labels or its pixels if it has several."""
    p = special.softmax(choices.astype(np.float64), axis=2)
    if name == "entropy":
        return special.entr(p).sum(axis=2).mean(axis=1)
    is_top = np.arange(p.shape[2]) == p.argmax(axis=2, keepdims=True)
    # 1 - p, without the cancellation that would tie all confident cases at 0.
    rest = np.where(is_top, np.where(is_top, 0, p).sum(axis=2, keepdims=True), 1 - p)
    each = (p * rest).sum(axis=2) if name == "deep_gini" else rest.min(axis=2) + np.partition(p, -2, axis=2)[..., -2]
    return each.mean(axis=1)


def has_uncertainty(problem: Problem) -> bool:
    return problem.objective.choices(np.zeros((1, *problem.output_shape[1:]), np.float32)) is not None


def uncertainty_of(name: str, problem: Problem, batch: Batch) -> np.ndarray:
    if (choices := problem.objective.choices(problem.predict_logits(batch.x, batch.indices))) is None:
        raise InputError(
            f"{name} needs classes with probabilities, and this Task gives plain numbers. Select by 'zol' or 'fol' "
            "with labels, or by 'lsa' or 'mdsa' without."
        )
    return uncertainty(name, choices)


def _uncertainty(name: str, model: Any, x: Any, batch_size: int | None) -> np.ndarray:
    problem = Problem(model, x, batch_size=batch_size)
    return np.concatenate([uncertainty_of(name, problem, chunk) for chunk in problem.source.chunks()])


def deep_gini(model: Any, x: Any, *, batch_size: int | None = None) -> np.ndarray:
    """Score the model's doubt by DeepGini (Feng et al.): 1 − Σ p² over the classes' probabilities. Needs no labels.

    Returns:
        One score for each input. Higher means less sure.

    Example:
        ```python
        scores = kc.selection.deep_gini(model, x)
        ```
    """
    return _uncertainty("deep_gini", model, x, batch_size)


def entropy(model: Any, x: Any, *, batch_size: int | None = None) -> np.ndarray:
    """Score the model's doubt by entropy: −Σ p log p over the classes' probabilities. Needs no labels.

    Returns:
        One score for each input. Higher means less sure.

    Example:
        ```python
        scores = kc.selection.entropy(model, x)
        ```
    """
    return _uncertainty("entropy", model, x, batch_size)


def margin(model: Any, x: Any, *, batch_size: int | None = None) -> np.ndarray:
    """Score the model's doubt as 1 minus the gap between the two largest probabilities. Needs no labels.

    Returns:
        One score for each input. Higher means less sure.

    Example:
        ```python
        scores = kc.selection.margin(model, x)
        ```
    """
    return _uncertainty("margin", model, x, batch_size)


def zol_of(problem: Problem, batch: Batch, clipped: bool = False) -> np.ndarray:
    logits = problem.predict_logits(batch.x, batch.indices)
    loss = problem.objective.zero_order(logits, problem.labels(batch, problem.objective.decision(logits)))
    return np.clip(loss, *CLIPPED_LOSS) if clipped else loss


def zol(model: Any, x: Any, y: Any = None, *, clipped: bool = False, batch_size: int | None = None) -> np.ndarray:
    """RobOT's zero-order loss: the cross-entropy against the true label (without one, the prediction).

    For a task it is the loss that training minimises.

    Args:
        clipped: Clip probabilities to [1e-7, 1 − 1e-7], as the TensorFlow of RobOT's experiments did.

    Returns:
        One loss for each input.

    Example:
        ```python
        scores = kc.selection.zol(model, x, y)
        ```
    """
    problem = Problem(model, x, y, batch_size=batch_size)
    return np.concatenate([zol_of(problem, chunk, clipped) for chunk in problem.chunks()])


def fol_of(problem: Problem, seeds: Batch, cases: Any, exact: bool = False, clipped: bool = False) -> np.ndarray:
    """Of `cases`, which descend from these checked clean inputs."""
    refuse_black_box(problem.model, "FOL")
    (x, other_inputs), x0 = problem.split(cases), problem.split(seeds.x)[0]
    y, free, region = problem.labels(seeds), seeds.free, problem.region()
    uses_change = exact or region.key != "l2"

    def score(inputs: Any, arrays: Any) -> Any:
        x, x0, other_inputs, y, *free = inputs
        ball = region.with_arrays(arrays).only(*free or [None])

        def scaled(x: Any) -> tuple[Any, Any]:
            logits = problem.logits(x, other_inputs)
            function, factor = problem.objective.first_order(logits, y)
            return problem.loss_scale * function, (logits, factor)

        _, (logits, factor), gradient = backend.value_and_grad(scaled, x)
        gradient = gradient * rows.per_row(factor / problem.loss_scale, gradient)
        # Subtracting before summing keeps a converged case at exactly 0.
        reach = ball.ascent(gradient) - (x - x0) if uses_change else ball.ascent(gradient)
        return rows.total(reach * gradient), logits, ball.extent(x, x0)

    run = backend.compile(score, problem.model, key=("fol", problem.key, region.key, uses_change))
    size = problem.batch_size
    given = x, x0, other_inputs, y, *([] if free is None else [free])
    parts = [run(data.take(given, slice(i, i + size)), region.arrays) for i in range(0, len(x), size)]
    values, logits, distance = data.concatenate(parts)
    if not np.isfinite(values).all():
        raise NotFinite(f"The gradient at input {seeds.indices[np.argmin(np.isfinite(values))]} is NaN or infinite.")
    # At a tiny budget, rounding x0 + δ to float32 is a large share of it.
    rounding = np.spacing(np.abs(x0).max()) / max(region.radius.max(), 1e-30)
    if uses_change and (distance > 1 + _BALL_TOLERANCE + rounding).any():
        raise InputError(
            f"Case {seeds.indices[distance.argmax()]} is {distance.max():.3g} times eps from its x0, outside the "
            "threat, where this FOL has no meaning. Pass the threat that the cases were made under."
        )
    values = np.maximum(values.astype(np.float64), 0)
    if clipped:
        loss = problem.objective.zero_order(logits, y)
        values[(loss < CLIPPED_LOSS[0]) | (loss > CLIPPED_LOSS[1])] = 0
    return values


def clean_forms(problem: Problem, x0: Any) -> Any:
    """`x0=`, checked against the cases that are the problem's data."""
    if x0 is None:
        return None
    if problem.source.is_stream:
        raise InputError("x0 cannot be matched with a dataset, whose order may change. Pass arrays.")
    x0 = problem.read(x0).whole()
    if problem.source.length not in (None, x0.size):
        raise InputError(f"x and x0 must have equal lengths; got {problem.source.length} and {x0.size}.")
    return x0.x


def seeds_of(problem: Problem, cases: Batch, x0: Any) -> Batch:
    """The checked clean inputs that cases descend from. Without `x0`, the cases are clean themselves."""
    threat: Any = problem.threat
    clean = cases.x if x0 is None else data.take(x0, cases.indices)
    free = problem.free_values(clean, cases.indices)
    for x in (clean, cases.x):
        check_bounds(threat.space, problem.movable_values(x, free), cases.indices)
    labels = None if cases.y is None else problem.objective.labels(cases.y, cases.indices)
    return Batch(clean, labels, cases.indices, free)


def fol(
    model: Any,
    x: Any,
    y: Any = None,
    threat: ContinuousThreat | None = None,
    *,
    x0: Any = None,
    exact: bool = False,
    clipped: bool = False,
    batch_size: int | None = None,
) -> np.ndarray:
    """RobOT's first-order loss: how much further the loss could rise within the threat, going by its gradient.

    With g the gradient of the cross-entropy at x and δ = x − x0, it is ε‖g‖₁ − ⟨δ, g⟩ for L∞, and ε‖g‖₂ for L2.

    Args:
        x0: The clean input of each case. Leave it out only if x is clean itself.
        exact: For L2, subtract ⟨δ, g⟩ too. The paper does not.
        clipped: Give 0 wherever `zol` would be clipped.

    Returns:
        One score of 0 or more for each input.

    Example:
        ```python
        found = kc.attacks.PGD(threat)(model, x, y)
        scores = kc.selection.fol(model, found.x, y, threat, x0=x)
        ```
    """
    problem = Problem(model, x, y, check_threat(threat, ContinuousThreat, "FOL"), batch_size=batch_size)
    problem.check_mask()
    x0, chunks = clean_forms(problem, x0), problem.source.chunks()
    return np.concatenate([fol_of(problem, seeds_of(problem, one, x0), one.x, exact, clipped) for one in chunks])
