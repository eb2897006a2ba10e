"""The promises of attacks and fuzzers."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from kerascov._src.core.context import RunContext
from kerascov._src.core.errors import InputError, warnings_collected
from kerascov._src.problem import data
from kerascov._src.problem.problem import Problem
from kerascov._src.report.testing.promises import alike, expect
from kerascov._src.search.attacks.base import Attack
from kerascov._src.search.attacks.loop import StepAttack
from kerascov._src.search.fuzzing.base import Fuzzer
from kerascov._src.search.fuzzing.findings import Findings
from kerascov._src.search.fuzzing.loop import Loop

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
