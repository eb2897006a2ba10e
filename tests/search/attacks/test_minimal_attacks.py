import itertools

import keras
import numpy as np
import pytest
from keras import ops

import kerascov as kc
from kerascov._src import backend
from kerascov._src.core import random
from kerascov._src.search.attacks import jsma, searches
from kerascov.attacks import CW, JSMA, PGD, CoveragePreservingPGD, Square
from tests import gallery

pytestmark = pytest.mark.numerical
X0 = np.array([[0.6, 0.4]], "float32")


def test_cw_worked_example(toy):
    found = CW()(toy, X0, [0])
    assert np.linalg.norm(found.x - X0) == pytest.approx(0.138675, abs=1e-4)
    np.testing.assert_allclose(found.x, [[0.5231, 0.5154]], atol=3e-3)


@pytest.mark.parametrize("bounds", [(-3, 4), (-np.inf, np.inf)])
def test_cw_finds_each_inputs_distance_to_a_linear_boundary(bounds):
    case = gallery.case(gallery.one_logit)
    exact = np.abs(case.outputs(case.x)[:, 0]) / np.linalg.norm(2 * case.model.get_weights()[0])
    found = CW(steps=300, learning_rate=0.003, space=kc.InputSpace(bounds))(case.model, case.x)
    assert found.success.all()
    np.testing.assert_allclose(np.linalg.norm(found.x - case.x, axis=1), exact, rtol=0.02, atol=1e-3)


def test_cw_returns_failures_and_clean_errors_unchanged(toy):
    found = CW(kc.Threat(0.13, "l2"), 100)(toy, np.repeat(X0, 2, axis=0), [0, 1])
    assert found.success.tolist() == [False, True]
    np.testing.assert_array_equal(found.x, found.x0)


def test_jsma_picks_the_pair_that_the_full_table_would():
    rng = np.random.default_rng(0)
    gain, drop = rng.normal(size=(2, 200, 12)).astype("float32") - rng.random((200, 1), "float32") * 2
    domain = rng.random((200, 12)) < 0.8
    gain[0, :4], drop[0, :4], domain[0] = (0.5, 0.3, -0.1, 0.4), (0.2, 0.4, 0.6, -0.3), np.arange(12) < 4
    gain[1], drop[1], domain[1] = 1, 1, np.arange(12) > 2
    pairs, exists = backend.compile(lambda rows, _: jsma.best_pair(*rows))((gain, drop, domain))
    assert [np.flatnonzero(pair).tolist() for pair in pairs[:2]] == [[0, 1], [3, 4]]
    assert 20 < exists.sum() < 180
    for a, b, allowed, pair in zip(gain, drop, domain, pairs, strict=True):
        sums = {(i, j): (a[i] + a[j], b[i] + b[j]) for i, j in itertools.combinations(np.flatnonzero(allowed), 2)}
        scores = {key: s * t for key, (s, t) in sums.items() if s > 0 and t > 0}
        assert tuple(np.flatnonzero(pair)) == max(scores, key=scores.get, default=())


@pytest.mark.parametrize("options", [{}, {"theta": -1, "saliency": "probabilities"}])
def test_jsma_saturates_few_pixels(options, trained, fashion):
    x = fashion[1][0][:16]
    found = JSMA(**options)(trained, x)
    changed = found.x != x
    assert found.success.mean() > 0.8
    assert changed.sum(axis=(1, 2, 3)).max() <= 78
    assert set(found.x[changed]) == {0.0 if options else 1.0}


def test_square_windows_shrink_as_published_and_reach_every_place():
    assert searches.sides(28, 28, "linf")[:3].tolist() == [25, 18, 13]
    assert np.linalg.norm(searches.bumps(5)) == pytest.approx(1)
    keys = ops.convert_to_tensor(random.keys(0, np.arange(300)))
    masks = np.asarray(searches._window(keys, ops.full((300,), 2, "int32"), 4, 5)[0])
    assert (masks.sum(axis=(1, 2, 3)) == 4).all()
    assert len(np.unique(masks, axis=0)) == 3 * 4


@pytest.mark.parametrize(("norm", "share"), [("linf", 0.95), ("l2", 0.5)])
@pytest.mark.parametrize("search", [Square, kc.attacks.RandomSearch])
@pytest.mark.slow_on_jax
def test_searches_near_a_linear_models_optimum_without_gradients(search, norm, share):
    keras.utils.set_random_seed(0)
    frozen = keras.layers.Lambda(ops.stop_gradient)
    model = gallery.sequential((6, 6, 2), frozen, keras.layers.Flatten(), keras.layers.Dense(1))
    kernel, x = model.get_weights()[0], gallery.uniform(6, 6, 2)[:8]
    model.set_weights([kernel, np.array([-50.0])])
    found = search(kc.Threat(0.5, norm, (-1, 2)), 1500)(model, x)
    gain = (found.x - x).reshape(8, -1) @ kernel
    assert gain.min() > share * 0.5 * np.linalg.norm(kernel[:, 0], 1 if norm == "linf" else 2)
    assert (found.cost.forward, found.cost.backward) == (8 * 1501, 0)


@pytest.mark.parametrize("criteria", [["nc", "nbc", "snac", "tknc"], ["kmnc"], ["tknp"]])
@pytest.mark.slow_on_jax
def test_coverage_preserving_findings_add_nothing_where_plain_ones_do(criteria, trained, fashion):
    x, threat = fashion[1][0][:12], kc.Threat(0.15)
    tracker = kc.coverage.Tracker(trained, criteria, layers=["block2_conv1", "block2_pool1"])
    tracker.adapt(x).update(x)

    def gains(cases):
        return sum(tracker.gain(cases).values()) > 0

    found = CoveragePreservingPGD(threat, tracker, 20)(trained, x)
    plain = PGD(threat, 20)(trained, x)
    assert not gains(found.x[found.success]).any()
    assert found.success.sum() > (plain.success & ~gains(plain.x)).sum()
    assert tracker.result().inputs == 12


def test_coverage_preserving_needs_its_inputs_in_the_suite(trained, fashion):
    x = fashion[1][0]
    attack = CoveragePreservingPGD(kc.Threat(0.1), kc.coverage.Tracker(trained, ["nc"]).update(x[:1]))
    with pytest.raises(kc.InputError, match="tracker.update"):
        attack(trained, x[1:20])
