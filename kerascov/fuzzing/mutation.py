"""Fuzzing without gradients: pick a parent, mutate it, keep the mutants that add coverage."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from kerascov.core.errors import InputError, one_of, whole_number
from kerascov.coverage import Criterion
from kerascov.fuzzing.base import Fuzzer
from kerascov.fuzzing.context import Lane, Rows, Run, Search, indices
from kerascov.fuzzing.feedback import Guide, one_criterion
from kerascov.fuzzing.store import digest
from kerascov.models import data
from kerascov.threats.lp import Threat, check_threat
from kerascov.threats.space import InputSpace

#: A lane, the entry of its queue to mutate, and how many mutants to make.
Pick = tuple[Lane, Rows, int]

PRIORITIES = ("fresh", "uniform")
_LONGEST_QUEUE, _REMEMBERED = 64, 256
_VALUES_PER_ROUND = 1 << 22


def priority(times_fuzzed: np.ndarray) -> np.ndarray:
    """DeepHunter's weight for choosing a parent."""
    return np.maximum(1 - times_fuzzed / 5, 0.3)


class Breed(Search):
    """A round makes one brood of mutants per lane. The lanes share the suite's coverage."""

    pools = True

    def __init__(self, run: Run, criterion: Criterion, reference: Any, brood: int, choice: str = "fresh") -> None:
        super().__init__(run)
        self.brood, self._choice = brood, choice
        self.least, self.usual = brood, 5 * brood
        self.width = int(np.clip(_VALUES_PER_ROUND // (brood * math.prod(run.shape)), 1, 64))
        self.guide = guide = Guide(run, criterion, reference)
        self._look = run.compile(lambda given, _: guide.read(given["x"], given), ("read", guide.key), forward=1)
        self._confine = run.compile(lambda given, shared: run.confine(given["x"], given, shared), "confine")

    @abstractmethod
    def mutate(self, picks: list[Pick]) -> tuple[np.ndarray, Callable[[int], Rows]]:
        """All the broods in one array, and a function giving what else to queue with a row of it."""

    def root(self, lane: Lane) -> Rows:
        return {"x": self.run.x0[lane.index], "fuzzed": 0}

    def pick(self, lane: Lane) -> list[Pick]:
        return [(lane, self.parents(lane, 1)[0], min(self.brood, lane.left))]

    def parents(self, lane: Lane, count: int) -> list[Rows]:
        queue = lane.state["queue"]
        if len(queue) <= count:
            return list(queue)
        weights = priority(np.array([entry["fuzzed"] * (self._choice == "fresh") for entry in queue]))
        return [queue[i] for i in lane.rng.choice(len(queue), count, replace=False, p=weights / weights.sum())]

    def begin(self, seeds: np.ndarray) -> None:
        criterion, empty = self.guide.criterion, self.guide.empty()
        suite, own = empty, np.zeros(len(self.run.y))
        for part in np.array_split(seeds, math.ceil(len(seeds) / 1024)):
            profiles = self.guide.profiles(self._look(self.run.rows(part)))
            suite, own[part] = criterion.update(suite, profiles), criterion.gain(empty, profiles)
        self.state = {"suite": suite, "before": float(criterion.result(suite)), "own": own}

    def open(self, lanes: list[Lane]) -> None:
        for lane in lanes:
            lane.state.update(queue=[self.root(lane)], recent=[digest(self.run.x0[lane.index])])

    def advance(self, lanes: list[Lane]) -> None:
        run, picks = self.run, [pick for lane in lanes for pick in self.pick(lane)]
        owner = np.repeat(np.arange(len(picks)), [count for _, _, count in picks])
        of_row = [picks[i][0] for i in owner]
        run.spend(of_row)
        for _, parent, _ in picks:
            parent["fuzzed"] += 1
        x, extra = self.mutate(picks)
        index = indices(of_row)
        given = run.rows(index, x)
        given["x"] = x = self._confine(given)
        new = np.flatnonzero([_remember(lane, digest(row)) for lane, row in zip(of_row, x, strict=True)])
        if new.size:
            given, index = data.take(given, new), index[new]
            seen = self._look(given)
            wrong = run.wrong(given, index, seen["logits"])
            failing, queued, notes = self.sift(picks, owner[new], given["x"], wrong, self.guide.profiles(seen))
            for store, chosen in ((run.found, failing), (run.pool, queued)):
                run.record(store, index[chosen], given["x"][chosen], seen["logits"][chosen])
            for i in np.flatnonzero(queued).tolist():
                queue, row = of_row[new[i]].state["queue"], int(new[i])
                queue.append({"x": x[row].copy(), "fuzzed": 0, **extra(row), **data.take(notes, i)})
                if len(queue) > _LONGEST_QUEUE:
                    del queue[1]  # the oldest mutant

    def sift(
        self, picks: list[Pick], owner: np.ndarray, x: np.ndarray, wrong: np.ndarray, profiles: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Rows]:
        """Which candidates are findings, which join their lane's queue, and rows to queue with them."""
        queued = np.zeros(len(x), bool)
        if not wrong.all():
            self.state["suite"], queued[~wrong] = self.guide.absorb(self.state["suite"], profiles[~wrong])
        return wrong, queued, {}

    def part(self, state: Rows, seeds: np.ndarray) -> Rows:
        return {**state, "own": state["own"][seeds]}

    def merge(self, state: Rows, pool: dict[str, np.ndarray]) -> None:
        # Merging suites would count the seeds once per shard, which only some criteria forgive.
        if len(pool["x"]):
            profiles = self.guide.profiles(self._look(self.run.rows(pool["seed_index"], pool["x"])))
            self.state["suite"] = self.guide.absorb(self.state["suite"], profiles)[0]

    def coverage(self) -> dict[str, float]:
        return {
            "before": self.state["before"],
            "after": float(self.guide.criterion.result(self.state["suite"])),
        }


def _remember(lane: Lane, key: int) -> bool:
    """Whether a candidate is new to its lane, and so worth a pass."""
    recent = lane.state["recent"]
    if key in recent:
        return False
    recent.append(key)
    if len(recent) > _REMEMBERED:
        del recent[1]
    return True


class MutationFuzzer(Fuzzer):
    """Coverage-guided fuzzing with a mutator of your own, on any kind of data.

    >>> def jitter(x, rng):
    ...     return x + rng.normal(0, 0.05, x.shape)
    >>> MutationFuzzer(jitter, threat)(model, x, y)

    Args:
        mutator: Takes a batch of copies of one parent, in the model's units, and a NumPy generator.
            Returns as many mutants. They are then projected into the threat, or without one into the bounds.
        criterion: A name or a `kc.coverage.Criterion`. A correctly classified mutant that adds to it
            becomes a parent.
        reference: The data that a range or surprise criterion is fitted to.
        mutants: How many to make each time a parent is picked.
        priority: "fresh" prefers parents that were picked less often; "uniform" does not.
    """

    def __init__(
        self,
        mutator: Callable[[np.ndarray, np.random.Generator], Any],
        threat: Threat | None = None,
        *,
        criterion: str | Criterion = "nc",
        reference: Any = None,
        mutants: int = 20,
        priority: str = "fresh",
        space: InputSpace | None = None,
    ) -> None:
        super().__init__(threat, space=space)
        if not callable(mutator):
            raise InputError(f"mutator must be a function (x, rng) -> mutants; got {mutator!r}.")
        self.mutator = mutator
        self.criterion, self._reference = one_criterion(criterion, reference), reference
        self.mutants = whole_number("mutants", mutants)
        self.priority = one_of("priority", priority, PRIORITIES)

    def _search(self, run: Run) -> Search:
        return _Custom(run, self)


class _Custom(Breed):
    def __init__(self, run: Run, fuzzer: MutationFuzzer) -> None:
        super().__init__(run, fuzzer.criterion, fuzzer._reference, fuzzer.mutants, fuzzer.priority)
        self._mutator = fuzzer.mutator

    def mutate(self, picks: list[Pick]) -> tuple[np.ndarray, Callable[[int], Rows]]:
        broods = []
        for lane, parent, count in picks:
            copies = np.repeat(parent["x"][None], count, axis=0)
            brood = np.asarray(self._mutator(copies, lane.rng), "float32")
            if brood.shape != copies.shape:
                raise InputError(f"The mutator was given shape {copies.shape} and returned {brood.shape}.")
            if not np.isfinite(brood).all():
                raise InputError(f"The mutator returned NaN or infinity for seed {lane.index}.")
            broods.append(brood)
        return np.concatenate(broods), lambda row: {}


class RandomNoise(Fuzzer):
    """The baseline: every candidate is the seed plus random noise that uses the threat's whole budget."""

    def __init__(self, threat: Threat) -> None:
        super().__init__(check_threat(threat))

    def _search(self, run: Run) -> Search:
        return _Noise(run)


class _Noise(Search):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._try = run.compile(self._candidates, "noise", forward=1)

    def _candidates(self, given: Rows, shared: Rows) -> Rows:
        run, x0 = self.run, given["x0"]
        region = run.ball(given, shared)
        # Overshoot, clip, then shrink: otherwise the bounds would eat part of an L2 budget.
        x = run.confine(region.clip(x0 + 2 * region.ascent(given["noise"]), x0), given, shared)
        return {"x": x, "logits": run.subject.outputs(x, given["context"])}

    def open(self, lanes: list[Lane]) -> None:
        """Noise has no memory."""

    def advance(self, lanes: list[Lane]) -> None:
        run, share = self.run, -(-self.run.batch_size // len(lanes))
        of_row = [lane for lane in lanes for _ in range(min(share, lane.left))]
        run.spend(of_row)
        index = indices(of_row)
        noise = np.stack([lane.rng.standard_normal(run.shape, "float32") for lane in of_row])
        given = {**run.rows(index), "noise": noise / np.maximum(run.region.radius, 1e-12)}
        seen = self._try(given)
        wrong = run.wrong({**given, "x": seen["x"]}, index, seen["logits"])
        run.record(run.found, index[wrong], seen["x"][wrong], seen["logits"][wrong])
