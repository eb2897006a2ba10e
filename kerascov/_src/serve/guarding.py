"""`guard`: fit a model's guards, and calibrate them together."""

from typing import Any

import numpy as np
from keras import tree

from kerascov._src import backend
from kerascov._src.core.errors import InputError, whole_number
from kerascov._src.measure.probe.columns import columns_of, in_order
from kerascov._src.measure.probe.taps import Layers
from kerascov._src.problem import data
from kerascov._src.problem.checks import declared_inputs, declared_structure, keras_model, refuse_black_box
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.source import Source
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.problem.wrappers import Classifier, Wrapper
from kerascov._src.serve.layers.fitting import fit_guards, vocabulary_guard
from kerascov._src.serve.layers.guard import Guard, check_enough, check_rate, halves
from kerascov._src.serve.layers.guarded import Guarded, describe, vocabularies
from kerascov._src.serve.layers.guards import ActivationGuard, ConfidenceGuard, InputGuard
from kerascov._src.serve.layers.heads import head_of

_MOST_ROWS = 100_000


def guard(
    model: Any,
    x: Any,
    false_alarm_rate: float = 0.01,
    *,
    held_out: Any = None,
    per_class: bool = False,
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
        per_class: Hold each predicted class to that rate. Otherwise a rare class may get most of the false alarms, as
            the result's `false_alarms` shows. Each class needs 1 / rate rows to set its limit.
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
    arrays = tree.flatten(fitting)
    guards: dict[str, Guard] = {
        f"input{i}": InputGuard(
            rate, space=space if i == described else None, data_format=_format(problem, array, space)
        )
        for i, (array, ids) in enumerate(zip(arrays, vocabularies(problem.model, len(arrays)), strict=True))
        if array.dtype.kind in "fu" and not ids
    }
    guards["activations"] = ActivationGuard(rate, classes=problem.classes or 1)
    if problem.classes:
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
