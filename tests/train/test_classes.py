"""Hardening keeps every class, suits a pretrained model, and streams."""

from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers
from scipy import optimize, stats

import kerascov as kc
from kerascov._src.core.context import RunContext
from kerascov._src.core.statistics import gmean, in_turns
from kerascov._src.train import balance, preparation, retraining, rounds
from kerascov._src.train.checkpoint import Checkpoint
from kerascov._src.train.preparation import prepared
from kerascov._src.train.repair import repair_of
from kerascov._src.train.retraining import RoundDataset
from tests import gallery

RNG = np.random.default_rng(0)
Y = (RNG.random(4000) < 0.05).astype(int)
X = (RNG.normal(size=(4000, 2)) + np.outer(Y, [2.0, 0.6])).astype("float32")
TRAIN, VALIDATION = (X[:2000], Y[:2000]), (X[2000:], Y[2000:])
THREAT = kc.Threat(0.5, bounds=(-np.inf, np.inf))
BRIEF = {"rounds": 1, "seeds": 50, "cases": 10, "verbose": False}
pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::kerascov.KerascovWarning")]


def logistic(weight):
    """The exact optimum for these class weights."""

    def loss(p):
        return np.where(Y[:2000], weight, 1) @ np.logaddexp(0, (1 - 2 * Y[:2000]) * (X[:2000] @ p[:2] + p[2])) / 2000

    best, model = optimize.minimize(loss, np.zeros(3)).x, gallery.sequential((2,), layers.Dense(1, "sigmoid"))
    model.set_weights([best[:2, None], best[2:]])
    return model


def by_class(model, eps=0.0):
    kernel, bias = model.get_weights()
    margins = (2 * Y[2000:] - 1) * (X[2000:] @ kernel + bias)[:, 0] - eps * np.abs(kernel).sum()
    return [np.mean(margins[Y[2000:] == c] > 0) for c in (0, 1)]


@pytest.mark.numerical
def test_an_evaluation_has_balanced_figures_and_keeps_failures_of_each_class():
    model, order = logistic(1), np.argsort(Y[2000:], kind="stable")
    result = kc.evaluate(model, gallery.dataset(X[2000:][order], Y[2000:][order]), None, THREAT, "quick", keep=10)
    clean, robust = by_class(model), by_class(model, 0.5)
    assert result.metrics["balanced_accuracy"] == pytest.approx((np.mean(clean), np.mean(robust)))
    assert result.metrics["worst_class_accuracy"] == pytest.approx((clean[1], robust[1]))
    assert np.bincount(result.y).tolist() == [5, 5] and not result.robust[result.indices].any()
    np.testing.assert_array_equal(result.x0, X[2000:][order][result.indices])


def test_classes_take_turns_and_giving_one_up_does_not_pay():
    assert in_turns(np.array([0, 0, 0, 2, 1, 2])).tolist() == [0, 3, 4, 1, 5, 2]
    counts = np.array([980, 20, 0])
    assert gmean(np.array([980, 0, 0]), counts) < gmean(np.array([294, 6, 0]), counts) == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize("weight", [1, 5, 15])
def test_the_class_weights_of_a_trained_model_are_recovered(weight):
    kernel, bias = logistic(weight).get_weights()
    found = balance.implied_weights((X[:2000] @ kernel + bias) * [0, 1], Y[:2000], np.bincount(Y[:2000]))
    assert found is None if weight == 1 else found == pytest.approx([1, weight], rel=0.05)


def test_a_class_has_fallen_only_beyond_doubt():
    def fallen(inputs, lost):
        return balance.fallen_classes(np.ones(inputs, bool), np.arange(inputs) >= lost, np.zeros(inputs, int), 0.1)

    for inputs in (3, 10, 50, 1000):
        for lost in range(min(inputs, 130)):
            assert bool(fallen(inputs, lost)) == (stats.binom.sf(lost - 1, inputs, 0.1) < 0.1 - 1e-9)


@pytest.mark.numerical
@pytest.mark.parametrize("weight", [1, 15])
def test_a_rare_class_keeps_its_recall(weight):
    model = logistic(weight)
    done = kc.harden(model, TRAIN, VALIDATION, THREAT, **BRIEF, updates=300, optimizer=keras.optimizers.Adam(0.01))
    last = done.history[1]
    assert last.admissible and last.per_class[1][0] > by_class(model)[1] - 0.1
    assert [pair[0] for pair in done.history[done.best_round].per_class.values()] == by_class(done.model)
    assert last.attacked == 500 and last.worst_class == np.argmin([pair[0] for pair in last.per_class.values()])
    exact = by_class(done.model, 0.5)
    assert done.robust_accuracy == pytest.approx(np.average(exact, weights=np.bincount(Y[2000:])), abs=0.04)
    assert done.history[done.best_round].per_class[1][1] == pytest.approx(exact[1])


