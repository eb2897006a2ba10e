import gc
import io
import weakref
from pathlib import Path

import keras
import numpy as np
import pytest

import kerascov as kc
from kerascov._src import backend
from kerascov.coverage import KMNC, NC, Criterion, Tracker, measure
from tests.measure.coverage.truth import identity, rows

THREE = identity(3)
REFERENCE = rows([0, 0, 1], [4, 0, 3])
SUITE = rows([0, 0, 1], [2, 0, 1.5], [5, 0.5, 0.5], [4, 0, 3])


class BothSides(Criterion):
    items_per_neuron = 2
    needs_reference = "ranges"

    def profile(self, neurons, fitted):
        return keras.ops.stack([neurons.values < fitted["mean"], neurons.values > fitted["mean"]], axis=-1)


class Classes(Criterion):
    items_per_neuron = None
    needs_classes = True

    def size(self, layout):
        return 3

    def profile(self, neurons, fitted):
        return neurons.classes[:, None]


def dense(scale=1.0):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3), keras.layers.Dense(3)])
    model.set_weights([scale * np.eye(3), np.zeros(3)] * 2)
    return model


@pytest.mark.numerical
def test_criteria_of_your_own(toy, tmp_path):
    tracker = Tracker(THREE, [BothSides(), "nc"]).adapt(REFERENCE).update(SUITE)
    assert tracker.result().by_layer["bothsides"] == {"same": 5 / 6}
    tracker.save(tmp_path / "own.npz")
    with pytest.raises(kc.InputError, match="Pass the same criteria"):
        Tracker(THREE).load(tmp_path / "own.npz")
    loaded = Tracker(THREE, [BothSides(), "nc"]).load(tmp_path / "own.npz")
    assert loaded.update(rows([0, -1, 0])).result()["bothsides"] == 1
    assert measure(toy, rows([0.6, 0.4], [0, 1]), criteria=Classes)["classes"] == 2 / 3


def test_a_subclass_is_judged_by_its_own_profile():
    class Below(kc.coverage.SNAC):
        def profile(self, neurons, fitted):
            return neurons.values < fitted["low"]

    assert measure(THREE, SUITE, REFERENCE, criteria=Below())["below"] == 1 / 3


def test_a_profile_of_the_wrong_size_is_refused():
    class Short(Criterion):
        def profile(self, neurons, fitted):
            return neurons.values[:, :1] > 0

    with pytest.raises(kc.InputError, match="must hold 3 booleans"):
        measure(THREE, SUITE, criteria=Short())


@pytest.mark.numerical
def test_gain_is_what_an_update_would_add_and_adds_nothing():
    tracker = Tracker(THREE).adapt(REFERENCE).update(SUITE[:1])
    before, gains = tracker.result(), tracker.gain(SUITE)
    assert dict(tracker.result()) == dict(before)
    items = {"nc": 3, "kmnc": 30, "nbc": 6, "snac": 3, "tknc": 3, "tknp": 1}
    for index in range(4):
        after = measure(THREE, SUITE[[0, index]], REFERENCE)
        assert {n: gains[n][index] for n in items} == {n: round((after[n] - before[n]) * items[n]) for n in items}


def test_shards_merge_into_the_whole():
    first, second = (Tracker(dense()).adapt(REFERENCE).update(part) for part in (SUITE[:2], SUITE[2:]))
    alone = dict(first.result())
    total = Tracker(dense()).merge(first).merge(second).result()
    assert (dict(total), total.inputs) == (dict(measure(dense(), SUITE, REFERENCE)), 4)
    assert dict(first.result()) == alone != dict(total)


def test_unlike_trackers_do_not_merge():
    model = dense()
    unlike = {
        "criteria": Tracker(model, [NC(0.1), "kmnc"], model.layers[0]).adapt(REFERENCE),
        "same model, layers": Tracker(model, ["nc", "kmnc"], model.layers[1]).adapt(REFERENCE),
        "different reference": Tracker(model, ["nc", "kmnc"], model.layers[0]).adapt(SUITE),
    }
    for message, other in unlike.items():
        with pytest.raises(kc.InputError, match=message):
            Tracker(model, ["nc", "kmnc"], model.layers[0]).adapt(REFERENCE).merge(other)
    with pytest.raises(kc.InputError, match="different weights"):
        Tracker(model).update(SUITE).merge(Tracker(dense(2.0)).update(SUITE))


def test_changed_weights_are_noticed(tmp_path):
    model = dense()
    ranged, plain = Tracker(model).adapt(REFERENCE), Tracker(model).update(SUITE)
    ranged.save(tmp_path / "ranges.npz")
    model.set_weights(dense(2.0).get_weights())
    with pytest.raises(kc.InputError, match="other weights"):
        ranged.update(SUITE)
    with pytest.raises(kc.InputError, match="other weights"):
        plain.update(SUITE)
    assert dict(plain.reset().update(SUITE).result()) == dict(Tracker(model).update(SUITE).result())
    with pytest.warns(kc.KerascovWarning, match="other weights"):
        loaded = Tracker(model).load(tmp_path / "ranges.npz")
    with pytest.raises(kc.InputError, match="other weights"):
        loaded.update(SUITE)
    assert loaded.adapt(REFERENCE).update(SUITE).result()["snac"] == 2 / 3


