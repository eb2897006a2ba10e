"""The Lp ball: any change up to a budget."""

import copy
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.core import losses, random, rows
from kerascov._src.core.errors import First, InputError, one_of, row_number, warn, whole_number
from kerascov._src.problem.threats.base import (
    QUICK,
    STANDARD,
    AttackSpec,
    ContinuousThreat,
    Region,
    box,
    gradient_attacks,
    mask_by_input,
)
from kerascov._src.problem.threats.space import (
    InputSpace,
    array_bounds,
    check_series,
    exact_repr,
    is_image,
    numbers,
    plain,
    series_names,
    show,
    spread,
)


class Threat(ContinuousThreat):
    """What an attacker may do: any change up to a budget, which leaves the values within their bounds.

    Args:
        eps: The budget, in the units of the bounds: a number, or one for each channel or feature.
        norm: "linf" limits the change of each value, and "l2" the Euclidean length of the whole change.
        bounds: The lowest and highest valid value, either of which may be infinite. Unless `space` gives them, they are
            (0, 1), or none for a table or a series that looks standardised: it has values below 0, and beyond ±1.
        mask: True for the features that may change. The others stay bit for bit. With one more axis in front, it has a
            row for each input.
        space: A `kc.InputSpace`, for a model that takes scaled pixels. `eps` is then in pixels.
        levels: Allow only this many evenly spaced values between the bounds. With 256, findings still fool the model
            after being saved as 8-bit images.

    Example:
        ```python
        threat = kc.Threat(8 / 255)  # each value moves by at most 8 grey levels
        noisy = threat.sample(x)
        ```
    """

    def __init__(
        self,
        eps: ArrayLike,
        norm: str = "linf",
        bounds: tuple[ArrayLike, ArrayLike] | None = None,
        *,
        mask: ArrayLike | None = None,
        space: InputSpace | None = None,
        levels: int | None = None,
    ) -> None:
        self.eps = plain(numbers("eps", eps))
        self._series = series_names(eps=eps, mask=mask)
        if np.any(self.eps < 0):
            raise InputError(f"eps cannot be negative; got {show(eps)}.")
        self.norm = one_of("norm", norm, ("linf", "l2"))
        if space is not None and not isinstance(space, InputSpace):
            raise InputError(f"space must be a kc.InputSpace; got {space!r}.")
        if space is not None and bounds is not None:
            raise InputError("Give bounds= or space=, not both: an InputSpace has bounds of its own.")
        self.space = space or (InputSpace() if bounds is None else InputSpace(bounds))
        self._is_assumed, self.mask = space is None and bounds is None and levels is None, None
        if mask is not None:
            values = numbers("mask", mask)
            if not np.isin(values, (0, 1)).all():
                raise InputError("mask must hold True for each feature that may change, and False elsewhere.")
            self.mask = values.astype(bool)
        self.levels = None if levels is None else whole_number("levels", levels, 2)
        if levels is not None and not all(np.isfinite(bound).all() for bound in self.bounds):
            raise InputError("levels= needs finite bounds.")

    @property
    def bounds(self) -> tuple[Any, Any]:
        return self.space.bounds

    def with_eps(self, eps: ArrayLike) -> "Threat":
        """The same threat with another budget."""
        return self._with(eps, self.mask, self.space)

    def for_data(self, values: np.ndarray) -> "Threat":
        """Images and data from -1 to 1 have bounds, which are then to be stated."""
        if not self._is_assumed or values.ndim > 3 or not ((values < -1e-3).any() and (np.abs(values) > 1.001).any()):
            return self
        return self._with(self.eps, self.mask, InputSpace((-np.inf, np.inf)))

    def like(self, other: Any) -> "Threat":
        is_shared = self._is_assumed and isinstance(other, Threat) and other._is_assumed
        return self._with(self.eps, self.mask, other.space) if is_shared and other.bounds != self.bounds else self

    def _with(self, eps: ArrayLike, mask: Any, space: InputSpace) -> "Threat":
        other = copy.copy(self)
        vars(other).update(vars(Threat(eps, self.norm, mask=mask, space=space, levels=self.levels)))
        other._is_assumed, other._series = self._is_assumed, self._series | other._series
        return other

    @property
    def budget(self) -> float:
        return float(np.max(self.eps))

    def region(self, shape: tuple[int, ...]) -> Any:
        return LpBall.of(self, shape)

    def check_columns(self, columns: list[Any]) -> None:
        check_series(self, columns)
        super().check_columns(columns)

    def check_inputs(self, x: np.ndarray, rows: First = 0) -> None:
        super().check_inputs(x, rows)
        if self.levels is not None:
            self.region(x.shape[1:]).check_levels(x, rows)
        if len(x) and (np.min(rows) == 0 or np.ptp(rows) >= len(x)):  # the first batch, or a sample
            self._warn_about_scale(x)

    def _warn_about_scale(self, x: np.ndarray) -> None:
        width = np.subtract(*self.bounds[::-1])
        if np.ndim(width) or np.ndim(self.eps) or not np.isfinite(width):
            return
        reach = self.eps / (math.sqrt(x[0].size) if self.norm == "l2" else 1)
        bounds = f"({show(self.bounds[0])}, {show(self.bounds[1])})"
        if reach > width:
            warn(f"eps={self.eps:g} exceeds the whole range {bounds}. Was it meant for pixels from 0 to 255?")
        elif width == 255 and 0 < self.eps < 0.5:
            warn(f"eps={self.eps:g} is under half a pixel level in {bounds}. Was it meant for a range of 0 to 1?")
        elif width == 255 and 0 < np.ptp(self.space.to_pixels(x[:256])) <= 1:
            warn(f"The bounds are {bounds}, but the data spans at most 1. Was it already divided by 255?")

    def draw(self, x0: Any, random: Any) -> Any:
        return self.region(tuple(x0.shape[1:])).draw(x0, random.integers(2**23))

    def contains(self, x: Any, x0: Any) -> Any:
        return self.region(tuple(x0.shape[1:])).contains(x, x0)

    def project(self, x: Any, x0: Any) -> Any:
        return self.region(tuple(x0.shape[1:])).project(x, x0)

    def direction(self, gradient: Any) -> Any:
        return self.region(tuple(gradient.shape[1:])).ascent(gradient)

    def default_attacks(self, effort: int, shape: tuple[int, ...], classes: int) -> list[AttackSpec]:
        options = {"queries": (500, 100, 400, 1000, 5000)[effort], "rescale": effort != STANDARD}
        search = AttackSpec("Square" if is_image(shape) else "RandomSearch", options, fallback=effort == QUICK)
        return [*gradient_attacks(effort, classes), search]

    def _key_word(self) -> str:
        return self.norm

    def identity(self) -> str:
        return exact_repr(self, self.space, self.eps, self.mask)

    def describe(self) -> str:
        parts = [f"eps={show(self.eps)}", f"norm={self.norm!r}"]
        if np.all(self.space.mean == 0) and np.all(self.space.std == 1):
            parts.append(f"bounds=({show(self.bounds[0])}, {show(self.bounds[1])})")
        else:
            parts.append(f"space={self.space!r}")
        if self.mask is not None:
            parts.append(f"mask=<{int(self.mask.sum())} of {self.mask.size} may change>")
        if self.levels is not None:
            parts.append(f"levels={self.levels}")
        return f"Threat({', '.join(parts)})"

    def __str__(self) -> str:
        levels = 255 * self.budget
        is_grey = (
            np.all(np.subtract(*self.bounds[::-1]) == 1) and 1 <= levels < 50 and abs(levels - round(levels)) < 1e-4
        )
        size = f"{levels:.0f}/255" if is_grey else f"{self.budget:.3g}"
        limit = f"up to {size} in each value" if self.norm == "linf" else f"a total length (L2) of up to {size}"
        notes = {"less in some features": np.ptp(self.eps) > 0, "with some features held still": self.mask is not None}
        return ", ".join([f"changes of {limit}", *(note for note, holds in notes.items() if holds)])


