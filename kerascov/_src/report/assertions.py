"""Assertions for your tests: on a new model, and on an attack, fuzzer, threat or criterion of your own."""

import contextlib
import copy
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from keras import tree

from kerascov._src.core.context import RunContext
from kerascov._src.core.errors import InputError, warnings_collected
from kerascov._src.core.judgement import FAILED, PASSED
from kerascov._src.measure.coverage.criterion import Criterion
from kerascov._src.measure.coverage.tracker import Tracker
from kerascov._src.problem import data
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.source import Source
from kerascov._src.problem.threats import base
from kerascov._src.problem.threats.base import ThreatModel
from kerascov._src.problem.threats.promises import broken_promise
from kerascov._src.report.audit import Audit, not_compared
from kerascov._src.report.comparing import compare
from kerascov._src.search.attacks.base import Attack
from kerascov._src.search.attacks.loop import StepAttack
from kerascov._src.search.fuzzing.base import Fuzzer, Loop
from kerascov._src.search.fuzzing.findings import Findings


def expect(subject: Any, holds: Any, otherwise: str) -> None:
    if not np.all(holds):
        raise AssertionError(f"{subject!r} {otherwise}")


def alike(a: Any, b: Any, share: float = 1.0) -> bool:
    """Whether at least this share of the values in two nests of arrays agree up to rounding."""

    def agree(u: np.ndarray, v: np.ndarray) -> bool:
        if u.shape != v.shape or not u.size:
            return u.shape == v.shape
        return np.mean(np.isclose(u, v, 1e-4, 1e-4, True) if u.dtype.kind == "f" else u == v) >= share

    return all(agree(np.asarray(u), np.asarray(v)) for u, v in zip(tree.flatten(a), tree.flatten(b), strict=True))


# The sign of a gradient near zero can differ with the batch size, so a few values may.
_MOST = 0.9


def check_attack(attack: Attack, model: Any, x: Any, y: Any = None) -> None:
    """Check on a few inputs that an attack makes progress, and that the seed alone decides its result.

    A broken promise raises an `AssertionError` that names it. That an attack stays within its threat and reports only
    real successes is enforced whenever it runs.

    Args:
        attack: The attack to check, built with its threat.

    Example:
        ```python
        kc.testing.check_attack(kc.attacks.PGD(threat), model, x, y)
        ```
    """
    problem, given = _checked(attack, model, x, y)
    found = attack(model, given.x, given.y)
    before, after = (problem.objective.loss(problem.usual_outputs(rows), found.y) for rows in (found.x0, found.x))
    rose = found.flipped | (np.asarray(after) > np.asarray(before))
    expect(attack, rose.any(), "raises the loss of no input. Does it step along the gradient, and far enough?")
    expect(attack, alike(attack(model, given.x, given.y).x, found.x), "gives other inputs for the same seed.")
    if isinstance(attack, StepAttack):  # a function on arrays sees whole batches
        single = attack(model, given.x, given.y, batch_size=1)
        expect(attack, alike(single.x, found.x, _MOST), "gives other inputs for another batch size.")


def check_fuzzer(fuzzer: Fuzzer, model: Any, x: Any, y: Any = None, *, budget: int | None = None) -> None:
    """Check on a few seeds that a fuzzer finds failures, and the same ones for any batch size and after resuming.

    A broken promise raises an `AssertionError` that names it.

    Args:
        fuzzer: The fuzzer to check.
        budget: The most candidates to try in each run. By default, the fuzzer's usual number per seed.

    Example:
        ```python
        kc.testing.check_fuzzer(kc.fuzzing.RandomNoise(threat), model, x, y)
        ```
    """
    _, seeds = _checked(fuzzer, model, x, y)

    def fuzz(batch_size: int | None = None, checkpoint: Path | None = None, rounds: float = np.inf) -> Findings:
        problem = fuzzer.problem(model, seeds.x, seeds.y, batch_size=batch_size)
        context = fuzzer.context(problem, problem.whole())
        with warnings_collected(), contextlib.closing(context.found), contextlib.closing(context.pool):
            return Loop(fuzzer.strategy(context), budget, {"restart": False}, _StopsAfter(rounds)).finish(checkpoint)

    def same(other: Findings) -> bool:
        return alike((other.seed_index, other.x), (found.seed_index, found.x), _MOST)

    found = fuzz()
    expect(fuzzer, len(found), "finds no failure, so nothing can be checked. Use seeds that are easier to break.")
    expect(fuzzer, same(fuzz()), "finds other cases for the same seed. Draw random numbers from `SeedState.rng`.")
    expect(fuzzer, same(fuzz(batch_size=2)), "finds other cases for another batch size.")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "run.npz"
        fuzz(checkpoint=path, rounds=2)
        expect(fuzzer, same(fuzz(checkpoint=path)), "finds other cases after resuming. Keep all state in `state`.")


