"""The data of a call to `harden`: read, checked against the model and the threat, and weighted."""

from typing import Any, NamedTuple

import numpy as np

from kerascov._src.core.context import RunContext
from kerascov._src.core.cost import Cost
from kerascov._src.core.errors import InputError
from kerascov._src.problem import data
from kerascov._src.problem.bound import BoundModel
from kerascov._src.problem.checks import keras_model
from kerascov._src.problem.frames import in_order_for, in_order_of
from kerascov._src.problem.objective import Objective
from kerascov._src.problem.threats.base import ThreatModel
from kerascov._src.problem.threats.limits import free_features, mask_rows
from kerascov._src.problem.threats.lp import for_inputs, mask_by_input
from kerascov._src.train import balance, source
from kerascov._src.train.retraining import TrainingRows
from kerascov._src.train.round_metrics import sampled_rows

_LOOKED_AT = 5000


class Prepared(NamedTuple):
    train: data.Batch
    total: int  # training inputs, of which `train` may be only a part
    rows: TrainingRows
    validation: data.Batch
    of_training: ThreatModel  # the threat for those rows, which differs if its mask has a row for each input
    of_validation: ThreatModel
    objective: Objective
    class_weights: np.ndarray | None
    stated_weights: list[np.ndarray]  # of classes and of inputs, as far as the caller gave them
    learnt: tuple[np.ndarray, ...]  # for a classifier, (which of some training inputs it gets right, their labels)


def prepared(
    model: Any, train: Any, validation: Any, threat: ThreatModel, class_weight: Any, run: RunContext
) -> Prepared:
    if validation is None:
        raise InputError(
            "harden needs validation_data=(x_val, y_val), apart from the training data, to judge rounds on."
        )
    x_val, y_val = data.unpack(validation)
    x_val = x_val if threat.encoding else in_order_for(keras_model(model), data.unpack(train)[0], x_val)
    # A mask may have a row for each input, which only rows that keep their places can be matched with.
    whole = threat.mask is not None and threat.mask.ndim > 1
    training = source.read("data", model, train, run.seed, whole)
    parts = [
        training.held,
        source.read("validation_data", model, (x_val, in_order_of(data.unpack(train)[1], y_val)), run.seed, whole).held,
    ]
    bound = BoundModel(model, parts[0].x)
    mask, objective = mask_by_input(threat, bound.shape), bound.objective
    spans = [slice(None)] * 2 if mask is None else mask_rows(len(mask), *(part.size for part in parts))
    threats = [for_inputs(threat, bound.shape, span) for span in spans]
    for part, own in zip(parts, threats, strict=True):
        free_features(bound, own, part)
    held, validation = (part._replace(y=objective.labels(part.y)) for part in parts)

    by_class = None if class_weight is None else balance.stated_weights(class_weight, held.y, bound.classes)
    stated = [one for one in (by_class, training.weights) if one is not None]
    learnt: tuple[np.ndarray, ...] = ()
    if bound.classes:
        x, y = data.take(held[:2], sampled_rows(held.y, bound.classes, _LOOKED_AT, run.seed))
        logits = bound.predict_logits(x)
        run.spend(Cost(len(y)))
        learnt = ~objective.failed(objective.decision(logits), y), y
        if not stated:
            by_class = balance.implied_weights(logits, y, np.bincount(held.y, minlength=bound.classes))
    weights = source.row_weights(held.y, training.weights, by_class)
    if weights is not None and not weights.any():
        raise InputError("Every training input has the weight 0. Check class_weight and the sample weights.")
    stream = source.Stream(training, objective, by_class, weights, run.seed) if training.streamed else None
    rows = TrainingRows(held.x, held.y, weights, None if mask is None else mask[spans[0]], stream)
    return Prepared(held, training.total, rows, validation, threats[0], threats[1], objective, by_class, stated, learnt)
