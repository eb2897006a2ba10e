"""Branch and bound for one input (Wang et al., β-CROWN), on many branches at once.

A branch is a box around the variables of `Pieces`. Any slopes from 0 to 1 and any multipliers of the right sign give a
true bound, so a poor choice of them or of a split can cost time, but never soundness.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from kerascov._src.core.context import RunContext
from kerascov._src.core.rows import rounding
from kerascov._src.problem import data
from kerascov._src.search.certification.piecewise import Pieces

_FEW_INPUTS = 12  # up to which it is quicker to split those than ReLUs
_FIRST_STEPS, _HIDDEN_STEPS, _BRANCH_STEPS = 30, 10, 10
_SLOPE_RATE, _MULTIPLIER_RATE = 0.4, 0.15
_CANDIDATES = 3  # by each of two scores, for a ReLU to split
_BATCH_VALUES = 1 << 17


class OutOfEffort(Exception):
    pass


class Branches(NamedTuple):
    """Each has a row for each branch, and all but `goal` a column for each variable."""

    goal: np.ndarray
    low: np.ndarray
    high: np.ndarray
    slopes: np.ndarray
    multipliers: np.ndarray


class Bound(NamedTuple):
    value: np.ndarray
    weights: np.ndarray  # that each variable had when the backward pass reached it


class Lines(NamedTuple):
    """Above a ReLU lies chord × z + lift. Below an open one lies any slope from 0 to 1, and below another the chord."""

    chord: np.ndarray
    lift: np.ndarray
    is_open: np.ndarray

    @classmethod
    def of(cls, low: np.ndarray, high: np.ndarray) -> "Lines":
        below, above = np.maximum(-low, 0), np.maximum(high, 0)
        chord = above / np.maximum(above + below, 1e-300)
        return cls(chord, chord * below, (below > 0) & (above > 0))


class Search:
    """Args:
    anchors: For each free input that moves in whole steps, its clean value. NaN for the others.
    fails: Whether the real model fails at these values of the free inputs.
    effort: Arithmetic, in seconds of a usual core. It is counted, so that no verdict depends on the machine.
    """

    def __init__(
        self, pieces: Pieces, anchors: np.ndarray, fails: Callable[[np.ndarray], bool], effort: float, run: RunContext
    ) -> None:
        self._net, self._anchors, self._fails, self._effort, self._run = pieces, anchors, fails, effort, run
        self._inputs, self._size = slice(len(pieces.free)), len(pieces.low)
        self._is_read = np.abs(
            np.vstack([pieces.before.weights[:, self._inputs], pieces.goals.weights[:, self._inputs]])
        ).any(0)
        self._splits_inputs = self._is_read.sum() <= _FEW_INPUTS
        self._floors = pieces.goals.shift - pieces.goals.room
        self.progress = 0.0  # the share of the whole that is proved, by halves

    def verdict(self) -> str:
        """ "proved", "broken", or "unknown" if no more effort would help. It raises OutOfEffort if more might."""
        net, count = self._net, len(self._floors)
        low, high = np.tile(net.low, (count, 1)), np.tile(net.high, (count, 1))
        root = Branches(np.arange(count), low, high, 1.0 * (high > -low), 0 * low)
        root = data.take(root, ~(self._tuned(root, _FIRST_STEPS).value > 0))
        if len(root.goal) and not self._splits_inputs:
            self._tighten(root.low[:1], root.high[:1], _HIDDEN_STEPS)
            root.low[:], root.high[:] = root.low[0], root.high[0]
            self._tuned(root, _FIRST_STEPS)
        # Depth first, so that the stack stays small.
        stack, is_stuck = [(root, np.full(len(root.goal), 1 / max(len(root.goal), 1)))], False
        batch = max(8, _BATCH_VALUES // max(self._size, 1) // (8 if self._splits_inputs else 1))
        while stack:
            branches, shares = _popped(stack, batch)
            if not len(shares):
                continue
            reach = self._tighten(branches.low, branches.high, 0) if self._splits_inputs else None
            bound = self._tuned(branches, _BRANCH_STEPS)
            left = ~(bound.value > 0) & ~(branches.low > branches.high).any(axis=1)
            self.progress += shares[~left].sum()
            order = np.flatnonzero(left)[np.argsort(-bound.value[left])]
            if not len(order):
                continue
            branches, shares, bound, reach = (data.take(one, order) for one in (branches, shares, bound, reach))
            if self._is_broken(self._corners(bound.weights, branches.low, branches.high)):
                return "broken"
            at = (
                self._neuron_to_split(branches, bound)
                if reach is None
                else self._input_to_split(branches, bound, reach)
            )
            for leaf in np.flatnonzero(at < 0):
                found = self._solved(data.take(branches, [leaf]))
                if found == "broken":
                    return found
                is_stuck |= found != "proved"
            halves = self._halves(data.take(branches, at >= 0), at[at >= 0])
            stack.append((halves, np.repeat(shares[at >= 0] / 2, 2)))
        return "unknown" if is_stuck else "proved"

    def _spend(self, rows: int, width: int) -> None:
        self._effort -= 1e-9 * (
            rows * width * (15 + (width - self._inputs.stop) / 25) + 4e4 * (1 + len(self._net.layers))
        )
        if self._effort < 0 or self._run.stopped():
            raise OutOfEffort

    def _corners(self, weights: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return np.where(weights[..., self._inputs] >= 0, low[..., self._inputs], high[..., self._inputs])

    def _bound(self, weights: np.ndarray, box: Branches, lines: Lines) -> Bound:
        """The least of weights @ variables. There may be weights for the first layers only."""
        (matrix, shift, room), weights, value = self._net.before, weights.copy(), 0.0
        self._spend(weights[..., :1].size, weights.shape[-1])
        for part in reversed([one for one in self._net.layers if one.stop <= weights.shape[-1]]):
            own = weights[..., part]
            back = own * _slopes(own, box.slopes, lines, part) - box.multipliers[..., part]
            value += (
                (np.minimum(own, 0) * lines.lift[..., part]).sum(-1) + back @ shift[part] - np.abs(back) @ room[part]
            )
            weights[..., : part.start] += np.tensordot(back, matrix[part, : part.start], 1)
        corners = self._corners(weights, box.low, box.high)
        return Bound(value + np.einsum("...i,...i", weights[..., self._inputs], corners), weights)

    def _climbed(self, weights: np.ndarray, floors: np.ndarray, box: Branches, steps: int) -> Bound:
        """Adam on the slopes and multipliers. The best ones are left in `box`. A row need only get above 0."""
        (matrix, shift, _), hidden = self._net.before, slice(self._inputs.stop, weights.shape[1])
        lines, trial = (
            Lines.of(box.low, box.high),
            box._replace(slopes=box.slopes.copy(), multipliers=box.multipliers.copy()),
        )
        best = bound = self._bound(weights, trial, lines)
        # A neuron that is known to be active may be rewarded for staying so, and likewise one that is not.
        least, most = np.where(box.high <= 0, -np.inf, 0.0)[:, hidden], np.where(box.low >= 0, np.inf, 0.0)[:, hidden]
        scale, mean, square = np.abs(bound.weights[:, hidden]), np.zeros(1), np.zeros(1)
        for step in range(steps if scale.size else 0):
            if (best.value + floors > 0).all():
                break
            # The gradients are the values that the relaxed network takes at its worst corner.
            values, z = np.empty((2, *weights.shape))
            values[:, self._inputs] = self._corners(bound.weights, box.low, box.high)
            for part in (one for one in self._net.layers if one.stop <= hidden.stop):
                own, z[:, part] = (
                    bound.weights[:, part],
                    values[:, : part.start] @ matrix[part, : part.start].T + shift[part],
                )
                values[:, part] = z[:, part] * _slopes(own, trial.slopes, lines, part) + (own < 0) * lines.lift[:, part]
            gradient = np.stack([np.maximum(bound.weights[:, hidden], 0) * z[:, hidden], -z[:, hidden]])
            mean, square = 0.5 * (mean + gradient), 0.9 * square + 0.1 * gradient * gradient
            move = mean / (np.sqrt(square / (1 - 0.9 ** (step + 1))) + 1e-30) * (1 - step / steps)
            trial.slopes[:, hidden] = np.clip(trial.slopes[:, hidden] + _SLOPE_RATE * move[0], 0, 1)
            move = _MULTIPLIER_RATE * move[1] * (scale + scale.mean(axis=1, keepdims=True))
            trial.multipliers[:, hidden] = np.minimum(np.maximum(trial.multipliers[:, hidden] + move, least), most)
            self._spend(len(weights), hidden.stop)
            bound = self._bound(weights, trial, lines)
            better = bound.value > best.value
            for kept, new in zip((*best, *box[3:]), (*bound, *trial[3:]), strict=True):
                kept[better] = new[better]
        return best._replace(value=best.value + floors)

    def _tuned(self, branches: Branches, steps: int) -> Bound:
        return self._climbed(self._net.goals.weights[branches.goal], self._floors[branches.goal], branches, steps)

    def _tighten(self, low: np.ndarray, high: np.ndarray, steps: int) -> np.ndarray:
        """Narrow the open neurons' ends in place, with `steps` of tuning if there is one box.

        Returns:
            How strongly each neuron depends on each input, as (boxes, variables, inputs), if there is no tuning.
        """
        matrix, shift, room = self._net.before
        reach = np.zeros((len(low), self._size, 0 if steps else self._inputs.stop))
        for part in self._net.layers:
            units = part.start + np.flatnonzero(((low[:, part] < 0) & (high[:, part] > 0)).any(axis=0))
            weights = np.concatenate([matrix[units, : part.start], -matrix[units, : part.start]])
            floors = np.concatenate([shift[units] - room[units], -shift[units] - room[units]])
            lows, highs = low[:, : part.start], high[:, : part.start]
            if steps:
                slopes = np.tile(1.0 * (highs > -lows), (len(weights), 1))
                value = self._climbed(weights, floors, Branches(units, lows, highs, slopes, 0 * slopes), steps).value[
                    None
                ]
            else:
                box = Branches(units, lows[:, None], highs[:, None], 1.0 * (highs > -lows)[:, None], 0 * lows[:, None])
                bound = self._bound(np.broadcast_to(weights, (len(low), *weights.shape)), box, Lines.of(*box[1:3]))
                value, reach[:, units] = (
                    bound.value + floors,
                    sum(np.split(np.abs(bound.weights[..., self._inputs]), 2, 1)),
                )
            low[:, units] = np.fmax(low[:, units], value[:, : len(units)])
            high[:, units] = np.fmin(high[:, units], -value[:, len(units) :])
        return reach

    def _is_broken(self, points: np.ndarray) -> bool:
        """The real model is asked about the worst of these points, if that fails here."""
        matrix, shift, _ = self._net.before
        values = np.zeros((len(points), self._size))
        values[:, self._inputs] = np.where(
            np.isnan(self._anchors), points, self._anchors + np.rint(points - self._anchors)
        )
        for part in self._net.layers:
            values[:, part] = np.maximum(values[:, : part.start] @ matrix[part, : part.start].T + shift[part], 0)
        margins = (values @ self._net.goals.weights.T + self._net.goals.shift).min(axis=1)
        self._effort -= 0.005 * (margins.min() <= 0)
        return bool(margins.min() <= 0) and self._fails(values[margins.argmin(), self._inputs])

    def _input_to_split(self, branches: Branches, bound: Bound, reach: np.ndarray) -> np.ndarray:
        """That which most widens the neurons whose lines cost most. −1 where none can be split any more."""
        lines, low, high = (
            Lines.of(branches.low, branches.high),
            branches.low[:, self._inputs],
            branches.high[:, self._inputs],
        )
        costs = np.abs(bound.weights) * lines.lift / np.maximum(branches.high - branches.low, 1e-300)
        score = (np.einsum("bv,bvi->bi", costs, reach) + 0.01 * np.abs(bound.weights[:, self._inputs])) * (high - low)
        finest = (
            rounding(32) * np.maximum(np.abs(low), np.abs(high)) + 1e-6 * (self._net.high - self._net.low)[self._inputs]
        )
        can = (high - low > np.where(np.isnan(self._anchors), finest, finest + 0.9)) & self._is_read
        can &= lines.is_open[:, self._inputs.stop :].any(axis=1, keepdims=True)
        return np.argmax(np.column_stack([np.full(len(low), -0.5), np.where(can, score, -1)]), axis=1) - 1

    def _neuron_to_split(self, branches: Branches, bound: Bound) -> np.ndarray:
        """Of those whose lines cost most, the one whose worse half is best (De Palma et al.). −1 if none is open."""
        lines, rows = Lines.of(branches.low, branches.high), np.arange(len(branches.goal))
        lines.is_open[:, self._inputs] = False
        scores = np.maximum(-bound.weights, 0) * lines.lift, np.abs(bound.weights) * lines.lift
        count = min(_CANDIDATES, self._size)
        tried = np.hstack(
            [np.argpartition(np.where(lines.is_open, -one, 1), count - 1, 1)[:, :count] for one in scores]
        )
        worth = np.empty(tried.shape)
        for k, at in enumerate(tried.T):
            values = self._tuned(self._halves(branches, at), 0).value.reshape(-1, 2)
            worth[:, k] = np.where(lines.is_open[rows, at], values.min(axis=1) + 0.2 * values.max(axis=1), -np.inf)
        chosen = tried[rows, worth.argmax(axis=1)]
        return np.where(lines.is_open[rows, chosen], chosen, -1)

    def _halves(self, branches: Branches, at: np.ndarray) -> Branches:
        """Both halves of each branch, side by side. Together they hold every point of it."""
        halves, rows = data.take(branches, np.repeat(np.arange(len(at)), 2)), 2 * np.arange(len(at))
        top = bottom = np.zeros(len(at))
        if self._splits_inputs:
            middle, anchors = (halves.low[rows, at] + halves.high[rows, at]) / 2, self._anchors[at]
            whole, room = anchors + np.floor(middle - anchors), rounding(8) * (np.abs(middle) + np.abs(anchors) + 1)
            top, bottom = np.where(np.isnan(whole), middle, [whole + room, whole + 1 - room])
        halves.high[rows, at], halves.low[rows + 1, at] = top, bottom
        return halves

    def _solved(self, leaf: Branches) -> str:
        """With no neuron open, a linear program decides. The solver only proposes multipliers, and a point."""
        (matrix, shift, room), count = self._net.before, self._inputs.stop
        lines, goal = Lines.of(leaf.low, leaf.high), self._net.goals.weights[leaf.goal[0]]
        self._effort -= 0.003
        self._spend(count, self._size)
        # Each variable, and what each ReLU reads, as a function of the inputs and of 1.
        values, z = np.eye(self._size, count + 1), np.zeros((self._size, count + 1))
        for part in self._net.layers:
            z[part] = matrix[part, : part.start] @ values[: part.start]
            z[part, -1] += shift[part]
            values[part] = lines.chord[0, part, None] * z[part]
        sign = np.where(leaf.low[0] >= 0, 1.0, np.where(leaf.high[0] <= 0, -1.0, 0.0))[count:]
        # The least t above the goal and above each side's violation is positive just if the leaf holds or is empty.
        rows = np.vstack([goal @ values, -sign[:, None] * z[count:]])
        rows[:, -1] += np.r_[self._floors[leaf.goal], -room[count:]]
        limits: Any = [*zip(leaf.low[0, :count], leaf.high[0, :count], strict=True), (None, None)]
        found = optimize.linprog(
            np.eye(1, count + 1, count)[0], np.c_[rows[:, :-1], -np.ones(len(rows))], -rows[:, -1], bounds=limits
        )
        if not found.success:
            return "unknown"
        duals = np.maximum(-found.ineqlin.marginals, 0)
        leaf.multipliers[0, count:] = duals[1:] * sign
        if self._bound(duals[0] * goal[None], leaf, lines).value[0] + duals[0] * self._floors[leaf.goal[0]] > 0:
            return "proved"
        return "broken" if self._is_broken(found.x[None, :count]) else "unknown"


def _slopes(weights: np.ndarray, lower: np.ndarray, lines: Lines, part: slice) -> np.ndarray:
    return np.where((weights >= 0) & lines.is_open[..., part], lower[..., part], lines.chord[..., part])


def _popped(stack: list[Any], count: int) -> Any:
    """The top rows of a stack of tables."""
    parts: list[Any] = []
    while stack and count > 0:
        top = stack.pop()
        if len(top[1]) > count:
            stack.append(data.take(top, slice(-count)))
        parts.append(data.take(top, slice(-count, None)))
        count -= len(top[1])
    return data.concatenate(parts)
