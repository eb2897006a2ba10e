"""What the searches of tables and texts share: judging many candidates at once, and keeping each input's best."""

import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.core.cost import Cost
from kerascov._src.core.errors import NotFinite, whole_number
from kerascov._src.problem import data
from kerascov._src.search.attacks.base import Attack
from kerascov._src.search.attacks.batch import AttackBatch, BestSoFar

# A call that is quicker than this is mostly overhead, so the next one takes twice the rows.
_QUICK_CALL, _MOST_GROWTH = 0.05, 256


class Verdicts(NamedTuple):
    """Of candidates. `margin` is what a search climbs, and `score` what a cascade compares."""

    success: np.ndarray
    margin: np.ndarray
    score: np.ndarray

    @property
    def merit(self) -> np.ndarray:
        """One number that puts every success first."""
        return self.margin + 1e9 * self.success.astype(np.float64)


class QuerySearch(Attack):
    """A search by forward passes that is its threat's main attack, so it decides an input that has no gradient."""

    decides = True

    def __init__(self, threat: Any, queries: int) -> None:
        super().__init__(threat)
        self.queries = whole_number("queries", queries)

    @property
    def uses_gradients(self) -> bool:
        return False


class Judge:
    """Runs `outputs_of(given)`, which gives (outputs, the aim of each), on as many rows as keep the model busy.

    Args:
        each: How many candidates a row of `given` holds.
    """

    def __init__(
        self, batch: AttackBatch, outputs_of: Callable[[Any], tuple[Tensor, Tensor]], key: Hashable, each: int = 1
    ) -> None:
        objective, targeted = batch.problem.objective, batch.target is not None

        def judged(given: Any, _: Any) -> tuple[Tensor, ...]:
            outputs, aim = outputs_of(given)
            sign, (success, finite) = -1 if targeted else 1, objective.verdict(outputs, aim, targeted)
            found = success, sign * objective.margin(outputs, aim), sign * objective.harm(outputs, aim), finite
            return tuple(ops.reshape(part, (-1, each)) for part in found)

        self._run = backend.compile(judged, batch.problem.model, key=("search", key, batch.problem.key, targeted))
        self._batch, self._each, self.rows = batch, each, max(1, batch.problem.batch_size // each)
        self._most = self.rows * _MOST_GROWTH
        self.found = BestSoFar.untouched(batch)

    def __call__(self, given: Any) -> Verdicts:
        parts, start, count = [], 0, data.count(given)
        while start < count:
            began, part = time.perf_counter(), data.take(given, slice(start, start + self.rows))
            passes = [self._run(part) for _ in range(self._batch.samples)]
            # Of a random model's passes, all must succeed.
            parts.append(passes[0] if len(passes) == 1 else [np.mean(one, axis=0) for one in zip(*passes, strict=True)])
            start += self.rows
            if start <= count and time.perf_counter() - began < _QUICK_CALL:
                self.rows = min(2 * self.rows, self._most)
        success, margin, score, finite = (np.concatenate(column) for column in zip(*parts, strict=True))
        self.found.cost += Cost(count * self._each * self._batch.samples)
        if (finite < 1).any():  # a variation that could not be judged must not pass for one that the model survived
            raise NotFinite("The model's output is NaN or infinite on a variation that the threat allows.")
        return Verdicts(success == 1, margin, score)

    def keep(self, inputs: np.ndarray, x: np.ndarray, verdicts: Verdicts) -> None:
        """Take in one candidate for each of these inputs."""
        found, (success, _, score) = self.found, verdicts
        better = (success & ~found.success[inputs]) | (
            (success == found.success[inputs]) & (score > found.score[inputs])
        )
        taken = inputs[better]
        found.x[taken], found.success[taken], found.score[taken] = x[better], success[better], score[better]
        found.attacked[inputs] = True

    def open(self, inputs: np.ndarray) -> np.ndarray:
        """Those of these inputs that the search goes on with."""
        return inputs if self._batch.measuring else inputs[~self.found.success[inputs]]
