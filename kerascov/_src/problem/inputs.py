"""Which of a model's inputs are perturbed, and how those become one array of values."""

import abc
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops, tree

from kerascov._src.core.errors import InputError, Remedy
from kerascov._src.problem import frames
from kerascov._src.problem.checks import declared_inputs, input_names, position
from kerascov._src.problem.data import UNLIKE_SHAPES

#: Stands among the values for an empty cell, since NaN would spoil every distance. The model gets its NaN back.
GAP = np.float32(-1.2345678e-30)
EMPTY, WIDE = "empty cells", "numbers that float32 cannot hold"


class Layout(abc.ABC):
    """Divides a batch into the float32 `values` that may be perturbed and a list of the other inputs.

    Attributes:
        chosen: The positions in a flattened batch of the inputs that are the values. None are, if those are a code.
        shape: Of one input's values.
        integer_type: That of the perturbed inputs, whose values are then whole numbers; else None.
        unused: True for values that the model does not see, if there are any.
        met: Which of `EMPTY` and `WIDE` the data has shown so far, which traces then have to restore.
    """

    chosen: Sequence[int] = ()
    shape: tuple[int, ...]
    key: tuple[Any, ...]
    integer_type: str | None = None
    unused: np.ndarray | None = None

    def __init__(self, model: Any, sample: Any) -> None:
        arrays, self.names = tree.flatten(sample), input_names(model, sample)
        self.met: set[str] = set()
        self.template = tree.map_structure(lambda _: 0, sample)
        self.shapes, self.types = [array.shape[1:] for array in arrays], [array.dtype for array in arrays]

    @abc.abstractmethod
    def split(self, x: Any) -> tuple[Any, list[Any]]:
        """For arrays or tensors."""

    @abc.abstractmethod
    def join(self, values: Any, other_inputs: list[Any]) -> Any:
        """The inverse of `split`."""

    @property
    def has_gaps(self) -> bool:
        return EMPTY in self.met

    def models_own(self, other_inputs: list[Any]) -> list[Any]:
        """Without what `split` adds at the end for `join` alone."""
        return other_inputs[: len(self.shapes) - len(self.chosen)]

    def _with_gaps_marked(self, values: Any) -> Any:
        if not isinstance(values, np.ndarray):
            return ops.where(ops.isnan(values), GAP, values) if self.has_gaps else values
        with np.errstate(all="ignore"):
            if not np.isnan(values.sum()):
                return values
        self.met.add(EMPTY)
        return np.where(np.isnan(values), GAP, values)

    def _with_gaps_restored(self, values: Any) -> Any:
        maths: Any = np if isinstance(values, np.ndarray) else ops
        return maths.where(values == GAP, np.float32("nan"), values) if self.has_gaps else values

    def canonical(self, values: np.ndarray, other_inputs: list[np.ndarray]) -> np.ndarray:
        """Equal wherever the values stand for one and the same input."""
        return values

    def delta(self, values: np.ndarray, clean: np.ndarray) -> np.ndarray:
        """The change that distances are measured on."""
        return values - clean

    def changes(self, x: Any, x0: Any) -> list[list[tuple[str, str, str]]] | None:
        """For each input, what differs as (its name, before, after). None if its values speak for themselves."""
        return None

    def cells(self, x: Any) -> list[list[tuple[str, Any]]] | None:
        """For each input, its columns as (name, value). None if it is no record."""
        return None

    def as_integers(self, x: Any) -> Any:
        """Joined tensors, with the perturbed ones in their own type."""
        arrays = tree.flatten(x)
        for i in self.chosen:
            is_whole = "int" in type_of(arrays[i])
            arrays[i] = ops.cast(
                arrays[i] if is_whole else ops.round(ops.cast(arrays[i], "float32")), self.integer_type
            )
        return tree.pack_sequence_as(x, arrays)

    def not_continuous(self, name: str) -> InputError:
        others = [other for other in self.names if other != name]
        choose = f" Or choose another input among {others}, with kc.Classifier(model, inputs=...)." if others else ""
        return InputError(
            f"No gradient reaches the input {name!r}: it holds ids or strings, so it cannot be perturbed by a small "
            "step.",
            Remedy(
                "Use kc.threats.Text for text, kc.threats.Table for columns of categories, or "
                "kc.fuzzing.MutationFuzzer with changes of your own. Or test the layers after the lookup, on the "
                f"embeddings.{choose}",
                "Use --threat text for text, or --threat table for columns of categories.",
            ),
        )


