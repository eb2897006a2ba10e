"""The region of an Lp threat."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.core import losses, random, rows
from kerascov._src.core.errors import First, InputError, one_of, row_number
from kerascov._src.problem.threats.lp import mask_by_input
from kerascov._src.problem.threats.region import Region, box
from kerascov._src.problem.threats.space import array_bounds, spread

GRID_TOLERANCE = 1e-3  # of one level: far above float32 rounding, far below a real difference


@dataclass(frozen=True, eq=False)
class LpBall(Region):
    """The ball ‖δ / radius‖ ≤ 1 around an input."""

    norm: str

    def __post_init__(self) -> None:
        one_of("norm", self.norm, ("linf", "l2"))

    @classmethod
    def of(cls, threat: Any, shape: tuple[int, ...]) -> "LpBall":
        space, for_all = threat.space, threat.mask is not None and mask_by_input(threat, shape) is None
        free = spread(space, "mask", threat.mask if for_all else True, shape)
        radius = spread(space, "eps", threat.eps, shape) * (1 / spread(space, "std", space.std, shape)) * free
        arrays = {"radius": radius, "free": free}
        if threat.levels is not None:
            low, high = array_bounds(space, shape)
            arrays["level"] = np.where(high > low, high - low, 1) / (threat.levels - 1)
        return cls(threat, box(space, shape) | {name: a.astype(np.float32) for name, a in arrays.items()}, threat.norm)

    @property
    def key(self) -> Hashable:
        return self.norm

    def check_levels(self, x: np.ndarray, first: First) -> None:
        position = (x - self.low) / self.arrays["level"]
        off = (np.abs(position - np.round(position)) > 10 * GRID_TOLERANCE) & (self.radius > 0)
        if off.any():
            raise InputError(
                f"Input {row_number(first, np.argwhere(off)[0, 0])} does not lie on the threat's {self.threat.levels} "
                "levels. Round the clean inputs to them first, or leave out levels=."
            )

    def size(self, delta: Tensor) -> Tensor:
        """‖δ / radius‖ per input: at most 1 inside the ball."""
        return (rows.largest if self.norm == "linf" else rows.length)(self.relative(delta))

    def extent(self, x: Tensor, x0: Tensor) -> Tensor:
        return self.size(x - x0)

    def contains(self, x: Tensor, x0: Tensor) -> Tensor:
        return rows.largest(self.project(x, x0) - x) <= 1e-5 * (1 + rows.largest(x))

    def projector(self, x0: Tensor) -> Callable[[Tensor], Tensor]:
        """The box comes first, so that no L2 budget is spent outside it."""
        if self.norm == "linf":
            below, above = x0 - self.radius, x0 + self.radius
            lowest, highest = (ops.minimum(ops.maximum(end, below), above) for end in (self.low, self.high))
            if len(self.arrays["free"].shape) < len(x0.shape):
                return lambda x: ops.minimum(ops.maximum(x, lowest), highest)
            return lambda x: ops.where(self.arrays["free"] > 0, ops.minimum(ops.maximum(x, lowest), highest), x0)

        def onto_ball(x: Tensor) -> Tensor:
            x = ops.minimum(ops.maximum(x, self.low), self.high)
            excess = rows.per_row(self.size(x - x0), x)
            x = ops.where(excess > 1, x0 + (x - x0) / ops.maximum(excess, 1.0), x)
            return ops.where(self.radius > 0, x, x0)

        return onto_ball

    def _whole_moves(self, wanted: Tensor, x0: Tensor) -> Tensor:
        if self.norm == "l2":
            return self._rounded_in_ball(wanted, x0)
        most = ops.floor(self.radius / self.arrays["level"] + GRID_TOLERANCE)
        return ops.minimum(ops.maximum(ops.round(wanted), -most), most)

    def _rounded_in_ball(self, wanted: Tensor, x0: Tensor) -> Tensor:
        """The whole moves of the same L2 size that point most nearly the same way.

        Plain rounding would give 0 wherever a change is spread thinly. The best moves are round(c × wanted) for the
        largest c that fits, and what is left of the size goes to the features that would round up next.
        """
        level = self.arrays["level"]
        fewest = ops.minimum(ops.ceil((self.low - x0) / level - GRID_TOLERANCE), 0.0)
        most = ops.maximum(ops.floor((self.high - x0) / level + GRID_TOLERANCE), 0.0)
        price, flat, shaped = ops.square(self.relative(level)), (-1, math.prod(x0.shape[1:])), (-1, *x0.shape[1:])
        allowed = ops.minimum(rows.total(price * wanted * wanted) * (1 + 1e-4), 1 + 1e-6)

        def moves(exponent: Tensor) -> Tensor:
            return ops.minimum(ops.maximum(ops.round(rows.per_row(2.0**exponent, wanted) * wanted), fewest), most)

        def halved(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            fitting, span = state
            fits = rows.total(price * ops.square(moves(fitting + span / 2))) <= allowed
            return ops.where(fits, fitting + span / 2, fitting), span / 2

        # Rounding at most doubles a move, so c = 1/2 always fits.
        start = ops.zeros_like(allowed) - 1, ops.convert_to_tensor(16.0)
        fitting, span = backend.while_loop(lambda state: state[1] > 2**-8, halved, start)
        small, large = moves(fitting), moves(fitting + span)
        extra = ops.reshape(price * (large * large - small * small), flat)
        spare = ops.expand_dims(allowed - rows.total(price * small * small), 1)
        found = ops.where(ops.reshape(ops.cumsum(extra, axis=1) <= spare, shaped), large, small)
        for _ in range(3):  # in a budget of a few levels, a last cheap move is a large share
            further = found + ops.sign(wanted)
            cost = price * (further * further - found * found)
            spare = rows.per_row(allowed - rows.total(price * found * found), found)
            fits = (cost > 0) & (cost <= spare) & (further >= fewest) & (further <= most)
            worth = ops.reshape(ops.where(fits, price * ops.abs(wanted) / ops.maximum(cost, 1e-30), 0.0), flat)
            found = ops.where(
                fits & ops.reshape(losses.is_class(worth, losses.predicted(worth)), shaped), further, found
            )
        return found

    def ascent(self, gradient: Tensor) -> Tensor:
        if self.norm == "linf":
            return self.radius * ops.sign(gradient)
        return self.radius * rows.unit(self.radius * gradient)

    def gain(self, gradient: Tensor) -> Tensor:
        """What `ascent` gains: the dual norm of radius × gradient."""
        return rows.total(self.ascent(gradient) * gradient)

    def noise(self, key: Tensor) -> Tensor:
        """A change drawn uniformly from the ball."""
        shape = tuple(self.low.shape)
        if self.norm == "linf":
            return self.radius * (2 * random.uniform(key, shape) - 1)
        movable = ops.cast(self.radius > 0, "float32")
        direction = rows.unit(random.normal(key, shape) * movable)
        count = ops.sum(movable, axis=tuple(range(-len(shape), 0)))
        reach = random.uniform(random.fold(key, 1)) ** (1 / ops.maximum(count, 1.0))
        return self.radius * direction * rows.per_row(reach, direction)

    def draw(self, x0: Tensor, key: Tensor) -> Tensor:
        return x0 + self.noise(key)

    def draw_far(self, x0: Tensor, key: Tensor) -> Tensor:
        shape = tuple(x0.shape[1:])
        noise = (2 * random.uniform(key, shape) - 1 if self.norm == "linf" else random.normal(key, shape)) * self.radius
        return x0 + noise / rows.per_row(ops.maximum(self.size(noise), 1e-12), noise)
