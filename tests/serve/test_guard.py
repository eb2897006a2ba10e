import base64
import json
from pathlib import Path

import keras
import numpy as np
import pandas as pd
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


def reasons(guarded, x):
    tensors = keras.tree.map_structure(
        lambda a: keras.ops.convert_to_tensor(a, "string" if a.dtype == object else None), x
    )
    return np.array(kc.layers.REASONS)[guarded.predict_on_batch(tensors)["reason"]]


def customers(rows, seed):
    """Nine in ten postcodes are known, and every kind of housing and every rating."""
    rng = np.random.default_rng(seed)
    texts = {
        "housing": rng.choice(["own", "rent"], (rows, 1)),
        "postcode": rng.integers(10, size=(rows, 1)).astype(str),
    }
    return {name: column.astype(object) for name, column in texts.items()} | {"rating": rng.integers(1, 4, (rows, 1))}


def customer_model():
    lookups = {
        "housing": keras.layers.StringLookup(vocabulary=["own", "rent"], output_mode="one_hot", num_oov_indices=0),
        "postcode": keras.layers.StringLookup(vocabulary=list("012345678"), output_mode="one_hot", num_oov_indices=2),
        "rating": keras.layers.IntegerLookup(vocabulary=[1, 2, 3], output_mode="one_hot"),
    }
    inputs = {name: keras.Input((1,), dtype="int64" if name == "rating" else "string", name=name) for name in lookups}
    joined = keras.layers.Concatenate()([keras.ops.cast(lookups[name](inputs[name]), "float32") for name in lookups])
    return keras.Model(inputs, keras.layers.Dense(2, "softmax")(keras.layers.Dense(6, "tanh")(joined)))


def spoilt_customers():
    x = customers(3, 1)
    x["housing"][0], x["rating"][1], x["postcode"][2] = "boat", 7, "new"
    return x


def test_an_unseen_category_is_rejected_unless_that_is_usual_for_its_column(tmp_path):
    keras.utils.set_random_seed(0)
    kc.serving.guard(customer_model(), customers(2000, 0)).save(tmp_path / "guarded.keras")
    guarded = kc.load_model(tmp_path / "guarded.keras")
    assert (reasons(guarded, spoilt_customers()) == "unknown_tokens").tolist() == [True, True, False]
    assert (reasons(guarded, customers(1000, 2)) != "ok").mean() < 0.02


def test_a_replaced_token_always_rejects_its_row():
    x = customers(2000, 0)
    x["housing"][999::25] = "boat"  # the plain model raises on these
    assert reasons(kc.serving.guard(customer_model(), x), spoilt_customers())[0] == "unknown_tokens"


@gallery.NEWER_FILE
def test_format_version_2_still_opens():
    guarded = kc.load_model(Path(__file__).with_name("guarded_v2.keras"))
    assert (reasons(guarded, spoilt_customers()) == "unknown_tokens").tolist() == [True, True, False]
    assert guarded.false_alarms.rows.sum() == 1000


@pytest.mark.parametrize("mode", ["int", "multi_hot"])
def test_encoded_and_empty_messages_are_rejected_by_the_export(shared, mode, tmp_path):
    texts = pd.read_csv(shared.DATA / "tables" / "sms_spam.csv").text.to_numpy(object)[:, None]
    vectors = keras.layers.TextVectorization(
        3000, output_mode=mode, output_sequence_length=30 if mode == "int" else None
    )
    vectors.adapt(texts[:2000])
    keras.utils.set_random_seed(0)
    embedded = [keras.layers.Embedding(3000, 8), keras.layers.GlobalAveragePooling1D()] * (mode == "int")
    head = keras.layers.Dense(8, "relu"), keras.layers.Dense(1, "sigmoid")
    model = keras.Sequential([keras.Input((1,), dtype="string"), vectors, *embedded, *head])
    guarded = kc.serving.guard(model, texts[:2000], held_out=texts[2000:4000])
    encoded = np.array([[base64.b64encode(text.encode()).decode()] for text in texts[4000:, 0]], object)
    assert (reasons(guarded, texts[4000:]) != "ok").mean() < 0.02
    assert (reasons(guarded, encoded) == "unknown_tokens").mean() >= 0.95
    assert reasons(guarded, np.array([[""], [" ... "]], object)).tolist() == ["empty_text"] * 2
    if mode == "int":
        mixed = np.concatenate([texts[:3], encoded[:3], [[""]]])
        assert kc.serving.check(guarded, mixed, kc.serving.export(guarded, tmp_path)).problems == []


@pytest.mark.numerical
def test_a_rare_class_is_reported_and_can_be_calibrated_apart(tmp_path):
    model = gallery.sequential((3,), keras.layers.Identity(), keras.layers.Dense(1, "sigmoid"))
    model.set_weights([np.array([[4], [0], [0]], "float32"), np.array([-7], "float32")])
    x, new = np.random.default_rng(0).normal(size=(2, 30_000, 3)).astype("float32")
    rare = new[:, 0] > 1.75

    def rejected(guarded):
        alarms = ~guarded.predict_on_batch(new)["accepted"]
        return [alarms[~rare].mean(), alarms[rare].mean()]

    with pytest.warns(kc.KerascovWarning, match="predicted as class 1.*per_class=False"):
        guarded = kc.serving.guard(model, x, 0.02, per_class=False)
    assert rejected(guarded)[1] > 0.045
    np.testing.assert_allclose(guarded.false_alarms.rate, rejected(guarded), rtol=0.3)
    kc.serving.guard(model, x, 0.02).save(tmp_path / "guarded.keras")
    guarded = kc.load_model(tmp_path / "guarded.keras")
    np.testing.assert_allclose(rejected(guarded), 0.02, atol=0.012)
    assert guarded.predict_on_batch(np.array([[np.nan, 0, 0], [90, 0, 0]], "float32"))["reason"].tolist() == [1, 2]
    beyond = np.array([[-1, 1.25 * x.max(), 0], [2, 1.25 * x.max(), 0]], "float32")
    assert guarded.predict_on_batch(beyond)["reason"].tolist() == [2, 2]  # in either class


def test_refusals(guarded, trained, fashion):
    x = fashion[0][0]
    with pytest.raises(kc.InputError, match="share above 0"):
        kc.serving.guard(trained, x, 1)
    with pytest.raises(kc.InputError, match="guarded already"):
        kc.serving.guard(guarded, x)
    with pytest.raises(kc.InputError, match="kc.tasks.Regression"):
        kc.serving.guard(gallery.sequential((5, 4), keras.layers.Dense(2)), np.zeros((1000, 5, 4)))