class InputLayout(Layout):
    """The values are the numbers of the chosen inputs.

    Args:
        wanted: As `inputs=` of `Classifier`.
        perturbed: If false, nothing will be perturbed, so any inputs do and need no naming.
    """

    def __init__(self, model: Any, sample: Any, wanted: Any, perturbed: bool) -> None:
        super().__init__(model, sample)
        declared = {tensor.name: str(tensor.dtype) for tensor in declared_inputs(model)}
        self._perturbed = perturbed
        self.chosen = self._choose(wanted, list(declared)) if perturbed else [0]
        shapes = [self.shapes[i] for i in self.chosen]
        self.shape = shapes[0] if len(shapes) == 1 else (sum(map(math.prod, shapes)),)
        self.integer_type = self._integer_type(declared) if perturbed else None
        self.key = perturbed, tuple(self.chosen), repr(self.template), self.integer_type, *self.shapes

    def split(self, x: Any) -> tuple[np.ndarray, list[np.ndarray]]:
        arrays = tree.flatten(x)
        if isinstance(arrays[0], np.ndarray) and [array.shape[1:] for array in arrays] != self.shapes:
            raise InputError(UNLIKE_SHAPES)
        values = as_values([arrays[i] for i in self.chosen])
        others = [array for i, array in enumerate(arrays) if i not in self.chosen]
        if not self._perturbed:
            return values, others
        if isinstance(values, np.ndarray):
            narrow = values.astype(np.float32, copy=False)
            if narrow is not values and not np.array_equal(narrow.astype(values.dtype), values, equal_nan=True):
                self.met.add(WIDE)
        else:
            narrow = ops.cast(values, "float32")
        return self._with_gaps_marked(narrow), [*others, values] if WIDE in self.met else others

    def join(self, values: Any, other_inputs: list[Any]) -> Any:
        values, on_host = self._with_gaps_restored(values), isinstance(values, np.ndarray)
        if len(other_inputs) > len(self.models_own(other_inputs)):
            values = stepped(other_inputs[-1], values)
        elif self.integer_type and on_host:
            values = np.rint(values)
        parts, start = {self.chosen[0]: values}, 0
        if len(self.chosen) > 1:
            reshape = np.reshape if on_host else ops.reshape
            for i in self.chosen:
                stop = start + math.prod(self.shapes[i])
                parts[i], start = reshape(values[:, start:stop], (-1, *self.shapes[i])), stop
        if self.integer_type and on_host:
            parts = {i: part.astype(self.types[i]) for i, part in parts.items()}
        others = iter(other_inputs)
        arrays = [parts[i] if i in parts else next(others) for i in range(len(self.shapes))]
        return tree.pack_sequence_as(self.template, arrays)

    def _choose(self, wanted: Any, declared: list[str]) -> list[int]:
        several = wanted if isinstance(wanted, list | tuple) and wanted else [wanted]
        if sorted(declared) == sorted(self.names):  # a position counts in the model's order, not in a dict's
            several = [declared[position("inputs", one, declared)] for one in several]
        return list(dict.fromkeys(position("inputs", one, self.names) for one in several))

    def _integer_type(self, declared: dict[str, str]) -> str | None:
        if len(declared) == 1:
            declared = dict.fromkeys(self.names, *declared.values())
        types = {self.names[i]: declared.get(self.names[i], self.types[i].name) for i in self.chosen}
        for name, kind in types.items():
            if "float" not in kind and "int" not in kind:
                raise self.not_continuous(name)
        if len({kind if "int" in kind else "float" for kind in types.values()}) > 1:
            raise InputError(
                f"Inputs that are perturbed together must have one type, but these have {types}. Attack them in turn, "
                f"as in kc.Classifier(model, inputs={next(iter(types))!r})."
            )
        return next((kind for kind in types.values() if "int" in kind), None)


class Encoding:
    """How the user's data becomes the model's inputs, and those a threat's values. Tables and texts have their own."""

    def layout(self, model: Any, sample: Any, wanted: Any) -> Layout:
        """`wanted` is as `inputs=` of `Classifier`."""
        return InputLayout(model, sample, wanted, perturbed=True)

    def arranged(self, model: Any, x: Any) -> Any:
        """The user's data in the form that the model takes."""
        return frames.for_model(model, x)

    def presented(self, model: Any, x: Any, source: Any, rows: Any) -> Any:
        """Inputs that descend from these rows of the user's data `source`, in that data's form."""
        return x


def type_of(array: Any) -> str:
    return str(getattr(array.dtype, "name", array.dtype))


def stepped(old: Any, value: Any) -> Any:
    """A float32 value in the type of the number that it moved from, which stays exact where it did not move."""
    cast = np.asarray if isinstance(old, np.ndarray) else ops.cast
    step = cast(value, "float32") - cast(old, "float32")
    if "int" in type_of(old):
        step = np.rint(step) if isinstance(old, np.ndarray) else ops.round(step)
    return old + cast(step, type_of(old))


def as_values(chosen: list[Any]) -> Any:
    """One array as it is, or several flattened and side by side."""
    maths = np if isinstance(chosen[0], np.ndarray) else ops
    if len(chosen) == 1:
        return chosen[0]
    return maths.hstack([maths.reshape(a, (-1, math.prod(a.shape[1:]))) for a in chosen])
