"""Fuzzing without gradients: pick a parent, mutate it, keep the mutants that add coverage."""

import math
import re
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kerascov._src.core.errors import InputError, one_of, whole_number
from kerascov._src.measure.coverage.criterion import Criterion
from kerascov._src.problem import data
from kerascov._src.problem.checks import conform
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.source import Source
from kerascov._src.problem.threats.base import ThreatModel, check_threat, variation_names
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.problem.threats.text import characters_of
from kerascov._src.search.fuzzing.base import Fuzzer
from kerascov._src.search.fuzzing.context import FuzzContext, Rows, SeedState, Strategy, digest, indices
from kerascov._src.search.fuzzing.feedback import CoverageFeedback, one_criterion

#: A seed, the entry of its queue to mutate, and how many mutants to make.
Pick = tuple[SeedState, Rows, int]
PRIORITIES = ("fresh", "uniform")
_LONGEST_QUEUE, _REMEMBERED = 64, 256
_VALUES_PER_ROUND = 1 << 22


class Mutants(NamedTuple):
    """All the broods of a round in one array. The two functions take a row of it."""

    x: np.ndarray
    lineage: Callable[[int], Rows]  # what else to queue with the row
    change: Callable[[int], str]  # what made it from its parent, in words


def priority(times_fuzzed: np.ndarray) -> np.ndarray:
    """DeepHunter's weight for choosing a parent."""
    return np.maximum(1 - times_fuzzed / 5, 0.3)


def chained(earlier: str, change: str) -> str:
    """A lineage's changes in words. Repeats are counted, so that long lineages stay short."""
    if repeated := re.fullmatch(rf"((?:.*, then )?{re.escape(change)})(?: \((\d+) times\))?", earlier):
        return f"{repeated[1]} ({int(repeated[2] or 1) + 1} times)"
    return f"{earlier}, then {change}" if earlier else change


