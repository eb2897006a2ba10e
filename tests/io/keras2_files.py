"""Adds to keras2_files.zip: small models saved by a real Keras 2, with inputs and that Keras's outputs.

Run it with TensorFlow 2.13, and again with tf-keras and TF_USE_LEGACY_KERAS=1.
"""

import tempfile
import zipfile
from pathlib import Path

import numpy as np
import tensorflow as tf

keras, layers, rng = tf.keras, tf.keras.layers, np.random.default_rng(0)


def image():
    x, source = rng.uniform(0, 255, (3, 8, 8, 3)).astype("float32"), keras.Input((8, 8, 3))
    stack = [
        layers.RandomFlip(),
        layers.RandomCrop(6, 7),
        layers.Conv2D(3, 2, name="conv1/conv"),
        layers.BatchNormalization(name="conv1/bn"),
        layers.LeakyReLU(0.1),
        layers.SeparableConv2D(2, 2),
        layers.SpatialDropout2D(0.1),
        layers.LayerNormalization(axis=[1, 2]),
        layers.UnitNormalization(axis=[1, 2]),
        layers.Flatten(),
        layers.Dense(2, "hard_sigmoid"),
    ]
    y = keras.applications.densenet.preprocess_input(source)
    for layer in stack:
        y = layer(y)
    return keras.Model(source, y), x


def nested():
    x, source, inner = rng.normal(2, 3, (6, 4)).astype("float32"), keras.Input((4,)), keras.Input((4,))
    normalize, bins = layers.Normalization(axis=None), layers.Discretization(num_bins=3)
    normalize.adapt(x)
    bins.adapt(x)
    base = keras.Model(inner, layers.Dense(4)(layers.BatchNormalization()(layers.Dense(4)(normalize(inner)))))
    base.trainable = False
    base.layers[-1].trainable = True
    head = keras.Sequential([layers.Dense(4), layers.Dense(4), layers.Dense(4)])
    head.layers[0].trainable = False
    y = head(base(base(source), training=False))
    return keras.Model(source, (1 - y) / 2 + tf.cast(bins(source), tf.float32)), x


def sequence():
    x, source = np.array([[1, 2, 0, 0], [4, 5, 6, 0], [3, 3, 1, 2]], "int32"), keras.Input((4,), dtype="int32")
    steps = layers.Bidirectional(layers.LSTM(2, return_sequences=True))(layers.Embedding(7, 3, mask_zero=True)(source))
    steps = layers.TimeDistributed(layers.Dense(4))(layers.GRU(3, return_sequences=True)(steps))
    _, *state = layers.LSTM(2, return_state=True)(steps)
    attended = steps + layers.MultiHeadAttention(2, 2)(steps, layers.Dense(4)(steps))
    last = layers.LSTM(2)(attended, initial_state=state)
    return keras.Model(source, tf.concat([last, tf.reduce_mean(attended, axis=1)], axis=-1)), x


def text():
    x, source = np.array([["a b c"], ["b d"], ["z a"]]), keras.Input((1,), dtype="string")
    counts, whole = layers.TextVectorization(output_mode="tf_idf"), layers.StringLookup(output_mode="one_hot")
    counts.adapt(x[:2])
    whole.adapt(x[:2])
    return keras.Model(source, layers.Dense(2)(layers.Concatenate()([counts(source), whole(source)]))), x


def sliced():
    x, source = rng.uniform(0, 255, (3, 4, 4, 3)).astype("float32"), keras.Input((4, 4, 3))
    y = keras.applications.resnet50.preprocess_input(source)[:, None, 1:3, 0] / 100
    return keras.Model(source, tf.nn.softmax(tf.reshape(tf.split(y, [1, -1], axis=-1)[1], (-1, 4)))), x


def cumulative():
    source = keras.Input((3,))
    return keras.Model(source, layers.Dense(2)(tf.math.cumprod(source, axis=1))), rng.random((3, 3), "float32")


def local():
    model = keras.Sequential([layers.LocallyConnected1D(2, 1, use_bias=False, input_shape=(3, 2))])
    return model, rng.random((3, 3, 2), "float32")


with tempfile.TemporaryDirectory() as folder:
    for make in (image, nested, sequence, text, sliced, cumulative, local):
        model, x = make()
        for weight in model.weights:
            if any(part in getattr(weight, "name", "") for part in ("bias", "gamma", "beta", "moving")):
                weight.assign_add(rng.uniform(0, 0.3, weight.shape).astype("float32"))
        model.compile("adam", "mse")
        stem = Path(folder, make.__name__)
        np.savez(stem, x=x, y=model.predict(x, verbose=0))
        # Keras 2 cannot put a vocabulary in an .h5 file, or an ellipsis in a .keras file.
        for suffix in {text: [".keras"], sliced: [".h5"]}.get(make, [".keras", ".h5"]):
            model.save(f"{stem}{suffix}")
    release = "2.13" if tf.__version__.startswith("2.13") else "tf_keras"
    with zipfile.ZipFile(Path(__file__).with_suffix(".zip"), "a", zipfile.ZIP_DEFLATED) as archive:
        for file in sorted(Path(folder).iterdir()):
            archive.write(file, f"{release}/{file.name}")
