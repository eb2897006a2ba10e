"""The fuzz loop on Ray. A shard is a fixed run of seeds, and starts from the state that the whole run began with."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kerascov.distributed import Cluster, check_travels, shard_size
from kerascov.fuzzing.context import Search, indices, unfinished
from kerascov.fuzzing.loop import Loop
from kerascov.models import data
from kerascov.threats.lp import for_inputs


class ShardedLoop(Loop):
    """Its checkpoint holds whole shards only."""

    def __init__(self, cluster: Cluster, fuzzer: Any, search: Search, *arguments: Any) -> None:
        super().__init__(search, *arguments)
        for model in (self._run.model, *getattr(fuzzer, "other_models", ())):
            check_travels(model, self._run.sample)
        self._cluster, self._fuzzer = cluster, copy.copy(fuzzer)
        self._fuzzer._reference = None  # workers get what was fitted to it
        size = shard_size(self._run.batch_size)
        # Lanes that share state need shards that do not follow the batch size.
        self._settings["shard"] = search.width and min(search.width, 64)
        self._size = self._settings["shard"] or size

    def _rounds(self, checkpoint: Path | None, advance: Callable[[float], None]) -> str:
        run, clock, start, reason = self._run, self._clock, self._first_state(), None
        shared = self._fuzzer, run.model, run.batch_size, run.references, self._settings["restart"], clock
        shards = (
            self._shard(first, start)
            for first in range(self._opened, len(self._order), self._size)
            if not clock.stopped()
        )
        self._save_if_due(checkpoint)
        for part in self._cluster.map(_fuzz_shard, shared, shards, lambda shard: None):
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
        search = self._search
        if not self._opened:
            return copy.deepcopy(search.state)
        merged, counts = search.state, dict(self._run.counts)
        search.begin(self._order)
        first, search.state, self._run.counts = search.state, merged, counts
        return first

    def _shard(self, first: int, start: dict[str, Any]) -> dict[str, Any]:
        run, lanes = self._run, self._new_lanes(first, self._size)
        index = indices(lanes)
        seeds = data.Batch(run.subject.join(*data.take((run.x0, run.context), index)), run.y[index], 0)
        return {
            "index": index,
            "seeds": seeds,
            "threat": run.threat and for_inputs(run.threat, run.shape, index),
            "logits": run.logits[index],
            "lanes": [dataclasses.replace(lane, index=row) for row, lane in enumerate(lanes)],
            "state": self._search.part(start, index),
        }

    def _take_in(self, part: dict[str, Any]) -> None:
        run = self._run
        for store, cases in ((run.found, part["found"]), (run.pool, part["pool"])):
            cases["seed_index"] = part["index"][cases["seed_index"]]
            store.restore(cases, run.salts)
        self._search.merge(part["state"], part["pool"])
        for name, count in part["counts"].items():
            run.counts[name] += count
        run.moved[part["index"]] = part["moved"]
        self._opened += part["opened"]


def _fuzz_shard(shared: tuple[Any, ...], shard: dict[str, Any]) -> dict[str, Any]:
    fuzzer, model, batch_size, references, restart, clock = shared
    fuzzer = copy.copy(fuzzer)
    fuzzer.threat = shard["threat"]
    run = fuzzer._run(model, shard["seeds"], batch_size, logits=shard["logits"], references=references)
    with contextlib.closing(run.found), contextlib.closing(run.pool):
        search, lanes, late = fuzzer._search(run), shard["lanes"], clock.stopped()
        search.state = copy.deepcopy(shard["state"])  # Ray's arrays are read-only
        if not late:
            search.open(lanes)
        while lanes and not clock.stopped():
            search.advance(lanes)
            lanes = unfinished(search, lanes, restart)
        return {
            "index": shard["index"],
            "opened": 0 if late else len(shard["lanes"]),
            "whole": not lanes,
            "found": run.found.arrays(),
            "pool": run.pool.arrays(),
            "state": search.state,
            "counts": run.counts,
            "moved": run.moved,
        }
