"""Whatever `fit` accepts, as a stream of checked NumPy batches."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import tree

from kerascov._src import backend
from kerascov._src.core.errors import First, InputError, whole_number
from kerascov._src.problem import views
from kerascov._src.problem.checks import conform, declared_inputs, keras_model, unwrapped, without_extra_columns
from kerascov._src.problem.frames import check_row_order, is_frame

_MOST_STEPS_OF_UNKNOWN_LENGTH = 10_000
_SMALLEST_BATCH, _GPU_BATCHES = 8, 4
_CHUNK_BYTES = 32 << 20
_MOST_ROWS_PER_CHUNK = 4096
_SAMPLED_VALUES = 250_000_000
_LIMIT_STEPS = "Limit its steps with dataset.take(steps) or itertools.islice(batches, steps)."


class Batch(NamedTuple):
    x: Any  # an array, or a list or dict of them
    y: Any  # likewise, or None
    first: First  # where its rows stand in the whole data

    @property
    def size(self) -> int:
        return count(self.x)

    @property
    def indices(self) -> np.ndarray:
        return self.first if np.ndim(self.first) else self.first + np.arange(self.size)

    def rows(self, rows: slice) -> "Batch":
        first = self.first[rows] if np.ndim(self.first) else self.first + (rows.start or 0)
        return Batch(take(self.x, rows), take(self.y, rows), first)


def count(x: Any) -> int:
    return len(tree.flatten(x)[0])


def take(x: Any, rows: Any) -> Any:
    """Rows of every array in a structure; None stays None."""
    return None if x is None else tree.map_structure(lambda a: a.iloc[rows] if is_frame(a) else a[rows], x)


def few(x: Any) -> Any:
    """Enough inputs to learn what a model does: eight, or two if they are as large as photographs."""
    return take(x, slice(2 if _cpu_batch_size(x) == _SMALLEST_BATCH else 8))


def put(x: Any, rows: Any, part: Any) -> None:
    """The inverse of `take`, in place."""
    for array, values in zip(tree.flatten(x), tree.flatten(part), strict=True):
        array[rows] = values


def concatenate(parts: Sequence[Any]) -> Any:
    if len(parts) == 1 or parts[0] is None:
        return parts[0]
    return tree.map_structure(lambda *arrays: np.concatenate(arrays), *parts)


def is_stream(x: Any) -> bool:
    """Whether x yields batches, rather than being arrays."""
    return isinstance(x, Iterable | keras.utils.PyDataset) and not (
        isinstance(x, dict | list | tuple | str | bytes) or hasattr(x, "shape")
    )


def is_one_shot(x: Any) -> bool:
    """A PyDataset may be an endless iterator too, as `ImageDataGenerator.flow` is, but `fit` reads it by index."""
    return isinstance(x, Iterator) and not isinstance(x, keras.utils.PyDataset)


def length(x: Any, model: Any = None) -> int | None:
    """The number of inputs, where that is known without reading them. A model tells a list of rows from its inputs."""
    if isinstance(x, list) and model is not None:
        x = as_arrays(x, len(declared_inputs(keras_model(model))))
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


def batches(model: Any, x: Any, y: Any = None, batch_size: int | None = None) -> Iterator[Batch]:
    """One pass over the data, regrouped into batches of `batch_size`, or of a size that suits the inputs.

    Arrays may be views of the caller's own: never write to them. Empty data is an error.
    """
    return _regrouped(model, x, y, lambda sample: check_batch_size(batch_size, sample))


def chunks(model: Any, x: Any, y: Any = None) -> Iterator[Batch]:
    """Like `batches`, in pieces of bounded memory that are large enough to refill batches from."""
    return _regrouped(model, x, y, _chunk_rows)


def shuffled_chunks(model: Any, x: Any, y: Any = None) -> Iterator[Batch]:
    """`chunks` in a fixed random order: of all rows for arrays, and within each chunk for a stream."""
    rng, inner = np.random.default_rng(0), keras_model(model)
    if not is_stream(x):
        x, y = next(pieces(model, x, y))
        x = without_extra_columns(inner, x)
    if is_stream(x) or not count(x):
        for chunk in chunks(model, x, y):
            order = rng.permutation(chunk.size)
            yield Batch(take(chunk.x, order), take(chunk.y, order), chunk.indices[order])
        return
    order, size = rng.permutation(count(x)), _chunk_rows(x)
    for rows in np.split(order, range(size, len(order), size)):
        yield Batch(conform(inner, take(x, rows), rows), take(y, rows), rows)


def _chunk_rows(sample: Any) -> int:
    row_bytes = sum(4 * int(np.prod(array.shape[1:])) for array in tree.flatten(sample))
    return int(np.clip(_CHUNK_BYTES // max(row_bytes, 1), 64, _MOST_ROWS_PER_CHUNK))


def split(batches: Iterable[Batch], most: int) -> Iterator[Batch]:
    for batch in batches:
        for start in range(0, batch.size, most):
            yield batch.rows(slice(start, start + most))


def whole(model: Any, x: Any, y: Any = None) -> Batch:
    """All of the data in memory, from one pass."""
    parts = list(_regrouped(model, x, y, lambda sample: sys.maxsize))
    if len(parts) > 1:
        raise InputError("The batches differ in shape. Pad or resize the inputs to one shape.")
    return parts[0]


def sample(model: Any, x: Any, y: Any, most: int, seed: int, most_values: int = _SAMPLED_VALUES) -> tuple[Batch, int]:
    """(a random `most` rows, or fewer if they have over `most_values`, in random order; the number of all rows)."""
    rng, lots = np.random.default_rng(seed), np.zeros(0)
    parts: list[Any] = []

    def luckiest() -> tuple[Any, np.ndarray]:
        kept = np.argsort(lots)[:most]
        return [take(concatenate(column), kept) for column in zip(*parts, strict=True)], lots[kept]

    for chunk in chunks(model, x, y):
        if parts and _row_shapes(chunk.x) != _row_shapes(parts[0][0]):
            raise InputError("The batches differ in shape. Pad or resize the inputs to one shape.")
        most = min(most, most_values // sum(array[:1].size for array in tree.flatten(chunk.x)))
        parts.append((chunk.x, chunk.y, chunk.indices))
        lots = np.concatenate([lots, rng.random(chunk.size)])
        if len(lots) > 1.5 * most:
            rows, lots = luckiest()
            parts = [rows]
    inputs, labels, indices = luckiest()[0]
    return Batch(inputs, labels, indices), chunk.first + chunk.size


def head(x: Any, y: Any, n: int, model: Any = None) -> tuple[Any, Any]:
    """The first n rows of (x, y), or all if there are fewer, before there is a model to check them against."""
    read, rows = [], 0
    for piece in pieces(model, x, y):
        read.append(piece)
        rows += count(piece[0])
        if rows >= n:
            break
    if not rows:
        raise InputError("The data is empty: there are no inputs.")
    inputs, labels = (take(concatenate(parts), slice(n)) for parts in zip(*read, strict=True))
    return inputs, labels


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
    if array.ndim == 0:
        raise InputError(f"Expected data with one row per input, or a batched dataset; got one {type(x).__name__}.")
    return array


def _regrouped(spec: Any, x: Any, y: Any, size_for: Any) -> Iterator[Batch]:
    first = held = 0
    model = keras_model(spec)
    waiting: list[tuple[Any, Any]] = []
    hint = " If the dataset is unbatched, call .batch(32) on it." if is_stream(x) else ""

    def release() -> Batch:
        nonlocal first, held
        inputs, labels = (concatenate(parts) for parts in zip(*waiting, strict=True))
        batch = Batch(conform(model, inputs, first, hint), labels, first)
        first, held = first + held, 0
        waiting.clear()
        return batch

    for inputs, labels in pieces(spec, x, y):
        inputs = without_extra_columns(model, inputs)
        rows, size, start = count(inputs), size_for(inputs), 0
        if rows and not first and not waiting and hint:
            conform(model, inputs, 0, hint)
        if waiting and _row_shapes(waiting[0]) != _row_shapes((inputs, labels)):
            yield release()
        while start < rows:
            part = slice(start, min(rows, start + size - held))
            waiting.append((take(inputs, part), take(labels, part)))
            held, start = held + part.stop - start, part.stop
            if held == size:
                yield release()
    if waiting:
        yield release()
    if not first:
        used = " A generator can be read only once; make a new one." if is_one_shot(x) else ""
        raise InputError(f"The data is empty: there are no inputs.{used}")


def _row_shapes(piece: Any) -> list[Any]:
    return [None if array is None else array.shape[1:] for array in tree.flatten(piece)]


def pieces(model: Any, x: Any, y: Any) -> Iterator[tuple[Any, Any]]:
    """(x, y) as the source gives them, not yet checked against the model, which may be unbuilt."""
    inputs = len(declared_inputs(unwrapped(model)))
    if x is None:
        raise InputError("No data was given. Pass arrays or a dataset.")
    if not is_stream(x):
        if y is None and inputs == 1 and isinstance(x, tuple):
            x, y = unpack(x)
        check_row_order(x, y)
        yield _aligned(as_arrays(views.arranged(model, x), inputs), as_arrays(y))
        return
    if y is not None:
        raise InputError("A dataset carries its own labels: leave y out, and pass later arguments by name.")
    for item in items(x):
        pair = unpack(tuple(item) if isinstance(item, list) and inputs == 1 else item)
        if any(np.ndim(leaf) == 0 for leaf in tree.flatten(pair) if hasattr(leaf, "shape")):
            raise InputError("The dataset is unbatched: it yields single samples. Call .batch(32) on it.")
        x = as_arrays(views.arranged(model, pair[0]), inputs)
        yield _aligned(x, as_arrays(pair[1]), " Is the dataset unbatched?")


def _aligned(x: Any, y: Any, hint: str = "") -> tuple[Any, Any]:
    lengths = [len(array) for array in tree.flatten((x, y)) if array is not None]
    if len(set(lengths)) > 1:
        raise InputError(f"Inputs and labels must have equal lengths; got {lengths}.{hint}")
    return x, y


def items(source: Any) -> Iterator[Any]:
    """One pass over a stream's batches, as it gives them."""
    if isinstance(source, keras.utils.PyDataset):
        if source.num_batches is None:
            raise InputError(f"The PyDataset is endless. {_LIMIT_STEPS}")
        yield from (source[step] for step in range(source.num_batches))
        return
    bounded = isinstance(source, itertools.islice) or hasattr(source, "__len__")
    if hasattr(source, "cardinality"):
        length = int(source.cardinality())
        if length == -1:
            raise InputError(f"The dataset is endless. {_LIMIT_STEPS}")
        bounded = length >= 0 or "Take" in type(source).__name__
    for step, item in enumerate(source):
        if step == _MOST_STEPS_OF_UNKNOWN_LENGTH and not bounded:
            raise InputError(f"The data has given {step:,} batches and may be endless. {_LIMIT_STEPS}")
        yield item
