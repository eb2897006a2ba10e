"""Two logical CPUs give the figures of one device."""

import contextlib
import functools

import keras
import numpy as np
import pytest
from keras import layers

import kerascov as kc

pytestmark = [pytest.mark.long, pytest.mark.numerical]
ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
# TensorFlow splits the last batch unevenly. JAX takes only batches that divide among the devices.
COUNT = 51 if ON_TENSORFLOW else 52
X = np.random.default_rng(0).random((COUNT, 4), dtype="float32")
Y = (X[:, 0] > 0.5).astype("int32")
THREAT = kc.Threat(0.1)
FIT = {"batch_size": 8, "shuffle": False, "verbose": 0}


@functools.cache
def distribution():
    """One for all tests: the collectives of two strategies in a process collide."""
    if ON_TENSORFLOW:
        import tensorflow as tf

        return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    devices = keras.distribution.list_devices("cpu")
    assert len(devices) == 2
    return keras.distribution.DataParallel(devices=devices)


def two_devices():
    return distribution().scope()


def network():
    keras.utils.set_random_seed(0)
    hidden = layers.Dense(24, "relu", kernel_regularizer=keras.regularizers.L2(0.01))
    return keras.Sequential([keras.Input((4,)), layers.Rescaling(4.0, -2), hidden, layers.Dense(2, "softmax")])


def check_equal(train):
    (history, weights), alone = train(two_devices), train(contextlib.nullcontext)
    for name, values in alone[0].items():
        if "loss" not in name:  # Keras's own average of the replicas' losses depends on how a batch is split
            assert history[name] == pytest.approx(values, abs=1e-4), name
    for ours, theirs in zip(weights, alone[1], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert np.abs(weights[0] - network().get_weights()[0]).max() > 1e-3


def test_callbacks_that_read_data():
    def train(scope):
        callbacks = [kc.callbacks.Coverage(X[:21], reference=X[21:]), kc.callbacks.Robustness((X, Y), THREAT)]
        with scope():
            model = network()
            model.compile(keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy")
            history = model.fit(X[:48], Y[:48], epochs=2, callbacks=callbacks, **FIT).history
        assert callbacks[0].result.inputs == 21
        return history, model.get_weights()

    check_equal(train)


@pytest.mark.parametrize("count", [51, 49] if ON_TENSORFLOW else [52])  # at 49, one replica's last batch is empty
def test_live_coverage_counts_each_input_once(count):
    with two_devices():
        model = network()
        model.compile(keras.optimizers.SGD(0.0), "sparse_categorical_crossentropy")
    live = kc.callbacks.Coverage(criteria=["nc", "tknc", "tknp", "nlc"])
    with contextlib.nullcontext() if ON_TENSORFLOW else two_devices():
        history = model.fit(X[:count], Y[:count], epochs=2, callbacks=[live], **FIT).history
    assert live.result.inputs == count
    for name, value in kc.coverage.measure(network(), X[:count], criteria=list(live.result)).items():
        assert history[name] == pytest.approx([value, value], rel=1e-5)


@pytest.mark.parametrize(
    ("options", "loss"), [({}, None), ({"method": "trades", "steps": 2}, "sparse_categorical_crossentropy")]
)
def test_adversarial_training(options, loss):
    def train(scope):
        with scope():
            model = network()
            trainer = kc.AdversarialTraining(model, THREAT, restore_best=False, **options)
            trainer.compile(keras.optimizers.SGD(0.5), loss)
            history = trainer.fit(X, Y, epochs=3, validation_data=(X, Y), **FIT).history
        return history, model.get_weights()

    check_equal(train)
