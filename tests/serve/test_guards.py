import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import ops
from scipy.spatial.distance import cdist

import kerascov as kc
from kerascov._src.serve.layers.guard import limits_for

RNG = np.random.default_rng(0)
pytestmark = pytest.mark.numerical


def verdict(layer, x):
    outputs = {name: ops.convert_to_numpy(value) for name, value in layer(np.asarray(x, "float32")).items()}
    assert np.isfinite(outputs["score"]).all()
    np.testing.assert_array_equal(outputs["accepted"], outputs["score"] <= 1)
    return outputs["accepted"], [kc.layers.REASONS[code] for code in outputs["reason"]], outputs["score"]


@pytest.mark.parametrize("overlap", [0, 1])
def test_limits_give_the_asked_rate_however_the_checks_overlap(overlap):
    def draw(rows):
        return np.exp(RNG.normal(size=(rows, 3)) * (1 - overlap) + overlap * RNG.normal(size=(rows, 1)))

    unseen = draw(100_000)
    rates = [(unseen > limits_for(draw(999), np.zeros(3), np.array([1, 2, 3]), 0.02)).any(1).mean() for _ in range(100)]
    assert np.mean(rates) == pytest.approx(0.02, rel=0.1)


@pytest.mark.parametrize("rows", [100, 125, 250, 500])
def test_few_rows_keep_the_rate_of_many_checks(rows):
    unseen, shares = np.exp(RNG.normal(size=(20_000, 5))), np.array([1, 4, 1, 3, 1])
    limits = (limits_for(np.exp(RNG.normal(size=(rows, 5))), np.zeros(5), shares, 0.01) for _ in range(400))
    assert 0.006 < np.mean([(unseen > one).any(1).mean() for one in limits]) < 0.0115


def test_one_check_with_a_long_tail_does_not_blind_the_others():
    statistics = np.abs(np.random.default_rng(0).normal(size=(250, 5)))
    statistics[:3, 0] = 1000
    statistics[:3, 0] += [0, 1, 2]
    assert (limits_for(statistics, np.zeros(5), np.ones(5), 0.01)[1:] < 8).all()


def test_input_guard_names_each_rows_fault(fashion):
    (x, _), (x_test, _) = fashion
    guard = kc.layers.InputGuard(0.02).adapt(x)
    assert 0.01 <= 1 - verdict(guard, x_test)[0].mean() <= 0.04
    rows = np.repeat(x_test[:1], 8, axis=0)
    rows[1, 3, 3], rows[2, 3, 3], rows[3, 3, 3], rows[4, 3, 3] = np.nan, np.inf, -np.inf, 1.2
    rows[5], rows[6], rows[7] = 255 * rows[0], rows[0] / 255, 0
    _, reasons, scores = verdict(guard, rows)
    assert reasons == ["ok", *["not_finite"] * 3, *["input_range"] * 2, *["input_statistics"] * 2]
    assert scores[0] == pytest.approx(verdict(guard, rows[:1])[2][0])


def test_stated_bounds_are_exact_in_either_layout():
    x = RNG.uniform(0, 255, (1000, 3, 4, 4)).astype("float32")
    space = kc.InputSpace((0, 255), mean=(100, 110, 120), std=50, data_format="channels_first")
    guard = kc.layers.InputGuard(space=space).adapt(space.from_pixels(x))
    x[0, 2, 0, 0], x[1, 2, 0, 0] = 255, 256
    assert verdict(guard, space.from_pixels(x[:2]))[1] == ["ok", "input_range"]
    with pytest.raises(kc.InputError, match="outside the bounds"):
        kc.layers.InputGuard(space=space).adapt(x)


def test_each_column_of_a_table_has_its_own_range():
    x = RNG.normal(size=(2000, 3)) * [1, 1000, 0] + [0, 0, 7]
    rows = [[0, 900, 7], [900, 0, 7], [0, 0, 8]]
    assert verdict(kc.layers.InputGuard().adapt(x), rows)[1] == ["ok", "input_range", "input_range"]


def test_surprise_is_the_mahalanobis_distance_to_the_nearest_class():
    covariance, centres = np.array([[1, 0.9], [0.9, 1]]), np.array([[0, 0], [6, 0]])
    classes = np.arange(40_000) % 2
    x = RNG.multivariate_normal([0, 0], covariance, len(classes)) + centres[classes]
    points = np.array([[1.5, -1.5], [3, 0], [5, 1], [2, 2]])
    expected = cdist(points, centres, "mahalanobis", VI=np.linalg.inv(covariance)).min(axis=1)
    guard = kc.layers.ActivationGuard().adapt(x, classes)
    _, reasons, scores = verdict(guard, [*points, [0, 50]])
    # In two dimensions, 1% of a Gaussian lies beyond a distance of sqrt(2 ln 100).
    np.testing.assert_allclose(scores[:4], expected / np.sqrt(2 * np.log(100)), rtol=0.05)
    assert reasons == ["surprise"] * 3 + ["ok", "activation_range"]


