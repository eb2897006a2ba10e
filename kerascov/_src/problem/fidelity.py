"""Whether our passes are the model that the user runs: equal to `predict`, and without a memory of earlier ones."""

from typing import Any, NamedTuple

import numpy as np
from keras import ops, tree

from kerascov._src import backend
from kerascov._src.backend import cache, calling, running
from kerascov._src.backend.cache import has_custom_code
from kerascov._src.backend.calling import Pass, noise_from
from kerascov._src.core.errors import InputError
from kerascov._src.problem import data
from kerascov._src.problem.checks import as_tensors, check_stateless, computes_in_16_bits, explained, keras_model

#: On an output, relative above 1. Emulated TF32 moves a ResNet-20's probabilities by up to 0.008, its logits by 0.021.
TF32_TOLERANCE = 3e-2
_TF32_MARGIN = 1e-2  # it moves the lead of that model's first class by up to 0.005 of the largest logit


def tolerance(model: Any, in_float32: float = 1e-3, in_16_bits: float = 3e-2) -> float:
    """What a comparison should allow for rounding. Under `backend.full_precision`, TF32 is not in use."""
    return max(in_16_bits if computes_in_16_bits(model) else in_float32, TF32_TOLERANCE * _coarseness())


def output_tolerance(model: Any) -> float:
    """What to allow on an output of the model, relative for values above 1."""
    return tolerance(model, in_16_bits=2e-2)


def safe_lead() -> float:
    """The share of the largest logit by which a class must lead for the device's rounding to leave it first."""
    return _TF32_MARGIN * _coarseness()


def _coarseness() -> float:
    """0 in float32 and 1 in TF32. Each further bit that an operand loses doubles the error."""
    return 2.0 ** (running.TF32_BITS - running.operand_bits()) if running.uses_tf32() else 0.0


_WITHOUT = "To test the network without it, pass keras.Sequential([keras.Input(shape), model])."


class Behaviour(NamedTuple):
    may_be_random: bool
    doubts: list[str]
    needs_comparing: bool = False  # `predict` runs code that our passes do not, so every batch is held against it


def clear_cache(model: Any = None) -> None:
    """Forget the compiled functions that are kept with a model, or with all models if none is given.

    This frees their memory. Edits are noticed without it, except for a patch to one of Keras's own classes.

    Example:
        ```python
        kc.clear_cache(other_model)
        ```
    """
    cache.clear(None if model is None else keras_model(model))


@backend.full_precision()
def examine(model: Any, sample: Any, first: tuple[Any, Pass] | None = None) -> Behaviour:
    """Check a model once until it is edited. `first` is the caller's own pass over the sample, if it made one."""
    known = backend.memo(model, ("behaviour", repr(tree.map_structure(lambda a: (a.shape[1:], a.dtype), sample))))
    if not known:
        check_stateless(model)
        with explained(sample):
            known["behaviour"] = _behaviour(model, data.few(sample), first)
    return known["behaviour"]


def _behaviour(model: Any, sample: Any, first: tuple[Any, Pass] | None) -> Behaviour:
    def run(x: Any = sample, written: Any = ()) -> tuple[Any, Pass]:
        with noise_from(0):
            scope = Pass(written)
        return backend.call(model, as_tensors(x), scope=scope), scope

    outputs, scope = first or run()
    ours = as_arrays(outputs)
    # Only custom code can draw noise without Keras's seeds.
    random = scope.drew_noise or (has_custom_code(model) and not same(model, ours, as_arrays(run()[0])))
    if scope.written and not random:
        later = as_arrays(run(data.take(sample, slice(1)), scope.written)[0])
        if not same(model, [head[:1] if head.ndim else head for head in ours], later):
            _refuse_writes(scope)
    elif any("moving_" in variable.name for variable, _ in scope.written):
        _refuse_writes(scope)
    stepping, own = calling.overridden(model, "predict_step"), calling.has_own_predict(model)
    if random:
        return Behaviour(True, [_left_out(model)] if own else [])
    if not calling.may_predict_otherwise(model):
        return Behaviour(False, [])
    doubt, equal = compare_with_predict(model, sample, ours)
    return Behaviour(stepping, [doubt] if doubt else [], own or (stepping and not equal))


