import zipfile

import keras
import numpy as np
import pytest
from keras import layers, ops

import kerascov as kc
from kerascov.callbacks import Coverage
from tests.measure.coverage import truth

pytestmark = pytest.mark.numerical

if ON_JAX := keras.backend.backend() == "jax":
    import jax
else:
    import tensorflow as tf

X = np.random.default_rng(0).normal(size=(53, 4)).astype("float32")
Y = (X[:, 0] > 0).astype("int32")
LOSS = "sparse_categorical_crossentropy"


def network(cls=keras.Model, rate=0.0, **options):
    """At the default learning rate of 0, the training pass equals the inference pass."""
    keras.utils.set_random_seed(0)
    inputs = keras.Input((4,))
    model = cls(inputs, layers.Dense(2, "softmax")(layers.Dense(24, "relu")(inputs)))
    model.compile(keras.optimizers.SGD(rate), LOSS, **options)
    return model


def fit(model, *callbacks, epochs=1):
    return model.fit(X, Y, batch_size=8, epochs=epochs, callbacks=list(callbacks), verbose=0).history


def check_counts_each_input_once(model, /, **arguments):
    live = Coverage(criteria=["nc", "tknc", "tknp", "nlc"], **arguments)
    history = fit(model, live, epochs=2)
    expected = kc.coverage.measure(arguments.get("model", model), X, criteria=list(live.result))
    assert live.result.inputs == len(X)
    for name, value in expected.items():
        assert history[name] == pytest.approx([value, value], rel=1e-5)


class Stepping:
    """A custom step for either backend. `state` is None on TensorFlow."""

    def train_step(self, *arguments):
        logs, state = self.step(arguments[0] if ON_JAX else None, *arguments[-1])
        return (logs, state) if ON_JAX else logs

    def forward(self, model, state, x, training=None):
        return model.stateless_call(*state[:2], x, training=training)[0] if ON_JAX else model(x, training=training)

    def learn(self, state, x, y):
        def loss(weights):
            outputs = self.forward(self, state and (weights, state[1]), x, training=True)
            return ops.mean(keras.losses.sparse_categorical_crossentropy(y, outputs))

        if ON_JAX:
            value, gradients = jax.value_and_grad(loss)(state[0])
            weights, moments = self.optimizer.stateless_apply(state[2], gradients, state[0])
            return {"custom_loss": value}, (weights, state[1], moments, state[3])
        with tf.GradientTape() as tape:
            value = loss(None)
        self.optimizer.apply(tape.gradient(value, self.trainable_weights), self.trainable_weights)
        return {"custom_loss": value}, None


class TwoPasses(Stepping, keras.Model):
    def step(self, state, x, y):
        self.forward(self, state, -x, training=False)
        return self.learn(self.learn(state, x, y)[1], x, y)


class MicroBatches(Stepping, keras.Model):
    def step(self, state, x, y):
        return self.learn(self.learn(state, x[:3], y[:3])[1], x[3:], y[3:])


class Hidden(Stepping, keras.Model):
    def step(self, state, x, y):
        if ON_JAX:
            return jax.jit(self.learn)(state, x, y)
        return tf.cond(tf.size(y) > 0, lambda: self.learn(state, x, y)[0], lambda: {"custom_loss": 0.0}), None


class Parts(Stepping, keras.Model):
    """Like a VAE or a GAN, its step does not use `call`."""

    def __init__(self, part, doubled=False, **options):
        super().__init__()
        self.part, self.doubled = part, doubled
        self.compile("sgd", **options)
        if ON_JAX:  # whose fit would build both by a call
            self.built = True
            self.optimizer.build(self.trainable_variables)

    def step(self, state, x, y):
        if self.doubled:
            self.forward(self.part, state, ops.concatenate([x, x]))
        return {"mean": ops.mean(self.forward(self.part, state, x))}, state


@pytest.mark.parametrize(
    "options", [{}, {"steps_per_execution": 3}, {"jit_compile": True}, {"run_eagerly": True}], ids=str
)
def test_every_way_of_compiling_counts_each_input_once(options):
    check_counts_each_input_once(network(**options))


@pytest.mark.parametrize("cls", [TwoPasses, MicroBatches])
def test_a_custom_step_runs_and_counts_each_input_once(cls):
    model = network(cls)
    check_counts_each_input_once(model)
    assert int(model.optimizer.iterations) == 28


