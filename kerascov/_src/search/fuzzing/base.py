"""What fuzzers have in common: the call, and the loop that shares the budget among seeds, stops, saves and resumes."""

import contextlib
import copy
import dataclasses
import functools
import json
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from kerascov._src.core import random, storage
from kerascov._src.core.context import Advance, Cost, RunContext
from kerascov._src.core.errors import InputError, warn, whole_number
from kerascov._src.core.identity import another_call, check_same_call, described, fingerprint, saving_checkpoint
from kerascov._src.core.storage import PathLike
from kerascov._src.measure.coverage.criterion import Criterion
from kerascov._src.problem import data
from kerascov._src.problem.checks import refuse_black_box
from kerascov._src.problem.cluster import check_travels, connected, shard_size
from kerascov._src.problem.identity import architecture, wrapper_settings
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.source import Source
from kerascov._src.problem.threats.base import ContinuousThreat, check_threat
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.search.fuzzing.context import (
    FuzzContext,
    SeedState,
    Store,
    Strategy,
    indices,
    salted,
    stacked,
    unfinished,
)
from kerascov._src.search.fuzzing.findings import Findings

_KIND, _VERSION = "fuzzing checkpoint", 2
CHECKPOINT_SECONDS = 60.0


class Loop:
    def __init__(self, strategy: Strategy, budget: int | None, settings: dict[str, Any], run: RunContext) -> None:
        self._strategy, self._run, seed = strategy, run, run.seed
        self._context = context = strategy.context
        correct = context.correct()
        keys = np.array([salted(context.x0[i], int(context.salts[i])) for i in correct], np.int64)
        distinct = np.sort(correct[np.unique(keys, return_index=True)[1]])
        usable = strategy.admit(distinct) if len(distinct) else distinct
        self._seeds = {
            "given": len(context.y),
            "misclassified": len(context.y) - len(correct),
            "duplicate": len(correct) - len(distinct),
            "disputed": len(distinct) - len(usable),
        }
        self._budget = strategy.usual * len(usable) if budget is None else budget
        self._settings = {**settings, "budget": self._budget, "seed": seed}
        # A random order, so that a small budget or a time limit does not favour the start of sorted data.
        order = usable[np.argsort(random.keys(seed, usable, "fuzzing"), kind="stable")]
        self._order = order[: max(self._budget // strategy.least, min(self._budget, 1))]
        self._opened, self._earlier_seconds = 0, 0.0
        self._due = 0.0  # the first save comes at once, so that a bad path is told early
        self._active: list[SeedState] = []

    def finish(self, checkpoint: Path | None) -> Findings:
        context = self._context
        if checkpoint is not None and checkpoint.exists():
            self._resume(checkpoint)
        elif len(self._order):
            self._strategy.begin(self._order)
        reason = "interrupted"  # in mid-round, so that the last checkpoint stands
        with self._run.interruptible(), self._run.progress(context.name, self._budget) as advance:
            advance(context.counts["tried"])
            reason = self._rounds(checkpoint, advance)
        findings = self._findings(reason)
        self._warn(findings)
        return findings

    def _rounds(self, checkpoint: Path | None, advance: Advance) -> str:
        counts, run = self._context.counts, self._run
        with run.deferring_interrupt():
            while (self._active or self._opened < len(self._order)) and not run.stopped():
                self._save_if_due(checkpoint)
                self._refill()
                before = counts["tried"]
                self._strategy.advance(self._active)
                if counts["tried"] == before and not any(seed.done or not seed.left for seed in self._active):
                    raise RuntimeError(f"{self._context.name} neither tried a candidate nor marked a seed as done.")
                self._active = unfinished(self._strategy, self._active, self._settings["restart"])
                advance(counts["tried"] - before)
            self._save(checkpoint)
        return self._end(finished=not self._active and self._opened == len(self._order))

    def _end(self, finished: bool) -> str:
        if not finished:
            return self._run.stop_reason or "time_limit"
        return "budget" if self._context.counts["tried"] == self._budget and len(self._order) else "exhausted"

    def _save_if_due(self, checkpoint: Path | None) -> None:
        if (start := time.perf_counter()) >= self._due:
            self._save(checkpoint)
            # Saving takes longer as findings pile up; it never gets more than a tenth of the time.
            self._due = start + CHECKPOINT_SECONDS * max(1, (time.perf_counter() - start) / 6)

    def _refill(self) -> None:
        room = (self._strategy.width or self._context.batch_size) - len(self._active)
        if new := self._new_seeds(self._opened, room):
            self._strategy.open(new)
        self._active += new
        self._opened += len(new)

    def _new_seeds(self, first: int, count: int) -> list[SeedState]:
        share, extra = divmod(self._budget, max(len(self._order), 1))
        return [
            SeedState(int(index), share + (position < extra), np.random.default_rng([self._run.seed, index]))
            for position, index in enumerate(self._order[first : first + count], first)
        ]

    def _seconds(self) -> float:
        return self._earlier_seconds + self._run.seconds

    @functools.cached_property
    def _identity(self) -> dict[str, Any]:
        context = self._context
        return {
            "settings": json.dumps(self._settings, sort_keys=True),
            "seeds or labels": fingerprint([context.x0, context.y, context.salts]),
            "model weights": fingerprint(context.problem.model.weights),
            "architecture": architecture(context.problem.model, context.sample),
            "layers or reference data": json.dumps(context.basis),
            "limits": fingerprint(context.region.arrays),
        }

    def _save(self, path: Path | None) -> None:
        if path is None:
            return
        context = self._context
        state = {
            "identity": self._identity,
            "lanes": [[seed.index, seed.left, seed.rng.bit_generator.state, seed.state] for seed in self._active],
            "search": self._strategy.state,
            "opened": self._opened,
            "counts": context.counts,
            "moved": context.moved,
            "seconds": self._seconds(),
        }
        stores = {"found": context.found, "pool": context.pool}
        large = {f"{kind}.{name}": a for kind, store in stores.items() for name, a in store.arrays().items()}
        large = {name: array.astype(str) if array.dtype.hasobject else array for name, array in large.items()}
        with saving_checkpoint(path):
            storage.save_nest(path, _KIND, _VERSION, state, **large)

    def _resume(self, path: Path) -> None:
        context = self._context
        state, large = storage.load_nest(path, _KIND, _VERSION)
        if (settings := json.loads(state["identity"]["settings"])).get("method") == "CAGFuzz":  # older ones lack steer
            state["identity"]["settings"] = json.dumps({"steer": False} | settings, sort_keys=True)
        check_same_call(state["identity"], self._identity, path)
        if "architecture" not in state["identity"]:  # then its cases show which model it is of
            x, index, predicted = (large[f"found.{name}"][:256] for name in ("x", "seed_index", "predicted"))
            x = context.problem.join(x, [array[index] for array in context.other_inputs])
            if len(index) and not context.problem.is_random and np.mean(context.problem.predict(x) != predicted) > 0.02:
                raise another_call(path, ["architecture"])
        for index, left, generator, own in state["lanes"]:
            self._active.append(SeedState(index, left, np.random.default_rng(0), own))
            self._active[-1].rng.bit_generator.state = generator
        self._strategy.state, self._opened = state["search"], state["opened"]
        context.counts, context.moved, self._earlier_seconds = state["counts"], state["moved"], state["seconds"]
        for kind, store in (("found.", context.found), ("pool.", context.pool)):
            arrays = {name.removeprefix(kind): a for name, a in large.items() if name.startswith(kind)}
            store.restore(arrays, context.salts)

    def _findings(self, reason: str) -> Findings:
        context, counts, found = self._context, self._context.counts, self._cases(self._context.found)
        seeds = {
            **self._seeds,
            "fuzzed": self._opened,
            "failing": len(np.unique(found["seed_index"])),
            "unmoved": self._opened - int(context.moved.sum()),
        }
        about: dict[str, Any] = {
            "tried": counts["tried"],
            "seeds": seeds,
            "stop_reason": reason,
            "extra_passes": {name: counts[name] for name in ("generator", "extractor") if name in counts},
            "coverage": self._strategy.coverage() if self._strategy.state else {},
            "settings": self._settings,
            "space": context.space,
            "threat": context.threat,
            "cost": Cost(counts["forward"], counts["backward"], self._seconds()),
        }
        pool = Findings(**self._cases(context.pool), **about) if self._strategy.pools else None
        return Findings(**found, **about, pool=pool)

    def _cases(self, store: Store) -> dict[str, Any]:
        context, arrays = self._context, store.arrays()
        index = arrays["seed_index"]
        x0, *other_inputs = (
            stacked((source[i] for i in index), (len(index), *source.shape[1:]), source.dtype)
            for source in (context.x0, *context.other_inputs)
        )
        join = context.problem.join
        cases = {**arrays, "x": join(arrays["x"], other_inputs), "x0": join(x0, other_inputs), "y": context.y[index]}
        if not context.problem.classes:
            cases["predicted"] = context.problem.predict(cases["x"]) if len(index) else cases["y"]
            context.counts["forward"] += len(index)
        return cases

    def _warn(self, findings: Findings) -> None:
        seeds = findings.seeds
        if seeds["misclassified"] + seeds["duplicate"] + seeds["disputed"] == seeds["given"]:
            warn(
                f"No seed could be fuzzed: of {seeds['given']}, {seeds['misclassified']} are misclassified "
                f"already and {seeds['disputed']} are disputed. Check the labels and the data's scale."
            )
        elif findings.tried and seeds["unmoved"] == seeds["fuzzed"] and findings.stop_reason != "interrupted":
            warn(
                f"No candidate of {self._context.name} differed from its seed, so finding nothing says nothing "
                "about the model. Either no gradient reaches the input, or the limits allow no change."
            )


class ShardedLoop(Loop):
    """Its checkpoint holds whole shards only."""

    def __init__(self, fuzzer: Any, strategy: Strategy, *arguments: Any) -> None:
        super().__init__(strategy, *arguments)
        for model in (self._context.problem.model, *getattr(fuzzer, "other_models", ())):
            check_travels(model, self._context.sample)
        self._fuzzer = copy.copy(fuzzer)
        self._fuzzer._reference = None  # workers get what was fitted to it
        # Lanes that share state need shards that do not follow the batch size.
        self._settings["shard"] = strategy.width and min(strategy.width, 64)
        self._size = self._settings["shard"] or shard_size(self._context.batch_size)

    def _rounds(self, checkpoint: Path | None, advance: Advance) -> str:
        context, run, start, reason = self._context, self._run, self._first_state(), None
        shared = self._fuzzer, context.problem, context.references, self._settings["restart"], run.for_worker()
        firsts = range(self._opened, len(self._order), self._size)
        shards = (self._shard(first, start) for first in firsts if not run.stopped())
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


class Fuzzer(ABC):
    """The base of all fuzzers. To write your own, give `MutationFuzzer` a mutator, or derive and give `strategy`.

    Args:
        threat: Every candidate is projected into it, around the seed that it descends from.

    Example:
        ```python
        fuzzer: kc.fuzzing.Fuzzer = kc.fuzzing.RandomNoise(threat)  # every fuzzer is called in this way
        findings = fuzzer(model, x, y, budget=500)
        print(len(findings), findings.seeds)
        ```
    """

    # Without a threat, the L2 limit as a share of the seed's norm; None leaves only the bounds.
    _relative_limit: float | None = None

    #: The kind of threat that the fuzzer can work under. Most need one that candidates can be projected onto.
    threat_kind: ClassVar[type] = ContinuousThreat
    #: Whether it follows the model's gradients, which rules out a black box, and ids as inputs.
    uses_gradients: ClassVar[bool] = False
    #: Whether it is only for models that give each input one class.
    needs_classes: ClassVar[bool] = False

    def __init__(self, threat: Any = None, *, space: InputSpace | None = None) -> None:
        self.threat = None if threat is None else check_threat(threat, self.threat_kind, type(self).__name__)
        if space is not None and not isinstance(space, InputSpace):
            raise InputError(f"space must be a kc.InputSpace; got {space!r}.")
        if space is not None and threat is not None:
            raise InputError("Give a threat or space=, not both: a threat has a space of its own.")
        self.space = self.threat.space if self.threat else space or InputSpace()

    def __call__(
        self,
        model: Any,
        x: Any,
        y: Any = None,
        *,
        budget: int | None = None,
        time_limit: float | None = None,
        restart: bool = False,
        seed: int = 0,
        batch_size: int | None = None,
        checkpoint: PathLike | None = None,
        ray: str | None = None,
        verbose: bool = True,
    ) -> Findings:
        """Search around the seeds `x` for inputs that the model gets wrong. Ctrl-C keeps what was found.

        Args:
            budget: The most candidates to try, shared evenly by the correctly classified seeds. If it is too small for
                them all, a random subset is fuzzed. By default, the method's usual number per seed.
            time_limit: Seconds after which no new round starts.
            restart: Start a seed afresh when its search ends early, so that the whole budget is spent.
            checkpoint: A file that is written every minute and on stopping. The same call resumes from it.

        Returns:
            The `Findings`.
        """
        budget = None if budget is None else whole_number("budget", budget, 0)
        run = RunContext(time_limit, seed, verbose, connected(ray))
        problem = self.problem(model, x, y, batch_size)
        return _presented(self.fuzz(problem, problem.whole(), run, budget, restart, checkpoint), problem.source)

    def problem(self, model: Any, x: Any, y: Any = None, batch_size: int | None = None) -> Problem:
        """Without a threat, it holds the seeds to the bounds alone."""
        name, limits = type(self).__name__, self.threat or Threat(0, space=self.space)
        if self.uses_gradients:
            refuse_black_box(model, name)
        method = name if self.needs_classes else ""
        return Problem(model, x, y, limits, gradients=self.uses_gradients, classes_for=method, batch_size=batch_size)

    def fuzz(
        self,
        problem: Problem,
        seeds: data.Batch,
        run: RunContext,
        budget: int | None = None,
        restart: bool = False,
        checkpoint: PathLike | None = None,
    ) -> Findings:
        """The call, on checked seeds. Cases come back as the model takes them."""
        context = self.context(problem, seeds)
        settings = {
            "method": context.name,
            **described(self, (Criterion,)),
            "labels": "predicted" if seeds.y is None else "given",
            "restart": bool(restart),
        }
        if stated := wrapper_settings(problem.spec):
            settings["classifier"] = stated
        with contextlib.closing(context.found), contextlib.closing(context.pool):
            arguments = self.strategy(context), budget, settings, run
            loop = Loop(*arguments) if run.cluster is None else ShardedLoop(self, *arguments)
            findings = loop.finish(None if checkpoint is None else Path(checkpoint))
        for message in self.doubts(findings) if findings.stop_reason != "interrupted" else ():
            warn(message)
        return findings

    def doubts(self, findings: Findings) -> list[str]:
        """Warnings that belong beside this method's result."""
        return []

    def context(self, problem: Problem, seeds: data.Batch, **known: Any) -> FuzzContext:
        return FuzzContext(type(self).__name__, problem, seeds, self.threat, self._relative_limit, **known)

    @abstractmethod
    def strategy(self, context: FuzzContext) -> Strategy:
        """The method's part of one run."""

    def __repr__(self) -> str:
        shown = (f"{k}={v}" for k, v in described(self, (Criterion,)).items() if k != "space" or not self.threat)
        return f"{type(self).__name__}({', '.join(shown)})"


def _presented(findings: Findings, source: Source) -> Findings:
    shown = {name: source.presented(getattr(findings, name), findings.seed_index) for name in ("x", "x0")}
    pool = None if findings.pool is None else _presented(findings.pool, source)
    return dataclasses.replace(findings, **shown, pool=pool)
