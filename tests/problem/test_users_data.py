"""What a threat does not change reaches the model untouched, and each row keeps its identity."""

from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers, ops

import kerascov as kc
from kerascov._src.problem.source import Source

pytestmark = pytest.mark.numerical
on_tensorflow = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="JAX has no 64 bits by default")
RNG = np.random.default_rng(0)
WIDE = (-9, 9)
BRIEF = {"plan": {"attacked": 40, "effort": 0, "fuzz": 40, "curve": 10, "checks": 0}, "time_limit": None}


def logistic(weights, bias, *first):
    model = keras.Sequential([keras.Input((len(weights),)), *first, layers.Dense(1, "sigmoid")])
    model.layers[-1].set_weights([np.array(weights, float)[:, None], np.array([bias])])
    return model


@keras.saving.register_keras_serializable("tests")
class Filling(layers.Layer):
    def call(self, x):
        return ops.where(ops.isnan(x), 0.5, x)


def with_gaps(rows=120):
    x = np.random.default_rng(1).random((rows, 3), "float32")
    x[5::7, 1] = np.nan
    model = logistic([4, 4, 0], -4, Filling())
    return model, x, (model.predict(x, verbose=0)[:, 0] > 0.5).astype(int)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_empty_cells_stay_empty_and_the_rest_gives_its_closed_form(norm):
    model, x, y = with_gaps()
    result = kc.evaluate(model, x, y, kc.Threat(0.05, norm, WIDE), "quick")
    margin, moving = np.abs(np.nan_to_num(x, nan=0.5) @ [4, 4, 0] - 4), 2 - np.isnan(x[:, 1])
    assert result.robust.tolist() == (margin > 0.2 * (moving if norm == "linf" else np.sqrt(moving))).tolist()
    assert np.array_equal(np.isnan(result.x), np.isnan(x))
    assert ((model.predict(result.x, verbose=0)[:, 0] > 0.5) == y).tolist() == result.robust.tolist()


def test_gaps_that_begin_in_a_later_chunk_are_kept_too(monkeypatch):
    monkeypatch.setattr("kerascov._src.problem.data._MOST_ROWS_PER_CHUNK", 64)
    model, x, y = with_gaps(200)
    x[:64, 1] = 0.5
    y = (model.predict(x, verbose=0)[:, 0] > 0.5).astype(int)
    found = kc.attacks.PGD(kc.Threat(0.2), 5)(model, x, y)
    assert np.array_equal(np.isnan(found.x), np.isnan(x)) and not found.clean_error.any()


@pytest.mark.parametrize("as_table", [False, True])
def test_every_long_call_takes_empty_cells(as_table, tmp_path):
    model, x, y = with_gaps()
    x = pd.DataFrame(x, columns=list("abc")) if as_table else x
    threat = kc.threats.Table(x, {"a": 0.1, "b": 0.1}) if as_table else kc.Threat(0.1)
    report = kc.audit(model, x, y, threat, **BRIEF)
    report.save(tmp_path / "report.html")
    assert report.clean_accuracy == 1 and not kc.compare(model, model, x, y, threat).worse
    found = kc.fuzzing.RandomNoise(threat)(model, x, y, budget=600, verbose=False)
    assert len(found) and np.array_equal(np.isnan(found.x), np.isnan(np.asarray(x)[found.seed_index]))
    done = kc.harden(model, (x[:80], y[:80]), (x[80:], y[80:]), threat, rounds=1, updates=3, verbose=False)
    assert np.isfinite(done.model.get_weights()[0]).all() and done.history[0].clean_accuracy == 1


def test_an_empty_cell_that_the_model_cannot_fill_is_refused():
    _, x, y = with_gaps()
    with pytest.raises(kc.InputError, match="Input 5 holds NaN, or has an empty cell"):
        kc.evaluate(logistic([4, 4, 0], -4), x, y, kc.Threat(0.1))


def test_a_guard_accepts_gaps_only_where_its_data_had_them(tmp_path):
    model, x, _ = with_gaps(2000)
    kc.serving.guard(model, x, 0.02).save(tmp_path / "guarded.keras")
    for path in (tmp_path / "guarded.keras", Path(__file__).parents[1] / "serve" / "guarded_v4.keras"):
        guarded = kc.load_model(path)
        assert guarded.predict(x[5::7], verbose=0)["accepted"].mean() > 0.9
        assert not guarded.predict(x[5::7, [1, 0, 2]], verbose=0)["accepted"].any()


