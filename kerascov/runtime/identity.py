"""Identities that are equal in another process, so that a checkpoint can be matched to its call."""

import hashlib
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kerascov.models.wrappers import Classifier, Task
from kerascov.threats.lp import Threat
from kerascov.threats.space import InputSpace


def fingerprint(arrays: Any) -> str:
    """Identifies a nest of arrays or variables by its values."""
    summary = hashlib.sha256()
    for leaf in tree.flatten(arrays):
        array = leaf if isinstance(leaf, np.ndarray) else ops.convert_to_numpy(leaf)
        summary.update(
            repr(array.tolist()).encode() if array.dtype.hasobject else np.ascontiguousarray(array).view(np.uint8).data
        )
    return summary.hexdigest()[:16]


def exact_repr(limits: Threat | InputSpace) -> str:
    """Its repr, which abbreviates arrays, and their fingerprint."""
    space, own = (limits.space, (limits.eps, limits.mask)) if isinstance(limits, Threat) else (limits, ())
    arrays = [value for value in (*own, *space.bounds, space.mean, space.std) if np.ndim(value)]
    return f"{limits!r} {fingerprint(arrays)}" if arrays else repr(limits)


def wrapper_settings(spec: Any) -> dict[str, Any]:
    """What a `Classifier` or `Task` states beside its model. A plain model states nothing."""
    stated = described(spec) if isinstance(spec, Classifier | Task) else {}
    return {name: value for name, value in stated.items() if name != "model" and value is not None}


def described(owner: Any, by_repr: tuple[type, ...] = ()) -> dict[str, Any]:
    """An object's public attributes as JSON. Those of the types `by_repr` stand as their repr."""

    def plain(value: Any) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if isinstance(value, keras.Layer):  # a layer's name may be a counter, so it is no identity
            return f"{type(value).__name__} {fingerprint(value.weights)}"
        if isinstance(value, np.ndarray):
            return fingerprint(value)
        if isinstance(value, Classifier):
            return described(value, by_repr)
        if isinstance(value, Threat | InputSpace):
            return exact_repr(value)
        if isinstance(value, by_repr):
            return repr(value)
        if callable(value) or not hasattr(value, "__dict__"):
            return getattr(value, "__qualname__", type(value).__qualname__)
        return {"type": type(value).__name__, **described(value, by_repr)}

    return {name: plain(value) for name, value in vars(owner).items() if not name.startswith("_")}
