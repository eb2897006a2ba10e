"""The searches of tables and texts, by forward passes over many candidates at once."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Generator, Hashable
from typing import Any, NamedTuple, cast

import numpy as np
from keras import ops

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.core.context import Advance, Cost
from kerascov._src.core.errors import NotFinite, whole_number
from kerascov._src.core.statistics import in_turns
from kerascov._src.problem import data
from kerascov._src.problem.threats.lp import moved
from kerascov._src.problem.threats.table import Table, TableRegion, category_sets, count_records
from kerascov._src.problem.threats.text import Span, Text, codes_of, spliced
from kerascov._src.search.attacks.base import Attack, AttackBatch, BestSoFar
from kerascov._src.search.attacks.loop import FLAT

# A call that is quicker than this is mostly overhead, so the next one takes twice the rows.
_QUICK_CALL, _MOST_GROWTH = 0.05, 256
# Candidates go to the model in groups of one input's, so that its other columns are converted once for all.
_GROUP = 4
_MOST_ROUNDS, _RANDOM_STARTS, _HELD_VALUES = 8, 20, 1 << 22
_PASSAGE = 64  # words


class Verdicts(NamedTuple):
    """Of candidates. `margin` is what a search climbs, and `score` what a cascade compares."""

    success: np.ndarray
    margin: np.ndarray
    score: np.ndarray

    @property
    def merit(self) -> np.ndarray:
        """One number that puts every success first."""
        return self.margin + 1e9 * self.success.astype(np.float64)

    def at(self, *index: Any) -> "Verdicts":
        return Verdicts(*(part[index] for part in self))


class QuerySearch(Attack):
    """A search by forward passes that is its threat's main attack, so it decides an input that has no gradient."""

    decides = compares_outputs = True
    uses_gradients = False

    def __init__(self, threat: Any, queries: int) -> None:
        super().__init__(threat)
        self.queries = whole_number("queries", queries)


