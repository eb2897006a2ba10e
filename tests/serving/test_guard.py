import json
from pathlib import Path

import keras
import numpy as np
import pytest

import kerascov as kc
from tests import gallery


@pytest.mark.numerical
def test_predictions_are_unchanged_and_false_alarms_are_as_asked(guarded, trained, fashion):
    x = fashion[1][0]
    outputs = guarded.predict(x, batch_size=250, verbose=0)
    np.testing.assert_allclose(outputs["prediction"], trained.predict(x, batch_size=250, verbose=0), atol=1e-6)
    assert 0.01 <= 1 - outputs["accepted"].mean() <= 0.04
    assert not trained.get_layer("before_softmax").__dict__.get("call")
    for spoilt in (x * 255, x / 255, 2 * x - 1, x * np.nan, 1 - x):
        assert guarded.predict_on_batch(spoilt[:250])["accepted"].mean() < 0.01


@pytest.mark.numerical
def test_a_bad_row_leaves_its_neighbours_alone_and_the_reply_is_strict_json(guarded, fashion):
    x = fashion[1][0][:6].copy()
    before = guarded.predict_on_batch(x)
    x[1, 9, 9], x[3], x[4] = np.nan, np.inf, 3e38
    after = guarded.predict_on_batch(x)
    for name in before:
        np.testing.assert_array_equal(after[name][[0, 2, 5]], before[name][[0, 2, 5]])
    assert [kc.layers.REASONS[code] for code in after["reason"][[1, 3, 4]]] == ["not_finite"] * 3
    assert "NaN" not in json.dumps({name: array.tolist() for name, array in after.items()}, allow_nan=False)


def test_the_model_runs_once():
    case, calls = gallery.subclassed(), []
    head = case.model.head.call
    guarded = kc.serving.guard(case.model, np.random.default_rng(0).random((1000, 5)))
    case.model.head.call = lambda x, **_: calls.append(1) or head(x)
    guarded(case.x)
    assert calls == [1]


def test_an_unknown_token_does_not_fail_the_batch():
    case = gallery.case(gallery.tokens)
    guarded = kc.serving.guard(case.model, np.random.default_rng(0).integers(20, size=(1000, 5)))
    x = np.array([case.x[0], [1, 2, 3, 4, 20], [-1, 0, 0, 0, 0]])
    outputs = guarded.predict_on_batch(x)
    assert [kc.layers.REASONS[code] for code in outputs["reason"][1:]] == ["input_range"] * 2
    np.testing.assert_allclose(outputs["prediction"][0], case.outputs(case.x)[0], atol=1e-6)


def test_data_without_its_channel_axis_is_judged_alike(trained, fashion):
    x = fashion[0][0][:1000]
    guarded = kc.serving.guard(trained, x[..., 0])
    np.testing.assert_array_equal(guarded(x[:9])["score"], guarded(x[:9, ..., 0])["score"])


@pytest.mark.numerical
def test_it_survives_saving(guarded, fashion, tmp_path):
    guarded.save(tmp_path / "guarded.keras")
    x = fashion[1][0][:20]
    before, after = (model.predict_on_batch(x) for model in (guarded, kc.load_model(tmp_path / "guarded.keras")))
    keras.tree.map_structure(np.testing.assert_array_equal, before, after)


@pytest.mark.numerical
def test_format_version_1_still_opens():
    guarded = kc.load_model(Path(__file__).with_name("guarded_v1.keras"))
    outputs = guarded.predict_on_batch(np.array([[0.2, 0.5, 0.7], [0.5, 9, 0.5], [np.nan, 0, 0]], "float32"))
    assert outputs["reason"].tolist() == [0, 2, 1]
    np.testing.assert_allclose(outputs["score"][:2], [0.935301, 160.656], rtol=1e-4)


def test_refusals(guarded, trained, fashion):
    x = fashion[0][0]
    with pytest.raises(kc.InputError, match="share above 0"):
        kc.serving.guard(trained, x, 1)
    with pytest.raises(kc.InputError, match="guarded already"):
        kc.serving.guard(guarded, x)
    with pytest.raises(kc.InputError, match="needs classes"):
        kc.serving.guard(gallery.case(gallery.regression).judged, np.zeros((1000, 5)))
