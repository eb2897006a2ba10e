import numpy as np
import pytest

import kerascov as kc
from kerascov.coverage import NLC, Tracker
from tests.measure.coverage.truth import identity, rows

pytestmark = pytest.mark.numerical

TWO, FIRST = identity(2), rows([0, 0], [2, 1], [4, -1])


@pytest.mark.parametrize(("gain_only", "after"), [(False, 0.875), (True, 1.166667)])
def test_worked_example(gain_only, after):
    tracker = Tracker(TWO, NLC(gain_only), layers="same")
    assert tracker.update(FIRST).result()["nlc"] == pytest.approx(1.166667)
    assert tracker.gain(rows([2, 0]))["nlc"] == pytest.approx([after - 1.166667], abs=1e-6)
    assert tracker.update(rows([2, 0])).result()["nlc"] == pytest.approx(after)


def test_gain_only_judges_each_batch_and_can_start_from_one_input():
    tracker = Tracker(TWO, NLC(gain_only=True), layers="same", batch_size=1)
    assert tracker.update(FIRST[:1]).result()["nlc"] == 0
    assert tracker.update(rows([2, 1], [1, 0.5], [4, -1], [2, 0])).result()["nlc"] == pytest.approx(1.166667)


def test_merged_shards_give_the_covariances_of_the_weighted_layers(trained, fashion):
    x = fashion[1][0][:300]
    layers = kc.activations(trained, x, ["block1_conv1", "block2_conv1", "before_softmax"])
    expected = {path: np.abs(np.cov(values.T, ddof=0)).mean() for path, values in layers.items()}
    result = Tracker(trained, "nlc").update(x[:70]).merge(Tracker(trained, "nlc").update(x[70:])).result()
    assert result.by_layer["nlc"] == pytest.approx(expected, rel=1e-5)
    assert result["nlc"] == pytest.approx(sum(expected.values()), rel=1e-5)