@pytest.mark.skipif(ON_JAX, reason="the decorator is TensorFlow's")
def test_a_step_that_is_a_tf_function():
    class Decorated(Stepping, keras.Model):
        @tf.function
        def train_step(self, data):
            x, y = data
            if tf.reduce_sum(y) < 0:
                x = -x
            return self.learn(None, x, y)[0]

    check_counts_each_input_once(model := network(Decorated))
    assert int(model.optimizer.iterations) == 14


def test_a_step_that_calls_only_parts():
    part, live = network(), Coverage()
    fit(Parts(part), live)
    assert dict(live.result) == dict(kc.coverage.measure(part, X))
    check_counts_each_input_once(Parts(part), model=part)
    if ON_JAX or not keras.__version__.startswith("3.12."):  # which never knows the batch size
        with pytest.warns(kc.KerascovWarning, match="one row per input"):
            fit(Parts(part, doubled=True), Coverage())
    if not ON_JAX:
        with pytest.raises(kc.InputError, match="different sizes"):  # the batch size is unknown while tracing
            fit(Parts(part, doubled=True, steps_per_execution=2), Coverage())


def test_it_reads_the_training_pass_and_leaves_training_unchanged():
    seen = []

    class Spy(layers.Layer):
        def call(self, x):
            if ON_JAX:
                jax.debug.callback(lambda value: seen.append(np.array(value)), x, ordered=True)
            elif not ON_JAX and not tf.executing_eagerly():
                tf.numpy_function(lambda value: seen.append(value.copy()), [x], [])
            return x

    def train(*callbacks):
        keras.utils.set_random_seed(0)
        stack = [layers.Dense(24), layers.BatchNormalization(), layers.Dropout(0.5), Spy(name="spy")]
        model = keras.Sequential([*stack, layers.Dense(2, "softmax")])
        model.compile("adam", LOSS)
        seen.clear()
        history = model.fit(X, Y, 8, 2, 0, list(callbacks), validation_data=(X[:5], Y[:5])).history
        return model.get_weights(), history

    plain, _ = train()
    watched, history = train(Coverage(layers="spy"))
    if ON_JAX:  # which rehearses each step, and must see what the step then does
        np.testing.assert_equal(seen[:14:2], seen[1:14:2])
        seen = seen[1:14:2] + seen[14:15] + seen[16:29:2] + seen[29:]
    assert [len(batch) for batch in seen] == [8, 8, 8, 8, 8, 8, 5, 5] * 2  # the last of each is validation
    for epoch in range(2):
        expected = truth.structural([np.vstack(seen[8 * epoch : 8 * epoch + 7])])
        assert {name: history[name][epoch] for name in expected} == pytest.approx(expected)
    for ours, theirs in zip(watched, plain, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("steps", [1, 3])
def test_the_weights_and_the_logs_are_those_of_a_plain_fit(steps):
    def train(*callbacks):
        keras.utils.set_random_seed(0)
        stack = layers.Conv2D(8, 2), layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.3), layers.Flatten()
        model = keras.Sequential([keras.Input((2, 2, 1)), *stack, layers.Dense(2, "softmax")])
        model.compile("adam", LOSS, metrics=["accuracy"], steps_per_execution=steps)
        seen = []
        note = keras.callbacks.LambdaCallback(on_train_batch_end=lambda at, logs: seen.append((at, dict(logs))))
        model.fit(X[:48].reshape(-1, 2, 2, 1), Y[:48], 8, 2, 0, [*callbacks, note])
        return model.get_weights(), sorted(seen, key=str)

    np.testing.assert_equal(train(Coverage()), train())


def test_frozen_batch_normalisation_is_read_with_its_own_weights():
    inputs, norm = keras.Input((2, 2, 1)), layers.BatchNormalization(trainable=False)
    hidden = norm(layers.Conv2D(8, 1)(inputs), training=False)
    model = keras.Model(inputs, layers.Dense(2, "softmax")(layers.Flatten()(hidden)))
    norm.set_weights(list(np.random.default_rng(0).uniform(0.5, 3, (4, 8))))
    model.compile(keras.optimizers.SGD(0.0), LOSS)
    x, live = X.reshape(-1, 2, 2, 1), Coverage(criteria=["tknp", "nlc"])
    model.fit(x, Y, 64, callbacks=[live], verbose=0)
    assert dict(live.result) == pytest.approx(dict(kc.coverage.measure(model, x, criteria=["tknp", "nlc"])), rel=1e-4)


