"""A short trial on clean inputs, which finds a learning rate that does not wipe out what a model has learnt."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from kerascov._src import backend
from kerascov._src.core.context import RunContext
from kerascov._src.core.cost import Cost
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.base import check_threat
from kerascov._src.train.preparation import Prepared
from kerascov._src.train.retraining import Retrainer, RoundDataset
from kerascov._src.train.schedule import Schedule

_RATES, _FALL = 5, 5.0
_LIVE_RATES = 2  # below these, batch normalisation is frozen too
_SHARE_OF_UPDATES, _UPDATES = 0.04, (10, 200)
_SHARE_OF_TIME = 0.2
_TOLERATED = 0.02
_JUDGED_INPUTS = 500


class FineTuning(NamedTuple):
    learning_rate: float
    frozen_batch_norm: bool = False


def batch_norms(model: Any) -> list[Any]:
    """Those that training would change, or none if they are all that it would."""
    layers = backend.layers_of(model)
    norms = [layer for layer in layers if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable]
    return norms if sum(len(one.trainable_weights) for one in norms) < len(model.trainable_weights) else []


@contextlib.contextmanager
def frozen(layers: list[Any]) -> Iterator[None]:
    flags = [(weight, weight.trainable) for layer in layers for weight in layer.weights]
    for layer in layers:
        layer.trainable = False
    try:
        yield
    finally:
        for layer in layers:
            layer.trainable = True
        for weight, flag in flags:
            weight.trainable = flag


def safe_fine_tuning(problem: Problem, given: Prepared, updates: float, batch_size: int, run: RunContext) -> FineTuning:
    """The highest rate that leaves clean accuracy on the validation data as it was. The model's weights return.

    A run of more `updates` has more time to win back what a high rate costs at first, so its trial is longer too.
    """
    length = int(np.clip(_SHARE_OF_UPDATES * updates, *_UPDATES))
    batches = RoundDataset(given.rows, length, batch_size, "append", run.seed)
    rows = np.random.default_rng(run.seed).permutation(given.validation.size)[:_JUDGED_INPUTS]
    judged = given.validation.take(rows)
    weights = np.ones(len(rows)) if given.class_weights is None else given.class_weights[judged.y] + 1e-12
    network, threat, norms = problem.model, check_threat(problem.threat), batch_norms(problem.model)
    start, shares = network.get_weights(), weights / weights.sum()

    def right() -> np.ndarray:
        logits = problem.unchecked_logits(judged.x)
        run.spend(Cost(judged.size))
        fails, finite = problem.objective.verdict(problem.objective.decision(logits), judged.y)
        return 1.0 * (finite & ~fails)

    before, trainer = right(), None
    with contextlib.ExitStack() as stack:
        for rung in range(_RATES):
            choice = FineTuning(threat.training_rate / _FALL**rung, bool(norms) and rung >= _LIVE_RATES)
            if rung == _RATES - 1 or run.cost.seconds >= _SHARE_OF_TIME * run.limit:
                break
            if norms and rung == _LIVE_RATES:
                stack.enter_context(frozen(norms))
                trainer = None
            trainer = trainer or Retrainer(problem.spec, threat, batches, 1, keras.optimizers.Adam(), run.seed)
            try:
                _train(trainer, Schedule(choice.learning_rate), run)
                lost = shares * (before - right())
            finally:
                network.set_weights(start)
            if lost.sum() <= _TOLERATED + np.linalg.norm(lost):  # the norm is the sum's standard error
                break
    return choice


def _train(trainer: Retrainer, schedule: Schedule, run: RunContext) -> None:
    schedule.updates = len(trainer.batches)
    for variable in trainer.optimizer.variables:
        variable.assign(np.zeros(variable.shape))
    for step in range(schedule.updates):
        trainer.optimizer.learning_rate = float(schedule(step))
        keras.Model.train_on_batch(trainer, *trainer.batches[step])
        run.spend(trainer.update_cost)
