"""The model scored is the one that the user runs: what `predict` does, as it is now, and left as it was."""

import math
import types

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers, ops

import kerascov as kc
from kerascov._src import backend
from tests import gallery

pytestmark = pytest.mark.numerical
X = np.random.default_rng(0).random((64, 5), dtype="float32")
KERNEL = 4 * np.random.default_rng(1).normal(size=(5, 3)).astype("float32")
THREAT = kc.Threat(0.05)
FGSM = [kc.attacks.FGSM(THREAT)]
ON_TENSORFLOW = keras.backend.backend() == "tensorflow"


def head(activation="softmax"):
    return layers.Dense(3, activation, kernel_initializer=lambda *_, **__: KERNEL, use_bias=False)


def linear(*before, after=(), kind=keras.Sequential):
    return kind([keras.Input((5,)), *before, layers.Rescaling(1.0, -0.5), head(), *after])


def gini(p):
    return 1 - (np.asarray(p) ** 2).sum(axis=1)


def assert_scored_as(model, outputs):
    """`outputs(x)` is the truth, by Keras alone."""
    y = np.arange(len(X)) % 3
    result = kc.evaluate(model, X, y, THREAT, FGSM)
    np.testing.assert_array_equal(result.correct, np.asarray(outputs(X)).argmax(axis=1) == y)
    standing = result.correct & (np.asarray(outputs(result.x)).argmax(axis=1) == y)
    assert standing[result.robust].all() and standing.sum() == result.robust.sum() + result.undecided
    np.testing.assert_allclose(kc.selection.deep_gini(model, X), gini(outputs(X)), atol=1e-5)


def with_step(before=lambda x: x, after=lambda p: p):
    class Stepping(keras.Sequential):
        def predict_step(self, *args):
            *state, x = args
            done = super().predict_step(*state, before(keras.utils.unpack_x_y_sample_weight(x)[0]))
            return (after(done[0]), done[1]) if state else after(done)

    return linear(kind=Stepping)


@pytest.mark.parametrize("step", [{"before": lambda x: 1 - x}, {"after": lambda p: ops.flip(p, 1)}], ids=["in", "out"])
@pytest.mark.filterwarnings("ignore:.*logarithm")
def test_a_predict_step_is_part_of_the_model(step):
    model = with_step(**step)
    assert_scored_as(model, lambda x: model.predict(x, verbose=0))


@pytest.mark.filterwarnings("error::kerascov.KerascovWarning")
def test_a_predict_step_that_gives_class_numbers_is_followed_up_to_them():
    model = with_step(lambda x: 1 - x, lambda p: ops.argmax(p, axis=1))
    assert kc.evaluate(model, X, model.predict(X, verbose=0), THREAT, FGSM).clean_accuracy == 1


def with_predict(change):
    class Predicting(keras.Sequential):
        def predict(self, x, **options):
            return change(x, lambda x: keras.Sequential.predict(self, x, **options))

    return linear(kind=Predicting)


@pytest.mark.parametrize(
    "run",
    [
        lambda model: kc.evaluate(model, X, None, THREAT),
        lambda model: kc.coverage.measure(model, X),
        lambda model: kc.fuzzing.RandomNoise(THREAT)(model, X, verbose=False),
        lambda model: kc.selection.deep_gini(model, X),
    ],
)
def test_a_predict_that_cannot_be_followed_is_refused_with_advice_that_works(run):
    model = with_predict(lambda x, predict: predict(1 - x))
    with pytest.raises(kc.InputError, match=r"own predict.*keras.Sequential\(\[keras.Input\(shape\), model\]\)"):
        run(model)
    assert model.predict_function is None
    run(keras.Sequential([keras.Input((5,)), model]))


def test_a_predict_is_compared_on_all_the_data_and_on_the_findings():
    late = with_predict(lambda x, predict: predict(np.where(np.arange(len(x))[:, None] < 20, x, 1 - x)))
    with pytest.raises(kc.InputError, match="own predict"):
        kc.selection.deep_gini(late, X)
    rounding = with_predict(lambda x, predict: predict(np.round(x)))
    with pytest.raises(kc.InputError, match="own predict"):
        kc.attacks.FGSM(kc.Threat(0.45))(rounding, np.round(X))


def test_a_predict_that_keeps_the_decisions_is_a_doubt():
    with pytest.warns(kc.KerascovWarning, match="left out"):
        result = kc.evaluate(with_predict(lambda x, predict: predict(x) ** 2), X, None, THREAT, FGSM)
    assert "left out" in result.warnings[0]


