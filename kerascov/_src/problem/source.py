"""Whatever `fit` accepts, as a stream of checked NumPy batches."""

import copy
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import tree

from kerascov._src.backend.layers import in_files_order, shuffles
from kerascov._src.core.errors import InputError
from kerascov._src.core.statistics import in_turns, sampler
from kerascov._src.problem import data, frames
from kerascov._src.problem.checks import conform, declared_inputs, keras_model, unwrapped, without_extra_columns
from kerascov._src.problem.data import Batch, as_arrays
from kerascov._src.problem.inputs import Encoding

_MOST_STEPS_OF_UNKNOWN_LENGTH = 10_000
_SAMPLED_VALUES = 250_000_000
_LIMIT_STEPS = "Limit its steps with dataset.take(steps) or itertools.islice(batches, steps)."


class Source:
    """The user's data, read in the form that a model takes. Arrays may be views of the caller's: never write to them.

    Args:
        encoding: That of a threat which knows the data's columns.
        weights: Sample weights for arrays, or True to keep those that a dataset yields.

    Attributes:
        files: The file of each row, if the data names them. It is then read in their order.
        class_names: The names of the classes, if the data has them.
    """

    def __init__(self, model: Any, x: Any, y: Any = None, encoding: Encoding | None = None, weights: Any = None):
        if x is None:
            raise InputError("No data was given. Pass arrays or a dataset.")
        self.model, self._encoding, self._weights = unwrapped(model), encoding or Encoding(), weights
        self._inputs, self.is_stream = len(declared_inputs(self.model)), data.is_stream(x)
        if self.is_stream and y is not None:
            raise InputError("A dataset carries its own labels: leave y out, and pass later arguments by name.")
        if y is None and self._inputs == 1 and isinstance(x, tuple):
            x, y = data.unpack(x)
        self.x, self.y, self.files, self.class_names = x, y, None, None
        if self.is_stream:
            self.x, self.files, self.class_names = _named(x)
        self._begun: Iterator[Batch] | None = None

    @functools.cached_property
    def length(self) -> int | None:
        """The number of inputs, where that is known without reading them."""
        if self.files is not None:
            return len(self.files)
        return data.length(as_arrays(self.x, self._inputs) if isinstance(self.x, list) else self.x)

    @functools.cached_property
    def first(self) -> Batch:
        """The first chunk. The next pass goes on from it, so that looking costs a generator nothing."""
        chunks = self.chunks()
        first = next(chunks)
        self._begun = itertools.chain([first], chunks)
        return first

    def chunks(self) -> Iterator[Batch]:
        """One pass, in pieces of bounded memory that are large enough to refill batches from."""
        begun, self._begun = self._begun, None
        return begun or self._regrouped(data.chunk_rows)

    def batches(self, size: int | None = None) -> Iterator[Batch]:
        """One pass in batches of this size, or of one that suits the inputs."""
        return self._regrouped(lambda x: data.check_batch_size(size, x))

    def shuffled(self) -> Iterator[Batch]:
        """`chunks` in a fixed random order: of all rows for arrays, and within each chunk for a stream."""
        rng = sampler(0)
        if self.is_stream or not (every := next(self.pieces())).size:
            return (chunk.take(rng.permutation(chunk.size)) for chunk in self.chunks())
        order, size = rng.permutation(every.size), data.chunk_rows(every.x)
        return (self._conformed(every.take(rows)) for rows in np.split(order, range(size, len(order), size)))

    def whole(self) -> Batch:
        """All of the data in memory, from one pass."""
        parts = list(self.chunks() if self.is_stream else self._regrouped(lambda _: sys.maxsize))
        if any(_row_shapes(part) != _row_shapes(parts[0]) for part in parts):
            raise InputError(data.UNLIKE_SHAPES)
        return data.concatenate(parts)

    def sample(
        self, most: int, seed: int, most_values: int = _SAMPLED_VALUES, classes: Callable[[Batch], Any] | None = None
    ) -> tuple[Batch, np.ndarray]:
        """(a random `most` rows, or fewer if they have over `most_values`, in random order; the rows of each class).

        With `classes`, they take turns, so that any start of the sample has a rare class whole or an equal share of it.
        """
        rng, lots, groups = sampler(seed), np.zeros(0), np.zeros(0, int)
        parts: list[Batch] = []
        totals = np.zeros(1, int)

        def firsts() -> np.ndarray:
            order = np.argsort(lots)
            return order[in_turns(groups[order])][:most]

        for chunk in self.chunks():
            if parts and _row_shapes(chunk) != _row_shapes(parts[0]):
                raise InputError(data.UNLIKE_SHAPES)
            most = min(most, most_values // sum(array[:1].size for array in tree.flatten(chunk.x)))
            own = classes(chunk) if classes else np.zeros(chunk.size, int)
            counts = np.bincount(own, minlength=len(totals))
            totals = counts + np.pad(totals, (0, len(counts) - len(totals)))
            parts.append(chunk)
            lots, groups = np.r_[lots, rng.random(chunk.size)], np.r_[groups, own]
            if len(lots) > 1.5 * most:
                kept = firsts()
                parts, lots, groups = [data.concatenate(parts).take(kept)], lots[kept], groups[kept]
        return data.concatenate(parts).take(firsts()), totals

    def head(self, rows: int) -> Batch:
        """The first rows, or all if there are fewer, before there is a model to check them against."""
        read = []
        for piece in self.pieces():
            read.append(piece)
            if piece.size and piece.indices[-1] + 1 >= rows:
                break
        if not any(piece.size for piece in read):
            raise InputError("The data is empty: there are no inputs.")
        return data.concatenate(read).take(slice(rows))

    def pieces(self) -> Iterator[Batch]:
        """As the data gives them, not yet checked against the model, which may be unbuilt."""
        first, earlier = 0, None
        for x, y, weights in map(self._parts, items(self.x)) if self.is_stream else [(self.x, self.y, self._weights)]:
            x, earlier = frames.in_order_for(self.model, earlier, x), x if earlier is None else earlier
            frames.check_row_order(x, y)
            frames.check_row_order(x, weights, "sample_weight")
            x = without_extra_columns(self.model, as_arrays(self._encoding.arranged(self.model, x), self._inputs))
            y, weights = as_arrays(y), as_arrays(weights)
            lengths = [len(array) for array in tree.flatten((x, y, weights)) if array is not None]
            if len(set(lengths)) > 1:
                hint = " Is the dataset unbatched?" if self.is_stream else ""
                raise InputError(f"Inputs and labels must have equal lengths; got {lengths}.{hint}")
            yield Batch(x, y, first + np.arange(lengths[0]), weights=weights)
            first += lengths[0]

    def presented(self, x: Any, rows: Any) -> Any:
        """Inputs that descend from these rows, in the form that the user gave the data in."""
        return None if x is None else self._encoding.presented(self.model, x, self.x, rows)

    def files_at(self, rows: Any) -> np.ndarray | None:
        return None if self.files is None else self.files[rows]

    def check_joinable(self, name: str) -> None:
        """Refuse to match the rows of the argument `name` by position with data whose order may change."""
        if not self.is_stream or self.files is not None or data.is_one_shot(self.x):
            return
        if not shuffles(self.x) and getattr(self.x, "shuffle", None) is not True:
            once, again = (tree.flatten(next(self.pieces())[:2]) for _ in range(2))
            if all(a is None or _equal(a, b) for a, b in zip(once, again, strict=True)):
                return
        raise InputError(
            f"{name} is matched with the data by position, but this dataset is not read the same way twice. Make it "
            "with shuffle=False and without random changes, or pass arrays."
        )

    def _parts(self, item: Any) -> tuple[Any, Any, Any]:
        item = tuple(item) if isinstance(item, list) and self._inputs == 1 else item
        x, y = data.unpack(item)
        if any(np.ndim(leaf) == 0 for leaf in tree.flatten((x, y)) if hasattr(leaf, "shape")):
            raise InputError("The dataset is unbatched: it yields single samples. Call .batch(32) on it.")
        return x, y, item[2] if self._weights and isinstance(item, tuple) and len(item) == 3 else None

    def _conformed(self, batch: Batch) -> Batch:
        return batch._replace(x=conform(keras_model(self.model), batch.x, batch.indices, self.is_stream))

    def _regrouped(self, size_for: Callable[[Any], int]) -> Iterator[Batch]:
        keras_model(self.model)
        waiting: list[Batch] = []
        held = seen = 0
        for piece in self.pieces():
            size, start = size_for(piece.x), 0
            if piece.size and not seen and self.is_stream:  # once joined, single samples could pass for a batch
                self._conformed(piece)
            if waiting and _row_shapes(waiting[0]) != _row_shapes(piece):
                yield self._conformed(data.concatenate(waiting))
                waiting, held = [], 0
            while start < piece.size:
                waiting.append(piece.take(slice(start, start + size - held)))
                held, start = held + waiting[-1].size, start + waiting[-1].size
                if held == size:
                    yield self._conformed(data.concatenate(waiting))
                    waiting, held = [], 0
            seen += piece.size
        if waiting:
            yield self._conformed(data.concatenate(waiting))
        if not seen:
            used = " A generator can be read only once; make a new one." if data.is_one_shot(self.x) else ""
            raise InputError(f"The data is empty: there are no inputs.{used}")


def _named(stream: Any) -> tuple[Any, np.ndarray | None, list[str] | None]:
    """(the stream, its files, its classes) for what Keras's folder loaders make. No other's order is known."""
    files, classes = None, getattr(stream, "class_names", getattr(stream, "class_indices", None))
    if type(stream).__module__.startswith("keras.") and hasattr(stream, "filepaths"):  # from an ImageDataGenerator
        stream = copy.copy(stream)
        files, stream.shuffle, stream.index_array = stream.filepaths, False, None
    elif hasattr(stream, "file_paths") and (in_order := in_files_order(stream)) is not None:
        files, stream = stream.file_paths, in_order
    return (
        stream,
        None if files is None else np.array(list(map(str, files)), object),
        None if classes is None else list(classes),
    )


def _equal(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(a, b, equal_nan=a.dtype.kind == "f")


def _row_shapes(batch: Batch) -> list[Any]:
    return [None if array is None else array.shape[1:] for array in tree.flatten(batch)]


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