def test_dead_neurons_and_more_neurons_than_rows_stay_calibrated():
    def draw(rows):
        return RNG.normal(size=(rows, 600)) * (np.arange(600) % 3 > 0)

    assert 0.02 < 1 - verdict(kc.layers.ActivationGuard(0.05).adapt(draw(600)), draw(2000))[0].mean() < 0.1


@pytest.mark.parametrize("units", [1, 4])
def test_confidence_is_deep_gini_from_logits_or_probabilities(units):
    logits = 3 * RNG.normal(size=(999, units))
    p = np.exp(logits) / (np.exp(logits).sum(1, keepdims=True) + (units == 1))
    gini = 1 - (p**2).sum(1) - (1 - p.sum(1)) ** 2
    for guard, x in ((kc.layers.ConfidenceGuard(0.1), p), (kc.layers.ConfidenceGuard(0.1, from_logits=True), logits)):
        np.testing.assert_allclose(verdict(guard.adapt(x), x)[2], gini / np.sort(gini)[-100], atol=1e-4)
    with pytest.raises(kc.InputError, match="from_logits=True"):
        kc.layers.ConfidenceGuard().adapt(logits)


@pytest.mark.parametrize("name", ["InputGuard", "ActivationGuard", "ConfidenceGuard", "CoverageTap", "DecodeImage"])
def test_an_unadapted_layer_refuses_to_run(name):
    with pytest.raises(kc.InputError, match="adapt"):
        getattr(kc.layers, name)()(np.ones((2, 3), "float32"))


def test_too_few_rows_for_the_rate():
    with pytest.raises(kc.InputError, match="from 50 rows. Give at least 200"):
        kc.layers.InputGuard().adapt(RNG.random((50, 3)))
    with pytest.warns(kc.KerascovWarning, match="twice or half"):
        kc.layers.InputGuard().adapt(RNG.random((300, 3)))


def test_the_tap_passes_its_input_and_counts_as_coverage_does(trained, fashion):
    x, x_test = fashion[0][0][:100], fashion[1][0][:70]
    tap = kc.layers.CoverageTap(sections=50)
    body = keras.Model(trained.input, trained.get_layer("block2_conv1").output)
    model = keras.Model(body.input, keras.layers.Flatten()(tap(body.output)))
    tap.adapt(body.predict(x, verbose=0))
    passed = model.predict(np.concatenate([x_test, np.full_like(x[:1], np.inf)]), batch_size=32, verbose=0)
    np.testing.assert_allclose(passed[:70], body.predict(x_test, verbose=0).reshape(70, -1), atol=1e-5)
    criteria = [kc.coverage.KMNC(50), "nbc", "snac"]
    expected = kc.coverage.measure(model, x_test, x, criteria=criteria, layers=["block2_conv1"])
    assert tap.result() == pytest.approx({"inputs": 70, **expected})
    assert (tap.counts.sum(axis=1) == 70).all()


@pytest.mark.slow_on_jax
def test_layers_adapted_inside_a_model_load_in_a_fresh_process(tmp_path):
    x, inputs = RNG.dirichlet([1, 1, 1], 1000).astype("float32"), keras.Input((3,))
    guards = [kc.layers.InputGuard(), kc.layers.ActivationGuard(), kc.layers.ConfidenceGuard()]
    tap = kc.layers.CoverageTap()
    tapped = tap(inputs)
    model = keras.Model(inputs, [guard(tapped)["score"] for guard in guards])
    for layer in (*guards, tap):
        layer.adapt(x)
    np.savez(tmp_path / "x.npz", x=x[:9], scores=model.predict(x[:9], verbose=0))
    model.save(tmp_path / "model.keras")
    program = f"""
import keras, numpy as np, kerascov.layers
model, stored = keras.saving.load_model({str(tmp_path / "model.keras")!r}), np.load({str(tmp_path / "x.npz")!r})
np.testing.assert_allclose(model.predict(stored["x"], verbose=0), stored["scores"], rtol=1e-5)
print(model.layers[1].result()["inputs"], keras.saving.get_registered_object("kerascov>Guarded").__name__)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["18", "Guarded"], done.stderr
