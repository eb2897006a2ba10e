"""Attacks in turn, each on the inputs that the ones before it left standing."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kerascov.attacks import APGD, PGD, Attack, RandomSearch, Square
from kerascov.attacks.batch import AttackBatch
from kerascov.attacks.square import is_image
from kerascov.core.cost import Cost
from kerascov.core.errors import InputError
from kerascov.models.bound import FRESH_PASSES
from kerascov.runtime.progress import Advance
from kerascov.threats.ball import LpBall
from kerascov.threats.lp import Threat, mask_by_input

Attacks = str | Attack | Sequence[Attack] | None
_QUICK_QUERIES = 500


@dataclass(frozen=True)
class Stage:
    """What one attack contributed."""

    attack: str
    uses_gradients: bool
    attacked: int = 0
    broken: int = 0
    cost: Cost = dataclasses.field(default_factory=Cost)

    def __add__(self, other: "Stage") -> "Stage":
        totals = self.attacked + other.attacked, self.broken + other.broken, self.cost + other.cost
        return Stage(self.attack, self.uses_gradients, *totals)


def check_attacks(attacks: Any) -> Attacks:
    if attacks is None or (isinstance(attacks, str) and attacks in ("standard", "quick")):
        return attacks
    listed = list(attacks) if isinstance(attacks, list | tuple) else [attacks]
    if not listed or not all(isinstance(attack, Attack) for attack in listed):
        raise InputError(
            f"attacks must be 'standard', 'quick' or a list such as [kc.attacks.PGD(threat)]; got {attacks!r}."
        )
    return listed


def attacks_for(attacks: Attacks, threat: Threat, batch: AttackBatch) -> list[Attack]:
    """The attacks of a preset, cheapest first, or the caller's own once they are known to fit."""
    if isinstance(attacks, list):
        for attack in attacks:
            attack.check(batch)
            _check_within(attack, threat, batch.x0.shape[1:])
        return attacks
    has_rivals = batch.bound.classes > 2
    search = Square if is_image(batch.x0.shape[1:]) else RandomSearch
    if attacks == "quick":
        fallback = search(threat, _QUICK_QUERIES)
        fallback._only_without_gradient = True
        return [APGD(threat, 20), *([APGD(threat, 10, loss="targeted", targets=2)] if has_rivals else []), fallback]
    second = APGD(threat, loss="targeted") if has_rivals else APGD(threat, restarts=3)
    return [PGD(threat, 10), APGD(threat), second, search(threat, rescale=False)]


def _check_within(attack: Attack, threat: Threat, shape: tuple[int, ...]) -> None:
    ours, theirs = LpBall.of(threat, shape), LpBall.of(attack.limits, shape)
    same = ours.norm == theirs.norm and ours.arrays.keys() == theirs.arrays.keys()
    # Equal arrays in the model's units are the same threat, however each was stated.
    names = set(ours.arrays) - {"pixel"}
    masks = [np.asarray(mask_by_input(one, shape)) for one in (threat, attack.limits)]
    same = same and np.array_equal(masks[0], masks[1])
    if attack.threat is None or not (
        same and all(np.allclose(ours.arrays[n], theirs.arrays[n], 1e-5, 0) for n in names)
    ):
        raise InputError(
            f"{attack!r} has the threat {attack.threat!r}, but the evaluation is for {threat!r}. "
            "Build the attack with that same threat."
        )


class CascadeState:
    """The state of a batch's inputs as attacks go by."""

    def __init__(self, batch: AttackBatch) -> None:
        self.batch = dataclasses.replace(batch, stop_early=True)
        self.x = batch.x0.copy()
        self.broken = batch.wrong.copy()
        self.loss = np.full(len(batch), -np.inf)
        self.cut_short, self.asked_gradient, self.had_gradient, self.bad_gradient = np.zeros((4, len(batch)), bool)

    @property
    def no_gradient(self) -> np.ndarray:
        return self.asked_gradient & ~self.had_gradient

    @property
    def undecided(self) -> np.ndarray:
        """Unbroken, but never properly attacked."""
        return ~self.broken & (self.cut_short | self.no_gradient)

    @property
    def robust(self) -> np.ndarray:
        return ~self.broken & ~self.undecided

    def held(self) -> tuple[np.ndarray, Cost]:
        """The share of passes that are right at each input's worst point: `robust`, unless the model is random."""
        if self.batch.samples == 1:
            return self.robust.astype(float), Cost()
        return np.where(self.undecided, 0, 1 - self.batch.failure_rate(self.x)), Cost(FRESH_PASSES * len(self.batch))

    def attack(self, attack: Attack, rows: np.ndarray, salt: int, advance: Advance = lambda _: None) -> Stage:
        """Run an attack on some unbroken rows. `salt` gives repeats of one attack their own randomness."""
        if not len(rows):
            return Stage(repr(attack), attack.uses_gradients)
        started = self.batch.clock.seconds
        attack.check(self.batch)
        found = attack.attack_batch(self.batch.take(rows, seed=self.batch.seed + (salt << 32)), advance)
        # A minimum-distance attack scores by distance, and returns the clean input when it fails.
        comparable = not getattr(attack, "_seeks_nearest", False)
        taken = found.success | (comparable & (found.score > self.loss[rows]))
        self.x[rows[taken]], self.loss[rows[taken]] = found.x[taken], found.score[taken]
        self.broken[rows] = found.success
        self.cut_short[rows] |= ~found.finished
        if attack.uses_gradients:
            self.asked_gradient[rows] |= found.finished & ~found.success
            self.had_gradient[rows] |= found.had_gradient
            self.bad_gradient[rows] |= found.bad_gradient
        cost = found.cost + Cost(seconds=self.batch.clock.seconds - started)
        return Stage(repr(attack), attack.uses_gradients, int(found.attacked.sum()), int(found.success.sum()), cost)

    def cascade(self, attacks: list[Attack], advance: Advance = lambda _: None) -> list[Stage]:
        stages = []
        for position, attack in enumerate(attacks):
            rows = np.flatnonzero(~self.broken & (self.no_gradient if attack._only_without_gradient else True))
            advance((len(self.batch) - len(rows)) / len(attacks))
            stages.append(self.attack(attack, rows, position, lambda done: advance(done / len(attacks))))
        return stages
