"""Exact verdicts: rounds of branching over the inputs that bounds and attacks leave open."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from kerascov._src.core.context import RunContext
from kerascov._src.problem import data
from kerascov._src.problem.data import Batch
from kerascov._src.search.attacks.base import AttackBatch
from kerascov._src.search.attacks.cascade import CascadeState, Stage
from kerascov._src.search.certification.branching import OutOfEffort, Search
from kerascov._src.search.certification.prover import Margins, Prover, parts_of, rows_of
from kerascov._src.search.certification.verifier import OutOfTime

_SHARD = 4
_FIRST_EFFORT, _GROWTH = 0.25, 4  # for an input in each round, as a `Search` counts it
_ROUNDS, _BRIEF_ROUNDS = 4, 2  # without a time limit, and when nobody asked for branching
_TRIED, _SMALL_NETWORK = 8, 10_000  # inputs in a trial, and values in a network that is worth one


class Searched(NamedTuple):
    """A row for each input."""

    proved: np.ndarray
    broken: np.ndarray
    x: np.ndarray  # where it fails, if it is broken
    progress: np.ndarray  # the share of its branches that are proved, or NaN if its turn did not come
    stuck: np.ndarray  # no more effort would help
    margin: np.ndarray  # the bound before any branching

    @classmethod
    def nothing(cls, batch: AttackBatch) -> "Searched":
        proved, broken, stuck = np.zeros((3, len(batch)), bool)
        return cls(proved, broken, batch.x0.copy(), np.full(len(batch), np.nan), stuck, np.full(len(batch), -np.inf))


def branch(prover: Prover, state: CascadeState, rows: np.ndarray) -> Stage:
    """Prove or break those of these inputs that are open. Each round has more effort, and the nearest go first.

    Unless the method is "complete", only a small network is tried, and only for as long as that pays.
    """
    run, is_asked = state.batch.run, prover.method == "complete"
    stage, rows = Stage("Branch and bound", False), rows[state.open[rows]]
    is_small = sum(node.size for node in prover.program.nodes.values()) <= _SMALL_NETWORK
    if prover.obstacle or not (is_asked or (prover.method == "auto" and is_small)):
        return stage
    latest, standing = Searched.nothing(state.batch), state.open

    def attempt(some: np.ndarray, effort: float) -> None:
        batch = state.batch.take(some)
        if run.cluster is None:
            found = _one_round(prover, batch, effort)
        else:
            shards = batch.in_shards(_on_worker, _SHARD, effort, *prover.settings)
            found = data.concatenate([one for _, one in shards])
        data.put(latest, some, found._replace(progress=np.fmax(found.progress, latest.progress[some])))
        state.record.proved[some] = found.proved
        state.try_points(prover.threat, some[found.broken], found.x[found.broken])

    with run.interruptible():
        if not is_asked and len(rows):
            tried = rows[:: math.ceil(len(rows) / _TRIED)]
            attempt(tried, _FIRST_EFFORT)
            rows = rows[: 0 if state.open[tried].mean() > 0.5 else None]
        rounds = _BRIEF_ROUNDS if not is_asked else _ROUNDS if math.isinf(run.limit) else 4 * _ROUNDS
        for effort in _FIRST_EFFORT * _GROWTH ** np.arange(rounds):
            rows = rows[state.open[rows] & ~latest.stuck[rows]]
            if len(rows) and not run.stopped():
                attempt(rows[np.lexsort((-latest.margin[rows], -latest.progress[rows]))], effort)
    attacked = standing & (~np.isnan(latest.progress) | ~state.open)
    return Stage(stage.attack, False, int(attacked.sum()), int((standing & state.record.broken).sum()))


def _on_worker(batch: AttackBatch, effort: float, *settings: Any) -> Searched:
    return _one_round(Prover(batch.problem, *settings), batch, effort)


def _one_round(prover: Prover, batch: AttackBatch, effort: float) -> Searched:
    """An input has a case for each choice of its categories, and is proved if they all are."""
    found, count = Searched.nothing(batch), prover.table.choices_per_record if prover.table else 1
    prover.verifier.run, at_once = batch.run, prover.verifier.inputs_at_once()
    with batch.run.interruptible(), contextlib.suppress(OutOfTime):
        for part in parts_of(np.arange(len(batch)), max(1, at_once // count)):
            if batch.run.stopped():
                break
            cases, owners = prover.varied(batch.take(part)), np.repeat(part, count)
            each = [
                _search(prover, cases.take(some), effort, found, owners[some])
                for some in parts_of(np.arange(len(cases)), at_once)
            ]
            proved, progress, stuck, margin = (one.reshape(len(part), count) for one in data.concatenate(each))
            found.proved[part], found.stuck[part] = proved.all(axis=1), stuck.any(axis=1)
            found.progress[part], found.margin[part] = progress.min(axis=1), margin.min(axis=1)
    return found


def _search(
    prover: Prover, cases: AttackBatch, effort: float, found: Searched, owners: np.ndarray
) -> tuple[np.ndarray, ...]:
    """(proved, progress, stuck, margin) for each case. Failures go into `found`, at the input that owns the case."""
    verifier, every = prover.verifier, np.arange(len(cases))
    rows, margins = verifier.inner_bounds(rows_of(cases)), Margins(cases.problem.objective, cases.y, cases.outputs)
    at = np.nonzero(margins.is_open(every))
    margins.note(at[0], at[1], verifier.crown(rows, at[0], data.take(margins.conditions, at)))
    enclosures, progress, stuck = verifier.enclosures(rows), np.ones(len(cases)), np.zeros(len(cases), bool)
    whole = [column.whole for column in prover.table.columns] if prover.table else False
    is_category = [bool(column.choices) for column in prover.table.columns] if prover.table else False

    def fails(i: int, free: np.ndarray, values: np.ndarray) -> bool:
        one, x = cases.take([i]), cases.x0[[i]]
        x.reshape(-1)[free] = values
        x = one.confined(prover.threat, np.where(is_category, one.x0, x))
        if failed := bool(one.reached(one.outputs_at(x))[0]):
            found.broken[owners[i]], found.x[owners[i]] = True, x[0]
        return failed

    for i in every[margins.is_open(every).any(axis=1)]:
        if found.broken[owners[i]] or cases.run.stopped():
            progress[i] = np.nan
            continue
        which = np.flatnonzero(margins.is_open(every[[i]])[0])
        goals, clearance = data.take(margins.conditions, (i, which)), margins.clearance[i, which]
        goals = goals._replace(offset=goals.offset - clearance.astype(np.float64))
        if (pieces := prover.network.pieces(data.take(enclosures, i), goals, prover.memory_limit)) is None:
            stuck[i] = True
            continue
        anchors = np.where(whole, cases.x0[i].ravel(), np.nan)[pieces.free]
        search = Search(pieces, anchors, functools.partial(fails, i, pieces.free), effort, cases.run)
        try:
            if search.verdict() == "proved":
                margins.note(np.full_like(which, i), which, np.nextafter(np.float32(clearance), np.inf))
            stuck[i] = margins.is_open(every[[i]]).any()
        except OutOfEffort:
            progress[i] = search.progress
    prover.confirm("branching", margins, every, rows)
    return margins.stage >= 0, progress, stuck, margins.margins.min(axis=1)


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