def _checked(method: Attack | Fuzzer, model: Any, x: Any, y: Any) -> tuple[Problem, data.Batch]:
    problem = method.problem(model, x, y)
    given = problem.source.whole()
    if problem.is_random or given.size < 3:
        raise InputError("The check compares runs, so it needs three inputs or more, and a model that is not random.")
    return problem, given


class _StopsAfter(RunContext):
    def __init__(self, rounds: float) -> None:
        super().__init__()
        self._rounds = rounds

    def stopped(self) -> bool:
        self._rounds -= 1
        return self._rounds < 0 or super().stopped()


def check_threat(threat: ThreatModel, x: Any) -> None:
    """Check on a few clean inputs that a threat compiles, treats each input by itself, and agrees with itself.

    A broken promise raises an `AssertionError` that names it. The threat must be one on arrays of numbers.

    Example:
        ```python
        kc.testing.check_threat(threat, x)
        ```
    """
    if base.check_threat(threat).encoding is not None:
        raise InputError(f"check_threat takes threats on arrays of numbers. To try {threat!r}, look at its sample(x).")
    x0 = np.asarray(x, np.float32)
    (threat := threat.for_data(x0)).check_inputs(x0)
    if fault := broken_promise(threat, x0):
        raise AssertionError(f"{threat!r} {fault}")


def check_criterion(criterion: Criterion, model: Any, x: Any, reference: Any = None) -> None:
    """Check that a criterion's result survives saving and, if it is `order_free`, batching, order and merging.

    A broken promise raises an `AssertionError` that names it.

    Args:
        criterion: The `kc.coverage.Criterion` to check.
        x: Four inputs or more.
        reference: What to `adapt` to, if the criterion needs it. By default, the first half of x.

    Example:
        ```python
        kc.testing.check_criterion(kc.coverage.NC(), model, x[:8])
        ```
    """
    x = Source(model, x).whole().x
    if (half := data.count(x) // 2) < 2:
        raise InputError("The check splits the inputs, so it needs four or more.")
    first, second = data.take(x, slice(half)), data.take(x, slice(half, None))

    def tracker() -> Tracker:
        new = Tracker(model, [criterion])
        return new.adapt(first if reference is None else reference) if criterion.needs_reference else new

    def result(tracker: Tracker) -> float:
        return tracker.result()[criterion.name]

    part = tracker().update(first)
    state: Any = part.state
    held = dict(state.states)
    before = copy.deepcopy(held)
    with tempfile.TemporaryDirectory() as folder:
        part.save(Path(folder) / "suite.npz")
        loaded = Tracker(model, [criterion]).load(Path(folder) / "suite.npz")
    part.gain(second)
    both = result(part.update(second))
    expect(criterion, alike(held, before), "changes its state in place. Return a new one from `update`.")
    expect(criterion, alike(result(loaded.update(second)), both), "gives another result after saving and loading.")
    if criterion.order_free:
        singly = tracker()
        for row in reversed(range(data.count(x))):
            singly.update(data.take(x, [row]))
        expect(criterion, alike(result(singly), both), "depends on order or batching. If so, set order_free = False.")
        merged = tracker().update(first).merge(tracker().update(second))
        expect(criterion, alike(result(merged), both), "gives another result when two suites are merged.")


def assert_no_worse(old: Any, new: Any, x: Any = None, y: Any = None, threat: Any = None, **options: Any) -> None:
    """Raise an AssertionError unless `kc.compare` passes `new`. It says what got worse, or what would decide it.

    Args:
        old: A model, or an audit, which may be the path of its JSON file.
        new: A model if `old` is one, and else an audit. Two audits need no data.
        **options: Further arguments of `kc.compare`. Two audits take `least_loss`.

    Example:
        ```python
        kc.testing.assert_no_worse(model, model, x_val, y_val, threat)
        ```
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    audits = [isinstance(one, Audit | str | os.PathLike) for one in (old, new)]
    if any(audits) and (
        not all(audits) or set(options) - {"least_loss"} or any(given is not None for given in (x, y, threat))
    ):
        raise InputError("Give two models with their data, or two audits alone. kc.load_model opens a model's file.")
    if all(audits):
        before, after = (one if isinstance(one, Audit) else Audit.load(one) for one in (old, new))
        found: Any = before.compare(after, **options)
        if doubt := not_compared(found):
            raise InputError(doubt)
    else:
        found = compare(old, new, x, y, threat, **options)
    if found.status != PASSED:
        raise AssertionError(
            "\n".join(
                [
                    f"The comparison {'failed' if found.status == FAILED else 'is inconclusive'}. {found.verdict}",
                    *found.reasons,
                ]
            )
        )
