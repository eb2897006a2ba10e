"""The data that `harden` is given: in memory if it fits, and otherwise read again and again."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import tree

from kerascov._src.core.errors import InputError, warn
from kerascov._src.problem import data
from kerascov._src.problem.objective import Objective

#: Input values. As float32 they are a gigabyte.
MOST_VALUES = 250_000_000
_BUFFER_SHARE = 0.25


@dataclass(frozen=True, eq=False)
class Source:
    """`held` is all `total` rows in their order, or a random part of them. `weights` are its sample weights."""

    model: Any
    given: tuple[Any, ...]
    held: data.Batch
    weights: np.ndarray | None
    total: int

    @property
    def streamed(self) -> bool:
        return self.held.size < self.total

    def chunks(self) -> Iterator[tuple[data.Batch, np.ndarray | None]]:
        return map(_apart, data.shuffled_chunks(self.model, *_together(self.given)))


def read(name: str, model: Any, given: Any, seed: int, whole: bool = False) -> Source:
    """`given` is in the form of `fit`'s `validation_data`. With `whole`, it is held whatever its size."""
    parts = (*data.unpack(given), given[2] if isinstance(given, tuple) and len(given) == 3 else None)
    if whole or data.is_one_shot(parts[0]) or not (data.is_stream(parts[0]) or _values(parts[0]) > MOST_VALUES):
        rows = data.whole(model, *_together(parts))
        total = rows.size
    else:
        rows, total = data.sample(model, *_together(parts), MOST_VALUES, seed, MOST_VALUES)
        order = np.argsort(rows.indices)
        rows = data.Batch(data.take(rows.x, order), data.take(rows.y, order), 0)
    held, weights = _apart(rows)
    if held.y is None:
        raise InputError(f"{name} needs labels. Pass (x, y), or a dataset of such pairs.")
    return Source(model, parts, held, weights, total)


def _values(x: Any) -> int:
    return sum(int(np.prod(getattr(part, "shape", ()))) for part in tree.flatten(x))


def _together(parts: tuple[Any, ...]) -> tuple[Any, Any]:
    """(x, y), with the sample weights among the labels, so that they stay with their rows."""

    def paired(item: Any) -> Any:
        weighted = isinstance(item, tuple) and len(item) == 3 and item[1] is not None and item[2] is not None
        return (item[0], {"kerascov_labels": item[1], "kerascov_weights": item[2]}) if weighted else item

    if not data.is_stream(parts[0]):
        return data.unpack(paired(parts))
    return itertools.islice(map(paired, data.items(parts[0])), None), parts[1]


def _apart(rows: data.Batch) -> tuple[data.Batch, np.ndarray | None]:
    if not (isinstance(rows.y, dict) and "kerascov_weights" in rows.y):
        return rows, None
    weights = rows.y["kerascov_weights"]
    if not isinstance(weights, np.ndarray) or weights.size != rows.size or weights.dtype.kind not in "biuf":
        warn("The sample weights are not one number for each input, so they are not used. Give each input one weight.")
        return rows._replace(y=rows.y["kerascov_labels"]), None
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise InputError("Sample weights must be finite and not negative.")
    return rows._replace(y=rows.y["kerascov_labels"]), weights.ravel().astype(np.float64)


def row_weights(labels: np.ndarray, sample_weights: Any, class_weights: Any) -> np.ndarray | None:
    """Their product. Either may be None."""
    if class_weights is None:
        return sample_weights
    return class_weights[labels] * (1 if sample_weights is None else sample_weights)


def drawn(rng: np.random.Generator, weights: np.ndarray, count: int) -> np.ndarray:
    """Rows in random order, each as often as its share of the weights asks, to within one."""
    ends = np.cumsum(weights) * (count / weights.sum())
    return rng.permutation(np.searchsorted(ends[:-1], np.arange(count) + rng.random(), side="right"))


@dataclass(eq=False)
class Stream:
    """Hands out the rows of a source without end, shuffled within a buffer and drawn by their weights."""

    source: Source
    objective: Objective
    class_weights: np.ndarray | None
    usual: np.ndarray | None  # the weights of the rows that the source holds
    seed: int
    _rows: Iterator[Any] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self._rows = self._endless()

    def take(self, count: int) -> list[Any]:
        """As (x, y) of one row each."""
        return list(itertools.islice(self._rows, count))

    def _endless(self) -> Iterator[Any]:
        rng, owed = np.random.default_rng([self.seed, 2]), 0.0
        while True:
            for x, y, sample_weights in self._buffers():
                weights, order = row_weights(y, sample_weights, self.class_weights), rng.permutation(len(y))
                if weights is not None and self.usual is not None:  # a buffer of light rows gives fewer
                    count, owed = divmod(owed + weights.sum() / self.usual.mean(), 1)
                    order = drawn(rng, weights, int(count)) if count else order[:0]
                yield from (data.take((x, y), slice(row, row + 1)) for row in order)

    def _buffers(self) -> Iterator[list[Any]]:
        waiting: list[Any] = []
        for chunk, weights in self.source.chunks():
            waiting.append((chunk.x, self.objective.labels(chunk.y, chunk.first), weights))
            if sum(_values(part[0]) for part in waiting) >= _BUFFER_SHARE * MOST_VALUES:
                full, waiting = [data.concatenate(column) for column in zip(*waiting, strict=True)], []
                yield full
        if waiting:
            yield [data.concatenate(column) for column in zip(*waiting, strict=True)]
