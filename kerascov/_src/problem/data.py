"""Rows of data: a `Batch`, and the ways to cut and join nests of arrays."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import tree

from kerascov._src import backend
from kerascov._src.core.errors import InputError, whole_number

_SMALLEST_BATCH, _GPU_BATCHES = 8, 4
_CHUNK_BYTES = 32 << 20
_MOST_ROWS_PER_CHUNK = 4096
UNLIKE_SHAPES = "The batches differ in shape. Pad or resize the inputs to one shape."


class Batch(NamedTuple):
    """Inputs with all that belongs to each, so that no shuffling or sampling can part them."""

    x: Any  # an array, or a list or dict of them, in the types that the model takes
    y: Any  # likewise, or None
    indices: np.ndarray  # where each row stands in the user's data
    free: np.ndarray | None = None  # the values that a threat may change, where that differs from row to row
    weights: Any = None

    @property
    def size(self) -> int:
        return len(self.indices)

    def take(self, rows: Any) -> "Batch":
        return take(self, rows)

    def renumbered(self, first: int = 0) -> "Batch":
        """For checked rows whose randomness is to follow their place here."""
        return self._replace(indices=first + np.arange(self.size))

    def split(self, most: int | None = None) -> Iterator["Batch"]:
        """In parts of `most` rows, or by default of a size that bounds the memory of an attack."""
        most = most or chunk_rows(self.x)
        return (self.take(slice(start, start + most)) for start in range(0, self.size, most))


def is_frame(x: Any) -> bool:
    return "pandas" in sys.modules and isinstance(x, sys.modules["pandas"].DataFrame)


def count(x: Any) -> int:
    return len(tree.flatten(x)[0])


def take(x: Any, rows: Any) -> Any:
    """Rows of every array in a structure; None stays None."""
    return tree.map_structure(lambda a: None if a is None else a.iloc[rows] if is_frame(a) else a[rows], x)


def has_gaps(x: Any) -> bool:
    """Whether any input has an empty cell."""
    return any(array.dtype.kind == "f" and np.isnan(array).any() for array in tree.flatten(x) if array is not None)


def few(x: Any) -> Any:
    """Enough inputs to learn what a model does: eight, or two if they are as large as photographs."""
    return take(x, slice(2 if _cpu_batch_size(x) == _SMALLEST_BATCH else 8))


def put(x: Any, rows: Any, part: Any) -> None:
    """The inverse of `take`, in place."""
    for array, values in zip(tree.flatten(x), tree.flatten(part), strict=True):
        array[rows] = values


def concatenate(parts: Sequence[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    return tree.map_structure(lambda *arrays: None if arrays[0] is None else np.concatenate(arrays), *parts)


def is_stream(x: Any) -> bool:
    """Whether x yields batches, rather than being arrays."""
    return isinstance(x, Iterable | keras.utils.PyDataset) and not (
        isinstance(x, dict | list | tuple | str | bytes) or hasattr(x, "shape")
    )


def is_one_shot(x: Any) -> bool:
    """A PyDataset may be an endless iterator too, as `ImageDataGenerator.flow` is, but `fit` reads it by index."""
    return isinstance(x, Iterator) and not isinstance(x, keras.utils.PyDataset)


def length(x: Any) -> int | None:
    """The number of inputs, where that is known without reading them."""
    shape: Any = () if is_stream(x) else getattr(next(iter(tree.flatten(x)), None), "shape", ())
    return shape[0] if len(shape) else None


def unpack(data: Any) -> tuple[Any, Any]:
    """(x, y) from a tuple in the style of `validation_data`, or from x alone. Sample weights are dropped."""
    if isinstance(data, tuple) and 1 <= len(data) <= 3:
        return data[0], data[1] if len(data) > 1 else None
    return data, None


def check_repeatable(name: str, data: Any) -> None:
    if is_one_shot(unpack(data)[0]):
        raise InputError(
            f"{name} is a generator, which can be read only once, and it is needed several times. "
            "Pass arrays, a tf.data.Dataset or a keras.utils.PyDataset."
        )


def default_batch_size(x: Any) -> int:
    """Larger where a GPU has to be kept busy. A batch that does not fit there is halved."""
    return _cpu_batch_size(x) * (_GPU_BATCHES if backend.accelerators() else 1)


def _cpu_batch_size(x: Any) -> int:
    """About 200,000 input values a batch: 256 MNIST digits, 64 CIFAR images, 8 photographs."""
    values = sum(int(np.prod(array.shape[1:])) for array in tree.flatten(x))
    return int(np.clip(2 ** int(np.log2(max(220_000 / max(values, 1), 1))), _SMALLEST_BATCH, 256))


def check_batch_size(batch_size: int | None, x: Any) -> int:
    return default_batch_size(x) if batch_size is None else whole_number("batch_size", batch_size)


def chunk_rows(sample: Any) -> int:
    row_bytes = sum(4 * int(np.prod(array.shape[1:])) for array in tree.flatten(sample))
    return int(np.clip(_CHUNK_BYTES // max(row_bytes, 1), 64, _MOST_ROWS_PER_CHUNK))


def as_arrays(x: Any, inputs: int = 0) -> Any:
    """Arrays, frames, tensors or nested lists as NumPy. `inputs` is how many the model takes, if known."""
    if x is None:
        return None
    if isinstance(x, dict):
        return {name: as_arrays(part) for name, part in x.items()}
    if isinstance(x, list | tuple) and x and all(isinstance(p, dict) or getattr(p, "shape", ()) for p in x):
        list_of_rows = inputs == 1 and len(x) > 1 and len({getattr(p, "shape", None) for p in x}) == 1
        if not list_of_rows:
            return [as_arrays(part) for part in x]
    try:
        array = np.asarray(x.toarray() if hasattr(x, "toarray") else x)
    except (TypeError, ValueError) as error:
        raise InputError(f"The data does not form an array; give all inputs one shape. ({error})") from error
    if array.dtype == object and hasattr(x, "isna"):  # pandas has several marks for an empty cell
        array = np.where(x.isna(), np.nan, array)
    if array.ndim == 0:
        raise InputError(f"Expected data with one row per input, or a batched dataset; got one {type(x).__name__}.")
    return array
