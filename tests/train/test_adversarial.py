import keras
import numpy as np
import pytest
from keras import layers, ops

import kerascov as kc
from kerascov._src.core import losses
from kerascov._src.problem.problem import Problem
from kerascov._src.train import monitors
from tests import gallery

pytestmark = pytest.mark.long

QUIET = {"verbose": 0, "batch_size": 50}
THREAT = kc.Threat(0.1)
RNG = np.random.default_rng(0)
Y = RNG.integers(0, 2, 1000)
# One robust feature, and many that predict the class perfectly but are each moved past by the budget.
X = np.clip(
    0.5 + (2 * Y[:, None] - 1) * np.r_[0.3, [0.04] * 19] + RNG.normal(size=(1000, 20)) * np.r_[0.1, [0.02] * 19], 0, 1
)
X = X.astype("float32")


def fragile(*middle, dtype=None):
    keras.utils.set_random_seed(0)
    head = layers.Dense(2, "softmax", dtype=dtype)
    model = gallery.sequential((20,), layers.Rescaling(40.0, -20), *middle, head)
    head.set_weights([np.outer(np.r_[0.02, [0.03] * 19], [-1, 1]), np.zeros(2)])
    return model


@pytest.mark.numerical
def test_corruptions_leave_a_share_of_each_batch_clean():
    is_bright = gallery.sequential((4, 4, 1), layers.Flatten(), layers.Dense(2))
    is_bright.set_weights([np.tile([0, 1 / 16], (16, 1)), np.array([0.5, 0])])
    threat = kc.threats.Corruptions({"black": lambda images, severity: 0 * images})
    trainer = kc.AdversarialTraining(is_bright, threat)
    trainer.compile(keras.optimizers.SGD(0.0))
    x, y = np.ones((1000, 4, 4, 1)), np.ones(1000)
    logs = trainer.fit(x, y, validation_data=(x[:50], y[:50]), **QUIET).history
    assert logs["adversarial_accuracy"][0] == pytest.approx(threat.clean_share, abs=0.05)
    assert logs["val_adversarial_accuracy"] == [0]


def robust(model):
    return kc.evaluate(model, X, Y, THREAT, [kc.attacks.PGD(THREAT, 10)]).robust_accuracy


@pytest.mark.numerical
@pytest.mark.parametrize(
    ("method", "dtype"), [("pgd", None), ("trades", None), ("fast", None), ("pgd", "mixed_float16")]
)
def test_each_method_makes_the_given_model_robust(method, dtype):
    model = fragile(dtype=dtype)
    assert robust(model) < 0.05
    trainer = kc.AdversarialTraining(model, THREAT, method)
    trainer.compile(metrics=["accuracy"])
    history = trainer.fit(X, Y, epochs=5, validation_split=0.2, **QUIET).history
    assert robust(model) > 0.9
    assert max(history["val_adversarial_accuracy"]) == pytest.approx(robust(model), abs=0.04)
    assert history["clean_accuracy"][-1] > history["adversarial_accuracy"][-1] > 0.85
    assert isinstance(trainer.optimizer, keras.optimizers.LossScaleOptimizer) == bool(dtype)


@pytest.mark.numerical
def test_losses_match_the_worked_example(toy):
    x0, attacked = ops.array([[0.8, -0.2, 0.3]]), ops.array([[0.5, 0.0, 0.5]])
    assert float(losses.divergence(x0, attacked)[0]) == pytest.approx(0.030991, abs=1e-5)
    trainer = kc.AdversarialTraining(toy, THREAT, "trades")
    trainer.compile()
    assert trainer.evaluate(np.array([[0.6, 0.4]]), np.array([0]), return_dict=True, verbose=0)[
        "loss"
    ] == pytest.approx(0.866213, abs=1e-5)


