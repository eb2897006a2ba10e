import numpy as np
import pytest

import kerascov as kc
from kerascov.coverage import DSC, LSC, MDSC, Tracker

pytestmark = pytest.mark.numerical


def test_worked_example():
    criterion = DSC(upper=2, buckets=4)
    profiles = criterion.bucket(np.array([0, 0.1, 0.5, 0.6, 2, 2.5, -1, np.nan, np.inf]))
    assert profiles[:, 0].tolist() == [0, 0, 1, 1, 3, -1, -1, -1, -1]
    state = criterion.update(criterion.start(None), profiles)
    assert (criterion.result(state), state["outside"]) == (0.75, 4)


def test_coverage_is_the_histogram_of_the_scores_and_survives_saving(trained, fashion, tmp_path):
    reference, x = fashion[0][0][:600], fashion[1][0][:200]
    criteria = {
        kc.surprise.DSA("input"): DSC(1.0, buckets=50, anchor="input"),
        kc.surprise.LSA(max_features=8): LSC(30.0, -5.0, 50, max_features=8),
        kc.surprise.MDSA(max_features=8): MDSC(4.0, buckets=50, max_features=8),
    }
    Tracker(trained, [*criteria.values(), "nc"]).adapt(reference).update(x[:77]).save(tmp_path / "half.npz")
    result = Tracker(trained).load(tmp_path / "half.npz").update(x[77:]).result()
    for method, criterion in criteria.items():
        scores = kc.surprise.score(trained, x, reference, method)
        counts = np.histogram(scores, 50, (criterion.lower, criterion.upper))[0]
        assert 0 < result[criterion.name] == np.mean(counts > 0)
        assert 0 < result.details[criterion.name]["outside"] == len(x) - counts.sum()


def test_limits_come_from_the_user_or_from_held_out_scores():
    with pytest.raises(kc.InputError, match="upper limit"):
        MDSC()
    with pytest.raises(kc.InputError, match="above lower"):
        LSC(upper=-1)
    fitted = MDSC.from_scores([3, np.nan, 1, np.inf], buckets=7)
    assert (fitted.lower, fitted.upper, fitted.buckets) == (1, 3, 7)
