"""The few kinds of step that every supported layer is made of, each with its rules for bounds and for rounding."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from kerascov._src.backend import Tensor
from kerascov._src.core import rows
from kerascov._src.core.rows import TINY, rounding
from kerascov._src.problem.problem import Problem

_CELLS = 8  # into which a smooth curve's interval is cut
# In roundings. Libraries state no limit for their smooth functions, and the tests find less than a tenth of this one.
_SMOOTH_ERROR, _STRAIGHT_ERROR = 256, 8
_LONG_SUM, _PARTS = 256, 16


class Box:
    """Bounds on each value. It is given its ends, or its centre and radius, and works out the others if asked.

    That rounds, which the steps that round anyway allow for. The others keep the form that was given.
    """

    def __init__(self, **given: Tensor) -> None:
        vars(self).update(given)
        self.is_centred = "centre" in given

    lower = functools.cached_property(lambda self: self.centre - self.radius)
    upper = functools.cached_property(lambda self: self.centre + self.radius)
    centre = functools.cached_property(lambda self: (self.upper + self.lower) * 0.5)
    radius = functools.cached_property(lambda self: (self.upper - self.lower) * 0.5)
    size = functools.cached_property(lambda self: ops.abs(self.centre) + self.radius)

    def widened(self, room: Tensor) -> "Box":
        return Box(lower=self.lower - room, upper=self.upper + room)


class Lines(NamedTuple):
    """low_slope × t + low_shift ≤ f(origin + t) ≤ high_slope × t + high_shift within a box. Each is (inputs, values).

    A pool's slopes have one more axis, for its window. `is_free` is 1 where any lower slope from 0 to 1 may be tried.
    """

    low_slope: Tensor
    low_shift: Tensor
    high_slope: Tensor
    high_shift: Tensor
    is_free: Tensor | float = 0.0
    origin: Tensor | float = 0.0


def flat(values: Tensor) -> Tensor:
    return ops.reshape(values, (-1, math.prod(values.shape[1:])))


class BoundStep:
    """A function of earlier tensors. One that gives no lines is a wall at which linear bounds stop."""

    def point(self, *inputs: Tensor) -> Tensor:
        raise NotImplementedError

    def interval(self, *boxes: Box) -> Box:
        """As if nothing were rounded."""
        raise NotImplementedError

    def enclosure(self, *boxes: Box) -> Box:
        """`interval`, with room for the model's rounding and for its own."""
        return self.interval(*boxes)

    def in_training(self, *inputs: Tensor) -> "BoundStep":
        """The step as it is while this clean batch is trained on."""
        return self

    def is_open(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """Where tighter bounds on its input would give tighter ones on its output."""
        return upper > lower


@dataclass(eq=False)
class Affine(BoundStep):
    """linear(inputs) + shift().

    Attributes:
        terms: The most roundings that one term of an output goes through, in any order of summation. 0 if it copies.
        absolute: `linear` with the absolute values of its weights, if any of them may be negative.
        one_to_one: Each output is a multiple of at most one input.
        shift_size: The sum of the sizes of the shift's parts, if those may cancel.
        fan_out: The most outputs that one input reaches, if that does not follow from `terms` and the shapes.
        interpolates: Its weights come from rounded coordinates, so a value of weight 0 may still be felt.
        coarseness: The relative error of a product on a device that shortens its operands, as TF32 does.
    """

    linear: Callable[..., Tensor]
    terms: int
    shift: Callable[[], Tensor] | None = None
    absolute: Callable[..., Tensor] | None = None
    one_to_one: bool = False
    trained: Callable[[Tensor], "Affine"] | None = None
    shift_size: Callable[[], Tensor] | None = None
    fan_out: float | None = None
    interpolates: bool = False
    coarseness: float = 0.0

    def point(self, *inputs: Tensor) -> Tensor:
        return self.linear(*inputs) if self.shift is None else self.linear(*inputs) + self.shift()

    def interval(self, *boxes: Box) -> Box:
        if self.absolute is None and not all(box.is_centred for box in boxes):
            return Box(lower=self.point(*(b.lower for b in boxes)), upper=self.point(*(b.upper for b in boxes)))
        radius = (self.absolute or self.linear)(*(box.radius for box in boxes))
        return Box(centre=self.point(*(box.centre for box in boxes)), radius=radius)

    def enclosure(self, *boxes: Box) -> Box:
        if not self.terms:
            return self.interval(*boxes)
        radius = self.spread([box.radius for box in boxes], [box.size for box in boxes])
        return Box(centre=self.point(*(box.centre for box in boxes)), radius=radius)

    def spread(self, distances: Sequence[Tensor], sizes: Sequence[Tensor]) -> Tensor:
        """How far the model's output may lie from `point`, if the two have inputs this far apart.

        `sizes` are at least the distances, and the sizes of either's inputs.
        """
        absolute = self.absolute or self.linear
        if not self.terms:
            return absolute(*distances)
        # The model rounds and so does `point`. The other six are for this function, and for a box's change of form.
        share = rounding(2 * self.terms + 6) + self.coarseness
        if self.interpolates:
            sizes = [rows.per_row(rows.largest(size), size) for size in sizes]
        spread = absolute(*(distance + share * size for distance, size in zip(distances, sizes, strict=True)))
        if self.shift is None:
            return spread + TINY
        return spread + (share * ops.abs((self.shift_size or self.shift)()) + TINY)

    def around(self, centres: Sequence[Tensor], distances: Sequence[Tensor], sizes: Sequence[Tensor]) -> Box:
        """`point` and `spread`, as tight as they can be had."""
        return Box(centre=self.point(*centres), radius=self.spread(distances, sizes))

    def in_training(self, *inputs: Tensor) -> BoundStep:
        return self.trained(*inputs) if self.trained else self


class Shift(Affine):
    """x + shift() as one float32 addition. It errs by a share of its result, however large the two parts are."""

    def __init__(self, shift: Callable[[], Tensor]) -> None:
        super().__init__(lambda x: x, 1, shift, one_to_one=True)

    def enclosure(self, *boxes: Box) -> Box:
        return Box(lower=self.point(boxes[0].lower), upper=self.point(boxes[0].upper))  # rounding keeps the order

    def around(self, centres: Sequence[Tensor], distances: Sequence[Tensor], sizes: Sequence[Tensor]) -> Box:
        centre = self.point(*centres)
        return Box(centre=centre, radius=distances[0] + rounding(8) * (ops.abs(centre) + distances[0]))


class Weighted(Affine):
    """`apply(x, kernel()) + shift()`, where an output sums `count` products and an input meets `fan_out` weights."""

    def __init__(
        self,
        apply: Callable[[Tensor, Tensor], Tensor],
        kernel: Callable[[], Tensor],
        shift: Any,
        count: int,
        fan_out: int,
    ) -> None:
        self._apply, self._kernel, self._count = apply, kernel, count
        terms = count + 2  # with the bias, and the rounding of float64 weights
        super().__init__(
            lambda x: apply(x, kernel()), terms, shift, lambda x: apply(x, ops.abs(kernel())), fan_out=fan_out
        )

    def squared(self, x: Tensor) -> Tensor:
        return self._apply(x, ops.square(self._kernel()) + TINY)

    def around(self, centres: Sequence[Tensor], distances: Sequence[Tensor], sizes: Sequence[Tensor]) -> Box:
        """A deep network magnifies the room left in its first layers, so this spends one more pass on leaving less.

        In any order, no partial sum passes that of all the terms of one sign, and each addition errs by half a unit in
        its last place. Adding 0 is exact.
        """
        parts = _PARTS if self._apply is ops.matmul and self._count > _LONG_SUM else 1
        length, kernel = math.ceil(self._count / parts), self._kernel()

        def product(x: Tensor, weights: Tensor) -> Tensor:
            """Short sums round less, which we can arrange for our own."""
            if parts == 1:
                return self._apply(x, weights)
            return sum(x[..., i : i + length] @ weights[i : i + length] for i in range(0, self._count, length))

        centre, grown = product(centres[0], kernel), 1 + rounding(self.terms + 4)
        moved = (1 + rounding(length + parts + 4)) * product(distances[0], ops.abs(kernel))
        total = grown * self._apply(sizes[0], ops.abs(kernel))
        if self.shift is not None:
            centre, total = centre + self.shift(), total + ops.abs(self.shift())
        peak = (total + ops.abs(centre) + moved) * (0.5 * (grown + self.coarseness) ** 4)
        addition = rounding(1) * 2.0 ** ops.floor(ops.log2(peak + TINY) + 1e-4)
        additions = rows.per_row(ops.minimum(ops.sum(ops.sign(flat(sizes[0])), axis=1), self._count), total)
        ours = ops.minimum(additions * addition, rounding(length) * total + parts * addition)
        room = additions * addition + ours + (rounding(8) + self.coarseness) * total + TINY
        return Box(centre=centre, radius=moved + 1.001 * room)


@dataclass(eq=False)
class Curve(BoundStep):
    """An activation, which acts on each value by itself.

    Attributes:
        corners: Where it has a kink or turns round. Between them it is monotone.
        curvature: The most that its second derivative is in size between them, or None if there is no such limit.
    """

    function: Callable[[Tensor], Tensor]
    corners: tuple[float, ...] = ()
    curvature: float | None = 0.0
    rises: bool = True

    def point(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)

    def interval(self, *boxes: Box) -> Box:
        (box,) = boxes
        if self.rises:
            return Box(lower=self.function(box.lower), upper=self.function(box.upper))
        values = [self.function(z) for z in (box.lower, box.upper, *self._corners_in(box))]
        return Box(lower=functools.reduce(ops.minimum, values), upper=functools.reduce(ops.maximum, values))

    def enclosure(self, *boxes: Box) -> Box:
        level = self.interval(*boxes)
        return level.widened(self.error(boxes[0], level))

    def error(self, box: Box, level: Box) -> Tensor:
        """How far the model's value and ours may be from the true one, together. `level` is the box's `interval`."""
        size = level.size if self.rises else level.size + box.size  # z times a gate inherits the gate's error
        if self.curvature == 0:
            return rounding(_STRAIGHT_ERROR) * (size + max(map(abs, self.corners))) + TINY
        return rounding(_SMOOTH_ERROR) * (size + max(self.curvature or 0, 1))

    def is_open(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        if self.curvature != 0:
            return upper > lower
        return np.any([(lower < corner) & (corner < upper) for corner in self.corners], axis=0)

    def lines(self, box: Box) -> Lines:
        """Two lines parallel to the chord, or level ones where those lie closer together.

        A narrow box's chord is mostly noise, which a compiler may work out twice. So the lines start at the box.
        """
        level, width = self.interval(box), box.upper - box.lower
        slope = (self.function(box.upper) - self.function(box.lower)) / (width + rounding(8) * box.size + TINY)
        cells = _CELLS if self.curvature else 1
        points = [box.upper, *(box.lower + width * (i / cells) for i in range(cells)), *self._corners_in(box)]
        gaps = [self.function(z) - slope * (z - box.lower) for z in points]
        low, high = functools.reduce(ops.minimum, gaps), functools.reduce(ops.maximum, gaps)
        if self.curvature:
            sag = self.curvature * ops.square(width / cells + rounding(8) * box.size) / 8  # between two points
            low, high = low - sag, high + sag
        sloped = ops.logical_and(high - low < level.upper - level.lower, self.curvature is not None)
        slope, error = flat(ops.where(sloped, slope, ops.zeros_like(slope))), self.error(box, level)
        low, high = ops.where(sloped, low, level.lower) - error, ops.where(sloped, high, level.upper) + error
        return Lines(slope, flat(low), slope, flat(high), origin=box.lower)

    def _corners_in(self, box: Box) -> list[Tensor]:
        return [ops.minimum(ops.maximum(box.lower, corner), box.upper) for corner in self.corners]


class Relu(Curve):
    def __init__(self) -> None:
        super().__init__(ops.relu, (0.0,))

    def enclosure(self, *boxes: Box) -> Box:
        return self.interval(*boxes)

    def lines(self, box: Box) -> Lines:
        """The chord above. Below, any slope from 0 to 1 would hold, and this one leaves the least area."""
        below, above = ops.relu(-flat(box.lower)), ops.relu(flat(box.upper))
        chord, is_free = above / ops.maximum(above + below, 1e-37), ops.sign(ops.minimum(above, below))
        return Lines(ops.cast(above > below, "float32"), ops.zeros_like(chord), chord, chord * below, is_free)


@dataclass(eq=False)
class MaxPool(BoundStep):
    """`windows(shape)` gives, for each flattened output, the positions that it is the largest of."""

    pool: Callable[[Tensor], Tensor]
    windows: Callable[[tuple[int, ...]], np.ndarray]

    def point(self, *inputs: Tensor) -> Tensor:
        return self.pool(*inputs)

    def interval(self, *boxes: Box) -> Box:
        return Box(lower=self.pool(boxes[0].lower), upper=self.pool(boxes[0].upper))

    def lines(self, box: Box) -> Lines:
        """Below lies the value of highest lower end, t. Above lies t + Σ relu(z − t) by its chords, or the top."""
        windows = self.windows(tuple(box.lower.shape[1:]))
        lower, upper = (ops.take(flat(end), windows, axis=1) for end in (box.lower, box.upper))
        floor, top = ops.amax(lower, axis=2), ops.amax(upper, axis=2)
        leader = ops.one_hot(ops.argmax(lower, axis=2), windows.shape[1], dtype="float32")
        reach = ops.relu(upper - floor[:, :, None])
        sloped = floor + 0.5 * ops.sum(reach, axis=2) < top
        slopes = ops.where(sloped[:, :, None], reach / ops.maximum(upper - lower, 1e-37), ops.zeros_like(reach))
        shift = ops.where(sloped, floor - ops.sum(slopes * lower, axis=2), top)
        return Lines(leader, ops.zeros_like(shift), slopes, shift)


@dataclass(eq=False)
class OwnRule(BoundStep):
    """A layer with an interval rule of the user's."""

    layer: Any
    rule: Callable[..., tuple[Tensor, Tensor]]

    def point(self, *inputs: Tensor) -> Tensor:
        return ops.cast(self.layer(inputs[0] if len(inputs) == 1 else list(inputs), training=False), "float32")

    def interval(self, *boxes: Box) -> Box:
        ends = [box.lower for box in boxes], [box.upper for box in boxes]
        lower, upper = self.rule(self.layer, *(one[0] if len(boxes) == 1 else one for one in ends))
        return Box(lower=ops.cast(lower, "float32"), upper=ops.cast(upper, "float32"))

    def enclosure(self, *boxes: Box) -> Box:
        return with_unknown_rounding(self.interval(*boxes))


@dataclass(eq=False)
class Fixed(BoundStep):
    """Keras's own pass of anything at all, on inputs that the threat does not reach.

    It takes its first `count` sources. Any others are the same tensors as their rules bound them.
    """

    function: Callable[..., Tensor]
    count: int
    computes: bool = True

    def point(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs[: self.count])


@dataclass(eq=False)
class Unbounded(BoundStep):
    """A layer without a rule. It is refused only if the judged output depends on it."""

    reason: str
    squash: str = ""  # "softmax" or "log_softmax", if it is one over all of a row, since a last one is left out


def with_unknown_rounding(box: Box, inherited: Tensor | float = 0.0) -> Box:
    """Room for code that cannot be read, as a share of each input's largest value, on top of an `inherited` share."""
    return box.widened(rows.per_row((rounding(_SMOOTH_ERROR) + inherited) * rows.largest(flat(box.size)), box.size))


VALUES = 0  # the position of the perturbed values. The other inputs follow them.


class Node(NamedTuple):
    step: BoundStep | None  # None for an input
    sources: tuple[int, ...]
    shape: tuple[int, ...]
    path: str
    fixed: bool  # the threat does not reach it, and its value is Keras's own

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """`nodes` holds, in order, the perturbed values and what the `head` depends on.

    Attributes:
        takes_float64: Whether an input keeps more of the data than our float32 copy has.
        key: Identifies it, for `backend.compile`.
    """

    problem: Problem
    nodes: dict[int, Node]
    head: int
    takes_float64: bool
    key: Any

    def leaves(self, norm: str) -> set[int]:
        """The inputs after their scaling. Linear bounds stop there, since a box is still exact."""

        def readers(i: int) -> list[int]:
            return [j for j, node in self.nodes.items() if i in node.sources]

        def last(i: int) -> int:
            if len(following := readers(i)) != 1:
                return i
            node = self.nodes[following[0]]
            exact = isinstance(node.step, Affine) and node.step.one_to_one and node.size == self.nodes[i].size
            return last(following[0]) if exact else i

        return set(map(last, readers(VALUES) if norm == "linf" else [VALUES]))  # an L2 ball ties its parts together

    def in_training(self, values: Tensor, other_inputs: list[Tensor]) -> "Program":
        """With the statistics of this clean batch, which batch normalisation also remembers."""
        found, nodes = dict(enumerate([values, *other_inputs])), dict(self.nodes)
        for i in ancestors(nodes, [i for i, node in nodes.items() if getattr(node.step, "trained", None)]):
            if (node := nodes[i]).step is not None:
                inputs = [found[j] if node.fixed else ops.cast(found[j], "float32") for j in node.sources]
                nodes[i] = node._replace(step=(step := node.step.in_training(*inputs)))
                found[i] = step.point(*inputs)
        return dataclasses.replace(self, nodes=nodes)


def ancestors(nodes: dict[int, Node], ends: list[int], known: Any = ()) -> list[int]:
    """In order, the ends and all that they depend on, without going beyond the `known`."""
    needed = set(ends)
    for i in reversed(nodes):
        needed.update(nodes[i].sources if i in needed and i not in known else ())
    return sorted(needed)
