"""One float64 score per case. For each of them, higher is more informative."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from kerascov._src import backend
from kerascov._src.core import rows
from kerascov._src.core.errors import InputError, NotFinite
from kerascov._src.problem import data
from kerascov._src.problem.bound import BoundModel
from kerascov._src.problem.checks import refuse_black_box
from kerascov._src.problem.threats import limits
from kerascov._src.problem.threats.base import ContinuousThreat, check_threat
from kerascov._src.problem.threats.space import check_bounds

#: The least and the greatest cross-entropy of probabilities that are clipped to [1e-7, 1 − 1e-7].
CLIPPED_LOSS = (-math.log1p(-1e-7), -math.log(1e-7))
_BALL_TOLERANCE = 1e-3


def _others(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(p, 1 - p), the second without the cancellation that would tie all confident cases at 0."""
    p = special.softmax(logits.astype(np.float64), axis=1)
    is_top = np.arange(p.shape[1]) == p.argmax(axis=1)[:, None]
    return p, np.where(is_top, np.where(is_top, 0, p).sum(axis=1, keepdims=True), 1 - p)


def _gini(logits: np.ndarray) -> np.ndarray:
    p, rest = _others(logits)
    return (p * rest).sum(axis=1)


def _entropy(logits: np.ndarray) -> np.ndarray:
    return special.entr(_others(logits)[0]).sum(axis=1)


def _margin(logits: np.ndarray) -> np.ndarray:
    p, rest = _others(logits)
    return rest.min(axis=1) + np.partition(p, -2, axis=1)[:, -2]


UNCERTAINTY: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "deep_gini": _gini,
    "entropy": _entropy,
    "margin": _margin,
}


def uncertainty(name: str, choices: np.ndarray) -> np.ndarray:
    """The mean over each input's choices, which are its labels or its pixels if it has several."""
    return UNCERTAINTY[name](choices.reshape(-1, choices.shape[2])).reshape(choices.shape[:2]).mean(axis=1)


def has_uncertainty(model: Any, x: Any) -> bool:
    bound = BoundModel(model, x, perturbed=False)
    return bound.objective.choices(np.zeros((1, *bound.output_shape[1:]), np.float32)) is not None


def uncertainty_of(name: str, model: Any, chunk: data.Batch, batch_size: int | None) -> np.ndarray:
    bound = BoundModel(model, chunk.x, perturbed=False)
    if (choices := bound.objective.choices(bound.predict_logits(chunk.x, batch_size, chunk.first))) is None:
        raise InputError(
            f"{name} needs classes with probabilities, and this Task gives plain numbers. Select by 'zol' or 'fol' "
            "with labels, or by 'lsa' or 'mdsa' without."
        )
    return uncertainty(name, choices)


def _uncertainty(name: str, model: Any, x: Any, batch_size: int | None) -> np.ndarray:
    return np.concatenate([uncertainty_of(name, model, chunk, batch_size) for chunk in data.chunks(model, x)])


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


def _labels(bound: BoundModel, chunk: data.Batch, seeds: Any, batch_size: int | None) -> np.ndarray:
    return bound.predict(seeds, batch_size) if chunk.y is None else bound.objective.labels(chunk.y, chunk.first)


def zol_of(model: Any, chunk: data.Batch, batch_size: int | None, clipped: bool = False) -> np.ndarray:
    bound = BoundModel(model, chunk.x, perturbed=False)
    logits = bound.predict_logits(chunk.x, batch_size, chunk.first)
    y = (
        bound.objective.predicted(bound.objective.decision(logits))
        if chunk.y is None
        else bound.objective.labels(chunk.y, chunk.first)
    )
    loss = bound.objective.zero_order(logits, y)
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
    return np.concatenate([zol_of(model, chunk, batch_size, clipped) for chunk in data.chunks(model, x, y)])


def fol_of(
    model: Any,
    chunk: data.Batch,
    seeds: Any,
    threat: ContinuousThreat,
    batch_size: int | None,
    exact: bool = False,
    clipped: bool = False,
) -> np.ndarray:
    refuse_black_box(model, "FOL")
    bound = BoundModel(model, chunk.x)
    seeds = chunk.x if seeds is None else seeds
    (x, other_inputs), x0 = bound.split(chunk.x), bound.split(seeds)[0]
    real = limits.real_features(bound, seeds, threat)
    free = limits.with_mask(bound, threat, chunk, real)
    check_bounds(threat.space, limits.without_padding(threat.space, x, free), chunk.first)
    y, region = _labels(bound, chunk, seeds, batch_size), limits.region_of(bound, threat)
    uses_change = exact or region.key != "l2"

    def score(inputs: Any, arrays: Any) -> Any:
        x, x0, other_inputs, y, *free = inputs
        ball = region.with_arrays(arrays).only(*free or [None])

        def scaled(x: Any) -> tuple[Any, Any]:
            logits = bound.logits(x, other_inputs)
            function, factor = bound.objective.first_order(logits, y)
            return bound.loss_scale * function, (logits, factor)

        _, (logits, factor), gradient = backend.value_and_grad(scaled, x)
        gradient = gradient * rows.per_row(factor / bound.loss_scale, gradient)
        # Subtracting before summing keeps a converged case at exactly 0.
        reach = ball.ascent(gradient) - (x - x0) if uses_change else ball.ascent(gradient)
        return rows.total(reach * gradient), logits, ball.extent(x, x0)

    run = backend.compile(score, bound.model, key=("fol", bound.key, region.key, uses_change))
    size = data.check_batch_size(batch_size, chunk.x)
    given = x, x0, other_inputs, y, *([] if free is None else [free])
    parts = [run(data.take(given, slice(i, i + size)), region.arrays) for i in range(0, len(x), size)]
    values, logits, distance = data.concatenate(parts)
    if not np.isfinite(values).all():
        raise NotFinite(f"The gradient at input {chunk.first + np.argmin(np.isfinite(values))} is NaN or infinite.")
    # At a tiny budget, rounding x0 + δ to float32 is a large share of it.
    rounding = np.spacing(np.abs(x0).max()) / max(region.radius.max(), 1e-30)
    if uses_change and (distance > 1 + _BALL_TOLERANCE + rounding).any():
        raise InputError(
            f"Case {chunk.first + distance.argmax()} is {distance.max():.3g} times eps from its x0, outside the "
            "threat, where this FOL has no meaning. Pass the threat that the cases were made under."
        )
    values = np.maximum(values.astype(np.float64), 0)
    if clipped:
        loss = bound.objective.zero_order(logits, y)
        values[(loss < CLIPPED_LOSS[0]) | (loss > CLIPPED_LOSS[1])] = 0
    return values


def checked_seeds(model: Any, x: Any, x0: Any) -> Any:
    if x0 is None:
        return None
    if data.is_stream(x):
        raise InputError("x0 cannot be matched with a dataset, whose order may change. Pass arrays.")
    x0 = data.whole(model, x0).x
    if data.length(x, model) not in (None, data.count(x0)):
        raise InputError(f"x and x0 must have equal lengths; got {data.length(x, model)} and {data.count(x0)}.")
    return x0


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
    model = limits.seen_through(model, threat := check_threat(threat, ContinuousThreat, "FOL"), x)
    x0 = checked_seeds(model, x, x0)
    parts: list[np.ndarray] = []
    for chunk in data.chunks(model, x, y):
        if not parts:
            limits.check_mask(BoundModel(model, chunk.x), threat, x)
        parts.append(fol_of(model, chunk, data.take(x0, chunk.indices), threat, batch_size, exact, clipped))
    return np.concatenate(parts)
