"""One batch of adversarial training, as it is traced: the attack, the loss and the metrics."""

import dataclasses
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.backend.predicting import as_fit
from kerascov._src.core import random, rows
from kerascov._src.core.errors import InputError
from kerascov._src.problem.checks import Trainer
from kerascov._src.problem.inputs import GAP
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.base import ThreatModel
from kerascov._src.problem.threats.region import Region
from kerascov._src.search.certification.program import Program
from kerascov._src.train import certified, perturbations
from kerascov._src.train.balance import ClassLift
from kerascov._src.train.inner import InnerAttack
from kerascov._src.train.schedule import Schedule

_ATTACKED = "kerascov_attacked"
_VALIDATION_STEPS = 10


class AdversarialStep(Trainer, keras.Model):
    """The steps that `fit` compiles. `AdversarialTraining` checks the settings and the data, and sets these fields."""

    threat: ThreatModel
    method: str
    steps: int
    beta: float
    warmup: float
    overshoot: float
    seed: int
    _size: float
    _schedule: Schedule
    _region: Region
    _seen: Problem | None
    _program: Program | None
    _perturbations: perturbations.PerturbationCache | None
    _lift: ClassLift | None
    _by_class: SimpleNamespace | None
    _clean_accuracy: Any
    _adversarial_accuracy: Any
    _clean_rows = slice(None)  # of a batch, as it comes

    @property
    def _problem(self) -> Problem:
        if self._seen is None:
            raise InputError("The trainer has seen no data yet. Call fit() or evaluate().")
        return self._seen

    def train_step(self, *args: Any) -> Any:
        return backend.train_step_on(self, super().train_step, lambda batch: self._attacked(batch, True), *args)

    def test_step(self, *args: Any) -> Any:
        return backend.train_step_on(self, super().test_step, lambda batch: self._attacked(batch, False), *args)

    def _attacked(self, batch: Any, training: bool) -> Any:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
        (x, numbers, free), problem, labels = perturbations.unannotated(x), self._problem, self._labels(y)
        x0, other_inputs = problem.split(x)
        x0 = ops.cast(x0, "float32")
        first, share = backend.native.place_in_batch(ops.shape(x0)[0])
        places = ops.arange(1, ops.shape(x0)[0] + 1, dtype="int32")
        keys = random.fold(first + places, int(random.keys(self.seed, np.arange(1))[0]))
        with backend.fast_kernels():
            clean = problem.logits(x0, other_inputs)
        real = problem.real_features(x0, other_inputs) if problem.padding else None
        region = self._region.only(free).only(real).only(ops.not_equal(x0, GAP) if problem.inputs.has_gaps else None)
        inner = InnerAttack(problem, region, x0, other_inputs, labels, clean, keys)
        ramped = ops.minimum(self._schedule.progress(self.optimizer.iterations) / max(self.warmup, 1e-9), 1.0)
        if self._program is not None:
            attacked, ramped = x0, certified.ramp(ramped)
            radius = region.radius * (self.overshoot * ramped if training else 1.0)
        elif training:
            scale = self.overshoot * ramped
            keys = random.fold(keys, self.optimizer.iterations)
            region = dataclasses.replace(region, threat=self.threat.for_training()).scaled(scale)
            inner = dataclasses.replace(inner, region=region, keys=keys)
            attacked = self._perturb(inner, numbers)
        else:
            attacked = inner.worst(_VALIDATION_STEPS, 2.5 / _VALIDATION_STEPS, _VALIDATION_STEPS)
        if not training or problem.padding:  # validation gives a figure, so its points keep to the threat's levels
            attacked = inner.region.snap(attacked, x0)
        correct = self._is_right(clean, labels)
        if training and self._lift:
            self._lift.update(labels[self._clean_rows], correct[self._clean_rows])
            lifted = self._lift.weights(labels)
            weights = lifted if weights is None else tree.map_structure(lambda w: _times(w, lifted), weights)
        inputs = {
            _ATTACKED: problem.join(attacked, other_inputs),
            "clean": problem.join(x0, other_inputs),
            "correct": correct,
            "share": ops.convert_to_tensor(share),
        }
        if self._program is not None:
            inputs |= {"labels": labels, "radius": ops.convert_to_tensor(radius), "ramped": ramped}
        return keras.utils.pack_x_y_sample_weight(inputs, y, weights)

    def _perturb(self, inner: InnerAttack, rows: Tensor | None) -> Tensor:
        if self._perturbations is not None and (rows is not None or self._perturbations.known is not None):
            return self._perturbations.ascend(inner, rows, self.method == "trades")
        if self.method == "trades":
            return inner.ascend(inner.close_start(), self.steps, self._size, against_clean=True)
        return inner.partly_clean(inner.worst(self.steps, self._size))

    def _labels(self, y: Any) -> Tensor:
        return self._problem.objective.checked_tensor(self._problem.objective.labels_of_head(y))

    def _is_right(self, logits: Tensor, labels: Tensor) -> Tensor:
        """1 or 0, and NaN where the logits are: those have an argmax too, which is no prediction."""
        objective = self._problem.objective
        right = 1 - ops.reshape(ops.cast(objective.fails(objective.decision(logits), labels), "float32"), (-1,))
        return ops.where(ops.isfinite(rows.total(ops.expand_dims(logits, -1))), right, np.nan)

    def call(self, x: Any, training: bool = False) -> Any:
        if not (isinstance(x, dict) and _ATTACKED in x):
            return as_fit(self.model, perturbations.unannotated(x)[0], training)
        outputs, logits = self._problem.forward(x[_ATTACKED], training and self._program is None)
        passes = {_ATTACKED: outputs, "logits": logits}
        if self._program is not None:
            ball: Any = self._region.with_arrays({**self._region.arrays, "radius": x["radius"]})
            ramped = x["ramped"] if training else None
            x0, other_inputs = self._problem.split(x["clean"])
            passes |= certified.bounded(self._program, ball, x0, other_inputs, x["labels"], ramped)._asdict()
        if self.method == "trades":
            passes["clean"], passes["clean_logits"] = self._problem.forward(x["clean"], training)
        return passes

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        if not (isinstance(y_pred, dict) and _ATTACKED in y_pred):  # Keras is building the loss
            return super().compute_loss(x, y, y_pred, sample_weight, training) if self.loss else ops.zeros(())
        objective, trades = self._problem.objective, self.method == "trades"
        weights = None if sample_weight is None else objective.labels_of_head(sample_weight)
        if self.loss:
            loss = super().compute_loss(
                x["clean"], y, y_pred["clean" if trades else _ATTACKED], sample_weight, training
            )
            loss *= backend.native.replicas()  # Keras has divided by it
        else:
            if self._program is not None:
                loss = _mean(objective.bounded_loss(y_pred["margins"]), weights) + y_pred["penalty"]
            else:
                logits = y_pred["clean_logits" if trades else "logits"]
                loss = _mean(objective.training_loss(logits, objective.labels_of_head(y)), weights)
            loss += sum(ops.sum(ops.cast(penalty, "float32")) for penalty in self.losses)
        if trades:
            loss += self.beta * _mean(objective.divergence(y_pred["clean_logits"], y_pred["logits"]), weights)
        # The replicas' gradients are added, and the last batch may be split unevenly.
        return loss * x["share"]

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        if isinstance(y_pred, dict) and _ATTACKED in y_pred:
            holds = self._is_right(y_pred["logits"], self._labels(y))
            if self._program is not None:
                holds *= ops.cast(ops.all(y_pred["margins"] > 0, axis=1), "float32")
            self._clean_accuracy.update_state(x["correct"])
            self._adversarial_accuracy.update_state(x["correct"] * holds)
            if self._by_class:
                self._by_class.metric.update_state(self._labels(y), x["correct"], x["correct"] * holds)
            x, y_pred = x["clean"], y_pred[_ATTACKED]
        return super().compute_metrics(x, y, y_pred, sample_weight)


def _times(weights: Tensor, factors: Tensor) -> Tensor:
    weights = ops.cast(weights, "float32")
    return weights * rows.per_row(factors, weights)


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    total = ops.sum(values if weights is None else values * ops.reshape(ops.cast(weights, "float32"), (-1,)))
    return total / ops.cast(ops.maximum(ops.shape(values)[0], 1), "float32")  # a replica may get no row