@pytest.mark.numerical
def test_with_no_budget_it_is_plain_fit_with_weights_penalties_and_batch_norm():
    def network():
        frozen = layers.Dense(20, trainable=False)
        return fragile(frozen, layers.BatchNormalization(), layers.Dense(20, kernel_regularizer="l2"))

    plain, model = network(), network()
    model.set_weights(plain.get_weights())
    plain.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy")
    trainer = kc.AdversarialTraining(model, kc.Threat(0))
    trainer.compile(keras.optimizers.SGD(0.1))
    logged = [m.fit(X, Y, class_weight={0: 1, 1: 3}, shuffle=False, **QUIET).history["loss"] for m in (plain, trainer)]
    assert logged[1] == pytest.approx(logged[0], rel=1e-3)
    for ours, theirs in zip(model.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_callbacks_see_and_save_the_plain_model(tmp_path):
    model = fragile()
    trainer = kc.AdversarialTraining(model, THREAT)
    trainer.compile(loss="categorical_crossentropy")
    callbacks = [
        kc.callbacks.Coverage(X, prefix="test_"),
        kc.callbacks.Coverage(),
        kc.callbacks.Robustness((X, Y), THREAT),
        keras.callbacks.ModelCheckpoint(tmp_path / "last.keras"),
    ]
    unknown_length = gallery.dataset(X, np.eye(2)[Y]).filter(lambda x, y: True)
    history = trainer.fit(unknown_length, callbacks=callbacks, verbose=0).history
    assert history["robust_accuracy"][0] == pytest.approx(robust(model), abs=0.01)
    assert history["test_nc"] == [kc.coverage.measure(model, X)["nc"]]
    assert history["nc"][0] > 0
    assert float(trainer.optimizer.learning_rate) < 1e-5
    saved = keras.saving.load_model(tmp_path / "last.keras")
    assert type(saved) is keras.Sequential
    np.testing.assert_array_equal(saved(X), model(X))


def test_a_generator_loses_no_batch():
    trainer = kc.AdversarialTraining(fragile(), THREAT)
    trainer.compile()
    plain = fragile()
    plain.compile("sgd", "sparse_categorical_crossentropy")
    for model in (trainer, plain):
        model.fit(((X[i : i + 50], Y[i : i + 50]) for i in range(0, 1000, 50)), verbose=0)
    assert trainer.optimizer.iterations.numpy() == plain.optimizer.iterations.numpy() >= 20


@pytest.mark.numerical
@pytest.mark.parametrize(("failure", "kernel"), [("collapse", 0.0), ("catastrophic_overfitting", 1.0)])
def test_a_failure_stops_training_and_restores_sound_weights(failure, kernel):
    model = fragile()
    model.set_weights([np.outer(np.eye(20)[0], [-1, 1]), np.zeros(2)])
    trainer = kc.AdversarialTraining(model, THREAT)
    trainer.compile(keras.optimizers.SGD(0.0))

    def spoil(epoch, logs):
        if epoch == 1:
            model.set_weights([kernel * np.outer(np.ones(20), [-1, 1]), np.zeros(2)])

    with pytest.warns(kc.KerascovWarning, match="restored"):
        history = trainer.fit(X, Y, epochs=5, callbacks=[keras.callbacks.LambdaCallback(on_epoch_begin=spoil)], **QUIET)
    assert (trainer.stop_reason, history.epoch) == (failure, [0, 1])
    assert robust(model) > 0.9


def test_the_best_validated_epoch_is_restored():
    model = fragile()
    trainer = kc.AdversarialTraining(model, THREAT)
    problem = Problem(model, X, Y, THREAT)
    callback = monitors.CollapseMonitor(problem, problem.whole(), True, 0)
    callback.set_model(trainer)
    callback.on_train_begin()
    kernel = model.get_weights()[0]
    for epoch, score in enumerate([0.3, 0.6, 0.5]):
        model.set_weights([(epoch + 1) * kernel, np.zeros(2)])
        callback.on_epoch_end(epoch, {"val_adversarial_accuracy": score})
    callback.on_train_end()
    np.testing.assert_array_equal(model.get_weights()[0], 2 * kernel)


def test_bad_data_is_refused_before_any_update():
    trainer = kc.AdversarialTraining(fragile(), THREAT)
    trainer.compile()
    for x, y, message in [(255 * X, Y, "outside the bounds"), (X, Y + 1, "out of range"), (X, None, "needs labels")]:
        with pytest.raises(kc.InputError, match=message):
            trainer.fit(x, y, **QUIET)
    assert int(trainer.optimizer.iterations.numpy()) == 0


@pytest.mark.numerical
def test_each_input_takes_up_its_own_last_perturbation():
    model, remembered = fragile(), []
    trainer = kc.AdversarialTraining(model, THREAT, warmup=0, overshoot=1)
    trainer.compile(keras.optimizers.SGD(0.0))
    look = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: remembered.append(trainer._perturbations.variable.numpy())
    )
    live = kc.callbacks.Coverage()
    trainer.fit(X[:200], Y[:200], epochs=6, callbacks=[look, live], **QUIET)
    assert live.result.inputs == 200
    # On a linear model, each step goes half a budget against the class, as far as the bounds allow.
    for budgets, found in zip((0.5, 1, 1), remembered, strict=False):
        expected = np.clip(X[:200] + 0.1 * budgets * (1 - 2 * Y[:200, None]), 0, 1) - X[:200]
        np.testing.assert_allclose(0.1 * found, expected, atol=1e-3)
    assert trainer._perturbations is None
    assert len(trainer.get_weights()) == 2


