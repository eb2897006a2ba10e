"""One batch of adversarial training, as it is traced: the attack, the loss and the metrics."""

import dataclasses
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops, tree

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.backend.calling import as_fit
from kerascov._src.core import random, rows
from kerascov._src.core.errors import InputError, warn
from kerascov._src.problem.checks import Trainer
from kerascov._src.problem.inputs import GAP
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.base import Region, ThreatModel
from kerascov._src.problem.threats.lp import LpBall
from kerascov._src.search.certification.boxes import Boxes
from kerascov._src.search.certification.linear import interval_margins
from kerascov._src.search.certification.steps import VALUES, Program, Relu
from kerascov._src.train.balance import ClassLift
from kerascov._src.train.inner import InnerAttack, PerturbationCache, unannotated

_RATE_WARMUP = 0.1
_UPDATES_IF_UNKNOWN = 1500
_MOST_COUNTED_STEPS = 20_000


class RateSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """A linear rise and a cosine fall. `fit` sets its span before the step is traced."""

    def __init__(self, peak: float = 2e-3) -> None:
        self.peak, self.first = peak, 0
        self.updates: int | None = None

    def progress(self, iterations: Tensor) -> Tensor:
        """From 0 to 1 over the run."""
        done = ops.cast(iterations, "float32") - self.first + 0.5
        return ops.clip(done / (self.updates or _UPDATES_IF_UNKNOWN), 0.0, 1.0)

    def __call__(self, step: Tensor) -> Tensor:
        progress = self.progress(step)
        falling = (1 + ops.cos(math.pi * (progress - _RATE_WARMUP) / (1 - _RATE_WARMUP))) / 2
        # With no end in sight the rate must not reach 0.
        falling = falling if self.updates else ops.maximum(falling, 0.25)
        return self.peak * ops.where(progress < _RATE_WARMUP, progress / _RATE_WARMUP, falling)

    def get_config(self) -> dict[str, Any]:
        return {"peak": self.peak}


def steps_of(x: Any, steps_per_epoch: int | None) -> int | None:
    """The length of a dataset that does not know it, which the schedule needs."""
    if steps_per_epoch is None and hasattr(x, "cardinality") and int(x.cardinality()) == -2:
        if (steps := sum(1 for _ in x.take(_MOST_COUNTED_STEPS))) < _MOST_COUNTED_STEPS:
            return steps
        warn("The dataset may be endless, so the schedule has no length to fit. Pass steps_per_epoch.")
    return None


class Span(keras.callbacks.Callback):
    """Fits the schedule to the run, from its first epoch, which is not 0 when it resumes."""

    def __init__(self, schedule: RateSchedule, steps: int | None) -> None:
        super().__init__()
        self._schedule, self._steps, self._set = schedule, steps, False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if not self._set:
            steps, self._set = self.params["steps"] or self._steps, True
            self._schedule.updates = steps and steps * self.params["epochs"]
            self._schedule.first = int(self.model.optimizer.iterations.numpy()) - epoch * (steps or 0)


GRADIENT_NORM = 10.0
_BEND = 0.25  # the share of the ramp that is a fourth power. The rest is straight.
_GROWTH_WEIGHT, _GROWTH_ALLOWED = 0.5, 2.0


class Bounded(NamedTuple):
    margins: Tensor
    penalty: Tensor


def _ramp(progress: Tensor) -> Tensor:
    """From 0 to 1. It starts very slowly, since the boxes of an ordinary model are huge even at a small budget."""
    slope = 1 / (1 - 0.75 * _BEND)
    bent = slope * _BEND / 4 * (progress / _BEND) ** 4
    return ops.where(progress < _BEND, bent, 1 - slope * (1 - progress))


def _bounded(
    program: Program, ball: LpBall, x0: Tensor, other_inputs: list[Tensor], labels: Tensor, ramped: Tensor | None
) -> Bounded:
    """`ramped` is how far the budget has risen, or None outside training."""
    x0 = ops.cast(x0, "float32")
    if ramped is not None:
        program = program.in_training(x0, other_inputs)
    boxes = Boxes(program, ball, x0, other_inputs, estimates=ramped is not None)
    margins = interval_margins(boxes, program.problem.objective.conditions(labels))
    inner = [node.sources[0] for node in program.nodes.values() if isinstance(node.step, Relu)]
    if ramped is None or not inner:
        return Bounded(margins, ops.zeros(()))
    # While the budget rises, boxes that grow from layer to layer are penalised.
    first, *later = (ops.mean(boxes[i].radius) + 1e-12 for i in (VALUES, *inner))
    growth = sum(ops.relu(1 - _GROWTH_ALLOWED * first / one) for one in later) / len(later)
    return Bounded(margins, _GROWTH_WEIGHT * (1 - ramped) * growth)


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
    _schedule: RateSchedule
    _region: Region
    _seen: Problem | None
    _program: Program | None
    _perturbations: PerturbationCache | None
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
        given, (x, _, free), problem, labels = x, unannotated(x), self._problem, self._labels(y)
        x0, other_inputs = problem.split(x)
        x0 = ops.cast(x0, "float32")
        first, share = backend.native.place_in_batch(ops.shape(x0)[0])
        places = ops.arange(1, ops.shape(x0)[0] + 1, dtype="int32")
        keys = random.fold(first + places, int(random.keys(self.seed, np.arange(1))[0]))
        with backend.fast_kernels():
            clean = problem.logits(x0, other_inputs)
        real = problem.real_features(x0, other_inputs) if problem.padding else None
        filled = ops.not_equal(x0, GAP) if problem.inputs.has_gaps else None
        region = self._region.only(free).only(real).only(filled)
        if (chosen := self.threat.attacked_classes(problem.classes)) is not None:
            region = region.only(rows.per_row(ops.take(chosen.astype("float32"), labels), x0))
        inner = InnerAttack(problem, region, x0, other_inputs, labels, clean, keys)
        ramped = ops.minimum(self._schedule.progress(self.optimizer.iterations) / max(self.warmup, 1e-9), 1.0)
        if self._program is not None:
            attacked, ramped = x0, _ramp(ramped)
            radius = region.radius * (self.overshoot * ramped if training else 1.0)
        elif training:
            region = dataclasses.replace(region, threat=problem.settled(self.threat.for_training()))
            inner = dataclasses.replace(inner, region=region, keys=random.fold(keys, self.optimizer.iterations))
            attacked = self._trained_on(inner, given, ramped, lambda other: other.only(real).only(filled))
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

    def _trained_on(self, inner: InnerAttack, given: Any, ramped: Tensor, confined: Callable[[Any], Any]) -> Tensor:
        """`given` is the batch as it came. `confined` holds its padding and empty cells still in another region."""
        return self._perturb(inner.within(inner.region, self.overshoot * ramped), unannotated(given)[1])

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
            return as_fit(self.model, unannotated(x)[0], training)
        outputs, logits = self._problem.forward(x[_ATTACKED], training and self._program is None)
        passes = {_ATTACKED: outputs, "logits": logits}
        if self._program is not None:
            ball: Any = self._region.with_arrays({**self._region.arrays, "radius": x["radius"]})
            ramped = x["ramped"] if training else None
            x0, other_inputs = self._problem.split(x["clean"])
            other_inputs = self._problem.inputs.models_own(other_inputs)
            passes |= _bounded(self._program, ball, x0, other_inputs, x["labels"], ramped)._asdict()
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
