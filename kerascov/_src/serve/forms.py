"""The names, shapes and types under which a model is served."""

from typing import Any, NamedTuple

import numpy as np
from keras import tree

from kerascov._src.core.errors import InputError
from kerascov._src.problem.checks import declared_inputs, declared_structure, input_names
from kerascov._src.serve.layers.guarded import Guarded, blank, example_of, served_type

BYTES_INPUT = "image_bytes"
SENDABLE_TYPES = ("bool", "string", "float32", "float64", *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)))
_OPEN_SIDE = 64
_TYPES = {"DT_FLOAT": "float32", "DT_DOUBLE": "float64", "DT_HALF": "float16"}


class Form(NamedTuple):
    dtype: str
    shape: tuple[int | None, ...] | None  # with the batch axis; None if even the rank is open

    def __str__(self) -> str:
        return f"{self.dtype} {'of any shape' if self.shape is None else self.shape}"


def form_of(dtype: str, sizes: list[int], unknown_rank: bool) -> Form:
    """From an entry of a signature, whose type is named as in "DT_FLOAT"."""
    shape = tuple(None if size < 0 else size for size in sizes)
    return Form(_TYPES.get(dtype, dtype.removeprefix("DT_").lower()), None if unknown_rank else shape)


def form_of_batch(array: np.ndarray) -> Form:
    return Form("string" if array.dtype.hasobject else array.dtype.name, (None, *array.shape[1:]))


def as_served(inputs: dict[str, np.ndarray], forms: dict[str, Form]) -> dict[str, np.ndarray]:
    """In the types of a signature, since a server casts nothing."""
    return {name: a if a.dtype.hasobject else a.astype(forms[name].dtype) for name, a in inputs.items()}


class Inputs(NamedTuple):
    structure: Any
    forms: dict[str, Form]  # in the order of the flattened structure

    def made_up(self, model: Any, rows: int) -> Any:
        sides = ([side or _OPEN_SIDE for side in (form.shape or ())[1:]] for form in self.forms.values())
        texts = [" ".join(map(str, [form.dtype, *s])) for form, s in zip(self.forms.values(), sides, strict=True)]
        return blank(model, tree.pack_sequence_as(self.structure, texts), rows)


def inputs_of(model: Any, sample: Any = None) -> Inputs:
    """Named as `model.export` names them."""
    if isinstance(model, Guarded):
        return inputs_of(model.model, example_of(model))
    if declared := declared_inputs(model):
        structure = tree.map_structure(lambda _: 0, declared_structure(model))
        return Inputs(structure, {t.name: Form(served_type(t.dtype), (None, *t.shape[1:])) for t in declared})
    if sample is None:
        raise InputError("A subclassed model does not say what it takes. Pass a few inputs as sample=x[:8].")
    arrays = tree.flatten(sample)
    names = ["args_0" + (f"_{position}" if position else "") for position in range(len(arrays))]
    return Inputs(tree.map_structure(lambda _: 0, sample), dict(zip(names, map(form_of_batch, arrays), strict=True)))


def named_inputs(model: Any, x: Any) -> dict[str, np.ndarray]:
    """A batch as a signature takes it."""
    inputs = inputs_of(model, x)
    given = dict(
        zip(input_names(model.model if isinstance(model, Guarded) else model, x), tree.flatten(x), strict=True)
    )
    arrays = [given[name] for name in inputs.forms] if set(given) == set(inputs.forms) else tree.flatten(x)
    return {
        name: array.reshape((*array.shape, 1)[: len(form.shape or array.shape)])
        for (name, form), array in zip(inputs.forms.items(), arrays, strict=True)
    }


def as_declared(model: Any, x: Any) -> Any:
    """A batch in the structure and ranks of the model's inputs, such as (n, 1) for a column of n."""
    return tree.pack_sequence_as(inputs_of(model, x).structure, list(named_inputs(model, x).values()))


def named_outputs(outputs: Any, guarded: bool) -> dict[str, Any]:
    """As a signature returns them. A guard's several predictions become "prediction_label" and so on."""
    if guarded:
        heads = tree.flatten_with_path(outputs["prediction"])
        predictions = {"_".join(map(str, ["prediction", *path])): head for path, head in heads}
        return predictions | {name: outputs[name] for name in ("accepted", "reason", "score")}
    if isinstance(outputs, dict):
        return dict(outputs)
    return {f"output_{position}": output for position, output in enumerate(tree.flatten(outputs))}