def test_a_round_that_gives_up_a_class_is_not_returned_and_the_user_is_told():
    class Shift(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.model.set_weights([kernel, bias - 3])

    model = logistic(15)
    kernel, bias = model.get_weights()
    options = BRIEF | {"rounds": 2, "updates": 1, "optimizer": keras.optimizers.SGD(0.0)}
    log = keras.callbacks.History()
    with pytest.warns(kc.KerascovWarning, match=r"class '1' fell from 8\d.\d% to .*as it was.*max_class_drop"):
        done = kc.harden(model, TRAIN, VALIDATION, THREAT, callbacks=[Shift(), log], **options)
    assert done.history[2].robust_accuracy > done.history[0].robust_accuracy + 0.15
    assert (done.best_round, done.stop_reason, done.history[2].fallen_classes) == (0, "rounds", [1])
    assert log.history["val_clean_worst_class_accuracy"] == done.to_frame().clean_worst_class_accuracy[1:].tolist()


def batches_of(data, class_weight=None):
    given = prepared(repair_of(logistic(1), THREAT), data, VALIDATION, None, class_weight, RunContext())
    batches = RoundDataset(given.rows, 80, 50, "append", 0)
    return given, *(np.concatenate(part) for part in zip(*(batches[step] for step in range(80)), strict=True))


@pytest.mark.parametrize("form", ["held", "arrays", "dataset"])
def test_inputs_are_drawn_by_their_weights_whether_held_or_streamed(form, monkeypatch):
    monkeypatch.setattr(retraining, "MOST_VALUES", 10_000 if form == "held" else 1000)
    monkeypatch.setattr("kerascov._src.problem.data._MOST_ROWS_PER_CHUNK", 100)
    weights = np.arange(2000) % 2
    data = gallery.dataset(*TRAIN, weights) if form == "dataset" else (*TRAIN, weights)
    given, x, y = batches_of(data, {1: 10})
    assert (given.train.size, given.total) == (2000 if form == "held" else 500, 2000)
    assert set(x[:, 0]) <= set(X[1:2000:2, 0]) and len(set(x[:, 0])) > 900 and set(x[y == 1, 0]) <= set(X[Y == 1, 0])
    assert y.mean() == pytest.approx(np.average(Y[:2000], weights=weights * np.where(Y[:2000], 10, 1)), abs=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_weight": {2: 1}}, "from 0 to 1"),
        ({"class_weight": {0: 0, 1: 0}}, "weight 0"),
        ({"max_class_drop": 2}, "max_class_drop"),
    ],
)
def test_bad_weights_are_named(options, message):
    with pytest.raises(kc.InputError, match=message):
        kc.harden(logistic(1), TRAIN, VALIDATION, THREAT, **options)


@pytest.mark.numerical
@pytest.mark.slow_on_jax
def test_a_trial_spares_a_model_that_the_usual_rate_and_its_batch_norm_would_ruin(monkeypatch, tmp_path):
    """Its small weights are upset by one usual step, and its statistics are not those of the data. It is streamed."""
    monkeypatch.setattr(retraining, "MOST_VALUES", 2000)
    stack = layers.BatchNormalization(momentum=0.5, name="norm"), layers.Dense(2), layers.Rescaling(300.0)
    model, x = gallery.sequential((2,), *stack), np.random.default_rng(1).normal(1, 1, (2200, 2)).astype("float32")
    model.layers[1].set_weights([np.array([[0, 0.01], [0, 0]]), np.array([0.0, -0.015])])
    y, threat = (x[:, 0] > 1.5).astype(int), THREAT.with_eps(0.05)
    arguments = model, (x[:2000], y[:2000]), (x[2000:], y[2000:]), threat
    done = kc.harden(*arguments, **BRIEF, updates=10, checkpoint=tmp_path / "run.npz")
    assert done.history[1].clean_accuracy > 0.9 and done.learning_rate < 1e-4 and done.frozen_batch_norm
    assert done.model.get_layer("norm").trainable and len(done.model.trainable_weights) == 4
    assert Checkpoint.load(tmp_path / "run.npz").fine_tuning == (done.learning_rate, True)


