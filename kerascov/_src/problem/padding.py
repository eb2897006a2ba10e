"""The steps of padded sequences that a model masks. A write to one would unmask it, and make another sequence."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.backend.calling import Call, noise_from, numbered, recording
from kerascov._src.problem import fidelity
from kerascov._src.problem.checks import as_tensors

# A nudge this large passes the thresholds that people write, and a smooth model answers two of them alike.
_NUDGE, _JUMP = 1e-4, 20


@dataclass(frozen=True)
class Padding:
    """How the padding of one input is told.

    Attributes:
        value: What every feature of a padded step holds, if the model goes by that.
        path: Otherwise, the call whose mask marks the real steps.
        inferred: It was told from the model's outputs, and not from a Keras mask.
    """

    value: float | None = None
    path: str = ""
    inferred: bool = False


def real_features(model: Any, x: Any, position: int, padding: Padding | None) -> Tensor:
    """Inside a compiled function: False at the padding of one of the inputs `x`, and shaped like it."""
    array = tree.flatten(x)[position]
    if padding is None:
        real = True
    elif padding.value is not None:
        real = ops.any(array != padding.value, axis=-1, keepdims=True)
    else:
        mask = _mask(_calls(model, x)[padding.path])  # compiling drops the rest of this pass
        real = ops.reshape(ops.cast(mask, "bool"), (-1, *_spread(tuple(mask.shape[1:]), tuple(array.shape[1:]))))
    return ops.logical_and(real, ops.ones_like(array, "bool"))


def masked(model: Any, sample: Any, calls: list[Call], position: int) -> Padding | None:
    """The first Keras mask over a tensor that depends on this input. `calls` are those of a pass over the sample."""
    arrays = tree.flatten(sample)
    array = arrays[position]
    candidates = {
        path: call
        for path, call in _by_path(calls).items()
        if (mask := _mask(call)) is not None and _spread(tuple(mask.shape[1:]), array.shape[1:])
    }
    if candidates and len(arrays) > 1:
        before, after = (_calls(model, as_tensors(_with(sample, position, array + step))) for step in (0, 1))
        moved = [path for path in candidates if not _equal(before[path].inputs[0], after[path].inputs[0])]
        candidates = {path: candidates[path] for path in moved}
    for path, call in candidates.items():
        if isinstance(call.layer, keras.layers.Masking) and _equal(call.inputs[0], array):
            return Padding(value=float(call.layer.mask_value))
        return Padding(path=path)
    return None


def suspected(array: np.ndarray) -> tuple[float, np.ndarray] | None:
    """A value that fills whole steps at one end of sequences and nowhere else, and a few rows that have it."""
    if array.ndim != 3 or array.dtype.kind != "f":
        return None
    for steps in (array, array[:, ::-1]):
        last = steps[:, -1]
        values, counts = np.unique(last[(last == last[:, :1]).all(axis=1), 0], return_counts=True)
        if len(values):
            filled = (steps == values[counts.argmax()]).all(axis=2)
            stray = (filled[:, :-1] & ~filled[:, 1:]).any(axis=1)
            if filled.sum() * array.shape[2] > 1 and stray.mean() < 0.1:
                return float(values[counts.argmax()]), np.flatnonzero(filled[:, -1])[:8]
    return None


def tested_by_model(logits: Callable[[Any], np.ndarray], sample: Any, position: int, value: float) -> Padding | None:
    """For code that finds its padding by itself: its logits jump as soon as a step is not quite that value."""
    array = tree.flatten(sample)[position]
    nudge = (array == value).all(axis=2, keepdims=True) * np.float32(_NUDGE * max(abs(value), 1))
    clean, once, twice = (logits(_with(sample, position, array + times * nudge)) for times in range(3))
    jumps = np.abs(once - clean).max() > max(_JUMP * np.abs(twice - once).max(), 1e-2 * np.abs(clean).max())
    return Padding(value, inferred=True) if jumps else None


def _with(x: Any, position: int, array: np.ndarray) -> Any:
    return tree.pack_sequence_as(x, [array if i == position else part for i, part in enumerate(tree.flatten(x))])


def _equal(a: Any, b: Any) -> bool:
    first, second = fidelity.as_arrays([a, b])
    return np.array_equal(first, second)


def _calls(model: Any, x: Any) -> dict[str, Call]:
    with noise_from(0), recording(model) as calls:
        backend.call(model, x)
    return _by_path(calls)


def _by_path(calls: list[Call]) -> dict[str, Call]:
    return numbered([inner for outer in calls for inner in outer.walk() if inner.reachable and inner.inputs])


def _mask(call: Call) -> Any:
    if isinstance(call.layer, keras.layers.Masking):
        return call.layer.compute_mask(call.inputs[0])
    return call.mask if ops.is_tensor(call.mask) and len(call.mask.shape) > 1 else None


def _spread(steps: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape in which a mask over these steps broadcasts against one input, or () if it does not fit."""
    if shape[: len(steps)] == steps:
        return steps + (1,) * (len(shape) - len(steps))
    return shape if None not in steps and math.prod(steps) == math.prod(shape) else ()
