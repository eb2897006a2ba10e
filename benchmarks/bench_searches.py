"""The share of the table and text searches' time that the model's own passes take."""

import time
from typing import Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

import kerascov as kc
from benchmarks import common, shared, tables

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


def main() -> None:
    model, train, x, y = tables.credit()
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

    model, _, _, (x, y) = tables.spam()
    for edits in (1, 2):
        report(f"SMS, {edits} edits", model, x[:500], y[:500], kc.threats.Text(edits), x[:500])
