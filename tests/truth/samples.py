"""The data of a case, and the forms in which a user holds it."""

import keras
import numpy as np
import pandas as pd

COLUMNS = ["age", "amount", "sort", "extra"]
WORDS = {
    "latin": ["parcel", "late", "thanks", "refund", "broken", "café"],
    "cyrillic": ["посылка", "поздно", "спасибо", "возврат", "сломан", "кафе"],
    "arabic": ["طرد", "متأخر", "شكرا", "استرداد", "مكسور", "مقهى"],
    "devanagari": ["पैसे", "देरी", "सेवा", "टूटा", "खुशी", "धीमा"],
    "chinese": ["包裹", "迟到", "谢谢", "退款", "损坏", "咖啡"],
}
# The first value of the column "extra", and the distance between its three values.
WHOLE_COLUMNS = {
    "ids": (2**24 + 1, 1),
    "dates": (1_700_000_001, 86_400),
    "long ids": (40_000_000_001, 1),
    "milliseconds": (1_700_000_000_001, 86_400_000),
}


def pixel_scale(case):
    """(white, mean, std): the model takes (pixel - mean) / std, with pixels from 0 to white."""
    if case.pixels == "standardised":
        return 1, np.array([0.5, 0.4, 0.3][: case.channels]), np.array([0.25, 0.2, 0.3][: case.channels])
    return {"0..1": (1, 0.0, 1.0), "-1..1": (1, 0.5, 0.5)}.get(case.pixels, (255, 0.0, 1.0))


def black_and_white(case):
    white, mean, std = pixel_scale(case)
    return -mean / std, (white - mean) / std


def _vectors(case, count, rng):
    rows = case.size * (rng.normal(size=(count, 4)) + case.offset)
    if case.column == "constant":
        rows[:, 3] = np.float32(3 * case.size)
    if case.column == "gaps":
        rows[::5, 3] = np.nan
    return rows.astype(case.stored)


def _images(case, count, rng):
    shades = rng.uniform(0.1, 0.9, (count, 1, 1, case.channels)) + rng.normal(0, 0.15, (count, 8, 8, case.channels))
    black, white = black_and_white(case)
    rows = black + (white - black) * np.round(255 * shades.clip(0, 1)) / 255
    return rows.round().astype("uint8") if case.pixels == "uint8" else rows.astype(case.stored)


def _table(case, count, rng):
    numbers, sorts = _vectors(case, count, rng).astype(float), rng.permutation(count) % 3
    rows = pd.DataFrame({"age": rng.integers(20, 45, count), "sort": sorts + 1, "extra": numbers[:, 3]})
    rows.insert(1, "amount", case.size * (rng.normal(size=count) + case.offset))
    if case.column == "words":
        rows["sort"] = np.take(WORDS[case.script], sorts)
    if case.column in WHOLE_COLUMNS:
        first, apart = WHOLE_COLUMNS[case.column]
        rows["extra"] = first + apart * (rng.permutation(count) % 3)
    return rows


def _text(case, count, rng):
    words = np.take(WORDS[case.script], rng.integers(0, 6, (count, 3)))
    return np.array([f"{a} {b} at {number} {c}" for number, (a, b, c) in enumerate(words)], object)


def rows_of(case):
    make = {"vectors": _vectors, "images": _images, "table": _table, "text": _text}[case.kind]
    return make(case, 200 if case.rare else 32, np.random.default_rng([case.seed, 0]))


def labels_of(case, answers):
    """The model's own answers, of which about a fifth are made wrong."""
    rng = np.random.default_rng([case.seed, 1])
    if case.labels == "none":
        return answers
    if case.task == "regression":
        return (answers + rng.normal(0, 0.6, answers.shape)).astype("float32")
    if case.task == "segmentation":
        return np.where(rng.random(answers.shape) < rng.uniform(0, 0.3, (len(answers), 1, 1)), 1 - answers, answers)
    wrong = rng.random(answers.shape) < (0 if case.rare else 0.08 if case.task == "multi-label" else 0.2)
    return np.where(wrong, (3 if case.task in ("softmax", "logits") else 1) - answers, answers)


def fed(case, rows):
    """Rows as `predict` takes them."""
    if case.inputs == "named":
        return {name: _column(rows[name].to_numpy())[:, None] for name in COLUMNS}
    if case.inputs == "two":
        return [rows[:, :2], rows[:, 2:]]
    return rows.to_numpy(float) if case.kind == "table" else _column(rows)


def _column(values):
    return keras.ops.convert_to_tensor(values.tolist()) if values.dtype == object else values


def as_rows(case, x):
    """The inputs of a result, in the form of `rows_of`."""
    if case.kind == "table":
        if isinstance(x, dict):  # without a Table, results keep the model's own form
            x = {name: np.ravel(x[name]) for name in COLUMNS}
        return pd.DataFrame(x, columns=COLUMNS)
    if case.kind == "text":  # a tf.data.Dataset holds bytes
        return np.array([text.decode() if isinstance(text, bytes) else text for text in x], object)
    return np.concatenate(x, axis=1) if case.inputs == "two" else np.asarray(x)


def held(case, rows, y):
    """(x, y) as the user passes them. A dataset brings its own labels."""
    y = {"numbers": y, "one-hot": np.eye(4)[y] if case.labels == "one-hot" else None, "none": None}[case.labels]
    if case.kind == "table":
        return _held_table(case, rows, y)
    x = tuple(fed(case, rows)) if case.inputs == "two" else rows
    if case.form in ("plain", "frame"):
        return pd.DataFrame(x, columns=list("abcd")) if case.form == "frame" else x, y
    whole = (x,) if y is None else (x, y)
    if case.form == "generator":
        cuts = [slice(start, start + 13) for start in range(0, len(rows), 13)]
        return (keras.tree.map_structure(lambda part, cut=cut: part[cut], whole) for cut in cuts), None
    import tensorflow as tf

    dataset = tf.data.Dataset.from_tensor_slices(whole)
    return (dataset.shuffle(len(rows), case.seed) if case.form == "shuffled" else dataset).batch(13), None


def _held_table(case, rows, y):
    if case.column == "dates":
        rows = rows.assign(day=pd.to_datetime(rows["extra"], unit="s"))
    if case.form == "own index":
        rows = rows.set_axis([f"row {-number}" for number in range(len(rows))])
    if case.form == "labels by index":
        y = pd.Series(y, rows.index).sort_values()
    return rows.iloc[:, ::-1] if case.form == "columns reversed" else rows, y
