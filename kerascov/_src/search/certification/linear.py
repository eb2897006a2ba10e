"""Linear bounds (CROWN): functions of a tensor, carried back towards the inputs, in `keras.ops`.

Each tensor is taken as a centre and a deviation from it, and only deviations are carried back. So large values never
have to cancel, and the rounding of the backward pass grows with the boxes' widths alone. What rounding may add in the
linear steps is carried forwards as an `error`, which the next step that is not linear takes into its lines.
"""

import collections
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from keras import ops

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.core.rows import TINY, rounding
from kerascov._src.problem.objective import Conditions
from kerascov._src.search.certification.boxes import Boxes
from kerascov._src.search.certification.steps import VALUES, Affine, Curve, MaxPool, Program, Weighted, ancestors, flat

_MOST_FOLDED = 1 << 22  # weights for each input, beyond which the last layer is bounded like any other


class _Centred(NamedTuple):
    centre: Tensor
    error: Tensor


class Relaxation(NamedTuple):
    """A step's lines, from the deviation of its input to that of its output, as the backward pass reads them.

    Every weight takes the lower line's slope and `shifts`, and a negative one `steeper` and `higher` on top. The last
    axis of the shifts gives a lower bound, and then a looser upper bound that comes with the same slopes.
    """

    slope: Tensor
    steeper: Tensor
    shifts: Tensor
    higher: Tensor


class Prepared(NamedTuple):
    """All that backward passes from one tensor need to know of the boxes. Each input has many such passes."""

    start: _Centred
    relaxations: dict[int, Relaxation]
    deviations: dict[int, Tensor]  # of the tensors at which they stop


