"""A threat applied to one model's inputs: their type, their padding, and a mask that differs from input to input."""

import itertools
import math
from typing import Any

import numpy as np

from kerascov._src import backend
from kerascov._src.core.errors import First, InputError, Remedy, row_number, warn
from kerascov._src.problem import data, frames, views
from kerascov._src.problem.bound import BoundModel
from kerascov._src.problem.padding import Padding
from kerascov._src.problem.threats.ball import GRID_TOLERANCE
from kerascov._src.problem.threats.base import ContinuousThreat, ThreatModel
from kerascov._src.problem.threats.lp import Threat, for_inputs, mask_by_input
from kerascov._src.problem.threats.region import Region
from kerascov._src.problem.threats.space import InputSpace, array_bounds, check_bounds, show


def seen_through(model: Any, threat: ThreatModel | None, x: Any = None, gradients: bool | None = None) -> Any:
    """The model as the threat sees it, which is what a method binds and reads data for.

    Args:
        x: The user's data, whose column names are held against the threat's.
        gradients: Whether the method needs them, which rules out ids. By default it does under a continuous threat.
    """
    if threat is not None and frames.is_frame(x := data.unpack(x)[0]):
        check_columns(threat, list(x.columns))
    encoding = None if threat is None else threat.encoding
    if encoding is None and (isinstance(threat, ContinuousThreat) if gradients is None else gradients):
        return model
    return views.viewed(model, encoding)


def check_columns(threat: ThreatModel, columns: list[Any]) -> None:
    for name, given in (getattr(threat, "_series", {}) | getattr(threat.space, "_series", {})).items():
        if list(given) != columns:
            raise InputError(
                f"{name} is a Series for the columns {list(given)}, but the data has {columns}, and a kc.Threat goes "
                f"by position. Give both in the model's order, as with {name}[frame.columns], or use "
                "kc.threats.Table, which goes by name."
            )


def check_labels_stay(bound: BoundModel, moves_pixels: bool, what: str, remedy: str) -> None:
    if moves_pixels and bound.objective.overlays_input:
        raise InputError(
            f"{what} moves pixels, and the masks would stay behind, so a right answer would count as wrong. {remedy}"
        )


def padding_of(bound: BoundModel, threat: ThreatModel | None) -> dict[int, Padding]:
    """The model's rules for padding. A threat's own mask takes the place of those that were only inferred."""
    rules = {i: rule for i, rule in bound.padding.items() if not (rule.inferred and threat and threat.mask is not None)}
    for rule in rules.values():
        if rule.inferred:
            bound.doubt(
                f"Steps of {rule.value:g} at the end of the inputs were taken for padding and held still, since the "
                "model's output jumps when they change. To attack them too, give the threat mask=True. To hold them "
                "still without this warning, give it a mask with a row per input."
            )
    return rules


def region_of(bound: BoundModel, threat: ThreatModel) -> Region:
    """The threat's region, on whole numbers if the model takes no others."""
    region = threat.region(bound.shape)
    arrays = dict(region.arrays)
    if bound.inputs.unused is not None:
        arrays |= {name: arrays[name] * ~bound.inputs.unused for name in ("radius", "free")}
    if bound.inputs.integer_type:
        level, ends = arrays.get("level", np.ones_like(region.low)), np.iinfo(bound.inputs.integer_type)
        if not np.allclose(level, np.maximum(np.rint(level), 1), rtol=0, atol=1e-3):
            raise InputError(
                f"The model takes {bound.inputs.integer_type}, but levels={threat.levels} gives values that are not "
                "whole numbers. Leave out levels=: whole numbers are then used."
            )
        low, high = np.ceil(region.low - 1e-3), np.floor(region.high + 1e-3)
        whole = {"level": np.rint(level), "low": np.maximum(low, ends.min), "high": np.minimum(high, ends.max)}
        arrays |= {name: array.astype(np.float32) for name, array in whole.items()}
    rules = list(padding_of(bound, threat).values())
    if len(rules) == 1 and rules[0].value is not None and len(bound.shape) > 1:
        arrays["padding"] = np.float32(rules[0].value)
    return region.with_arrays(arrays)


