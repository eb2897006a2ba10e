"""Checks on the model a user brings, and on the inputs given to it."""

import contextlib
import numbers
import os
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import tree

from kerascov._src import backend
from kerascov._src.backend.calling import noise_from, preprocessor_of
from kerascov._src.backend.layers import input_structure
from kerascov._src.core.errors import First, InputError, Remedy, row_number, withhold_unknown_values
from kerascov._src.problem.wrappers import Wrapper

_GAP_PATTERNS = 256


class Trainer:
    """Marks a `keras.Model` that only trains its `model`, which is the one to measure, as it is `judged`."""

    model: Any
    judged: Any


class ForwardOnly:
    """Marks a `keras.Model` that only calls a function outside Keras, and so has no gradients, weights or neurons."""


def is_black_box(model: Any) -> bool:
    return isinstance(unwrapped(model), ForwardOnly)


def refuse_black_box(model: Any, method: str, needs: str = "gradients") -> None:
    if is_black_box(model):
        raise InputError(
            f"{method} needs the model's {needs}, and a black box gives only outputs. Use the Keras model itself, or "
            "what needs forward passes alone:",
            Remedy(
                "kc.evaluate with its default attacks, kc.sweep, kc.audit, kc.attacks.Square, kc.attacks.RandomSearch "
                "or kc.fuzzing.RandomNoise.",
                "kerascov audit, sweep, or fuzz --method noise.",
            ),
        )


def unwrapped(model: Any) -> Any:
    """The model inside a `Classifier`, a `Task` or a trainer."""
    return unwrapped(model.model) if isinstance(model, Wrapper | Trainer) else model


def keras_model(model: Any) -> Any:
    """The built Keras 3 model behind a model, a `Classifier` or a `Task`."""
    model = unwrapped(model)
    if isinstance(model, str | os.PathLike):
        raise InputError(f"Expected a model but got the path {str(model)!r}. Open it with kc.load_model(path).")
    if not isinstance(model, keras.Layer):
        if any(base.__module__.startswith(("tf_keras", "tensorflow.python.keras")) for base in type(model).mro()):
            raise InputError(
                "This is a Keras 2 (tf_keras) model, and kerascov needs Keras 3. Save it with "
                "model.save('model.h5') and open that file with kc.load_model."
            )
        raise InputError(f"Expected a Keras 3 model; got {type(model).__name__}.")
    if not model.built:
        raise InputError(
            f"The model {model.name!r} is unbuilt: it has no weights yet. Train it, or call it on a batch first."
        )
    return model


def check_stateless(model: Any) -> None:
    for layer in backend.layers_of(model):
        if getattr(layer, "stateful", False):
            raise InputError(
                f"Layer '{layer.name}' is stateful, so its values depend on earlier batches, and running it "
                "would change its state. Use a copy built with stateful=False and the same weights."
            )


def declared_inputs(model: Any) -> list[Any]:
    """The symbolic inputs that the model's `predict` takes; none for a subclassed model."""
    try:
        inputs = list(model.inputs or [])
    except (AttributeError, ValueError):
        return []
    if (preprocessor := _active_preprocessor(model)) is None:
        return inputs
    if getattr(preprocessor, "tokenizer", None) is not None:
        return [] if getattr(preprocessor, "image_converter", None) else [keras.Input((), dtype="string", name="text")]
    if len(inputs) != 1 or len(inputs[0].shape) != 4:
        return []
    converter = getattr(preprocessor, "image_converter", preprocessor)
    sides = inputs[0].shape[1:]
    if getattr(converter, "image_size", True):  # it resizes, or may
        first = getattr(converter, "data_format", None) == "channels_first"
        sides = (sides[0], None, None) if first else (None, None, sides[2])
    return [keras.Input(sides, name=inputs[0].name)]


def _active_preprocessor(model: Any) -> Any:
    """A KerasHub task's preprocessor, unless it has nothing to convert with."""
    preprocessor = preprocessor_of(model)
    parts = [getattr(preprocessor, name, True) for name in ("tokenizer", "image_converter", "audio_converter")]
    return None if all(part is None for part in parts) else preprocessor


def declared_structure(model: Any) -> Any:
    """`declared_inputs` in the list or dictionary that the model was built with."""
    declared = declared_inputs(model)
    return declared[0] if _active_preprocessor(model) is not None else input_structure(model, declared[0])


def input_names(model: Any, x: Any) -> list[str]:
    """A name for each array of `tree.flatten(x)`."""
    declared = declared_inputs(model)
    paths = ["/".join(map(str, path)) for path, _ in tree.flatten_with_path(x)]
    if not isinstance(x, dict) and len(declared) == len(paths):
        return [tensor.name for tensor in declared]
    return [path or "input" for path in paths]


class SeveralHeads(InputError):
    def __init__(self, message: str, remedy: Remedy, names: Sequence[str] = ()) -> None:
        super().__init__(message, remedy)
        self.names = names


