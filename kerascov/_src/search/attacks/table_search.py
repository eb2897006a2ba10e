"""The search of a `Table`'s records, by forward passes alone."""

import dataclasses
import itertools
from typing import Any, cast

import numpy as np
from keras import ops

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.core.context import Advance
from kerascov._src.problem import data
from kerascov._src.problem.threats.table import Table, category_sets, count_records
from kerascov._src.problem.threats.table_region import TableRegion
from kerascov._src.search.attacks.batch import AttackBatch, BestSoFar
from kerascov._src.search.attacks.queries import Judge, QuerySearch, Verdicts

# Candidates go to the model in groups of one input's, so that its other columns are converted once for all.
_GROUP = 16
_MOST_ROUNDS, _RANDOM_STARTS, _HELD_VALUES = 8, 20, 1 << 22


class TableSearch(QuerySearch):
    """Searches the records that a `kc.threats.Table` allows, by forward passes alone.

    It changes one column at a time, as long as that helps, and then tries every record if there are few enough.
    Otherwise it climbs again from each other category, and from random records, until its queries are spent. It needs
    no gradient, so it sees through lookups, buckets and whole numbers.

    Args:
        queries: About the most records to try for each input. A threat that allows no more is searched exhaustively.

    Example:
        ```python
        threat = kc.threats.Table(records, eps={"amount": 100}, categories=["purpose"])
        found = kc.attacks.TableSearch(threat)(table_model, records)
        print(found.x[found.flipped])
        ```
    """

    threat_kind = Table

    def __init__(self, threat: Table, queries: int = 10_000) -> None:
        super().__init__(threat, queries)

    @property
    def is_exhaustive(self) -> bool:
        return count_records(cast(Table, self.threat).columns, cast(Table, self.threat).changes) <= self.queries

    def _run(self, batch: AttackBatch, advance: Advance) -> BestSoFar:
        search = _Search(batch, self.threat, self.queries)
        found = search.judge.found
        with batch.run.interruptible():
            for done in range(0, len(batch), search.block):
                inputs = np.arange(done, min(done + search.block, len(batch)))
                search.run(search.judge.open(inputs))
                found.finished[inputs] = not batch.run.stopped()
                advance(len(inputs))
        found.finished |= found.success & (not batch.measuring)
        return found


