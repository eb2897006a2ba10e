"""What a GPU changes besides speed: its arithmetic, its recurrent kernels and the default batch size."""

import sys
import threading

import keras
import numpy as np
import pytest
from keras import layers

import kerascov as kc
from kerascov._src import backend
from kerascov._src.problem import data, fidelity
from tests import gallery
from tests.tf32 import tf32  # noqa: F401

pytestmark = pytest.mark.numerical
in_tf32 = pytest.mark.usefixtures("tf32")
X = np.random.default_rng(0).random((64, 6), dtype="float32")
THREAT = kc.Threat(0.08)


def network(classes=3, offset=0):
    """A large offset, which the bias takes away again, makes the rounding of the inputs matter."""
    keras.utils.set_random_seed(0)
    first = layers.Dense(16, "relu")
    model = gallery.sequential((6,), layers.Rescaling(4.0, offset - 2), first, layers.Dense(classes))
    first.bias.assign(-offset * first.get_weights()[0].sum(axis=0))
    return model


def answers(model, x):
    """(the classes in full precision, those in TF32)"""
    with backend.full_precision():
        exact = np.asarray(model(x)).argmax(axis=1)
    return exact, np.asarray(model(x)).argmax(axis=1)


def test_a_cpu_keeps_its_tolerances():
    assert not backend.uses_tf32()
    assert (fidelity.output_tolerance(network()), fidelity.safe_lead()) == (1e-3, 0)


@in_tf32
def test_full_precision_ends_with_its_block_even_on_an_error():
    model = network()
    with backend.full_precision():
        with pytest.raises(KeyError), backend.full_precision():
            raise KeyError
        assert fidelity.output_tolerance(model) == 1e-3
    assert fidelity.output_tolerance(model) == fidelity.TF32_TOLERANCE


@in_tf32
def test_a_thread_that_leaves_does_not_end_the_full_precision_of_another():
    entered, released = threading.Event(), threading.Event()

    def hold():
        with backend.full_precision():
            entered.set()
            released.wait(10)

    other = threading.Thread(target=hold)
    other.start()
    entered.wait(10)
    with backend.full_precision():
        released.set()
        other.join()
        assert not backend.uses_tf32()
    assert backend.uses_tf32()


@in_tf32
def test_each_arithmetic_has_its_own_trace():
    model = network()
    run = backend.compile(lambda x, _: model(x), model, key="outputs")
    rounded, exact = run(X, rounded=True), run(X)
    assert 1e-4 < np.abs(rounded - exact).max() < fidelity.TF32_TOLERANCE
    with backend.full_precision():
        np.testing.assert_allclose(exact, model(X), atol=1e-5)
        assert np.array_equal(run(X, rounded=True), exact)


@in_tf32
def test_an_evaluation_holds_in_full_precision():
    model = network(offset=1000)
    y, rounded = answers(model, X)
    assert (y != rounded).any()
    result = kc.evaluate(model, X, y, THREAT, [kc.attacks.PGD(THREAT, 20, step_size=0.005)])
    assert result.clean_accuracy == 1
    assert 0 < result.robust_accuracy < 1
    assert np.array_equal(answers(model, result.x)[0] == y, result.robust)


@in_tf32
@pytest.mark.parametrize("classes", [2, 3])
def test_the_nearest_failure_fails_in_both_arithmetics(classes):
    model = network(classes)
    found = kc.attacks.CW(None, 200, rounds=3, initial_constant=1)(model, X)
    assert found.success.mean() > 0.8
    for predicted in answers(model, found.x):
        assert (predicted != found.y)[found.success].all()


@in_tf32
def test_a_fuzzed_case_fails_in_both_arithmetics():
    model = network(offset=300)
    cases = kc.fuzzing.RandomNoise(THREAT)(model, X, budget=2000, verbose=False)
    assert len(cases) > 10
    for predicted in answers(model, cases.x):
        assert (predicted != cases.y).all()


@in_tf32
def test_a_models_own_predict_is_compared_in_full_precision():
    class Own(keras.Sequential):
        def predict(self, x, **options):
            return super().predict(x, **options)

    model = Own([keras.Input((6,)), network(offset=300)])
    assert not kc.evaluate(model, X, None, THREAT, [kc.attacks.FGSM(THREAT)]).warnings


@pytest.mark.parametrize("use_cudnn", ["auto", True])
def test_fol_fuzz_takes_its_second_derivative_without_cudnn(monkeypatch, use_cudnn):
    rnn = sys.modules[f"keras.src.backend.{backend.NAME}.rnn"]
    keras.utils.set_random_seed(0)
    recurrent = layers.LSTM(3, use_cudnn=use_cudnn)

    @keras.ops.custom_gradient
    def first_derivative_only(x):
        return x, lambda *args, upstream=None: not_differentiable(args[-1] if upstream is None else upstream)

    @keras.ops.custom_gradient
    def not_differentiable(x):
        def refuse(*args, **kwargs):
            raise LookupError("No gradient defined for operation CudnnRNNBackprop")

        return x, refuse

    def fused(x, h, c, *args, **kwargs):
        if not rnn.cudnn_ok():
            raise NotImplementedError
        return layers.RNN.inner_loop(recurrent, first_derivative_only(x), [h, c], None)

    monkeypatch.setattr(rnn, "cudnn_ok", lambda *args, **kwargs: True)
    monkeypatch.setattr(rnn, "lstm", fused)
    monkeypatch.setattr(keras.src.backend, "lstm", fused, raising=False)  # where Keras 3.10 looks for it
    model = gallery.sequential((2, 3), recurrent, layers.Dense(3))
    cases = kc.fuzzing.FOLFuzz(kc.Threat(0.5))(model, X[:8].reshape(8, 2, 3), budget=48, verbose=False)
    assert len(cases)
    assert recurrent.use_cudnn == use_cudnn


def test_a_gpu_gets_larger_batches_but_no_larger_sample(monkeypatch):
    photographs = np.zeros((9, 224, 224, 3), "uint8")
    assert (data.default_batch_size(X), data.default_batch_size(photographs)) == (256, 8)
    monkeypatch.setattr(backend, "accelerators", lambda: 1)
    assert (data.default_batch_size(X), data.default_batch_size(photographs)) == (1024, 32)
    assert len(data.few(photographs)) == 2