def by_account():
    accounts, y = np.array([2**53 + 1, 2**53 + 2]), np.arange(40) % 2
    given = {"account": keras.Input((1,), dtype="int64", name="account"), "amount": keras.Input((1,), name="amount")}
    known = layers.IntegerLookup(vocabulary=accounts, output_mode="one_hot")(given["account"])
    model = keras.Model(given, layers.Dense(2)(layers.Concatenate()([ops.cast(known, "float32"), given["amount"]])))
    model.layers[-1].set_weights([np.array([[3.0, 0], [1, 0], [0, 1], [1, 0]]), np.array([-0.5, 0])])
    return model, pd.DataFrame({"account": accounts[y], "amount": np.linspace(0, 1, 40)}), y


@on_tensorflow
@pytest.mark.parametrize("dtype", ["int64", "Int64", "uint64", object])
def test_ids_that_no_float_holds_reach_their_lookup(dtype):
    model, frame, y = by_account()
    frame = frame.astype({"account": dtype})
    result = kc.evaluate(model, frame, y, kc.threats.Table(frame, {"amount": 0.1}, ["account"]), "quick")
    assert (result.clean_accuracy, result.robust_accuracy) == (1, 0)
    assert result.x.account.tolist() == frame.account[::-1].tolist()


@on_tensorflow
def test_long_ids_beside_a_ball_reach_every_method():
    model, frame, y = by_account()
    judged, threat = kc.Classifier(model, inputs="amount"), kc.Threat(0.05)
    assert kc.certify(judged, frame, y, threat).certified_accuracy == 1
    assert kc.metrics.clever(judged, frame[:2], y[:2], batches=3, samples=8).correct.all()
    assert kc.fuzzing.FOLFuzz(threat)(judged, frame, y, budget=80, verbose=False).seeds["misclassified"] == 0
    assert kc.selection.zol(judged, frame, y).max() < np.log(2)


def test_unknown_labels_count_nowhere():
    x = RNG.random((60, 2), "float32")
    model = keras.Sequential([keras.Input((2,)), layers.Dense(2, "sigmoid")])
    model.set_weights([10 * np.eye(2), np.full(2, -5)])
    y = np.stack([x[:, 0] > 0.5, np.where(np.arange(60) % 2, np.nan, x[:, 1] > 0.5)], axis=1)
    result = kc.evaluate(kc.tasks.MultiLabel(model), x, y, kc.Threat(0.1), "quick")
    assert result.robust.tolist() == (np.isnan(y) | (np.abs(x - 0.5) > 0.1)).all(axis=1).tolist()
    assert result.metrics["f1"][0] == 1 and not result.warnings
    trainer = kc.AdversarialTraining(kc.tasks.MultiLabel(model), kc.Threat(0.01))
    trainer.compile()
    assert np.isfinite(trainer.fit(x, y, verbose=0).history["loss"]).all()
    with pytest.raises(kc.InputError, match="Every label of input 1 is NaN"):
        kc.evaluate(kc.tasks.MultiLabel(model), x, y[:, [1, 1]], kc.Threat(0.1))


def test_a_sigmoid_for_each_object_gives_the_iou_of_its_marks():
    x = RNG.random((12, 6, 6, 2), "float32")
    masks = x + RNG.normal(0, 0.1, x.shape) > 0.7
    model = keras.Sequential([keras.Input((6, 6, 2)), layers.Dense(2, "sigmoid")])
    model.set_weights([10 * np.eye(2), np.full(2, -7)])

    def iou(marks, axes):
        return ((marks & masks).sum(axes) / (marks | masks).sum(axes)).mean(axis=-1)

    result = kc.evaluate(kc.tasks.Segmentation(model, 0.6), x, masks, kc.Threat(0.05), "quick")
    worst = np.where(masks, x - 0.05, x + 0.05) > 0.7
    assert result.metrics["miou"] == pytest.approx((iou(x > 0.7, (0, 1, 2)), iou(worst, (0, 1, 2))))
    assert result.robust.tolist() == (iou(worst, (1, 2)) >= 0.6).tolist()
    assert kc.audit(kc.tasks.Segmentation(model), x, masks, kc.Threat(0.05), **BRIEF).to_html()
    partly = np.where(np.arange(6)[:, None, None] < 3, 255, masks)
    ignoring = kc.evaluate(kc.tasks.Segmentation(model, ignore_class=255), x, partly, kc.Threat(0.05), "quick")
    lower = [one[:, 3:] for one in (x > 0.7, masks)]
    expected = (lower[0] & lower[1]).sum((0, 1, 2)) / (lower[0] | lower[1]).sum((0, 1, 2))
    assert ignoring.metrics["miou"][0] == pytest.approx(expected.mean())
    model.layers[0].activation = keras.activations.linear
    with pytest.raises(kc.InputError, match="does not end in a sigmoid for each object"):
        kc.evaluate(kc.tasks.Segmentation(model), x, masks, kc.Threat(0.05))


