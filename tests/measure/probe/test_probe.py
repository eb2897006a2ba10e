import keras
import numpy as np
import pytest
from keras import layers, ops

import kerascov as kc
from kerascov._src import backend
from kerascov._src.measure.probe import Probe, View, neurons_of

pytestmark = pytest.mark.numerical

X = np.random.default_rng(0).normal(size=(5, 4)).astype("float32")
IMAGES = np.random.default_rng(0).normal(size=(5, 6, 6, 3)).astype("float32")


def close(found, expected):
    np.testing.assert_allclose(found, ops.convert_to_numpy(expected), rtol=1e-5, atol=1e-5)


def two_towers():
    inputs = keras.Input((4,))
    towers = [keras.Sequential([layers.Dense(2, name="inner")], name=name) for name in ("left", "right")]
    return keras.Model(inputs, layers.Concatenate(name="join")([tower(inputs) for tower in towers]))


def test_a_nested_backbone_sees_the_outer_preprocessing_in_inference_mode():
    inputs = keras.Input((6, 6, 3))
    conv, norm = layers.Conv2D(8, 3, name="conv"), layers.BatchNormalization(name="norm")
    backbone = keras.Model(inputs, norm(conv(inputs)), name="backbone")
    front = [keras.Input((6, 6, 3)), layers.RandomFlip(), layers.Rescaling(3.0, name="scale")]
    model = keras.Sequential([*front, backbone, layers.Dropout(0.5), layers.Flatten()])
    state = [ops.convert_to_numpy(variable) for variable in model.variables]
    found = kc.activations(model, IMAGES, batch_size=2)
    assert list(found) == ["scale", "backbone/conv", "backbone/norm"]
    close(found["scale"], 3 * IMAGES.mean(axis=(1, 2)))
    close(found["backbone/conv"], ops.mean(conv(3 * IMAGES), axis=(1, 2)))
    close(kc.activations(model, IMAGES, "backbone", "element")["backbone"], model(IMAGES, training=False))
    assert list(kc.activations(model, IMAGES, [norm, "conv"])) == ["backbone/norm", "backbone/conv"]
    assert not any("call" in vars(layer) for layer in model._flatten_layers())
    for before, after in zip(state, model.variables, strict=True):
        np.testing.assert_array_equal(before, ops.convert_to_numpy(after))


def test_a_subclassed_model_reports_what_cannot_be_read():
    class Gate(layers.Layer):
        def build(self, shape):
            self.inner, self.gain = layers.Dense(4, name="inner"), self.add_weight((), "random_normal")

        def call(self, x):
            return self.gain * self.inner(x)

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.gate, self.spare = Gate(name="gate"), layers.Dense(9, name="spare")
            self.table, self.looped = layers.Embedding(5, 4, name="table"), layers.ReLU(name="looped")

        def call(self, x):
            x = self.gate(x + ops.sum(self.table(ops.arange(5)), axis=0))
            return ops.while_loop(lambda i, _: i < 2, lambda i, v: (i + 1, self.looped(v)), (0, x))[1]

    model = Net()
    output = model(X)
    with pytest.warns(kc.KerascovWarning, match="'spare' never ran"):
        result = kc.coverage.measure(model, X)
    assert result.settings["nc"]["layers"] == {"gate/inner": 4, "gate": 4}
    assert set(result.skipped) == {"spare", "table", "looped"}
    close(np.maximum(kc.activations(model, X, "gate")["gate"], 0), output)
    with pytest.raises(kc.InputError, match="'looped' cannot be read: it runs inside a loop"):
        kc.activations(model, X, "looped")


def test_a_model_of_bare_operations_has_its_output_as_neurons():
    class Bare(keras.Model):
        def call(self, x):
            return 2 * x

    model = Bare(name="bare")
    model(X)
    close(kc.activations(model, X)["bare:output"], 2 * X)


