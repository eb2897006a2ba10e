"""The data of a call to `harden`: read, checked against the model and the threat, and weighted."""

from typing import Any, NamedTuple

import numpy as np

from kerascov._src.core.context import RunContext
from kerascov._src.core.cost import Cost
from kerascov._src.core.errors import InputError
from kerascov._src.problem import data
from kerascov._src.problem.data import Batch
from kerascov._src.problem.frames import in_order_for, in_order_of
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.source import Source
from kerascov._src.problem.threats.base import ThreatModel
from kerascov._src.train import balance, stream
from kerascov._src.train.adversarial import mask_rows
from kerascov._src.train.retraining import TrainingRows
from kerascov._src.train.round_metrics import sampled_rows

_LOOKED_AT = 5000


class Prepared(NamedTuple):
    problem: Problem  # that of the given model
    train: Batch
    total: int  # training inputs, of which `train` may be only a part
    rows: TrainingRows
    validation: Batch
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
    (x, y), (x_val, y_val) = data.unpack(train), data.unpack(validation)
    weights = train[2] if isinstance(train, tuple) and len(train) == 3 else data.is_stream(x) or None
    problem = Problem(model, Source(model, x, y, threat.encoding, weights), None, threat)
    objective, mask = problem.objective, problem.mask
    x_val = x_val if threat.encoding else in_order_for(problem.model, x, x_val)
    # A mask may have a row for each input, which only rows that keep their places can be matched with.
    held, total = stream.held("data", problem.source, run.seed, mask is not None)
    held_out = problem.read(x_val, in_order_of(y, y_val))
    judged = stream.held("validation_data", held_out, run.seed, mask is not None)[0]
    if mask is not None:
        for source in (problem.source, held_out):
            source.check_joinable("mask=")
        mask = mask[mask_rows(len(mask), held.size, judged.size)[0]]
    held, judged = problem.checked(held).renumbered(), problem.checked(judged, held.size).renumbered()
    by_class = None if class_weight is None else balance.stated_weights(class_weight, held.y, problem.classes)
    stated = [one for one in (by_class, held.weights) if one is not None]
    learnt: tuple[np.ndarray, ...] = ()
    if problem.classes:
        some = held.take(sampled_rows(held.y, _LOOKED_AT, run.seed))
        logits = problem.predict_logits(some.x)
        run.spend(Cost(some.size))
        learnt = ~objective.failed(objective.decision(logits), some.y), some.y
        if not stated:
            by_class = balance.implied_weights(logits, some.y, np.bincount(held.y, minlength=problem.classes))
    weights = stream.row_weights(held.y, held.weights, by_class)
    if weights is not None and not weights.any():
        raise InputError("Every training input has the weight 0. Check class_weight and the sample weights.")
    rest = stream.Stream(problem.source, total, objective, by_class, weights, run.seed) if held.size < total else None
    rows = TrainingRows(held.x, held.y, weights, mask, rest)
    return Prepared(problem, held, total, rows, judged, by_class, stated, learnt)
