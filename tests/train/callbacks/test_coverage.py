import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers

import kerascov as kc
from kerascov.callbacks import Coverage

pytestmark = pytest.mark.numerical

X, X_TEST = np.random.default_rng(0).normal(size=(2, 40, 4)).astype("float32")
Y = (X[:, 0] > 0).astype("int32")


def network(*front):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([*front, layers.Dense(16, "relu"), layers.Dropout(0.3), layers.Dense(2, "softmax")])
    model.compile(keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy")
    return model


def test_figures_follow_the_weights_and_reach_the_other_callbacks(tmp_path):
    model, expected = network(keras.Input((4,))), []
    coverage = Coverage((X_TEST, Y), reference=X, prefix="test_", every=3)
    direct = keras.callbacks.LambdaCallback()
    direct.on_epoch_end = lambda *_: expected.append(kc.coverage.measure(direct.model, X_TEST, X))
    callbacks = [coverage, direct, keras.callbacks.CSVLogger(tmp_path / "log.csv")]
    history = model.fit(X, Y, batch_size=20, epochs=4, callbacks=callbacks, verbose=0).history
    assert expected[0]["kmnc"] != expected[3]["kmnc"] == coverage.result["kmnc"]
    for name in expected[0]:
        wanted = [expected[0][name], np.nan, expected[2][name], expected[3][name]]
        np.testing.assert_array_equal(history[f"test_{name}"], wanted)
        np.testing.assert_allclose(pd.read_csv(tmp_path / "log.csv")[f"test_{name}"], wanted)

    plain = network(keras.Input((4,)))
    plain.fit(X, Y, batch_size=20, epochs=4, verbose=0)
    for ours, theirs in zip(model.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_early_stopping_watches_an_unbuilt_model():
    stop = keras.callbacks.EarlyStopping("tknc", mode="max", min_delta=1, patience=1)
    history = network().fit(X, Y, batch_size=20, epochs=9, callbacks=[Coverage(X_TEST), stop], verbose=0).history
    assert set(history) == {"loss", "nc", "tknc", "tknp"} and len(history["nc"]) == 2


def test_mistakes_surface_before_training():
    with pytest.raises(kc.InputError, match="read only once"):
        Coverage(iter([X]))
    with pytest.raises(kc.InputError, match="reference="):
        Coverage(X, criteria=["nc", "kmnc"])
    model = network(keras.Input((4,)))
    for message, callback in {"no layer": Coverage(X, layers="typo"), "shape": Coverage(X, X[:, :2])}.items():
        with pytest.raises(kc.InputError, match=message):
            model.fit(X, Y, callbacks=[callback], verbose=0)
    assert int(model.optimizer.iterations) == 0
