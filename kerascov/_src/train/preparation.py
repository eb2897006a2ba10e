"""What precedes the rounds of `harden`: reading and weighting the data, and finding a safe learning rate."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import tree
from scipy import special

from kerascov._src import backend
from kerascov._src.core.context import Cost, RunContext
from kerascov._src.core.errors import InputError, warn
from kerascov._src.problem import data
from kerascov._src.problem.data import Batch
from kerascov._src.problem.frames import in_order_for, in_order_of
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.source import Source
from kerascov._src.problem.threats.base import ThreatModel, check_threat, mask_by_input
from kerascov._src.train import balance, retraining
from kerascov._src.train.adversarial import mask_rows
from kerascov._src.train.judging import HeldOut, sampled_rows
from kerascov._src.train.repair import Repair
from kerascov._src.train.retraining import Retrainer, RoundDataset, TrainingRows
from kerascov._src.train.step import RateSchedule

MADE_UP = "The figures count made-up anomalies"
_LOOKED_AT = 5000
_HARDEST_SHARE, _HARDEST_WEIGHT = 0.1, 3.0


class Prepared(NamedTuple):
    problem: Problem  # that of the given model
    train: Batch
    total: int  # training inputs, of which `train` may be only a part
    rows: TrainingRows
    validation: HeldOut
    test: HeldOut | None
    class_weights: np.ndarray | None
    stated_weights: list[np.ndarray]  # of classes and of inputs, as far as the caller gave them
    learnt: tuple[np.ndarray, ...]  # for a classifier, (which of some training inputs it gets right, their labels)


def prepared(repair: Repair, train: Any, validation: Any, test: Any, class_weight: Any, run: RunContext) -> Prepared:
    model, threat = repair.model, repair.first
    if validation is None:
        raise InputError(
            "harden needs validation_data=(x_val, y_val), apart from the training data, to judge rounds on."
        )
    x, y = data.unpack(train)
    weights = train[2] if isinstance(train, tuple) and len(train) == 3 else data.is_stream(x) or None
    problem = Problem(model, Source(model, x, y, threat.encoding, weights), None, threat)
    objective, mask = problem.objective, problem.mask
    _check_together(repair.threats, problem)
    # A mask may have a row for each input, which only rows that keep their places can be matched with.
    held, total = retraining.held("data", problem.source, run.seed, mask is not None, objective.usual_label)
    parts = {}
    for name, part in (("validation_data", validation), ("test_data", test))[: 1 if test is None else 2]:
        own_x, own_y = data.unpack(part)
        source = problem.read(
            own_x if threat.encoding else in_order_for(problem.model, x, own_x), in_order_of(y, own_y)
        )
        parts[name] = retraining.held(name, source, run.seed, mask is not None, objective.usual_label)[0]
        for one in () if mask is None else (problem.source, source):
            one.check_joinable("mask=")
    sizes = [held.size, *(one.size for one in parts.values())]
    mask = None if mask is None else mask[mask_rows(len(mask), *sizes)[0]]
    held = problem.checked(held).renumbered()
    held_out: list[Any] = [
        HeldOut(problem.checked(one, sum(sizes[: at + 1])).renumbered(), one.y) for at, one in enumerate(parts.values())
    ]
    tested = None if test is None else _unseen(held_out[1], held, held_out[0].rows)
    if mask is None and held.size == total:
        held = _completed(problem, HeldOut(held, None), "training", run).rows
        total, held_out[0] = held.size, _completed(problem, held_out[0], "validation", run)
        tested = tested and _completed(problem, tested, "test", run)
    for other in list(repair.threats.values())[1:]:
        problem.under(other).checked(held)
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
    if repair.weak and class_weight is None:
        by_class = balance.raised_weights(by_class, repair.weak, np.bincount(held.y, minlength=problem.classes))
    if repair.has_weak_part and held.size == total:
        held = held._replace(weights=_hardest_weigh_more(problem, held, run))
    weights = retraining.row_weights(held.y, held.weights, by_class)
    if weights is not None and not weights.any():
        raise InputError("Every training input has the weight 0. Check class_weight and the sample weights.")
    rest = (
        retraining.Stream(problem.source, total, objective, by_class, weights, run.seed) if held.size < total else None
    )
    rows = TrainingRows(held.x, held.y, weights, mask, rest)
    return Prepared(problem, held, total, rows, held_out[0], tested, by_class, stated, learnt)


def _completed(problem: Problem, part: HeldOut, name: str, run: RunContext) -> HeldOut:
    """With those of the objective's stand-ins that the given model gets right."""
    rng, rows = np.random.default_rng([run.seed, *name.encode()]), part.rows
    some = rows.take(rng.permutation(rows.size)[: max(rows.size // 4, 200)])
    values, other_inputs = problem.split(some.x)
    if (found := problem.objective.stand_ins(values, rows.y, rng)) is None:
        return part
    region = problem.region().only(some.free)
    values = keras.ops.convert_to_numpy(region.clip(*map(keras.ops.convert_to_tensor, (found[0], values))))
    made = some._replace(x=problem.join(values, other_inputs), y=np.full_like(some.y, found[1]))
    made = made.take(np.flatnonzero(problem.is_right(made)))
    run.spend(Cost(some.size))
    if not made.size:
        raise InputError(f"The {name} data has no anomaly, and the model sees none that is made up. Give real ones.")
    if part.given is not None:
        problem.doubt(f"{MADE_UP} in the {name} data, which has none. Check the result on real ones.")
    rows = data.concatenate([rows, made]).renumbered()
    return HeldOut(rows, rows.y)


def overlap(train: Any, validation: Any) -> np.ndarray:
    """Which validation inputs equal a training input. None do if the training inputs repeat as often themselves."""

    def hashes(x: Any) -> list[int]:
        arrays = tree.flatten(x)
        return [
            hash(tuple(a[i].tobytes() if a.dtype != object else str(a[i]) for a in arrays))
            for i in range(len(arrays[0]))
        ]

    seen, counts = np.unique(hashes(train), return_counts=True)
    shared, repeating = np.isin(hashes(validation), seen), counts[counts > 1].sum() / counts.sum()
    return shared & (special.bdtrc(shared.sum() - 1, len(shared), repeating) < 0.001)


def _unseen(test: HeldOut, *others: Batch) -> HeldOut:
    seen = np.any([overlap(one.x, test.rows.x) for one in others], axis=0)
    if seen.all():
        raise InputError("All of the test data is in the training or the validation data. Give other test data.")
    if seen.any():
        warn(f"{seen.sum():,} test inputs are in the training or the validation data too, so they are left out.")
    return HeldOut(test.rows.take(rows := np.flatnonzero(~seen)).renumbered(), data.take(test.given, rows))


def _check_together(threats: dict[str, ThreatModel], problem: Problem) -> None:
    for name, threat in threats.items() if len(threats) > 1 else ():
        if threat.encoding or mask_by_input(threat, problem.shape) is not None:
            raise InputError(
                f"The threat {name!r} reads the inputs in its own way, so it cannot share a run with others. Harden "
                "against it alone, and then harden the result against the rest."
            )


def _hardest_weigh_more(problem: Problem, train: Batch, run: RunContext) -> np.ndarray:
    """A weak slice holds more than its share of the highest losses (Liu et al., "Just Train Twice")."""
    losses = np.concatenate(
        [
            keras.ops.convert_to_numpy(problem.objective.loss(problem.usual_outputs(one.x), one.y))
            for one in train.split()
        ]
    )
    run.spend(Cost(train.size))
    hardest = np.where(losses > np.quantile(losses, 1 - _HARDEST_SHARE), _HARDEST_WEIGHT, 1.0)
    return hardest if train.weights is None else hardest * train.weights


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


def safe_fine_tuning(
    problem: Problem, given: Prepared, usual: float, updates: float, batch_size: int, run: RunContext
) -> tuple[FineTuning, float]:
    """(the highest rate up to the `usual` that keeps clean accuracy, the seconds of an update). The weights return.

    A run of more `updates` has more time to win back what a high rate costs at first, so its trial is longer too.
    """
    length = int(np.clip(_SHARE_OF_UPDATES * updates, *_UPDATES))
    batches = RoundDataset(given.rows, length, batch_size, "append", run.seed)
    rows = np.random.default_rng(run.seed).permutation(given.validation.rows.size)[:_JUDGED_INPUTS]
    judged = given.validation.rows.take(rows)
    weights = np.ones(len(rows)) if given.class_weights is None else given.class_weights[judged.y] + 1e-12
    network, threat, norms = problem.model, check_threat(problem.threat), batch_norms(problem.model)
    start, shares = network.get_weights(), weights / weights.sum()

    def right() -> np.ndarray:
        logits = problem.unchecked_logits(judged.x)
        run.spend(Cost(judged.size))
        fails, finite = problem.objective.verdict(problem.objective.decision(logits), judged.y)
        return 1.0 * (finite & ~fails)

    before, trainer, pace = right(), None, 0.0
    with contextlib.ExitStack() as stack:
        for rung in range(_RATES):
            choice = FineTuning(usual / _FALL**rung, bool(norms) and rung >= _LIVE_RATES)
            if rung == _RATES - 1 or run.cost.seconds >= _SHARE_OF_TIME * run.limit:
                break
            if norms and rung == _LIVE_RATES:
                stack.enter_context(frozen(norms))
                trainer = None
            trainer = trainer or Retrainer(problem.spec, [threat], batches, 1, keras.optimizers.Adam(), run.seed)
            try:
                pace = _train(trainer, RateSchedule(choice.learning_rate), run)
                lost = shares * (before - right())
            finally:
                network.set_weights(start)
            if lost.sum() <= _TOLERATED + np.linalg.norm(lost):  # the norm is the sum's standard error
                break
    return choice, pace


def _train(trainer: Retrainer, schedule: RateSchedule, run: RunContext) -> float:
    """Gives the seconds of an update."""
    schedule.updates, ends = len(trainer.batches), []
    for variable in trainer.optimizer.variables:
        variable.assign(np.zeros(variable.shape))
    for step in range(schedule.updates):
        trainer.optimizer.learning_rate = float(schedule(step))
        keras.Model.train_on_batch(trainer, *trainer.batches[step])
        run.spend(trainer.update_cost)
        ends.append(run.seconds)
    return float(np.median(np.diff(ends)))
