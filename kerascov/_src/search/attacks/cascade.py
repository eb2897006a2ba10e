"""Attacks in turn, each on the inputs that the ones before it left standing."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kerascov import attacks as methods
from kerascov._src.core.context import Advance, Cost, ignore
from kerascov._src.core.errors import InputError
from kerascov._src.problem import data
from kerascov._src.problem.problem import FRESH_PASSES, Problem
from kerascov._src.problem.threats.base import QUICK, STANDARD, AttackSpec, ContinuousThreat, ThreatModel, mask_by_input
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.search.attacks.base import Attack, AttackBatch
from kerascov._src.search.attacks.loop import StepAttack, can_be_judged

Attacks = str | Attack | Sequence[Attack] | None
EFFORTS = {"quick": QUICK, "standard": STANDARD, None: STANDARD}


class Planned(NamedTuple):
    attack: Attack
    fallback: bool = False  # it takes only the inputs that no sound gradient has reached
    long: bool = False  # it takes those nearest to failing, and a control


def check_attacks(attacks: Any) -> Any:
    if attacks is None or (isinstance(attacks, str) and attacks in EFFORTS):
        return attacks
    listed = list(attacks) if isinstance(attacks, list | tuple) else [attacks]
    if not listed or not all(isinstance(attack, Attack) for attack in listed):
        raise InputError(
            f"attacks must be 'standard', 'quick' or a list such as [kc.attacks.PGD(threat)]; got {attacks!r}."
        )
    return listed


def needs_gradients(attacks: Any, checks: bool | None = None) -> bool | None:
    """For a `Problem`: false if these checked attacks are all searches, and otherwise as the threat has it."""
    searches_only = isinstance(attacks, list) and not any(attack.uses_gradients for attack in attacks)
    return False if searches_only and not checks else None


def planned(attacks: Any, threat: ThreatModel, batch: AttackBatch) -> list[Planned]:
    """From a checked `attacks=`, or from an effort."""
    if isinstance(attacks, list):
        for attack in attacks:
            attack.check(batch)
            if attack.threat is None or not _same(attack.threat, threat, batch.problem):
                alike = repr(attack.threat) == repr(threat)
                raise InputError(
                    f"{attack!r} has the threat {attack.threat!r}, but the evaluation is for {threat!r}. "
                    f"{'They differ in the data that they were built from. ' if alike else ''}"
                    "Build the attack with that same threat."
                )
        return [Planned(attack) for attack in attacks]
    effort, problem = EFFORTS.get(attacks, attacks), batch.problem
    specs = threat.default_attacks(effort, problem.shape, problem.classes)
    climbs = [at for at, spec in enumerate(specs) if spec.name == "APGD"]
    if climbs and problem.objective.aims(batch.outputs[:1], batch.y[:1], 1):  # aimed runs do more than restarts
        steps, targets = ((10, 4), (10, 4), (20, 8), (50, 16), (50, 32))[effort]
        aimed = AttackSpec("APGD", {"steps": steps, "loss": "targeted", "targets": targets})
        specs = [*specs[: climbs[0] + 1], aimed, *specs[climbs[-1] + 1 :]]
    plan = [Planned(getattr(methods, spec.name)(threat, **spec.options), spec.fallback) for spec in specs]
    if not problem.has_gradients:
        return [Planned(one.attack) for one in plan if not one.attack.uses_gradients]
    # Not in L2, where progress towards a jump in the outputs is slow, and short attacks say little about long ones.
    if effort == STANDARD and isinstance(threat, Threat) and threat.norm == "linf" and can_be_judged(batch):
        targeted = [methods.APGD(threat, 10, loss="targeted")] if problem.classes > 2 else []
        search = getattr(methods, specs[-1].name)(threat, 200)
        short = map(Planned, [methods.APGD(threat, 30), *targeted, methods.ODI(threat), search])
        return [plan[0], *short, *(one._replace(long=True) for one in plan[1:])]
    return plan


def most_passes(threat: ThreatModel, effort: int, batch: AttackBatch) -> tuple[int, int]:
    """(gradients, forward passes) that an effort spends on an input which survives it."""
    gradients = queries = 0
    for attack, fallback, _ in planned(effort, threat, batch):
        if isinstance(attack, StepAttack):
            gradients += len(list(attack.restart_targets(batch.take(slice(1))))) * getattr(attack, "steps", 0)
        queries += (not fallback) * sum(getattr(attack, name, 0) for name in ("queries", "draws"))
    return gradients * batch.samples, queries + len(getattr(threat, "variations", ()))


def _same(one: ThreatModel, other: ThreatModel, problem: Problem) -> bool:
    one, other, shape = problem.settled(one), problem.settled(other), problem.shape
    if not (isinstance(one, Threat) and isinstance(other, Threat)):
        return one is other or one.identity() == other.identity()
    # Equal arrays in the model's units are the same threat, however each was stated.
    ours, theirs = one.region(shape).arrays, other.region(shape).arrays
    masks = [np.asarray(mask_by_input(threat, shape)) for threat in (one, other)]
    return (
        one.norm == other.norm
        and ours.keys() == theirs.keys()
        and np.array_equal(masks[0], masks[1])
        and all(np.allclose(ours[name], theirs[name], 1e-5, 0) for name in set(ours) - {"pixel"})
    )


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


class Record(NamedTuple):
    """What the attacks so far have shown, with a row per input."""

    x: np.ndarray  # the worst point
    loss: np.ndarray  # there
    variation: np.ndarray  # its position in a finite threat's list, or -1
    worst: np.ndarray  # as in `BestSoFar`
    broken: np.ndarray
    cut_short: np.ndarray
    asked_gradient: np.ndarray
    had_gradient: np.ndarray
    bad_gradient: np.ndarray
    searched: np.ndarray  # a search ran to its end
    followed: np.ndarray  # one had something to follow, or needed nothing
    doubted: np.ndarray  # the gradients were shown to mislead, or a search met outputs that are not finite
    measured: np.ndarray  # attacks have looked for the worst point, and not only for a failure
    proved: np.ndarray  # by bounds, so that no attack is spent on it


class Outcome(NamedTuple):
    """All that the figures need of each input."""

    classes: np.ndarray
    correct: np.ndarray
    robust: np.ndarray
    undecided: np.ndarray
    # The shares of passes that are right on x0 and at the worst point, which are 0 or 1 unless the model is random.
    right: np.ndarray
    held: np.ndarray
    no_gradient: np.ndarray  # this and the next are reasons for being undecided
    no_slope: np.ndarray
    broken_by: np.ndarray  # as `Record.variation`
    # The objective's statistics on x0, and where they were worst. The second are NaN if that was not looked for.
    before: np.ndarray
    after: np.ndarray
    by_part: np.ndarray  # as `after`, with each label or class of a mask at the point that was worst for it alone
    proved: np.ndarray


class CascadeState:
    """A batch of inputs, and the record that each attack adds to."""

    def __init__(self, batch: AttackBatch, record: Record | None = None) -> None:
        self.batch = dataclasses.replace(batch, stop_early=True)
        flags = np.zeros((9, len(batch)), bool)
        worst = batch.x0.copy(), np.full(len(batch), -np.inf), np.full(len(batch), -1)
        self.record = record or Record(*worst, batch.statistics(), batch.wrong.copy(), *flags)

    @classmethod
    def joined(cls, states: Sequence["CascadeState"]) -> "CascadeState":
        rows = {name: data.concatenate([s.batch.per_input[name] for s in states]) for name in states[0].batch.per_input}
        return cls(dataclasses.replace(states[0].batch, **rows), data.concatenate([s.record for s in states]))

    @property
    def no_gradient(self) -> np.ndarray:
        return self.record.asked_gradient & ~self.record.had_gradient & ~self.record.proved

    @property
    def no_slope(self) -> np.ndarray:
        """Attacked, but with neither sound gradients nor a search that had something to follow."""
        record = self.record
        had_power = record.followed | (record.had_gradient & ~record.bad_gradient)
        return (record.searched | record.asked_gradient) & ~had_power | record.doubted

    @property
    def undecided(self) -> np.ndarray:
        """Unbroken, but never properly attacked."""
        return self.open & (self.record.cut_short | self.no_gradient | self.no_slope)

    @property
    def open(self) -> np.ndarray:
        """Neither broken nor proved."""
        return ~self.record.broken & ~self.record.proved

    @property
    def robust(self) -> np.ndarray:
        return ~self.record.broken & ~self.undecided

    def nearest_first(self) -> np.ndarray:
        """The open rows, from those that attacks have brought nearest to failing, by the margin or by its share."""
        rows = np.flatnonzero(self.open)
        left, clean = -self.record.loss[rows], -self.batch.harm(self.batch.outputs)[rows]
        ranks = [np.argsort(np.argsort(one, kind="stable")) for one in (left, left / np.maximum(clean, 1e-12))]
        return rows[np.argsort(np.minimum(*ranks), kind="stable")]

    def outcome(self, metrics: bool = True) -> Outcome:
        batch, robust, undecided = self.batch, self.robust, self.undecided
        held = robust.astype(float)
        if batch.samples > 1:
            held = np.where(undecided, 0, 1 - batch.success_rate(self.record.x))
            batch.run.spend(Cost(FRESH_PASSES * len(batch)))
        classes = batch.problem.objective.groups(batch.y)
        reasons = undecided & self.no_gradient, undecided & self.no_slope & ~self.no_gradient
        broken_by = np.where(self.record.broken, self.record.variation, -1)
        before = batch.problem.objective.measured(batch.outputs, batch.y)
        after = self._after(before) if metrics else (np.full_like(before, np.nan),) * 2
        figures = batch.right, held, *reasons, broken_by, before, *after, self.record.proved
        return Outcome(classes, ~batch.wrong, robust, undecided, *figures)

    def _after(self, before: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        batch, record, objective, after = self.batch, self.record, self.batch.problem.objective, before.copy()
        if (self.open & record.cut_short).any() or (objective.metric and not record.measured.all()):
            return after * np.nan, after * np.nan
        moved = np.flatnonzero((record.x != batch.x0).reshape(len(batch), -1).any(axis=1))
        if len(moved) and after.size:
            outputs = batch.take(moved).outputs_at(record.x[moved])
            after[moved] = objective.measured(outputs, batch.y[moved])
            batch.run.spend(Cost(len(moved)))
        if objective.classes:  # one pass of a random model may differ from its verdict
            rival = objective.rivals(batch.outputs, batch.y, 1).argmax(axis=1)
            after[:, 1] = np.where(record.broken, np.where(after[:, 1] == batch.y, rival, after[:, 1]), batch.y)
            after[~self.open & ~record.measured & (objective.classes == 2), 2] = np.nan
        by_part = after.copy()
        batch.keep_worst(by_part, np.arange(len(batch)), record.worst)
        return by_part if objective.columns_apart else after, by_part

    def examples(self, rows: Any) -> tuple[Any, Any, np.ndarray, np.ndarray]:
        """(the worst points, the clean inputs, their labels, their indices), in the form that the model takes."""
        part = self.batch.take(rows)
        worst, clean = (part.problem.join(values, part.other_inputs) for values in (self.record.x[rows], part.x0))
        return worst, clean, part.y, part.indices

    def attack(
        self, attack: Attack, rows: np.ndarray, salt: int, advance: Advance = ignore, measuring: bool = False
    ) -> Stage:
        """Run an attack on some rows. `salt` gives repeats of one attack their own randomness."""
        if not len(rows):
            return Stage(repr(attack), attack.uses_gradients)
        started, record = self.batch.run.seconds, self.record
        attack.check(self.batch)
        batch = self.batch.take(rows, seed=self.batch.seed + (salt << 32), measuring=measuring)
        found, broken = attack.attack_batch(batch, advance), record.broken[rows]
        # A minimum-distance attack scores by distance, and returns the clean input when it fails.
        comparable = not getattr(attack, "seeks_nearest", False)
        taken = (found.success & ~broken) | (comparable & (found.success == broken) & (found.score > record.loss[rows]))
        record.x[rows[taken]], record.loss[rows[taken]] = found.x[taken], found.score[taken]
        record.variation[rows[taken]] = found.variation[taken]
        self.batch.keep_worst(record.worst, rows, found.worst)
        record.broken[rows] |= found.success
        record.cut_short[rows] |= ~found.finished
        if attack.uses_gradients:
            record.asked_gradient[rows] |= found.finished & ~found.success
            record.had_gradient[rows] |= found.had_gradient
            record.bad_gradient[rows] |= found.bad_gradient
        else:
            # Where a threat has no direction to climb in, its draws are the whole search.
            had_power = found.had_gradient | (not attack.decides and not isinstance(attack.limits, ContinuousThreat))
            record.searched[rows] |= found.finished
            record.followed[rows] |= found.finished & had_power
            record.had_gradient[rows] |= found.finished & had_power & attack.decides
            record.doubted[rows] |= found.bad_gradient
        cost = found.cost + Cost(seconds=self.batch.run.seconds - started)
        counts = int(found.attacked.sum()), int((found.success & ~broken).sum())
        return Stage(repr(attack), attack.uses_gradients, *counts, cost)

    def try_points(self, threat: ThreatModel, rows: np.ndarray, points: np.ndarray) -> Stage:
        """Try values that were found elsewhere, such as another model's `record.x[rows]`, within the threat."""
        batch, record, name = self.batch.take(rows), self.record, "Another model's failures"
        if not len(rows):
            return Stage(name, False)
        x, standing = batch.confined(threat, points), ~record.broken[rows]
        failing = batch.success_rate(x) > 0.5 if batch.samples > 1 else batch.reached(batch.outputs_at(x))
        lost = rows[new := failing & standing]
        record.x[lost], record.variation[lost], record.broken[lost], record.proved[lost] = x[new], -1, True, False
        return Stage(name, False, int(standing.sum()), len(lost), Cost(len(rows)))

    def cascade(
        self, attacks: list[Planned], among: np.ndarray, salt: int, measuring: bool, advance: Advance = ignore
    ) -> list[Stage]:
        """With `measuring`, broken inputs are attacked too, except by a search that only backs up gradients."""

        def part(done: float) -> None:
            advance(done / len(attacks))

        stages: list[Stage] = []
        for position, (attack, fallback, _) in enumerate(attacks):
            backs_up = not attack.uses_gradients and any(stage.uses_gradients for stage in stages)
            rows = ~self.record.broken & (self.no_gradient | self.record.bad_gradient if fallback else True)
            if measuring:
                rows |= ~self.record.had_gradient if backs_up else True
            rows &= among
            part(int((~rows).sum()))
            stages.append(self.attack(attack, np.flatnonzero(rows), salt + position, part, measuring))
        return stages
