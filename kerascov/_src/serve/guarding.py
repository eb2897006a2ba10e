"""`guard`: fit a model's guards, and calibrate them together."""

import math
from typing import Any

import numpy as np
from keras import ops, tree
from scipy import stats

from kerascov._src import backend
from kerascov._src.backend.adapted import tokens_counted
from kerascov._src.core.errors import InputError, warn, whole_number
from kerascov._src.measure.probe import columns_of, in_order
from kerascov._src.measure.taps import Layers
from kerascov._src.problem import data
from kerascov._src.problem.checks import as_tensors, declared_inputs, declared_structure, keras_model, refuse_black_box
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.source import Source
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.problem.wrappers import Classifier, Wrapper
from kerascov._src.serve.layers.guard import ROUNDING, Guard, calibrate, check_enough, check_rate, halves, in_batches
from kerascov._src.serve.layers.guarded import ByClass, Guarded, describe, head_of, is_by_class, vocabularies
from kerascov._src.serve.layers.guards import ActivationGuard, ConfidenceGuard, InputGuard, VocabularyGuard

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
    per_class = per_class and count > 1
    members = [unseen_classes == number for number in range(count)]
    limits = [
        _limit(score[rows & ~invalid], rows.sum(), rate, invalid.mean()) if per_class else 1.0 for rows in members
    ]
    rejected = invalid | (score > np.array(limits)[unseen_classes])
    guarded._reader.by_class = by_class = ByClass(
        [int(rows.sum()) for rows in members],
        [int(rejected[rows].sum()) for rows in members],
        limits if per_class else None,
    )
    (_warn_of_few_rows if per_class else _warn_if_uneven)(by_class, rate)


def _limit(scores: np.ndarray, rows: int, rate: float, invalid: float) -> float:
    """The score that leaves `rate` of a class's new rows rejected, with those that are `invalid` among them."""
    allowed = math.floor(rate * (rows + 1) - max(rows - len(scores), invalid * rows))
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
            f"({shares[worst]:.1%}), against {rate:.1%} overall. See false_alarms, or leave out per_class=False."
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


_MOST_ROWS = 100_000


def guard(
    model: Any,
    x: Any,
    false_alarm_rate: float = 0.01,
    *,
    held_out: Any = None,
    per_class: bool = True,
    space: InputSpace | None = None,
    layers: Layers = None,
    batch_size: int | None = None,
    seed: int = 0,
) -> Guarded:
    """Wrap a classifier or a task in guards, which say for each input whether to trust the prediction.

    A guard catches mistakes and strange inputs. It is no defence against an attacker.

    Args:
        x: Clean inputs. Without `held_out`, a random half fits the guards and the other sets their limits. If it is a
            data frame, all later frames are read by its columns' names.
        false_alarm_rate: The share of clean rows to reject, over all the guards together.
        held_out: Clean inputs that the model was not trained on, to set the limits. A model is surer of its training
            inputs, so limits set on those reject more than was asked for.
        per_class: Hold each predicted class to that rate. Each needs 1 / rate rows for that. Without it, a rare class
            may get most of the false alarms, as the result's `false_alarms` shows.
        space: Gives the input's exact bounds, and lets an export decode images. With several inputs, it is that of
            `kc.Classifier(model, inputs=...)`.
        layers: The neurons to watch; by default the input of the final dense layer, or of a U-Net's last convolution.

    Returns:
        A Keras model that gives each row a "prediction", "accepted", a "reason" and a "score". The reason is a position
            in `kc.layers.REASONS`, and a score above 1 is rejected.

    Example:
        ```python
        guarded = kc.serving.guard(model, x_train, 0.05, held_out=x_val)
        print([kc.layers.REASONS[code] for code in guarded.predict(255 * x[:3])["reason"]])
        ```
    """
    refuse_black_box(model, "A guard", "neurons")
    rate, seed = check_rate(false_alarm_rate), whole_number("seed", seed, 0)
    if isinstance(model, Guarded):
        raise InputError("This model is guarded already. To calibrate anew, pass its .model.")
    spec = model if isinstance(model, Wrapper) else Classifier(keras_model(model))
    fitting, columns = _sample(model, x, seed), columns_of(model, x)
    if held_out is None:
        check_enough(data.count(fitting), rate, 0.5)
        fitting, held_out = (data.take(fitting, rows) for rows in halves(data.count(fitting), seed))
    else:
        held_out = _sample(model, in_order(columns, held_out), seed)
        check_enough(data.count(held_out), rate)
    problem = Problem(spec, fitting)
    described = Problem(spec, fitting, None, Threat(0, space=space)).inputs.chosen[0] if space else None
    arrays, classes = tree.flatten(fitting), problem.classes if isinstance(spec, Classifier) else 0
    guards: dict[str, Guard] = {
        f"input{i}": InputGuard(
            rate, space=space if i == described else None, data_format=_format(problem, array, space)
        )
        for i, (array, ids) in enumerate(zip(arrays, vocabularies(problem.model, len(arrays)), strict=True))
        if array.dtype.kind in "fu" and not ids
    }
    guards["activations"] = ActivationGuard(rate, classes=classes or 1)
    if classes:
        guards["confidence"] = ConfidenceGuard(rate, from_logits=True)
    if (vocabulary := vocabulary_guard(problem.model, fitting, rate)) is not None:
        guards["vocabulary"] = vocabulary
    guarded = Guarded(
        problem.model, dict(guards), forms=describe(fitting), head=head_of(spec), paths=layers, columns=columns
    )

    fit_guards(guarded, fitting, held_out, rate, bool(per_class), batch_size)
    return guarded


def _format(problem: Problem, array: np.ndarray, space: InputSpace | None) -> str:
    formats = (getattr(layer, "data_format", None) for layer in backend.layers_of(problem.model))
    first = next(filter(None, formats), None) == "channels_first" or (space and space.data_format == "channels_first")
    return "channels_first" if first and array.ndim > 2 else "channels_last"


def _sample(model: Any, x: Any, seed: int) -> Any:
    """The inputs as the model declares them; of very many, a random 100,000 or a gigabyte's worth."""
    rows, declared = Source(model, x).sample(_MOST_ROWS, seed)[0].x, declared_inputs(keras_model(model))
    if not declared:
        return rows
    structure = declared_structure(keras_model(model))
    by_name = isinstance(rows, dict) and not isinstance(structure, dict) and len(declared) > 1
    arrays = [rows[tensor.name] for tensor in declared] if by_name else tree.flatten(rows)
    # Keras adds or drops a last axis of size 1; the guards must see one form only.
    arrays = [a.reshape((*a.shape, 1)[: len(tensor.shape)]) for a, tensor in zip(arrays, declared, strict=True)]
    return tree.pack_sequence_as(structure, arrays)
