"""Attacks written as plain functions on arrays."""

import abc
from collections.abc import Callable
from typing import Any

import numpy as np

from kerascov._src import backend
from kerascov._src.core.context import Advance
from kerascov._src.core.cost import Cost
from kerascov._src.core.errors import InputError
from kerascov._src.problem.threats.base import ThreatModel
from kerascov._src.search.attacks.base import Attack
from kerascov._src.search.attacks.batch import AttackBatch, BestSoFar


def from_function(function: Callable[..., Any], threat: ThreatModel) -> Attack:
    """Make an attack of a function on NumPy arrays. It runs on either backend.

    Args:
        function: `function(model, x, y)` takes one batch and returns changed inputs. There `model(x)` gives the logits,
            `model.gradient(x)` the gradient of the loss that the attack should raise, and `model.rng` is a seeded NumPy
            generator. Both calls take a row for each input of the batch, and are counted.

    Returns:
        An `Attack`, which projects what the function returns onto the threat, and judges it.

    Example:
        ```python
        attack = kc.attacks.from_function(lambda model, x, y: x + 0.1 * np.sign(model.gradient(x)), threat)
        attack(model, x, y).flipped.mean()
        ```
    """
    return _OnArrays(function, threat)


class CountedModel:
    """The model as a function attack sees it, for one batch."""

    def __init__(self, batch: AttackBatch) -> None:
        self._batch, self.cost = batch, Cost()
        self.rng = np.random.default_rng([batch.seed, *batch.indices[:1]])
        #: False for the inputs whose gradients, if any were taken, were all zero.
        self.had_gradient = np.ones(len(batch), bool)

    def __call__(self, x: Any) -> np.ndarray:
        self.cost += Cost(len(self._batch))
        return self._batch.outputs_at(self._checked(x))

    def gradient(self, x: Any) -> np.ndarray:
        batch, problem = self._batch, self._batch.problem
        sign = problem.loss_scale * (1 if batch.target is None else -1)

        def of_loss(rows: Any, _: Any) -> Any:
            x, other_inputs, y = rows
            return backend.value_and_grad(
                lambda x: (sign * problem.objective.loss(problem.outputs(x, other_inputs), y), ()), x
            )[2]

        run = backend.compile(of_loss, problem.model, key=("gradient", problem.key, sign))
        gradient = run((self._checked(x), batch.other_inputs, batch.aim)) / problem.loss_scale
        self.had_gradient = self.had_gradient & bool(self.cost.backward) | gradient.reshape(len(batch), -1).any(axis=1)
        self.cost += Cost(len(batch), len(batch))
        return gradient

    def _checked(self, x: Any) -> np.ndarray:
        x, x0 = np.asarray(x, np.float32), self._batch.x0
        if x.shape != x0.shape:
            raise InputError(f"The model takes a row for each input of the batch, shaped {x0.shape}; got {x.shape}.")
        return x if self._batch.free is None else np.where(self._batch.free, x, x0)


class FunctionAttack(Attack):
    """Runs a function on one batch at a time, and projects and judges what it returns."""

    def __init__(self, function: Callable[..., Any], threat: ThreatModel) -> None:
        super().__init__(threat)
        if not callable(function):
            raise InputError(f"Expected a function of the model and the inputs; got {function!r}.")
        self._function = function

    @abc.abstractmethod
    def _proposer(self, batch: AttackBatch) -> Callable[[AttackBatch], tuple[Any, np.ndarray, Cost]]:
        """For parts of this batch: (the function's points, which inputs had a gradient, its cost)."""

    def _run(self, batch: AttackBatch, advance: Advance) -> BestSoFar:
        found, propose = BestSoFar.untouched(batch), self._proposer(batch)
        todo = np.flatnonzero(batch.movable(self.limits) & ~(found.success & batch.stop_early))
        found.finished[:] = found.had_gradient[:] = True
        found.finished[todo] = False
        advance(len(batch) - len(todo))
        with batch.run.interruptible():
            for start in range(0, len(todo), batch.problem.batch_size):
                if batch.run.stopped():
                    break
                rows = todo[start : start + batch.problem.batch_size]
                part = batch.take(rows)
                x, found.had_gradient[rows], cost = propose(part)
                x = part.confined(self.limits, self._finite(x, part))
                success = part.reached(part.outputs_at(x))
                keep = success | ~found.success[rows]
                found.x[rows[keep]], found.success[rows[keep]] = x[keep], success[keep]
                found.finished[rows] = found.attacked[rows] = True
                found.cost += cost + Cost(forward=len(rows))
                advance(len(rows))
        return found

    def _finite(self, x: Any, batch: AttackBatch) -> np.ndarray:
        x = np.asarray(x, np.float32)
        if x.shape != batch.x0.shape or not np.isfinite(x).all():
            raise InputError(
                f"{self!r} must return finite inputs of shape {batch.x0.shape}; it returned shape {x.shape}"
                f"{'' if np.isfinite(x).all() else ' with NaN or infinity'}."
            )
        return x


class _OnArrays(FunctionAttack):
    def _proposer(self, batch: AttackBatch) -> Callable[[AttackBatch], tuple[Any, np.ndarray, Cost]]:
        def propose(part: AttackBatch) -> tuple[Any, np.ndarray, Cost]:
            model = CountedModel(part)
            return self._function(model, part.x0.copy(), part.aim.copy()), model.had_gradient, model.cost

        return propose

    def __repr__(self) -> str:
        return f"from_function({getattr(self._function, '__name__', self._function)})"
