"""The failing cases that a round of `harden` generates from the training data, and those that it selects."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from kerascov import attacks
from kerascov._src.core.context import RunContext, completed
from kerascov._src.core.errors import InputError, NotFinite, one_of, warn, whole_number
from kerascov._src.measure.selection.choosing import Cases, select
from kerascov._src.measure.selection.scores import has_uncertainty
from kerascov._src.problem import data
from kerascov._src.problem.threats.base import QUICK, ThreatModel
from kerascov._src.problem.threats.limits import for_rows
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.search.attacks.base import Attack
from kerascov._src.search.attacks.pgd import FGSM
from kerascov._src.search.attacks.searches import RandomDraws
from kerascov._src.search.evaluation.fol import robot_pgd
from kerascov._src.search.fuzzing.base import Fuzzer
from kerascov._src.train.source import drawn

_SELECTORS = {
    "be_st": ("fol", "be_st"),
    "km_st": ("fol", "km_st"),
    "deep_gini": ("deep_gini", "top"),
    "random": ("deep_gini", "random"),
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


def failing_cases(methods: list[Any], model: Any, x: Any, y: np.ndarray, seed: int, run: RunContext) -> Cases:
    """The failures that attacks and fuzzers find."""
    parts = []
    for method in methods:
        budget = {"budget": _CANDIDATES_PER_SEED * len(y)} if isinstance(method, Fuzzer) else {}
        found = run.absorb(completed(method(model, x, y, seed=seed, verbose=False, **budget)))
        parts.append(data.take((found.x, found.y, found.x0), getattr(found, "success", slice(None))))
    return Cases(*data.concatenate(parts))


def under(method: Any, stated: ThreatModel, threat: ThreatModel) -> Any:
    """An attack or a fuzzer that was built with the stated threat, for some of that threat's inputs."""
    if threat is stated or method.threat is None or method.threat.identity() != stated.identity():
        return method
    method = copy.copy(method)
    method.threat = threat
    return method


class CaseGenerator:
    """Each round's draws follow the seed and the round's number alone, so that a resumed run makes the same.

    Args:
        stated, threat: The caller's threat, and the same for the training inputs alone.
        weights: How often each training input is to be drawn, if not all alike.
    """

    def __init__(
        self,
        train: data.Batch,
        stated: Any,
        threat: ThreatModel,
        generator: Any,
        selector: str | Callable[[Any, Any, int], Any],
        seeds: int,
        cases: int,
        run: RunContext,
        clipped: bool = False,
        weights: np.ndarray | None = None,
    ) -> None:
        self.methods = list(generator) if isinstance(generator, list | tuple) else [generator] * (generator is not None)
        if not all(isinstance(one, Attack | Fuzzer) for one in self.methods):
            raise InputError(
                f"generator must be attacks or fuzzers, such as kc.fuzzing.FOLFuzz(threat); got {generator!r}."
            )
        self.selector = selector if callable(selector) else one_of("selector", selector, _SELECTORS)
        self.clipped = bool(clipped)
        if clipped and (selector not in ("be_st", "km_st") or not stated.follows_gradients):
            raise InputError(
                "clipped=True is about FOL, which only the selectors 'be_st' and 'km_st' use, and only under a threat "
                "with gradients. Choose one of those, or leave out clipped."
            )
        self.seeds, self.cases = whole_number("seeds", seeds), whole_number("cases", cases, 0)
        self._train, self._stated, self._threat, self._run = train, stated, threat, run
        self._weights = weights

    def generate(self, model: Any, number: int) -> Cases:
        rows, seed = self._draws(number)
        x, y = data.take((self._train.x, self._train.y), rows)
        threat = for_rows(model, x, self._threat, rows)
        methods = [under(one, self._stated, threat) for one in self.methods] or robot_attacks(threat)
        return failing_cases(methods, model, x, y, seed, self._run)

    def select(self, model: Any, pool: Cases, number: int) -> tuple[Any, np.ndarray]:
        size = len(pool.y)
        count = min(self.cases, size)
        if count in (0, size):
            chosen = np.arange(count)
        elif callable(self.selector):
            chosen = np.asarray(self.selector(model, pool, count))
            if chosen.ndim != 1 or chosen.dtype.kind not in "iu" or ((chosen < 0) | (chosen >= size)).any():
                raise InputError(f"The selector must return indices into the pool of {size} cases; got {chosen!r}.")
        else:
            chosen = self._run.absorb(self._by_score(model, pool, count, *_SELECTORS[self.selector], number)).indices
        return data.take((pool.x, pool.y), chosen)

    def _by_score(self, model: Any, pool: Cases, count: int, score: str, strategy: str, number: int) -> Any:
        stated, seed = self._stated, self._draws(number)[1]
        if score == "fol" and stated.follows_gradients:
            # The FOL that counts the change from x0 holds only within the threat, which other generators may leave.
            inside = all(one.threat and one.threat.identity() == stated.identity() for one in self.methods)
            if self._threat is not stated:  # the pool's rows are no longer those of a mask per input
                stated = Threat(self._stated.eps, self._stated.norm, space=stated.space)
            try:
                cases = Cases(pool.x, pool.y, pool.x0 if inside else None)
                return select(model, cases, count, score, strategy, stated, clipped=self.clipped, seed=seed)
            except NotFinite:
                warn("Some cases have a gradient that is NaN or infinite, so they are selected by DeepGini, not FOL.")
        return select(model, pool, count, "deep_gini" if has_uncertainty(model, pool.x) else "zol", strategy, seed=seed)

    def _draws(self, number: int) -> tuple[np.ndarray, int]:
        rng = np.random.default_rng([self._run.seed, number, 1])
        if self._weights is None:
            return rng.permutation(self._train.size)[: self.seeds], int(rng.integers(2**31))
        return rng.permutation(np.unique(drawn(rng, self._weights, self.seeds))), int(rng.integers(2**31))