def test_ranges_and_surprise_run_live_with_a_reference():
    model = keras.Sequential([layers.Dense(24, "tanh"), layers.Dense(1, "sigmoid")])
    model.compile(keras.optimizers.SGD(0.0), "binary_crossentropy")
    criteria, reference = ["kmnc", "nbc", "snac", kc.coverage.DSC(buckets=50)], X[::-1] + 0.3
    live = Coverage(reference=reference, criteria=criteria, every=3)
    history = fit(model, live, epochs=3)
    for name, value in kc.coverage.measure(model, X, reference, criteria=criteria).items():
        np.testing.assert_allclose(history[name], [value, np.nan, value])


def test_images_per_element_over_many_buffers(trained, fashion):
    model = keras.models.clone_model(trained)
    model.set_weights(trained.get_weights())
    model.compile(keras.optimizers.SGD(0.0), LOSS)
    x, y = (part[:500] for part in fashion[1])
    live = Coverage(granularity="element")
    model.fit(x, y, batch_size=16, callbacks=[live], verbose=0)
    assert live.result.inputs == 500
    assert dict(live.result) == pytest.approx(dict(kc.coverage.measure(model, x, granularity="element")), rel=5e-3)


@pytest.mark.parametrize("hook", ["on_train_batch_begin", "on_train_batch_end"])
def test_an_interrupt_leaves_nothing_behind(hook, tmp_path):
    class Interrupt(keras.callbacks.Callback):
        pass

    def interrupt(self, batch, logs=None):
        if batch == 3:
            self.model.save(tmp_path / "mid.keras")
            raise KeyboardInterrupt

    setattr(Interrupt, hook, interrupt)
    model, live = network(), Coverage()
    model.make_train_function()
    function, variables = model.train_function, len(model.variables)
    with pytest.raises(KeyboardInterrupt):
        fit(model, live, Interrupt())
    assert not any({"call", "train_step"} & set(vars(layer)) for layer in model._flatten_layers())
    assert len(model.variables) == variables
    assert hook == "on_train_batch_begin" or model.train_function is function
    assert b"kerascov" not in zipfile.ZipFile(tmp_path / "mid.keras").read("config.json")
    fit(model, live)
    assert live.result.inputs == len(X) and model.train_function is function
    live.tracker.save(tmp_path / "epoch.npz")
    with pytest.warns(kc.KerascovWarning, match="other weights"):
        assert dict(kc.coverage.Tracker(model).load(tmp_path / "epoch.npz").result()) == dict(live.result)


def test_divergence_logs_nan_and_training_goes_on():
    model = network()
    model.set_weights([np.full_like(weight, np.nan) for weight in model.get_weights()])
    with pytest.warns(kc.KerascovWarning, match="NaN for this epoch"):
        assert np.isnan(fit(model, Coverage(), epochs=2)["nc"]).tolist() == [True, True]


def test_what_cannot_be_seen_is_refused_before_any_update():
    cases = {
        "cannot see the forward pass": (network(Hidden), Coverage()),
        "Only one": (network(), Coverage(), Coverage(prefix="again_")),
        "no layer 'typo'": (network(), Coverage(layers="typo")),
    }
    for message, (model, *callbacks) in cases.items():
        with pytest.raises(kc.InputError, match=message):
            fit(model, *callbacks)
        assert int(model.optimizer.iterations) == 0
        np.testing.assert_equal(model.get_weights(), network().get_weights())


def test_a_model_with_an_adapted_normalization():
    x = np.random.default_rng(0).random((20, 4), dtype="float32")
    model = keras.Sequential([keras.Input((4,)), keras.layers.Normalization(), keras.layers.Dense(3)])
    model.layers[0].adapt(x)
    model.compile(keras.optimizers.SGD(0.0), "mse")
    history = model.fit(x, x[:, :3], callbacks=[kc.callbacks.Coverage()], verbose=0).history
    assert history["tknp"] == [kc.coverage.measure(model, x)["tknp"]]