class LinearBounds:
    """`stops` are the tensors at which the backward pass takes the box. By default they are the scaled inputs."""

    def __init__(self, boxes: Boxes, stops: Collection[int] | None = None) -> None:
        self._boxes, self._nodes = boxes, boxes.program.nodes
        self._stops = boxes.program.leaves(boxes.ball.norm) if stops is None else stops
        # A tensor's weights are the sum of its readers', and a bound is the sum of a constant from each tensor.
        self._additions = max(collections.Counter(i for n in self._nodes.values() for i in n.sources).values())
        self._constants = 2 * len(self._nodes) + 8
        self._centred: dict[int, _Centred] = {}

    def prepared(self, position: int, done: Collection[int] = ()) -> Prepared:
        """Without the relaxations that are `done`."""
        stops = {i for i in self._nodes if self._is_stop(i)}
        passed = ancestors(self._nodes, [position], stops)
        curved = [i for i in passed if not (i in stops or i in done or isinstance(self._nodes[i].step, Affine))]
        deviations = {i: flat(self._deviation(i)) for i in passed if i in stops}
        centre, error = map(flat, self._centre(position))
        error = ops.where(self._boxes.in_range(), error, ops.full_like(error, math.inf))
        return Prepared(_Centred(centre, error), {i: self._relaxation(i) for i in curved}, deviations)

    def ends(self, position: int, conditions: Conditions, prepared: Prepared) -> list[Tensor]:
        """CROWN's lower bound on each of these functions of a tensor, and a looser upper one. They may be infinite."""
        reached, total = self._pulled_back(position, conditions, prepared.relaxations)
        total += sum(self._span(i, weights, prepared.deviations[i]) for i, weights in reached.items())
        lower, upper = _picked(conditions, *prepared.start)
        return [_finite(lower + total[..., 0]), -_finite(-upper - total[..., 1])]

    def with_slope(self, position: int, relaxation: Relaxation) -> Callable[[Tensor], Relaxation]:
        """A ReLU's relaxation as a function of its lower slope. The upper bound does not hold with another."""
        slope, steeper, shifts, higher = relaxation
        centre = flat(self._centre(self._nodes[position].sources[0]).centre)

        def changed(new: Tensor) -> Relaxation:
            moved = ((new - slope) * centre)[:, :, None]
            return Relaxation(new, steeper + (slope - new), shifts + moved, higher - moved)

        return changed

    def gradient(self, position: int, conditions: Conditions, relaxations: dict[int, Relaxation]) -> Tensor:
        """Of the first function's lower bound, by the perturbed values, if no stop comes before those."""
        shape, x = self._nodes[VALUES].shape, self._boxes[VALUES].lower
        weights = self._pulled_back(position, conditions, relaxations)[0].get(VALUES)
        return ops.zeros_like(x) if weights is None else ops.reshape(weights[:, 0], (-1, *shape))

    def _is_stop(self, position: int) -> bool:
        return position in self._stops or not isinstance(self._nodes[position].step, Affine | Curve | MaxPool)

    def _pulled_back(
        self, position: int, conditions: Conditions, relaxations: dict[int, Relaxation]
    ) -> tuple[dict[int, Tensor], Any]:
        """(weights on the deviations at which the pass stopped, the constants of both bounds)."""
        units = ops.arange(self._nodes[position].size, dtype="int32")
        plus, minus = (ops.cast(units == one[:, :, None], "float32") for one in conditions[:2])
        pending, reached, total = {position: plus - minus}, {}, 0.0
        while pending:
            i = max(pending)
            node, weights = self._nodes[i], pending.pop(i)
            if self._is_stop(i):
                reached[i] = weights
                continue
            if isinstance(node.step, Affine):
                back = _transposed(node.step.linear, [self._nodes[j].shape for j in node.sources], weights)
            else:
                part, constants = self._through_lines(i, weights, relaxations[i])
                back, total = [part], total + constants
            for source, part in zip(node.sources, back, strict=True):
                pending[source] = pending[source] + part if source in pending else part
        return reached, total

    def _through_lines(self, position: int, weights: Tensor, relaxation: Relaxation) -> tuple[Tensor, Tensor]:
        (slope, steeper, shifts, higher), (step, (source,), *_) = relaxation, self._nodes[position]
        negative = ops.minimum(weights, 0.0)
        constants = weights @ shifts + negative @ higher
        if not isinstance(step, MaxPool):
            return weights * slope[:, None] + negative * steeper[:, None], constants
        spread = weights[..., None] * slope[:, None] + negative[..., None] * steeper[:, None]
        size, places = self._nodes[source].size, step.windows(self._nodes[source].shape).ravel()
        summed = ops.segment_sum(ops.transpose(ops.reshape(spread, (-1, len(places)))), places, size)
        return ops.reshape(ops.transpose(summed), (-1, weights.shape[1], size)), constants

    def _relaxation(self, position: int) -> Relaxation:
        node: Any = self._nodes[position]
        (source,), box = node.sources, self._boxes[node.sources[0]]
        windows = node.step.windows(self._nodes[source].shape) if isinstance(node.step, MaxPool) else None
        lines, output = node.step.lines(box), flat(self._centre(position).centre)
        centre, error = self._centre(source)

        def along(slope: Tensor, values: Tensor) -> Tensor:
            return slope * flat(values) if windows is None else ops.sum(slope * ops.take(flat(values), windows, 1), 2)

        share = rounding(16 + self._additions + (0 if windows is None else 4 * windows.shape[1]))
        steepest = ops.maximum(ops.maximum(ops.abs(lines.low_slope), ops.abs(lines.high_slope)), lines.is_free)
        room = along(steepest, error + share * (ops.abs(centre) + self._deviation(source)))
        room += share * (ops.abs(lines.low_shift) + ops.abs(lines.high_shift) + ops.abs(output)) + TINY
        low = lines.low_shift + along(lines.low_slope, centre - lines.origin) - output - room
        high = lines.high_shift + along(lines.high_slope, centre - lines.origin) - output + room
        # The most by which the lines' slopes part them, which either line costs when it serves for the other side.
        steeper = lines.high_slope - lines.low_slope
        gap = along(ops.relu(steeper), box.upper - centre) + along(ops.relu(-steeper), centre - box.lower) + 2 * room
        # The shifts are summed under the weights, and another lower slope moves the lower one by up to the centre.
        share = rounding(2 * (node.size + self._constants))
        room = share * (ops.abs(low) + ops.abs(high) + along(lines.is_free * steepest, ops.abs(centre)))
        low, high, gap = low - room, high + room, gap + 2 * share * ops.abs(gap)
        shifts, higher = ops.stack([low, high + gap], 2), ops.stack([high - low, low - high - 2 * gap], 2)
        return Relaxation(lines.low_slope, steeper, shifts, higher)

    def _centre(self, position: int) -> _Centred:
        """A linear step's centre is the image of its inputs' centres. Any other is the middle of its box."""
        if position in self._centred:
            return self._centred[position]
        node = self._nodes[position]
        if position in self._stops or not isinstance(node.step, Affine):
            centre = self._boxes[position].centre
            self._centred[position] = _Centred(centre, ops.zeros_like(centre))
            return self._centred[position]
        distances, sizes = [], []
        for i in node.sources:
            (centre, error), deviation = self._centre(i), self._deviation(i)
            fan_out = node.step.fan_out or max(node.step.terms, 1) * math.ceil(node.size / self._nodes[i].size)
            backwards = rounding(min(fan_out, 4 * node.size) + self._additions + 8)
            distances.append(error + backwards * (deviation + error))
            sizes.append(ops.abs(centre) + deviation + distances[-1])
        box = node.step.around([self._centre(i).centre for i in node.sources], distances, sizes)
        self._centred[position] = _Centred(box.centre, box.radius)
        return self._centred[position]

    def _deviation(self, position: int) -> Tensor:
        box, centre = self._boxes[position], self._centre(position).centre
        return ops.maximum(box.upper - centre, centre - box.lower)

    def _span(self, position: int, weights: Tensor, deviation: Tensor) -> Tensor:
        """The least and the most of these weights on a tensor's deviation, on a last axis."""
        grown, sizes = 1 + rounding(self._nodes[position].size + self._constants), ops.abs(weights)
        most = _dot(sizes, grown * deviation)
        if (ball := self._boxes.ball_at(position)) is None:
            return ops.stack([-most, most], 2)
        centre, axes, error = map(flat, ball)
        offset = centre - flat(self._centre(position).centre)
        reach = ops.sqrt(_dot(weights * weights + TINY, axes * axes + TINY) + TINY)
        middle, reach = _dot(weights, offset), grown * (reach + _dot(sizes, 2 * error + (grown - 1) * ops.abs(offset)))
        return ops.stack([ops.maximum(-most, middle - reach), ops.minimum(most, middle + reach)], 2)


