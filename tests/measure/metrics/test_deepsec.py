import keras
import numpy as np
import pytest
from keras import layers, ops
from skimage.metrics import structural_similarity

import kerascov as kc
from kerascov import metrics
from kerascov._src.measure import deepsec
from tests import gallery

pytestmark = pytest.mark.numerical


def table(probabilities):
    """A model that gives row i of the probabilities to the i-th one-hot input."""
    model = gallery.sequential((len(probabilities),), layers.Dense(len(probabilities[0]), "softmax", use_bias=False))
    model.set_weights([np.log(probabilities)])
    return model


def test_confidence_and_distance_worked_examples():
    model = table([[0.2, 0.7, 0.1], [0.6, 0.3, 0.1], [0.1, 0.4, 0.5]])
    found = metrics.attack(model, np.eye(3), [0, 0, 1], np.eye(3)[[1, 1, 2]], seconds=0.15)
    actual = [found.mr, found.mr_of_correct, found.acac, found.actc, found.nte, found.cc]
    assert actual == pytest.approx([2 / 3, 1 / 2, 0.6, 0.3, 0.3, 0.05], abs=1e-5)
    assert np.isnan(found.ass)
    assert "images" in found.notes[0]

    model, space = table(np.tile([0.9, 0.1], (4, 1))), kc.InputSpace((-1, 1))
    x, x0 = 2 * np.array([[[0.3, 0.6, 0.4, 0]], [[0, 0.6, 0.8, 0]]]) - 1
    found = metrics.attack(model, x, [0], x0, space=space)
    actual = [found[name] for name in ("ALD_0", "ALD_2", "ALD_inf", "l0", "l2", "linf")]
    assert actual == pytest.approx([1, 0.5, 0.5, 0.5, 0.5, 0.4], abs=1e-5)
    none = metrics.attack(model, x, [1], x0, space=space)
    assert np.isnan(none.acac) and "0 examples succeed" in none.notes[0]


def test_image_worked_examples():
    clean = (np.arange(64).reshape(1, 8, 8, 1) / 63).astype("float32")
    changed = clean + 0.25 * (np.arange(64) == 27).reshape(clean.shape)
    assert deepsec.ssim(clean, changed) == pytest.approx(0.990510, abs=1e-5)
    assert deepsec.sensitivity_distance(clean, changed, "inverse") == pytest.approx(2.392597, abs=1e-5)
    assert deepsec.sensitivity_distance(clean, changed, "deepsec") == pytest.approx(0.223878, abs=1e-5)

    model = gallery.sequential((8, 8, 1), layers.Lambda(lambda v: ops.max(v, axis=(1, 2)) - 200 / 255))
    model = kc.Classifier(model, from_logits=True)
    x = np.stack([(changed - clean)[0] > 0, np.ones((8, 8, 1))])
    found, poor = (metrics.attack(model, x, [0, 0], 0 * x, jpeg_quality=quality) for quality in (90, 1))
    assert (found.rgb, found.ric, poor.ric) == (0.5, 1, 0.5)
    assert "leaves out 2" in found.notes[0]


def test_ssim_equals_scikit_image():
    a, b = np.random.default_rng(0).random((2, 3, 9, 12, 3))
    b = (a + b) / 2
    expected = [structural_similarity(*pair, data_range=1, channel_axis=2) for pair in zip(a, b, strict=True)]
    np.testing.assert_allclose(deepsec.ssim(a, b), expected, atol=1e-9)


def test_an_attacks_result_brings_its_own_labels_target_and_time(trained, fashion):
    x, y = (array[:20] for array in fashion[1])
    found = kc.attacks.PGD(kc.Threat(0.1), 5)(trained, x, y, target=(y + 1) % 10)
    described = metrics.attack(trained, found)
    assert 0 < described.mr == found.success.mean() < 1
    assert (described.linf, described.cc) == pytest.approx((0.1, found.cost.seconds / 20), abs=1e-6)
    assert np.isfinite(described.to_frame().value).all()


def test_defence_worked_example():
    p, q = (table([[v, 1 - v] for v in first]) for first in ([0.9, 0.4, 0.3, 0.2, 0.6], [0.7, 0.8, 0.6, 0.1, 0.3]))
    found = metrics.defence(p, q, np.eye(5), keras.utils.to_categorical([0, 0, 1, 1, 1]))
    assert found.to_frame().value.tolist() == pytest.approx([0.2, 0.4, 0.2, 0.15, 0.021198], abs=1e-5)


def test_results_bring_their_own_rates_and_units(toy):
    x, threat = np.random.default_rng(0).random((60, 2), dtype="float32"), kc.Threat(0.1, bounds=(0, 2))
    y, attack = (x[:, 0] < x[:, 1]).astype(int), kc.attacks.FGSM(threat)
    whole, streamed = (
        metrics.attack(toy, kc.evaluate(toy, *given, threat, [attack], keep=5))
        for given in ((x, y), (gallery.dataset(x, y), None))
    )
    assert 0 < streamed.mr_of_correct == whole.mr_of_correct < streamed.mr == whole.mr < 1
    assert any("first 5 failures" in note for note in streamed.notes)
    selected = metrics.attack(toy, kc.selection.select(toy, attack(toy, x, y), 60))
    assert (selected.linf, np.isnan(selected.cc)) == (pytest.approx(0.05, abs=1e-3), True)
    assert metrics.attack(toy, kc.attacks.JSMA(gamma=1, space=kc.InputSpace((-1, 1)))(toy, -x, y)).inputs == 60
