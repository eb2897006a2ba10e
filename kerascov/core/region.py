"""A threat as tensors in the model's units: the geometry that attacks and fuzzers move in."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from keras import ops

from kerascov.backend import Tensor
from kerascov.core import random, rows
from kerascov.core.errors import InputError, warn
from kerascov.core.space import array_bounds, check_bounds, show, spread
from kerascov.core.threat import Threat

_GRID_TOLERANCE = 1e-3  # of one level: far above float32 rounding, far below a real difference


@dataclass(frozen=True, eq=False)
class Region:
    """The ball ‖δ / radius‖ ≤ 1 around an input, cut by the box [low, high].

    Pass `arrays` to a compiled function as shared data and rebuild `Region(norm, arrays)` there, so that
    a new budget needs no new trace. Every array has the shape of one input.
    """

    norm: str
    arrays: dict[str, Tensor]

    @classmethod
    def of(cls, threat: Threat, shape: tuple[int, ...]) -> "Region":
        space = threat.space
        low, high = array_bounds(space, shape)
        free = spread(space, "mask", True if threat.mask is None else threat.mask, shape)
        pixel = 1 / spread(space, "std", space.std, shape)
        radius = spread(space, "eps", threat.eps, shape) * pixel * free
        arrays = {"radius": radius, "low": low, "high": high, "free": free, "pixel": pixel}
        if threat.levels is not None:
            arrays["level"] = np.where(high > low, high - low, 1) / (threat.levels - 1)
        return cls(threat.norm, {name: array.astype(np.float32) for name, array in arrays.items()})

    @property
    def radius(self) -> Tensor:
        return self.arrays["radius"]

    @property
    def low(self) -> Tensor:
        return self.arrays["low"]

    @property
    def high(self) -> Tensor:
        return self.arrays["high"]

    def relative(self, delta: Tensor) -> Tensor:
        """A change in units of the budget; 0 for features that may not change."""
        return delta * ops.where(self.radius > 0, 1 / ops.maximum(self.radius, 1e-30), 0.0)

    def size(self, delta: Tensor) -> Tensor:
        """‖δ / radius‖ per input: at most 1 inside the ball."""
        return (rows.largest if self.norm == "linf" else rows.length)(self.relative(delta))

    def clip(self, x: Tensor, x0: Tensor) -> Tensor:
        """Into the box, with masked features restored."""
        x = ops.minimum(ops.maximum(x, self.low), self.high)
        return ops.where(self.arrays["free"] > 0, x, x0)

    def project(self, x: Tensor, x0: Tensor) -> Tensor:
        """Into the box and onto the ball around x0. The box comes first, so that no L2 budget is spent outside it."""
        return self.projector(x0)(x)

    def projector(self, x0: Tensor) -> Callable[[Tensor], Tensor]:
        """`project` around x0, with what a loop need not repeat worked out once."""
        if self.norm == "linf":
            below, above = x0 - self.radius, x0 + self.radius
            lowest, highest = (ops.minimum(ops.maximum(end, below), above) for end in (self.low, self.high))
            return lambda x: ops.minimum(ops.maximum(x, lowest), highest)

        def onto_ball(x: Tensor) -> Tensor:
            x = ops.minimum(ops.maximum(x, self.low), self.high)
            excess = rows.per_row(self.size(x - x0), x)
            x = ops.where(excess > 1, x0 + (x - x0) / ops.maximum(excess, 1.0), x)
            return ops.where(self.radius > 0, x, x0)

        return onto_ball

    def snap(self, x: Tensor, x0: Tensor, *, in_ball: bool = True) -> Tensor:
        """A projected point moved onto the threat's grid of levels, if it has one, within the ball."""
        if "level" not in self.arrays:
            return x
        level = self.arrays["level"]
        wanted = (x - x0) / level
        moves = ops.round(wanted)
        if in_ball and self.norm == "linf":
            most = ops.floor(self.radius / level + _GRID_TOLERANCE)
            moves = ops.minimum(ops.maximum(moves, -most), most)
        elif in_ball:
            inward = ops.sign(wanted) * ops.floor(ops.abs(wanted))
            moves = rows.where(self.size(moves * level) <= 1, moves, inward)
        return ops.where(moves == 0, x0, self.clip(x0 + moves * level, x0))

    def ascent(self, gradient: Tensor) -> Tensor:
        """The step of one whole budget that raises a linear function most."""
        if self.norm == "linf":
            return self.radius * ops.sign(gradient)
        return self.radius * rows.unit(self.radius * gradient)

    def gain(self, gradient: Tensor) -> Tensor:
        """What `ascent` gains: the dual norm of radius × gradient."""
        return rows.total(self.ascent(gradient) * gradient)

    def noise(self, key: Tensor) -> Tensor:
        """A change drawn uniformly from the ball."""
        shape = tuple(self.radius.shape)
        if self.norm == "linf":
            return self.radius * (2 * random.uniform(key, shape) - 1)
        movable = ops.cast(self.radius > 0, "float32")
        direction = rows.unit(random.normal(key, shape) * movable)
        reach = random.uniform(random.fold(key, 1)) ** (1 / ops.maximum(ops.sum(movable), 1.0))
        return self.radius * direction * rows.per_row(reach, direction)


def check_inputs(threat: Threat, x: np.ndarray, first: int = 0) -> None:
    """Refuse clean inputs that the threat does not describe. `first` is the index of x[0]."""
    check_bounds(threat.space, x, first)
    if threat.levels is not None:
        region = Region.of(threat, x.shape[1:])
        position = (x - region.low) / region.arrays["level"]
        off = (np.abs(position - np.round(position)) > 10 * _GRID_TOLERANCE) & (region.radius > 0)
        if off.any():
            raise InputError(
                f"Input {first + np.argwhere(off)[0, 0]} does not lie on the threat's {threat.levels} levels. "
                "Round the clean inputs to them first, or leave out levels=."
            )
    if first == 0 and len(x):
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