def test_a_shared_layer_counts_once_per_call():
    a, b, shared = keras.Input((4,), name="a"), keras.Input((4,), name="b"), layers.Dense(3, name="tower")
    model = keras.Model({"a": a, "b": b}, shared(shared(a)[:, :1] + b))
    found = kc.activations(model, {"a": X, "b": -X}, "tower")
    assert list(found) == ["tower", "tower#2"]
    close(found["tower"], shared(X))
    close(found["tower#2"], model({"a": X, "b": -X}))
    assert list(kc.activations(model, {"a": X, "b": -X}, "tower#2")) == ["tower#2"]


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("inner", "ambiguous.*'left/inner', 'right/inner'"),
        ("right/iner", "Closest first, it has 'right/inner'"),
        ([], "empty"),
        ([3], "names, paths or layer objects"),
        (layers.Dense(2, name="stranger"), "'stranger' gives no neurons"),
    ],
)
def test_bad_layers(choice, message):
    with pytest.raises(kc.InputError, match=message):
        kc.activations(two_towers(), X, choice)


def test_presets():
    def paths(preset):
        return sorted(kc.activations(two_towers(), X, preset))

    assert paths(None) == paths("weighted") == ["left/inner", "right/inner"]
    assert paths("deepxplore") == ["join", "left/inner", "right/inner"]


def test_channels_first_carries_through_layers_that_do_not_know_it():
    cube = np.random.default_rng(0).normal(size=(5, 4, 4, 4)).astype("float32")
    stack = [
        layers.Rescaling(2.0, name="before"),
        layers.ZeroPadding2D(0, data_format="channels_first"),
        layers.BatchNormalization(axis=1, epsilon=0.0, name="norm"),
        layers.ReLU(name="after"),
        layers.Permute((2, 3, 1)),
        layers.ReLU(name="turned"),
    ]
    found = kc.activations(keras.Sequential([keras.Input((4, 4, 4)), *stack]), cube)
    for name in ("before", "norm"):
        close(found[name], 2 * cube.mean(axis=(2, 3)))
    for name in ("after", "turned"):
        close(found[name], 2 * cube.clip(0).mean(axis=(2, 3)))


def test_channels_first_carries_through_custom_blocks():
    class Residual(layers.Layer):
        def build(self, shape):
            self.norm = layers.BatchNormalization(axis=1, epsilon=0.0)

        def call(self, x):
            return x + self.norm(x)

    last = layers.Lambda(lambda x: ops.transpose(x, (0, 2, 3, 1)), name="last")
    model = keras.Sequential([keras.Input((6, 6, 3)), Residual(name="block"), last])
    for values in kc.activations(model, IMAGES, ["block", "last"]).values():
        close(values, 2 * IMAGES.mean(axis=(2, 3)))


def test_many_batches_come_back_in_order_even_when_split(monkeypatch):
    monkeypatch.setattr("kerascov._src.measure.probe._READING_VALUES", 12)
    x = np.arange(400, dtype="float32").reshape(100, 4)
    model = keras.Sequential([keras.Input((4,)), layers.ReLU(name="same")])
    for batch_size in (2, 7):
        close(kc.activations(model, x, batch_size=batch_size)["same"], x)


def test_sequences_of_varying_length_through_embedding_attention_and_recurrence():
    tokens = keras.Input((None,), dtype="int32")
    embedded = layers.Embedding(9, 4, name="embed")(tokens)
    attended = layers.MultiHeadAttention(2, 2, name="attend")(embedded, embedded)
    sequence, state = layers.GRU(3, return_sequences=True, return_state=True, name="gru")(attended)
    model = keras.Model(tokens, [sequence, state])
    batches = [np.random.default_rng(0).integers(0, 9, (2, length)) for length in (3, 5)]
    found = kc.activations(model, iter(batches))
    assert list(found) == ["embed", "attend", "gru", "gru:1"]
    close(found["gru"][2:], ops.mean(model(batches[1])[0], axis=1))
    close(found["gru:1"][:2], model(batches[0])[1])
    with pytest.raises(kc.InputError, match="'embed' had 12 neurons, but has 20"):
        kc.activations(model, iter(batches), granularity="element")


