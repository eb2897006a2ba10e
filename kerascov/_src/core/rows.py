"""Tensor operations that treat each input of a batch apart."""

import math
from typing import Any

from keras import ops, tree

from kerascov._src.backend import Tensor


def feature_axes(x: Tensor) -> tuple[int, ...]:
    return tuple(range(1, len(x.shape)))


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """One value per input, shaped to broadcast against `like`."""
    return ops.reshape(values, (-1,) + (1,) * (len(like.shape) - 1))


def where(condition: Tensor, new: Any, old: Any) -> Any:
    """Rows of `new` where the condition holds and of `old` elsewhere, over equal structures."""
    return tree.map_structure(lambda a, b: a if a is b else ops.where(per_row(condition, a), a, b), new, old)


def total(x: Tensor) -> Tensor:
    return ops.sum(x, axis=feature_axes(x))


def mean(x: Tensor) -> Tensor:
    return ops.mean(x, axis=feature_axes(x))


def largest(x: Tensor) -> Tensor:
    """The L∞ norm."""
    return ops.amax(ops.abs(x), axis=feature_axes(x))


def length(x: Tensor) -> Tensor:
    """The L2 norm."""
    return ops.sqrt(total(x * x))


def unit(x: Tensor) -> Tensor:
    """Each row at length 1, however small it was. Zero stays zero."""
    peak = largest(x)
    x = x / per_row(ops.where(peak > 0, peak, 1.0), x)
    return x / per_row(ops.maximum(length(x), 1.0), x)


#: Covers the numbers that are too small for float32, which a processor may take for 0.
TINY = 1e-30
_UNIT = 2.0**-24


def rounding(count: float) -> float:
    """The largest relative error of so many roundings in a row. A sum of n terms errs by this share of their sizes."""
    return count * _UNIT / (1 - count * _UNIT) if count * _UNIT < 1 else math.inf
