"""Keeping every class while a model is hardened: the weights that it starts with, and their feedback in training."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from scipy import special

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.core.context import Cost, RunContext
from kerascov._src.core.errors import InputError, real_number
from kerascov._src.core.statistics import class_means
from kerascov._src.problem import data
from kerascov._src.problem.problem import Problem

_LEAST_IMBALANCE = 1.5
_MOST_LIFT, _SMOOTHING, _DAMPING = 50.0, 0.1, 2.0
_DOUBT = 0.1  # the chance of blaming a round for a loss that is only noise


def stated_weights(class_weight: Any, labels: np.ndarray, classes: int) -> np.ndarray:
    """`class_weight=` as a weight for each class."""
    if not classes:
        raise InputError("class_weight is for classifiers. Weigh the inputs of a task by data=(x, y, sample_weight).")
    if isinstance(class_weight, str) and class_weight == "balanced":
        counts = np.bincount(labels, minlength=classes)
        return counts.max() / np.maximum(counts, 1)
    if not isinstance(class_weight, Mapping) or not set(class_weight) <= set(range(classes)):
        raise InputError(
            f"class_weight must be 'balanced', or map class numbers from 0 to {classes - 1} to weights, as in "
            f"{{0: 1.0, 1: 10.0}}; got {class_weight!r}."
        )
    return np.array([real_number(f"class_weight[{c}]", class_weight.get(c, 1), 0) for c in range(classes)])


def implied_weights(logits: np.ndarray, labels: np.ndarray, counts: np.ndarray) -> np.ndarray | None:
    """The class weights that a model was trained with, from its logits on some of the `counts` inputs of each class.

    Where the weighted cross-entropy is least, each class gives the others as much weighted probability as it takes
    from them, which fixes the weights. They are kept between none and fully balanced. None if they are nearly equal.
    """
    present = np.flatnonzero(np.bincount(labels, minlength=len(counts)))
    most = counts[present].max() / counts[present]
    if most.max() < _LEAST_IMBALANCE:
        return None
    flows = np.zeros((len(counts), len(counts)))
    np.add.at(flows, labels, special.softmax(logits.astype(np.float64), axis=1))
    # Half an input each way pulls the weights towards 1 where the model makes too few mistakes to tell.
    flows = flows[np.ix_(present, present)] * (counts[present] / np.bincount(labels)[present])[:, None]
    flows += 0.5 / (len(present) - 1)
    equations, largest = flows.T - np.diag(flows.sum(axis=1)), counts[present].argmax()
    equations[largest] = unit = np.arange(len(present)) == largest
    weights = np.ones(len(counts))
    weights[present] = np.clip(np.linalg.solve(equations, unit.astype(float)), 1, most)
    return weights if weights.max() >= _LEAST_IMBALANCE else None


def raised_weights(weights: np.ndarray | None, weak: Sequence[int], counts: np.ndarray) -> np.ndarray:
    """A weak class weighs twice as much as before, or more if that is not yet halfway to balanced, on a log scale."""
    raised, rows = np.ones(len(counts)) if weights is None else weights.copy(), list(weak)
    raised[rows] *= np.maximum(2, np.sqrt(counts.max() / np.maximum(counts, 1) / raised))[rows]
    return raised


def fallen_classes(before: np.ndarray, after: np.ndarray, labels: np.ndarray, limit: float) -> list[int]:
    """The classes that have lost more than `limit` beyond doubt, the worst first. The arrays say what was right."""
    present, labels = np.unique(labels, return_inverse=True)
    counts, lost, gained = (np.bincount(labels, rows) for rows in (None, before & ~after, after & ~before))
    surely = special.betaincinv(np.maximum(lost, 1e-9), counts - lost + 1, _DOUBT / len(present)) - gained / counts
    return [int(present[i]) for i in np.argsort(-surely) if surely[i] > limit + 1e-9]


def accuracies_to_keep(train: tuple[np.ndarray, ...], validation: tuple[np.ndarray, ...], classes: int) -> np.ndarray:
    """Each class's accuracy under the given model, from (right, labels) of training and of validation inputs.

    The former are more, but the model has learnt them, so they only settle what the latter leave open.
    """
    learnt, fresh = (class_means(right, labels, classes) for right, labels in (train, validation))
    estimate = np.nan_to_num(learnt - max(0, np.nanmean(learnt) - np.nanmean(fresh)))
    error = 0.5 / np.sqrt(np.maximum(np.bincount(validation[1], minlength=classes), 1))
    return np.where(np.isnan(fresh), estimate, np.clip(estimate, fresh - error, fresh + error))


class AlertRate:
    """Keeps a model of two classes at its operating point, which retraining moves, by the bias of its last layer.

    The model gives the second class to as many of the inputs `x` as it does now. If a class is `weak` and is given to
    fewer inputs than have it as their label, it gets that many.
    """

    def __init__(self, problem: Problem, x: Any, labels: np.ndarray, weak: Sequence[int], run: RunContext) -> None:
        self._problem, self._x, self._run = problem, x, run
        self._alerts = int((self._scores(x) > 0).sum())
        if weak:
            self._alerts = (max if weak[0] else min)(self._alerts, int(labels.sum()))
        self._bias, self._step, before = None, 0, self._scores(few := data.few(x))
        for bias in (one for one in reversed(problem.model.trainable_weights) if one.shape in ((1,), (2,))):
            value, step = bias.numpy(), np.eye(bias.shape[0], dtype="float32")[-1]
            bias.assign(value + step)
            moved = self._scores(few) - before
            bias.assign(value)
            if np.ptp(moved) < 0.05 * abs(moved.mean()):  # it moves every input's score alike
                self._bias, self._step = bias, step / moved.mean()
                break

    def _scores(self, x: Any) -> np.ndarray:
        self._run.spend(Cost(data.count(x)))
        return np.diff(self._problem.usual_outputs(x), axis=1)[:, 0]

    def restore(self) -> None:
        if self._bias is not None and 0 < self._alerts < data.count(self._x):
            last, first = np.sort(self._scores(self._x))[::-1][self._alerts - 1 : self._alerts + 1]
            if not first <= 0 < last:
                self._bias.assign(self._bias.numpy() - (first + last) / 2 * self._step)


class ClassLift:
    """Raises the loss weight of each class for as long as its clean accuracy has fallen `slack` further than all.

    This is dual ascent on one constraint for each class (Xu et al., "To be Robust or to be Fair").
    """

    def __init__(self, given: np.ndarray, labels: np.ndarray, slack: float, updates: int) -> None:
        self._given, self._slack = given.astype(np.float32), slack
        self._shares = (np.bincount(labels, minlength=len(given)) / len(labels) + 1e-9).astype(np.float32)
        self._rate = float(np.clip(3 / math.sqrt(updates), 0.02, 0.2))
        # Two rows: each class's multiplier, and its recent excess. The last column holds the fall over all classes.
        self.variable = backend.native.unreplicated(
            lambda: keras.Variable("zeros", (2, len(given) + 1), "float32", trainable=False, autocast=False)
        )

    def update(self, labels: Tensor, right: Tensor) -> None:
        """Learn from which clean inputs of a batch are `right`."""
        (lifts, recent), overall = ops.unstack(self.variable[:, :-1], 2), self.variable[0, -1]
        fall = ops.take(self._given, labels) - ops.nan_to_num(right)
        total, counts = (ops.segment_sum(one, labels, len(self._given)) for one in (fall, ops.ones_like(fall)))
        falls, present = total / ops.maximum(counts, 1.0), ops.minimum(counts, 1.0)
        # By the classes' shares of the data, since a batch may be drawn by weights.
        overall += _SMOOTHING * (ops.sum(falls * self._shares) / ops.sum(present * self._shares) - overall)
        excess = present * (falls - ops.maximum(overall, 0.0) - self._slack)
        lifts = ops.clip(lifts + self._rate * excess, 0.0, math.log(_MOST_LIFT))
        recent = ops.where(counts > 0, recent + _SMOOTHING * (excess - recent), recent)
        self.variable.assign(ops.concatenate([ops.stack([lifts, recent]), ops.full((2, 1), overall)], axis=1))

    def weights(self, labels: Tensor) -> Tensor:
        # The model answers a weight late, so the multipliers alone would swing it from one class to another.
        lifts = ops.clip(self.variable[0, :-1] + _DAMPING * self.variable[1, :-1], 0.0, math.log(_MOST_LIFT))
        weights = ops.exp(ops.take(lifts, labels))
        return weights / ops.mean(weights)
