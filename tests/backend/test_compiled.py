import gc
import weakref

import keras
import numpy as np
import pytest

import kerascov as kc
from kerascov._src import backend

pytestmark = pytest.mark.numerical
X = np.random.default_rng(0).random((60, 4), dtype="float32")


def small():
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(5, "relu"), keras.layers.Dense(3, "softmax")])


def test_new_budgets_steps_and_batch_sizes_need_no_new_trace(monkeypatch):
    model, traces, trace = small(), [], backend.native.trace
    monkeypatch.setattr(backend.native, "trace", lambda *args: traces.append(1) or trace(*args))
    kc.attacks.PGD(kc.Threat(0.1), 3)(model, X)
    first = len(traces)
    for eps, steps, count in [(0.2, 5, 7), (0.05, 2, 33), (0.3, 9, 1)]:
        kc.attacks.PGD(kc.Threat(eps), steps)(model, X[:count], seed=count)
    assert len(traces) == first > 0


def test_a_kept_trace_follows_new_weights_and_an_edited_layer():
    model = small()

    def agrees():
        p = keras.ops.convert_to_numpy(model(X))
        return np.allclose(kc.selection.deep_gini(model, X), 1 - (p**2).sum(axis=1), atol=1e-6)

    assert agrees()
    model.set_weights([3 * weight for weight in model.get_weights()])
    assert agrees()
    model.layers[0].activation = keras.activations.tanh
    assert agrees()


def test_kept_traces_do_not_keep_the_model():
    model = small()
    kc.evaluate(model, X, None, kc.Threat(0.1), "quick")
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_adapting_a_normalization_again_is_seen():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Normalization(), keras.layers.Dense(3, name="last")])
    for reference in (X, 5 * X):
        model.layers[0].adapt(reference)
        np.testing.assert_allclose(kc.activations(model, X)["last"], model(X), atol=1e-5)