def test_layers_that_predict_leaves_in_training_mode_are_a_doubt():
    class Doubling(layers.Layer):
        def call(self, x, training=True):
            return 2 * x if training else x

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.doubling, self.head = Doubling(), head()

        def call(self, x):
            return self.head(self.doubling(x))

    model = Net()
    model(X)
    with pytest.warns(kc.KerascovWarning, match="training argument"):
        kc.activations(model, X)


@pytest.mark.skipif(not ON_TENSORFLOW, reason="uses tf.image")
def test_a_model_that_scales_by_type_gets_the_type_that_predict_gives_it():
    import tensorflow as tf

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.head = head()

        def call(self, x):
            return self.head(tf.image.convert_image_dtype(x, "float32") - 0.5)

    model, pixels = Net(), (255 * X).astype("uint8")
    truth = model.predict(pixels, verbose=0)
    np.testing.assert_allclose(kc.selection.deep_gini(model, pixels), gini(truth), atol=1e-5)
    result = kc.evaluate(model, pixels, None, kc.Threat(30, bounds=(0, 255)), "quick")
    broken = model.predict(result.x, verbose=0).argmax(axis=1) != truth.argmax(axis=1)
    assert broken.sum() == len(X) - result.undecided > 10


@pytest.mark.parametrize(
    "rule",
    [
        lambda p: ops.where(ops.max(p, axis=1, keepdims=True) < 0.6, ops.one_hot(0, 3), p),
        lambda p: ops.where(ops.max(p, axis=1, keepdims=True) < 0.6, ops.flip(p, 1), p),
    ],
    ids=["fallback", "swap"],
)
@pytest.mark.parametrize("order", [1, -1])
def test_a_rule_after_the_softmax_holds_on_every_row(rule, order):
    model = linear(after=[layers.Lambda(rule, output_shape=(3,))])
    sure_first = X[np.argsort(gini(linear()(X)))[::order]]
    with pytest.warns(kc.KerascovWarning, match="cannot be recovered"):
        kc.selection.deep_gini(model, sure_first)
        assert_scored_as(model, model)


def test_saturated_sigmoids_tie_as_they_do_in_predict():
    model = keras.Sequential([keras.Input((5,)), layers.Rescaling(100.0), head("sigmoid")])
    with pytest.warns(kc.KerascovWarning, match="several sigmoids"):
        assert kc.evaluate(model, X, np.asarray(model(X)).argmax(axis=1), THREAT, FGSM).clean_accuracy == 1


def test_a_unit_that_leaves_0_to_1_later_is_refused_with_advice_that_works():
    model = gallery.sequential((5,), layers.Lambda(lambda x: x[:, :1] - 0.2, output_shape=(1,)))
    x = X[np.argsort(-X[:, 0])]
    with pytest.warns(kc.KerascovWarning), pytest.raises(kc.InputError, match="from_logits=True"):
        kc.evaluate(model, x, None, THREAT, FGSM)
    assert kc.evaluate(kc.Classifier(model, from_logits=True), x, x[:, 0] > 0.2, THREAT, FGSM).clean_accuracy == 1


def test_an_ensemble_whose_members_were_once_equal():
    source, members = keras.Input((5,)), [head(), head()]
    model = keras.Model(source, layers.Average()([member(source - 0.5) for member in members]))
    assert_scored_as(model, model)
    members[0].set_weights([-3 * KERNEL])
    with pytest.warns(kc.KerascovWarning, match="cannot be recovered"):
        assert_scored_as(model, model)


SETTINGS = types.SimpleNamespace(sign=1.0)
SIGNS = {"sign": 1.0}


class Signed(layers.Layer):
    sign = 1.0

    def __init__(self):
        super().__init__()
        self._private, self.nested, self.array = 1.0, {"signs": [1.0]}, np.ones(5, "float32")
        self.tensor, self.options = ops.ones(5), types.SimpleNamespace(sign=1.0)

    def _product(self):
        return self._private * self.nested["signs"][0] * self.options.sign * SETTINGS.sign * SIGNS["sign"] * self.sign

    def call(self, x):
        self.last = x  # as people keep an attention map
        return x * self._product() * self.array * self.tensor


