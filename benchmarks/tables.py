"""Small models of the credit table and of the SMS messages, trained as a user would."""

from typing import Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import layers

from benchmarks.shared import DATA


def credit(epochs: int = 15) -> tuple[keras.Model, pd.DataFrame, pd.DataFrame, np.ndarray]:
    """(a FeatureSpace model of 700 loans, those loans, 300 others, whether these defaulted)."""
    keras.utils.set_random_seed(0)
    frame = pd.read_csv(DATA / "tables" / "german_credit.csv")
    y = (frame.pop("default") == 2).to_numpy(int)
    kinds = {name: "float_normalized" if frame[name].dtype.kind == "i" else "string_categorical" for name in frame}
    train = {name: tf.constant(np.asarray(column)) for name, column in frame[:700].items()}
    space = keras.utils.FeatureSpace(kinds | {"age": "float_discretized"}, num_discretization_bins=12)
    space.adapt(tf.data.Dataset.from_tensor_slices(train).batch(700))
    hidden = layers.Dropout(0.3)(layers.Dense(32, "relu")(space.get_encoded_features()))
    model = keras.Model(space.get_inputs(), layers.Dense(1, "sigmoid")(hidden))
    model.compile(keras.optimizers.Adam(3e-3), "binary_crossentropy")
    model.fit(train, y[:700], epochs=epochs, verbose=0)
    return model, frame[:700], frame[700:], y[700:]


def spam(seed: int = 0) -> tuple[keras.Model, Any, Any, Any]:
    """(a model of word embeddings, and (texts, labels) for training, validation and testing)."""
    keras.utils.set_random_seed(seed)
    frame = pd.read_csv(DATA / "tables" / "sms_spam.csv").drop_duplicates("text")
    x, y = np.asarray(frame.text, object), (frame.type == "spam").to_numpy(int)
    train, validation, test = ((x[part], y[part]) for part in (slice(3000), slice(3000, 3600), slice(3600, None)))
    words = layers.TextVectorization(3000, output_sequence_length=40)
    words.adapt(train[0].tolist())
    stack = layers.Embedding(3000, 32), layers.GlobalAveragePooling1D(), layers.Dense(32, "relu")
    model = keras.Sequential([keras.Input((), dtype="string"), words, *stack, layers.Dense(1, "sigmoid")])
    model.compile("adam", "binary_crossentropy")
    model.fit(tf.constant(train[0]), train[1], epochs=8, verbose=0)
    return model, train, validation, test
