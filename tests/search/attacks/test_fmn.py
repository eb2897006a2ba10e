import keras
import numpy as np
import pytest
from scipy import optimize

import kerascov as kc
from tests import gallery

ORDERS = {"linf": np.inf, "l2": 2, "l1": 1, "l0": 0}


@pytest.fixture(scope="module")
def linear():
    rng = np.random.default_rng(0)
    w, b = rng.normal(size=(12, 5)) * rng.uniform(0.2, 2, (12, 1)) * rng.uniform(0.5, 2, 5), rng.normal(size=5)
    model = keras.Sequential([keras.Input((12,)), keras.layers.Dense(5)])
    model.set_weights([w, b])
    x = rng.uniform(size=(30, 12)).astype("float32")
    return model, x, (x @ w + b).argmax(axis=1)


def to_plane(norm, slope, room, gap):
    """The least size of a move within its room that gains the gap."""
    if slope @ room < gap:
        return np.inf
    if norm == "l1":
        return optimize.linprog(np.ones(len(slope)), [-slope], [-gap], bounds=[(0, r) for r in room]).fun
    if norm == "l0":
        return np.searchsorted(np.cumsum(np.sort(slope * room)[::-1]), gap) + 1
    shape = slope if norm == "l2" else 1
    reach = optimize.brentq(lambda t: slope @ np.minimum(room, t * shape) - gap, 0, 1e6)
    return np.linalg.norm(np.minimum(room, reach * shape), ORDERS[norm])


def exact(norm, model, x, y, free=1, rivals=None):
    w, b = (part.astype(float) for part in model.get_weights())
    found = []
    for at, (point, own) in enumerate(zip(x, y, strict=True)):
        others = set(range(len(b))) - {own} if rivals is None else [rivals[at]]
        planes = [(w[:, k] - w[:, own], (point @ w + b)[own] - (point @ w + b)[k]) for k in others]
        found.append(min(to_plane(norm, abs(g), free * np.where(g > 0, 1 - point, point), gap) for g, gap in planes))
    return np.array(found)


@pytest.mark.numerical
@pytest.mark.parametrize("norm", ORDERS)
def test_it_finds_a_linear_models_exact_distances_inside_the_box(norm, linear):
    model, x, y = linear
    found = kc.attacks.FMN(norm)(model, x, y)
    assert (model.predict(found.x, verbose=0).argmax(axis=1) != y).all() and 0 <= found.x.min() <= found.x.max() <= 1
    assert found.distance == pytest.approx(np.linalg.norm(found.x - x, ORDERS[norm], axis=1), rel=1e-4)
    ratios = found.distance / exact(norm, model, x, y)
    assert ratios.min() > 0.999 and np.quantile(ratios, 0.9 if norm == "l0" else 1) < 1.02
    assert np.mean(found.distance <= found.breaking_point) >= 0.5 > np.mean(found.distance < found.breaking_point)


def test_distances_are_in_pixels_and_a_clean_error_is_at_0(linear):
    model, x, y = linear
    wrong = np.where(np.arange(len(y)) < 5, (y + 1) % 5, y)
    found = kc.attacks.FMN("l2", kc.InputSpace((10, 265), 10, 255))(model, x, wrong)
    assert found.distance[:5].tolist() == [0] * 5 and found.to_frame().distance[5] == found.distance[5]
    assert found.distance[5:] == pytest.approx(255 * exact("l2", model, x, y)[5:], rel=0.02)


def test_a_threat_gives_its_mask_and_its_budget(linear):
    model, x, y = linear
    free = np.arange(12) % 2 == 0
    threat, truth = kc.Threat(0.2, mask=free), exact("linf", model, x, y, free)
    found = kc.attacks.FMN(threat)(model, x, y)
    assert (found.x[:, ~free] == x[:, ~free]).all() and 0 < found.success.sum() < len(x)
    assert found.distance == pytest.approx(np.where(truth < 0.2, truth, np.inf), rel=0.02)
    curve = kc.robustness_curve(model, x, y, threat, [0, 0.1, 0.4], "fmn")
    assert curve.robust_accuracy == tuple(np.mean(truth > eps) for eps in curve.eps)
    assert curve.breaking_point == pytest.approx(np.sort(truth)[14], rel=0.02)


def test_a_target_is_reached(linear):
    model, x, y = linear
    target = np.argsort(model.predict(x, verbose=0), axis=1)[:, -2]
    found = kc.attacks.FMN("l2")(model, x, y, target=target)
    assert (model.predict(found.x, verbose=0).argmax(axis=1) == target).all()
    assert np.median(found.distance / exact("l2", model, x, y, rivals=target)) == pytest.approx(1, abs=0.02)


def test_on_a_trained_model_it_breaks_what_apgd_breaks(trained, fashion):
    x, y = (part[:60] for part in fashion[1])
    found = kc.attacks.FMN("linf")(trained, x, y)
    assert (trained.predict(found.x, verbose=0).argmax(axis=1) != y).all()
    assert np.mean(found.distance > 0.03) <= kc.evaluate(trained, x, y, kc.Threat(0.03), "quick").robust_accuracy + 0.02


def test_an_input_without_a_gradient_has_no_distance():
    model, x = gallery.sequential((3,), keras.layers.Lambda(keras.ops.round)), gallery.uniform(3)
    with pytest.warns(kc.KerascovWarning, match="No gradient"):
        found = kc.attacks.FMN("linf")(model, x)
    assert np.isnan(found.distance).all() and np.isnan(found.breaking_point) and (found.x == x).all()


def test_l0_needs_bounds(linear):
    with pytest.raises(kc.InputError, match="finite bounds"):
        kc.attacks.FMN("l0", kc.InputSpace((-np.inf, np.inf)))(*linear)
