import dataclasses

import numpy as np
import pytest
from scipy import ndimage, stats

import kerascov as kc
from kerascov._src import backend
from kerascov._src.core.context import RunContext
from kerascov._src.problem import data
from kerascov.threats import Corruptions, Spatial

THREAT = Corruptions(["darkness", "contrast"], (3, 5))


@pytest.fixture(scope="module")
def truth(trained, fashion):
    """(x, y, whether the model is right on each when clean and under each variation)."""
    x, y = (array[:150] for array in fashion[1])
    mean = x.mean(axis=(1, 2), keepdims=True)
    made = [x, 0.5 * x, 0.2 * x, mean + 0.4 * (x - mean), mean + 0.15 * (x - mean)]
    return x, y, np.array([np.argmax(trained(images), axis=1) == y for images in made])


@pytest.mark.numerical
def test_a_sweep_equals_predict_on_images_made_by_hand(trained, truth):
    x, y, right = truth
    table = kc.sweep(trained, x, y, THREAT, seen=["contrast"], batch_size=64)
    frame = table.to_frame()
    assert frame[["variation", "severity", "seen"]].values.tolist()[1:3] == [
        ["darkness", 5, False],
        ["contrast", 3, True],
    ]
    np.testing.assert_allclose(frame.accuracy, right[1:].mean(axis=1))
    np.testing.assert_allclose(
        frame.loc[0, ["low", "high"]].tolist(), stats.binomtest(right[1].sum(), 150).proportion_ci()
    )
    figures = (
        table.clean_accuracy,
        table.mean_accuracy,
        table.robust_accuracy,
        table.seen_accuracy,
        table.unseen_accuracy,
    )
    np.testing.assert_allclose(
        figures, [part.mean() for part in (right[0], right[1:], right.all(0), right[3:], right[1:3])]
    )
    assert table.per_class == pytest.approx({c: right[1:, y == c].mean() for c in range(10)})
    assert table.cost.forward == 150 * 5 and table.stop_reason is None
    streamed = kc.sweep(trained, ((x[i : i + 7], y[i : i + 7]) for i in range(0, 150, 7)), threat=THREAT, time_limit=99)
    np.testing.assert_array_equal(streamed.accuracy, table.accuracy)


@pytest.mark.parametrize("attacks", [None, [kc.attacks.RandomDraws(THREAT, 60)]])
def test_an_evaluation_names_the_variation_that_broke_each_input(trained, truth, attacks):
    x, y, right = truth
    result = kc.evaluate(trained, x, y, THREAT, attacks, batch_size=64)
    np.testing.assert_array_equal(result.robust, right.all(axis=0))
    broken = np.flatnonzero(result.correct & ~result.robust)
    assert len(broken) and [name is not None for name in result.variation] == np.isin(np.arange(150), broken).tolist()
    positions = np.array([list(map(str, THREAT.variations)).index(name) for name in result.variation[broken]], "int32")
    assert not right[1 + positions, broken].any()
    np.testing.assert_allclose(result.x[broken], THREAT.apply(x[broken], positions), atol=1e-6)


def test_the_spatial_search_gives_the_grids_figure_for_fewer_passes(trained, fashion):
    x, y = (array[:40] for array in fashion[1])
    turned = [ndimage.rotate(x, a, (1, 2), False, order=1, mode="grid-constant") for a in np.linspace(-20, 20, 31)]
    robust = (trained.predict_on_batch(np.concatenate(turned)).argmax(axis=1).reshape(31, 40) == y).all(axis=0)
    result = kc.evaluate(trained, x, y, Spatial(20, 0))
    assert robust.any() and np.array_equal(result.robust, robust)
    assert result.cost.forward < 31 * robust.sum() + 6 * 40


