"""Fitting the guards of a guarded model, from one pass over the data."""

import math
from typing import Any

import numpy as np
from keras import ops, tree
from scipy import stats

from kerascov._src import backend
from kerascov._src.backend.lookups import tokens_counted
from kerascov._src.core.errors import InputError, warn
from kerascov._src.problem import data
from kerascov._src.problem.checks import as_tensors
from kerascov._src.serve.layers.adapting import in_batches
from kerascov._src.serve.layers.guard import ROUNDING, calibrate
from kerascov._src.serve.layers.guarded import ByClass, Guarded, is_by_class
from kerascov._src.serve.layers.guards import InputGuard
from kerascov._src.serve.layers.vocabulary import VocabularyGuard

_UNEVEN, _SIGNIFICANCE = 3, 0.01


def vocabulary_guard(model: Any, x: Any, rate: float) -> VocabularyGuard | None:
    """For the lookups that see one row for each input, if there are any."""
    rows = data.take(x, slice(7))
    with tokens_counted(model) as tokens:
        backend.call(model, as_tensors(rows))
    lookups = sorted(position for position, count in tokens.items() if count.total.shape == (data.count(rows),))
    texts = [position for position in lookups if tokens[position].is_text]
    return VocabularyGuard(rate, lookups=lookups, texts=texts) if lookups else None


def fit_guards(
    guarded: Guarded, fitting: Any, held_out: Any, rate: float, per_class: bool, batch_size: int | None
) -> None:
    guards: dict[str, Any] = guarded._guards
    objective = guarded._reader.problem.objective
    fitted, unseen = (_seen_by_guards(guarded, rows, batch_size) for rows in (fitting, held_out))
    classes, unseen_classes = (objective.decision(part["confidence"]).argmax(axis=1) for part in (fitted, unseen))
    guards["activations"]._fit(fitted["activations"], classes)
    for name, layer in guards.items():
        if isinstance(layer, InputGuard):
            for part in (fitted, unseen):
                layer._check_bounds(part[name])
            layer._fit(*(part[name].astype(np.float32, copy=False) for part in (fitted, unseen)))
    calibrate(list(guards.values()), [unseen[name] for name in guards], rate)

    scores = np.hstack([in_batches(layer._scores, unseen[name]) for name, layer in guards.items()])
    by_class_checks = np.concatenate([is_by_class(layer) for layer in guards.values()])
    invalid = (scores[:, ~by_class_checks] > 1).any(axis=1)
    score, count = scores[:, by_class_checks].max(axis=1), guards["activations"].classes
    members = [unseen_classes == number for number in range(count)]
    limits = [_limit(score[rows & ~invalid], rows.sum(), rate) if per_class else 1.0 for rows in members]
    rejected = invalid | (score > np.array(limits)[unseen_classes])
    guarded._reader.by_class = by_class = ByClass(
        [int(rows.sum()) for rows in members],
        [int(rejected[rows].sum()) for rows in members],
        limits if per_class else None,
    )
    (_warn_of_few_rows if per_class else _warn_if_uneven)(by_class, rate)


def _limit(scores: np.ndarray, rows: int, rate: float) -> float:
    """The score that `rate` of a class's new rows would exceed. Its other rows were rejected as invalid."""
    allowed = math.floor(rate * (rows + 1)) - (rows - len(scores))
    if allowed < 1:  # too few rows to tighten a limit by
        return max(1.0, float(scores.max(initial=0)) * ROUNDING)
    return max(float(np.sort(scores)[-allowed]) * ROUNDING, 1e-3)


def _warn_of_few_rows(by_class: ByClass, rate: float) -> None:
    if few := [number for number, rows in enumerate(by_class.rows) if rate * (rows + 1) < 1]:
        warn(
            f"{len(few)} class(es), such as {few[0]}, were predicted for fewer than {math.ceil(1 / rate)} of the rows "
            f"that set the limits, so they may get more than {rate:.2%} false alarms. Give more rows of them."
        )


def _warn_if_uneven(by_class: ByClass, rate: float) -> None:
    rows, rejected = np.array(by_class.rows), np.array(by_class.rejected)
    shares = rejected / np.maximum(rows, 1)
    beyond_chance = stats.binom.sf(rejected - 1, rows, rate) < _SIGNIFICANCE / len(rows)
    worst = np.argmax(shares * beyond_chance)
    if beyond_chance[worst] and shares[worst] > _UNEVEN * rate:
        warn(
            f"The guard rejects {rejected[worst]} of the {rows[worst]:,} clean rows predicted as class {worst} "
            f"({shares[worst]:.1%}), against {rate:.1%} overall. See false_alarms, or calibrate with per_class=True."
        )


def _seen_by_guards(guarded: Guarded, x: Any, batch_size: int | None) -> dict[str, np.ndarray]:
    reader, size = guarded._reader, data.check_batch_size(batch_size, x)
    vocabulary: Any = guarded._guards.get("vocabulary")

    def read(rows: Any, _: Any) -> Any:
        with tokens_counted(guarded.model, () if vocabulary is None else vocabulary.lookups) as tokens:
            (_, logits), reading = reader.probe.watch(lambda: reader.problem.forward(rows), [reader.view])
        if not reader.problem.classes:  # one class, whose score only shows whether the output is finite
            logits = ops.mean(ops.reshape(logits, (ops.shape(logits)[0], -1)), axis=1, keepdims=True)
        seen = {"activations": reading["values0"], "confidence": ops.cast(logits, "float32")}
        return seen | ({} if vocabulary is None else {"vocabulary": vocabulary.statistics(tokens)})

    run = backend.compile(read, guarded.model, key=("guard", reader.probe.key, reader.view))
    seen = data.concatenate([run(data.take(x, slice(at, at + size))) for at in range(0, data.count(x), size)])
    if not all(np.isfinite(part).all() for part in seen.values()):
        raise InputError("The model gives NaN or infinity on this data. Check its weights and the data's scale.")
    return seen | {f"input{i}": array for i, array in enumerate(tree.flatten(x))}