def position(argument: str, wanted: Any, names: list[str]) -> int:
    """Which of a model's inputs or outputs an argument of `Classifier` names."""
    if wanted is None and len(names) == 1:
        return 0
    if wanted in names:
        return names.index(wanted)
    if isinstance(wanted, int) and -len(names) <= wanted < len(names):
        return wanted % len(names)
    kind = argument.rstrip("s")
    problem = f"has several {kind}s" if wanted is None else f"has no {kind} {wanted!r}"
    likely = "prediction" if "prediction" in names else names[0]  # as a guard calls it
    in_python = f"kc.Classifier(model, {argument}={likely!r})."
    remedy = Remedy(in_python, f"--output {likely!r}." if argument == "output" else in_python)
    message = f"The model {problem}. Choose among {names}:"
    raise (
        SeveralHeads(message, remedy, names) if (argument, wanted) == ("output", None) else InputError(message, remedy)
    )


def conform(model: Any, x: Any, first: First = 0, streamed: bool = False) -> Any:
    """Check a batch against the model, and return it in the types that `predict` would give the model."""
    arrays, declared = tree.flatten(x), _matching_inputs(model, x)
    conformed, gaps = [], []
    for array, tensor, name in zip(arrays, declared, input_names(model, x), strict=True):
        which = f" for {name!r}" if len(arrays) > 1 else ""
        if tensor is not None and not _fits(array.shape, tuple(tensor.shape)):
            hint = " If the dataset is unbatched, call .batch(32) on it." if streamed else ""
            if _fits((1, *array.shape), tuple(tensor.shape)):
                hint = hint or " That looks like a single input: add a batch axis with x[None]."
            raise InputError(f"The model takes shape {(None, *tensor.shape[1:])}{which}, but got {array.shape}.{hint}")
        dtype = _unsigned_type(model, x, array) if tensor is None else str(tensor.dtype)
        # Keras narrows an array to floatx before the model sees it, but not a dataset's batch.
        is_wide = array.dtype == np.float64 and (streamed or keras.config.floatx() == "float64")
        if is_wide and dtype in ("int32", "int64") and np.isfinite(array).all():
            array = array.astype(dtype)
        elif not (is_wide and (dtype or getattr(model, "input_dtype", None)) == "float64"):
            array = _cast(array, dtype, which)
        # The sum is finite when every value is, and far cheaper to test.
        with np.errstate(all="ignore"):
            suspect = array.dtype.kind == "f" and not np.isfinite(array.sum())
        if suspect:
            refused = np.isinf(array) if "float" in (dtype or "float") else ~np.isfinite(array)
            if refused.any():
                row = row_number(first, np.argwhere(refused)[0, 0])
                raise InputError(f"Input {row} holds NaN or infinity{which}. Remove or fill those values.")
            gaps.append(np.isnan(array).reshape(len(array), -1))
        conformed.append(array)
    x = tree.pack_sequence_as(x, conformed)
    if gaps:
        _check_gaps(model, x, np.hstack(gaps), first)
    return x


def _check_gaps(model: Any, x: Any, gaps: np.ndarray, first: First) -> None:
    """NaN is an empty cell if the model answers all the same. It is tried on rows with each pattern of gaps."""
    rows = np.flatnonzero(gaps.any(axis=1))
    rows = np.sort(rows[np.unique(np.packbits(gaps[rows], axis=1), axis=0, return_index=True)[1]])[:_GAP_PATTERNS]
    if not len(rows) or not getattr(model, "built", False):
        return
    given = tree.map_structure(lambda array: array[rows], x)
    with explained(given):
        heads = [keras.ops.convert_to_numpy(head) for head in tree.flatten(backend.call(model, as_tensors(given)))]
    lost = [np.isnan(head.astype(float)).reshape(len(rows), -1).any(axis=1) for head in heads if head.dtype != object]
    if np.any(lost):
        raise InputError(
            f"Input {row_number(first, rows[np.any(lost, axis=0).argmax()])} holds NaN, or has an empty cell, and the "
            "model gives NaN for it. Remove or fill those values, or have the model fill them."
        )


def without_extra_columns(model: Any, x: Any) -> Any:
    """As `predict` does, leave out the entries of a dictionary that the model has no input for."""
    structure = declared_structure(model) if isinstance(x, dict) and declared_inputs(model) else None
    return {name: x[name] for name in structure} if isinstance(structure, dict) and set(structure) < set(x) else x


def _matching_inputs(model: Any, x: Any) -> list[Any]:
    declared, given = declared_inputs(model), len(tree.flatten(x))
    if not declared:
        return [None] * given
    structure = declared_structure(model)
    by_name = structure if isinstance(structure, dict) else {tensor.name: tensor for tensor in declared}
    if isinstance(x, dict) and set(x) == set(by_name):
        return tree.flatten({name: by_name[name] for name in x})
    if given != len(declared) or (isinstance(x, dict) and given > 1):
        got = f"the keys {sorted(x)}" if isinstance(x, dict) else f"{given} array(s)"
        raise InputError(f"The model takes the inputs {list(by_name)}, but got {got}.")
    return declared


