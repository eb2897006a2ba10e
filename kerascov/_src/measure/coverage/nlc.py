"""NeuraL Coverage (Yuan, Pang and Wang): how widely each layer's outputs are spread."""

from typing import Any

import numpy as np

from kerascov._src.measure.coverage.criterion import Criterion, State
from kerascov._src.measure.probe.neurons import Layout, Neurons

Moments = tuple[Any, np.ndarray, np.ndarray]  # count, mean, covariance


class NLC(Criterion):
    """NeuraL Coverage (Yuan et al.): how widely each layer's outputs are spread.

    It is the sum over layers of the mean absolute entry of the layer's covariance matrix. It reads the conv, dense and
    recurrent layers by default. It has no upper limit and can fall as inputs are added.

    Args:
        gain_only: Let a layer keep a batch only if its term rises, as the paper's fuzzer does. The result then depends
            on order and batch size.
        **common: `name`, `layers` and `granularity`, as for `Criterion`.

    Example:
        ```python
        kc.coverage.measure(model, x, criteria=kc.coverage.NLC())["nlc"]
        ```
    """

    items_per_neuron = None
    default_layers = "weighted"
    compiled = False  # the covariances are kept in float64

    def __init__(self, gain_only: bool = False, **common: Any) -> None:
        super().__init__(**common)
        self.gain_only = bool(gain_only)

    @property
    def order_free(self) -> bool:  # type: ignore[override]
        return not self.gain_only

    def profile(self, neurons: Neurons, fitted: Any) -> Any:
        return neurons.values

    def state_bytes(self, layout: Layout) -> int:
        return 8 * sum(width * (width + 1) for width in layout.widths)

    def start(self, layout: Layout) -> State:
        return _state([(0, np.zeros(width), np.zeros((width, width))) for width in layout.widths])

    def update(self, state: State, rows: np.ndarray) -> State:
        if not len(rows):
            return state
        layers = []
        for old, values in zip(_layers(state), _split(state, rows), strict=True):
            mean = values.mean(axis=0)
            centred = values - mean
            layers.append(self._join(old, (len(values), mean, centred.T @ centred / len(values))))
        return _state(layers)

    def merge(self, state: State, other: State) -> State:
        return _state([self._join(a, b) for a, b in zip(_layers(state), _layers(other), strict=True)])

    def gain(self, state: State, rows: np.ndarray) -> np.ndarray:
        total = np.zeros(len(rows))
        for old, values in zip(_layers(state), _split(state, rows), strict=True):
            after = [_term(_pooled(old, (1, row, np.zeros(1)))) for row in values]
            change = np.array(after) - _term(old)
            total += np.maximum(change, 0) if self.gain_only else change
        return total

    def result(self, state: State) -> float:
        return sum(_term(layer) for layer in _layers(state))

    def by_layer(self, state: State, layout: Layout) -> list[float]:
        return [_term(layer) for layer in _layers(state)]

    def _join(self, old: Moments, new: Moments) -> Moments:
        joined = _pooled(old, new)
        # The first batch always stays: a single input has no spread, and could never get in.
        return old if self.gain_only and old[0] and _term(joined) <= _term(old) else joined


def _pooled(a: Moments, b: Moments) -> Moments:
    if not b[0]:
        return a
    weight, shift = b[0] / (a[0] + b[0]), b[1] - a[1]
    covariance = (1 - weight) * a[2] + weight * b[2] + np.outer(weight * (1 - weight) * shift, shift)
    return a[0] + b[0], a[1] + weight * shift, covariance


def _term(layer: Moments) -> float:
    return float(np.abs(layer[2]).mean())


def _layers(state: State) -> list[Moments]:
    return [(count, state[f"mean{i}"], state[f"covariance{i}"]) for i, count in enumerate(state["counts"])]


def _state(layers: list[Moments]) -> State:
    state = {"counts": np.array([layer[0] for layer in layers], "int64")}
    for i, (_, mean, covariance) in enumerate(layers):
        state[f"mean{i}"], state[f"covariance{i}"] = mean, covariance
    return state


def _split(state: State, rows: np.ndarray) -> list[np.ndarray]:
    ends = np.cumsum([len(mean) for _, mean, _ in _layers(state)])
    return np.split(rows.astype("float64"), ends[:-1], axis=1)