def test_grey_images_have_no_saturation_and_the_figures_can_be_drawn(trained, fashion):
    x, y = (array[:4] for array in fashion[1])
    table = kc.sweep(trained, x, y, Corruptions(severities=2))
    assert set(Corruptions.NAMES) - set(table.to_frame().variation) == {"saturate"}
    np.testing.assert_array_equal(table.plot().axes[0].images[0].get_array()[:, 0], table.accuracy)
    assert len(kc.sweep(trained, x, y, THREAT).plot_examples().axes) == 2 * 3


def test_no_time_gives_no_figure(trained, truth):
    with pytest.warns(kc.KerascovWarning, match="after 0 inputs"):
        table = kc.sweep(trained, *truth[:2], THREAT, time_limit=0)
    assert np.isnan([table.mean_accuracy, *table.to_frame().accuracy]).all() and table.stop_reason == "time_limit"


def test_mistakes_are_named(trained, toy, truth):
    with pytest.raises(kc.InputError, match="needs images"):
        kc.evaluate(toy, [[3.0, 4.0]], [0], THREAT)
    with pytest.raises(kc.InputError, match="FiniteThreat"):
        kc.sweep(trained, *truth[:2], kc.Threat(0.1))
    with pytest.raises(kc.InputError, match="fog"):
        kc.sweep(trained, *truth[:2], THREAT, seen="fog")
    with pytest.raises(kc.InputError, match=r"hole 1.* NaN"):
        kc.sweep(trained, *truth[:2], Corruptions({"hole": lambda x, _: x + (np.nan if len(x) > 2 else 0)}, 1))


def test_equal_threats_share_a_trace_and_others_never_do(trained, truth, monkeypatch):
    class Own(Corruptions):
        pass

    (x, y, right), own = truth, Own("darkness", 3)
    for threat in (Corruptions("darkness", 3), own):
        assert kc.sweep(trained, x, y, threat).mean_accuracy == right[1].mean()
    with monkeypatch.context() as patch:
        patch.setattr(backend.native, "trace", lambda *_: pytest.fail("traced again"))
        assert kc.sweep(trained, x, y, Corruptions("darkness", 3)).mean_accuracy == right[1].mean()
    # Each is dropped at once, so the next is likely to get its address.
    found = [kc.sweep(trained, x, y, Corruptions("darkness", severity)).mean_accuracy for severity in (3, 5, 3, 5)]
    assert found == [right[1].mean(), right[2].mean()] * 2


def test_a_stopped_sweep_of_sorted_arrays_has_a_fair_sample(trained, truth, monkeypatch):
    x, y = (array[np.argsort(truth[1])] for array in truth[:2])
    monkeypatch.setattr(data, "_MOST_ROWS_PER_CHUNK", 40)

    def stopped(run):
        run.stop_reason = "time_limit" if run.cost.forward > 100 else None
        return bool(run.stop_reason)

    monkeypatch.setattr(RunContext, "stopped", stopped)
    with pytest.warns(kc.KerascovWarning, match=r"after 40 inputs\.$"):
        table = kc.sweep(trained, x, y, THREAT)
    assert len(table.per_class) >= 8 > len(set(y[:40]))


def test_errors_name_the_callers_row_and_what_a_sweep_takes(trained, truth):
    x, y = truth[0].copy(), truth[1]
    x[37] = np.nan
    for message, arguments in {
        r"\b37\b": {"x": x, "y": y, "threat": THREAT},
        "empty": {"x": x[:0], "y": y[:0], "threat": THREAT},
        r"threat=kc\.threats\.Corruptions": {"x": x},
        "seen is a threat such as": {"x": x, "threat": THREAT, "seen": kc.Threat(0.1)},
    }.items():
        with pytest.raises(kc.InputError, match=message):
            kc.sweep(trained, **arguments)


def test_a_corruption_may_be_an_unhashable_object(trained, truth):
    @dataclasses.dataclass
    class Dim:
        factor: float

        def __call__(self, images, severity):
            return self.factor * images

    x, y, right = truth
    assert kc.sweep(trained, x, y, Corruptions({"dim": Dim(0.5)}, 1)).mean_accuracy == right[1].mean()
