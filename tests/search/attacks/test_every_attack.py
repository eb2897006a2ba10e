"""The promises that hold for every attack."""

import io

import keras
import numpy as np
import pytest
from keras import layers, ops
from PIL import Image

import kerascov as kc
from kerascov import attacks
from kerascov._src.problem import data
from tests import gallery

ATTACKS = {
    "fgsm": attacks.FGSM,
    "pgd": lambda threat: attacks.PGD(threat, 10, restarts=2),
    "apgd": lambda threat: attacks.APGD(threat, 10),
    "apgd_dlr": lambda threat: attacks.APGD(threat, 10, loss="dlr"),
    "apgd_targeted": lambda threat: attacks.APGD(threat, 10, loss="targeted"),
    "odi": lambda threat: attacks.ODI(threat, 12),
    "cw": lambda threat: attacks.CW(threat, 30, rounds=3, initial_constant=1, learning_rate=0.1),
    "jsma": lambda threat: attacks.JSMA(threat, gamma=1),
    "square": lambda threat: attacks.Square(threat, 60),
    "search": lambda threat: attacks.RandomSearch(threat, 60),
}
each_attack = pytest.mark.parametrize("make", ATTACKS.values(), ids=ATTACKS)


@pytest.fixture(scope="module")
def confident():
    """A binary model on 0-255 pixels whose sigmoid rounds to 0 or 1, with a second input."""
    keras.utils.set_random_seed(0)
    image, extra = keras.Input((4, 4, 3), name="image"), keras.Input((2,), name="extra")
    joined = layers.Concatenate()([layers.Flatten()(layers.Rescaling(1 / 128, -1)(image)), extra])
    model = keras.Model([image, extra], layers.Activation("sigmoid")(1000 * layers.Dense(1)(joined)))
    x = [(gallery.uniform(4, 4, 3) * 256).astype("uint8"), gallery.uniform(2) / 9]
    return kc.Classifier(model, inputs="image", threshold=0.2), x


@pytest.mark.numerical
@each_attack
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_findings_keep_the_threat_survive_png_and_ignore_the_batch_size(make, norm, confident):
    if norm == "l2" and keras.backend.backend() == "jax" and make is not ATTACKS["square"]:
        pytest.skip("the same code as on TensorFlow, and slow to compile")
    classifier, (images, extra) = confident
    eps, mask = np.array([20.5, 40, 30]) * (1 if norm == "linf" else 5), np.arange(48).reshape(4, 4, 3) % 5 > 0
    attack = make(kc.Threat(eps, norm, (0, 255), mask=mask, levels=256))
    found = attack(classifier, [images, extra])

    change = (found.x[0] - images).reshape(len(images), -1, 3) / eps
    assert np.linalg.norm(change.reshape(len(images), -1), np.inf if norm == "linf" else 2, axis=1).max() <= 1 + 1e-6
    np.testing.assert_array_equal(found.x[0][:, ~mask], images[:, ~mask])
    np.testing.assert_array_equal(found.x[1], extra)
    file = io.BytesIO()
    Image.fromarray(np.vstack(found.x[0]).astype("uint8")).save(file, "PNG")
    reloaded = np.reshape(Image.open(file), images.shape).astype("float32")
    np.testing.assert_array_equal(reloaded, found.x[0])
    np.testing.assert_array_equal(
        (np.asarray(classifier.model([reloaded, extra]))[:, 0] > 0.2) != found.y, found.success
    )
    assert found.flipped.mean() > 0.2
    assert found.labels == "predicted"
    in_pieces = attack(classifier, [images, extra], batch_size=16)
    assert np.mean(np.abs(in_pieces.x[0] - found.x[0]).max(axis=(1, 2, 3)) <= 1) > 0.9


@each_attack
def test_a_target_is_reached_and_no_budget_changes_nothing(make):
    case = gallery.case(gallery.nested_backbone)
    target = (case.y + 1) % 4
    found = make(kc.Threat(0.6))(case.model, case.x, case.y, target=target)
    np.testing.assert_array_equal(case.predict(found.x) == target, found.success)
    assert found.success.mean() > 0.5
    np.testing.assert_array_equal(make(kc.Threat(0))(case.model, case.x).x, case.x)


@pytest.mark.parametrize("name", ["pgd", "cw", "jsma"])
def test_a_missing_gradient_is_reported(name):
    model = gallery.sequential((5,), layers.Lambda(ops.round), layers.Dense(3))
    with pytest.warns(kc.KerascovWarning, match="No gradient reaches"):
        found = ATTACKS[name](kc.Threat(0.01))(model, gallery.uniform(5))
    np.testing.assert_array_equal(found.zero_gradient, ~found.success)


def test_an_interrupt_or_a_time_limit_keeps_what_was_found(trained, fashion, monkeypatch):
    x, attack, put = fashion[1][0][:64], attacks.PGD(kc.Threat(0.2), 10), data.put

    def interrupted(state, rows, after):
        put(state, rows, after)
        if after["done"].all():  # the first batch has taken its steps
            raise KeyboardInterrupt

    monkeypatch.setattr(data, "put", interrupted)
    with pytest.warns(kc.KerascovWarning, match="interrupted"):
        found = attack(trained, x, batch_size=16)
    assert found.success[:16].mean() > 0.8
    assert found.undecided[16:].all()
    with pytest.warns(kc.KerascovWarning, match="time_limit"):
        assert attack(trained, x, time_limit=0).undecided.all()
