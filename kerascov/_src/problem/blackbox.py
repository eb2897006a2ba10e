"""A function from arrays to scores, in the place of a Keras model."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kerascov._src.backend import Tensor
from kerascov._src.backend.calling import as_called
from kerascov._src.backend.layers import declare_inputs
from kerascov._src.backend.outside import Arrays, Outside, Shapes
from kerascov._src.core.errors import InputError, Remedy, whole_number
from kerascov._src.problem import data
from kerascov._src.problem.checks import ForwardOnly, refuse_black_box
from kerascov._src.problem.logits import LogitSource
from kerascov._src.problem.source import Source

_SLACK = 1e-3
_SCORES = (
    "Return one score per class, as predict_proba does. If there are none, return np.eye(classes)[numbers], on which "
    "searches are weak."
)
_REGRESSION = Remedy("A regression goes in kc.tasks.Regression.", "A regression needs --task regression.")
_NO_COPY = "A black box cannot be saved or copied. Keep its function or its file, and wrap that again."
_FLAT = (
    "The black box gives a score of exactly 0 to every class but one for most inputs, so a search has no slope to "
    "follow, and may leave them undecided. If you can, have it return logits or unrounded probabilities."
)
_UNNORMALISED = (
    "The black box's scores lie between 0 and 1 but do not sum to 1; the largest is taken as its one predicted class. "
    "If several labels may hold, pass {}."
)
_MULTI_LABEL = Remedy("kc.tasks.MultiLabel(model)", "--task multi-label")


class BlackBox(ForwardOnly, keras.Model):
    """A model of which only the outputs are known. It goes wherever forward passes are enough.

    Args:
        function: Takes a batch as NumPy arrays of its own, in the data's form: an array, or a list or dictionary of
            them. Returns a row for each input, of probabilities, logits or a task's values; for several heads, a tuple
            or dictionary of those. It is called on a thread of its own, one batch at a time.
        inputs: A `keras.Input`, or a list or dictionary of them. Data is then checked against them and cast.
        batch_size: The most rows that the function is given at once.
        name: Its name as a Keras model.

    Example:
        ```python
        box = kc.BlackBox(model.predict_on_batch)  # or any function from arrays to scores
        kc.attacks.Square(threat, queries=50)(box, x, y).flipped.mean()
        ```
    """

    #: For a quantised file, the lowest and the highest input that it was calibrated for.
    input_range: tuple[float, float] | None = None

    def __init__(
        self,
        function: Callable[[Any], Any],
        *,
        inputs: Any = None,
        batch_size: int | None = None,
        name: str = "black_box",
    ) -> None:
        if not callable(function):
            raise InputError(
                f"BlackBox takes a function from a batch of inputs to their scores, such as model.predict_proba; "
                f"got a {type(function).__name__}."
            )
        if inputs is not None and not all(isinstance(one, keras.KerasTensor) for one in tree.flatten(inputs) or [0]):
            raise InputError(f"inputs must be a keras.Input, or a list or dictionary of them; got {inputs!r}.")
        super().__init__(name=name, dtype="float32")
        self._caller = _Caller(function, inputs, None if batch_size is None else whole_number("batch_size", batch_size))
        self.outside = Outside()
        if inputs is not None:
            declare_inputs(self, inputs)
        self.built = True

    def __call__(self, x: Any, training: bool | None = None) -> Any:
        # Keras's own would cast the inputs, and turn the function's error into another without its cause.
        return self.call(x)

    def call(self, x: Any, training: bool | None = None) -> Any:
        caller, given = self._caller, tree.flatten(x)
        if any(isinstance(one, keras.KerasTensor) for one in given):
            raise InputError("A black box cannot be a layer of another model. Put the other steps in its function.")
        answer = functools.partial(caller.answer, tree.map_structure(lambda _: 0, x))
        if all(isinstance(one, np.ndarray) for one in given):
            heads = list(map(ops.convert_to_tensor, self.outside.on_arrays(answer, given)))
        else:
            heads = self.outside.on_tensors(answer, given, functools.partial(caller.shapes_for, given))
        return tree.pack_sequence_as(caller.heads, heads)

    @as_called
    def predict(self, x: Any, batch_size: int | None = None, verbose: Any = 0) -> Any:
        """The function's outputs as float32 arrays, for whatever data `kc.evaluate` takes."""
        parts = []
        for batch in Source(self, x).batches(batch_size):
            answer = functools.partial(self._caller.answer, tree.map_structure(lambda _: 0, batch.x))
            parts.append(self.outside.on_arrays(answer, tree.flatten(batch.x)))
        return tree.pack_sequence_as(self._caller.heads, data.concatenate(parts))

    def fit(self, *args: Any, **kwargs: Any) -> None:
        refuse_black_box(self, "fit", "weights")

    def save(self, *args: Any, **kwargs: Any) -> None:
        raise InputError(_NO_COPY)  # before Keras empties the file

    def get_config(self) -> dict[str, Any]:
        raise InputError(_NO_COPY)

    def logits_of(self, head: int) -> "BlackBox | None":
        """A form of the model that gives this head before its last activation, if there is one."""
        return None

    def logit_source(self, output: Tensor, head: int, from_logits: bool | None, found: LogitSource) -> LogitSource:
        """How to read a head as a classifier's. `found` is what `logits.find` made of the same output."""
        values = ops.convert_to_numpy(output).reshape(len(output), -1)
        in_range = bool(((values >= -_SLACK) & (values <= 1 + _SLACK)).all())
        whole = from_logits is None and not in_range and (values == np.round(values)).all()
        if values.shape[1] == 1 and (whole or self._caller.types[head].kind in "iu"):
            raise InputError(
                "The black box gives one whole number for each input, such as a class.", _SCORES, _REGRESSION
            )
        if from_logits or not in_range:
            return found
        # Each probability may have been rounded to eight bits.
        if values.shape[1] > 1 and not np.allclose(values.sum(axis=1), 1, atol=0.02 + values.shape[1] / 512):
            return LogitSource("logarithm", warning=_UNNORMALISED.format(_MULTI_LABEL))
        sides = values if values.shape[1] > 1 else np.hstack([values, 1 - values])
        flat = np.mean((sides > 0).sum(axis=1) <= 1) > 0.5 and self.logits_of(head) is None
        return LogitSource("logarithm", warning=_FLAT if flat else "")