def for_inputs(threat: Any, shape: tuple[int, ...], rows: Any) -> Any:
    """The threat for some of the inputs, which differs only if its mask has a row for each."""
    if (mask := mask_by_input(threat, shape)) is None:
        return threat
    return threat._with(threat.eps, mask[rows], threat.space)


def threat_config(threat: Any) -> dict[str, Any] | None:
    """The arguments that rebuild the threat, beside its space. A user's own is code, which files do not hold."""
    if not isinstance(threat, Threat):
        return None
    return {"eps": threat.eps, "norm": threat.norm, "mask": threat.mask, "levels": threat.levels}


def moved(x0: Tensor, move: Tensor) -> Tensor:
    """x0 + move. Where float32 is coarse beside the move, it rounds towards x0, so that a budget holds."""
    x, maths = x0 + move, cast(Any, np if isinstance(x0, np.ndarray) and isinstance(move, np.ndarray) else ops)
    # Over half a spacing, so it rounds to a whole one.
    nearer = x - maths.sign(move) * maths.minimum(maths.abs(x), 1e38) * rows.rounding(1.01)
    return maths.where(maths.abs(x - x0) > (1 + 1e-5) * maths.abs(move), nearer, x)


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

    def ends(self, x0: Any) -> tuple[Any, Any]:
        """The lowest and highest allowed values."""
        return ops.maximum(x0 - self.radius, self.low), ops.minimum(x0 + self.radius, self.high)

    def farthest(self, x0: Tensor) -> Tensor:
        """At least as far as each value may move."""
        return self.radius

    def extent(self, x: Tensor, x0: Tensor) -> Tensor:
        return self.size(x - x0)

    def contains(self, x: Tensor, x0: Tensor) -> Tensor:
        return rows.largest(self.project(x, x0) - x) <= 1e-5 * (1 + rows.largest(x))

    def projector(self, x0: Tensor) -> Callable[[Tensor], Tensor]:
        """The box comes first, so that no L2 budget is spent outside it."""
        if self.norm == "linf":
            below, above = moved(x0, -self.radius), moved(x0, self.radius)
            lowest, highest = (ops.minimum(ops.maximum(end, below), above) for end in (self.low, self.high))
            if len(self.arrays["free"].shape) < len(x0.shape):
                return lambda x: ops.minimum(ops.maximum(x, lowest), highest)
            return lambda x: ops.where(self.arrays["free"] > 0, ops.minimum(ops.maximum(x, lowest), highest), x0)

        def onto_ball(x: Tensor) -> Tensor:
            x = ops.minimum(ops.maximum(x, self.low), self.high)
            excess = rows.per_row(self.size(x - x0), x)
            x = ops.where(excess > 1, moved(x0, (x - x0) / ops.maximum(excess, 1.0)), x)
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