def test_a_channels_first_conv_lstm_has_a_neuron_per_filter():
    lstm = layers.ConvLSTM1D(4, 3, data_format="channels_first", return_sequences=True, return_state=True)
    inputs = keras.Input((3, 2, 7))
    probe = Probe(keras.Model(inputs, lstm(inputs)), np.zeros((1, 3, 2, 7), "float32"))
    assert probe.taps.layout().widths == (4, 4, 4)


def test_a_stateful_layer_is_refused():
    model = keras.Sequential([keras.Input((6, 18), batch_size=5), layers.SimpleRNN(2, stateful=True)])
    with pytest.raises(kc.InputError, match="stateful=False"):
        kc.activations(model, IMAGES.reshape(5, 6, 18))


def test_half_precision_is_averaged_in_float32():
    model = keras.Sequential([keras.Input((40, 40, 3)), layers.ReLU(dtype="mixed_float16", name="half")])
    found = kc.activations(model, np.full((2, 40, 40, 3), 60_000))["half"]
    assert found.dtype == "float32" and (found == 60_000).all()


def test_a_quantized_layer_is_read():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(8, name="small")])
    model.quantize("int8")
    close(kc.activations(model, X)["small"], model(X))


def test_neurons_are_differentiable_inside_a_compiled_step(toy):
    x = np.array([[0.6, 0.4]], "float32")
    probe = Probe(toy, x)
    views = [View(probe.taps.layout(), scaled=True)]

    def first_neuron(rows):
        _, reading = probe.watch(lambda: backend.call(toy, rows), views)
        neurons = neurons_of(reading, views, 0)
        return neurons.values[:, 0] + neurons.scaled[:, 0], ()  # the largest, so its scaled value stays 1

    gradient = backend.compile(lambda rows, _: backend.value_and_grad(first_neuron, rows)[2], toy)(x)
    p, kernel = np.asarray(toy(x))[0], toy.get_weights()[0]
    close(gradient[0], p[0] * (kernel[:, 0] - kernel @ p))


@pytest.mark.skipif(backend.NAME != "tensorflow", reason="XLA orders the operations itself")
def test_a_layer_is_read_before_the_next_one_runs():
    import tensorflow as tf

    model = keras.Sequential([keras.Input((6, 6, 3)), layers.Conv2D(8, 1, name="conv"), layers.Activation("tanh")])
    probe = Probe(model, IMAGES)
    views = [View(probe.taps.layout(["conv"]), scaled=True)]
    traced = tf.function(lambda x: probe.watch(lambda: model(x), views), autograph=False).get_concrete_function(IMAGES)
    (tanh,) = (op for op in traced.graph.get_operations() if op.type == "Tanh")
    assert {"Min", "Max"} < {op.type for op in tanh.control_inputs}


@pytest.mark.parametrize("options", [{}, {"center": False, "scale": False}, {"axis": 1}])
def test_what_is_derived_for_normalization_and_relu_equals_a_sweep(options):
    stack = layers.Conv2D(8, 3), layers.BatchNormalization(**options), layers.ReLU(), layers.BatchNormalization()
    model, rng = keras.Sequential([keras.Input((6, 6, 3)), *stack]), np.random.default_rng(0)
    for weight in model.weights:  # a negative gain swaps a channel's extremes
        weight.assign(rng.random(weight.shape) - 0.5 * ("variance" not in weight.name))
    probe, x = Probe(model, IMAGES), IMAGES
    views = [View(probe.taps.layout(), scaled=True)]
    reading = probe.read(IMAGES, views)
    for number, (layer, columns) in enumerate(zip(stack, views[0].layout.slices, strict=True)):
        x = ops.convert_to_numpy(layer(x))
        close(reading["low0"][:, number], x.min(axis=(1, 2, 3)))
        close(reading["high0"][:, number], x.max(axis=(1, 2, 3)))
        if "axis" not in options:
            close(reading["values0"][:, columns], x.mean(axis=(1, 2)))