class Judge:
    """Runs `outputs_of(given)`, which gives (outputs, the aim of each), on as many rows as keep the model busy.

    Args:
        each: How many candidates a row of `given` holds.
    """

    def __init__(
        self, batch: AttackBatch, outputs_of: Callable[[Any], tuple[Tensor, Tensor]], key: Hashable, each: int = 1
    ) -> None:
        objective, targeted, measures = batch.problem.objective, batch.target is not None, batch.has_statistics

        def judged(given: Any, _: Any) -> tuple[Tensor, ...]:
            outputs, aim = outputs_of(given)
            sign, (success, finite) = -1 if targeted else 1, objective.verdict(outputs, aim, targeted)
            found = success, sign * objective.margin(outputs, aim), sign * objective.harm(outputs, aim), finite
            statistics = [ops.reshape(objective.statistics(outputs, aim), (-1, each * columns))] if measures else []
            return *(ops.reshape(part, (-1, each)) for part in found), *statistics

        self.found = BestSoFar.untouched(batch)
        columns = self.found.worst.shape[1]
        self._run = backend.compile(judged, batch.problem.model, key=("search", key, batch.problem.key, targeted))
        self._batch, self._each, self.rows = batch, each, max(1, batch.problem.batch_size // each)
        self._most, self._met = self.rows * _MOST_GROWTH, np.full(len(batch), np.nan, np.float32)

    def __call__(self, given: Any, owners: np.ndarray) -> Verdicts:
        """`owners` has the input of each row."""
        parts, start, count = [], 0, data.count(given)
        while start < count:
            began, part = time.perf_counter(), data.take(given, slice(start, start + self.rows))
            passes = [self._run(part) for _ in range(self._batch.samples)]
            # Of a random model's passes, all must succeed.
            parts.append(passes[0] if len(passes) == 1 else [np.mean(one, axis=0) for one in zip(*passes, strict=True)])
            start += self.rows
            if start <= count and time.perf_counter() - began < _QUICK_CALL:
                self.rows = min(2 * self.rows, self._most)
        success, margin, score, finite, *statistics = (np.concatenate(column) for column in zip(*parts, strict=True))
        self.found.cost += Cost(count * self._each * self._batch.samples)
        if (finite < 1).any():  # a variation that could not be judged must not pass for one that the model survived
            raise NotFinite("The model's output is NaN or infinite on a variation that the threat allows.")
        self._met[owners] = np.where(np.isnan(self._met[owners]), score[:, 0], self._met[owners])
        self.found.had_gradient[owners[(np.abs(score - self._met[owners, None]) > FLAT * np.abs(score)).any(1)]] = True
        for one in statistics:
            self._batch.keep_worst(self.found.worst, owners.repeat(self._each), one.reshape(count * self._each, -1))
        return Verdicts(success == 1, margin, score)

    def keep(self, inputs: np.ndarray, x: np.ndarray, verdicts: Verdicts) -> None:
        """Take in one candidate for each of these inputs."""
        found, (success, _, score) = self.found, verdicts
        better = np.where(success == found.success[inputs], score > found.score[inputs], success)
        taken = inputs[better]
        found.x[taken], found.success[taken], found.score[taken] = x[better], success[better], score[better]
        found.attacked[inputs] = True

    def open(self, inputs: np.ndarray) -> np.ndarray:
        """Those of these inputs that the search goes on with."""
        return inputs if self._batch.measuring else inputs[~self.found.success[inputs]]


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
    threat: Table

    def __init__(self, threat: Table, queries: int = 10_000) -> None:
        super().__init__(threat, queries)

    @property
    def is_exhaustive(self) -> bool:  # type: ignore[override]
        return count_records(self.threat.columns, self.threat.changes) <= self.queries

    def _run(self, batch: AttackBatch, advance: Advance) -> BestSoFar:
        search = _RecordSearch(batch, self.threat, self.queries)
        found = search.judge.found
        with batch.run.interruptible():
            for done in range(0, len(batch), search.block):
                inputs = np.arange(done, min(done + search.block, len(batch)))
                search.run(search.judge.open(inputs))
                found.finished[inputs] = not batch.run.stopped()
                advance(len(inputs))
        found.finished |= found.success & (not batch.measuring)
        return found


#: Gives the records for some (rows of the inputs, numbers of their candidates).
_Records = Callable[[np.ndarray, np.ndarray], np.ndarray]


class _RecordSearch:
    def __init__(self, batch: AttackBatch, threat: Any, queries: int) -> None:
        problem, region = batch.problem, cast(TableRegion, batch.problem.region(threat))
        self._batch, self._queries, self._changes = batch, queries, threat.changes
        lowest, highest = region.ends(batch.x0, moved)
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
        # In so few directions the points lie close enough together to need no slope.
        directions = len(self._numbers) + min(self._changes, len(set(self._choices[:, 0])))
        self.judge.found.had_gradient[inputs] |= exhaustive or directions <= 2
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

    def _tried(self, inputs: np.ndarray, made: _Records, new: np.ndarray, first: bool = False) -> np.ndarray:
        """The merit of each input's candidates, of which the best is kept, or with `first` the first success.

        `new` is shaped (inputs, candidates), and is false for one that only repeats its input's first.
        """
        sizes, count = -(-new.sum(axis=1) // _GROUP) * _GROUP, new.shape[1]
        row = np.repeat(np.arange(len(inputs)), sizes)
        move = np.argsort(~new, axis=1, kind="stable")[
            row, (np.arange(len(row)) - (sizes.cumsum() - sizes)[row]) % count
        ]
        parts, step = [], _GROUP * max(1, _HELD_VALUES // (_GROUP * len(self._columns)))
        for piece in (slice(at, at + step) for at in range(0, len(row), step)):
            owner, records = inputs[row[piece][::_GROUP]], made(row[piece], move[piece])
            others, aim = data.take((self._batch.other_inputs, self._batch.aim), owner)
            parts.append(self.judge((records.reshape(len(owner), _GROUP, -1), others, aim), owner))
        place = np.repeat((sizes.cumsum() - sizes)[:, None], count, axis=1)
        place[row, move] = np.arange(len(row))
        seen = Verdicts(*(np.concatenate(part).ravel()[place] for part in zip(*parts, strict=True)))
        np.add.at(self._spent, inputs, count)
        worth = seen._replace(margin=seen.score).merit
        best = np.where(first & seen.success.any(axis=1), seen.success.argmax(axis=1), worth.argmax(axis=1))
        # An input may come several times, and of its candidates the last is kept.
        rows = np.argsort(worth[np.arange(len(inputs)), best], kind="stable")
        self.judge.keep(inputs[rows], made(rows, best[rows]), seen.at(rows, best[rows]))
        return seen.merit

    def _tried_whole(self, inputs: np.ndarray, records: np.ndarray, first: bool = False) -> np.ndarray:
        return self._tried(inputs, lambda row, move: records[row, move], np.ones(records.shape[:2], bool), first)

    def _climb(self, inputs: np.ndarray, x: np.ndarray, shares: np.ndarray, choices: np.ndarray) -> None:
        """Each round tries every single move, and then the best move of each number all together."""
        numbers = self._numbers
        for _ in range(_MOST_ROUNDS):
            if not len(inputs) or self._batch.run.stopped():
                return
            grid, rows = self._between(inputs, shares[:, None]), np.arange(len(inputs))
            made, new = self._moves(inputs, x, grid, choices)
            merit = self._tried(inputs, made, new)
            best, top = made(rows, merit.argmax(axis=1)), merit.max(axis=1)
            if len(numbers) > 1:
                each = merit[:, 1 : 1 + len(numbers) * len(shares)].reshape(len(inputs), len(numbers), -1)
                chosen = grid[rows[:, None], each.argmax(axis=2), numbers]
                together = np.stack([x, best], axis=1)
                together[:, :, numbers] = np.where(each.max(axis=2) > merit[:, :1], chosen, x[:, numbers])[:, None]
                joint = self._tried_whole(inputs, together)
                better = joint.max(axis=1) > top
                best[better], top[better] = together[rows, joint.argmax(axis=1)][better], joint.max(axis=1)[better]
            going = (top > merit[:, 0] + 1e-6) & np.isin(inputs, self.judge.open(inputs))
            inputs, x = inputs[going], best[going]

    def _moves(
        self, inputs: np.ndarray, x: np.ndarray, grid: np.ndarray, choices: np.ndarray
    ) -> tuple[_Records, np.ndarray]:
        """x itself, then x with each number at each point of its grid, then with each of these categories.

        They are made on demand, since a wide record's would not fit in memory together. The flags say which are new.
        """
        x0, points = self._batch.x0[inputs], grid[:, :, self._numbers].transpose(0, 2, 1).reshape(len(x), -1)
        column = np.concatenate([[0], np.repeat(self._numbers, grid.shape[1]), choices[:, 0]])
        ends = self._lowest[inputs][:, choices[:, 0]], self._highest[inputs][:, choices[:, 0]]
        value = np.hstack([x[:, :1], points, np.clip(choices[:, 1], *ends)], dtype=np.float32)
        # At the limit, another category can change only if one goes back.
        changed, is_choice = (x != x0) & self._category, np.arange(len(column)) > points.shape[1]
        swaps = (changed.sum(axis=1) >= self._changes)[:, None] & ~changed[:, column] & is_choice
        back = changed.argmax(axis=1)

        def made(row: np.ndarray, move: np.ndarray) -> np.ndarray:
            records, swapping = x.take(row, axis=0), np.flatnonzero(swaps[row, move])
            records[swapping, back[row[swapping]]] = x0[row[swapping], back[row[swapping]]]
            records[np.arange(len(row)), column[move]] = value[row, move]
            return records

        return made, (value != x[:, column]) | swaps | (np.arange(len(column)) == 0)

    def _try_all(self, inputs: np.ndarray) -> None:
        """A record is a step up from each number's lowest value, and a position or −1 for each category."""
        columns, numbers = self._columns, self._numbers
        widths = np.rint(self._highest - self._lowest).max(axis=0)  # wider for a record outside the reference's range
        spans = [int(max(columns[i].span, widths[i])) + 1 for i in numbers]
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
            places = np.arange(start, min(start + count, total)) * stride % total
            *steps, setting = np.unravel_index(places, [*spans, len(table)])
            chosen, offsets = table[setting], np.zeros((len(setting), len(columns)), np.float32)
            offsets[:, numbers] = np.array(steps, np.float32).reshape(len(numbers), len(setting)).T
            base = np.where(self._category, self._batch.x0[inputs], self._lowest[inputs])
            records = self._within(inputs, np.where(chosen >= 0, chosen, base[:, None] + offsets))
            # How many come at once depends on the machine's speed, and the failure that is kept must not.
            self._tried_whole(inputs, records, first=not self._batch.measuring)
            start += count


class _Found(NamedTuple):
    edits: dict[int, int]
    verdict: Verdicts
    had_power: bool = True


#: It yields texts to judge with its best find so far, and is sent the verdicts on them.
_EditSearch = Generator[tuple[list[str], _Found | None], Verdicts, None]


class TextSearch(QuerySearch):
    """Searches the typos and synonyms that a `kc.threats.Text` allows, by forward passes alone.

    It ranks words by the margin lost when each is left out, and makes the worst edit, one word after another.

    Args:
        queries: About the most texts to try for each input, shared by its edits. With enough of them every edit of
            every word is tried, which for one edit is exact. Any that are left go to other first edits.

    Example:
        ```python
        found = kc.attacks.TextSearch(kc.threats.Text(edits=1))(text_model, texts)
        print(found.x[found.flipped])
        ```
    """

    threat_kind = Text
    threat: Text

    def __init__(self, threat: Text, queries: int = 5000) -> None:
        super().__init__(threat, queries)

    def _run(self, batch: AttackBatch, advance: Advance) -> BestSoFar:
        layout: Any = batch.problem.inputs

        def outputs_of(given: Any) -> tuple[Tensor, Tensor]:
            return batch.problem.objective.decision(batch.problem.forward(given[0])[1]), given[1]

        judge, texts = Judge(batch, outputs_of, "text"), layout.texts(batch.other_inputs)
        found, waiting = judge.found, judge.open(np.arange(len(batch))).tolist()[::-1]
        found.finished[:] = True
        found.finished[waiting] = False
        advance(len(batch) - len(waiting))
        active: dict[int, tuple[_EditSearch, list[str]]] = {}
        with batch.run.interruptible():
            while (waiting or active) and not batch.run.stopped():
                asked = sum(len(some) for _, some in active.values())
                while waiting and (asked < 2 * judge.rows):
                    search = self._search(texts[row := waiting.pop()], batch.measuring)
                    active[row] = search, next(search)[0]
                    asked += len(active[row][1]) + 100  # its next request is larger
                counts = [len(some) for _, some in active.values()]
                owners, tried = np.repeat(list(active), counts), [one for _, some in active.values() for one in some]
                others, aim = data.take((batch.other_inputs, batch.aim), owners)
                seen = judge((layout.with_texts(tried, others), aim), owners)
                for (row, (search, some)), stop in zip(list(active.items()), np.cumsum(counts), strict=True):
                    some, best = search.send(seen.at(slice(stop - len(some), stop), 0))
                    active[row] = search, some
                    if best is not None and not some:
                        codes = np.array([codes_of(best.edits.items(), self.threat.edits)], np.float32)
                        judge.keep(np.array([row]), codes, best.verdict)
                        found.had_gradient[row] = best.had_power
                    if not some:
                        found.finished[row] = True
                        del active[row]
                        advance(1)
        return found

    def _suspects(self, text: str, spans: list[Span]) -> Generator[tuple[list[str], None], Verdicts, list[int]]:
        """The words by the margin that their own passage loses without them, which is far shorter than the text."""
        words, asked, rows = sorted(range(len(spans)), key=spans.__getitem__), [text], []
        for at in range(0, len(words), _PASSAGE):
            part = [spans[word] for word in words[at : at + _PASSAGE]]
            begin, end = part[0][0], part[-1][1]
            rows += [(len(asked), len(asked) + 2 + place) for place in range(len(part))]
            asked += [_without(text, part), text[begin:end], *(text[begin:a] + text[b:end] for a, b in part)]
        seen, (passage, own) = (yield asked, None), np.transpose(rows)
        unread = np.isclose(seen.score[passage], seen.score[0], FLAT, 0)  # as beyond the length that the model takes
        ranked = np.array(words)[np.lexsort((seen.margin[passage + 1] - seen.margin[own], unread))]
        # A word that recurs may decide its passage and not the text, so those must not crowd out the others.
        forms = [text[slice(*spans[word])].casefold() for word in ranked]
        _, firsts, kinds, counts = np.unique(forms, return_index=True, return_inverse=True, return_counts=True)
        leading = np.sort(firsts)
        leading = leading[in_turns((counts[kinds[leading]] > 1).astype(int))]
        return [*ranked[leading].tolist(), *np.delete(ranked, firsts).tolist()]

    def _search(self, text: str, measuring: bool) -> _EditSearch:
        spans = self.threat.spans(text)
        choices = [self.threat.choices(text, span) for span in spans]
        suspects = order = list(range(len(spans)))
        if len(spans) > max(self.queries, _PASSAGE):  # a copy of the text for each word would take quadratic time
            order = yield from self._suspects(text, spans)
            suspects = order[: self.queries // 2]
        seen = yield [text, *(_without(text, [spans[word]]) for word in suspects), _without(text, spans)], None
        lost = dict(zip(suspects, seen.merit[1:-1], strict=True))  # which says nothing of a sentence, so those go first
        order = sorted(order, key=lambda word: (spans[word][0] < spans[word][1], -lost.get(word, -np.inf)))
        clean, best = seen.score[0], _Found({}, seen.at([0]))
        moved = ~np.isclose(seen.score, clean, FLAT, 0)
        # Flat outputs hide nothing if every edit is tried, or if the model ignores these words altogether.
        complete = (
            min(self.threat.edits, len(spans)) == 1 and sum(map(len, choices)) <= self.queries // self.threat.edits
        )
        had_power = bool(spans) and (complete or moved[:-1].any() or not moved[-1])
        left, share = self.queries, self.queries // self.threat.edits
        firsts: list[_Found] = [best]
        while firsts and left > 0:
            here = firsts.pop(0)
            while len(here.edits) < min(self.threat.edits, len(spans)):
                words, spent, each, size = [word for word in order if word not in here.edits], 0, [], 2
                made = [(spans[word], choices[word][at]) for word, at in here.edits.items()]
                # The likeliest words go first, and in growing groups, so that an easy input costs little.
                while words and spent < share and not (best.verdict.success[0] and not measuring):
                    group: list[int] = []
                    asked: list[str] = []
                    while words and len(group) < size and spent + len(asked) < share:
                        group.append(words.pop(0))
                        asked += [spliced(text, [*made, (spans[group[-1]], new)]) for new in choices[group[-1]]]
                    seen = yield asked, None
                    merit, start = seen.merit, 0
                    had_power |= not np.allclose(seen.score, clean, FLAT, 0)
                    for word in group:
                        at = int(merit[start : start + len(choices[word])].argmax())
                        each.append((-merit[start + at], word, _Found(here.edits | {word: at}, seen.at([start + at]))))
                        start += len(choices[word])
                    best = max([best, *(one for _, _, one in each[-len(group) :])], key=_worth)
                    spent, size = spent + len(asked), 4 * size
                left -= spent
                if best.verdict.success[0] and not measuring:
                    yield [], best
                each.sort(key=lambda entry: entry[:2])
                if not here.edits:
                    order = [word for _, word, _ in each] + words
                    firsts = [one for _, _, one in each[1:3]] if self.threat.edits > 1 else []
                here = each[0][2]
        yield [], best._replace(had_power=had_power)


def _without(text: str, spans: list[Span]) -> str:
    return "".join(text[a:b] for (_, a), (b, _) in itertools.pairwise([(0, 0), *sorted(spans), (len(text), 0)]))


def _worth(found: _Found) -> tuple[bool, float]:
    return found.verdict.success[0], found.verdict.score[0]