def real_features(bound: BoundModel, x: Any, threat: ThreatModel | None = None) -> np.ndarray | None:
    """False at the padding of inputs x, shaped like their perturbed values. None for a model without padding."""
    if not (rules := padding_of(bound, threat)):
        return None
    key = "padding", bound.key, tuple(rules.items())
    real = backend.compile(lambda rows, _: bound.real_features(rows[0], rows[1], rules), bound.model, key=key)
    return real(bound.split(x))


def without_padding(space: InputSpace, values: np.ndarray, real: np.ndarray | None) -> np.ndarray:
    """For checks of the bounds, outside which padding may lie."""
    if real is None:
        return values
    low, high = array_bounds(space, values.shape[1:])
    return np.where(real, values, np.where(np.isfinite(low), low, np.minimum(values, high)))


def free_features(bound: BoundModel, threat: ThreatModel, batch: data.Batch) -> np.ndarray | None:
    """Check clean inputs against the threat, and say which of their values may change. None if all are alike."""
    others = Remedy(
        "kc.Threat, Occlusion, or Corruptions with names= that leaves out",
        "--threat linf, l2 or occlusion, or --corruptions without",
    )
    still = f"Use {others} 'elastic' and 'zoom_blur'."
    check_labels_stay(bound, threat.moves_pixels, repr(threat), still)
    real = real_features(bound, batch.x, threat)
    free = with_mask(bound, threat, batch, real)
    check_inputs(threat, without_padding(threat.space, bound.split(batch.x)[0], free), batch.first)
    return free


def with_mask(bound: BoundModel, threat: ThreatModel, batch: data.Batch, real: np.ndarray | None) -> np.ndarray | None:
    """`real_features`, narrowed by the batch's rows of a mask per input."""
    mask = mask_by_input(threat, bound.shape)
    if mask is None:
        return real
    if len(mask) <= batch.indices.max():
        raise _wrong_length(len(mask), f"at least {batch.indices.max() + 1:,}")
    return np.broadcast_to(mask[batch.indices], (batch.size, *bound.shape)) & (True if real is None else real)


def check_mask(bound: BoundModel, threat: ThreatModel, x: Any) -> None:
    """A mask per input needs a row for each of the data x."""
    if (mask := mask_by_input(threat, bound.shape)) is None:
        return
    if (inputs := data.length(x, bound.model)) not in (None, len(mask)):
        raise _wrong_length(len(mask), f"{inputs:,}")
    if data.is_stream(x):
        warn("The rows of mask= are matched with a dataset by position, so it must not be shuffled.")


def for_rows(model: Any, x: Any, threat: ThreatModel, rows: Any) -> Any:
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


def check_inputs(threat: ThreatModel, x: np.ndarray, first: First = 0) -> None:
    """Refuse clean inputs that the threat does not describe."""
    threat.check_shape(x.shape[1:])
    check_bounds(threat.space, x, first)
    if threat.levels is not None:
        region = threat.region(x.shape[1:])
        position = (x - region.low) / region.arrays["level"]
        off = (np.abs(position - np.round(position)) > 10 * GRID_TOLERANCE) & (region.radius > 0)
        if off.any():
            raise InputError(
                f"Input {row_number(first, np.argwhere(off)[0, 0])} does not lie on the threat's {threat.levels} "
                "levels. Round the clean inputs to them first, or leave out levels=."
            )
    if isinstance(threat, Threat) and len(x) and (np.ndim(first) or first == 0):
        _warn_about_scale(threat, x)


def _warn_about_scale(threat: Threat, x: np.ndarray) -> None:
    width = np.subtract(*threat.bounds[::-1])
    if np.ndim(width) or np.ndim(threat.eps) or not np.isfinite(width):
        return
    reach = threat.eps / (math.sqrt(x[0].size) if threat.norm == "l2" else 1)
    bounds = f"({show(threat.bounds[0])}, {show(threat.bounds[1])})"
    if reach > width:
        warn(f"eps={threat.eps:g} exceeds the whole range {bounds}. Was it meant for pixels from 0 to 255?")
    elif width == 255 and 0 < threat.eps < 0.5:
        warn(f"eps={threat.eps:g} is under half a pixel level in {bounds}. Was it meant for a range of 0 to 1?")
    elif width == 255 and 0 < np.ptp(threat.space.to_pixels(x[:256])) <= 1:
        warn(f"The bounds are {bounds}, but the data spans at most 1. Was it already divided by 255?")
