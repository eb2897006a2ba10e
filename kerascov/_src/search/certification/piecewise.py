"""A ReLU network around one input, as float64 matrices over its free inputs and its open neurons."""

from typing import Any, NamedTuple

import numpy as np
from keras import ops
from scipy import sparse

from kerascov._src import backend
from kerascov._src.problem.objective import Conditions
from kerascov._src.search.certification.steps import VALUES, Affine, Program, Relu

MOST_VALUES = 20_000  # in a layer. Reading its matrix takes a pass for each.
_VALUES_AT_ONCE = 1 << 22
# Sums in float64 err by far less than this share of their terms.
_OWN_ROUNDING = 1e-10


class Enclosures(NamedTuple):
    """By position in the program, flattened."""

    ends: dict[int, Any]  # of the inputs, of the constants, and of what each ReLU reads
    rooms: dict[int, Any]  # how far rounding may move the output of each linear step
    in_range: Any


class Linear(NamedTuple):
    """Values that the model computes to within `room` of weights @ variables + shift."""

    weights: np.ndarray
    shift: np.ndarray
    room: np.ndarray


class Pieces(NamedTuple):
    """The variables are the free inputs, and then the outputs of the open ReLUs, layer by layer.

    Attributes:
        before: A row for each variable: what its ReLU reads, or 0 for an input.
        goals: A row for each condition, which holds where the row is positive.
        low: For each variable, the least that the input or what the ReLU reads can be.
        free: The inputs' positions among the perturbed values.
    """

    before: Linear
    goals: Linear
    low: np.ndarray
    high: np.ndarray
    layers: list[slice]
    free: np.ndarray


def obstacle(program: Program, norm: str) -> str | None:
    """Why a program cannot be branched, if it cannot."""
    if norm != "linf":
        return "it splits boxes, and the threat is a ball in L2"
    for node in (node for node in program.nodes.values() if not node.fixed):
        if not isinstance(node.step, Affine | Relu | None):
            return f"it splits ReLUs, and the layer {node.path} is neither linear nor a plain ReLU"
        if node.size > MOST_VALUES:
            return f"it takes layers of up to {MOST_VALUES:,} values, and {node.path or 'the input'} has {node.size:,}"
    return None


class Network:
    """Each linear step as a matrix for each of its sources."""

    def __init__(self, program: Program) -> None:
        self._nodes, self._head = program.nodes, program.head
        self._relus = [i for i, node in self._nodes.items() if isinstance(node.step, Relu)]
        with backend.full_precision():
            self._steps = {i: self._read(node) for i, node in self._nodes.items() if isinstance(node.step, Affine)}

    def _read(self, node: Any) -> tuple[list[Any], np.ndarray]:
        """A step's image of each unit vector is a column of its weights, with nothing to round."""
        sources, matrices = [self._nodes[i] for i in node.sources], []

        def zeros(count: int) -> list[Any]:
            return [ops.zeros((count, *source.shape), "float32") for source in sources]

        for k, source in enumerate(sources):
            blocks, count = [], max(1, _VALUES_AT_ONCE // max(node.size, *(one.size for one in sources)))
            for start in range(0, source.size, count):
                units = np.eye(min(count, source.size - start), source.size, start, np.float32)
                inputs = zeros(len(units))
                inputs[k] = ops.convert_to_tensor(units.reshape(-1, *source.shape))
                blocks.append(sparse.csr_array(ops.convert_to_numpy(node.step.linear(*inputs)).reshape(len(units), -1)))
            matrix = sparse.vstack(blocks).T.astype(np.float64)
            is_dense = matrix.nnz > 0.05 * node.size * source.size or node.size * source.size < 10_000
            matrices.append(matrix.toarray() if is_dense else matrix)
        return matrices, ops.convert_to_numpy(node.step.point(*zeros(1))).ravel().astype(np.float64)

    def pieces(self, found: Enclosures, conditions: Conditions, memory_limit: float) -> Pieces | None:
        """For one input. None if its values may overflow, or its matrices do not fit."""
        numbers = *found.rooms.values(), *found.ends.values(), conditions.offset
        if not (found.in_range.all() and all(np.isfinite(one).all() for one in numbers)):
            return None
        read = {VALUES: VALUES} | {i: self._nodes[i].sources[0] for i in self._relus}
        ends = {i: found.ends[source].astype(np.float64) for i, source in read.items()}
        units = {
            i: np.flatnonzero(low < high if i == VALUES else (low < 0) & (high > 0)) for i, (low, high) in ends.items()
        }
        stops = np.cumsum([0, *map(len, units.values())]).tolist()
        parts = {i: slice(start, stop) for i, start, stop in zip(units, stops, stops[1:], strict=False)}
        widest = max(stops[-1], *(node.size for node in self._nodes.values()))
        if 8 * 16 * widest * (stops[-1] - stops[1] + len(conditions.plus)) > memory_limit:
            return None

        def rows(position: int, weights: np.ndarray) -> Linear:
            return self._pulled_back(position, weights, found, units, parts)

        def picking(position: int, chosen: np.ndarray) -> np.ndarray:
            return (chosen[:, None] == np.arange(self._nodes[position].size)).astype(np.float64)

        inputs = Linear(np.zeros((stops[1], stops[-1])), *np.zeros((2, stops[1])))
        layers = [rows(read[i], picking(read[i], units[i])) for i in self._relus]
        before = Linear(*map(np.concatenate, zip(inputs, *layers, strict=True)))
        goals = rows(self._head, picking(self._head, conditions.plus) - picking(self._head, conditions.minus))
        goals = goals._replace(shift=goals.shift + conditions.offset)
        low, high = np.concatenate([ends[i][:, chosen] for i, chosen in units.items()], axis=1)
        for one in (before, goals):
            one.room[:] += _OWN_ROUNDING * (np.abs(one.weights) @ np.maximum(-low, high) + np.abs(one.shift))
        return Pieces(before, goals, low, high, [parts[i] for i in self._relus if len(units[i])], units[VALUES])

    def _pulled_back(
        self, position: int, weights: np.ndarray, found: Enclosures, units: dict[int, Any], parts: dict[int, slice]
    ) -> Linear:
        """These functions of a tensor, as functions of the variables. A ReLU that is not open is linear."""
        total = Linear(np.zeros((len(weights), list(parts.values())[-1].stop)), *np.zeros((2, len(weights))))
        pending = {position: weights}
        while pending:
            i = max(pending)
            node, weights = self._nodes[i], pending.pop(i)
            if i in units:
                total.weights[:, parts[i]] += weights[:, units[i]]
                weights[:, units[i]] = 0
            if i == VALUES or node.fixed:
                low, high = found.ends[i].astype(np.float64)
                total.shift[:] += weights @ (high + low) / 2
                total.room[:] += np.abs(weights) @ (high - low) / 2
                continue
            if i in self._steps:
                matrices, shift = self._steps[i]
                total.shift[:] += weights @ shift
                total.room[:] += np.abs(weights) @ found.rooms[i]
                back = [weights @ matrix for matrix in matrices]
            else:
                back = [weights * (found.ends[node.sources[0]][0] >= 0)]
            for source, part in zip(node.sources, back, strict=True):
                pending[source] = pending.get(source, 0) + part
        return total
