"""Statistics of each neuron over reference data, gathered batch by batch."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Reference:
    """What `Criterion.adapt` receives. The first four hold one float32 value per neuron."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    traces: np.ndarray | None = None  # (inputs, neurons), if a criterion needs "traces"
    classes: np.ndarray | None = None  # predicted, if that criterion also sets `needs_classes`


class ReferenceBuilder:
    # Two float32 extremes and two float64 moments, then the float32 result.
    BYTES_PER_NEURON = 40

    def __init__(self, size: int, keep_traces: bool) -> None:
        self.count = 0
        self._low, self._high = np.full(size, np.inf, "float32"), np.full(size, -np.inf, "float32")
        self._mean, self._squares = np.zeros(size), np.zeros(size)
        self._keep = keep_traces
        self._traces: list[np.ndarray] = []
        self._classes: list[np.ndarray] = []
        self.trace_bytes = 0

    def add(self, values: np.ndarray, classes: np.ndarray | None) -> None:
        mean = values.mean(axis=0, dtype="float64")
        centred = values - mean
        self._pool(len(values), values.min(axis=0), values.max(axis=0), mean, np.einsum("ij,ij->j", centred, centred))
        if self._keep:
            self._traces.append(np.array(values))
            self.trace_bytes += values.nbytes
            if classes is not None:
                self._classes.append(np.array(classes))

    def merge(self, other: "ReferenceBuilder") -> None:
        self._pool(other.count, other._low, other._high, other._mean, other._squares)
        self._traces += other._traces
        self._classes += other._classes
        self.trace_bytes += other.trace_bytes

    def _pool(self, count: int, low: np.ndarray, high: np.ndarray, mean: np.ndarray, squares: np.ndarray) -> None:
        np.minimum(self._low, low, out=self._low)
        np.maximum(self._high, high, out=self._high)
        weight, shift = count / (self.count + count), mean - self._mean
        self._squares += squares + shift**2 * self.count * weight
        self._mean += shift * weight
        self.count += count

    def finish(self) -> Reference:
        return Reference(
            low=self._low,
            high=self._high,
            mean=self._mean.astype("float32"),
            std=np.sqrt(self._squares / self.count).astype("float32"),
            traces=np.concatenate(self._traces) if self._traces else None,
            classes=np.concatenate(self._classes) if self._classes else None,
        )