EDITS = {
    "private": lambda layer, patch: patch.setattr(layer, "_private", -1.0),
    "nested": lambda layer, patch: layer.nested["signs"].__setitem__(0, -1.0),
    "array_in_place": lambda layer, patch: layer.array.fill(-1),
    "tensor": lambda layer, patch: patch.setattr(layer, "tensor", -ops.ones(5)),
    "object": lambda layer, patch: patch.setattr(layer.options, "sign", -1.0),
    "global_object": lambda layer, patch: patch.setattr(SETTINGS, "sign", -1.0),
    "global": lambda layer, patch: patch.setitem(SIGNS, "sign", -1.0),
    "class_attribute": lambda layer, patch: patch.setattr(Signed, "sign", -1.0),
    "method": lambda layer, patch: patch.setattr(Signed, "_product", lambda self: -1.0),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_no_trace_outlives_an_edit(edit, monkeypatch):
    model = linear(Signed())
    before = kc.selection.deep_gini(model, X)
    edit(model.layers[0], monkeypatch)
    after = kc.selection.deep_gini(model, X)
    np.testing.assert_allclose(after, gini(model(X)), atol=1e-5)
    assert not np.allclose(before, after, atol=1e-3)


def test_a_list_setting_and_a_closure_are_followed_by_a_kept_tracker():
    factor = [1.0]
    model = linear(layers.Lambda(lambda x: factor[0] * x, name="scaled"), layers.Rescaling([1.0] * 5, name="listed"))
    tracker = kc.coverage.Tracker(model, kc.coverage.NC(0.0, "none"), layers=["listed"])
    assert tracker.update(X).result()["nc"] == 1
    model.get_layer("listed").scale = [-1.0] * 5
    assert tracker.reset().update(X).result()["nc"] == 0
    factor[0] = -1.0
    assert tracker.reset().update(X).result()["nc"] == 1


@pytest.fixture
def traces(monkeypatch):
    made, trace = [], backend.native.trace
    monkeypatch.setattr(backend.native, "trace", lambda *args: made.append(1) or trace(*args))
    return made


def test_a_stock_model_is_traced_again_only_after_clearing(traces):
    model, counts = linear(), []
    for clear in (lambda: None, lambda: None, lambda: kc.clear_cache(kc.Classifier(model)), kc.clear_cache):
        clear()
        kc.selection.deep_gini(model, X)
        counts.append(len(traces))
    assert counts == [1, 1, 2, 3]


def fitted_with_a_callback(model, y):
    model.compile(keras.optimizers.SGD(0.0), "sparse_categorical_crossentropy")
    model.fit(X, y, epochs=3, verbose=0, callbacks=[kc.callbacks.Robustness((X, y), THREAT)])


@pytest.mark.filterwarnings("ignore::kerascov.KerascovWarning")
@pytest.mark.parametrize(
    "call",
    [
        lambda model, y: kc.evaluate(model, X, y, THREAT, FGSM, batch_size=4),
        lambda model, y: kc.audit(model, X, y, THREAT, time_limit=0),
        lambda model, y: kc.harden(model, (X, y), (X, y), THREAT, rounds=2, updates=1, optimizer="sgd", verbose=0),
        fitted_with_a_callback,
    ],
    ids=["evaluate", "audit", "harden", "fit"],
)
def test_one_call_traces_a_custom_model_no_more_than_a_stock_one(call, traces):
    y = np.argmax(linear()(X), axis=1)
    call(linear(), y)  # for the functions that need no model
    counts = []
    for model in (linear(layers.Identity()), linear(Signed())):
        traces.clear()
        call(model, y)
        counts.append(len(traces))
    assert 0 < counts[1] <= counts[0]


def test_a_call_from_ones_own_callback_is_a_call_of_its_own(monkeypatch):
    model = linear(Signed())

    def flip_and_compare(epoch, logs):
        monkeypatch.setitem(SIGNS, "sign", -SIGNS["sign"])
        np.testing.assert_allclose(kc.selection.deep_gini(model, X), gini(model(X)), atol=1e-5)

    model.compile(keras.optimizers.SGD(0.0), "mse")
    model.fit(
        X, X[:, :3], epochs=2, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=flip_and_compare)]
    )


def test_code_in_an_installed_package_may_change_too(monkeypatch):
    monkeypatch.setattr(math, "sign", 1.0, raising=False)
    model = linear(layers.Lambda(lambda x: math.sign * x))
    assert_scored_as(model, model)
    math.sign = -1.0
    assert_scored_as(model, model)


def state(model):
    return [variable.numpy().tobytes() for variable in model.variables]


@gallery.KEPT_IN_TRAINING
@pytest.mark.parametrize("run", [kc.activations, lambda model, x: kc.evaluate(model, x, None, THREAT, FGSM)])
def test_batch_statistics_in_inference_are_refused_unchanged(run):
    source = keras.Input((5,))
    model = keras.Model(source, head()(layers.BatchNormalization()(source, training=True)))
    before = state(model)
    with pytest.raises(kc.InputError, match=r"moving_mean.*training=True"):
        run(model, X)
    assert state(model) == before


@pytest.mark.filterwarnings("ignore::kerascov.KerascovWarning")
def test_counters_and_seeds_are_left_as_they_were():
    class Counting(layers.Dropout):
        def build(self, shape):
            self.calls = self.add_weight((), "zeros", trainable=False)

        def call(self, x):
            self.calls.assign_add(1)
            return super().call(x, training=True)

    for rate in (0.0, 0.2):
        model = linear(Counting(rate))
        before = state(model)
        kc.evaluate(model, X, None, THREAT, FGSM)
        kc.coverage.measure(model, X)
        assert state(model) == before


