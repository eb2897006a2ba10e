"""Inputs and their changes as the page shows them: as pictures, curves, cells or text."""

import base64
import contextlib
import io
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from matplotlib import colormaps
from scipy.io import wavfile

from kerascov._src import backend
from kerascov._src.core.context import Cost
from kerascov._src.core.errors import InputError
from kerascov._src.core.plots import picture
from kerascov._src.problem import data
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.tasks.regression import Regression
from kerascov._src.problem.threats.base import Signal, variation_names
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.problem.threats.text import as_text
from kerascov._src.search.attacks.cascade import CascadeState

_LARGEST_SIDE, _CHANGED_FEATURES, _CURVES, _POINTS = 224, 4, 3, 200
_LARGEST_LOSSLESS, _CELLS, _LETTERS, _PLAYED_SAMPLES = 64, 8, 300, 100_000
_SEQUENCE_LAYERS = keras.layers.RNN, keras.layers.Conv1D
#: One input as the gallery shows it: a caption, and pictures, curves, cells or text.
Case = dict[str, Any]


class Names:
    def __init__(
        self, classes: Sequence[str] | None, count: int, inputs: Sequence[str] | None, total: int, indices: np.ndarray
    ) -> None:
        for argument, given, wanted in (("class_names", classes, count), ("input_names", inputs, total)):
            if given is not None and len(given) != wanted:
                raise InputError(f"{argument} has {len(given):,} names, but {wanted:,} are needed.")
        self.classes = [str(name) for name in (range(count) if classes is None else classes)]
        every = None if inputs is None else list(inputs)
        self.inputs = [f"#{index}" if every is None else str(every[index]) for index in indices]


def confirmed(state: CascadeState, most: int | None = None, among: Any = True) -> tuple[np.ndarray, np.ndarray]:
    """(the rows that an attack broke and that fail once more, the model's answers there)."""
    rows = np.flatnonzero(~state.batch.wrong & state.record.broken & among)[:most]
    if not len(rows):
        return rows, state.batch.y[rows]
    batch, objective = state.batch.take(rows), state.batch.problem.objective
    outputs = batch.outputs_at(state.record.x[rows])
    batch.run.spend(Cost(len(rows)))
    fails = objective.failed(outputs, batch.y)
    return rows[fails], objective.predicted(outputs)[fails]


def gallery(state: CascadeState, threat: Any, names: Names, broken: np.ndarray, answers: Any, most: int) -> list[Case]:
    problem, order = state.batch.problem, np.arange(len(broken))
    if problem.classes:  # one of each class before a second of any
        firsts = np.unique(state.batch.y[broken], return_index=True)[1]
        order = np.concatenate([firsts, np.setdiff1d(order, firsts)])
    rows, answers = broken[order[:most]], answers[order[:most]]
    if not len(rows):
        return []
    x, x0, y, _ = state.examples(rows)
    if (changes := problem.inputs.changes(x, x0)) is not None:
        shown = [{"cells" if any(name for name, _, _ in one) else "text": one} for one in changes]
    else:
        masks = (y, answers) if problem.objective.overlays_input and y.dtype.kind == "i" else None
        shown = pictured(problem, threat.space, state.batch.x0[rows], state.record.x[rows], masks)
    if "curves" in shown[0] and isinstance(problem.spec, Regression) and y[0].size > 1:
        forecasts = zip(y, state.batch.outputs[rows], answers, strict=True)
        shown = [one | _forecast(*three) for one, three in zip(shown, forecasts, strict=True)]
    words, variations = problem.objective.in_words, variation_names(threat, state.record.variation[rows])
    return [
        {
            "name": names.inputs[row],
            "label": words(y[at], names.classes),
            "predicted": words(answers[at], names.classes),
            "variation": variations[at],
            **shown[at],
        }
        for at, row in enumerate(rows)
    ]


def inputs(problem: Problem, space: InputSpace | None, x: Any, rows: Any, *words: Any) -> list[Case]:
    """These rows of clean inputs. `words` are the name, the label and the model's answer for each row of x."""
    if not len(rows):
        return []
    captions = (dict(zip(("name", "label", "predicted"), (part[row] for part in words), strict=True)) for row in rows)
    return [
        caption | shown
        for caption, shown in zip(captions, _as_they_are(problem, space, data.take(x, rows)), strict=True)
    ]


def _as_they_are(problem: Problem, space: InputSpace | None, x: Any) -> list[Case]:
    if (cells := problem.inputs.cells(x)) is not None:
        return [{"values": [(name, _shortened(value)) for name, value in one[:_CELLS]]} for one in cells]
    arrays = keras.tree.flatten(x)
    if len(arrays) == 1 and arrays[0].dtype.hasobject:
        return [{"prose": _shortened(row)} for row in arrays[0]]
    if all(array[:1].size == 1 for array in arrays):
        named = list(zip(problem.inputs.names, arrays, strict=True))[:_CELLS]
        return [
            {"values": [(name, _shortened(array[row : row + 1])) for name, array in named]}
            for row in range(len(arrays[0]))
        ]
    values = max(arrays, key=np.size)
    if values.dtype.hasobject:
        return [{"prose": _shortened(row)} for row in values]
    if space is None or values.shape[1:] != problem.shape:  # nothing states the range, so the values' own serves
        space = InputSpace((float(values.min()), float(values.max()) + 1e-6))
    if are_images(problem, space, values):
        return [{"images": [_encoded(image)]} for image in space.to_images(values)]
    values = space.to_pixels(values)
    if _is_series(problem, space, values.shape[1:]):
        return [_curves(problem, one) for one in values]
    return [{"values": [(f"Feature {i}", f"{v:.4g}") for i, v in enumerate(row.ravel()[:_CELLS])]} for row in values]


