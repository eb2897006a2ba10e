"""The failing cases that a round of `harden` generates from the training data, and those that it selects."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kerascov import attacks
from kerascov._src.core.context import RunContext
from kerascov._src.core.errors import InputError, NotFinite, one_of, warn, warnings_collected, whole_number
from kerascov._src.measure.scores import has_uncertainty
from kerascov._src.measure.selection import Cases, select
from kerascov._src.problem import data
from kerascov._src.problem.data import Batch
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.base import QUICK, ThreatModel
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.search.attacks.base import Attack
from kerascov._src.search.attacks.pgd import FGSM
from kerascov._src.search.attacks.searches import RandomDraws
from kerascov._src.search.evaluation.evaluate import robot_pgd
from kerascov._src.search.fuzzing.base import Fuzzer
from kerascov._src.train.judging import scaled
from kerascov._src.train.retraining import drawn

_SELECTORS = {
    "be_st": ("fol", "be_st"),
    "km_st": ("fol", "km_st"),
    "deep_gini": ("deep_gini", "top"),
}
_CANDIDATES_PER_SEED = 20


def usual_seeds(examples_per_round: float) -> int:
    """Attacking a seed costs about as much as training on six examples."""
    return int(np.clip(examples_per_round / 60, 50, 1000))


def robot_attacks(threat: ThreatModel) -> list[Attack]:
    """RobOT's two: FGSM from a random start, and PGD. Other threats have their own search, or random draws."""
    if threat.follows_gradients:
        return [FGSM(threat, random_start=True), robot_pgd(threat)]
    if threat.encoding is not None:
        name, options, _ = threat.default_attacks(QUICK, (), 0)[0]
        return [getattr(attacks, name)(threat, **options)]
    return [RandomDraws(threat, _CANDIDATES_PER_SEED)]


def failing_cases(methods: list[Any], problem: Problem, seeds: Batch, seed: int, run: RunContext) -> Cases:
    """The failures that attacks and fuzzers find around checked inputs."""
    parts = []
    for method in methods:
        own, batch, whole = problem, seeds, RunContext(None, seed, partial=False)
        if not _is_alike(method.threat, problem.threat):
            own = method.problem(problem.spec, seeds.x)
            batch = own.checked(seeds)
        if isinstance(method, Fuzzer):
            found = method.fuzz(own, batch.renumbered(), whole, _CANDIDATES_PER_SEED * batch.size)
        else:
            found = method.attack_all(own, batch.renumbered().split(), whole)
        run.spend(found.cost)
        parts.append(data.take((found.x, found.y, found.x0), getattr(found, "success", slice(None))))
    return Cases(*data.concatenate(parts))


def is_same(threat: ThreatModel | None, other: ThreatModel | None) -> bool:
    return threat is other or (threat is not None and other is not None and threat.identity() == other.identity())


def _is_alike(threat: Any, other: Any) -> bool:
    """Inputs that were checked against the one need no check against the other."""
    both = isinstance(threat, Threat) and isinstance(other, Threat)
    return is_same(threat.with_eps(other.eps) if both else threat, other)


class CaseGenerator:
    """Each round's draws follow the seed and the round's number alone, so that a resumed run makes the same.

    Args:
        weights: How often each training input is to be drawn, if not all alike.
    """

    def __init__(
        self,
        train: data.Batch,
        threat: ThreatModel,
        generator: Any,
        selector: str | Callable[[Any, Any, int], Any],
        seeds: int | None,
        cases: int,
        run: RunContext,
        clipped: bool = False,
        weights: np.ndarray | None = None,
    ) -> None:
        self.methods = (
            list(generator) if isinstance(generator, list | tuple) else ([generator] if generator is not None else [])
        )
        if not all(isinstance(one, Attack | Fuzzer) for one in self.methods):
            raise InputError(
                f"generator must be attacks or fuzzers, such as kc.fuzzing.FOLFuzz(threat); got {generator!r}."
            )
        self.selector = selector if callable(selector) else one_of("selector", selector, ("random", *_SELECTORS))
        self.clipped = bool(clipped)
        if clipped and (selector not in ("be_st", "km_st") or not threat.follows_gradients):
            raise InputError(
                "clipped=True is about FOL, which only the selectors 'be_st' and 'km_st' use, and only under a threat "
                "with gradients. Choose one of those, or leave out clipped."
            )
        self.seeds = usual_seeds(math.inf) if seeds is None else whole_number("seeds", seeds)
        self.cases = whole_number("cases", cases, 0)
        self._train, self._threat, self._run, self._weights = train, threat, run, weights
        self._reached = threat

    def generate(self, problem: Problem, number: int, share: float = 1.0) -> Cases:
        """The usual attacks keep to this share of the threat's budget, and `select` then does too."""
        rows, seed = self._draws(number)
        self._reached = self._threat if self.methods else scaled(self._threat, share)
        if self.methods:
            return failing_cases(self.methods, problem, self._train.take(rows), seed, self._run)
        with warnings_collected():  # they would be about inputs that hold, and only the failures are used
            return failing_cases(robot_attacks(self._reached), problem, self._train.take(rows), seed, self._run)

    def select(self, problem: Problem, pool: Cases, number: int) -> tuple[Any, np.ndarray]:
        size = len(pool.y)
        count = min(self.cases, size)
        if count in (0, size):
            chosen = np.arange(count)
        elif callable(self.selector):
            chosen = np.asarray(self.selector(problem.spec, pool, count))
            if chosen.ndim != 1 or chosen.dtype.kind not in "iu" or ((chosen < 0) | (chosen >= size)).any():
                raise InputError(f"The selector must return indices into the pool of {size} cases; got {chosen!r}.")
        elif self.selector == "random":  # which needs no score
            chosen = np.random.default_rng(self._draws(number)[1]).permutation(size)[:count]
        else:
            chosen = self._run.absorb(self._by_score(problem, pool, count, *_SELECTORS[self.selector], number)).indices
        return data.take((pool.x, pool.y), chosen)

    def _by_score(self, problem: Problem, pool: Cases, count: int, score: str, strategy: str, number: int) -> Any:
        model, seed = problem.spec, self._draws(number)[1]
        stated: Any = self._reached
        if score == "fol" and stated.follows_gradients:
            # The FOL that counts the change from x0 holds only within the threat, which other generators may leave.
            inside = all(is_same(one.threat, stated) for one in self.methods)
            if problem.mask is not None:  # the pool's rows are no longer those of a mask per input
                stated = Threat(stated.eps, stated.norm, space=stated.space)
            try:
                cases = Cases(pool.x, pool.y, pool.x0 if inside else None)
                return select(model, cases, count, score, strategy, stated, clipped=self.clipped, seed=seed)
            except NotFinite:
                warn("Some cases have a gradient that is NaN or infinite, so they are selected by DeepGini, not FOL.")
        return select(model, pool, count, "deep_gini" if has_uncertainty(problem) else "zol", strategy, seed=seed)

    def _draws(self, number: int) -> tuple[np.ndarray, int]:
        rng = np.random.default_rng([self._run.seed, number, 1])
        if self._weights is None:
            return rng.permutation(self._train.size)[: self.seeds], int(rng.integers(2**31))
        return rng.permutation(np.unique(drawn(rng, self._weights, self.seeds))), int(rng.integers(2**31))
