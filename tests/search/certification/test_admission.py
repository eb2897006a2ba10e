"""A proof is about what `predict` really computes, on the data as given, or there is none."""

import functools
from collections import OrderedDict

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerascov as kc
from kerascov._src.search.certification import rules, steps

X, Y, THREAT = np.linspace(0.6, 0.7, 20, dtype="float32")[:, None], np.ones(20, int), kc.Threat(0.2)


def rising(*middle, source=None):
    """Class 1 from 0.2 upwards, so that all of X is robust."""
    source = keras.Input((1,)) if source is None else source
    last = layers.Dense(1, "sigmoid", dtype="float32")
    model = keras.Model(source, last(functools.reduce(lambda x, step: step(x), middle, source)))
    last.set_weights([np.ones((1, 1)), np.array([-0.2])])
    return model


def with_side(branch, shape=(2,), dtype="float32"):
    number, side = keras.Input((1,), name="number"), keras.Input(shape, dtype=dtype, name="side")
    last = layers.Dense(1, "sigmoid")
    model = keras.Model([number, side], last(layers.Concatenate()([number, layers.Flatten()(branch(side))])))
    last.set_weights([np.r_[1, np.full(last.kernel.shape[0] - 1, 1e-3)][:, None], np.array([-0.2])])
    return kc.Classifier(model, inputs="number")


def replaced(owner, name, value):
    setattr(owner, name, value)
    return owner


class Trained(keras.Model):
    def train_step(self, data):
        return {}

    @property
    def metrics(self):
        return []


class Partial(keras.Sequential):
    __call__ = functools.partialmethod(keras.Sequential.__call__)


class Centred(layers.Layer):
    def call(self, x):
        return x - ops.mean(x, axis=0)


class RarelyDropped(layers.Layer):
    def __init__(self):
        super().__init__()
        self.dropout = layers.Dropout(1e-6)

    def call(self, x):
        return self.dropout(x, training=True)


def test_a_subclass_that_only_trains_differently_is_proved_after_predict_too():
    plain = rising()
    model = Trained(plain.input, plain.output)
    model.compile(loss=keras.losses.BinaryCrossentropy())
    model.predict(X, verbose=0)
    assert kc.certify(model, X, Y, THREAT, "ibp").certified.all()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: replaced(rising(), "call", rising().call), "its own call"),
        (lambda: replaced(rising(), "predict_function", lambda batch: batch), "its own predict_function"),
        (lambda: Partial([keras.Input((1,)), rising()]), "its own __call__"),
        (lambda: rising(Partial([keras.Input((1,)), layers.ReLU()])), "Partial.*its own __call__"),
        (lambda: rising(replaced(layers.Identity(), "call", layers.ReLU().call)), "Identity.*its own call"),
        (lambda: rising(_without_bias), "rule does"),
        (lambda: rising(lambda x: layers.Add()([x, ops.ones((1, 1))])), "is a constant"),
        (lambda: rising(lambda x: ops.cast(ops.cast(x, "float16"), "float32")), "rounds to float16"),
        (lambda: rising(layers.Rescaling(10.0, dtype="int32"), layers.Dense(1)), "rounds to int32"),
        (lambda: keras.Sequential([keras.Input((1,)), rising(), layers.Identity(dtype="float16")]), "float16"),
        (
            lambda: keras.Sequential([rising(), layers.Dense(2, "softmax"), layers.Identity(dtype="bfloat16")]),
            "bfloat16",
        ),
        (lambda: rising(keras.Sequential([keras.Input((1, 1)), layers.Flatten()])), "adds or drops an axis"),
    ],
)
def test_what_may_compute_something_else_is_refused_by_name(model, message):
    with pytest.raises(kc.InputError, match=message):
        kc.certify(model(), X, Y, THREAT)


def _without_bias(x):
    layer = layers.Dense(1, bias_initializer="ones")
    output = layer(x)
    layer.use_bias = False  # which Keras ignores once the layer is built
    return output


def test_a_patch_of_a_keras_class_is_refused_by_both_bounds(monkeypatch):
    call = layers.ReLU.call
    monkeypatch.setattr(layers.ReLU, "call", functools.wraps(call)(lambda self, x: call(self, x)))
    with pytest.raises(kc.InputError, match="ReLU.*its own call"):
        kc.certify(rising(layers.ReLU()), X, Y, THREAT)
    with pytest.raises(kc.InputError, match="ReLU.*its own call"):
        kc.metrics.lipschitz(rising(layers.ReLU()))