def test_a_model_that_mixes_the_rows_of_a_batch_is_a_doubt():
    model = linear(layers.Lambda(lambda x: x - ops.mean(x, axis=0), output_shape=(5,)))
    assert "rest of the batch" in kc.evaluate(model, X, None, THREAT, FGSM).warnings[0]


@pytest.mark.parametrize(
    "run",
    [
        lambda model: kc.audit(model, X, None, THREAT),
        lambda model: kc.harden(model, (X, X[:, 0]), (X, X[:, 0]), THREAT),
        lambda model: kc.fuzzing.FOLFuzz(THREAT)(model, X),
        lambda model: kc.selection.deep_gini(model, X),
    ],
)
def test_a_regression_without_its_wrapper_is_sent_to_it(run):
    case = gallery.regression()
    case.model.compile(loss="mse")
    with pytest.raises(kc.InputError, match="kc.tasks.Regression"):
        run(case.model)
    assert kc.evaluate(case.judged, X, None, THREAT, FGSM).clean_accuracy == 1


class Sign:
    value = 1.0


def stated_by_a_class():
    settings = type("Settings", (Sign,), {})
    return settings, lambda layer: layer.held.value, lambda layer: setattr(settings, "value", -1.0)


def stated_by_a_table():
    series = pd.Series([1.0])
    return series, lambda layer: layer.held.values.astype("float32"), lambda layer: series.update(-series)


def read_by_getattr():
    return None, lambda layer: getattr(layer, "_sign", 1.0), lambda layer: setattr(layer, "_sign", -1.0)


@pytest.mark.parametrize("setting", [stated_by_a_class, stated_by_a_table, read_by_getattr])
def test_a_change_outside_the_layers_own_attributes_is_seen(setting):
    held, read, flip = setting()
    layer = type("Own", (keras.Layer,), {"call": lambda self, x: 0.5 + (x - 0.5) * read(self)})()
    layer.held = held
    model = linear(layer)
    assert_scored_as(model, model)
    flip(layer)
    assert_scored_as(model, model)


TOLERANCE = 100.0


def test_a_global_that_a_task_reads_may_change(monkeypatch):
    model = keras.Sequential([keras.Input((5,)), layers.Dense(1, kernel_initializer="ones")])
    task = kc.Task(model, loss=lambda y, p: (p - y)[:, 0], failure=lambda y, p: ops.abs(p - y)[:, 0] > TOLERANCE)
    assert kc.evaluate(task, X, None, THREAT, FGSM).robust_accuracy == 1
    monkeypatch.setitem(globals(), "TOLERANCE", 0.01)
    assert kc.evaluate(task, X, None, THREAT, FGSM).robust_accuracy == 0


def test_a_predict_step_that_decides_otherwise_is_refused():
    class Weighted(keras.Sequential):
        def predict_step(self, *state_and_x):
            found = super().predict_step(*state_and_x)
            weighted = ops.argmax((found if ON_TENSORFLOW else found[0]) * np.float32([1, 1, 1.5]), axis=1)
            return weighted if ON_TENSORFLOW else (weighted, found[1])

    model = linear(kind=Weighted)
    agreeing_first = np.argsort(model.predict(X, verbose=0) != np.argmax(model(X), axis=1), kind="stable")
    with pytest.raises(kc.InputError, match="predict"):
        kc.evaluate(model, X[agreeing_first], None, THREAT, FGSM)


def test_a_random_model_with_a_predict_of_its_own_warns():
    class AlwaysOn(layers.Dropout):
        def call(self, x):
            return super().call(x, training=True)

    class Averaged(keras.Sequential):
        def predict(self, x, **_):
            return np.mean([self(x) for _ in range(20)], axis=0)

    result = kc.evaluate(linear(AlwaysOn(0.3), kind=Averaged), X[:8], None, THREAT, FGSM)
    assert any("predict" in warning for warning in result.warnings)


def test_hardening_leaves_the_callers_weights_usable():
    model = keras.Sequential([keras.Input((5,)), layers.Dense(3, "softmax", use_bias=False)])
    model.set_weights([KERNEL])
    y = model.predict(X, verbose=0).argmax(axis=1)
    kc.harden(model, (X[:40], y[:40]), (X[40:], y[40:]), THREAT, rounds=1, updates=2, attacks=FGSM, verbose=False)
    np.testing.assert_array_equal(model.get_weights()[0], KERNEL)  # a training step on JAX frees what it is given
