"""The fuzz loop on Ray. A shard is a fixed run of seeds, and starts from the state that the whole run began with."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kerascov._src.problem.cluster import shard_size
from kerascov._src.problem.shipping import check_travels
from kerascov._src.search.fuzzing.context import Strategy, indices, unfinished
from kerascov._src.search.fuzzing.loop import Loop


class ShardedLoop(Loop):
    """Its checkpoint holds whole shards only."""

    def __init__(self, fuzzer: Any, strategy: Strategy, *arguments: Any) -> None:
        super().__init__(strategy, *arguments)
        for model in (self._context.problem.model, *getattr(fuzzer, "other_models", ())):
            check_travels(model, self._context.sample)
        self._fuzzer = copy.copy(fuzzer)
        self._fuzzer._reference = None  # workers get what was fitted to it
        size = shard_size(self._context.batch_size)
        # Lanes that share state need shards that do not follow the batch size.
        self._settings["shard"] = strategy.width and min(strategy.width, 64)
        self._size = self._settings["shard"] or size

    def _rounds(self, checkpoint: Path | None, advance: Callable[[float], None]) -> str:
        context, run, start, reason = self._context, self._run, self._first_state(), None
        shared = self._fuzzer, context.problem, context.references, self._settings["restart"], run.for_worker()
        shards = (
            self._shard(first, start)
            for first in range(self._opened, len(self._order), self._size)
            if not run.stopped()
        )
        self._save_if_due(checkpoint)
        for part in run.cluster.map(_fuzz_shard, shared, shards, lambda shard: None):
            if reason is None and (part is None or not part["whole"]):
                self._save(checkpoint)
                reason, checkpoint = "interrupted" if part is None else "time_limit", None
            if part is None:
                break
            self._take_in(part)
            advance(part["counts"]["tried"])
            self._save_if_due(checkpoint)
        self._save(checkpoint)
        return reason or self._end(finished=self._opened == len(self._order))

    def _first_state(self) -> dict[str, Any]:
        """A resumed run has merged some shards since, and must work it out again."""
        strategy = self._strategy
        if not self._opened:
            return copy.deepcopy(strategy.state)
        merged, counts = strategy.state, dict(self._context.counts)
        strategy.begin(self._order)
        first, strategy.state, self._context.counts = strategy.state, merged, counts
        return first

    def _shard(self, first: int, start: dict[str, Any]) -> dict[str, Any]:
        context, active = self._context, self._new_seeds(first, self._size)
        index = indices(active)
        return {
            "index": index,
            "seeds": context.seeds._replace(y=context.y).take(index),
            "logits": context.logits[index],
            "active": [dataclasses.replace(seed, index=row) for row, seed in enumerate(active)],
            "state": self._strategy.part(start, index),
        }

    def _take_in(self, part: dict[str, Any]) -> None:
        context = self._context
        for store, cases in ((context.found, part["found"]), (context.pool, part["pool"])):
            cases["seed_index"] = part["index"][cases["seed_index"]]
            store.restore(cases, context.salts)
        self._strategy.merge(part["state"], part["pool"])
        for name, count in part["counts"].items():
            context.counts[name] += count
        context.moved[part["index"]] = part["moved"]
        self._opened += part["opened"]


def _fuzz_shard(shared: tuple[Any, ...], shard: dict[str, Any]) -> dict[str, Any]:
    fuzzer, problem, references, restart, run = shared
    context = fuzzer.context(problem, shard["seeds"], logits=shard["logits"], references=references)
    with contextlib.closing(context.found), contextlib.closing(context.pool):
        strategy, active, late = fuzzer.strategy(context), shard["active"], run.stopped()
        strategy.state = copy.deepcopy(shard["state"])  # Ray's arrays are read-only
        if not late:
            strategy.open(active)
        while active and not run.stopped():
            strategy.advance(active)
            active = unfinished(strategy, active, restart)
        return {
            "index": shard["index"],
            "opened": 0 if late else len(shard["active"]),
            "whole": not active,
            "found": context.found.arrays(),
            "pool": context.pool.arrays(),
            "state": strategy.state,
            "counts": context.counts,
            "moved": context.moved,
        }