def test_a_rule_that_is_wrong_only_at_the_edge_of_the_threat_is_caught_there(monkeypatch):
    class Cut(layers.Layer):
        def call(self, x):
            return ops.where(x > 0.75, 0.0, x)

    monkeypatch.setattr(rules, "OWN_RULES", {Cut: lambda layer, lower, upper: (lower, upper)})
    with pytest.raises(kc.InputError, match="do not reproduce"):
        kc.certify(rising(Cut()), X, Y, THREAT, "ibp")


@pytest.mark.parametrize("method", ["ibp", "crown"])
def test_the_corner_that_the_bound_calls_worst_is_tried(method, monkeypatch):
    """Among 2⁴⁰ corners, random ones lie far above a bound that is a tenth too high."""
    model = keras.Sequential([keras.Input((40,)), layers.Dense(1, "relu"), layers.Dense(1, "sigmoid")])
    model.set_weights([np.random.default_rng(1).normal(0, 1, (40, 1)), np.full(1, 20), np.ones((1, 1)), np.zeros(1)])
    x = np.full((1, 40), 0.5, "float32")
    assert kc.certify(model, x, [1], kc.Threat(0.1), method).certified.all()
    monkeypatch.setattr(steps.Box, "widened", lambda box, room: steps.Box(centre=box.centre, radius=0.9 * box.radius))
    kc.clear_cache(model)
    with pytest.raises(kc.InputError, match="do not reproduce"):
        kc.certify(model, x, [1], kc.Threat(0.1), method)


@pytest.mark.numerical
@pytest.mark.parametrize("kind", ["RandomFlip", "RandomRotation", "RandomInvert", "RandomSharpness"])
def test_a_random_layer_that_the_threat_does_not_reach_is_idle_and_keeps_its_seed(kind):
    options = () if kind == "RandomFlip" else (0.5,)
    subject = with_side(getattr(layers, kind)(*options), (4, 4, 3))
    before = [np.array(one) for one in subject.model.variables]
    photos = np.random.default_rng(0).random((20, 4, 4, 3), "float32")
    assert kc.certify(subject, [X, photos], Y, THREAT, "ibp").certified.all()
    assert all(np.array_equal(one, old) for one, old in zip(subject.model.variables, before, strict=True))


@pytest.mark.parametrize(
    ("branch", "dtype", "value", "message"),
    [
        (Centred, "float32", np.arange(40.0), "rest of the batch"),
        (RarelyDropped, "float32", np.ones(40), "random in inference"),
        (lambda: layers.LayerNormalization(dtype="bfloat16"), "float32", np.ones(40), "bfloat16"),
        (lambda: layers.LayerNormalization(dtype="float64"), "float64", np.ones(40), "float64 data"),
        (lambda: layers.CategoryEncoding(4), "int64", np.ones(40, int), None),
    ],
)
def test_a_branch_that_the_threat_does_not_reach_must_be_the_one_that_predict_runs(branch, dtype, value, message):
    arguments = with_side(branch(), dtype=dtype), [X, value.reshape(20, 2)], Y, THREAT, "ibp"
    if message is None:
        assert kc.certify(*arguments).certified.all()
    else:
        with pytest.raises(kc.InputError, match=message):
            kc.certify(*arguments)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="JAX has no 64 bits by default")
@pytest.mark.parametrize("method", ["ibp", "crown"])
def test_a_proof_is_about_a_long_whole_number_as_it_was_given(method):
    given = [keras.Input((1,), name="moving"), keras.Input((1,), dtype="int64", name="side")]
    model = keras.Model(given, layers.Dense(1)(layers.Concatenate()([given[0], layers.Rescaling(1e-10)(given[1])])))
    model.layers[-1].set_weights([np.ones((2, 1)), np.array([-1.0])])
    x = [np.full((2, 1), 0.5, "float32"), np.array([[12_345_678_901], [5_500_000_000]])]
    proof = kc.certify(kc.Classifier(model, inputs="moving"), x, [1, 1], kc.Threat(0.1), method)
    assert proof.certified.tolist() == [True, False] and proof.margin[0] == pytest.approx(0.6346, abs=1e-3)


