"""Bounds on arrays."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops, tree

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.core.context import Cost, RunContext
from kerascov._src.core.errors import InputError
from kerascov._src.core.rows import where
from kerascov._src.problem import data
from kerascov._src.problem.objective import Conditions
from kerascov._src.problem.threats.lp import LpBall
from kerascov._src.search.certification.boxes import Boxes
from kerascov._src.search.certification.linear import LinearBounds, Prepared, interval_margins
from kerascov._src.search.certification.piecewise import Enclosures
from kerascov._src.search.certification.steps import VALUES, Affine, MaxPool, Program, Relu, Weighted, ancestors, flat

Rows = dict[str, Any]  # "x0", "other_inputs", perhaps "free", and with inner bounds "known" and "prepared"

_FUNCTIONS_PER_INPUT = 32  # that share one input's lines in a backward pass
_CACHED_VALUES, _GPU_VALUES = 1 << 20, 1 << 26  # in the widest tensor of a pass
_LIVE_TENSORS = 8
_MOST_INTERVAL_ROWS = 512  # more are slower on a dense network, since they leave the cache
_SLOPE_STEPS, _SLOPE_RATE = 30, 0.3
_PROBE_STEPS = 10


class OutOfTime(Exception):
    pass


class Verifier:
    """The methods of proof on arrays: compiled, in pieces of bounded memory, and only where something is open."""

    def __init__(self, program: Program, ball: LpBall, memory_limit: float) -> None:
        self._program, self._ball, self._memory = program, ball, memory_limit
        self.run = RunContext()  # that of the batch at hand
        nodes = self._nodes = program.nodes
        self._curved = [i for i, node in nodes.items() if not (node.fixed or isinstance(node.step, Affine | None))]
        self._inner = sorted({j for i in self._curved for j in nodes[i].sources if not nodes[j].fixed})
        self._widest = max(node.size * (1 + 3 * isinstance(node.step, MaxPool)) for node in nodes.values())
        self._compiled: dict[Any, backend.Compiled] = {}
        self._known_bytes = 32 * sum(nodes[i].size for i in self._inner)  # two ends, and a relaxation of six numbers
        if (needed := 4 * _LIVE_TENSORS * self._widest + 2 * self._known_bytes) > memory_limit:
            raise InputError(
                f"The bounds of one input take {needed / 1e6:,.3g} MB, which is over the memory_limit of "
                f"{memory_limit / 1e6:,.3g} MB. Raise memory_limit, which is in bytes."
            )

    def inputs_at_once(self) -> int:
        """For the methods that keep inner bounds."""
        return int(np.clip(self._memory / 2 // max(self._known_bytes, 1), 1, 64))

    def _rows_at_once(self, width: int) -> int:
        values = min(_GPU_VALUES if backend.accelerators() else _CACHED_VALUES, self._memory / 8 / _LIVE_TENSORS)
        return max(1, int(values // width))

    def _in_pieces(
        self,
        name: Any,
        function: Callable[[Boxes, Rows], Any],
        rows: Rows,
        size: int,
        owners: Any = None,
        extra: Any = None,
    ) -> Any:
        """`function` on so many rows at a time. With `owners`, those rows of `rows` go beside the rows of `extra`."""
        program, ball = self._program, self._ball

        def traced(given: Rows, arrays: Any) -> Any:
            own = ball.with_arrays(arrays).only(given.get("free"))
            return function(Boxes(program, own, given["x0"], given["other_inputs"], given.get("known")), given)

        if name not in self._compiled:  # finding an earlier trace examines the whole model
            key = "bounds", program.key, ball.key, name
            self._compiled[name] = backend.compile(traced, program.problem.model, key=key)
        compiled, parts = self._compiled[name], []
        for start in range(0, len(rows["x0"] if owners is None else owners), size):
            if self.run.stopped():
                raise OutOfTime
            part = slice(start, start + size)
            given = data.take(rows, part if owners is None else owners[part]) | (data.take(extra, part) or {})
            parts.append(compiled(given, ball.arrays))
        return data.concatenate(parts)

    def intervals(self, rows: Rows, y: np.ndarray, count: int) -> np.ndarray:
        """IBP's margins, as (inputs, conditions). Each input has `count` conditions."""
        conditions = self._program.problem.objective.conditions

        def margins(boxes: Boxes, given: Rows) -> Tensor:
            return interval_margins(boxes, conditions(given["y"]))

        width = max(self._widest, count * self._nodes[self._program.head].size)
        found = self._in_pieces("ibp", margins, rows | {"y": y}, min(self._rows_at_once(width), _MOST_INTERVAL_ROWS))
        self.run.spend(Cost(2 * len(y)))
        return found

    def inner_bounds(self, rows: Rows) -> Rows:
        """The rows, with CROWN's bounds on the input of every step that is not linear, as far as that step needs."""
        known: dict[int, Any] = {}
        relaxations: dict[int, Any] = {}
        for position in self._inner:
            *ends, prepared = self._prepared(position, rows | {"known": known}, relaxations)
            lower, upper = (np.array(end).reshape(len(end), -1) for end in ends)
            # The end that may settle a neuron comes first, and most then need no other.
            raising = lower + upper > 0
            for side in (raising, ~raising) if self._intervals_are_loose(position) else ():
                at = owners, units = np.nonzero(self._is_open(position, lower, upper))
                up = side[at]
                chosen = np.where(up, units, -1), np.where(up, -1, units), np.zeros(len(units), np.float32)
                least, most = self._ends(position, rows | {"prepared": prepared}, owners, Conditions(*chosen))
                lower[at] = np.maximum(lower[at], np.where(up, least, -most))
                upper[at] = np.minimum(upper[at], np.where(up, most, -least))
            known[position] = lower.reshape(ends[0].shape), upper.reshape(ends[0].shape)
        rows = rows | {"known": known}
        return rows | {"prepared": self._prepared(self._program.head, rows, relaxations)[2]}

    def _prepared(self, position: int, rows: Rows, relaxations: dict[int, Any]) -> tuple[Any, Any, Prepared]:
        """A tensor's ends by intervals, and what backward passes from it need. `relaxations` gains the new ones."""
        done = set(relaxations)

        def prepare(boxes: Boxes, _: Rows) -> Any:
            box = boxes[position]
            # NaN spreads to every later bound of that input.
            ends = [where(boxes.in_range()[:, 0], end, ops.full_like(end, math.nan)) for end in (box.lower, box.upper)]
            return *ends, LinearBounds(boxes).prepared(position, done)

        lower, upper, prepared = self._in_pieces(("ends", position), prepare, rows, self._rows_at_once(self._widest))
        relaxations.update(prepared.relaxations)
        return lower, upper, prepared._replace(relaxations=dict(relaxations))

    def _intervals_are_loose(self, position: int) -> bool:
        """They are not just after a step that is not linear, nor after one layer of weights on the inputs."""
        before = [self._nodes[i] for i in ancestors(self._nodes, [position]) if not self._nodes[i].fixed]
        mixing = [n for n in before if n.step is not None and not (isinstance(n.step, Affine) and n.step.one_to_one)]
        first_layer = len(mixing) < 2 and (
            self._ball.norm == "linf" or all(isinstance(n.step, Weighted) for n in mixing)
        )
        return isinstance(self._nodes[position].step, Affine) and not first_layer

    def _is_open(self, position: int, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        is_open = np.zeros(lower.shape, bool)
        for i in (i for i in self._curved if position in self._nodes[i].sources):
            step: Any = self._nodes[i].step
            is_open |= step.is_open(lower, upper)
            if any(i in self._nodes[j].sources for j in self._curved):  # as a pool does, which needs active ones too
                is_open |= (upper > lower) & ((upper > 0) | (not isinstance(step, Relu)))
        return is_open

    def crown(self, rows: Rows, owners: np.ndarray, conditions: Conditions) -> np.ndarray:
        """The margin of each condition, whose input is named by the sorted `owners`."""
        return self._ends(self._program.head, rows, owners, conditions)[0]

    def _ends(self, position: int, rows: Rows, owners: np.ndarray, conditions: Conditions) -> list[np.ndarray]:
        if not len(owners):
            return [np.zeros(0, np.float32)] * 2
        widest = max(self._nodes[i].size for i in ancestors(self._nodes, [position]))
        width = min(_FUNCTIONS_PER_INPUT, self._rows_at_once(widest), 2 * self._nodes[position].size)
        turn = np.arange(len(owners)) - np.searchsorted(owners, owners)
        block, place = np.cumsum(turn % width == 0) - 1, turn % width
        padded = Conditions(*(np.zeros((block[-1] + 1, width), kind) for kind in (np.int32, np.int32, np.float32)))
        data.put(padded, (block, place), conditions)

        def ends(boxes: Boxes, given: Rows) -> list[Tensor]:
            return LinearBounds(boxes).ends(position, given["conditions"], given["prepared"])

        size = self._rows_at_once(widest * width)
        found = self._in_pieces(("crown", position), ends, rows, size, owners[place == 0], {"conditions": padded})
        self.run.spend(Cost(0, len(owners)))
        return [end[block, place] for end in found]

    def optimised(self, rows: Rows, owners: np.ndarray, conditions: Conditions) -> np.ndarray:
        """Like `crown`, at the best lower slopes that Adam finds for each condition (Xu et al., α-CROWN)."""
        relus = [i for i in rows["prepared"].relaxations if isinstance(self._nodes[i].step, Relu)]
        if not (relus and len(owners)):
            return np.full(len(owners), -np.inf, np.float32)
        head, ends = self._program.head, np.cumsum([0, *(self._nodes[i].size for i in relus)]).tolist()

        def best(boxes: Boxes, given: Rows) -> Tensor:
            bounds = LinearBounds(boxes)
            prepared = bounds.prepared(head)  # anew, since the lines must have the very centres that `with_slope` has
            usual = ops.concatenate([prepared.relaxations[i].slope for i in relus], axis=1)
            unstable = ops.concatenate([ops.abs(prepared.relaxations[i].steeper) > 0 for i in relus], axis=1)
            changes = {i: bounds.with_slope(i, prepared.relaxations[i]) for i in relus}

            def margin(slopes: Tensor) -> tuple[Tensor, tuple[()]]:
                changed = {i: changes[i](slopes[:, a:b]) for i, a, b in zip(relus, ends, ends[1:], strict=False)}
                own = prepared._replace(relaxations=prepared.relaxations | changed)
                return bounds.ends(head, given["conditions"], own)[0][:, 0], ()

            def step(state: Any) -> Any:
                count, slopes, mean, square, highest = state
                value, _, gradient = backend.value_and_grad(margin, slopes)
                mean, square = 0.5 * (mean + gradient), 0.9 * square + 0.1 * gradient * gradient
                move = _SLOPE_RATE * (1 - count / _SLOPE_STEPS) * mean / (ops.sqrt(square) + 1e-20)
                slopes = ops.where(unstable & ops.isfinite(move), ops.clip(slopes + move, 0.0, 1.0), slopes)
                return count + 1, slopes, mean, square, ops.where(value > highest, value, highest)

            start = ops.zeros((), "float32"), usual, 0 * usual, 0 * usual, ops.full_like(usual[:, 0], -math.inf)
            return backend.while_loop(lambda state: state[0] < _SLOPE_STEPS, step, start)[-1]

        single = {"conditions": tree.map_structure(lambda one: one[:, None], conditions)}
        size = self._rows_at_once(sum(node.size for node in self._nodes.values()))
        found = self._in_pieces("slopes", best, rows | {"prepared": ()}, size, owners, single)
        self.run.spend(Cost(_SLOPE_STEPS * len(owners), _SLOPE_STEPS * len(owners)))
        return found

    def enclosures(self, rows: Rows) -> Enclosures:
        """What branching takes from the boxes. The ends of a tensor are (inputs, 2, values)."""
        nodes, head = self._nodes, self._program.head
        linear = [i for i, node in nodes.items() if isinstance(node.step, Affine)]
        constants = [j for node in nodes.values() if not node.fixed for j in node.sources if nodes[j].fixed]
        read = {VALUES, head, *constants, *(nodes[i].sources[0] for i in self._curved)}

        def found(boxes: Boxes, _: Rows) -> Enclosures:
            ends, rooms = {i: ops.stack([flat(boxes[i].lower), flat(boxes[i].upper)], 1) for i in read}, {}
            for i in linear:
                step: Any = nodes[i].step
                sizes = [boxes[j].size for j in nodes[i].sources]
                rooms[i] = flat(step.spread([ops.zeros_like(size) for size in sizes], sizes))
            return Enclosures(ends, rooms, boxes.in_range())

        return self._in_pieces("enclosures", found, rows | {"prepared": ()}, self._rows_at_once(self._widest))

    def at_corners(self, rows: Rows, conditions: Conditions) -> list[np.ndarray]:
        """The real model's outputs at the corner that each input's bound calls worst, and at two random ones."""
        problem = self._program.problem
        signs = np.random.default_rng(0).choice([-1, 1], (1, *problem.shape)).astype(np.float32)

        def corners(boxes: Boxes, given: Rows) -> list[Tensor]:
            x0, ball = given["x0"], boxes.ball
            bounds, head = LinearBounds(boxes, ()), self._program.head
            worst = -bounds.gradient(
                head, given["conditions"], (given.get("prepared") or bounds.prepared(head)).relaxations
            )
            ways = ops.where(ops.isfinite(worst), worst, 0 * x0), 0 * x0 + signs, 0 * x0 - signs
            points = [ball.project(x0 + ball.ascent(way), x0) for way in ways]
            return [x0 + ops.trunc(x - x0) for x in points] if problem.inputs.integer_type else points

        single = {"conditions": tree.map_structure(lambda one: one[:, None], conditions)}
        found = self._in_pieces("corners", corners, rows | single, self._rows_at_once(self._widest))
        self.run.spend(Cost(len(found) * len(rows["x0"]), len(rows["x0"])))
        return [
            problem.objective.decision(problem.unchecked_logits(problem.join(x, rows["other_inputs"]))) for x in found
        ]

    def gives_way(self, rows: Rows, y: np.ndarray) -> np.ndarray:
        """Whether a few gradient steps find a failure, in which case no bound can help."""
        problem = self._program.problem

        def probe(boxes: Boxes, given: Rows) -> Tensor:
            region, x0, labels = boxes.ball, given["x0"], given["y"]
            project = region.projector(x0)

            def loss(x: Tensor) -> tuple[Tensor, Tensor]:
                outputs = problem.outputs(x, given["other_inputs"])
                return problem.objective.loss(outputs, labels), problem.objective.fails(outputs, labels)

            def step(state: Any) -> Any:
                with backend.fast_kernels():
                    _, fails, gradient = backend.value_and_grad(loss, state[1])
                return state[0] + 1, project(state[1] + 0.25 * region.ascent(gradient)), state[2] | fails

            start = ops.zeros((), "int32"), x0, ops.zeros((ops.shape(x0)[0],), "bool")
            return backend.while_loop(lambda state: state[0] < _PROBE_STEPS, step, start)[2]

        found = self._in_pieces("gives way", probe, rows | {"y": y}, data.default_batch_size(rows["x0"]))
        self.run.spend(Cost(_PROBE_STEPS * len(y), _PROBE_STEPS * len(y)))
        return found
