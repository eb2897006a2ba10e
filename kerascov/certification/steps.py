"""The few kinds of step that every supported layer is made of, each with its rules for bounds."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from kerascov import backend
from kerascov.backend import Tensor

_CELLS = 8  # into which a smooth curve's interval is cut


class Box:
    """Bounds on each value. It is given its ends, or its centre and radius, and works out the others if asked."""

    def __init__(self, **given: Tensor) -> None:
        vars(self).update(given)

    lower = functools.cached_property(lambda self: self.centre - self.radius)
    upper = functools.cached_property(lambda self: self.centre + self.radius)
    centre = functools.cached_property(lambda self: (self.upper + self.lower) * 0.5)
    radius = functools.cached_property(lambda self: (self.upper - self.lower) * 0.5)


class Lines(NamedTuple):
    """low_slope × z + low_shift ≤ f(z) ≤ high_slope × z + high_shift within a box. Each is (inputs, values)."""

    low_slope: Tensor
    low_shift: Tensor | None
    high_slope: Tensor
    high_shift: Tensor

    def pull_back(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """(weights on z, a constant) whose sum is at most that of these weights on f(z)."""
        negative = ops.minimum(weights, 0.0)
        if self.low_shift is None:
            constant = dot(negative, self.high_shift)
        else:
            constant = dot(weights, self.low_shift) + dot(negative, self.high_shift - self.low_shift)
        return weights * self.low_slope[:, None] + negative * (self.high_slope - self.low_slope)[:, None], constant


def flat(values: Tensor) -> Tensor:
    return ops.reshape(values, (-1, math.prod(values.shape[1:])))


def dot(weights: Tensor, values: Tensor) -> Tensor:
    """Of (inputs, functions, values) with (inputs, values)."""
    return ops.matmul(weights, values[:, :, None])[:, :, 0]


def transposed(function: Callable[[Tensor], Tensor], shape: tuple[int, ...], weights: Tensor) -> Tensor:
    """Weights on the outputs of a linear function, as weights on its inputs of this shape."""
    count, rows = weights.shape[1], ops.shape(weights)[0] * weights.shape[1]
    with backend.fast_kernels():
        outputs, pull_back = backend.vjp(function, ops.zeros((rows, *shape), "float32"))
        found = pull_back(ops.reshape(weights, (-1, *outputs.shape[1:])))
    return ops.reshape(found, (-1, count, math.prod(shape)))


class Step:
    """A function of earlier tensors. One that gives only `interval` is a wall at which linear bounds stop."""

    def point(self, *inputs: Tensor) -> Tensor:
        raise NotImplementedError

    def interval(self, *boxes: Box) -> Box:
        raise NotImplementedError

    def in_training(self, *inputs: Tensor) -> "Step":
        """The step as it is while this clean batch is trained on."""
        return self

    def is_open(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """Where tighter bounds on its input would give tighter ones on its output."""
        return upper > lower


@dataclass(eq=False)
class Affine(Step):
    """linear(inputs) + shift().

    Attributes:
        absolute: `linear` with the absolute values of its weights, if any of them may be negative.
        squared: The same with their squares. Only a step that mixes values with weights of its own has it.
        one_to_one: Each output is a multiple of at most one input, which no other output has.
    """

    linear: Callable[..., Tensor]
    shift: Callable[[], Tensor] | None = None
    absolute: Callable[..., Tensor] | None = None
    squared: Callable[[Tensor], Tensor] | None = None
    one_to_one: bool = False
    trained: Callable[[Tensor], "Affine"] | None = None

    def point(self, *inputs: Tensor) -> Tensor:
        return self.linear(*inputs) if self.shift is None else self.linear(*inputs) + self.shift()

    def interval(self, *boxes: Box) -> Box:
        if self.absolute is None and any("centre" not in vars(box) for box in boxes):
            return Box(lower=self.point(*(b.lower for b in boxes)), upper=self.point(*(b.upper for b in boxes)))
        radius = (self.absolute or self.linear)(*(box.radius for box in boxes))
        return Box(centre=self.point(*(box.centre for box in boxes)), radius=radius)

    def in_training(self, *inputs: Tensor) -> Step:
        return self.trained(*inputs) if self.trained else self


@dataclass(eq=False)
class Curve(Step):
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

    def is_open(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        if self.curvature != 0:
            return upper > lower
        return np.any([(lower < corner) & (corner < upper) for corner in self.corners], axis=0)

    def lines(self, box: Box) -> Lines:
        """Two lines parallel to the chord, or level ones where those lie closer together."""
        level, width = self.interval(box), box.upper - box.lower
        slope = (self.function(box.upper) - self.function(box.lower)) / ops.where(width > 0, width, 1.0)
        cells = _CELLS if self.curvature else 1
        points = [box.upper, *(box.lower + width * (i / cells) for i in range(cells)), *self._corners_in(box)]
        gaps = [self.function(z) - slope * z for z in points]
        sag = (self.curvature or 0.0) * ops.square(width / cells) / 8  # of the curve between two points
        low, high = functools.reduce(ops.minimum, gaps) - sag, functools.reduce(ops.maximum, gaps) + sag
        sloped = ops.logical_and(high - low < level.upper - level.lower, self.curvature is not None)
        slope, low, high = (
            flat(ops.where(sloped, *pair)) for pair in ((slope, 0.0), (low, level.lower), (high, level.upper))
        )
        return Lines(slope, low, slope, high)

    def _corners_in(self, box: Box) -> list[Tensor]:
        return [ops.minimum(ops.maximum(box.lower, corner), box.upper) for corner in self.corners]


class Relu(Curve):
    def __init__(self) -> None:
        super().__init__(ops.relu, (0.0,))

    def lines(self, box: Box) -> Lines:
        """The chord above. Below, any slope from 0 to 1 would hold, and this one leaves the least area."""
        below, above = ops.relu(-flat(box.lower)), ops.relu(flat(box.upper))
        chord = above / ops.maximum(above + below, 1e-37)
        return Lines(ops.cast(above > below, "float32"), None, chord, chord * below)


@dataclass(eq=False)
class MaxPool(Step):
    """`windows(shape)` gives, for each flattened output, the positions that it is the largest of."""

    pool: Callable[[Tensor], Tensor]
    windows: Callable[[tuple[int, ...]], np.ndarray]

    def point(self, *inputs: Tensor) -> Tensor:
        return self.pool(*inputs)

    def interval(self, *boxes: Box) -> Box:
        return Box(lower=self.pool(boxes[0].lower), upper=self.pool(boxes[0].upper))

    def pull_back(self, box: Box, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Below lies the value of highest lower end, t. Above lies t + Σ relu(z − t) by its chords, or the top."""
        windows = self.windows(tuple(box.lower.shape[1:]))
        lower, upper = (ops.take(flat(end), windows, axis=1) for end in (box.lower, box.upper))
        floor, top = ops.amax(lower, axis=2), ops.amax(upper, axis=2)
        leader = ops.one_hot(ops.argmax(lower, axis=2), windows.shape[1], dtype="float32")
        reach = ops.relu(upper - floor[:, :, None])
        sloped = floor + 0.5 * ops.sum(reach, axis=2) < top
        slopes = ops.where(sloped[:, :, None], reach / ops.maximum(upper - lower, 1e-37), 0.0)
        shift = ops.where(sloped, floor - ops.sum(slopes * lower, axis=2), top)
        positive, negative = ops.maximum(weights, 0.0), ops.minimum(weights, 0.0)
        spread = positive[..., None] * leader[:, None] + negative[..., None] * slopes[:, None]
        size, count = math.prod(box.lower.shape[1:]), weights.shape[1]
        summed = ops.segment_sum(ops.transpose(ops.reshape(spread, (-1, windows.size))), windows.ravel(), size)
        return ops.reshape(ops.transpose(summed), (-1, count, size)), dot(negative, shift)


@dataclass(eq=False)
class OwnRule(Step):
    """A layer with an interval rule of the user's."""

    layer: Any
    rule: Callable[..., tuple[Tensor, Tensor]]

    def point(self, *inputs: Tensor) -> Tensor:
        return self.layer(inputs[0] if len(inputs) == 1 else list(inputs))

    def interval(self, *boxes: Box) -> Box:
        ends = [box.lower for box in boxes], [box.upper for box in boxes]
        lower, upper = self.rule(self.layer, *(one[0] if len(boxes) == 1 else one for one in ends))
        return Box(lower=ops.cast(lower, "float32"), upper=ops.cast(upper, "float32"))


@dataclass(eq=False)
class Fixed(Step):
    """Anything at all, on inputs that the threat does not reach."""

    function: Callable[..., Tensor]

    def point(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


@dataclass(eq=False)
class Unbounded(Step):
    """A layer without a rule. It is refused only if the judged output depends on it."""

    reason: str
    squash: str = ""  # "softmax" or "log_softmax", if it is one, since a last one is left out