@pytest.mark.numerical
def test_fit_lifts_a_class_that_comes_last_in_its_data(monkeypatch):
    monkeypatch.setattr("kerascov._src.problem.data._MOST_ROWS_PER_CHUNK", 500)
    order, recalls = np.argsort(Y[:2000], kind="stable"), []
    for lift in (False, True):
        trainer = kc.AdversarialTraining(model := logistic(15), THREAT, "fast", lift_classes=lift)
        trainer.compile(keras.optimizers.Adam(0.02))
        trainer.fit(X[order], Y[order], 100, 12, verbose=0)
        recalls.append(by_class(model)[1])
    assert recalls[0] < 0.3 and recalls[1] > 0.6


def test_batch_norm_is_not_frozen_if_nothing_else_would_train():
    norm, dense = layers.BatchNormalization(), layers.Dense(2)
    assert preparation.batch_norms(model := gallery.sequential((2,), norm, dense)) == [norm]
    dense.trainable = False
    assert preparation.batch_norms(model) == []


def test_a_version_2_checkpoint_opens():
    saved = Checkpoint.load(Path(__file__).with_name("checkpoint_v2.npz"))
    assert saved.fine_tuning == (2e-3, False) and saved.history[1].worst_class == 0
    assert saved.history[0].per_class[1][0] == pytest.approx(by_class(logistic(15))[1], abs=0.02)


def test_judging_keeps_to_a_share_of_a_round():
    assert [rounds.inputs_to_attack(examples) for examples in (2500, 150_000)] == [500, 1000]


@pytest.mark.numerical
def test_training_logs_the_worst_class_and_restores_no_majority_model():
    class Shift(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.model.set_weights([kernel, bias - 3 * epoch])

    model = logistic(15)
    (kernel, bias), robust = model.get_weights(), by_class(model, 0.5)
    trainer = kc.AdversarialTraining(model, THREAT)
    trainer.compile(keras.optimizers.SGD(0.0))
    logs = trainer.fit(*TRAIN, 500, 2, validation_data=VALIDATION, callbacks=[Shift()], verbose=0).history
    assert logs["val_adversarial_accuracy"][1] > logs["val_adversarial_accuracy"][0] + 0.15
    assert logs["val_adversarial_worst_class_accuracy"][0] == pytest.approx(min(robust))
    assert logs["val_adversarial_gmean"][0] == pytest.approx(stats.gmean(robust), abs=0.01)
    assert model.get_weights()[1] == bias


@pytest.mark.numerical
def test_checkpoints_hold_the_averages_and_training_goes_on_from_the_weights(tmp_path):
    def run(averaging, callback):
        trainer = kc.AdversarialTraining(model := logistic(1), THREAT, "fast", averaging=averaging)
        trainer.compile()
        trainer.fit(X[:400], Y[:400], 100, 2, shuffle=False, callbacks=[callback(trainer)], verbose=0)
        return model

    def noting(trainer):
        return keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(trainer.get_weights()[1]))

    ends = []
    run(0, noting)
    model = run(0.5, lambda _: keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras"))
    first, second = (keras.saving.load_model(tmp_path / f"{epoch}.keras").get_weights()[1] for epoch in (1, 2))
    start = logistic(1).get_weights()[1]
    assert start > first > ends[0] > second > ends[1] and second == model.get_weights()[1]


@pytest.mark.numerical
def test_a_dataset_whose_inputs_return_is_trained_on_as_arrays_are():
    def trained(*data, **options):
        stack = layers.Dense(8, "relu", name="hidden"), layers.Dense(2)
        keras.utils.set_random_seed(0)
        trainer = kc.AdversarialTraining(model := gallery.sequential((2,), *stack), THREAT)
        trainer.compile()
        trainer.fit(*data, epochs=6, shuffle=False, verbose=0, **options)
        return model.get_weights()[0]

    np.testing.assert_allclose(
        trained(gallery.dataset(X[:64], Y[:64])), trained(X[:64], Y[:64], batch_size=8), atol=1e-6
    )


def test_augmented_inputs_are_not_remembered():
    from kerascov._src.problem.problem import Problem
    from kerascov._src.train.inner import recurring_inputs

    class Noisy(gallery.Batches):
        def __getitem__(self, step):
            x, y = super().__getitem__(step)
            return x + np.random.normal(0, 0.01, x.shape), y

    bound = Problem(logistic(1), X, None, kc.Threat(0.1, bounds=(-9, 9)))
    assert recurring_inputs(bound, Noisy(X[:64], Y[:64])) is None
    assert len(recurring_inputs(bound, gallery.Batches(X[:64], Y[:64]))) == 64


def test_rows_that_merely_repeat_are_no_leak():
    rows = np.random.default_rng(0).random((1300, 3), "float32")
    rows[::3] = 0
    assert not preparation.overlap(rows[:1000], rows[1000:]).any()
    assert preparation.overlap(rows[:1000], rows[900:1200]).sum() > 100