class _Caller:
    """Checks what goes to the function and what comes back. Traces keep it, so it must not refer to the model."""

    def __init__(self, function: Callable[[Any], Any], declared: Any, batch_size: int | None) -> None:
        self._function, self._declared, self._batch_size = function, declared, batch_size
        self._shapes: dict[Any, Shapes] = {}  # of the outputs' rows, by those of the inputs' rows
        self.heads: Any = None  # the structure of the outputs
        self.types: list[np.dtype] = []  # theirs, as the function gives them

    def shapes_for(self, inputs: list[Any]) -> Shapes:
        if (key := _row_shapes(inputs)) not in self._shapes:
            raise InputError(
                f"The black box has not yet seen inputs of shape {_listed(key)} each, so its outputs' shape is "
                "unknown. Call its predict on a few of them first."
            )
        return self._shapes[key]

    def answer(self, structure: Any, arrays: Arrays) -> Arrays:
        rows, key = len(arrays[0]), _row_shapes(arrays)
        if not rows:
            return [np.zeros((0, *shape), np.float32) for shape in self.shapes_for(arrays)]
        x = self._as_declared(tree.pack_sequence_as(structure, list(map(_decoded, arrays))))
        size = self._batch_size or rows
        return data.concatenate([self._ask(data.take(x, slice(i, i + size)), key) for i in range(0, rows, size)])

    def _as_declared(self, x: Any) -> Any:
        if self._declared is None:
            return x
        declared, arrays = tree.flatten(self._declared), tree.flatten(x)
        if len(arrays) != len(declared):
            raise InputError(f"The black box takes {len(declared)} input(s), but got {len(arrays)}.")
        if isinstance(x, dict) and not isinstance(self._declared, dict) and len(declared) > 1:
            arrays = [x[tensor.name] for tensor in declared]
        alike = len(set(_row_shapes(declared))) < len(declared)
        if isinstance(self._declared, dict) and not isinstance(x, dict) and alike:
            raise InputError(
                f"The inputs {sorted(self._declared)} have no order, and their shapes do not tell them apart. "
                "Pass a dictionary with these keys."
            )
        # As in Keras, a last axis of size 1 may be added or dropped.
        arrays = [a.reshape((*a.shape, 1)[: len(tensor.shape)]) for a, tensor in zip(arrays, declared, strict=True)]
        return tree.pack_sequence_as(self._declared, list(map(_typed, arrays, declared)))

    def _ask(self, x: Any, key: Any) -> Arrays:
        rows = data.count(x)
        try:
            answer = self._function(x)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"The black box's function failed on {rows} input(s) of shape {_listed(key)} each. It raised "
                f"{type(error).__name__}: {error}"
            ) from error
        answer = self._as_heads(answer, rows)
        heads, structure = tree.flatten(answer), tree.map_structure(lambda _: 0, answer)
        if not heads or any(head.shape[:1] != (rows,) for head in heads):
            raise InputError(
                f"The black box's function must return a row for each input, but for {rows} input(s) it gave shape "
                f"{_listed(head.shape for head in heads)}. It is called with a batch, of any size."
            )
        shapes = list(_row_shapes(heads))
        if self._shapes.setdefault(key, shapes) != shapes or self.heads not in (None, structure):
            raise InputError(
                f"The black box's function gave rows of shape {_listed(self._shapes[key])} at first, and "
                f"{_listed(shapes)} for a batch of {rows}. Its outputs must keep their names and shapes."
            )
        self.heads, self.types = structure, [head.dtype for head in heads]
        with np.errstate(over="ignore"):
            return [head.astype(np.float32) for head in heads]  # a copy, since the function may reuse its buffer

    def _as_heads(self, answer: Any, rows: int) -> Any:
        if isinstance(answer, Mapping):
            kind = OrderedDict if isinstance(answer, OrderedDict) else dict  # Keras sorts the keys of a plain one
            return kind((name, _numbers(head)) for name, head in answer.items())
        if isinstance(answer, tuple) or (isinstance(answer, list) and self._lists_heads(answer, rows)):
            return [_numbers(head) for head in answer]
        return _numbers(answer)

    def _lists_heads(self, answer: list[Any], rows: int) -> bool:
        """A list may hold heads, as Keras's `predict` gives them, or one row for each input."""
        if self.heads is not None:
            return isinstance(self.heads, list)
        shapes = [tuple(getattr(item, "shape", ())) for item in answer]
        return all(shape[:1] == (rows,) and (len(answer) != rows or len(shape) > 1) for shape in shapes)


def _numbers(head: Any) -> np.ndarray:
    try:
        array = np.asarray(head)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"What the black box's function returned does not form an array: {error}") from error
    if array.dtype.kind not in "fiub" and array.dtype.name != "bfloat16":
        raise InputError(f"The black box's function must return numbers, but gave {head!r:.80}. {_SCORES}")
    return array


def _decoded(array: np.ndarray) -> np.ndarray:
    """TensorFlow holds text as bytes. Those of an image file come back by `encode` with the same `errors`."""
    if array.dtype.kind not in "OSU":
        return array
    items = [one.decode(errors="surrogateescape") if isinstance(one, bytes) else one for one in array.ravel().tolist()]
    return np.array(items, object).reshape(array.shape)


def _typed(array: np.ndarray, declared: Any) -> np.ndarray:
    if declared.dtype == "string":
        return array
    rounded = np.rint(array) if "int" in declared.dtype and array.dtype.kind == "f" else array
    return rounded.astype(declared.dtype, copy=False)


def _row_shapes(arrays: list[Any]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(array.shape[1:]) for array in arrays)


def _listed(shapes: Iterable[tuple[int, ...]]) -> str:
    return ", ".join(map(str, shapes))
