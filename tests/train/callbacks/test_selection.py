import keras
import numpy as np
import pytest
from keras import ops

import kerascov as kc
from tests import gallery

X = gallery.uniform(5)
Y = X[:, :3].argmax(axis=1)
POOL = np.random.default_rng(9).random((50, 5), dtype="float32") + np.eye(5, dtype="float32")[4]
ROWS = {"arrays": lambda: (X, Y), "py_dataset": lambda: gallery.Batches(X, Y)}
ROWS["prefetching"] = lambda: gallery.dataset(X, np.eye(3, dtype="float32")[Y], np.ones(len(X))).prefetch(8)
ROWS["endless"] = lambda: gallery.dataset(X, Y).repeat()


class PoolSum(keras.Model):
    """Logs the sum over the pool's rows that it trains on. Only theirs have a last feature above 1."""

    def __init__(self):
        super().__init__()
        self.dense, self.total = keras.layers.Dense(3, "softmax"), keras.metrics.Sum(name="pool_sum")

    def call(self, x):
        return self.dense(x)

    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        self.total.update_state(ops.where(x[:, 4:] > 1, x, 0.0))
        return super().compute_metrics(x, y, y_pred, sample_weight)


@pytest.mark.numerical
@pytest.mark.autotuned
@pytest.mark.parametrize("form", ROWS)
def test_each_epoch_trains_on_the_cases_chosen_just_before_it(form):
    keras.utils.set_random_seed(0)
    model, feed, expected = PoolSum(), kc.callbacks.Selection((POOL, POOL[:, :3].argmax(axis=1)), 7), []
    model(X)
    loss = "categorical_crossentropy" if form == "prefetching" else "sparse_categorical_crossentropy"
    model.compile(keras.optimizers.Adam(0.1), loss)

    def note(epoch, logs):
        expected.append(POOL[kc.selection.top(kc.selection.deep_gini(model, POOL), 7)].sum())

    callbacks = [feed, keras.callbacks.LambdaCallback(on_epoch_begin=note)]
    steps = 5 if form == "endless" else None
    mixed = feed.mix(ROWS[form](), steps=steps)
    history = model.fit(mixed, epochs=3, steps_per_epoch=steps, callbacks=callbacks, verbose=0).history
    np.testing.assert_allclose(history["pool_sum"], expected, rtol=1e-5)
    assert len(set(expected)) > 1


def test_mistakes_are_named():
    with pytest.raises(kc.InputError, match="pool of 37"):
        kc.callbacks.Selection((X, Y), 38)
    with pytest.raises(kc.InputError, match="needs labels"):
        kc.callbacks.Selection(X, 3)
    with pytest.raises(kc.InputError, match="steps_per_epoch"):
        kc.callbacks.Selection((X, Y), 3).mix(gallery.dataset(X, Y).repeat())
    with pytest.raises(kc.InputError, match=r"feed\.mix"):
        kc.callbacks.Selection((X, Y), 3).on_train_begin()