def test_an_endless_iterator_with_a_length_has_epochs_of_that_length():
    class Flow(gallery.Batches):
        def __iter__(self):
            return self

        def __next__(self):
            return self[0]

    trainer = kc.AdversarialTraining(fragile(), THREAT)
    trainer.compile()
    stop = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda step, logs: setattr(trainer, "stop_training", step > 9)
    )
    trainer.fit(Flow(X[:24], Y[:24]), validation_data=Flow(X[:8], Y[:8]), callbacks=[stop], verbose=0)
    assert trainer.optimizer.iterations.numpy() == 3


@pytest.mark.numerical
def test_a_diverged_run_logs_nan_warns_once_and_gets_its_weights_back():
    model = fragile()
    trainer, before = kc.AdversarialTraining(model, THREAT), model.get_weights()
    trainer.compile(keras.optimizers.SGD(float("inf")))
    with pytest.warns(kc.KerascovWarning, match="NaN or infinity") as told:
        logs = trainer.fit(X[:200], Y[:200], epochs=2, **QUIET).history
    assert np.isnan([logs["clean_accuracy"], logs["adversarial_accuracy"]]).all() and len(logs["loss"]) == 2
    assert trainer.stop_reason == "diverged" and sum(one.category is kc.KerascovWarning for one in told) == 1
    np.testing.assert_array_equal(model.get_weights()[0], before[0])
    with pytest.warns(kc.KerascovWarning, match="diverged"):
        options = {"optimizer": keras.optimizers.SGD(float("inf")), "updates": 2, "seeds": 20, "verbose": False}
        done = kc.harden(model, (X[:100], Y[:100]), (X[100:150], Y[100:150]), THREAT, **options)
    assert (done.stop_reason, done.best_round) == ("diverged", 0)


@pytest.mark.numerical
def test_validation_attacks_the_averaged_weights_that_fit_leaves():
    model = fragile()
    trainer = kc.AdversarialTraining(model, THREAT)
    trainer.compile(keras.optimizers.Adam(0.3, use_ema=True, ema_momentum=0.95))
    logs = trainer.fit(X, Y, epochs=2, validation_data=(X, Y), **QUIET).history
    assert max(logs["val_adversarial_accuracy"]) == pytest.approx(robust(model), abs=0.005)
