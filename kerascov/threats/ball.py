"""A threat as tensors in the model's units: the geometry that attacks and fuzzers move in."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from keras import ops

from kerascov import backend
from kerascov.backend import Tensor
from kerascov.core import losses, random, rows
from kerascov.core.errors import InputError, warn
from kerascov.threats.lp import Threat, mask_by_input
from kerascov.threats.space import array_bounds, check_bounds, show, spread

_GRID_TOLERANCE = 1e-3  # of one level: far above float32 rounding, far below a real difference


@dataclass(frozen=True, eq=False)
class LpBall:
    """The ball ‖δ / radius‖ ≤ 1 around an input, cut by the box [low, high].

    Pass `arrays` to a compiled function as shared data and rebuild `LpBall(norm, arrays)` there, so that
    a new budget needs no new trace. Every array has the shape of one input, except after `only`.
    """

    norm: str
    arrays: dict[str, Tensor]

    @classmethod
    def of(cls, threat: Threat, shape: tuple[int, ...]) -> "LpBall":
        space = threat.space
        low, high = array_bounds(space, shape)
        for_all = threat.mask is not None and mask_by_input(threat, shape) is None
        free = spread(space, "mask", threat.mask if for_all else True, shape)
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

    def only(self, free: Tensor | None) -> "LpBall":
        """With each input's own features held still where `free`, which has a row per input, is False."""
        if free is None:
            return self
        free = ops.cast(free, "float32")
        return LpBall(self.norm, {**self.arrays, "radius": self.radius * free, "free": self.arrays["free"] * free})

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
            if len(self.arrays["free"].shape) < len(x0.shape):
                return lambda x: ops.minimum(ops.maximum(x, lowest), highest)
            return lambda x: ops.where(self.arrays["free"] > 0, ops.minimum(ops.maximum(x, lowest), highest), x0)

        def onto_ball(x: Tensor) -> Tensor:
            x = ops.minimum(ops.maximum(x, self.low), self.high)
            excess = rows.per_row(self.size(x - x0), x)
            x = ops.where(excess > 1, x0 + (x - x0) / ops.maximum(excess, 1.0), x)
            return ops.where(self.radius > 0, x, x0)

        return onto_ball

    def snap(self, x: Tensor, x0: Tensor, *, in_ball: bool = True) -> Tensor:
        """A projected point made valid: on the threat's levels, if it has any, and with no step turned into padding."""
        if "level" in self.arrays:
            level = self.arrays["level"]
            wanted = (x - x0) / level
            moves = self._rounded_in_ball(wanted, x0) if in_ball and self.norm == "l2" else ops.round(wanted)
            if in_ball and self.norm == "linf":
                most = ops.floor(self.radius / level + _GRID_TOLERANCE)
                moves = ops.minimum(ops.maximum(moves, -most), most)
            x = ops.where(moves == 0, x0, self.clip(x0 + moves * level, x0))
        return self._unpadded(x, x0) if "padding" in self.arrays else x

    def _rounded_in_ball(self, wanted: Tensor, x0: Tensor) -> Tensor:
        """The whole moves of the same L2 size that point most nearly the same way.

        Plain rounding would give 0 wherever a change is spread thinly. The best moves are round(c × wanted) for the
        largest c that fits, and what is left of the size goes to the features that would round up next.
        """
        level = self.arrays["level"]
        fewest = ops.minimum(ops.ceil((self.low - x0) / level - _GRID_TOLERANCE), 0.0)
        most = ops.maximum(ops.floor((self.high - x0) / level + _GRID_TOLERANCE), 0.0)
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

    def _unpadded(self, x: Tensor, x0: Tensor) -> Tensor:
        def is_padding(x: Tensor) -> Tensor:
            return ops.all(x == self.arrays["padding"], axis=-1, keepdims=True)

        back = ops.sign(x0 - x) * self.arrays["level"] if "level" in self.arrays else 1e-4 * (x0 - x)
        x = ops.where(is_padding(x), x + back, x)
        return ops.where(is_padding(x), x0, x)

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
        shape = tuple((self.low if "low" in self.arrays else self.radius).shape)
        if self.norm == "linf":
            return self.radius * (2 * random.uniform(key, shape) - 1)
        movable = ops.cast(self.radius > 0, "float32")
        direction = rows.unit(random.normal(key, shape) * movable)
        count = ops.sum(movable, axis=tuple(range(-len(shape), 0)))
        reach = random.uniform(random.fold(key, 1)) ** (1 / ops.maximum(count, 1.0))
        return self.radius * direction * rows.per_row(reach, direction)


def check_inputs(threat: Threat, x: np.ndarray, first: int = 0) -> None:
    """Refuse clean inputs that the threat does not describe. `first` is the index of x[0]."""
    check_bounds(threat.space, x, first)
    if threat.levels is not None:
        region = LpBall.of(threat, x.shape[1:])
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