def test_a_mask_from_another_input_is_refused_where_it_would_count():
    steps_, words = keras.Input((3, 1), name="steps"), keras.Input((3,), dtype="int32", name="words")
    joined = layers.Concatenate()([steps_, layers.Embedding(4, 1, mask_zero=True)(words)])
    x = [np.full((2, 3, 1), 0.5, "float32"), np.ones((2, 3), "int32")]
    pooled, last = (
        kc.Classifier(keras.Model([steps_, words], layers.Dense(2)(pool(joined))), inputs="steps")
        for pool in (layers.GlobalAveragePooling1D(), lambda tensor: ops.reshape(tensor, (-1, 6)))
    )
    assert np.isfinite(kc.certify(last, x, None, THREAT, "ibp").margin).all()
    with pytest.raises(kc.InputError, match="mask|OnesLike"):  # Keras 3.12 has the mask's making in the graph
        kc.certify(pooled, x, None, THREAT, "ibp")


def test_a_dictionary_goes_to_a_list_of_inputs_by_name():
    b, a = keras.Input((1,), name="b"), keras.Input((1,), name="a")
    inner = keras.Model([b, a], b - a * 0.01)
    subject = kc.Classifier(inner, inputs="b", from_logits=True)
    np.testing.assert_allclose(kc.certify(subject, {"a": X, "b": X}, Y, THREAT).margin, 0.99 * X[:, 0] - 0.2, atol=1e-4)
    first, second = keras.Input((1,), name="first"), keras.Input((1,), name="second")
    outer = kc.Classifier(keras.Model([first, second], inner({"b": first, "a": second})), inputs=0, from_logits=True)
    with pytest.raises(kc.InputError, match="another form"):
        kc.certify(outer, [X, X], Y, THREAT)


def test_an_integer_input_cuts_a_fraction_off():
    model = rising(layers.Rescaling(1.0, -4.0), source=keras.Input((1,), dtype="uint8"))
    assert model.predict(np.float32([[4.5], [5.5]]), verbose=0).round().ravel().tolist() == [0, 1]
    for norm in ("linf", "l2"):
        proof = kc.certify(model, np.float32([[5], [7]]), [1, 1], kc.Threat(0.5, norm, (0, 255)))
        assert proof.certified.tolist() == [False, True]


def test_an_overflow_that_a_later_layer_hides_proves_nothing():
    model = rising(layers.Rescaling(120.0), layers.Activation("exponential"), layers.Dense(1), layers.ReLU(1.0))
    model.layers[3].set_weights([np.zeros((1, 1)), np.ones(1)])
    assert not model.predict(X + 0.2, verbose=0).min() > 0.5
    assert not kc.certify(model, X, Y, THREAT, "crown").certified.any()


def test_padding_that_was_only_inferred_may_change_in_a_proof():
    stack = layers.Flatten(), layers.Dense(1), layers.ReLU(1.0), layers.Dense(1, "sigmoid")
    model = keras.Sequential([keras.Input((3, 1)), *stack])
    model.set_weights([np.array([[0], [0], [1e9]]), np.zeros(1), np.array([[-2.0]]), np.ones(1)])
    x = np.tile(np.float32([0.5, 0, 0])[:, None], (4, 1, 1))
    with pytest.warns(UserWarning, match="taken for padding"):
        assert not kc.certify(model, x, Y[:4], THREAT).certified.any()


def test_a_float64_sigmoid_may_be_too_small_for_float32():
    model = keras.Sequential([keras.Input((1,), dtype="float64"), layers.Dense(1, "sigmoid", dtype="float64")])
    model.set_weights([np.ones((1, 1)), np.array([-200])])
    assert kc.certify(model, X, 0 * Y, THREAT).certified.all()


@pytest.mark.parametrize("method", ["ibp", "crown", "auto"])
def test_float64_as_the_default_type(method):
    keras.config.set_floatx("float64"), keras.config.set_dtype_policy("float64")
    try:
        stack = layers.Conv1D(3, 2, activation="gelu"), layers.MaxPooling1D(), layers.BatchNormalization()
        model = keras.Sequential(
            [keras.Input((5, 1)), *stack, layers.Flatten(), *map(layers.Dense, (8, 8), ("relu",) * 2), layers.Dense(2)]
        )
        x = np.random.default_rng(0).random((40, 5, 1))
        proof = kc.certify(model, x, None, kc.Threat(0.02), method)
        assert np.isfinite(proof.margin).all() and proof.certified.any()
    finally:
        keras.config.set_floatx("float32"), keras.config.set_dtype_policy("float32")


def test_inputs_go_by_their_keys_in_an_ordered_dictionary():
    b, a = keras.Input((1,)), keras.Input((1,))
    subject = kc.Classifier(keras.Model(OrderedDict(b=b, a=a), b - a * 0.01), inputs="b", from_logits=True)
    margin = kc.certify(subject, {"a": X, "b": X}, Y, THREAT).margin
    np.testing.assert_allclose(margin, 0.99 * X[:, 0] - 0.2, atol=1e-4)