@pytest.fixture
def photos(tmp_path):
    for number in range(70):
        (folder := tmp_path / ("dark", "light")[number % 2]).mkdir(exist_ok=True)
        keras.utils.save_img(
            folder / f"{number}.png", np.full((4, 4, 3), 40 + number + 100 * (number % 2)), scale=False
        )
    model = keras.Sequential([keras.Input((4, 4, 3)), layers.GlobalAveragePooling2D(), layers.Dense(2, "softmax")])
    model.set_weights([np.array([[0, 0.1], [0, 0], [0, 0]]), np.array([0, -15.0])])
    return model, keras.utils.image_dataset_from_directory(tmp_path, image_size=(4, 4), batch_size=8, verbose=False)


def test_results_name_the_files_and_classes_of_a_folder_that_shuffles(photos):
    model, dataset = photos
    threat = kc.Threat(8, bounds=(0, 255))
    grey = np.array([np.asarray(keras.utils.load_img(path))[0, 0, 0] for path in dataset.file_paths])
    right = (grey > 150) == (grey >= 140)
    result = kc.evaluate(model, dataset, threat=threat, attacks="quick")
    assert result.correct.tolist() == right.tolist() and result.class_names == ["dark", "light"]
    assert result.x0[:, 0, 0, 0].tolist() == grey[result.indices].tolist()
    table = kc.certify(model, dataset, threat=threat).to_frame()
    assert table.file.tolist() == dataset.file_paths and table.correct.tolist() == right.tolist()
    page = kc.audit(model, dataset, threat=threat, **BRIEF).to_html()
    assert "light" in page and Path(dataset.file_paths[np.argmin(right)]).name in page


@pytest.mark.parametrize(
    "unsettled",
    [
        lambda rows: rows.shuffle(3),
        lambda rows: rows.map(
            lambda x, y: (x * tf.cast(tf.numpy_function(np.random.rand, [], "float64"), "float32"), y)
        ),
    ],
)
def test_a_dataset_that_is_not_read_alike_twice_is_joined_to_nothing(unsettled):
    model, x = logistic([4, 4], -4), RNG.random((40, 2), "float32")
    rows = tf.data.Dataset.from_tensor_slices((x, (x.sum(axis=1) > 1).astype(int)))
    masked, unlike = kc.Threat(0.1, mask=x > 0.5), unsettled(rows).batch(8)
    for call in (
        lambda data: kc.evaluate(model, data, threat=masked, attacks="quick"),
        lambda data: kc.audit(model, data, threat=kc.Threat(0.1), slices={"half": np.arange(40) < 20}, **BRIEF),
        lambda data: kc.compare(model, model, data, input_names=list(map(str, range(40)))),
    ):
        with pytest.raises(kc.InputError, match="not read the same way twice"):
            call(unlike)
        assert call(rows.batch(8)) is not None


class Nearby(kc.threats.ContinuousThreat):
    reach = 0.1

    def draw(self, x0, random):
        return x0 + 0.1 * random.uniform(x0.shape[1:])

    def contains(self, x, x0):
        return ops.max(ops.abs(x - x0), axis=1) <= 0.1  # which a point on the edge may miss by rounding

    def project(self, x, x0):
        return ops.clip(x, x0 - self.reach, x0 + self.reach)

    def direction(self, gradient):
        return 0.1 * ops.sign(gradient)


@pytest.mark.parametrize(("reach", "fault"), [(0.3, "does not contain"), (0.02, "moves an allowed point")])
def test_a_threat_of_ones_own_is_checked_on_first_use(reach, fault):
    model, x = logistic([4, 4], -4), RNG.uniform(0.2, 0.8, (30, 2)).astype("float32")
    threat = Nearby()
    assert kc.evaluate(model, x, None, threat, "quick").robust.tolist() == (np.abs(x.sum(1) - 1) > 0.2).tolist()
    threat.reach = reach
    with pytest.raises(kc.InputError, match=fault):
        kc.evaluate(model, x, None, threat, "quick")


@pytest.mark.parametrize("slip", ["draw", "direction"])
def test_a_threat_of_ones_own_that_moves_nothing_is_refused(slip):
    idle = type("Idle", (Nearby,), {slip: {"draw": lambda _, x0, random: x0, "direction": lambda _, g: 0 * g}[slip]})
    with pytest.raises(kc.InputError, match="draws nothing" if slip == "draw" else "does not follow the gradient"):
        kc.evaluate(logistic([4, 4], -4), RNG.random((30, 2), "float32"), None, idle(), "quick")