def _shortened(values: Any) -> str:
    text = " ".join(f"{one:.7g}" if isinstance(one, float) else str(as_text(one)) for one in np.ravel(values).tolist())
    return text if len(text) <= _LETTERS else f"{text[:_LETTERS]}…"


def are_images(problem: Problem, space: InputSpace, values: np.ndarray) -> bool:
    with contextlib.suppress(InputError):
        shape = space.to_images(values[:1]).shape
        return shape[3] in (1, 3) and min(shape[1:3]) > 1 and not _is_series(problem, space, values.shape[1:])
    return False


def pictured(
    problem: Problem, space: InputSpace, clean: np.ndarray, found: np.ndarray, masks: Any = None
) -> list[Case]:
    """Each change as curves, as three pictures, or as the features that moved most."""
    if _is_series(problem, space, problem.shape):
        return [_curves(problem, *pair) for pair in zip(space.to_pixels(clean), space.to_pixels(found), strict=True)]
    with contextlib.suppress(InputError):
        before, after = (space.to_images(x) for x in (clean, found))
        if before.shape[3] in (1, 3):
            change = after - before
            change = 0.5 + change / (2 * np.abs(change).max(axis=(1, 2, 3), keepdims=True) + 1e-12)
            if masks and masks[0].ndim == 3:
                before, after = (list(map(_overlaid, *pair)) for pair in zip((before, after), masks, strict=True))  # type: ignore[assignment]
            return [{"images": list(map(_encoded, three))} for three in zip(before, change, after, strict=True)]
    return list(map(_features, *(space.to_pixels(x).reshape(len(x), -1) for x in (clean, found))))


def _is_series(problem: Problem, space: InputSpace, shape: tuple[int, ...]) -> bool:
    """Steps and features, as against a grey image, whose sides are alike, or the columns of a table."""
    if problem.threat and problem.threat.signal:
        return True
    if len(shape) == 2:
        return shape[0] >= 4 and (shape[0] >= 3 * shape[1] or not np.isfinite(space.bounds).all())
    return len(shape) == 1 and any(isinstance(layer, _SEQUENCE_LAYERS) for layer in backend.layers_of(problem.model))


def _curves(problem: Problem, *series: np.ndarray) -> Case:
    """Of a clean input, or of one before and after a change: the channels that moved most, and its sound."""
    names, rate = (problem.threat and problem.threat.signal) or Signal()
    before, after = (np.nan_to_num(one).reshape(len(one), -1) for one in (series[0], series[-1]))
    moved = np.argsort(-np.abs(after - before).sum(axis=0) / (np.ptp(before, axis=0) + 1e-12), kind="stable")[:_CURVES]
    case: Case = {
        "curves": [(names[i] if names else i, _line(before[:, i]), _line(after[:, i])) for i in np.sort(moved)]
    }
    if rate:
        peak = max(np.abs(before).max(), np.abs(after).max(), 1e-12)
        case["sounds"] = [_sound(one / peak, rate) for one in (before, after)[: len(series)]]
    return case


def _forecast(*three: np.ndarray) -> Case:
    """The truth and the two forecasts, of the output that the change harmed most."""
    truth, clean, changed = (one.reshape(len(one) if len(one) > 1 else one.size, -1) for one in three)
    worst = np.argmax((np.abs(changed - truth) - np.abs(clean - truth)).sum(axis=0))
    return {"forecast": [_line(one[:, worst]) for one in (clean, changed, truth)]}


def _line(values: np.ndarray) -> list[float]:
    """A long one keeps the lowest and the highest value of each stretch, so that no spike is lost."""
    if len(values) > _POINTS:
        starts = np.linspace(0, len(values), _POINTS // 2, endpoint=False).astype(int)
        values = np.column_stack([ends.reduceat(values, starts) for ends in (np.minimum, np.maximum)]).ravel()
    return [float(f"{value:.5g}") for value in values]


def _sound(waveform: np.ndarray, rate: int) -> str:
    file = io.BytesIO()
    wavfile.write(file, rate, (32767 * waveform[:_PLAYED_SAMPLES].mean(axis=1)).astype(np.int16))
    return base64.b64encode(file.getvalue()).decode()


def _features(before: np.ndarray, after: np.ndarray) -> Case:
    largest = np.argsort(-np.abs(after - before), kind="stable")[:_CHANGED_FEATURES]
    return {"changes": [(i, before[i], after[i]) for i in largest if before[i] != after[i]]}


def _overlaid(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Class 0 is left clear, since it is usually the background."""
    rows, columns = (np.arange(side) * own // side for side, own in zip(image.shape, mask.shape, strict=False))
    mask = data.take(mask, np.ix_(rows, columns))
    return np.where(mask[..., None] > 0, (image + colormaps["tab10"]((mask - 1) % 10)[..., :3]) / 2, image)


def _encoded(image: np.ndarray) -> str:
    """As PNG if it is small, and else as JPEG, which keeps the page light."""
    file, drawn = io.BytesIO(), picture(image)
    drawn.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    drawn.save(file, "PNG" if max(drawn.size) <= _LARGEST_LOSSLESS else "JPEG", quality=85)
    return base64.b64encode(file.getvalue()).decode()
