"""Anomaly detectors, against a linear autoencoder's closed form."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from sklearn import metrics

import kerascov as kc

pytestmark = pytest.mark.numerical
RNG = np.random.default_rng(0)
BASIS = np.linalg.qr(RNG.normal(size=(6, 2)))[0]
Y = np.arange(200) % 4 == 0
X = np.float32(RNG.normal(size=(200, 2)) @ BASIS.T + RNG.normal(size=(200, 6)) * np.where(Y, 0.6, 0.15)[:, None])
RESIDUAL = np.linalg.norm(X - X @ BASIS @ BASIS.T, axis=1)


def projector():
    model = keras.Sequential([keras.Input((6,)), layers.Dense(2, use_bias=False), layers.Dense(6, use_bias=False)])
    model.set_weights([BASIS, BASIS.T])
    return model


@pytest.mark.parametrize(
    ("score", "threshold"),
    [
        (None, 0.6**2 / 6),
        (lambda x, made: ops.norm(x - made, axis=1), 0.6),
        (lambda x, made: 1e-6 * (ops.norm(x - made, axis=1) - 0.6), 0),
        (lambda x, made: ops.log(ops.norm(x - made, axis=1)), np.log(0.6)),
    ],
)
def test_a_linear_autoencoder_gives_its_closed_form(score, threshold):
    """A change of length eps moves the residual's length by exactly that, either way."""
    found = kc.evaluate(kc.tasks.Anomaly(projector(), threshold, score), X, Y, kc.Threat(0.2, "l2"))
    alarms = RESIDUAL > 0.6, np.where(Y, RESIDUAL - 0.2, RESIDUAL + 0.2) > 0.6
    assert (found.correct == (alarms[0] == Y)).all() and (found.robust == (alarms[1] == Y)).all()
    assert found.metrics["miss_rate"] == pytest.approx([1 - one[Y].mean() for one in alarms])
    assert found.metrics["false_alarm_rate"] == pytest.approx([one[~Y].mean() for one in alarms])
    assert found.metrics["auc"][0] == pytest.approx(metrics.roc_auc_score(Y, RESIDUAL))
    assert list(found.class_names) == ["normal", "anomalous"]


def test_a_model_that_gives_the_score_itself_and_a_black_box():
    x = keras.Input((6,))
    scorer = keras.Model(x, ops.norm(x - projector()(x), axis=1))
    for model, threshold in ((scorer, 0.6), (kc.BlackBox(lambda x: x @ BASIS @ BASIS.T), 0.06)):
        found = kc.evaluate(kc.tasks.Anomaly(model, threshold), X, Y, kc.Threat(0), "quick")
        assert (found.correct == ((RESIDUAL > 0.6) == Y)).all()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda task: kc.certify(kc.tasks.Anomaly(task.model, 1, np.add), X, Y, kc.Threat(0.1)), "no bounds"),
        (lambda task: kc.evaluate(task, X, X, kc.Threat(0.1)), "0 for normal"),
        (lambda task: kc.evaluate(task, X, 1 - 2 * Y, kc.Threat(0.1)), "from -1 to 1"),
        (lambda task: kc.tasks.Anomaly(task.model, np.nan), "threshold"),
        (lambda task: kc.evaluate(kc.tasks.Anomaly(task.model, 1, lambda x, y: y), X, Y, kc.Threat(0)), "one value"),
        (
            lambda task: kc.evaluate(
                kc.tasks.Anomaly(keras.Model(task.model.inputs[0], task.model.layers[0].output), 1), X, Y, kc.Threat(0)
            ),
            "score=",
        ),
    ],
)
def test_what_does_not_fit_is_refused(call, words):
    with pytest.raises(kc.InputError, match=words):
        call(kc.tasks.Anomaly(projector(), 0.06))


def test_a_guard_keeps_its_rate_and_an_audit_without_labels_does_not_pass():
    task, rng = kc.tasks.Anomaly(projector(), 1e6), np.random.default_rng(1)
    guarded = kc.serving.guard(task, rng.normal(size=(2000, 6)), 0.05)
    assert 0.9 < guarded.predict_on_batch(np.float32(rng.normal(size=(1000, 6))))["accepted"].mean() < 0.99
    with pytest.warns(kc.KerascovWarning, match="Without labels"):
        report = kc.audit(task, X, None, kc.threats.SensorFaults(X, "offset", 1), time_limit=None)
    assert report.status == "inconclusive"


@pytest.mark.long
@pytest.mark.slow_on_jax
def test_normal_data_alone_repairs_false_alarms_and_does_not_buy_them_with_silence():
    def waves(count, seed):
        rng = np.random.default_rng(seed)
        phases = rng.uniform(0, 2 * np.pi, (count, 1, 1)) + np.arange(16)[:, None] / 3
        return np.float32(np.sin(phases) + 0.05 * rng.normal(size=(count, 16, 1)))

    keras.utils.set_random_seed(0)
    stack = [layers.Flatten(), layers.Dense(24, "tanh"), layers.Dense(16), layers.Reshape((16, 1))]
    model, x, fresh = keras.Sequential([keras.Input((16, 1)), *stack]), waves(1500, 0), waves(400, 2)
    model.compile(keras.optimizers.Adam(0.01), "mse")
    model.fit(x, x, epochs=4, verbose=0)
    task, threat = kc.tasks.Anomaly(model, 0.01), kc.threats.SensorFaults(x, ["offset", "drift"], (1, 2))
    with pytest.warns(kc.KerascovWarning, match="made-up anomalies"):
        done = kc.harden(task, x, waves(400, 1), threat, test_data=fresh, rounds=2, verbose=False)
    after = kc.tasks.Anomaly(done.model, 0.01)
    quiet = [kc.sweep(one, fresh, np.zeros(400), threat).mean_accuracy for one in (task, after)]
    assert quiet[1] > quiet[0] + 0.2 and done.status == "inconclusive"
    spiked = fresh + 2 * (np.arange(16) == 7)[:, None]
    assert (np.square(done.model.predict(spiked, verbose=0) - spiked).mean((1, 2)) > 0.01).mean() > 0.95