def interval_margins(boxes: Boxes, conditions: Conditions) -> Tensor:
    """IBP. The conditions are folded into the last layer, and go through the whole of a model that is linear."""
    program = boxes.program
    tail = _linear_tail(program)
    widest = max(program.nodes[j].size for i in tail or [program.head] for j in (i, *program.nodes[i].sources))
    if tail and widest * conditions.plus.shape[1] <= _MOST_FOLDED:
        stops = set(program.nodes).difference(tail) | program.leaves(boxes.ball.norm)
        bounds = LinearBounds(boxes, stops)
        return bounds.ends(program.head, conditions, bounds.prepared(program.head))[0]
    start = LinearBounds(boxes, program.nodes).prepared(program.head)
    return _finite(_picked(conditions, start.start.centre, start.start.error + start.deviations[program.head])[0])


def _linear_tail(program: Program) -> list[int]:
    reached = [i for i, node in program.nodes.items() if node.step is not None and not node.fixed]
    if all(isinstance(program.nodes[i].step, Affine) for i in reached):
        return reached
    tail, i = [], program.head
    while isinstance(step := program.nodes[i].step, Affine) and len(program.nodes[i].sources) == 1:
        tail.append(i)
        if isinstance(step, Weighted):
            break
        i = program.nodes[i].sources[0]
    return tail


def _picked(conditions: Conditions, centre: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the most that each condition is within this box."""
    box = ops.stack([flat(centre), flat(radius + rounding(8) * (ops.abs(centre) + radius))], 2)
    box = ops.pad(box, [(0, 0), (1, 0), (0, 0)])  # the unit −1 stands for 0
    plus, minus = (ops.take_along_axis(box, units[:, :, None] + 1, axis=1) for units in conditions[:2])
    middle = plus[..., 0] - minus[..., 0] + conditions.offset
    room = plus[..., 1] + minus[..., 1] + rounding(8) * ops.abs(conditions.offset)
    return middle - room, middle + room


def _finite(bounds: Tensor) -> Tensor:
    return ops.where(ops.isfinite(bounds), bounds, ops.full_like(bounds, -math.inf))


def _dot(weights: Tensor, values: Tensor) -> Tensor:
    """Of (inputs, functions, values) with (inputs, values)."""
    return ops.matmul(weights, values[:, :, None])[:, :, 0]


def _transposed(linear: Callable[..., Tensor], shapes: list[tuple[int, ...]], weights: Tensor) -> list[Tensor]:
    """Weights on the outputs of a linear function, as weights on each of its inputs, which have these shapes."""
    count, found = weights.shape[1], []
    zeros = [ops.zeros((ops.shape(weights)[0] * count, *shape), "float32") for shape in shapes]
    for k, shape in enumerate(shapes):
        with backend.fast_kernels():
            outputs, pull_back = backend.vjp(lambda x, k=k: linear(*zeros[:k], x, *zeros[k + 1 :]), zeros[k])
            back = pull_back(ops.reshape(weights, (-1, *outputs.shape[1:])))
        found.append(ops.reshape(back, (-1, count, math.prod(shape))))
    return found
