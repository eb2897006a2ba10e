"""Attacks written as functions: on arrays, or in the style of CleverHans's TF2 ones."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from kerascov._src import backend
from kerascov._src.core.context import Advance, Cost
from kerascov._src.core.errors import InputError
from kerascov._src.problem.threats.base import ThreatModel
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.search.attacks.base import Attack, AttackBatch, BestSoFar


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


class _OnArrays(Attack):
    """Runs a function on one batch at a time, and projects and judges what it returns."""

    def __init__(self, function: Callable[..., Any], threat: ThreatModel) -> None:
        super().__init__(threat)
        if not callable(function):
            raise InputError(f"Expected a function of the model and the inputs; got {function!r}.")
        self._function = function

    def _proposer(self, batch: AttackBatch) -> Callable[[AttackBatch], tuple[Any, np.ndarray, Cost]]:
        """For parts of this batch: (the function's points, which inputs had a gradient, its cost)."""
        return self._on_arrays

    def _on_arrays(self, batch: AttackBatch) -> tuple[Any, np.ndarray, Cost]:
        model = CountedModel(batch)
        return self._function(model, batch.x0.copy(), batch.aim.copy()), model.had_gradient, model.cost

    def __repr__(self) -> str:
        return f"from_function({getattr(self._function, '__name__', self._function)})"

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


def from_cleverhans(function: Callable[..., Any], threat: Threat, **arguments: Any) -> Attack:
    """Make an attack of a function from CleverHans's TF2 package, or of one in its style. TensorFlow only.

    Args:
        function: `function(model_fn, x, ...)` returns changed inputs, where `model_fn` gives logits. Its own randomness
            does not follow `seed`.
        **arguments: Passed to the function. Of `eps`, `norm`, `clip_min`, `clip_max`, `y`, `targeted`, `nb_iter` and
            `eps_iter`, those that the function names are filled in unless they are given here.

    Returns:
        An `Attack`, which projects what the function returns onto the threat, and judges it.

    Example:
        ```python
        from cleverhans.tf2.attacks.projected_gradient_descent import projected_gradient_descent

        kc.attacks.from_cleverhans(projected_gradient_descent, threat, nb_iter=10)(model, x, y).flipped.mean()
        ```
    """
    return _Wrapped(function, threat, arguments)


class _Wrapped(_OnArrays):
    needs_classes = True
    threat_kind = Threat

    def __init__(self, function: Callable[..., Any], threat: Threat, arguments: dict[str, Any]) -> None:
        super().__init__(function, threat)
        if backend.NAME != "tensorflow":
            raise InputError("from_cleverhans needs KERAS_BACKEND=tensorflow. from_function runs on JAX too.")
        self._arguments = arguments

    def __repr__(self) -> str:
        return f"from_cleverhans({getattr(self._function, '__name__', self._function)})"

    def _proposer(self, batch: AttackBatch) -> Callable[[AttackBatch], tuple[Any, np.ndarray, Cost]]:
        region = batch.problem.region(self.limits)
        return functools.partial(self._propose, region, _Counted(batch, region))

    def _propose(self, region: Any, model: "_Counted", batch: AttackBatch) -> tuple[Any, np.ndarray, Cost]:
        eps, steps = float(region.radius.max()), self._arguments.get("nb_iter", 40)
        known = {
            "eps": eps,
            "norm": np.inf if region.norm == "linf" else 2,
            "clip_min": float((region.low / model.stretch).min()),
            "clip_max": float((region.high / model.stretch).max()),
            "y": batch.aim.astype(np.int64),
            "targeted": batch.target is not None,
            "nb_iter": steps,
            "eps_iter": min(eps, 2.5 * eps / steps),
            "sanity_checks": False,  # CleverHans's own fail on current NumPy
        }
        named = inspect.signature(self._function).parameters
        arguments = {name: value for name, value in known.items() if name in named} | self._arguments
        x = np.asarray(self._function(model.on(batch), ops.convert_to_tensor(batch.x0 / model.stretch), **arguments))
        return x * model.stretch if x.shape == batch.x0.shape else x, *model.counted(len(batch))


class _Counted:
    """The `model_fn` of a batch. It counts passes, and takes inputs in which the threat's ball is round."""

    def __init__(self, batch: AttackBatch, region: Any) -> None:
        import tensorflow as tf

        self.stretch = np.where(region.radius > 0, region.radius / max(region.radius.max(), 1e-30), np.float32(1))
        self._problem, self._movable = batch.problem, region.radius > 0
        self._forward, self._backward = (tf.Variable(0, dtype=tf.int64, trainable=False) for _ in range(2))
        self._strength = tf.Variable(0.0, trainable=False)
        # Variables, so that a function which compiles around `model_fn` does so once for all batches.
        self._rows = [tf.Variable(a[:1], shape=(None, *a.shape[1:]), trainable=False) for a in self._arrays(batch)]
        self._all_free = batch.free is None and self._movable.all()

    def _arrays(self, batch: AttackBatch) -> list[np.ndarray]:
        movable = np.broadcast_to(self._movable if batch.free is None else self._movable & batch.free, batch.x0.shape)
        return [batch.x0, movable, *batch.other_inputs]

    def on(self, batch: AttackBatch) -> Callable[[Any], Any]:
        for variable, array in zip(self._rows, self._arrays(batch), strict=True):
            variable.assign(array)
        for counter in (self._forward, self._backward, self._strength):
            counter.assign(0)
        return self

    def __call__(self, x: Any) -> Any:
        import tensorflow as tf

        count = tf.shape(x, tf.int64)[0]
        self._forward.assign_add(count)

        @tf.custom_gradient
        def watched(x: Any) -> tuple[Any, Callable[[Any], Any]]:
            def backward(gradient: Any) -> Any:
                self._backward.assign_add(count)
                self._strength.assign_add(tf.reduce_sum(tf.abs(gradient)))
                return gradient

            return tf.identity(x), backward

        x0, movable, *other_inputs = (variable.value() for variable in self._rows)
        x = watched(tf.cast(x, tf.float32)) * self.stretch
        return self._problem.outputs(x if self._all_free else tf.where(movable, x, x0), other_inputs)

    def counted(self, rows: int) -> tuple[np.ndarray, Cost]:
        """(False if the function took gradients of this batch and all were zero, the cost)."""
        cost = Cost(int(self._forward), int(self._backward))
        return np.full(rows, not cost.backward or float(self._strength) > 0), cost
