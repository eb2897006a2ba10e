"""Tables and texts: small models trained as a user would, and the searches on them."""

import time
from typing import Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import layers

import kerascov as kc
from benchmarks import common, shared
from benchmarks.shared import DATA


def credit(epochs: int = 15, binned: bool = True) -> tuple[keras.Model, pd.DataFrame, pd.DataFrame, np.ndarray]:
    """(a FeatureSpace model of 700 loans, those loans, 300 others, whether these defaulted)."""
    keras.utils.set_random_seed(0)
    frame = pd.read_csv(DATA / "tables" / "german_credit.csv")
    y = (frame.pop("default") == 2).to_numpy(int)
    kinds = {name: "float_normalized" if frame[name].dtype.kind == "i" else "string_categorical" for name in frame}
    train = {name: tf.constant(np.asarray(column)) for name, column in frame[:700].items()}
    space = keras.utils.FeatureSpace(
        kinds | ({"age": "float_discretized"} if binned else {}), num_discretization_bins=12
    )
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


_ROWS = 8192


def seconds_per_row(model: keras.Model, x: Any) -> float:
    """Of the bare compiled model, on large batches that are tensors already."""
    rows = keras.tree.map_structure(lambda a: tf.constant(np.resize(a, (_ROWS, *a.shape[1:]))), x)
    rows = keras.tree.map_structure(
        lambda t, given: tf.cast(t, given.dtype) if t.dtype != tf.string else t,
        rows,
        dict(model.input) if isinstance(x, dict) else model.inputs[0],
    )
    forward = tf.function(model)
    forward(rows)
    start = time.process_time()
    for _ in range(30):
        forward(rows).numpy()
    return (time.process_time() - start) / (30 * _ROWS)


def report(name: str, model: keras.Model, x: Any, y: Any, threat: Any, arrays: Any) -> None:
    kc.evaluate(model, x[:20], y[:20], threat)
    start = time.process_time()
    result = kc.evaluate(model, x, y, threat)
    seconds, passes = time.process_time() - start, result.cost.forward
    note = f"{passes:,} in {seconds:.1f} s; {result.clean_accuracy:.1%} clean, {result.robust_accuracy:.1%} robust"
    common.report(f"{name}: passes / all", passes * seconds_per_row(model, arrays) / seconds, at_least=0.6, note=note)


def bench_searches() -> None:
    """The share of the table and text searches' time that the model's own passes take."""
    model, train, x, y = credit()
    columns = {name: np.asarray(column) for name, column in x.items()}
    words = [name for name in train if train[name].dtype.kind != "i"]
    report("credit, exhaustive", model, x, y, kc.threats.Table(train, {"amount": 100, "age": 2}, ["purpose"]), columns)
    report("credit, every column", model, x, y, kc.threats.Table(train, 0.1, words), columns)

    frame = pd.read_csv(shared.DATA / "tables" / "mammography.csv").sample(frac=1, random_state=0)
    y = frame.pop("label").to_numpy()
    model = keras.Sequential(
        [keras.Input((6,)), *(keras.layers.Dense(128, "relu") for _ in range(2)), keras.layers.Dense(2)]
    )
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(frame[2000:], y[2000:], epochs=2, verbose=0)
    report("mammography", model, frame[:1000], y[:1000], kc.threats.Table(frame, 0.25), frame.to_numpy("float32"))

    model, _, _, (x, y) = spam()
    for edits in (1, 2):
        report(f"SMS, {edits} edits", model, x[:500], y[:500], kc.threats.Text(edits), x[:500])