class MutationStrategy(Strategy):
    """A round makes one brood of mutants per seed. The seeds share the suite's coverage."""

    pools = True

    def __init__(
        self, context: FuzzContext, criterion: Criterion, reference: Any, brood: int, choice: str = "fresh"
    ) -> None:
        super().__init__(context)
        self.brood, self._choice = brood, choice
        self.least, self.usual = brood, 5 * brood
        self.width = int(np.clip(_VALUES_PER_ROUND // (brood * math.prod(context.shape)), 1, 64))
        self.feedback = feedback = CoverageFeedback(context, criterion, reference)
        self._look = context.compile(
            lambda given, _: feedback.read(given["x"], given), ("read", feedback.key), forward=1
        )
        self._confine = context.compile(lambda given, shared: context.confine(given["x"], given, shared), "confine")

    @abstractmethod
    def mutate(self, picks: list[Pick]) -> Mutants:
        """One brood for each pick."""

    def root(self, seed: SeedState) -> Rows:
        return {"x": self.context.x0[seed.index], "fuzzed": 0, "changes": ""}

    def pick(self, seed: SeedState) -> list[Pick]:
        return [(seed, self.parents(seed, 1)[0], min(self.brood, seed.left))]

    def parents(self, seed: SeedState, count: int) -> list[Rows]:
        queue = seed.state["queue"]
        if len(queue) <= count:
            return list(queue)
        weights = priority(np.array([entry["fuzzed"] * (self._choice == "fresh") for entry in queue]))
        return [queue[i] for i in seed.rng.choice(len(queue), count, replace=False, p=weights / weights.sum())]

    def begin(self, seeds: np.ndarray) -> None:
        criterion, empty = self.feedback.criterion, self.feedback.empty()
        suite, own = empty, np.zeros(len(self.context.y))
        for part in np.array_split(seeds, math.ceil(len(seeds) / 1024)):
            profiles = self.feedback.profiles(self._look(self.context.rows(part)))
            suite, own[part] = criterion.update(suite, profiles), criterion.gain(empty, profiles)
        self.state = {"suite": suite, "before": float(criterion.result(suite)), "own": own}

    def open(self, active: list[SeedState]) -> None:
        for seed in active:
            seed.state.update(queue=[self.root(seed)], recent=[digest(self.context.x0[seed.index])])

    def advance(self, active: list[SeedState]) -> None:
        context, picks = self.context, [pick for seed in active for pick in self.pick(seed)]
        owner = np.repeat(np.arange(len(picks)), [count for _, _, count in picks])
        of_row = [picks[i][0] for i in owner]
        context.spend(of_row)
        for _, parent, _ in picks:
            parent["fuzzed"] += 1
        x, lineage, change = self.mutate(picks)
        index = indices(of_row)
        given = context.rows(index, x)
        given["x"] = x = self._confine(given)
        new = np.flatnonzero([is_new(seed, digest(row)) for seed, row in zip(of_row, x, strict=True)])
        if new.size:
            given = data.take(given, new)
            mutants = Mutants(given["x"], lambda row: lineage(int(new[row])), lambda row: change(int(new[row])))
            self.take_in(picks, owner[new], given, self._look(given), mutants)

    def take_in(self, picks: list[Pick], owner: np.ndarray, given: Rows, seen: Rows, mutants: Mutants) -> np.ndarray:
        """Record and queue the candidates that deserve it, and say which are misclassified."""
        context, x, of_row = self.context, given["x"], [picks[i][0] for i in owner]
        index = indices(of_row)
        wrong = context.wrong(given, index, seen["logits"])
        failing, queued, notes = self.sift(picks, owner, x, wrong, self.feedback.profiles(seen))
        changes = np.empty(len(x), object)
        for row in np.flatnonzero(failing | queued).tolist():
            # A parent from a checkpoint of format 1 has no record.
            changes[row] = chained(picks[owner[row]][1].get("changes", "unrecorded"), mutants.change(row))
        for store, chosen in ((context.found, failing), (context.pool, queued)):
            context.record(store, index[chosen], x[chosen], seen["logits"][chosen], changes[chosen].tolist())
        for row in np.flatnonzero(queued).tolist():
            queue = of_row[row].state["queue"]
            entry = {"x": x[row].copy(), "fuzzed": 0, "changes": changes[row]}
            queue.append(entry | mutants.lineage(row) | data.take(notes, row))
            if len(queue) > _LONGEST_QUEUE:
                del queue[1]  # the oldest mutant
        return wrong

    def sift(
        self, picks: list[Pick], owner: np.ndarray, x: np.ndarray, wrong: np.ndarray, profiles: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Rows]:
        """Which candidates are findings, which join their seed's queue, and rows to queue with them."""
        queued = np.zeros(len(x), bool)
        if not wrong.all():
            self.state["suite"], queued[~wrong] = self.feedback.absorb(self.state["suite"], profiles[~wrong])
        return wrong, queued, {}

    def part(self, state: Rows, seeds: np.ndarray) -> Rows:
        return {**state, "own": state["own"][seeds]}

    def merge(self, state: Rows, pool: dict[str, np.ndarray]) -> None:
        # Merging suites would count the seeds once per shard, which only some criteria forgive.
        if len(pool["x"]):
            profiles = self.feedback.profiles(self._look(self.context.rows(pool["seed_index"], pool["x"])))
            self.state["suite"] = self.feedback.absorb(self.state["suite"], profiles)[0]

    def coverage(self) -> dict[str, float]:
        return {"before": self.state["before"], "after": float(self.feedback.criterion.result(self.state["suite"]))}


def is_new(seed: SeedState, key: int) -> bool:
    """Whether a candidate is new to its seed, and so worth a pass."""
    recent = seed.state["recent"]
    if key in recent:
        return False
    recent.append(key)
    if len(recent) > _REMEMBERED:
        del recent[1]
    return True


class MutationFuzzer(Fuzzer):
    """Coverage-guided fuzzing with a mutator of your own, on any kind of data.

    A mutant that the model gets wrong is a finding. One that it gets right, and that adds coverage, becomes a parent.

    Args:
        mutator: Takes a batch of copies of one parent, in the model's units, and a NumPy generator. Strings come as an
            array of them, and a `Table`'s records in the form that the model takes. Returns as many mutants. They are
            then projected into the threat, or without one into the bounds.

    Example:
        ```python
        def jitter(x, rng):
            return x + rng.normal(0, 0.05, x.shape)

        findings = kc.fuzzing.MutationFuzzer(jitter, threat)(model, x, y, budget=500)
        ```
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

    def problem(self, model: Any, x: Any, y: Any = None, batch_size: int | None = None) -> Problem:
        if self.threat is not None:
            return super().problem(model, x, y, batch_size)
        seeds = Source(model, x, y).whole()
        if not (encoding := characters_of(model, seeds.x)):
            return super().problem(model, seeds.x, seeds.y, batch_size)
        limits = Threat(0, space=encoding.space)
        return Problem(model, seeds.x, seeds.y, limits, gradients=False, batch_size=batch_size, encoding=encoding)

    def strategy(self, context: FuzzContext) -> Strategy:
        return _MutatorStrategy(context, self)


class _MutatorStrategy(MutationStrategy):
    def __init__(self, context: FuzzContext, fuzzer: MutationFuzzer) -> None:
        super().__init__(context, fuzzer.criterion, fuzzer._reference, fuzzer.mutants, fuzzer.priority)
        self._mutator = fuzzer.mutator

    def mutate(self, picks: list[Pick]) -> Mutants:
        broods = []
        for seed, parent, count in picks:
            copies = np.repeat(parent["x"][None], count, axis=0)
            brood = self._brood(copies, seed)
            if brood.shape != copies.shape:
                raise InputError(f"The mutator was given shape {copies.shape} and returned {brood.shape}.")
            if not np.isfinite(brood).all():
                raise InputError(f"The mutator returned NaN or infinity for seed {seed.index}.")
            broods.append(brood)
        name = getattr(self._mutator, "__name__", "mutator")
        return Mutants(np.concatenate(broods), lambda row: {}, lambda row: name)

    def _brood(self, copies: np.ndarray, seed: SeedState) -> np.ndarray:
        layout = self.context.problem.inputs
        if layout.chosen:
            return np.asarray(self._mutator(copies, seed.rng), "float32")
        # The values are a code, so the mutator gets what they stand for.
        given = layout.join(copies, data.take(self.context.other_inputs, np.full(len(copies), seed.index)))
        made = data.as_arrays(self._mutator(given, seed.rng))
        return layout.split(conform(self.context.problem.model, made))[0]


class RandomNoise(Fuzzer):
    """The baseline: every candidate is a random variation of the seed. Under a `kc.Threat` it uses the whole budget.

    Example:
        ```python
        findings = kc.fuzzing.RandomNoise(threat)(model, x, y, budget=500)
        ```
    """

    threat_kind = ThreatModel

    def __init__(self, threat: ThreatModel) -> None:
        super().__init__(check_threat(threat))

    def strategy(self, context: FuzzContext) -> Strategy:
        return _NoiseStrategy(context)


class _NoiseStrategy(Strategy):
    def __init__(self, context: FuzzContext) -> None:
        super().__init__(context)
        self._try = context.compile(self._candidates, "noise", forward=1)

    def _candidates(self, given: Rows, shared: Rows) -> Rows:
        context, x0 = self.context, given["x0"]
        region, drawn = context.ball(given, shared), {}
        if "key" in given:
            x = region.snap(region.clip(region.draw(x0, given["key"]), x0), x0)
            drawn = {"variation": region.variation_drawn(x0, given["key"])}
        else:  # overshoot, clip, then shrink: otherwise the bounds would eat part of an L2 budget
            x = context.confine(region.clip(x0 + 2 * region.ascent(given["noise"]), x0), given, shared)
        return {"x": x, "logits": context.problem.outputs(x, given["other_inputs"]), **drawn}

    def open(self, active: list[SeedState]) -> None:
        """Noise has no memory."""

    def advance(self, active: list[SeedState]) -> None:
        context, share = self.context, -(-self.context.batch_size // len(active))
        of_row = [seed for seed in active for _ in range(min(share, seed.left))]
        context.spend(of_row)
        index = indices(of_row)
        given = context.rows(index)
        if isinstance(context.threat, Threat):
            noise = np.stack([seed.rng.standard_normal(context.shape, "float32") for seed in of_row])
            given["noise"] = noise / np.maximum(context.region.radius, 1e-12)
        else:
            given["key"] = np.array([seed.rng.integers(2**31) for seed in of_row], np.int32)
        seen = self._try(given)
        wrong = context.wrong({**given, "x": seen["x"]}, index, seen["logits"])
        names = variation_names(context.threat, seen.get("variation", np.full(len(index), -1))[wrong])
        changes = [name or ("random variation" if "key" in given else "noise") for name in names]
        context.record(context.found, index[wrong], seen["x"][wrong], seen["logits"][wrong], changes)
