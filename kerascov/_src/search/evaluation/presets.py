"""Which attacks a cascade runs: those that the threat names for an effort, or the caller's own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kerascov import attacks as methods
from kerascov._src.core.errors import InputError
from kerascov._src.problem.threats.base import QUICK, STANDARD, AttackSpec, ThreatModel
from kerascov._src.problem.threats.lp import Threat, mask_by_input
from kerascov._src.search.attacks.base import Attack
from kerascov._src.search.attacks.batch import AttackBatch
from kerascov._src.search.attacks.loop import StepAttack

Attacks = str | Attack | Sequence[Attack] | None
EFFORTS = {"quick": QUICK, "standard": STANDARD, None: STANDARD}


class Planned(NamedTuple):
    attack: Attack
    fallback: bool = False  # it takes only the inputs that no gradient has reached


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
            if attack.threat is None or not _same(attack.threat, threat, batch.problem.shape):
                raise InputError(
                    f"{attack!r} has the threat {attack.threat!r}, but the evaluation is for {threat!r}. "
                    + "They differ in the data that they were built from. " * (repr(attack.threat) == repr(threat))
                    + "Build the attack with that same threat."
                )
        return [Planned(attack) for attack in attacks]
    effort, problem = EFFORTS.get(attacks, attacks), batch.problem
    specs = threat.default_attacks(effort, problem.shape, problem.classes)
    climbs = [at for at, spec in enumerate(specs) if spec.name == "APGD"]
    if climbs and problem.objective.aims(batch.outputs[:1], batch.y[:1], 1):  # aimed runs do more than restarts
        steps, targets = ((10, 4), (10, 4), (20, 8), (50, 16), (50, 32))[effort]
        aimed = AttackSpec("APGD", {"steps": steps, "loss": "targeted", "targets": targets})
        specs = [*specs[: climbs[0] + 1], aimed, *specs[climbs[-1] + 1 :]]
    if not problem.has_gradients:  # a search may give up only on an input that gradient attacks have had
        specs = [spec._replace(options={k: v for k, v in spec.options.items() if k != "give_up"}) for spec in specs]
    plan = [Planned(getattr(methods, spec.name)(threat, **spec.options), spec.fallback) for spec in specs]
    return plan if problem.has_gradients else [Planned(attack) for attack, _ in plan if not attack.uses_gradients]


def most_passes(threat: ThreatModel, effort: int, batch: AttackBatch) -> tuple[int, int]:
    """(gradients, forward passes) that an effort spends on an input which survives it."""
    gradients = queries = 0
    for attack, fallback in planned(effort, threat, batch):
        if isinstance(attack, StepAttack):
            gradients += len(list(attack.restart_targets(batch.take(slice(1))))) * getattr(attack, "steps", 0)
        queries += (not fallback) * sum(getattr(attack, name, 0) for name in ("queries", "draws"))
    return gradients * batch.samples, queries + len(getattr(threat, "variations", ()))


def _same(one: ThreatModel, other: ThreatModel, shape: tuple[int, ...]) -> bool:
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