def test_a_file_of_format_1_still_loads():
    """It holds the first two rows of SUITE."""
    tracker = Tracker(THREE).load(Path(__file__).with_name("tracker_v1.npz"))
    assert tracker.update(SUITE[2:]).result().inputs == 4
    expected = {"nc": 2 / 3, "kmnc": 5 / 6, "nbc": 1 / 2, "snac": 2 / 3, "tknc": 1, "tknp": 2}
    assert dict(tracker.result()) == pytest.approx(expected)
    with pytest.raises(kc.InputError, match="same model"):
        Tracker(identity(4)).load(Path(__file__).with_name("tracker_v1.npz")).update(np.eye(4))


def test_a_failed_update_names_layer_and_input_and_changes_nothing():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Activation("exponential", name="grows")])
    tracker = Tracker(model, batch_size=1).update(SUITE[:1])
    before = dict(tracker.result())
    with pytest.raises(kc.InputError, match="'grows' is NaN or infinite for input 4"):
        tracker.update(rows(*SUITE, [0, 200, 0]))
    assert (dict(tracker.result()), tracker.result().inputs) == (before, 1)


def test_an_empty_suite_covers_nothing():
    assert dict(Tracker(THREE).result()) == {"nc": 0, "tknc": 0, "tknp": 0}
    assert set(Tracker(THREE).adapt(REFERENCE).update(SUITE).reset().result().values()) == {0}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"criteria": "kmnc"}, "reference="),
        ({"criteria": ["nc", NC(0.1)]}, "name="),
        ({"criteria": []}, "empty"),
        ({"criteria": "ncc"}, "one of 'nc'"),
        ({"granularity": "pixel"}, "'channel', 'element'"),
        ({"reference": SUITE[:0]}, "empty"),
        ({"reference": REFERENCE, "criteria": KMNC(10**9)}, r"3\.0 GB.*fewer sections"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(kc.InputError, match=message):
        measure(THREE, SUITE, **arguments)


def test_a_huge_state_is_refused_before_the_model_runs():
    model = keras.Sequential([keras.Input((8, 8, 1)), keras.layers.UpSampling2D(4096)])
    with pytest.raises(kc.InputError, match=r"1,073,741,824 neurons would take .* GB.*granularity='channel'"):
        measure(model, np.ones((256, 8, 8, 1)), granularity="element")


def test_results_by_layer_by_size_and_by_neuron(trained, fashion):
    x = fashion[1][0][:300]
    result = measure(trained, x, x[:50], batch_size=25)
    alone = measure(trained, x, x[:50], layers="block2_pool1", batch_size=25)
    frame = result.to_frame()
    assert frame.loc["all"].to_dict() == dict(result)
    assert frame.loc["block2_pool1"].drop("tknp").to_dict() == {n: alone[n] for n in result.by_layer}
    assert sum(map(len, result.uncovered["nc"].values())) == round(52 * (1 - result["nc"]))
    assert result.growth["inputs"].tolist() == [25, 50, 100, 200, 300]
    assert result.growth["kmnc"][2] == measure(trained, x[:100], x[:50], batch_size=25)["kmnc"]
    assert "threshold=0.5" in repr(result) and "neurons=52" in repr(result)
    bars = result.plot().axes[0].patches
    assert [bar.get_width() for bar in bars] == list(result.by_layer["nc"].values())
    np.testing.assert_array_equal(result.plot("growth").axes[1].lines[0].get_ydata(), result.growth["tknp"])
    figure = result.plot("uncovered")
    strips = figure.axes[0].images[0].get_array().mean(axis=1)
    np.testing.assert_allclose(1 - strips, list(result.by_layer["nc"].values()), atol=0.02)
    figure.savefig(io.BytesIO(), dpi=30)


def test_repeated_measuring_neither_retraces_nor_keeps_the_model(monkeypatch):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3)])
    measure(model, SUITE, REFERENCE)
    monkeypatch.setattr(backend.native, "trace", lambda *_: pytest.fail("traced again"))
    for size in (1, 2, 3):
        measure(model, SUITE[:size], REFERENCE, batch_size=size)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_a_loaded_or_merged_suite_keeps_its_layers(tmp_path):
    x, stack = REFERENCE, [keras.layers.Dense(width, name=name) for name, width in (("wide", 5), ("narrow", 2))]
    model = keras.Sequential([keras.Input((3,)), *stack])
    first = Tracker(model, layers=["wide"]).adapt(x).update(SUITE)
    first.save(tmp_path / "suite.npz")
    for later in (Tracker(model).load(tmp_path / "suite.npz"), Tracker(model).merge(first)):
        assert later.adapt(x).update(SUITE).result().settings == first.result().settings
    for options in ({"layers": ["narrow"]}, {"layers": "weighted"}, {"granularity": "element"}):
        with pytest.raises(kc.InputError, match="not this tracker's"):
            Tracker(model, **options).load(tmp_path / "suite.npz")
    with pytest.raises(kc.InputError, match="different weights"):
        Tracker(THREE).merge(first)


def test_the_counts_of_a_tap_are_no_change_of_weights():
    model = keras.Sequential([keras.Input((3,)), kc.layers.CoverageTap().adapt(REFERENCE), keras.layers.Dense(2)])
    tracker = Tracker(model).adapt(REFERENCE)
    model(SUITE)
    assert tracker.update(SUITE).result().inputs == 4