def _refuse_writes(scope: Pass) -> None:
    raise InputError(
        f"The model updates {scope.written[0][0].path!r} even in inference, so its answer for an input depends on the "
        "rest of the batch or on earlier ones, and a finding would not fail again. If a BatchNormalization is called "
        "with training=True, build the model again without that argument, and copy the weights with set_weights."
    )


@backend.full_precision()
def compare_with_predict(model: Any, x: Any, ours: list[np.ndarray]) -> tuple[str, bool]:
    """(a doubt or "", whether `predict` gives our outputs). If its own code changes a decision, it is refused."""
    try:
        with cache.own_pass(model):
            theirs = as_arrays(calling.predicted(model, x, as_tensors(x)))
    except Exception as error:  # it may want file names, or further arguments
        return f"The model's predict fails on these inputs ({error!s:.200}), so its call was tested alone.", False
    if same(model, ours, theirs):
        return "", True
    if not (calling.has_own_predict(model) or calling.overridden(model, "predict_step")):
        return (
            "The model's predict gives other outputs than the model does with training=False, which is how it was "
            "tested. Give its call a training argument, and pass that on to its layers."
        ), False
    numbers = len(ours) == len(theirs) and all(head.dtype.kind in "fiub" for head in theirs)
    if numbers and all(b.dtype.kind != "f" or a.size == b.size for a, b in zip(ours, theirs, strict=True)):
        if not all(np.array_equal(_decisions(a), _decisions(b)) for a, b in zip(ours, theirs, strict=True)):
            raise InputError(
                "The model's own predict gives other answers than calling the model does, by a step that cannot be "
                f"attacked or measured. {_remedy(model)}"
            )
        if all(head.dtype.kind != "f" for head in theirs):
            return "", False
    return _left_out(model), False


def _left_out(model: Any) -> str:
    return f"The model's predict changes its outputs in a way that was left out of the test. {_remedy(model)}"


def _remedy(model: Any) -> str:
    if calling.has_own_predict(model):
        return f"Move that step into the model's call or predict_step. {_WITHOUT}"
    return f"Have its predict_step return scores, in the form that its call does. {_WITHOUT}"


def as_arrays(outputs: Any) -> list[np.ndarray]:
    arrays = [np.asarray(ops.convert_to_numpy(head) if ops.is_tensor(head) else head) for head in tree.flatten(outputs)]
    return [array.astype(np.float32) if "float" in array.dtype.name else array for array in arrays]


def same(model: Any, ours: list[np.ndarray], theirs: list[np.ndarray]) -> bool:
    """Whether two passes' outputs differ by no more than rounding."""
    allowed = tolerance(model)

    def close(a: np.ndarray, b: np.ndarray) -> bool:
        if a.size != b.size or a.dtype.kind != "f" or b.dtype.kind != "f":
            return np.array_equal(a, b)
        scale = np.abs(np.nan_to_num(a)).max(initial=0)
        return np.allclose(a.ravel(), b.ravel(), rtol=0, atol=allowed * scale, equal_nan=True)

    return len(ours) == len(theirs) and all(map(close, ours, theirs))


def _decisions(head: np.ndarray) -> np.ndarray:
    """The classes, from scores or from class numbers."""
    table = head.reshape(len(head), -1) if head.ndim else head.reshape(1, 1)
    if head.dtype.kind != "f":
        return table.ravel()
    if table.shape[1] > 1:
        return table.argmax(axis=1)
    return table[:, 0] > (0.5 if ((table >= 0) & (table <= 1)).all() else 0)
