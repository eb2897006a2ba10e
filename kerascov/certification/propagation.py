"""Bounds on a program's tensors for one batch, in `keras.ops`: boxes forwards, and linear functions backwards."""

import math
from typing import Any

from keras import ops

from kerascov.backend import Tensor
from kerascov.certification.program import VALUES, Program, ancestors
from kerascov.certification.steps import Affine, Box, Curve, Lines, MaxPool, dot, flat, transposed
from kerascov.models.objective import Conditions
from kerascov.threats.ball import LpBall

_MOST_FOLDED = 1 << 22  # weights for each input, beyond which the last layer is bounded like any other


class Propagation:
    """`known` holds the ends of tensors that have tighter bounds than intervals would give."""

    def __init__(
        self,
        program: Program,
        ball: LpBall,
        x0: Tensor,
        other_inputs: list[Tensor],
        known: dict[int, Any] | None = None,
    ) -> None:
        self._program, self._nodes = program, program.nodes
        lower, upper = ops.maximum(x0 - ball.radius, ball.low), ops.minimum(x0 + ball.radius, ball.high)
        self._boxes = {VALUES: Box(lower=ops.minimum(lower, x0), upper=ops.maximum(upper, x0))}  # padding lies outside
        self._boxes |= {i: Box(lower=ends[0], upper=ends[1]) for i, ends in (known or {}).items() if i != VALUES}
        self._fixed = dict(enumerate(other_inputs, VALUES + 1))
        # An L2 ball stays one, as (centre, semi-axes), until a step mixes its values.
        self._balls = {VALUES: (x0, ball.radius * ops.ones_like(x0))} if ball.norm == "l2" else {}
        self._lines: dict[int, Lines] = {}
        self._leaves = program.leaves(ball.norm)

    def box(self, position: int) -> Box:
        for i in ancestors(self._nodes, [position], self._boxes):
            node = self._nodes[i]
            if node.fixed and i not in self._fixed:
                self._fixed[i] = node.step.point(*(self._fixed[j] for j in node.sources))  # type: ignore[union-attr]
            elif not node.fixed and i not in self._boxes:
                self._boxes[i] = self._within_ball(i, node.step.interval(*map(self._box_of, node.sources)))  # type: ignore[union-attr]
        return self._box_of(position)

    def _box_of(self, position: int) -> Box:
        if position not in self._boxes:
            value = ops.cast(self._fixed[position], "float32")
            self._boxes[position] = Box(centre=value, radius=ops.zeros_like(value))
        return self._boxes[position]

    def _within_ball(self, position: int, box: Box) -> Box:
        step, source = self._nodes[position].step, self._nodes[position].sources[0]
        if source not in self._balls or not isinstance(step, Affine) or not (step.one_to_one or step.squared):
            return box
        centre, axes = step.point(self._balls[source][0]), self._balls[source][1]
        if step.squared is None:
            same_size = self._nodes[position].size <= self._nodes[source].size or step.absolute is None
            if same_size:  # a scale that is broadcast makes copies, and those are no ball
                self._balls[position] = centre, (step.absolute or step.linear)(axes)
            return box
        reach = ops.sqrt(ops.relu(step.squared(ops.square(axes))) + 1e-30)
        return Box(lower=ops.maximum(box.lower, centre - reach), upper=ops.minimum(box.upper, centre + reach))

    def lines(self, position: int) -> Lines:
        if position not in self._lines:
            node = self._nodes[position]
            self._lines[position] = node.step.lines(self.box(node.sources[0]))  # type: ignore[union-attr]
        return self._lines[position]

    def interval_margins(self, conditions: Conditions) -> Tensor:
        """IBP. The conditions are folded into the last layer, and go through the whole of a model that is linear."""
        head, tail = self._program.head, self._linear_tail()
        widest = max(self._nodes[j].size for i in tail or [head] for j in (i, *self._nodes[i].sources))
        if tail and widest * conditions.plus.shape[1] <= _MOST_FOLDED:
            return self.lowest(head, conditions, through=tail)
        box = self.box(head)
        return _picked(box.lower, conditions.plus) - _picked(box.upper, conditions.minus) + conditions.offset

    def _linear_tail(self) -> list[int]:
        reached = [i for i, node in self._nodes.items() if node.step is not None and not node.fixed]
        if all(isinstance(self._nodes[i].step, Affine) for i in reached):
            return reached
        tail, i = [], self._program.head
        while isinstance(step := self._nodes[i].step, Affine) and len(self._nodes[i].sources) == 1:
            tail.append(i)
            if step.squared:
                break
            i = self._nodes[i].sources[0]
        return tail

    def lowest(
        self, position: int, conditions: Conditions, through: Any = None, slopes: dict[int, Tensor] | None = None
    ) -> Tensor:
        """CROWN: a lower bound on each of these functions of a tensor, as (inputs, functions).

        Args:
            through: The only steps to go back through, if not all.
            slopes: The lower slopes of ReLUs, in place of the usual ones.
        """
        units = ops.arange(self._nodes[position].size, dtype="int32")
        plus, minus = (ops.cast(units == one[:, :, None], "float32") for one in conditions[:2])
        pending, total = {position: plus - minus}, conditions.offset
        while pending:
            i = max(pending)
            node, weights = self._nodes[i], pending.pop(i)
            stops = i in self._leaves or (through is not None and i not in through)
            if stops or not isinstance(node.step, Affine | Curve | MaxPool):
                total += self._least(i, weights)
                continue
            back, constant = self._pulled_back(i, weights, slopes or {})
            total += constant
            for source, part in zip(node.sources, back, strict=True):
                pending[source] = pending[source] + part if source in pending else part
        return total

    def _pulled_back(self, position: int, weights: Tensor, slopes: dict[int, Tensor]) -> tuple[list[Tensor], Any]:
        step, sources, shape = self._nodes[position][:3]
        if not isinstance(step, Affine):
            if isinstance(step, MaxPool):
                back, constant = step.pull_back(self.box(sources[0]), weights)
            else:
                lines = self.lines(position)
                back, constant = lines._replace(low_slope=slopes.get(position, lines.low_slope)).pull_back(weights)
            return [back], constant
        shapes, linear = [self._nodes[j].shape for j in sources], step.linear

        def of_one(k: int) -> Any:
            def function(x: Tensor) -> Tensor:
                others = (ops.zeros((ops.shape(x)[0], *one), "float32") for one in shapes)
                return linear(*(x if j == k else other for j, other in enumerate(others)))

            return function

        back = [transposed(of_one(k), one, weights) for k, one in enumerate(shapes)]
        if step.shift is None:
            return back, 0.0
        shift = ops.reshape(ops.zeros((1, *shape)) + step.shift(), (-1, 1))
        return back, ops.reshape(ops.reshape(weights, (-1, math.prod(shape))) @ shift, (-1, weights.shape[1]))

    def _least(self, position: int, weights: Tensor) -> Tensor:
        box = self.box(position)
        least = dot(weights, flat(box.centre)) - dot(ops.abs(weights), flat(box.radius))
        if position not in self._balls:
            return least
        centre, axes = map(flat, self._balls[position])
        return ops.maximum(least, dot(weights, centre) - ops.sqrt(dot(weights * weights, axes * axes) + 1e-30))


def _picked(values: Tensor, units: Tensor) -> Tensor:
    """0 for the unit −1."""
    return ops.where(units < 0, 0.0, ops.take_along_axis(flat(values), ops.maximum(units, 0), axis=1))
