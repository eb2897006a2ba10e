import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops
from scipy import stats

import kerascov as kc
from kerascov._src.core import random
from kerascov._src.problem.threats.lp import LpBall

pytestmark = pytest.mark.numerical


@given(seed=st.integers(0, 2**16), norm=st.sampled_from(["linf", "l2"]), levels=st.sampled_from([None, 16]))
def test_projection_lands_in_the_threat_and_stays_there(seed, norm, levels):
    rng = np.random.default_rng(seed)
    eps, mask = rng.uniform(0.05, 1, 6), rng.random(6) < 0.7
    region = LpBall.of(kc.Threat(eps, norm, (-1, 2), mask=mask, levels=levels), (6,))
    x0 = (rng.integers(0, 16, (9, 6)) / 5 - 1).astype("float32")
    projected = region.project(ops.convert_to_tensor(x0 + rng.normal(size=x0.shape), "float32"), x0)
    x = ops.convert_to_numpy(region.snap(projected, x0))
    assert np.linalg.norm((x - x0) / eps, np.inf if norm == "linf" else 2, axis=1).max() <= 1.001
    assert -1 <= x.min() <= x.max() <= 2
    np.testing.assert_array_equal(x[:, ~mask], x0[:, ~mask])
    np.testing.assert_allclose(region.project(projected, x0), projected, atol=1e-6)
    if levels:
        np.testing.assert_allclose(x * 5, np.round(x * 5), atol=1e-5)


def test_noise_is_uniform_in_the_ball_and_follows_the_index():
    keys = random.keys(0, np.arange(4000))
    linf, l2 = (np.asarray(LpBall.of(kc.Threat(0.5, norm), (3,)).noise(keys)) for norm in ("linf", "l2"))
    assert stats.kstest(linf.ravel(), "uniform", (-0.5, 1)).pvalue > 0.01
    assert np.abs(np.corrcoef(linf.T) - np.eye(3)).max() < 0.05
    assert stats.kstest((np.linalg.norm(l2, axis=1) / 0.5) ** 3, "uniform").pvalue > 0.01
    np.testing.assert_array_equal(random.keys(0, np.array([7, 3])), keys[[7, 3]])
    assert not np.isin(random.keys(1, np.arange(100)), keys).any()


def test_a_space_maps_arrays_to_pictures_and_back():
    space = kc.InputSpace((0, 255), mean=(10, 20, 30), std=(2, 4, 8), channel_order="bgr", data_format="channels_first")
    x = np.array([(0 - 10) / 2, (51 - 20) / 4, (255 - 30) / 8], "float32").reshape(1, 3, 1, 1)
    np.testing.assert_allclose(space.to_images(x).ravel(), [1, 0.2, 0], atol=1e-6)
    np.testing.assert_allclose(space.from_images(space.to_images(x)), x, atol=1e-5)
    np.testing.assert_allclose(LpBall.of(kc.Threat(8, space=space), (3, 1, 1)).radius.ravel(), [4, 2, 1])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: kc.Threat(-0.1), "negative"),
        (lambda: kc.Threat(np.nan), "finite"),
        (lambda: kc.Threat(0.1, "l1"), "'linf', 'l2'"),
        (lambda: kc.Threat(0.1, bounds=(1, 0)), "lowest, highest"),
        (lambda: kc.Threat(0.1, bounds=(0, 1), space=kc.InputSpace()), "not both"),
        (lambda: kc.InputSpace(std=0), "positive"),
        (lambda: LpBall.of(kc.Threat([0.1, 0.2]), (3,)), r"eps has shape \(2,\)"),
        (lambda: kc.Threat(0.1).check_inputs(np.array([[0.0, 255]])), r"0 to 255, outside the bounds \(0, 1\)"),
        (lambda: kc.Threat(0.1, levels=256).check_inputs(np.array([[0.3]])), "256 levels"),
    ],
)
def test_bad_threats_name_their_fault(make, message):
    with pytest.raises(kc.InputError, match=message):
        make()


@pytest.mark.parametrize(("eps", "high", "top"), [(8, 1, 1), (0.03, 255, 255), (8, 255, 1)])
def test_a_budget_meant_for_another_scale_warns(eps, high, top):
    with pytest.warns(kc.KerascovWarning, match="Was it"):
        kc.Threat(eps, bounds=(0, high)).check_inputs(np.array([[0.0, top]]))
