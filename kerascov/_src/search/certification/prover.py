"""Which methods of proof to try on which inputs, and the checks that hold them against the model."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np
from keras import ops, tree

from kerascov._src.backend import running
from kerascov._src.core.context import Advance, RunContext, ignore
from kerascov._src.core.errors import InputError, Remedy
from kerascov._src.core.rows import rounding
from kerascov._src.problem import data
from kerascov._src.problem.data import Batch
from kerascov._src.problem.objective import Objective
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.table import Table
from kerascov._src.search.attacks.base import AttackBatch
from kerascov._src.search.attacks.cascade import CascadeState, Stage
from kerascov._src.search.certification.branching import OutOfEffort, Search
from kerascov._src.search.certification.piecewise import Network, obstacle
from kerascov._src.search.certification.reading import check_trace, read
from kerascov._src.search.certification.verifier import OutOfTime, Rows, Verifier

METHODS = ("auto", "ibp", "crown", "complete")
STAGES = ("ibp", "crown", "slopes", "branching")
MEMORY_LIMIT = 2e9
_INTERVAL_INPUTS, _SHARD, _BRANCHING_SHARD = 1024, 128, 4
_FIRST_EFFORT, _GROWTH = 0.25, 4  # for an input in each round of branching, as a `Search` counts it
_ROUNDS, _BRIEF_ROUNDS = 4, 2  # without a time limit, and when nobody asked for branching
_TRIED, _SMALL_NETWORK = 8, 10_000  # inputs in a trial, and values in a network that is worth one
_MOST_VARIATIONS = 20_000  # of records, at a time


class Proofs(NamedTuple):
    """A row for each input."""

    margin: np.ndarray
    stage: np.ndarray  # the position in `STAGES` of the method that proved it, or -1
    finished: np.ndarray


class Prover:
    """Making one refuses whatever has no bound.

    Args:
        bits: How many bits of an operand's mantissa `predict` multiplies. By default, as on this device now.
    """

    def __init__(
        self, problem: Problem, method: str, memory_limit: float = MEMORY_LIMIT, bits: int | None = None
    ) -> None:
        bits = bits or running.operand_bits()
        self.program, self._method, self._settings = read(problem, bits), method, (method, memory_limit, bits)
        check_trace(problem.model, problem.source.first.x)
        ball: Any = problem.region()
        if problem.inputs.integer_type:  # a fraction within the bounds is cut off, and may then lie outside them
            given = ball.threat.region(problem.shape)
            low, high = np.minimum(ball.low, np.trunc(given.low)), np.maximum(ball.high, np.trunc(given.high))
            ball = ball.with_arrays(ball.arrays | {"low": low, "high": high})
        self._verifier, self._memory = Verifier(self.program, ball, memory_limit), memory_limit
        self.threat: Any = problem.threat
        self._table = problem.threat if isinstance(problem.threat, Table) else None
        self.obstacle = obstacle(self.program, ball.norm)

    def prove(self, batch: AttackBatch, advance: Advance = ignore) -> Proofs:
        """Every bound is held against the model's own outputs on the clean inputs."""
        if batch.run.cluster is not None:
            parts = []
            for _, proofs in batch.in_shards(_prove_shard, _SHARD, *self._settings):
                parts.append(proofs)
                advance(len(proofs.stage))
            return data.concatenate(parts)
        if self._table is None or not self._table.categories:
            return self._bounded(batch, advance)
        parts = []
        for part in _parts(np.arange(len(batch)), max(1, _MOST_VARIATIONS // self._table.choices_per_record)):
            if batch.run.stopped():
                parts.append(
                    Proofs(np.full(len(part), -np.inf, np.float32), np.full(len(part), -1), np.zeros(len(part), bool))
                )
                continue
            found = self._bounded(self._varied(batch.take(part)), ignore)
            margin, stage, finished = (one.reshape(len(part), -1) for one in found)
            stage = np.where((stage >= 0).all(axis=1), stage.max(axis=1), -1)
            parts.append(Proofs(margin.min(axis=1), stage, np.min(finished, axis=1)))
            advance(len(part))
        return data.concatenate(parts)

    def _varied(self, batch: AttackBatch) -> AttackBatch:
        """Each record with every choice of categories that the threat allows. Its numbers are left to the bounds."""
        if self._table is None or not self._table.categories:
            return batch
        varied = batch.take(np.repeat(np.arange(len(batch)), self._table.choices_per_record))
        x0 = varied.confined(self._table, self._table.varied(batch.x0))
        other_inputs = batch.problem.split(batch.problem.join(x0, varied.other_inputs))[1]
        return dataclasses.replace(varied, x0=x0, other_inputs=other_inputs, outputs=varied.outputs_at(x0))

    def _bounded(self, batch: AttackBatch, advance: Advance) -> Proofs:
        rows, y, outputs = _rows(batch), batch.y, batch.outputs
        self._verifier.run, is_frugal = batch.run, self._method in ("auto", "complete")
        objective = self.program.problem.objective
        state = _State(objective, y, outputs)
        with batch.run.interruptible(), contextlib.suppress(OutOfTime):
            for part in _parts(np.arange(len(y)), _INTERVAL_INPUTS):
                some = data.take(rows, part)
                state.note(part, slice(None), self._verifier.intervals(some, y[part], state.clean.shape[1]))
                self._confirm("ibp", state, part, some)
                state.finished[part] = self._method == "ibp"
            hopeful = ~objective.failed(outputs, y) & (self._method != "ibp")
            if is_frugal:
                hopeful &= state.stage < 0
            if is_frugal and hopeful.any() and self._table is None:
                hopeful[hopeful] = ~self._verifier.gives_way(data.take(rows, hopeful), y[hopeful])
            state.finished[~hopeful] = True
            advance(int((~hopeful).sum()))
            # The nearest to a proof come first, in case time runs out.
            order = np.flatnonzero(hopeful)[np.argsort(-state.clean[hopeful].min(axis=1), kind="stable")]
            for part in _parts(order, self._verifier.inputs_at_once()):
                self._tighten(state, part, self._verifier.inner_bounds(data.take(rows, part)))
                state.finished[part] = True
                advance(len(part))
        return Proofs(state.margins.min(axis=1), state.stage, state.finished | (state.stage >= 0))

    def _tighten(self, state: "_State", part: np.ndarray, rows: Rows) -> None:
        def attempt(stage: str, method: Any, wanted: np.ndarray) -> None:
            owners, which = np.nonzero(wanted)
            state.note(part[owners], which, method(rows, owners, data.take(state.conditions, (part[owners], which))))
            self._confirm(stage, state, part, rows)

        attempt("crown", self._verifier.crown, state.is_open(part) | (self._method == "crown"))
        if self._method == "auto" or (self._method == "complete" and self.obstacle):
            # An input's other conditions are worth the effort only once its worst has been proved.
            worst = np.arange(len(state.margins.T)) == state.margins[part].argmin(axis=1)[:, None]
            attempt("slopes", self._verifier.optimised, state.is_open(part) & worst)
            is_open = state.is_open(part)
            attempt("slopes", self._verifier.optimised, is_open & ~(is_open & worst).any(axis=1, keepdims=True))

    def _confirm(self, stage: str, state: "_State", part: np.ndarray, rows: Rows) -> None:
        """An input counts as proved only once the real model has kept to its bounds at the edge of the threat."""
        new = ~state.is_open(part).any(axis=1) & (state.stage[part] < 0)
        if new.any():
            part = part[new]
            worst = data.take(state.conditions, (part, state.margins[part].argmin(axis=1)))
            for outputs in self._verifier.at_corners(data.take(rows, new), worst):
                state.check(part, outputs)
            state.stage[part] = STAGES.index(stage)

    def branch(self, state: CascadeState, rows: np.ndarray) -> Stage:
        """Prove or break those of these inputs that are open. Each round has more effort, and the nearest go first.

        Unless the method is "complete", only a small network is tried, and only for as long as that pays.
        """
        run, is_asked = state.batch.run, self._method == "complete"
        stage, rows = Stage("Branch and bound", False), rows[state.open[rows]]
        is_small = sum(node.size for node in self.program.nodes.values()) <= _SMALL_NETWORK
        if self.obstacle or not (is_asked or (self._method == "auto" and is_small)):
            return stage
        progress, standing = np.zeros(len(state.batch)), state.open

        def attempt(some: np.ndarray, effort: float) -> None:
            batch = state.batch.take(some)
            if run.cluster is None:
                found = self.searched(batch, effort)
            else:
                shards = batch.in_shards(_search_shard, _BRANCHING_SHARD, effort, *self._settings)
                found = data.concatenate([one for _, one in shards])
            state.record.proved[some], progress[some] = found.proved, found.progress
            state.try_points(self.threat, some[found.broken], found.x[found.broken])

        with run.interruptible():
            if not is_asked and len(rows):
                tried = rows[:: math.ceil(len(rows) / _TRIED)]
                attempt(tried, _FIRST_EFFORT)
                rows = rows[: 0 if state.open[tried].mean() > 0.5 else None]
            rounds = _BRIEF_ROUNDS if not is_asked else _ROUNDS if math.isinf(run.limit) else 4 * _ROUNDS
            for effort in _FIRST_EFFORT * _GROWTH ** np.arange(rounds):
                rows = rows[state.open[rows] & (progress[rows] >= 0)]
                if len(rows) and not run.stopped():
                    attempt(rows[np.argsort(-progress[rows], kind="stable")], effort)
        attacked = standing & ((progress != 0) | ~state.open)
        return Stage(stage.attack, False, int(attacked.sum()), int((standing & state.record.broken).sum()))

    def searched(self, batch: AttackBatch, effort: float) -> "Searched":
        """One round of branching."""
        found = Searched(np.zeros(len(batch), bool), np.zeros(len(batch), bool), batch.x0.copy(), np.zeros(len(batch)))
        self._verifier.run, count = batch.run, 1 if self._table is None else self._table.choices_per_record
        with batch.run.interruptible(), contextlib.suppress(OutOfTime):
            for part in _parts(np.arange(len(batch)), max(1, self._verifier.inputs_at_once() // count)):
                if batch.run.stopped():
                    break
                cases = self._varied(batch.take(part))
                own = [
                    self._search(cases.take(some), effort, found, np.repeat(part, count)[some])
                    for some in _parts(np.arange(len(cases)), self._verifier.inputs_at_once())
                ]
                progress = np.concatenate(own).reshape(len(part), count).min(axis=1)
                found.proved[part], found.progress[part] = progress > 1, np.minimum(progress, 1)
        return found

    @functools.cached_property
    def _network(self) -> Network:
        return Network(self.program)

    def _search(self, cases: AttackBatch, effort: float, found: "Searched", owners: np.ndarray) -> np.ndarray:
        """Each case's progress: 2 if it is proved, and −1 if no effort would help. Failures go into `found`."""
        problem, rows = cases.problem, self._verifier.inner_bounds(_rows(cases))
        state, every = _State(problem.objective, cases.y, cases.outputs), np.arange(len(cases))
        at = np.nonzero(state.is_open(every))
        state.note(at[0], at[1], self._verifier.crown(rows, at[0], data.take(state.conditions, at)))
        enclosures, progress = self._verifier.enclosures(rows), np.full(len(cases), -1.0)
        whole = [column.whole for column in self._table.columns] if self._table else False
        is_category = [bool(column.choices) for column in self._table.columns] if self._table else False

        def fails(i: int, free: np.ndarray, values: np.ndarray) -> bool:
            one, x = cases.take([i]), cases.x0[[i]]
            x.reshape(-1)[free] = values
            x = one.confined(self.threat, np.where(is_category, one.x0, x))
            if failed := bool(one.reached(one.outputs_at(x))[0] and is_within_budget(one, x)[0]):
                found.broken[owners[i]], found.x[owners[i]] = True, x[0]
            return failed

        for i in every[state.is_open(every).any(axis=1)]:
            if found.broken[owners[i]] or cases.run.stopped():
                progress[i] = 0
                continue
            which = np.flatnonzero(state.is_open(every[[i]])[0])
            goals = data.take(state.conditions, (i, which))
            goals = goals._replace(offset=goals.offset - state.clearance[i, which].astype(np.float64))
            if (pieces := self._network.pieces(data.take(enclosures, i), goals, self._memory)) is None:
                continue
            anchors = np.where(whole, cases.x0[i].ravel(), np.nan)[pieces.free]
            search = Search(pieces, anchors, functools.partial(fails, i, pieces.free), effort, cases.run)
            try:
                if search.verdict() == "proved":
                    state.note(
                        i * np.ones_like(which), which, np.nextafter(np.float32(state.clearance[i, which]), np.inf)
                    )
            except OutOfEffort:
                progress[i] = max(search.progress, 1e-9)
        self._confirm("branching", state, every, rows)
        return np.where(state.stage >= 0, 2, progress)


class Searched(NamedTuple):
    """A row for each input."""

    proved: np.ndarray
    broken: np.ndarray
    x: np.ndarray  # where it fails, if it is broken
    progress: np.ndarray  # from 0 to 1, or −1 if no effort would help


def is_within_budget(batch: AttackBatch, x: np.ndarray) -> np.ndarray:
    """Where float32 is coarse beside the budget, the point that stands for the edge of a ball may lie outside it."""
    if isinstance(batch.problem.threat, Table):  # which refuses the coarsest budgets, and warns of the rest
        return np.ones(len(batch), bool)
    ball: Any = batch.problem.region()
    return ops.convert_to_numpy(ball.size(ops.convert_to_tensor(x - batch.x0))) <= 1.001


def with_time_shares(pieces: Iterable[Batch], length: int | None, run: RunContext) -> Iterator[tuple[Batch, Any]]:
    """Each piece of the data, with a context that keeps branching from taking the time of later pieces."""

    def held_to(share: float) -> Any:
        used = min(run.seconds / run.limit, 1) if run.limit else 1
        return run.within(1 if share == 1 else used + share * (1 - used))

    done, ended = 0, cast(Any, itertools.chain(pieces, [None]))
    for piece, following in itertools.pairwise(ended):
        share = 1 if following is None else min(piece.size / max(length - done, 1), 1) / 2 if length else 1 / 8
        yield piece, functools.partial(held_to, share)
        done += piece.size


def _rows(batch: AttackBatch) -> Rows:
    rows = {"x0": batch.x0, "other_inputs": batch.problem.inputs.models_own(batch.other_inputs)}
    # Padding that was only inferred is no part of the threat, so a proof lets it change.
    return rows if any(rule.inferred for rule in batch.problem.padding.values()) else rows | batch.freedom


def _search_shard(batch: AttackBatch, effort: float, *settings: Any) -> Searched:
    return Prover(batch.problem, *settings).searched(batch, effort)


def _prove_shard(batch: AttackBatch, *settings: Any) -> Proofs:
    return Prover(batch.problem, *settings).prove(batch)


class _State:
    def __init__(self, objective: Objective, y: np.ndarray, outputs: np.ndarray) -> None:
        self._objective, self._outputs = objective, outputs
        self.conditions = tree.map_structure(ops.convert_to_numpy, objective.conditions(y))
        self.clearance = objective.clearance(self.conditions)
        self.clean = objective.margins_at(outputs, self.conditions)
        self.margins = np.full(self.clean.shape, -np.inf, np.float32)
        self.stage, self.finished = np.full(len(y), -1), np.zeros(len(y), bool)

    def is_open(self, rows: np.ndarray) -> np.ndarray:
        return ~(np.minimum(self.margins[rows], self.clean[rows]) > self.clearance[rows])

    def note(self, rows: np.ndarray, which: Any, margins: np.ndarray) -> None:
        self.margins[rows, which] = np.fmax(self.margins[rows, which], margins)
        self.check(rows, self._outputs[rows])

    def check(self, rows: np.ndarray, outputs: np.ndarray) -> None:
        """No output of the model within the threat may lie below a bound, but for the rounding of this comparison."""
        conditions = data.take(self.conditions, rows)
        sizes = 1 + np.abs(outputs).max(axis=tuple(range(1, outputs.ndim)))[:, None] + np.abs(conditions.offset)
        if not (self.margins[rows] <= self._objective.margins_at(outputs, conditions) + rounding(16) * sizes).all():
            raise InputError(
                "The rules for bounds do not reproduce the model's outputs, so nothing can be proved. Check any rule "
                "of your own, and look for code that changes what a layer does. Or attack it with",
                Remedy("kc.evaluate.", "kerascov audit."),
            )


def _parts(rows: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (rows[start : start + size] for start in range(0, len(rows), size))
