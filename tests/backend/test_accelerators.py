"""What a GPU would run, on the CPU: XLA, few shapes, few trips to the host, and batches that do not fit."""

import keras
import numpy as np
import pytest
from keras import layers

import kerascov as kc
from kerascov._src import backend
from tests import gallery

pytestmark = [pytest.mark.long, pytest.mark.numerical]
ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
X = np.random.default_rng(0).random((200, 6), dtype="float32")
THREAT = kc.Threat(0.08)


def network(*first):
    keras.utils.set_random_seed(0)
    return gallery.sequential((6,), *first, layers.Rescaling(4.0, -2), layers.Dense(16, "relu"), layers.Dense(3))


@pytest.fixture
def device(monkeypatch):
    """Turns XLA on, and notes each trace's batch size and each call, which is one trip to the host."""
    log, trace = {"traces": [], "calls": [], "room": np.inf}, backend.native.trace
    monkeypatch.setenv("KERASCOV_XLA", "1")

    def noted(function, variables, rows, shared, xla):
        run = trace(function, variables, rows, shared, xla)
        log["traces"].append((len(rows[0]), xla))

        def call(variables, rows, shared):
            if len(rows[0]) > log["room"]:
                raise out_of_memory()
            log["calls"].append(len(rows[0]))
            return run(variables, rows, shared)

        return call

    monkeypatch.setattr(backend.native, "trace", noted)
    return log


def out_of_memory():
    if ON_TENSORFLOW:
        import tensorflow as tf

        return tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")
    import jax

    return jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes.")


def figures(model, count=15):
    cases = kc.fuzzing.FOLFuzz(THREAT)(model, X[:count], budget=6 * count, verbose=False)
    robust = kc.evaluate(model, X[:count], None, THREAT, [kc.attacks.APGD(THREAT, 10)]).robust
    assert len(cases) and robust.any() and not robust.all()
    covered = kc.coverage.measure(model, X[:count], X[-count:], layers=model.layers[-2:])
    return robust.tolist(), cases.seed_index.tolist(), dict(covered)


@pytest.mark.skipif(not ON_TENSORFLOW, reason="JAX always uses XLA")
def test_xla_gives_the_figures_of_an_ordinary_graph(device, monkeypatch, caplog):
    compiled = figures(network())
    assert all(xla for _, xla in device["traces"])
    assert "XLA" not in caplog.text
    monkeypatch.delenv("KERASCOV_XLA")
    assert figures(network()) == compiled
    assert not device["traces"][-1][1]


@pytest.mark.skipif(not ON_TENSORFLOW, reason="JAX always uses XLA")
def test_a_model_that_xla_rejects_falls_back_and_says_so_once(device, caplog):
    import tensorflow as tf

    def as_text_and_back(x):
        return x + tf.stop_gradient(0 * tf.strings.to_number(tf.strings.as_string(x)))

    caplog.set_level("ERROR")  # as on the command line
    assert figures(network(layers.Lambda(as_text_and_back, (6,)))) == figures(network())
    assert caplog.text.count("XLA cannot compile this model") == 1


def test_a_shrinking_batch_uses_a_few_sizes(device):
    result = kc.evaluate(network(), X, None, THREAT, [kc.attacks.PGD(THREAT, 40, restarts=3)], batch_size=128)
    assert 0 < result.robust_accuracy < 0.8
    assert set(device["calls"]) <= {16, 32, 64, 128}
    assert len(device["traces"]) <= 6


@pytest.mark.parametrize(
    ("work", "steps", "most_trips"),
    [
        (lambda model: kc.attacks.PGD(THREAT, 100)(model, X), 100, 10),
        (lambda model: kc.attacks.APGD(THREAT, 100)(model, X), 100, 10),
        (lambda model: kc.attacks.CW(None, 100, rounds=1)(model, X), 100, 15),
        (lambda model: kc.fuzzing.FOLFuzz(THREAT, steps=30)(model, X, budget=30 * len(X), verbose=False), 30, 5),
        (lambda model: kc.fuzzing.DLFuzz(THREAT, steps=30)(model, X[:16], budget=60 * 16, verbose=False), 30, 5),
    ],
)
def test_steps_stay_on_the_device(device, work, steps, most_trips):
    result = work(network())
    assert result.cost.backward >= steps * 16
    assert len(device["calls"]) <= most_trips


def test_running_out_of_memory_halves_the_batch_and_goes_on(device, caplog):
    model = network()
    whole = figures(model, 30)
    device.update(room=20, calls=[])
    assert figures(model, 30) == whole
    assert max(device["calls"]) == 16
    assert "ran out of memory" in caplog.text
    device["room"] = 0
    with pytest.raises(type(out_of_memory())):
        figures(model)
