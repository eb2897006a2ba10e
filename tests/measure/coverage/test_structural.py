import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import kerascov as kc
from kerascov.coverage import KMNC, NBC, NC, SNAC, TKNC, TKNP, Tracker, measure
from tests.measure.coverage import truth
from tests.measure.coverage.truth import identity, rows

pytestmark = pytest.mark.numerical

# For dense layers the two mean the same, but one runs in NumPy and the other compiled.
BOTH_PATHS = pytest.mark.parametrize("granularity", ["channel", "element"])
THREE = identity(3)
REFERENCE = rows([0, 0, 1], [4, 0, 3])
SUITE = rows([0, 0, 1], [2, 0, 1.5], [5, 0.5, 0.5], [4, 0, 3])


@BOTH_PATHS
def test_worked_example(granularity):
    expected = {
        NC(0, "none", name="raw_0"): 1,
        NC(0.5, "none", name="raw_half"): 2 / 3,
        NC(0, name="scaled_0"): 2 / 3,
        NC(0.5): 2 / 3,
        KMNC(2): 5 / 6,
        NBC(): 1 / 2,
        SNAC(): 2 / 3,
        TKNC(1, name="tknc_1"): 2 / 3,
        TKNP(1, name="tknp_1"): 2,
        TKNC(2): 1,
        TKNP(2): 2,
        TKNC(7, name="wider_than_the_layer"): 1,
    }
    result = measure(THREE, SUITE, REFERENCE, criteria=list(expected), granularity=granularity)
    assert dict(result) == pytest.approx({criterion.name: value for criterion, value in expected.items()})
    assert result.details["kmnc"] == {"dead_neurons": 1}


def test_scaling_comes_before_the_channel_mean():
    image = np.stack([rows(0, 4, 0, 0), rows(2, 2, 8, 4)], axis=-1).reshape(1, 2, 2, 2)
    criteria = [NC(threshold, name=str(threshold)) for threshold in (0.124, 0.125, 0.499, 0.5)]
    assert list(measure(identity(2, 2, 2), image, criteria=criteria).values()) == [1, 0.5, 0.5, 0]


@pytest.mark.parametrize("options", [{}, {"max_value": 1.0}, {"negative_slope": 0.5}, {"threshold": 1.0}], ids=str)
def test_a_relu_layer_is_scaled_by_its_own_extremes(options):
    stack = [keras.layers.Rescaling(2.0, name="before"), keras.layers.ReLU(name="relu", **options)]
    model = keras.Sequential([keras.Input((3,)), *stack])
    x = np.random.default_rng(0).normal(size=(60, 3)).astype("float32")
    expected = np.hstack([truth.scaled(output) for output in truth.layer_outputs(model, x, ["before", "relu"])])
    np.testing.assert_array_equal(Tracker(model, "nc").profiles(x), expected > 0.5)


def test_a_constant_layer_scales_to_zero_and_a_lone_scalar_is_not_scaled():
    assert measure(identity(7, 7, 3), np.full((1, 7, 7, 3), 0.1), criteria=NC(0))["nc"] == 0
    tracker = Tracker(identity(1), "nc")
    assert tracker.gain(rows([0.4], [0.6]))["nc"].tolist() == [0, 1]


@pytest.mark.parametrize("sections", [1, 15, 16, 31, 32, 1000])
@BOTH_PATHS
def test_an_inner_boundary_belongs_to_the_upper_section(sections, granularity):
    tracker = Tracker(identity(1), KMNC(sections, granularity=granularity)).adapt(rows([0], [sections]))
    values = np.arange(-1, sections + 2, dtype="float32")[:, None]
    expected = np.eye(sections, dtype=bool)[[0, *range(sections), -1, 0]]
    expected[[0, -1]] = False
    np.testing.assert_array_equal(tracker.profiles(values), expected)
    tracker.update(values[::2])
    np.testing.assert_array_equal(tracker.state.states["kmnc"]["covered"], expected[::2].any(axis=0))


def test_corners_lie_sigmas_beyond_the_range():
    reference = rows([0, 0, 0], [2, 2, 2], [0, 0, 0], [2, 2, 2])  # a standard deviation of 1
    suite = rows([4, 4.01, -2.01], [-2, 1, 1])
    result = measure(THREE, suite, reference, criteria=[NBC(2), SNAC(2)], batch_size=3)
    assert dict(result) == pytest.approx({"nbc": 2 / 6, "snac": 1 / 3})


@pytest.mark.parametrize(("width", "k"), [(5, 3), (1200, 3), (1201, 20)])
@BOTH_PATHS
def test_top_k_ties_go_to_the_lower_index(width, k, granularity):
    values = np.random.default_rng(0).integers(-300, 2, (50, width)).astype("float32")
    values[0], values[0, :3] = 0.0, -0.0
    expected = np.zeros(values.shape, bool)
    np.put_along_axis(expected, np.argsort(-values, axis=1, kind="stable")[:, :k], True, axis=1)
    np.testing.assert_array_equal(Tracker(identity(width), TKNC(k, granularity=granularity)).profiles(values), expected)


@given(arrays("float32", (12, 3), elements=st.integers(-4, 6)), st.permutations(range(12)), st.integers(1, 12))
def test_order_and_batching_do_not_matter_and_nothing_falls(suite, order, batch_size):
    tracker = Tracker(THREE, batch_size=batch_size).adapt(REFERENCE)
    half = tracker.update(suite[order[:6]]).result()
    whole = tracker.update(suite[order[6:]]).result()
    assert dict(whole) == pytest.approx(truth.structural([suite], [REFERENCE]))
    assert all(half[name] <= whole[name] for name in whole)


@pytest.mark.parametrize("granularity", ["channel", "element"])
def test_a_trained_model_agrees_with_numpy(trained, fashion, granularity):
    reference, x = fashion[0][0][:300], fashion[1][0][:601]
    result = measure(trained, x, reference, granularity=granularity)
    names = list(result.settings["nc"]["layers"])
    expected = truth.structural(*(truth.layer_outputs(trained, part, names) for part in (x, reference)), granularity)
    # Values on a boundary may fall to either side with the last bit of a float32 kernel.
    assert dict(result) == pytest.approx(expected, abs=2e-3, rel=2e-3)
    assert (result.inputs, result.cost.forward) == (601, 901)


def test_the_reference_itself_reaches_no_corner(trained, fashion):
    x = fashion[0][0][:300]
    result = measure(trained, x, x)
    assert (result["nbc"], result["snac"]) == (0, 0)


@pytest.mark.parametrize(("version", "count"), [(1, 52), (4, 148), (5, 268)])
def test_deepxplore_lenets_have_their_published_sizes(shared, version, count):
    found = kc.activations(shared.deepxplore_lenet(version), np.zeros((1, 28, 28, 1)), "deepxplore")
    assert sum(values.shape[1] for values in found.values()) == count
