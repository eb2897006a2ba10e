"""Interval bounds: a box around each of a program's tensors for one batch, in `keras.ops`."""

import functools
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kerascov._src.backend import Tensor
from kerascov._src.core import rows
from kerascov._src.core.rows import TINY, rounding
from kerascov._src.problem.inputs import GAP
from kerascov._src.problem.threats.lp import LpBall
from kerascov._src.search.certification.steps import (
    VALUES,
    Affine,
    Box,
    Program,
    Shift,
    Weighted,
    ancestors,
    flat,
    with_unknown_rounding,
)

_WIDEST = 1e30  # A narrower box has room for so little rounding that no sum within the model can have overflowed.


class Ball(NamedTuple):
    """An ellipsoid, which each value may miss by `error`."""

    centre: Tensor
    axes: Tensor
    error: Tensor


class Boxes:
    """Each box holds the values that the model computes, with its rounding, on every input within the threat.

    Args:
        known: The ends of tensors that have tighter bounds than intervals would give.
        estimates: Leave rounding out, which suits training and proves nothing.
    """

    def __init__(
        self,
        program: Program,
        ball: LpBall,
        x0: Tensor,
        other_inputs: list[Tensor],
        known: dict[int, Any] | None = None,
        estimates: bool = False,
    ) -> None:
        self.program, self.ball, self._estimates = program, ball, estimates
        self._is_tight = known is not None  # beside linear bounds, one more pass costs little
        self._fixed = dict(enumerate(other_inputs, VALUES + 1))
        self._doubts: dict[int, Any] = {}
        self._radii = [ops.zeros_like(flat(x0)[:, :1])]
        layout, radius = program.problem.inputs, ball.radius
        # Each point near the data is rounded to float32, and the data was too unless the model does the same.
        is_rounded = 1.0 if program.takes_float64 or layout.integer_type else ops.sign(radius)
        # An integer input cuts fractions off.
        outer = ball.with_arrays(ball.arrays | {"radius": ops.ceil(radius)}) if layout.integer_type else ball
        lower, upper = outer.ends(x0)
        error = is_rounded * (rounding(4) * (ops.abs(x0) + ball.farthest(x0)) + TINY)
        box = Box(lower=ops.minimum(lower, x0), upper=ops.maximum(upper, x0))  # padding lies outside the bounds
        self._boxes = {i: Box(lower=ends[0], upper=ends[1]) for i, ends in (known or {}).items()}
        self._boxes[VALUES] = box if estimates else box.widened(error)
        if not estimates:  # the model sees NaN there, which no box holds
            self._radii.append(_WIDEST * ops.cast(ops.equal(x0, GAP), "float32"))
        if layout.integer_type:
            ends = np.iinfo(layout.integer_type)
            wraps = (box.lower < float(ends.min)) | (box.upper >= float(ends.max + 1))
            self._radii.append(_WIDEST * ops.cast(wraps, "float32"))
            if any(layout.types[i].kind == "f" for i in layout.chosen):
                error += ops.sign(radius)
        # An L2 ball stays one until a step mixes its values.
        self._balls = {VALUES: Ball(x0, ball.radius * ops.ones_like(x0), error)} if ball.norm == "l2" else {}

    def __getitem__(self, position: int) -> Box:
        self._reach(position)
        return self._box(position)

    def _reach(self, position: int) -> None:
        nodes = self.program.nodes
        for i in ancestors(nodes, [position], self._boxes):
            step: Any = nodes[i].step
            if nodes[i].fixed and i not in self._fixed:
                self._fixed[i] = step.point(*map(self._fixed.get, nodes[i].sources))
            elif not nodes[i].fixed and i not in self._boxes:
                box = self._through(step, [self._box(j) for j in nodes[i].sources])
                if isinstance(step, Affine) and step.terms:
                    self._radii.append(box.radius)
                self._boxes[i] = self._within_ball(i, box)

    def ball_at(self, position: int) -> Ball | None:
        """The L2 ball around a tensor that is only a scaled input."""
        if self._balls and position in self.program.leaves("l2"):
            self._reach(position)
        return self._balls.get(position)

    def in_range(self) -> Tensor:
        """For each input, as (inputs, 1), whether no value behind the boxes so far can be infinite or NaN."""
        return functools.reduce(ops.add, (ops.sum(flat(one), axis=1, keepdims=True) for one in self._radii)) < _WIDEST

    def _through(self, step: Any, boxes: list[Box]) -> Box:
        if self._is_tight and isinstance(step, Weighted):
            return step.around(*([getattr(boxes[0], part)] for part in ("centre", "radius", "size")))
        return step.interval(*boxes) if self._estimates else step.enclosure(*boxes)

    def _box(self, position: int) -> Box:
        if position not in self._boxes:
            given, step = self._fixed[position], self.program.nodes[position].step
            value = ops.cast(given, "float32")
            is_exact = keras.backend.standardize_dtype(given.dtype) == "float32" and not self.program.takes_float64
            box = Box(centre=value, radius=rounding(0 if is_exact else 4) * ops.abs(value))
            if getattr(step, "computes", False) and not self._estimates:
                box = with_unknown_rounding(box, self._doubt(position))
            self._boxes[position] = box
        return self._boxes[position]

    def _doubt(self, position: int) -> Tensor | float:
        """The share of its largest value by which rounding in the rules before it may have moved a tensor."""
        node: Any = self.program.nodes[position]
        if not node.fixed:
            box = self._boxes[position]
            share = rows.largest(flat(box.radius)) / ops.maximum(rows.largest(flat(box.size)), 1e8 * TINY)
            return ops.where(share < 0.5, 2 * share, ops.full_like(share, np.inf))  # or nothing of it is known
        if position not in self._doubts:
            self._doubts[position] = sum(map(self._doubt, node.sources[node.step.count :])) if node.step else 0.0
        return self._doubts[position]

    def _within_ball(self, position: int, box: Box) -> Box:
        node = self.program.nodes[position]
        step, source = node.step, node.sources[0]
        if (
            source not in self._balls
            or not isinstance(step, Affine)
            or not (step.one_to_one or isinstance(step, Weighted))
        ):
            return box
        ball = self._balls[source]
        centre, error = (
            step.point(ball.centre),
            step.spread([ball.error], [ops.abs(ball.centre) + ball.axes + ball.error]),
        )
        if isinstance(step, Shift):
            error = ball.error + rounding(8) * (ops.abs(centre) + ball.axes + ball.error)
        if not isinstance(step, Weighted):
            if node.size <= self.program.nodes[source].size or step.absolute is None:  # broadcast copies are no ball
                self._balls[position] = Ball(centre, (step.absolute or step.linear)(ball.axes), error)
            return box
        reach = ops.sqrt(ops.relu(step.squared(ops.square(ball.axes) + TINY)) + TINY) + error
        return Box(lower=ops.maximum(box.lower, centre - reach), upper=ops.minimum(box.upper, centre + reach))