@pytest.mark.numerical
def test_a_trace_that_predict_kept_from_before_adapt_is_refused_until_it_is_renewed():
    scaling = layers.Normalization()
    scaling.adapt(np.float32([[5], [7]]))
    model = rising(scaling)
    model.predict(X, verbose=0)
    scaling.adapt(np.float32([[-1], [1]]))
    assert (model.predict(X, verbose=0) < 0.5).all()
    with pytest.raises(kc.InputError, match="make_predict_function"):
        kc.certify(model, X, Y, THREAT, "ibp")
    model.make_predict_function(force=True)
    assert kc.certify(model, X, Y, THREAT, "ibp").certified.all() and (model.predict(X, verbose=0) > 0.5).all()


def test_a_constant_that_was_edited_is_read_again():
    scale = np.ones(1, "float32")
    model = rising(lambda x: x * scale)
    assert kc.certify(model, X, Y, THREAT, "ibp").certified.all()
    scale[0] = 0.39
    assert not kc.certify(model, X, Y, THREAT, "ibp").certified.any()


def test_a_layer_without_a_rule_inherits_the_rounding_before_it():
    dense = layers.Dense(1)
    subject = with_side(lambda side: -dense(side))
    dense.set_weights([np.array([[1e4], [-1e4]]), np.zeros(1)])
    small, large = (np.tile(np.float32([value, value + 1e-2]), (20, 1)) for value in (1, 1e5))
    assert kc.certify(subject, [X, small], Y, THREAT, "ibp").certified.all()
    assert not kc.certify(subject, [X, large], Y, THREAT, "ibp").certified.any()


@pytest.mark.parametrize(("value", "bounds"), [(254, (0, 1000)), (5, (4.5, 255))])
def test_an_integer_input_may_wrap_round_or_fall_below_its_bound(value, bounds):
    model = rising(layers.Rescaling(1.0, -4.0), source=keras.Input((1,), dtype="uint8"))
    assert model.predict(np.array([[256]]), verbose=0) < 0.5 > model.predict(np.array([[4.6]]), verbose=0)
    proof = kc.certify(model, np.array([[value], [100]]), [1, 1], kc.Threat(3, bounds=bounds), "ibp")
    assert proof.certified.tolist() == [False, True]


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("as_side", [False, True])
def test_a_constant_column_that_is_held_still_costs_nothing(norm, as_side):
    x, inputs = [X, np.full_like(X, 2024)], [keras.Input((1,)), keras.Input((1,))]
    scaled = layers.Normalization(mean=[0, 2024], variance=[1, 0])(layers.Concatenate()(inputs))
    model = keras.Model(inputs, layers.Dense(1, "sigmoid")(scaled))
    model.layers[-1].set_weights([np.ones((2, 1)), np.array([-0.2])])
    threat = kc.Threat(0.2, norm, (0, 3000), mask=None if as_side else [True, False])
    proof = kc.certify(kc.Classifier(model, inputs=0 if as_side else [0, 1]), x, Y, threat)
    np.testing.assert_allclose(proof.margin, X[:, 0] - 0.4, atol=1e-4)


def test_one_hot_categories_join_the_numbers():
    subject = with_side(layers.IntegerLookup(vocabulary=[1, 2], output_mode="one_hot"), (1,), "int64")
    assert kc.certify(subject, [X, np.ones((20, 1), int)], Y, THREAT, "ibp").certified.all()


def test_a_head_that_the_threat_does_not_reach_is_proved():
    a, b = keras.Input((1,)), keras.Input((1,))
    subject = kc.Classifier(keras.Model([a, b], [a + b, b * 2.0]), inputs=0, output=1, from_logits=True)
    assert kc.certify(subject, [X, X], Y, THREAT).certified.all()


@pytest.mark.numerical
def test_long_integers_for_a_float_input_are_read_as_predict_reads_them_or_refused():
    model, x = rising(layers.Rescaling(1e-12)), np.array([[1_700_000_000_000]])
    arguments = model, x, [1], kc.Threat(1, bounds=(0, 2e12)), "ibp"
    if model.predict(x, verbose=0) > 0.5:
        assert kc.certify(*arguments).certified.all()
    else:
        with pytest.raises(kc.InputError, match="Pass them as floats"):
            kc.certify(*arguments)
