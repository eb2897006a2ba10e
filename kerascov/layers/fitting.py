"""Fitting the guards of a guarded model, from one pass over the data."""

from typing import Any

import numpy as np
from keras import tree

from kerascov import backend
from kerascov.core.errors import InputError
from kerascov.layers.guard import calibrate
from kerascov.layers.guarded import Guarded
from kerascov.layers.guards import InputGuard
from kerascov.models import data


def fit_guards(guarded: Guarded, fitting: Any, held_out: Any, rate: float, batch_size: int | None) -> None:
    guards: dict[str, Any] = guarded._guards
    fitted, unseen = (_seen_by_guards(guarded, rows, batch_size) for rows in (fitting, held_out))
    classes = guarded._reader.bound.objective.decision(fitted["confidence"]).argmax(axis=1)
    guards["activations"]._fit(fitted["activations"], classes)
    for name, layer in guards.items():
        if isinstance(layer, InputGuard):
            for part in (fitted, unseen):
                layer._check_bounds(part[name])
            layer._fit(fitted[name].astype(np.float32, copy=False))
    calibrate(list(guards.values()), [unseen[name] for name in guards], rate)


def _seen_by_guards(guarded: Guarded, x: Any, batch_size: int | None) -> dict[str, np.ndarray]:
    reader, size = guarded._reader, data.check_batch_size(batch_size, x)

    def read(rows: Any, _: Any) -> Any:
        (_, logits), reading = reader.probe.watch(lambda: reader.bound.forward(rows), [reader.view])
        return {"activations": reading["values0"], "confidence": logits}

    run = backend.compile(read, guarded.model, key=("guard", reader.probe.key, reader.view))
    seen = data.concatenate([run(data.take(x, slice(at, at + size))) for at in range(0, data.count(x), size)])
    if not all(np.isfinite(part).all() for part in seen.values()):
        raise InputError("The model gives NaN or infinity on this data. Check its weights and the data's scale.")
    return seen | {f"input{i}": array for i, array in enumerate(tree.flatten(x))}
