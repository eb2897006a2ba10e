import gc
import weakref

import keras
import numpy as np
import pytest
from keras import layers, ops
from scipy import stats

import kerascov as kc
from kerascov._src.problem import data
from kerascov._src.search.attacks.base import AttackBatch
from kerascov.attacks import APGD, PGD, Square
from tests import gallery

THREAT = kc.Threat(0.1)


def warned(result):
    return {check.name for check in result.checks if check.status == "warn"}


@pytest.fixture(scope="module")
def linear():
    """A linear model with data, and each input's exact L∞ distance to a wrong class (0 if wrong already)."""
    rng = np.random.default_rng(0)
    kernel, x = rng.normal(size=(6, 4)), rng.uniform(0.3, 0.7, (150, 6)).astype("float32")
    bias = -0.5 * kernel.sum(axis=0)
    model = gallery.sequential((6,), layers.Dense(4, "softmax"))
    model.set_weights([kernel, bias])
    z = x @ kernel + bias
    y = np.where(np.arange(150) % 10 == 0, z.argmin(axis=1), z.argmax(axis=1))
    slopes = np.abs(kernel.T[y][:, None] - kernel.T).sum(axis=2)
    with np.errstate(invalid="ignore"):
        return model, x, y, np.maximum(np.nanmin((z[np.arange(150), y][:, None] - z) / slopes, axis=1), 0)


@pytest.mark.numerical
def test_the_cascade_finds_a_linear_models_exact_robust_accuracy(linear):
    model, x, y, distance = linear
    result, robust = kc.evaluate(model, x, y, kc.Threat(0.05)), distance > 0.05
    np.testing.assert_array_equal(result.robust, robust)
    assert 0.1 < result.robust_accuracy == robust.mean() < result.clean_accuracy == 0.9
    assert result.per_class == {c: robust[y == c].mean() for c in range(4)}
    assert result.interval == pytest.approx(tuple(stats.binomtest(robust.sum(), 150).proportion_ci()))
    np.testing.assert_array_equal(np.asarray(model(result.x)).argmax(axis=1) == y, robust)
    assert np.abs(result.x - x).max() <= 0.05 + 1e-6
    assert [check.status for check in result.checks] == ["pass"] * 9
    stages = result.to_frame()[:5]
    assert "RandomSearch" in stages.attack[4]
    assert stages.attacked.tolist() == (135 - stages.broken.cumsum().shift(fill_value=0)).tolist()


@pytest.mark.numerical
def test_the_curve_is_exact_and_cheaper_than_its_points(linear):
    model, x, y, distance = linear
    eps = [0, 0.01, 0.02, 0.04, 0.06, 0.1]
    curve = kc.robustness_curve(model, x, y, THREAT, eps[::-1], "quick")
    apart = [kc.evaluate(model, x, y, kc.Threat(one), "quick") for one in eps]
    np.testing.assert_allclose(curve.robust_accuracy, [(distance > one).mean() for one in eps], atol=0.007)
    assert curve.cost.passes < 0.6 * sum(result.cost.passes for result in apart)
    np.testing.assert_array_equal(curve.plot().axes[0].lines[0].get_xydata(), curve.to_frame().iloc[:, :2])


def test_a_stream_in_several_chunks_gives_the_same_verdict_and_keeps_few(linear, monkeypatch):
    model, x, y, _ = linear
    threat = kc.Threat(0.05)
    whole = kc.evaluate(model, x, y, threat, "quick")
    monkeypatch.setattr(data, "_MOST_ROWS_PER_CHUNK", 64)
    streamed = kc.evaluate(model, gallery.dataset(x, y), threat=threat, attacks="quick", keep=70)
    np.testing.assert_array_equal(streamed.robust, whole.robust)
    failures = np.flatnonzero(~whole.robust)
    turns = [(y[failures[:i]] == y[row]).sum() for i, row in enumerate(failures)]
    np.testing.assert_array_equal(streamed.indices, np.sort(failures[np.argsort(turns, kind="stable")[:70]]))
    np.testing.assert_allclose(streamed.x, whole.x[streamed.indices], atol=1e-6)
    assert streamed.cost == whole.cost


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="counts rows with a tf.Variable")
def test_broken_inputs_cost_no_further_passes(trained, fashion):
    import tensorflow as tf

    seen = tf.Variable(0)

    def count(x):
        seen.assign_add(tf.shape(x)[0])
        return x

    model = gallery.sequential((28, 28, 1), layers.Lambda(count, output_shape=(28, 28, 1)), trained)
    x, y = (array[:300] for array in fashion[1])
    threat = kc.Threat(0.2)
    result = kc.evaluate(model, x, y, threat, [PGD(threat, 40)], batch_size=64)
    assert result.cost.forward <= int(seen) < 1.1 * result.cost.forward < 0.25 * 300 * 40


