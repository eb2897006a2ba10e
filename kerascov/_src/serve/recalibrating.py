"""`recalibrate`: batch normalisation's statistics, moved to new inputs (Schneider et al.)."""

import contextlib
import functools
from typing import Any

import keras
import numpy as np
from keras import ops
from scipy import special

from kerascov._src import backend
from kerascov._src.backend.patching import shadowed
from kerascov._src.core.errors import InputError, warn, whole_number
from kerascov._src.problem import data
from kerascov._src.problem.checks import as_tensors, keras_model, refuse_black_box
from kerascov._src.problem.clone import copy_of
from kerascov._src.problem.identity import declaration_of
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.recipe import declare

_OLD_ROWS = 16  # the weight of the old statistics
_FEWEST, _MOST, _BATCHES = 32, 2048, 8
_MOVED_SHARE = 0.05  # with two classes, a shift and new shares of the classes look alike
_DOUBT = 0.002  # where it helps, the model grows surer


def recalibrate(model: Any, x: Any, y: Any = None, *, batch_size: int | None = None, seed: int = 0) -> Any:
    """Make a copy of a classifier whose batch normalisation has the statistics of new inputs. It needs no labels.

    That wins back much of what one steady shift has cost, such as a new camera. It does harm where the classes' shares
    have changed instead, so the copy is left as it was, with a warning, if it would be less sure than the model.

    Args:
        x: At least 32 new inputs, and better 500. Of very many, a random 2,048 are used.
        y: Their labels, if you have them. These then decide whether the copy is better.

    Returns:
        The copy, as a Keras model. Use it only for inputs like these, and give it a new guard and a new monitor.

    Example:
        ```python
        stack = keras.layers.Flatten(), keras.layers.BatchNormalization(), keras.layers.Dense(10)
        adapted = kc.serving.recalibrate(keras.Sequential([keras.Input((8, 8, 1)), *stack]), 0.4 * x_val)
        ```
    """
    refuse_black_box(model, "Recalibration", "layers")
    problem = Problem(model, x, y, classes_for="Recalibration", batch_size=batch_size)
    if not batch_norms(problem.model):
        raise InputError(
            "The model has no BatchNormalization layer, so there is nothing to recalibrate. Label some of the new "
            "inputs, as chosen by kc.selection.select, and train on them."
        )
    rows = problem.checked(problem.source.sample(_MOST, whole_number("seed", seed, 0))[0])
    if rows.size < _FEWEST:
        raise InputError(f"Recalibration needs at least {_FEWEST} inputs, and better 500; got {rows.size}.")
    before, copy = problem.usual_outputs(rows.x, rows.indices), copy_of(problem.spec, problem.sample)
    declare(network := keras_model(copy), declaration_of(model))
    weights = network.get_weights()
    _move(network, rows, max(_BATCHES * problem.batch_size, _FEWEST))
    after = Problem(copy, rows.x, batch_size=batch_size).usual_outputs(rows.x)
    if objection := _objection(before, after, rows.y):
        warn(f"The copy is as the model was, since recalibration may do harm: {objection}")
        network.set_weights(weights)
    return network


def batch_norms(model: Any) -> list[Any]:
    return [layer for layer in backend.layers_of(model) if isinstance(layer, keras.layers.BatchNormalization)]


def _move(model: Any, rows: data.Batch, size: int) -> None:
    """Each layer takes a batch's statistics before it runs, so that later ones see what they will see in use."""
    old = {
        id(layer): np.array([layer.moving_mean.numpy(), layer.moving_variance.numpy()]) for layer in batch_norms(model)
    }
    seen: dict[int, list[np.ndarray]] = {key: [] for key in old}

    def assign(layer: Any, mean: np.ndarray, variance: np.ndarray) -> None:
        share = rows.size / (rows.size + _OLD_ROWS)
        for variable, was, now in zip(
            (layer.moving_mean, layer.moving_variance), old[id(layer)], (mean, variance), strict=True
        ):
            variable.assign(np.where(np.isfinite(now), was + share * (now - was), was).astype(was.dtype))

    def call(layer: Any, own: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        values = ops.moveaxis(ops.cast(inputs, "float32"), layer.axis, -1)
        if mask is not None and tuple(mask.shape) == tuple(values.shape[:-1]):
            values = values[mask]
        moments = ops.moments(values, tuple(range(len(values.shape) - 1)))
        seen[id(layer)].append(np.array([ops.convert_to_numpy(one) for one in moments], np.float64))
        assign(layer, *seen[id(layer)][-1])
        return own(inputs, training=False)

    with contextlib.ExitStack() as stack:
        for layer in batch_norms(model):
            stack.enter_context(shadowed(layer, call=functools.partial(call, layer, layer.call)))
        for part in np.array_split(np.arange(rows.size), -(-rows.size // size)):
            model(as_tensors(data.take(rows.x, part)), training=False)
    for layer in batch_norms(model):
        if seen[id(layer)]:
            means, variances = np.stack(seen[id(layer)], axis=1)
            assign(layer, means.mean(axis=0), variances.mean(axis=0) + means.var(axis=0))


def _objection(before: np.ndarray, after: np.ndarray, labels: np.ndarray | None) -> str:
    if labels is not None:
        was, now = (outputs.argmax(axis=1) == labels for outputs in (before, after))
        return f"accuracy would fall from {was.mean():.1%} to {now.mean():.1%}." if now.sum() < was.sum() else ""
    was, now = (np.mean(outputs.argmax(axis=1) == 1) for outputs in (before, after))
    if before.shape[1] == 2 and abs(now - was) > _MOVED_SHARE:
        return f"class 1 would go from {was:.1%} of the answers to {now:.1%}, and only labels can show which is right."
    was, now = (special.softmax(outputs, axis=1).max(axis=1) for outputs in (before, after))
    if now.mean() < was.mean() - _DOUBT:
        return f"its mean confidence would fall from {was.mean():.1%} to {now.mean():.1%}."
    return ""