@on_tensorflow
@pytest.mark.parametrize(("dtype", "first"), [("int64", 10**10), ("int32", 2 * 10**7), ("float64", 1.7e9)])
def test_a_masked_column_keeps_the_digits_that_float32_lacks(dtype, first):
    given = keras.Input((2,), dtype=dtype)
    odd = layers.Lambda(lambda x: ops.cast(ops.stack([x[:, 0] % 2, x[:, 1]], 1), "float32"), autocast=False)(given)
    model = keras.Model(given, layers.Dense(1, "sigmoid")(odd))
    model.layers[-1].set_weights([np.array([[10.0], [1]]), np.array([-5.5])])
    x, y = np.stack([first + np.arange(40), np.arange(40) // 8], axis=1).astype(dtype), np.arange(40) % 2
    rows, open_ = tf.data.Dataset.from_tensor_slices((x, y)).batch(16), (-np.inf, np.inf)
    threat = kc.Threat(2, bounds=open_, mask=[False, True])
    result = kc.evaluate(model, rows, None, threat, [kc.attacks.RandomDraws(threat)])
    assert result.clean_accuracy == 1 and result.robust.tolist() == ((y == 1) | (x[:, 1] < 4)).tolist()
    assert result.x.dtype == dtype and (result.x[:, 0] == x[result.indices, 0]).all()
    with pytest.raises(kc.InputError, match="too far apart for the budget"):
        kc.attacks.RandomDraws(kc.Threat(2, bounds=open_))(model, rows)


def test_a_threshold_goes_with_a_trainer_a_guard_and_a_hardened_tagger():
    model, x = logistic([4, 4], -4), RNG.random((400, 2), "float32")
    y, judged = model.predict(x, verbose=0) > 0.2, kc.Classifier(model, threshold=0.2)
    trainer, guarded = kc.AdversarialTraining(judged, kc.Threat(0.01)), kc.serving.guard(judged, x, 0.1)
    options = {"rounds": 1, "updates": 1, "optimizer": keras.optimizers.SGD(0.0), "verbose": False}
    tagger = kc.harden(kc.tasks.MultiLabel(model, 0.2), (x, y), (x[:50], y[:50]), kc.Threat(0.01), **options).model
    for one in (
        trainer,
        kc.Classifier(trainer),
        kc.Classifier(guarded, output="prediction"),
        kc.tasks.MultiLabel(tagger),
    ):
        assert not kc.attacks.RandomDraws(kc.Threat(0.01), 2)(one, x, y).clean_error.any()


def test_frames_in_two_orders_are_refused_as_a_mask_and_in_a_stream():
    model, frame = logistic([4, 0], -2), pd.DataFrame(RNG.random((20, 2)), columns=["a", "b"])
    with pytest.raises(kc.InputError, match=r"mask is for the columns \['b', 'a'\]"):
        kc.evaluate(model, frame, None, kc.Threat(0.1, mask=frame[["b", "a"]] > 0.5))
    with pytest.raises(kc.InputError, match="takes columns by position"):
        kc.selection.margin(model, iter([frame, frame[["b", "a"]]]))


def test_pandas_marks_for_an_empty_cell_are_nan():
    model, x, _ = with_gaps()
    frame = pd.DataFrame(x, columns=list("abc")).astype({"b": "Float64"}).assign(c=pd.array([1, None] * 60, "Int64"))
    np.testing.assert_allclose(kc.selection.margin(model, frame), kc.selection.margin(model, x), atol=1e-6)
    frame = frame.assign(c=pd.Categorical([1, None, 2] * 40))
    found = kc.evaluate(model, frame, None, kc.threats.Table(frame, {"a": 0.1}, ["c"]), "quick").x
    assert found.c.isna().tolist() == frame.c.isna().tolist()


def test_only_a_known_order_of_files_names_rows(photos):
    model, dataset = photos
    filtered = dataset.skip(1)
    filtered.file_paths = np.array(dataset.file_paths)
    assert kc.selection.select(model, filtered, 3).files is None
    assert len(kc.selection.select(model, dataset, 3).files) == 3


def test_an_audit_and_a_repair_do_without_the_neurons_that_an_empty_cell_spoils():
    _, x, _ = with_gaps()
    model, frame = logistic([4, 4, 0], -4, layers.Normalization(mean=0, variance=1), Filling()), pd.DataFrame(x)
    y, threat = model.predict(x, verbose=0) > 0.5, kc.threats.Table(frame, {0: 0.1})
    report = kc.audit(model, frame, y, threat, **BRIEF)
    assert report.clean_accuracy == 1 and "NaN for an empty cell" in " ".join(report.to_dict()["notes"])
    options = {"rounds": 1, "updates": 1, "optimizer": keras.optimizers.SGD(0.0), "verbose": False}
    assert kc.harden(model, (frame, y), (frame[:50], y[:50]), threat, **options).history[0].coverage == {}


def test_a_sample_is_unrelated_to_data_that_was_drawn_with_the_same_seed():
    x = np.float32(np.random.default_rng(0).random((4000, 1)))
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2)])
    assert Source(model, x).sample(500, seed=0)[0].x.mean() == pytest.approx(0.5, abs=0.05)
