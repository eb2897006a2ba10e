import importlib

import keras
import numpy as np
import pytest

import kerascov as kc
from kerascov._src import backend


@pytest.mark.parametrize(
    ("channels", "filters", "size", "options", "rearranged"),
    [
        (1, 6, (5, 5), {"padding": "same"}, "Einsum"),
        (3, 4, (2, 4), {"padding": "same"}, "Einsum"),
        (2, 3, (3, 4), {}, "Einsum"),
        (8, 16, (3, 5), {"padding": "same"}, "ReverseV2"),
        (8, 8, (2, 2), {"padding": "same"}, None),
        (1, 6, (3, 3), {"strides": 2}, None),
        (2, 4, (3, 3), {"dilation_rate": 2}, None),
    ],
)
def test_values_and_gradients_are_those_of_keras(channels, filters, size, options, rearranged, monkeypatch):
    tf = pytest.importorskip("tensorflow")
    monkeypatch.setattr("kerascov._src.backend.on_tensorflow._uses_onednn", lambda: False)
    x = tf.constant(np.random.default_rng(0).normal(size=(3, 7, 9, channels)), "float32")
    layer = keras.layers.Conv2D(filters, size, activation="tanh", **options)

    def plain(x):
        return backend.value_and_grad(lambda x: (layer(x), ()), x)[::2]

    def fast(x):
        with backend.fast_kernels():
            return plain(x)

    expected, traced = plain(x), tf.function(fast, autograph=False).get_concrete_function(x)
    for found, wanted in zip(traced(x), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)
    assert {op.type for op in traced.graph.get_operations()} & {"Einsum", "ReverseV2"} == {rearranged} - {None}


@pytest.mark.parametrize("onednn", [True, False])
def test_onednn_keeps_its_own_gradient_even_when_nobody_asked_for_it(onednn, monkeypatch):
    tf = pytest.importorskip("tensorflow")
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS", raising=False)
    port = importlib.import_module("tensorflow.python.util._pywrap_util_port")
    monkeypatch.setattr(port, "IsMklEnabled", lambda: onednn)
    layer = keras.layers.Conv2D(8, 3, padding="same")

    def gradient(x):
        with backend.fast_kernels():
            return backend.value_and_grad(lambda x: (layer(x), ()), x)[2]

    traced = tf.function(gradient, autograph=False).get_concrete_function(tf.zeros((1, 5, 5, 8)))
    assert ("ReverseV2" in {op.type for op in traced.graph.get_operations()}) != onednn


@pytest.mark.parametrize("options", [{}, {"scale": False, "center": False}, {"axis": 1}])
def test_normalization_by_rows_is_exact(options):
    tf, rng = pytest.importorskip("tensorflow"), np.random.default_rng(0)
    x, layer = tf.constant(rng.normal(size=(3, 7, 9, 5)), "float32"), keras.layers.BatchNormalization(**options)
    layer.build(x.shape)
    layer.set_weights([rng.random(weight.shape) for weight in layer.weights])
    with backend.fast_kernels(exact=True):
        traced = tf.function(layer, autograph=False).get_concrete_function(x)
    np.testing.assert_array_equal(traced(x), layer(x))
    assert ("Tile" in {op.type for op in traced.graph.get_operations()}) == ("axis" not in options)


@pytest.mark.numerical
@pytest.mark.parametrize(
    ("size", "strides", "padding"), [((3, 3), 1, "same"), ((2, 3), (2, 3), "valid"), (1, 2, "same")]
)
def test_second_derivatives_are_those_of_keras(size, strides, padding):
    x = np.random.default_rng(0).normal(size=(2, 8, 10, 8)).astype("float32")
    layer = keras.layers.Conv2D(8, size, strides, padding, activation="tanh")
    layer.build(x.shape)

    def slope(x):
        gradient = backend.value_and_grad(lambda x: (layer(x), ()), x)[2]
        return gradient**2, gradient

    def both(x, _):
        with backend.fast_kernels():
            fast = backend.value_and_grad(slope, x)[1:]
        return fast, backend.value_and_grad(slope, x)[1:]

    np.testing.assert_allclose(*backend.compile(both, layer)(x), atol=1e-4)