def _fits(shape: tuple[int, ...], expected: tuple[int | None, ...]) -> bool:
    # Keras adds or drops a trailing axis of size 1 by itself.
    forms = (shape, (*shape, 1), shape[:-1] if shape[-1:] == (1,) else shape)
    return any(len(form) and shape_fits(form[1:], expected[1:]) for form in forms)


def shape_fits(shape: tuple[int, ...], expected: tuple[int | None, ...]) -> bool:
    return len(shape) == len(expected) and all(e in (None, s) for s, e in zip(shape, expected, strict=True))


def _unsigned_type(model: Any, x: Any, array: np.ndarray) -> str | None:
    """Unsigned pixels become floats, unless the model treats those differently, as `convert_image_dtype` does."""
    if (
        array.dtype.kind != "u"
        or array.dtype.itemsize > 2
        or len(tree.flatten(x)) > 1
        or not isinstance(model, keras.Layer)
    ):
        return None
    known = backend.memo(model, ("unsigned", array.dtype.name, array.shape[1:]))
    if not known:
        outputs = []
        for dtype in (array.dtype, np.float32):
            # The first real pass explains a failure.
            with contextlib.suppress(Exception), noise_from(0), backend.full_precision():
                given = tree.pack_sequence_as(x, [keras.ops.convert_to_tensor(array[:8].astype(dtype))])
                outputs.append((dtype, keras.ops.convert_to_numpy(tree.flatten(backend.call(model, given))[0])))
        alike = len(outputs) == 2 and np.allclose(outputs[0][1], outputs[1][1], rtol=1e-3, atol=1e-5)
        known["kept"] = bool(outputs) and outputs[0][0] == array.dtype and not alike
    return array.dtype.name if known["kept"] else None


def _cast(array: np.ndarray, dtype: str | None, which: str) -> np.ndarray:
    if dtype == "string" or (dtype is None and array.dtype.kind in "SU"):
        return array.astype(object)
    if array.dtype.kind in "OSU":
        try:
            whole = "int" in (dtype or "") and all(isinstance(one, numbers.Integral) for one in array.flat)
            return array.astype(dtype if whole else np.float32)
        except (TypeError, ValueError) as error:
            if dtype is None:
                return array
            raise InputError(f"The model takes numbers{which}, but the data holds others: {error}.") from error
    if (
        backend.NAME == "jax"
        and "float" in (dtype or "")
        and array.dtype == np.int64
        and (array != array.astype("int32")).any()
    ):
        raise InputError(f"On JAX, predict wraps whole numbers beyond 32 bits round{which}. Pass them as floats.")
    if dtype is None:
        dtype = array.dtype.name if array.dtype.kind == "i" or array.dtype.name in ("uint32", "uint64") else "float32"
    if "int" in dtype and array.dtype.kind == "f":
        array = np.trunc(array)  # as the model's own cast would
    with np.errstate(over="ignore"):
        return array.astype(np.float32 if "float" in dtype or array.dtype.kind == "f" else dtype, copy=False)


def as_tensors(x: Any) -> Any:
    return tree.map_structure(lambda a: keras.ops.convert_to_tensor(a, "string" if a.dtype == object else None), x)


def computes_in_16_bits(model: Any) -> bool:
    """Such a model's outputs round differently from one batch size to another."""
    return any(layer.compute_dtype.endswith("16") for layer in backend.layers_of(model))


@backend.full_precision()
def check_same_outputs(model: Any, copy: Any, sample: Any) -> None:
    """Raise a ValueError unless the copy computes what the model does. A random model cannot be held to that."""
    x = as_tensors(tree.map_structure(lambda array: array[:8], sample))
    first, again, copied = (
        [keras.ops.convert_to_numpy(keras.ops.cast(head, "float32")) for head in tree.flatten(backend.call(one, x))]
        for one in (model, model, copy)
    )

    def matches(outputs: list[np.ndarray]) -> bool:
        return all(np.allclose(a, b, rtol=1e-3, atol=1e-5) for a, b in zip(first, outputs, strict=True))

    if matches(again) and not matches(copied):
        raise ValueError("its copy gives other outputs")


@contextlib.contextmanager
def explained(x: Any) -> Iterator[None]:
    """Around a model's first call: if it cannot run on `x`, say so with the shapes given."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        withhold_unknown_values(error)
        shapes = ", ".join(str(tuple(array.shape[1:])) for array in tree.flatten(x))
        raise InputError(
            f"The model could not run on inputs of shape {shapes} each. Check the data's shape, and that a "
            f"dataset is batched. It said: {error}"
        ) from error
