"""Models and data as people bring them. `test_contract.py` runs every entry point over these."""

import functools
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers, ops

import kerascov as kc

N = 37  # not a multiple of any batch size


def not_on_oldest_keras(reason):
    return pytest.mark.skipif(keras.__version__.startswith("3.12."), reason=f"on Keras 3.12, {reason}")


NEWER_FILE = not_on_oldest_keras("a file from a later Keras does not open")
KEPT_IN_TRAINING = not_on_oldest_keras("predict overrules a layer's training=True")


@dataclass
class Case:
    model: Any
    x: Any
    y: Any = None
    judged: Any = None  # the model in its Classifier or Task
    head: Any = None  # picks the judged output
    perturbed: Any = None  # the key of the perturbed input
    threshold: float = 0.5
    refusal: str = ""  # what methods that need gradients say
    classes: bool = True
    tolerance: float = 1e-4

    def __post_init__(self):
        self.judged = self.judged or self.model
        if self.y is None:
            self.y = self.predict(self.x)
        for array in keras.tree.flatten((self.x, self.y)):
            array.flags.writeable = False

    def outputs(self, x):
        outputs = self.model(keras.tree.map_structure(ops.convert_to_tensor, x), training=False)
        return ops.convert_to_numpy(ops.cast(outputs if self.head is None else outputs[self.head], "float32"))

    def predict(self, x):
        """By Keras and NumPy alone."""
        outputs = self.outputs(x)
        if not self.classes:
            return outputs
        return (outputs[:, 0] > self.threshold).astype(int) if outputs.shape[1] == 1 else outputs.argmax(axis=1)


def uniform(*shape):
    return np.random.default_rng(len(shape)).random((N, *shape), dtype="float32")


def sequential(shape, *stack):
    return keras.Sequential([keras.Input(shape), *stack])


def no_input_layer():
    model = keras.Sequential([layers.Dense(8, "relu"), layers.Dense(3, "softmax")])
    model(uniform(5))
    return Case(model, uniform(5))


def nested_backbone():
    backbone = sequential((8, 8, 3), layers.Conv2D(4, 3, name="conv"), layers.BatchNormalization(), layers.ReLU())
    backbone.trainable = False
    x = image = keras.Input((8, 8, 3))
    for layer in (layers.RandomFlip(), layers.Rescaling(2.0, -1), backbone, layers.Flatten(), layers.Dropout(0.5)):
        x = layer(x)
    return Case(keras.Model(image, ops.softmax(layers.Dense(4)(x))), uniform(8, 8, 3))


class Block(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.inner = layers.Dense(5, "tanh")

    def build(self, shape):
        self.inner.build(shape)

    def call(self, x):
        return x + self.inner(x)


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.block, self.head = Block(), layers.Dense(3)

    def call(self, x):
        return self.head(self.block(x))


def subclassed():
    model = Subclassed()
    model(uniform(5))
    return Case(model, uniform(5))


def siamese():
    left, right, tower = keras.Input((5,), name="left"), keras.Input((5,), name="right"), layers.Dense(6, "tanh")
    model = keras.Model([left, right], layers.Dense(1, "sigmoid")(layers.Subtract()([tower(left), tower(right)])))
    return Case(model, [uniform(5), uniform(5)[::-1]], judged=kc.Classifier(model, inputs="right"), perturbed=1)


def inputs_and_heads():
    inputs = {"image": keras.Input((6, 6, 1), name="image"), "shop": keras.Input((), dtype="int32", name="shop")}
    joined = layers.Concatenate()([layers.Flatten()(inputs["image"]), layers.Embedding(4, 3)(inputs["shop"])])
    hidden = layers.Dense(8, "relu")(joined)
    model = keras.Model(inputs, {"price": layers.Dense(1)(hidden), "label": layers.Dense(3, "softmax")(hidden)})
    x = {"image": uniform(6, 6, 1), "shop": np.arange(N, dtype="int32") % 4}
    return Case(model, x, judged=kc.Classifier(model, output="label", inputs="image"), head="label", perturbed="image")


def recurrent():
    return Case(sequential((4, 3), layers.GRU(6), layers.Dense(3), layers.Softmax()), uniform(4, 3))


def attention():
    x = keras.Input((4, 6))
    mixed = layers.LayerNormalization()(layers.MultiHeadAttention(2, 3)(x, x) + x)
    return Case(keras.Model(x, layers.Dense(3)(layers.GlobalAveragePooling1D()(mixed))), uniform(4, 6))


def tokens():
    model = sequential((5,), layers.Embedding(20, 4), layers.Flatten(), layers.Dense(3, "softmax"))
    return Case(model, (uniform(5) * 20).astype("int32"), refusal="No gradient reaches")


def regression():
    model = sequential((5,), layers.Dense(8, "tanh"), layers.Dense(1))
    task = kc.Task(model, loss=lambda y, out: ops.abs(out - y), failure=lambda y, out: ops.abs(out - y) > 0.3)
    return Case(model, uniform(5), judged=task, classes=False)


def one_logit():
    return Case(sequential((5,), layers.Rescaling(2.0, -1), layers.Dense(1)), uniform(5), threshold=0.0)


def own_threshold():
    model = sequential((5,), layers.Rescaling(2.0, -1), layers.Dense(1, "sigmoid"))
    return Case(model, uniform(5), judged=kc.Classifier(model, threshold=0.3), threshold=0.3)


def mixed_precision():
    half = {"dtype": "mixed_float16"}
    stack = layers.Dense(8, "relu", **half), layers.Dense(3, "softmax", **half), layers.Identity(dtype="float32")
    return Case(sequential((5,), *stack), uniform(5), tolerance=1e-2)


def channels_first():
    first = {"data_format": "channels_first"}
    stack = layers.ZeroPadding2D(**first), layers.BatchNormalization(axis=1), layers.Flatten(**first)
    return Case(sequential((2, 6, 6), *stack, layers.Dense(3, "softmax")), uniform(2, 6, 6))


MODELS = (
    *(no_input_layer, nested_backbone, subclassed, siamese, inputs_and_heads, recurrent, attention, tokens),
    *(regression, one_logit, own_threshold, mixed_precision, channels_first),
)


@functools.cache
def case(build):
    keras.utils.set_random_seed(3)
    return build()


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y

    def __len__(self):
        return -(-len(self.x) // 8)

    def __getitem__(self, step):
        return self.x[8 * step : 8 * step + 8], self.y[8 * step : 8 * step + 8]


def dataset(*arrays):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(arrays).batch(8)


# Each gives the arguments (x, y) for the same data.
DATA = {
    "float64_and_column": lambda x, y: (x.astype("float64"), y[:, None]),
    "one_hot": lambda x, y: (x, np.eye(3)[y]),
    "lists": lambda x, y: (x.tolist(), y.tolist()),
    "tensors": lambda x, y: (ops.convert_to_tensor(x), ops.convert_to_tensor(y)),
    "frame": lambda x, y: (pd.DataFrame(x, index=np.arange(N)[::-1]), pd.Series(y, np.arange(N)[::-1])),
    "tf_data": lambda x, y: (dataset(x, y), None),
    "tf_data_weighted": lambda x, y: (dataset(x, y, np.ones(N)), None),
    "py_dataset": lambda x, y: (Batches(x, y), None),
    "generator": lambda x, y: (((x[i : i + 5], y[i : i + 5]) for i in range(0, N, 5)), None),
}
