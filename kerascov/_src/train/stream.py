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
from kerascov._src.problem.data import Batch
from kerascov._src.problem.objective import Objective
from kerascov._src.problem.source import Source

#: Input values. As float32 they are a gigabyte.
MOST_VALUES = 250_000_000
_BUFFER_SHARE = 0.25


def held(name: str, source: Source, seed: int, whole: bool) -> tuple[Batch, int]:
    """(all rows in their order, or a random part of data that is too large; the number of all rows).

    With `whole`, the data is held whatever its size.
    """
    if whole or data.is_one_shot(source.x) or not (source.is_stream or _values(source.x) > MOST_VALUES):
        rows = source.whole()
        total = rows.size
    else:
        rows, total = source.sample(MOST_VALUES, seed, MOST_VALUES)
        rows = rows.take(np.argsort(rows.indices))
    if rows.y is None:
        raise InputError(f"{name} needs labels. Pass (x, y), or a dataset of such pairs.")
    return rows._replace(weights=_sample_weights(rows)), total


def _values(x: Any) -> int:
    return sum(int(np.prod(getattr(part, "shape", ()))) for part in tree.flatten(x))


def _sample_weights(rows: Batch) -> np.ndarray | None:
    if (weights := rows.weights) is None:
        return None
    if not isinstance(weights, np.ndarray) or weights.size != rows.size or weights.dtype.kind not in "biuf":
        warn("The sample weights are not one number for each input, so they are not used. Give each input one weight.")
        return None
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise InputError("Sample weights must be finite and not negative.")
    return weights.ravel().astype(np.float64)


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
    total: int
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
        for chunk in self.source.shuffled():
            waiting.append((chunk.x, self.objective.labels(chunk.y, chunk.indices), _sample_weights(chunk)))
            if sum(_values(part[0]) for part in waiting) >= _BUFFER_SHARE * MOST_VALUES:
                full, waiting = [data.concatenate(column) for column in zip(*waiting, strict=True)], []
                yield full
        if waiting:
            yield [data.concatenate(column) for column in zip(*waiting, strict=True)]
