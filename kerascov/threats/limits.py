"""A threat applied to one model's inputs: their type, their padding, and a mask that differs from input to input."""

import itertools
from typing import Any

import numpy as np

from kerascov import backend
from kerascov.core.errors import InputError, warn
from kerascov.models import data
from kerascov.models.bound import BoundModel
from kerascov.threats.ball import LpBall, check_inputs
from kerascov.threats.lp import Threat, for_inputs, mask_by_input
from kerascov.threats.space import InputSpace, array_bounds


def region_of(bound: BoundModel, threat: Threat) -> LpBall:
    """The threat's region, on whole numbers if the model takes no others."""
    region = LpBall.of(threat, bound.shape)
    arrays = dict(region.arrays)
    if bound.integer_type:
        level, ends = arrays.get("level", np.ones_like(region.low)), np.iinfo(bound.integer_type)
        if not np.allclose(level, np.maximum(np.rint(level), 1), rtol=0, atol=1e-3):
            raise InputError(
                f"The model takes {bound.integer_type}, but levels={threat.levels} gives values that are not whole "
                "numbers. Leave out levels=: whole numbers are then used."
            )
        low, high = np.ceil(region.low - 1e-3), np.floor(region.high + 1e-3)
        whole = {"level": np.rint(level), "low": np.maximum(low, ends.min), "high": np.minimum(high, ends.max)}
        arrays |= {name: array.astype(np.float32) for name, array in whole.items()}
    rules = list(bound.padding.values())
    if len(rules) == 1 and rules[0].value is not None and len(bound.shape) > 1:
        arrays["padding"] = np.float32(rules[0].value)
    return LpBall(region.norm, arrays)


def real_features(bound: BoundModel, x: Any) -> np.ndarray | None:
    """False at the padding of inputs x, shaped like their perturbed values. None for a model without padding."""
    if not bound.padding:
        return None
    key = "padding", bound.key, tuple(bound.padding.items())
    return backend.compile(lambda rows, _: bound.real_features(*rows), bound.model, key=key)(bound.split(x))


def without_padding(space: InputSpace, values: np.ndarray, real: np.ndarray | None) -> np.ndarray:
    """For checks of the bounds, outside which padding may lie."""
    if real is None:
        return values
    low, high = array_bounds(space, values.shape[1:])
    return np.where(real, values, np.where(np.isfinite(low), low, np.minimum(values, high)))


def free_features(bound: BoundModel, threat: Threat, batch: data.Batch) -> np.ndarray | None:
    """Check clean inputs against the threat, and say which of their values may change. None if all inputs are alike."""
    real = real_features(bound, batch.x)
    check_inputs(threat, without_padding(threat.space, bound.split(batch.x)[0], real), batch.first)
    return with_mask(bound, threat, batch, real)


def with_mask(bound: BoundModel, threat: Threat, batch: data.Batch, real: np.ndarray | None) -> np.ndarray | None:
    """`real_features`, narrowed by the batch's rows of a mask per input."""
    mask = mask_by_input(threat, bound.shape)
    if mask is None:
        return real
    if len(mask) < batch.first + batch.size:
        raise _wrong_length(len(mask), f"at least {batch.first + batch.size:,}")
    return np.broadcast_to(mask[batch.indices], (batch.size, *bound.shape)) & (True if real is None else real)


def check_mask(bound: BoundModel, threat: Threat, x: Any) -> None:
    """A mask per input needs a row for each of the data x."""
    if (mask := mask_by_input(threat, bound.shape)) is None:
        return
    if (inputs := data.length(x, bound.model)) not in (None, len(mask)):
        raise _wrong_length(len(mask), f"{inputs:,}")
    if data.is_stream(x):
        warn("The rows of mask= are matched with a dataset by position, so it must not be shuffled.")


def for_rows(model: Any, x: Any, threat: Threat, rows: Any) -> Threat:
    """`for_inputs`, for a caller that has not bound the model. x is any of the data."""
    if threat.mask is None or threat.mask.ndim < 2:
        return threat
    try:
        return for_inputs(threat, BoundModel(model, next(data.batches(model, x)).x).shape, rows)
    except IndexError:
        raise _wrong_length(len(threat.mask), "more") from None


def mask_rows(rows: int, *lengths: int | None) -> list[slice]:
    """In training, a mask per input has the rows of the training data, and then those of the validation data."""
    if None in lengths:
        raise InputError("In training, a mask with a row per input needs the data as arrays, not as a dataset.")
    ends = np.cumsum([0, *lengths]).tolist()
    if ends[-1] != rows:
        both = f"{ends[1]:,} to train on and then {ends[-1] - ends[1]:,} to validate on"
        raise _wrong_length(rows, both if len(lengths) > 1 else f"{ends[-1]:,}")
    return [slice(start, stop) for start, stop in itertools.pairwise(ends)]


def _wrong_length(rows: int, inputs: str) -> InputError:
    return InputError(
        f"mask has rows for {rows:,} inputs, but there are {inputs}. Give it a row for each input, in their order, "
        "or the shape of one input."
    )
