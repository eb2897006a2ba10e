import keras
import numpy as np
import pytest
from keras import layers

import kerascov as kc
from tests import gallery
from tests.train.test_adversarial import THREAT, X, Y, fragile


@pytest.mark.numerical
def test_fit_earns_proofs_and_logs_those_of_certify():
    model = fragile(layers.Dense(20), layers.BatchNormalization(momentum=0.8), layers.ReLU())
    trainer, watch = (
        kc.AdversarialTraining(model, THREAT, "certified"),
        kc.callbacks.Robustness((X, Y), THREAT, certify=True, every=9),
    )
    trainer.compile(keras.optimizers.Adam(0.02))
    logs = trainer.fit(X, Y, 50, 5, validation_data=(X, Y), callbacks=[watch], verbose=0).history
    proved = kc.certify(model, X, Y, THREAT, "ibp").certified_accuracy
    assert proved > 0.9 and proved == pytest.approx(max(logs["val_certified_accuracy"]), abs=0.003)
    assert (
        logs["robust_accuracy"][-1]
        >= watch.result.certified_accuracy
        == pytest.approx(logs["val_certified_accuracy"][-1], abs=0.002)
    )


@pytest.mark.numerical
def test_with_no_budget_it_is_plain_fit_with_batch_norm():
    plain, model = (fragile(layers.BatchNormalization(), layers.Dense(20, "tanh")) for _ in range(2))
    model.set_weights(plain.get_weights())
    plain.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy")
    trainer = kc.AdversarialTraining(model, kc.Threat(0), "certified")
    trainer.compile(keras.optimizers.SGD(0.1))
    for one in (plain, trainer):
        one.fit(X[:200], Y[:200], 50, shuffle=False, verbose=0)
    for ours, theirs in zip(model.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_a_regressions_loss_is_its_worst_squared_error():
    model = gallery.sequential((20,), layers.Dense(1))
    trainer = kc.AdversarialTraining(kc.tasks.Regression(model, 1.0), kc.Threat(0.1, bounds=(-9, 9)), "certified")
    trainer.compile()
    worst = np.abs(np.asarray(model(X))[:, 0] - Y) + 0.1 * np.abs(model.get_weights()[0]).sum()
    logs = trainer.evaluate(X, Y, 1000, verbose=0, return_dict=True)
    assert (logs["loss"], logs["certified_accuracy"]) == pytest.approx(
        (np.mean(worst**2), np.mean(worst < 1)), rel=1e-4
    )


def test_harden_chooses_by_proofs():
    options = {"rounds": 2, "updates": 50, "optimizer": keras.optimizers.Adam(0.02), "verbose": False}
    done = kc.harden(fragile(), (X[:800], Y[:800]), (X[800:], Y[800:]), THREAT, retraining="certified", **options)
    assert done.history[0].certified_accuracy == 0 and len(done.plot().axes[0].lines) == 6
    assert (
        0.9
        < done.certified_accuracy
        == pytest.approx(kc.certify(done.model, X[800:], Y[800:], THREAT).certified_accuracy)
    )
