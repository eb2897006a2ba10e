"""Models and data as people build them, beyond the axes of `cases.py`."""

import contextlib
import json
import zipfile

import keras
import numpy as np
import pytest
from hypothesis import assume
from keras import layers, ops

import kerascov as kc
from tests.truth import models, samples
from tests.truth.examples import any_case, any_seed
from tests.truth.problems import Problem, opened_litert
from tests.truth.properties import check_clean, check_evaluation, check_failures, or_refuses

pytestmark = pytest.mark.long

PLAIN = {"task": "softmax", "quirk": None, "body": "linear", "bits": 32, "labels": "numbers", "form": "plain"}
NAMED = PLAIN | {"kind": "table", "inputs": "named"}


def evaluated(problem):
    return kc.evaluate(problem.judged, *problem.data, problem.threat, "quick")


def check_evaluated(case):
    problem = Problem(case)
    check_evaluation(problem, evaluated(problem))


@any_case(**NAMED, column="long ids")
def test_long_ids_reach_the_model_as_they_are(case):
    check_evaluated(case)


@any_case(**NAMED, column="milliseconds")
def test_dates_reach_the_model_as_they_are(case):
    check_evaluated(case)


@any_case(**NAMED, column="gaps")
def test_gaps_in_a_table_reach_the_model(case):
    check_evaluated(case)


@any_case(**PLAIN, kind="vectors", threat="linf", column="gaps")
def test_gaps_in_an_array_reach_the_model(case):
    check_evaluated(case)


@any_case(**NAMED | {"form": "labels by index"})
def test_labels_follow_their_index_or_are_refused(case):
    problem = Problem(case)
    with or_refuses():
        assert evaluated(problem).correct.tolist() == problem.truth.correct.tolist()


@any_case(**PLAIN, kind="table", inputs="one", column=None, size=1e4)
def test_two_orders_of_unnamed_columns_are_refused_or_change_nothing(case):
    problem = Problem(case)
    threat = kc.threats.Table(problem.rows.iloc[:, ::-1], eps={problem.moving: problem.eps})
    with or_refuses():
        assert (
            kc.evaluate(problem.judged, *problem.data, threat, "quick").correct.tolist()
            == problem.truth.correct.tolist()
        )


def hardened(problem):
    options = {"rounds": 1, "updates": 1, "optimizer": keras.optimizers.SGD(0.0), "verbose": False}
    return kc.harden(problem.judged, problem.packed, problem.packed, problem.threat, **options)


@any_case(**PLAIN | {"quirk": "bare subclass"})
def test_harden_takes_a_subclass_without_a_config(case):
    problem = Problem(case)
    check_clean(problem.truth, hardened(problem).clean_accuracy)


@any_case(**PLAIN | {"quirk": "own standardize"}, kind="text")
def test_harden_takes_a_function_that_standardises_text(case):
    problem = Problem(case)
    check_clean(problem.truth, hardened(problem).clean_accuracy)


@any_case(**PLAIN | {"task": "binary"}, kind="vectors", inputs="one", threshold=0.9, rare=False)
def test_a_model_that_hardening_left_alone_compares_as_equal(case):
    problem = Problem(case)
    assume(np.any(problem.truth.correct & (problem.truth.outputs[:, 0] > 0.5) & (problem.y == 0)))
    model = hardened(problem).model
    with or_refuses():
        assert not len(kc.compare(problem.judged, model, *problem.data).newly_wrong)


@any_case(**PLAIN | {"task": "binary"}, kind="text", threshold=0.5)
def test_the_callback_watches_a_model_that_is_joined_to_its_preprocessing(case):
    problem = Problem(case)
    reader = keras.Model(problem.model.input, problem.head.input)
    fitted = keras.Sequential([keras.Input(reader.output_shape[1:]), problem.head])
    fitted.compile(keras.optimizers.SGD(0.0), "binary_crossentropy")
    joined = keras.Model(reader.input, fitted(reader.output))
    watch = kc.callbacks.Robustness(problem.data, problem.threat, classifier=kc.Classifier(joined))
    logs = fitted.fit(reader(samples.fed(case, problem.rows)), problem.y, callbacks=[watch], verbose=0).history
    assert logs["robust_accuracy"][0] == pytest.approx(evaluated(problem).robust_accuracy, abs=0.1)


@any_seed
def test_a_linear_head_is_read_as_the_graph_has_it(seed):
    x = np.random.default_rng(seed).uniform(0.1, 0.3, (20, 3)).astype("float32")
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2)])
    model.set_weights([np.tile([1, -1], (3, 1)) / 3, np.array([0, 1])])
    assert kc.certify(model, x, np.ones(20, int), kc.Threat(0.01)).certified_accuracy == 1


