"""Failures as the page shows them: as pictures, curves, changed cells or edited text."""

import base64
import contextlib
import io
from typing import Any

import keras
import numpy as np
from matplotlib import colormaps
from PIL import Image

from kerascov import backend
from kerascov.core.cost import Cost
from kerascov.core.errors import InputError
from kerascov.evaluation.cascade import CascadeState
from kerascov.models import data
from kerascov.models.bound import BoundModel
from kerascov.plots.gallery import picture
from kerascov.report.sections import Names, Section
from kerascov.threats.base import variation_names
from kerascov.threats.space import InputSpace

_LARGEST_SIDE, _CHANGED_FEATURES, _CURVES, _POINTS = 160, 4, 3, 200
_SEQUENCE_LAYERS = keras.layers.RNN, keras.layers.Conv1D


def confirmed(state: CascadeState, most: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """(the rows that an attack broke and that fail once more, the model's answers there)."""
    rows = np.flatnonzero(~state.batch.wrong & state.record.broken)[:most]
    if not len(rows):
        return rows, state.batch.y[rows]
    batch, objective = state.batch.take(rows), state.batch.bound.objective
    outputs = batch.outputs_at(state.record.x[rows])
    batch.run.spend(Cost(len(rows)))
    fails = objective.failed(outputs, batch.y)
    return rows[fails], objective.predicted(outputs)[fails]


def gallery(
    state: CascadeState, threat: Any, names: Names, broken: np.ndarray, answers: Any, most: int
) -> list[Section]:
    bound, order = state.batch.bound, np.arange(len(broken))
    if bound.classes:  # one of each class before a second of any
        firsts = np.unique(state.batch.y[broken], return_index=True)[1]
        order = np.concatenate([firsts, np.setdiff1d(order, firsts)])
    rows, answers = broken[order[:most]], answers[order[:most]]
    if not len(rows):
        return []
    x, x0, y, _ = state.examples(rows)
    if (changes := bound.inputs.changes(x, x0)) is not None:
        shown = [{"cells" if any(name for name, _, _ in one) else "text": one} for one in changes]
    else:
        masks = (y, answers) if bound.objective.overlays_input and y.dtype.kind == "i" else None
        shown = pictured(bound, threat.space, state.batch.x0[rows], state.record.x[rows], masks)
    words, variations = bound.objective.in_words, variation_names(threat, state.record.variation[rows])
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


def pictured(
    bound: BoundModel, space: InputSpace, clean: np.ndarray, found: np.ndarray, masks: Any = None
) -> list[Section]:
    """Each change as curves, as three pictures, or as the features that moved most."""
    if _is_series(bound, space):
        return list(map(_curves, *(space.to_pixels(x).reshape(*x.shape[:2], -1) for x in (clean, found))))
    with contextlib.suppress(InputError):
        before, after = (space.to_images(x) for x in (clean, found))
        if before.shape[3] in (1, 3):
            change = after - before
            change = 0.5 + change / (2 * np.abs(change).max(axis=(1, 2, 3), keepdims=True) + 1e-12)
            if masks and masks[0].ndim == 3:
                before, after = (list(map(_overlaid, *pair)) for pair in zip((before, after), masks, strict=True))  # type: ignore[assignment]
            return [{"images": list(map(_png, three))} for three in zip(before, change, after, strict=True)]
    return list(map(_features, *(space.to_pixels(x).reshape(len(x), -1) for x in (clean, found))))


def _is_series(bound: BoundModel, space: InputSpace) -> bool:
    """Steps and features, as against a grey image, whose sides are alike, or the columns of a table."""
    shape = bound.shape
    if len(shape) == 2:
        return shape[0] >= 4 and (shape[0] >= 3 * shape[1] or not np.isfinite(space.bounds).all())
    return len(shape) == 1 and any(isinstance(layer, _SEQUENCE_LAYERS) for layer in backend.layers_of(bound.model))


def _curves(before: np.ndarray, after: np.ndarray) -> Section:
    steps = np.unique(np.linspace(0, len(before) - 1, _POINTS).round().astype(int))
    moved = np.argsort(-np.abs(after - before).sum(axis=0) / (np.ptp(before, axis=0) + 1e-12), kind="stable")[:_CURVES]

    def rounded(values: np.ndarray) -> list[float]:
        return [float(f"{value:.5g}") for value in values]

    return {"curves": [(i, rounded(before[steps, i]), rounded(after[steps, i])) for i in np.sort(moved)]}


def _features(before: np.ndarray, after: np.ndarray) -> Section:
    largest = np.argsort(-np.abs(after - before), kind="stable")[:_CHANGED_FEATURES]
    return {"changes": [(i, before[i], after[i]) for i in largest if before[i] != after[i]]}


def _overlaid(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Class 0 is left clear, since it is usually the background."""
    rows, columns = (np.arange(side) * own // side for side, own in zip(image.shape, mask.shape, strict=False))
    mask = data.take(mask, np.ix_(rows, columns))
    return np.where(mask[..., None] > 0, (image + colormaps["tab10"]((mask - 1) % 10)[..., :3]) / 2, image)


def _png(image: np.ndarray) -> str:
    file, drawn = io.BytesIO(), picture(image)
    drawn.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE), Image.Resampling.NEAREST)
    drawn.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