class _Search:
    def __init__(self, batch: AttackBatch, threat: Any, queries: int) -> None:
        problem, region = batch.problem, cast(TableRegion, batch.problem.region(threat))
        self._batch, self._queries, self._changes = batch, queries, threat.changes
        lowest, highest = region.ends(batch.x0)
        free = np.ones(batch.x0.shape, bool) if batch.free is None else batch.free
        self._lowest, self._highest = np.where(free, lowest, batch.x0), np.where(free, highest, batch.x0)
        movable = (free & (region.radius > 0)).any(axis=0)
        self._columns = tuple(
            column if moves else dataclasses.replace(column, budget=0)
            for column, moves in zip(threat.columns, movable, strict=True)
        )
        self._whole, self._category = region.arrays["whole"] > 0, region.arrays["category"] > 0
        self._numbers = np.flatnonzero(movable & ~self._category)
        pairs = [(i, v) for i in np.flatnonzero(movable & self._category) for v in range(len(self._columns[i].choices))]
        self._choices = np.array(pairs, int).reshape(-1, 2)
        self._spent = np.zeros(len(batch), int)
        moves = 5 * len(self._numbers) + len(pairs) + _GROUP
        self.block = int(np.clip(_HELD_VALUES // (moves * len(movable)), 1, 512))

        def outputs_of(given: Any) -> tuple[Tensor, Tensor]:
            values, other_inputs, aim = given
            owner = ops.arange(ops.shape(values)[0] * _GROUP, dtype="int32") // _GROUP
            *other_inputs, aim = (backend.take_rows(part, owner) for part in (*other_inputs, aim))
            return problem.outputs(ops.reshape(values, (-1, *problem.shape)), other_inputs), aim

        self.judge = Judge(batch, outputs_of, "table", _GROUP)

    def run(self, inputs: np.ndarray) -> None:
        records, rng = count_records(self._columns, self._changes), np.random.default_rng(self._batch.seed)
        exhaustive = records <= self._queries
        if not exhaustive or records > 20 * (5 * len(self._numbers) + len(self._choices)):
            self._climb(inputs, self._batch.x0[inputs], np.linspace(0, 1, 5), self._choices)
        if exhaustive:
            return self._try_all(self.judge.open(inputs))
        # With one change allowed, a start from each category has tried them all.
        further = self._choices if self._changes > 1 else self._choices[:0]
        for choices, count in ((rng.permutation(self._choices), len(self._choices)), (None, _RANDOM_STARTS)):
            done = 0
            while done < count and not self._batch.run.stopped():
                if not len(inputs := self.judge.open(inputs[self._spent[inputs] < self._queries])):
                    return
                # Several starts climb side by side, so that few inputs still keep the model busy.
                together = int(np.clip(2 * self.block // len(inputs), 1, count - done))
                each = np.repeat(inputs, together)
                x, done = self.judge.found.x[each], done + together
                if choices is None:
                    shares = np.tile(rng.random((together, x.shape[1])), (len(inputs), 1))[:, None]
                    x = np.where(self._category, x, self._between(each, shares)[:, 0])
                else:
                    column, value = np.tile(choices[done - together : done], (len(inputs), 1)).T
                    x = np.where(self._category, self._batch.x0[each], x)
                    x[np.arange(len(x)), column] = value
                    x = self._within(each, x[:, None])[:, 0]
                grid = np.array([0, 1, *rng.random(2 if choices is None else 1)])
                self._climb(each, x, grid, self._choices if choices is None else further)

    def _within(self, inputs: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(candidates, self._lowest[inputs, None]), self._highest[inputs, None])

    def _between(self, inputs: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """(inputs, shares, columns): the values at these shares of each column's span."""
        lowest, highest = self._lowest[inputs, None], self._highest[inputs, None]
        steps = shares * (highest - lowest)
        return self._within(inputs, (lowest + np.where(self._whole, np.rint(steps), steps)).astype(np.float32))

    def _tried(self, inputs: np.ndarray, candidates: np.ndarray, first: bool = False) -> np.ndarray:
        """The merit of candidates shaped (inputs, any number, columns). Each input's best is kept.

        With `first`, its first success is kept in preference.
        """
        count, groups = candidates.shape[1], -(-candidates.shape[1] // _GROUP)
        padded = candidates if count % _GROUP == 0 else candidates[:, np.arange(groups * _GROUP) % count]
        owner = np.repeat(inputs, groups)
        others, aim = data.take((self._batch.other_inputs, self._batch.aim), owner)
        seen = self.judge((padded.reshape(len(owner), _GROUP, -1), others, aim))
        seen = Verdicts(*(part.reshape(len(inputs), -1)[:, :count] for part in seen))
        np.add.at(self._spent, inputs, count)
        merit, rows = seen.merit, np.arange(len(inputs))
        best = seen._replace(margin=seen.score).merit.argmax(axis=1)
        best = np.where(first & seen.success.any(axis=1), seen.success.argmax(axis=1), best)
        # An input may come several times, and of its candidates the last is kept.
        rows = np.argsort(seen.score[rows, best] + 1e9 * seen.success[rows, best].astype(float), kind="stable")
        self.judge.keep(
            inputs[rows], candidates[rows, best[rows]], Verdicts(*(part[rows, best[rows]] for part in seen))
        )
        return merit

    def _climb(self, inputs: np.ndarray, x: np.ndarray, shares: np.ndarray, choices: np.ndarray) -> None:
        """Each round tries every single move, and then the best move of each number all together."""
        numbers = self._numbers
        for _ in range(_MOST_ROUNDS):
            if not len(inputs) or self._batch.run.stopped():
                return
            grid, rows = self._between(inputs, shares[:, None]), np.arange(len(inputs))
            moves = self._moves(inputs, x, grid, choices)
            merit = self._tried(inputs, moves)
            best, top = moves[rows, merit.argmax(axis=1)], merit.max(axis=1)
            if len(numbers) > 1:
                each = merit[:, 1 : 1 + len(numbers) * len(shares)].reshape(len(inputs), len(numbers), -1)
                chosen = grid[rows[:, None], each.argmax(axis=2), numbers]
                together = np.stack([x, best], axis=1)
                together[:, :, numbers] = np.where(each.max(axis=2) > merit[:, :1], chosen, x[:, numbers])[:, None]
                joint = self._tried(inputs, together)
                better = joint.max(axis=1) > top
                best[better], top[better] = together[rows, joint.argmax(axis=1)][better], joint.max(axis=1)[better]
            going = (top > merit[:, 0] + 1e-6) & np.isin(inputs, self.judge.open(inputs))
            inputs, x = inputs[going], best[going]

    def _moves(self, inputs: np.ndarray, x: np.ndarray, grid: np.ndarray, choices: np.ndarray) -> np.ndarray:
        """x itself, then x with each number at each point of its grid, then with each of these categories."""
        numbers, points, x0 = self._numbers, grid.shape[1], self._batch.x0[inputs]
        first = 1 + len(numbers) * points
        moves = np.repeat(x[:, None], first + len(choices), axis=1)
        moved = np.repeat(numbers, points)
        moves[:, np.arange(1, first), moved] = grid[:, np.tile(np.arange(points), len(numbers)), moved]
        if len(choices):
            # At the limit, another category can change only if one goes back.
            changed = (x != x0) & self._category
            back = changed.argmax(axis=1)
            row, move = np.nonzero((changed.sum(axis=1) >= self._changes)[:, None] & ~changed[:, choices[:, 0]])
            moves[row, first + move, back[row]] = x0[row, back[row]]
            moves[:, first + np.arange(len(choices)), choices[:, 0]] = choices[:, 1]
            moves[:, first:] = self._within(inputs, moves[:, first:])
        return moves

    def _try_all(self, inputs: np.ndarray) -> None:
        """A record is a step up from each number's lowest value, and a position or −1 for each category."""
        columns, numbers = self._columns, self._numbers
        widths = np.rint(self._highest - self._lowest).max(axis=0)  # wider for a record outside the reference's range
        spans = [int(max(min(2 * columns[i].budget, columns[i].high - columns[i].low), widths[i])) + 1 for i in numbers]
        settings = []
        for group in category_sets(columns, self._changes):
            for values in itertools.product(*(range(len(columns[i].choices)) for i in group)):
                settings.append(np.full(len(columns), -1, np.float32))
                settings[-1][list(group)] = values
        table, start, total = np.array(settings), 0, len(settings) * int(np.prod(spans))
        # A stride with no factor in common spreads the first records over all, so that failures come early.
        stride = next(s for s in itertools.count(int(0.618 * total) + 1) if np.gcd(s, total) == 1)
        while start < total and len(inputs := self.judge.open(inputs)) and not self._batch.run.stopped():
            count = _GROUP * max(1, 2 * self.judge.rows // len(inputs))
            *steps, setting = np.unravel_index(
                np.arange(start, min(start + count, total)) * stride % total, [*spans, len(table)]
            )
            chosen, offsets = table[setting], np.zeros((len(setting), len(columns)), np.float32)
            offsets[:, numbers] = np.array(steps, np.float32).reshape(len(numbers), len(setting)).T
            base = np.where(self._category, self._batch.x0[inputs], self._lowest[inputs])
            records = self._within(inputs, np.where(chosen >= 0, chosen, base[:, None] + offsets))
            # How many come at once depends on the machine's speed, and the failure that is kept must not.
            self._tried(inputs, records, first=not self._batch.measuring)
            start += count
