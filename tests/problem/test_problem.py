import itertools
import runpy
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerascov as kc
from kerascov._src.core import storage
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.source import Source
from tests import gallery

pytestmark = pytest.mark.numerical
X = gallery.uniform(5)


@pytest.mark.parametrize(
    "head",
    [
        lambda dense, x: dense("softmax")(x),
        lambda dense, x: layers.Softmax()(dense(None)(x)),
        lambda dense, x: layers.Dropout(0.5)(layers.Flatten()(ops.softmax(dense(None)(x)))),
        lambda dense, x: gallery.sequential((5,), dense("softmax"))(x),
        lambda dense, x: dense(None)(x),
    ],
    ids=["fused", "layer", "op_then_reshape", "nested", "logits"],
)
def test_logits_are_recovered_through_a_saturated_softmax(head):
    kernel, x = 1000 * np.random.default_rng(0).normal(size=(5, 3)), keras.Input((5,))
    model = keras.Model(x, head(lambda activation: layers.Dense(3, activation, use_bias=False), x))
    model.set_weights([kernel])
    np.testing.assert_allclose(Problem(model, X).predict_logits(X), X @ kernel, atol=1e-2)


def test_an_average_of_softmaxes_falls_back_to_the_logarithm_and_says_so():
    x = keras.Input((5,))
    model = keras.Model(x, layers.Average()([layers.Dense(3, "softmax")(x) for _ in range(2)]))
    with pytest.warns(kc.KerascovWarning, match="cannot be recovered"):
        logits = Problem(model, X).predict_logits(X)
    np.testing.assert_allclose(np.exp(logits), model(X), rtol=1e-5)


def test_an_unclear_input_or_head_lists_the_choices():
    case = gallery.case(gallery.inputs_and_heads)
    with pytest.raises(kc.InputError, match=r"several inputs.*'image', 'shop'"):
        Problem(case.model, case.x, None, kc.Threat(0.1))
    with pytest.raises(kc.InputError, match=r"no output 'lable'.*'label', 'price'"):
        Problem(kc.Classifier(case.model, inputs="image", output="lable"), case.x)
    with pytest.raises(kc.InputError, match="No gradient reaches the input 'shop'"):
        Problem(kc.Classifier(case.model, inputs="shop", output="label"), case.x, None, kc.Threat(0.1))


def test_several_inputs_can_be_perturbed_together():
    case = gallery.case(gallery.siamese)
    found = kc.attacks.FGSM(kc.Threat(0.1))(kc.Classifier(case.model, inputs=["left", "right"]), case.x)
    np.testing.assert_allclose([np.abs(new - old).max() for new, old in zip(found.x, case.x, strict=True)], 0.1, 1e-5)


def test_models_without_classes_are_refused_with_their_output_shape():
    with pytest.raises(kc.InputError, match=r"\(None, 5, 2\).*kc.Task"):
        kc.selection.deep_gini(gallery.sequential((5,), layers.Reshape((5, 1)), layers.Dense(2)), X)
    steering = gallery.sequential((5,), layers.Dense(1))
    steering.compile(loss="mse")
    with pytest.raises(kc.InputError, match=r"'mse'.*\(None, 1\)"):
        kc.selection.deep_gini(steering, X)


@pytest.mark.parametrize(
    ("y", "message"),
    [([0, 3], "label 3, out of range"), ([-1, 0], "label -1"), ([0.5, 1], "neither"), (["cat", "dog"], "not names")],
)
def test_bad_labels_are_refused(y, message, toy):
    with pytest.raises(kc.InputError, match=message):
        kc.attacks.FGSM(kc.Threat(0.1))(toy, X[:2, :2], y)


def test_a_keras_2_model_is_told_how_to_cross_over():
    old = type("Functional", (), {"__module__": "tf_keras.src.engine.functional"})()
    with pytest.raises(kc.InputError, match=r"Keras 2.*kc\.load_model"):
        kc.coverage.measure(old, X)


def test_another_backend_is_named_with_the_remedy(monkeypatch):
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    with pytest.raises(RuntimeError, match=r"'torch'.*KERAS_BACKEND=tensorflow"):
        runpy.run_path(str(Path(kc.__file__).parent / "_src/backend/running.py"))


def test_a_gradient_too_small_for_half_precision_still_moves_the_input():
    half = {"dtype": "mixed_float16", "use_bias": False}
    model = gallery.sequential((5,), layers.Dense(1, **half), layers.Dense(2, **half))
    model.set_weights([np.full((5, 1), 1e-4), np.array([[1e-4, -1e-4]])])  # the gradient is 2e-8
    x = np.full((1, 5), 0.5, "float32")
    np.testing.assert_allclose(kc.attacks.FGSM(kc.Threat(0.1))(model, x, [0]).x, 0.4, 1e-6)


