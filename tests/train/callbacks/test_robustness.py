import keras
import numpy as np
import pandas as pd
import pytest

import kerascov as kc
from tests import gallery

THREAT = kc.Threat(0.05)
X = gallery.uniform(5)
Y = (X[:, 0] > 0.5).astype(int)


def compiled():
    keras.utils.set_random_seed(0)
    model = gallery.sequential((5,), keras.layers.Dense(8, "relu"), keras.layers.Dense(2, "softmax"))
    model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy")
    return model


@pytest.mark.numerical
def test_figures_reach_history_and_the_other_callbacks_and_change_no_weight(tmp_path):
    model, plain = compiled(), compiled()
    readers = [
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.TensorBoard(tmp_path / "board"),
        keras.callbacks.EarlyStopping("robust_accuracy", mode="max", min_delta=2, patience=2),
    ]
    options = {"batch_size": 8, "shuffle": False, "verbose": 0}
    history = model.fit(
        X, Y, epochs=9, callbacks=[kc.callbacks.Robustness((X, Y), THREAT), *readers], **options
    ).history
    assert len(history["robust_accuracy"]) == len(history["fol"]) == 3
    assert history["robust_accuracy"][-1] == kc.evaluate(model, X, Y, THREAT, "quick").robust_accuracy
    np.testing.assert_allclose(pd.read_csv(tmp_path / "log.csv").fol, history["fol"])
    assert any(b"epoch_robust_accuracy" in path.read_bytes() for path in tmp_path.glob("board/train/*"))
    plain.fit(X, Y, epochs=3, **options)
    np.testing.assert_array_equal(model.get_weights()[0], plain.get_weights()[0])


def test_several_threats_log_under_their_own_keys():
    x = gallery.uniform(4, 4, 1)
    y = (x.mean(axis=(1, 2, 3)) > 0.5).astype(int)
    model = gallery.sequential((4, 4, 1), keras.layers.Flatten(), keras.layers.Dense(2, "softmax"))
    model.compile("adam", "sparse_categorical_crossentropy")
    watcher = kc.callbacks.Robustness((x, y), [THREAT, kc.threats.Corruptions("darkness", (3, 5))])
    logs = model.fit(x, y, callbacks=[watcher], verbose=0).history
    right = np.array([np.argmax(model(gain * x), axis=1) == y for gain in (1, 0.5, 0.2)])
    assert set(logs) - {"loss"} == {
        *("linf_robust_accuracy", "linf_fol", "corruptions_robust_accuracy", "corruptions_mean_accuracy")
    }
    assert logs["corruptions_mean_accuracy"] == [pytest.approx(right[1:].mean())]
    assert logs["corruptions_robust_accuracy"] == [right.all(axis=0).mean()]
    assert logs["linf_robust_accuracy"] == [watcher.result.robust_accuracy]


def test_skipped_epochs_log_nan_and_a_wrong_order_warns():
    callbacks = [
        keras.callbacks.EarlyStopping("val_robust_accuracy", mode="max", start_from_epoch=99),
        kc.callbacks.Robustness((X, Y), THREAT, every=3, prefix="val_"),
    ]
    with pytest.warns(UserWarning) as caught:
        history = compiled().fit(X, Y, epochs=5, callbacks=callbacks, verbose=0).history
    assert any("callbacks=[Robustness(...), EarlyStopping(...)]" in str(warning.message) for warning in caught)
    assert np.isnan(history["val_robust_accuracy"]).tolist() == [False, True, False, True, False]


def test_a_resumed_fit_with_sparse_validation_keeps_every_column(tmp_path):
    watchers = [kc.callbacks.Coverage(X, every=2), kc.callbacks.Robustness((X, Y), THREAT, every=2)]
    options = {"validation_data": (X, Y), "validation_freq": 2, "initial_epoch": 2, "epochs": 6, "verbose": 0}
    history = compiled().fit(X, Y, callbacks=[*watchers, keras.callbacks.CSVLogger(tmp_path / "log.csv")], **options)
    log = pd.read_csv(tmp_path / "log.csv")
    assert log["val_loss"].notna().tolist() == [False, True, False, True]
    for key in ("nc", "robust_accuracy"):
        np.testing.assert_allclose(log[key], history.history[key])
        assert log[key].notna().tolist() == [True, True, False, True]


def test_bad_data_is_refused_before_any_training():
    model = compiled()
    with pytest.raises(kc.InputError, match="outside the bounds"):
        model.fit(X, Y, callbacks=[kc.callbacks.Robustness((255 * X, Y), THREAT)], verbose=0)
    assert int(model.optimizer.iterations.numpy()) == 0
    with pytest.raises(kc.InputError, match="only once"):
        kc.callbacks.Robustness(iter([(X, Y)]), THREAT)