@pytest.mark.numerical
def test_a_kernel_that_depends_on_the_input_keeps_its_gradient(monkeypatch):
    monkeypatch.setattr("kerascov._src.backend.on_tensorflow._uses_onednn", lambda: False)
    rng = np.random.default_rng(0)
    x, kernel = (keras.ops.cast(rng.normal(size=shape), "float32") for shape in ((1, 5, 5, 8), (3, 3, 8, 8)))

    def gradient():
        return backend.value_and_grad(lambda x: (keras.ops.conv(x, kernel * x[0, 0, 0, 0], padding="same"), ()), x)[2]

    with backend.fast_kernels():
        fast = gradient()
    np.testing.assert_allclose(fast, gradient(), atol=1e-4)


@pytest.mark.numerical
@pytest.mark.parametrize("setting", ["0", "1"])
def test_the_fast_kernels_can_be_turned_off(setting, monkeypatch):
    monkeypatch.setenv("KERASCOV_FAST_KERNELS", setting)
    calls, kernels = [], importlib.import_module(f"kerascov._src.backend.on_{backend.NAME}")
    monkeypatch.setattr(kernels, "_faster_convolution", lambda *_: calls.append(1))
    layer = keras.layers.Conv2D(2, 3)
    layer.build((1, 5, 5, 1))
    with backend.fast_kernels():
        layer(np.ones((1, 5, 5, 1), "float32"))
    assert len(calls) == int(setting)


@pytest.mark.parametrize("options", [{}, {"use_bias": False, "strides": 2}, {"activation": "relu"}])
def test_a_folded_normalization_follows_the_weights_and_has_the_gradient_of_keras(options):
    tf, rng = pytest.importorskip("tensorflow"), np.random.default_rng(0)
    x = tf.constant(rng.normal(size=(3, 7, 9, 8)), "float32")
    layers = [keras.layers.Conv2D(8, 3, padding="same", **options), keras.layers.BatchNormalization()]
    model = keras.Sequential([keras.Input(x.shape[1:]), *layers, keras.layers.Activation("softsign")])

    def plain(x):
        return backend.value_and_grad(lambda x: (model(x), ()), x)[::2]

    traced = tf.function(lambda x: backend.fast_kernels()(plain)(x), autograph=False).get_concrete_function(x)
    for _ in range(2):
        model.set_weights([rng.random(weight.shape) - 0.5 * (at < 1) + 0.1 for at, weight in enumerate(model.weights)])
        for found, wanted in zip(traced(x), plain(x), strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-4)
    assert ("Tile" in {op.type for op in traced.graph.get_operations()}) == ("activation" in options)


@pytest.mark.parametrize(
    "search",
    [
        lambda *given: (found := kc.attacks.APGD(kc.Threat(0.03), 10)(*given), found.success),
        lambda *given: (kc.fuzzing.FOLFuzz(kc.Threat(0.03))(*given, budget=400, verbose=False), slice(None)),
    ],
    ids=["attack", "fuzzer"],
)
def test_the_users_model_judges_what_a_fast_kernel_finds(search, monkeypatch):
    tf = pytest.importorskip("tensorflow")

    def crooked(inputs, kernel, strides, padding):
        return tf.nn.conv2d(inputs - 0.02, kernel, 1, padding.upper())

    monkeypatch.setattr("kerascov._src.backend.on_tensorflow._faster_convolution", crooked)
    keras.utils.set_random_seed(0)
    layers = keras.layers.Conv2D(2, 3), keras.layers.Flatten(), keras.layers.Dense(2)
    model = keras.Sequential([keras.Input((4, 4, 1)), keras.layers.Rescaling(1, -0.5), *layers])
    x = np.random.default_rng(0).random((100, 4, 4, 1), "float32")
    found, rows = search(model, x, model.predict(x, verbose=0).argmax(axis=1))
    assert len(found.y[rows]) > 5 and (model.predict(found.x[rows], verbose=0).argmax(axis=1) != found.y[rows]).all()
