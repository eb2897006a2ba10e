"""The strongest attacks that a time budget allows: a quick set on a sample, then more on its survivors."""

import time
from typing import Any

import numpy as np
from keras import tree

from kerascov.attacks import APGD, Attack, RandomSearch, Square
from kerascov.attacks.square import is_image
from kerascov.core import data
from kerascov.core.cost import Cost
from kerascov.core.subject import Subject
from kerascov.core.threat import Threat
from kerascov.evaluation import evaluate
from kerascov.evaluation.cascade import Stage
from kerascov.evaluation.verdict import Evaluation

QUICK_GRADIENTS = 45
#: After the quick set: APGD's steps, targeted APGD's classes and steps, and the search's queries.
EFFORTS = ((0, 0, 0, 0), (30, 0, 0, 100), (50, 3, 20, 400), (100, 3, 50, 1000), (100, 9, 100, 5000))
_CHECK_GRADIENTS, _CHECKED = 600, 50


def seconds_per_gradient(model: Any, x: Any, threat: Threat, subject: Subject, size: int) -> float:
    """Timed on the graph that the quick set then reuses."""
    x, attack = data.take(x, slice(size)), APGD(threat, 2)
    y = subject.predict(x, size)  # so that every input is attacked
    evaluate(model, data.take(x, slice(2)), y[:2], threat, [attack], batch_size=size)
    started = time.perf_counter()
    cost = evaluate(model, x, y, threat, [attack], batch_size=size).cost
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


def attacks_of(effort: int, threat: Threat, subject: Subject, shape: tuple[int, ...]) -> Any:
    if effort == len(EFFORTS) - 1:
        return "standard"
    steps, targets, targeted_steps, queries = EFFORTS[effort]
    attacks: list[Attack] = [APGD(threat, steps)]
    if targets and subject.classes > 2:
        attacks.append(APGD(threat, targeted_steps, loss="targeted", targets=targets))
    elif targets:
        attacks.append(APGD(threat, targeted_steps, restarts=targets))
    return [*attacks, (Square if is_image(shape) else RandomSearch)(threat, queries)]


def merged(first: Evaluation, second: Evaluation) -> Evaluation:
    """`second` attacked the inputs that `first` found robust."""
    rows, robust = np.flatnonzero(first.robust), first.robust.copy()
    robust[rows] = second.robust

    def worst(old: np.ndarray, new: np.ndarray) -> np.ndarray:
        old = old.copy()
        old[rows] = new
        return old

    return first._with(
        robust,
        first.undecided + second.undecided,
        x=tree.map_structure(worst, first.x, second.x),
        stages=(*first.stages, *second.stages),
        checks=second.checks,
        warnings=list(dict.fromkeys([*first.warnings, *second.warnings])),
        stop_reason=first.stop_reason or second.stop_reason,
        cost=first.cost + second.cost,
    )


def with_findings(verdict: Evaluation, cases: Any) -> Evaluation:
    """An input that the fuzzer broke within the threat is not robust, whatever the attacks found."""
    if cases is None:
        return verdict
    seeds, firsts = np.unique(cases.seed_index, return_index=True)
    lost = np.isin(seeds, np.flatnonzero(verdict.robust))
    if not lost.any():
        return verdict
    robust, worst = verdict.robust.copy(), tree.map_structure(np.array, verdict.x)
    robust[seeds[lost]] = False
    for ours, found in zip(tree.flatten(worst), tree.flatten(cases.x), strict=True):
        ours[seeds[lost]] = found[firsts[lost]]
    tried = int(verdict.robust[: cases.seeds["given"]].sum())
    stages = (*verdict.stages, Stage("FOL-Fuzz", True, tried, int(lost.sum()), Cost()))
    return verdict._with(robust, verdict.undecided, x=worst, stages=stages)