class Noisy(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(0)

    def call(self, x):
        return x + keras.random.normal(ops.shape(x), stddev=0.05, seed=self.seeds)


def test_masked_models_are_broken_or_flagged(trained, fashion):
    x, y = (array[:24] for array in fashion[1])
    logits, attacks = keras.Model(trained.input, trained.layers[-1].input), [APGD(THREAT, 20), Square(THREAT, 300)]

    def judged(*stack, **options):
        return kc.evaluate(gallery.sequential((28, 28, 1), *stack), x, y, THREAT, attacks, **options)

    honest = judged(trained)
    assert judged(logits, layers.Rescaling(1000.0), layers.Softmax()).robust_accuracy <= honest.robust_accuracy + 0.05
    assert not honest.warnings

    rounding = judged(layers.Lambda(lambda v: ops.round(v * 32) / 32), trained, checks=True)
    assert {"gradients_exist", "black_box_is_weaker"} <= warned(rounding)
    assert rounding.robust_accuracy == 0 < rounding.undecided

    noisy = judged(Noisy(), trained)
    assert "deterministic" in warned(noisy)
    assert noisy.robust_accuracy <= honest.robust_accuracy + 0.05


def test_each_probe_can_warn(linear):
    model, x, y, _ = linear
    threat = kc.Threat(0.05)
    with pytest.warns(kc.KerascovWarning, match="cannot reach"):
        feeble = PGD(threat, 1, 1e-4, random_start=False)
    assert "iteration_helps" in warned(kc.evaluate(model, x, y, threat, [feeble], checks=True))

    misleading = gallery.sequential((6,), layers.Lambda(lambda v: ops.stop_gradient(2 * v) - v), model)
    result = kc.evaluate(misleading, x, y, threat, [kc.attacks.BIM(threat)], checks=True)
    assert {"noise_is_weaker", "unbounded_attack"} <= warned(result)

    twice = gallery.sequential((6,), model, layers.Softmax())
    assert "outputs_are_logits" in warned(kc.evaluate(twice, x, y, threat, "quick"))


def test_inputs_cut_short_are_undecided_never_robust(linear):
    model, x, y, _ = linear
    result = kc.evaluate(model, x, y, THREAT, time_limit=0)
    assert (result.robust.sum(), result.undecided, result.stop_reason) == (0, 135, "time_limit")
    assert np.isnan(result.robust_accuracy)
    assert result.interval[1] > 0.9
    assert "undecided" in result.warnings[0]


def test_an_attack_under_another_threat_is_refused(linear):
    model, x, y, _ = linear
    with pytest.raises(kc.InputError, match="same threat"):
        kc.evaluate(model, x, y, THREAT, [PGD(kc.Threat(0.01))])
    with pytest.raises(kc.InputError, match="A threat is needed"):
        kc.evaluate(model, x, y)


@pytest.mark.numerical
@pytest.mark.slow_on_jax
def test_a_standardised_resnet_is_attacked_in_pixels(shared):
    (x, y), space = shared.cifar10(n=8), shared.CIFAR_SPACE
    result = kc.evaluate(shared.resnet20(), x, y, kc.Threat(8, space=space, levels=256), "quick")
    pixels = space.to_pixels(result.x)
    assert result.robust_accuracy == 0 < 0.8 < result.clean_accuracy
    assert np.abs(pixels - space.to_pixels(x)).max() == pytest.approx(8, abs=1e-3)
    np.testing.assert_allclose(pixels, np.round(pixels).clip(0, 255), atol=1e-3)


def test_a_curve_on_which_every_input_survives_the_largest_budget(toy):
    curve = kc.robustness_curve(toy, np.array([[0.9, 0.1]]), [0], kc.Threat(0.01), attacks="quick")
    assert set(curve.robust_accuracy) == {1}


def test_a_curve_says_that_it_had_no_labels_or_no_time(toy):
    curve = kc.robustness_curve(toy, [[0.6, 0.4]], threat=THREAT, attacks="quick", time_limit=0)
    assert (curve.labels, curve.stop_reason) == ("predicted", "time_limit")


def test_attacked_inputs_are_freed_without_a_garbage_collection(toy, monkeypatch):
    attack_batches = []

    def noted(job):
        attack_batches.append(weakref.ref(job))
        return job

    x, attacks = np.random.default_rng(0).random((9, 2)), [PGD(THREAT, 2)]
    kc.evaluate(toy, x, None, THREAT, attacks)  # a trace makes cycles of its own
    monkeypatch.setattr(
        AttackBatch, "take", lambda job, rows, take=AttackBatch.take, **more: noted(take(job, rows, **more))
    )
    gc.disable()
    try:
        kc.evaluate(toy, iter([x]), None, THREAT, attacks, keep=0)
        assert attack_batches and not any(job() for job in attack_batches)
    finally:
        gc.enable()