@any_seed
def test_a_segmenter_with_a_sigmoid_for_each_object_fails_if_it_marks_nothing(seed):
    masks = np.eye(3, dtype="float32")[np.random.default_rng(seed).integers(0, 3, (12, 8, 8))][..., 1:]
    model = keras.Sequential([keras.Input((8, 8, 2)), layers.Dense(2, "sigmoid")])
    model.set_weights([np.eye(2), np.full(2, -9)])
    with or_refuses():
        assert kc.evaluate(kc.tasks.Segmentation(model), masks, masks, kc.Threat(0.01), "quick").clean_accuracy == 0


class Overstepping(kc.threats.ContinuousThreat):
    """Its `project` allows any change."""

    space = kc.InputSpace((-100, 100))

    def draw(self, x0, random):
        return x0 + 1e-3 * random.uniform(x0.shape[1:])

    def contains(self, x, x0):
        return ops.all(ops.abs(x - x0) <= 2e-3, axis=1)

    def project(self, x, x0):
        return x

    def direction(self, gradient):
        return ops.sign(gradient)


@any_case(**PLAIN, kind="vectors", inputs="one", column=None, size=1.0, offset=0)
def test_failures_lie_within_a_threat_of_ones_own(case):
    problem = Problem(case)
    with or_refuses():
        result = kc.evaluate(problem.judged, *problem.data, Overstepping(), "quick")
        check_failures(problem, result.x, result.x0, ~result.robust, bounded=False)
        assert np.abs(result.x - result.x0).max() <= 3e-3


def test_a_litert_file_takes_images_of_any_size():
    x = np.random.default_rng(0).random((4, 7, 5, 1), "float32")
    model = keras.Sequential([keras.Input((None, None, 1)), layers.Conv2D(2, 3), layers.GlobalMaxPooling2D()])
    content = models.litert_of(model)
    np.testing.assert_allclose(opened_litert(content).predict(x), models.run_litert(content, x), atol=1e-5)


def converted(model, folder, **options):
    import tensorflow as tf

    model.export(folder, verbose=False, **options)
    return opened_litert(tf.lite.TFLiteConverter.from_saved_model(str(folder)).convert())


def test_a_litert_file_keeps_the_order_of_its_heads(tmp_path):
    inputs = keras.Input((11,))
    model = keras.Model(inputs, [inputs[:, at : at + 1] for at in range(11)])
    x = np.random.default_rng(0).uniform(2, 9, (20, 11)).astype("float32")
    with or_refuses():
        task = kc.tasks.Regression(converted(model, tmp_path), 0.01, output=3)
        assert kc.compare(task, task, x, x[:, 3:4]).to_frame().new[0] == 1


def test_a_litert_file_with_state_answers_each_input_afresh(tmp_path):
    import tensorflow as tf

    summing = layers.SimpleRNN(1, None, stateful=True, unroll=True)
    model = keras.Sequential([keras.Input(batch_shape=(1, 2, 1)), summing])
    summing.set_weights([np.ones((1, 1)), np.ones((1, 1)), np.zeros(1)])
    x = np.random.default_rng(0).uniform(2, 9, (20, 2, 1)).astype("float32")
    with or_refuses():
        box = converted(model, tmp_path, input_signature=[tf.TensorSpec((1, 2, 1))])
        np.testing.assert_allclose(box.predict(x), x.sum(1), rtol=1e-5)


@any_case(**PLAIN, kind="vectors", inputs="one")
def test_a_saved_model_folder_is_a_black_box(tmp_path_factory, case):
    problem, folder = Problem(case), tmp_path_factory.mktemp("saved")
    problem.model.export(folder, verbose=False)
    check_evaluation(problem, kc.evaluate(kc.load_model(folder), *problem.data, problem.threat, "quick"))


def test_a_file_of_early_keras_3_loads(tmp_path):
    model = keras.Sequential([keras.Input((3,)), layers.Dense(3, kernel_initializer="orthogonal")])
    model.save(tmp_path / "now.keras")
    with zipfile.ZipFile(tmp_path / "now.keras") as now, zipfile.ZipFile(tmp_path / "then.keras", "w") as then:
        config = json.loads(now.read("config.json"))
        config["config"]["layers"][1]["config"]["kernel_initializer"]["class_name"] += "Initializer"
        for name in now.namelist():
            then.writestr(name, json.dumps(config) if name == "config.json" else now.read(name))
    with contextlib.suppress(TypeError):
        keras.saving.load_model(tmp_path / "then.keras")
        pytest.skip("this version of Keras still knows the name")
    np.testing.assert_equal(kc.load_model(tmp_path / "then.keras").get_weights(), model.get_weights())
