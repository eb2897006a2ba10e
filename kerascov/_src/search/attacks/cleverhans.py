"""Attacks written as functions in the style of CleverHans's TF2 package."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from kerascov._src import backend
from kerascov._src.core.cost import Cost
from kerascov._src.core.errors import InputError
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.search.attacks.base import Attack
from kerascov._src.search.attacks.batch import AttackBatch
from kerascov._src.search.attacks.function import FunctionAttack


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


class _Wrapped(FunctionAttack):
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
        return x * model.stretch if x.shape == batch.x0.shape else x, model.had_gradient(len(batch)), model.cost()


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

    def had_gradient(self, rows: int) -> np.ndarray:
        """False if the function took gradients of this batch and all were zero."""
        return np.full(rows, not int(self._backward) or float(self._strength) > 0)

    def cost(self) -> Cost:
        return Cost(int(self._forward), int(self._backward))
