"""The fuzz loop: shares the budget among seeds, keeps the lanes full, stops, saves and resumes."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from kerascov.core import random
from kerascov.core.cost import Cost
from kerascov.core.errors import InputError, warn
from kerascov.fuzzing.context import Lane, Search, unfinished
from kerascov.fuzzing.findings import Findings
from kerascov.fuzzing.store import Store, digest, stacked
from kerascov.runtime import serialization
from kerascov.runtime.context import Clock
from kerascov.runtime.identity import fingerprint
from kerascov.runtime.progress import progress

_KIND, _VERSION = "fuzzing checkpoint", 1
CHECKPOINT_SECONDS = 60.0


class Loop:
    def __init__(self, search: Search, budget: int | None, seed: int, settings: dict[str, Any], clock: Clock) -> None:
        self._search, self._seed, self._clock = search, seed, clock
        self._run = run = search.run
        correct = np.flatnonzero(run.logits.argmax(1) == run.y)
        keys = np.array([digest(run.x0[i]) for i in correct], np.int64) ^ run.salts[correct]
        distinct = np.sort(correct[np.unique(keys, return_index=True)[1]])
        usable = search.admit(distinct) if len(distinct) else distinct
        self._seeds = {
            "given": len(run.y),
            "misclassified": len(run.y) - len(correct),
            "duplicate": len(correct) - len(distinct),
            "disputed": len(distinct) - len(usable),
        }
        self._budget = search.usual * len(usable) if budget is None else budget
        self._settings = {**settings, "budget": self._budget, "seed": seed}
        # A random order, so that a small budget or a time limit does not favour the start of sorted data.
        order = usable[np.argsort(random.keys(seed, usable, "fuzzing"), kind="stable")]
        self._order = order[: max(self._budget // search.least, min(self._budget, 1))]
        self._opened, self._earlier_seconds = 0, 0.0
        self._due = 0.0  # the first save comes at once, so that a bad path fails early
        self._lanes: list[Lane] = []

    def finish(self, checkpoint: Path | None, verbose: bool) -> Findings:
        run = self._run
        if checkpoint is not None and checkpoint.exists():
            self._resume(checkpoint)
        elif len(self._order):
            self._search.begin(self._order)
        try:
            with progress(run.name, self._budget, verbose) as advance:
                advance(run.counts["tried"])
                reason = self._rounds(checkpoint, advance)
        except KeyboardInterrupt:  # mid-round, so the last checkpoint stands
            reason = "interrupted"
        findings = self._findings(reason)
        self._warn(findings)
        return findings

    def _rounds(self, checkpoint: Path | None, advance: Callable[[float], None]) -> str:
        counts, clock = self._run.counts, self._clock
        with clock.deferring_interrupt():
            while (self._lanes or self._opened < len(self._order)) and not clock.stopped():
                self._save_if_due(checkpoint)
                self._refill()
                before = counts["tried"]
                self._search.advance(self._lanes)
                self._lanes = unfinished(self._search, self._lanes, self._settings["restart"])
                advance(counts["tried"] - before)
            self._save(checkpoint)
        return self._end(finished=not self._lanes and self._opened == len(self._order))

    def _end(self, finished: bool) -> str:
        if not finished:
            return self._clock.stop_reason or "time_limit"
        return "budget" if self._run.counts["tried"] == self._budget and len(self._order) else "exhausted"

    def _save_if_due(self, checkpoint: Path | None) -> None:
        if (start := time.perf_counter()) >= self._due:
            self._save(checkpoint)
            # Saving takes longer as findings pile up; it never gets more than a tenth of the time.
            self._due = start + CHECKPOINT_SECONDS * max(1, (time.perf_counter() - start) / 6)

    def _refill(self) -> None:
        room = (self._search.width or self._run.batch_size) - len(self._lanes)
        new = self._new_lanes(self._opened, room)
        if new:
            self._search.open(new)
        self._lanes += new
        self._opened += len(new)

    def _new_lanes(self, first: int, count: int) -> list[Lane]:
        share, extra = divmod(self._budget, max(len(self._order), 1))
        return [
            Lane(int(index), share + (position < extra), np.random.default_rng([self._seed, index]))
            for position, index in enumerate(self._order[first : first + count], first)
        ]

    def _seconds(self) -> float:
        return self._earlier_seconds + self._clock.seconds

    def _identity(self) -> dict[str, str]:
        run = self._run
        return {
            "settings": json.dumps(self._settings, sort_keys=True),
            "seeds or labels": fingerprint([run.x0, run.y, run.salts]),
            "model weights": fingerprint(run.subject.model.weights),
            "layers or reference data": json.dumps(run.basis),
            "limits": fingerprint(run.region.arrays),
        }

    def _save(self, path: Path | None) -> None:
        if path is None:
            return
        run = self._run
        state = {
            "identity": self._identity(),
            "lanes": [[lane.index, lane.left, lane.rng.bit_generator.state, lane.state] for lane in self._lanes],
            "search": self._search.state,
            "opened": self._opened,
            "counts": run.counts,
            "moved": run.moved,
            "seconds": self._seconds(),
        }
        stores = {"found": run.found, "pool": run.pool}
        large = {f"{kind}.{name}": a for kind, store in stores.items() for name, a in store.arrays().items()}
        serialization.save(path, _KIND, _VERSION, state, **large)

    def _resume(self, path: Path) -> None:
        run = self._run
        state, large = serialization.load(path, _KIND, _VERSION)
        changed = [name for name, value in self._identity().items() if state["identity"][name] != value]
        if changed:
            raise InputError(
                f"{path} is the checkpoint of a run with other {' and '.join(changed)}. Repeat that call to "
                "resume it, or name another file to start afresh."
            )
        for index, left, generator, own in state["lanes"]:
            self._lanes.append(Lane(index, left, np.random.default_rng(0), own))
            self._lanes[-1].rng.bit_generator.state = generator
        self._search.state, self._opened = state["search"], state["opened"]
        run.counts, run.moved, self._earlier_seconds = state["counts"], state["moved"], state["seconds"]
        for kind, store in (("found.", run.found), ("pool.", run.pool)):
            store.restore({name.removeprefix(kind): a for name, a in large.items() if name.startswith(kind)}, run.salts)

    def _findings(self, reason: str) -> Findings:
        run, found = self._run, self._cases(self._run.found)
        seeds = {
            **self._seeds,
            "fuzzed": self._opened,
            "failing": len(np.unique(found["seed_index"])),
            "unmoved": self._opened - int(run.moved.sum()),
        }
        about: dict[str, Any] = {
            "tried": run.counts["tried"],
            "seeds": seeds,
            "stop_reason": reason,
            "extra_passes": {name: run.counts[name] for name in ("generator", "extractor") if name in run.counts},
            "coverage": self._search.coverage() if self._search.state else {},
            "settings": self._settings,
            "space": run.space,
            "threat": run.threat,
            "cost": Cost(run.counts["forward"], run.counts["backward"], self._seconds()),
        }
        pool = Findings(**self._cases(run.pool), **about) if self._search.pools else None
        return Findings(**found, **about, pool=pool)

    def _cases(self, store: Store) -> dict[str, Any]:
        run, arrays = self._run, store.arrays()
        index = arrays["seed_index"]
        x0, *context = (
            stacked((source[i] for i in index), (len(index), *source.shape[1:]), source.dtype)
            for source in (run.x0, *run.context)
        )
        join = run.subject.join
        return {**arrays, "x": join(arrays["x"], context), "x0": join(x0, context), "y": run.y[index]}

    def _warn(self, findings: Findings) -> None:
        seeds = findings.seeds
        if seeds["misclassified"] + seeds["duplicate"] + seeds["disputed"] == seeds["given"]:
            warn(
                f"No seed could be fuzzed: of {seeds['given']}, {seeds['misclassified']} are misclassified "
                f"already and {seeds['disputed']} are disputed. Check the labels and the data's scale."
            )
        elif findings.tried and seeds["unmoved"] == seeds["fuzzed"] and findings.stop_reason != "interrupted":
            warn(
                f"No candidate of {self._run.name} differed from its seed, so finding nothing says nothing "
                "about the model. Either no gradient reaches the input, or the limits allow no change."
            )