def test_a_model_with_an_output_per_pixel_is_covered_and_attacked_as_a_task():
    model, x = gallery.sequential((4, 4, 1), layers.Conv2D(2, 1)), gallery.uniform(4, 4, 1)
    model.set_weights([np.reshape([-1, 1], (1, 1, 1, 2)), np.array([0.5, -0.5])])
    mask = (x[..., 0] > 0.5).astype("float32")

    def margins(mask, out):
        return (2 * mask - 1) * (out[..., 1] - out[..., 0])

    task = kc.Task(
        model,
        loss=lambda mask, out: -ops.mean(margins(mask, out), axis=(1, 2)),
        failure=lambda mask, out: ops.sum(ops.cast(margins(mask, out) < 0, "float32"), axis=(1, 2)) > 3,
    )
    flippable = (np.abs(x - 0.5) < 0.1).sum(axis=(1, 2, 3))
    assert kc.attacks.FGSM(kc.Threat(0.1))(task, x, mask).success.tolist() == (flippable > 3).tolist()
    assert kc.coverage.measure(model, x).inputs == len(x)


def test_an_endless_generator_asks_for_a_limit(toy):
    def batches():
        return itertools.repeat(X[:1, :2])

    with pytest.raises(kc.InputError, match="islice"):
        Source(toy, batches()).whole()
    assert Source(toy, itertools.islice(batches(), 9)).whole().size == 9


def test_a_failed_write_leaves_the_old_file_and_newer_formats_are_refused(tmp_path):
    path = tmp_path / "state.npz"
    storage.save_arrays(path, "test", 2, {"a": 1}, {"x": X})
    with pytest.raises(OSError, match="full"), storage.atomic(path) as draft:
        draft.write_text("half")
        raise OSError("disk full")
    assert list(tmp_path.iterdir()) == [path]
    np.testing.assert_array_equal(storage.load_arrays(path, "test", 2)[1]["x"], X)
    with pytest.raises(kc.InputError, match="Upgrade"):
        storage.load_arrays(path, "test", 1)


class TwoVotes(keras.Model):
    def __init__(self):
        super().__init__()
        self.votes = [layers.Dense(1, "sigmoid") for _ in range(2)]

    def call(self, x):
        return (self.votes[0](x) + self.votes[1](2 * x - 0.5)) / 2


@pytest.mark.parametrize("activation", [lambda z: 1 / (1 + ops.exp(-z)), "hard_sigmoid", None])
def test_one_probability_is_not_taken_for_a_logit(activation):
    model = gallery.sequential((5,), layers.Dense(1, activation)) if activation else TwoVotes()
    model(X)
    model.set_weights([np.eye(5, 1), np.array([-0.5])] * (len(model.weights) // 2))
    with pytest.warns(kc.KerascovWarning, match="logarithm"):
        np.testing.assert_array_equal(Problem(model, X).predict(X), X[:, 0] > 0.5)


def test_one_logit_between_0_and_1_is_not_taken_for_a_probability():
    model = gallery.sequential((5,), layers.Dense(1, use_bias=False), layers.Flatten())
    model.set_weights([np.eye(5, 1)])
    np.testing.assert_allclose(Problem(model, X).predict_logits(X)[:, 1], X[:, 0])


def test_positions_and_labels_follow_the_models_own_order_and_names():
    inputs = [keras.Input((5,), name=name) for name in ("image", "aux")]
    model = keras.Model(inputs, [layers.Dense(2, name=name)(layers.Add()(inputs)) for name in ("label", "other")])
    x = {"image": X, "aux": 0 * X}
    bound = Problem(kc.Classifier(model, inputs=0, output="label"), x, None, kc.Threat(0.1))
    np.testing.assert_array_equal(bound.split(x)[0], X)
    with pytest.raises(kc.InputError, match="none for 'label'"):
        bound.objective.labels({"other": np.zeros(len(X))})


def test_the_gates_of_a_later_recurrent_layer_do_not_hide_the_head():
    x, inputs = gallery.uniform(4, 3), keras.Input((4, 3))
    hidden = layers.Dense(3)(inputs)
    heads = [layers.LSTM(3)(hidden), layers.Dense(3, "softmax", name="label")(layers.Flatten()(hidden))]
    for model in (keras.Model(inputs, heads), keras.Model(inputs, heads[::-1])):
        logits = Problem(kc.Classifier(model, output="label"), x).predict_logits(x)
        np.testing.assert_allclose(ops.softmax(logits), model(x)[model.output_names.index("label")], atol=1e-6)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="is about tf.function")
@pytest.mark.filterwarnings("ignore::kerascov.KerascovWarning")
def test_a_call_that_is_a_tf_function_works_the_first_time():
    import tensorflow as tf

    class Traced(keras.Sequential):
        @tf.function(autograph=False)
        def call(self, x):
            return self.layers[0](x)

    model = Traced([keras.Input((5,)), layers.Dense(3, "softmax")])
    np.testing.assert_allclose(ops.softmax(Problem(model, X).predict_logits(X)), model(X), atol=1e-6)


def test_a_stateful_model_is_refused_before_its_state_moves():
    model = keras.Sequential([keras.Input((4, 3), batch_size=8), layers.SimpleRNN(3, stateful=True)])
    with pytest.raises(kc.InputError, match="stateful"):
        kc.selection.deep_gini(model, gallery.uniform(4, 3)[:8])
    assert not model.layers[0].states[0].numpy().any()
