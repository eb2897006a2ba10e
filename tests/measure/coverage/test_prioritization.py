import numpy as np
import pytest

import kerascov as kc
from kerascov.coverage import DSC, Tracker, apfd, cam, ctm
from tests.measure.coverage.truth import identity

pytestmark = pytest.mark.numerical


def plain_cam(profiles, scores):
    order, covered = [], np.zeros(profiles.shape[1], bool)
    while (gains := (profiles & ~covered).sum(axis=1)).any():
        order.append(gains.argmax())
        covered |= profiles[order[-1]]
    return order + [i for i in np.argsort(-scores, kind="stable") if i not in order]


def test_worked_example():
    profiles = np.array([[1, 1, 1, 0, 0], [1, 1, 0, 0, 0], [0, 0, 0, 1, 0], [0, 0, 0, 1, 1]], bool)
    profiles.flags.writeable = False
    faults = [False, False, True, True]
    assert (ctm(profiles).tolist(), apfd(ctm(profiles), faults)) == ([0, 1, 3, 2], 0.25)
    assert (cam(profiles).tolist(), apfd(cam(profiles), faults)) == ([0, 3, 1, 2], 0.375)


@pytest.mark.parametrize(("inputs", "items", "density"), [(1, 1, 1), (9, 5, 0), (301, 77, 0.05), (130, 900, 0.6)])
def test_cam_picks_what_plain_greedy_picks(inputs, items, density):
    profiles = np.random.default_rng(0).random((inputs, items)) < density
    assert cam(profiles).tolist() == plain_cam(profiles, profiles.sum(axis=1))
    assert cam(np.asfortranarray(profiles)).tolist() == cam(profiles).tolist()


def test_bits_are_counted_on_numpy_1_too(monkeypatch):
    monkeypatch.delattr(np, "bitwise_count", raising=False)
    profiles = np.random.default_rng(0).random((40, 100)) < 0.5
    np.testing.assert_array_equal(ctm(profiles), np.argsort(-profiles.sum(axis=1), kind="stable"))


def test_ctm_puts_nan_last():
    assert ctm([1, np.nan, np.inf, 1, -np.inf]).tolist() == [2, 0, 3, 4, 1]


def test_apfd_refuses_a_wrong_order_and_is_nan_without_faults():
    with pytest.raises(kc.InputError, match="permutation"):
        apfd([0, 0, 1], [True, False, False])
    with pytest.raises(kc.InputError, match="one boolean per input"):
        apfd([0, 1, 2], [0, 2, 1])
    with pytest.warns(kc.KerascovWarning, match="0 of the 2"):
        assert np.isnan(apfd([1, 0], [False, False]))


def test_a_tracker_orders_by_profiles_or_by_surprise(trained, fashion):
    reference, (x, y) = fashion[0][0][:600], (part[:300] for part in fashion[1])
    tracker = Tracker(trained, ["kmnc", DSC(buckets=20)]).adapt(reference)
    profiles = tracker.profiles(x, "kmnc")
    assert tracker.prioritize(x, "kmnc").tolist() == plain_cam(profiles, profiles.sum(axis=1))
    surprise = kc.surprise.score(trained, x, reference)
    assert tracker.prioritize(x, "dsc").tolist() == plain_cam(tracker.profiles(x, "dsc"), surprise)
    by_surprise = tracker.prioritize(x, "dsc", "ctm")
    np.testing.assert_array_equal(by_surprise, ctm(surprise))
    assert apfd(by_surprise, np.argmax(trained(x), axis=1) != y) > 0.6
    assert tracker.result().inputs == 0


def test_orders_that_mean_nothing_are_flagged():
    tracker = Tracker(identity(3))
    with pytest.raises(kc.InputError, match="no fixed set of items"):
        tracker.prioritize(np.eye(3), "tknp")
    with pytest.warns(kc.KerascovWarning, match="same score"):
        tracker.prioritize(np.eye(3), "tknc", "ctm")
