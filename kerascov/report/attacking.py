"""The strongest attacks that a time budget allows: a quick set on a sample, then more on its survivors."""

import time
from typing import Any

import numpy as np
from keras import tree

from kerascov.attacks import APGD, Attack, RandomSearch, Square
from kerascov.attacks.square import is_image
from kerascov.core.cost import Cost
from kerascov.evaluation import evaluate
from kerascov.evaluation.cascade import Stage
from kerascov.evaluation.evaluate import Evaluation
from kerascov.models import data
from kerascov.models.bound import BoundModel
from kerascov.threats.lp import Threat, for_inputs

QUICK_GRADIENTS = 45
#: After the quick set: APGD's steps, targeted APGD's classes and steps, and the search's queries.
EFFORTS = ((0, 0, 0, 0), (30, 0, 0, 100), (50, 3, 20, 400), (100, 3, 50, 1000), (100, 9, 100, 5000))
_CHECK_GRADIENTS, _CHECKED = 600, 50


def seconds_per_gradient(model: Any, x: Any, threat: Threat, bound: BoundModel, size: int) -> float:
    """Timed on the graph that the quick set then reuses."""
    x = data.take(x, slice(size))
    y = bound.predict(x, size)  # so that every input is attacked
    for rows in (slice(2), slice(size)):
        started, part = time.perf_counter(), for_inputs(threat, bound.shape, rows)
        cost = evaluate(model, data.take(x, rows), y[rows], part, [APGD(part, 2)], batch_size=size).cost
    return (time.perf_counter() - started) / max(cost.backward + (cost.forward - cost.backward) / 2.5, 1)


def affordable(survivors: int, seconds: float, gradient: float, forward: float, classes: int) -> tuple[int, bool]:
    """The highest effort that would finish in time if no input broke, and whether the checks would too."""
    # A nearly empty batch runs hardly faster than one of eight.
    rows = max(survivors, 8) if survivors else 0

    def price(effort: int) -> float:
        steps, targets, targeted_steps, queries = EFFORTS[effort]
        gradients = steps + min(targets, max(classes - 1, 3)) * targeted_steps
        return rows * (gradients * gradient + queries * forward)

    checks = min(rows, _CHECKED) * _CHECK_GRADIENTS * gradient
    with_checks = checks + price(2) <= seconds
    spare = seconds - checks * with_checks
    return max(effort for effort in range(len(EFFORTS)) if not effort or price(effort) <= spare), with_checks


def attacks_of(effort: int, threat: Threat, bound: BoundModel, shape: tuple[int, ...]) -> Any:
    if effort == len(EFFORTS) - 1:
        return "standard"
    steps, targets, targeted_steps, queries = EFFORTS[effort]
    attacks: list[Attack] = [APGD(threat, steps)]
    if targets and bound.classes > 2:
        attacks.append(APGD(threat, targeted_steps, loss="targeted", targets=targets))
    elif targets:
        attacks.append(APGD(threat, targeted_steps, restarts=targets))
    return [*attacks, (Square if is_image(shape) else RandomSearch)(threat, queries)]


def merged(first: Evaluation, second: Evaluation, rows: np.ndarray) -> Evaluation:
    """`second` attacked these rows of `first`. An input stays as it was unless that broke it, or decided it."""
    robust, held, undecided = first.robust.copy(), first._held.copy(), first._open.copy()
    decided = ~second._open
    robust[rows[decided]], held[rows[decided]] = second.robust[decided], second._held[decided]
    undecided[rows[decided]] = False
    by_name = {check.name: check for check in first.checks}
    for check in second.checks:
        if check.status != "skipped" and by_name[check.name].status != "warn":
            by_name[check.name] = check

    def worst(old: np.ndarray, new: np.ndarray) -> np.ndarray:
        old = old.copy()
        old[rows[decided]] = new[decided]
        return old

    return first._with(
        robust,
        held,
        undecided,
        x=tree.map_structure(worst, first.x, second.x),
        stages=(*first.stages, *second.stages),
        checks=tuple(by_name.values()),
        warnings=list(dict.fromkeys([*first.warnings, *second.warnings])),
        stop_reason=first.stop_reason or second.stop_reason,
        cost=first.cost + second.cost,
    )


def with_findings(verdict: Evaluation, cases: Any) -> Evaluation:
    """An input that the fuzzer broke within the threat is not robust, whatever the attacks found."""
    if cases is None:
        return verdict
    seeds, firsts = np.unique(cases.seed_index, return_index=True)
    lost = np.isin(seeds, np.flatnonzero(verdict.robust | verdict._open))
    if not lost.any():
        return verdict
    broken, worst = np.isin(np.arange(verdict.inputs), seeds[lost]), tree.map_structure(np.array, verdict.x)
    robust = verdict.robust & ~broken
    for ours, found in zip(tree.flatten(worst), tree.flatten(cases.x), strict=True):
        ours[seeds[lost]] = found[firsts[lost]]
    tried = int((verdict.robust | verdict._open)[: cases.seeds["given"]].sum())
    stages = (*verdict.stages, Stage("FOL-Fuzz", True, tried, int(lost.sum()), Cost()))
    return verdict._with(robust, np.where(broken, 0, verdict._held), verdict._open & ~broken, x=worst, stages=stages)
