"""Coverage as Yan et al.'s code measures it, which differs from the usual definitions."""

import copy
from typing import Any

import numpy as np

from kerascov import coverage
from kerascov._src.measure.coverage.criteria import SurpriseCoverage
from kerascov._src.measure.coverage.criterion import State
from kerascov._src.measure.neurons import NeuronLayout, Neurons
from kerascov._src.measure.probe import Probe

_THRESHOLDS = (0.1, 0.3, 0.5, 0.7, 0.9)


class SuiteNC(coverage.Criterion):
    """Neuron coverage with each layer scaled by its extremes over the whole suite, so a new input can lower it."""

    compiled = False

    def __init__(self, threshold: float) -> None:
        super().__init__(name=f"nc_{threshold:g}")
        self.threshold = threshold

    def profile(self, neurons: Neurons, fitted: Any) -> Any:
        return neurons.values

    def start(self, layout: NeuronLayout) -> State:
        far = np.full(layout.size, np.inf, "float32")
        return {"low": far, "high": -far, "layer": layout.layer_of}

    def update(self, state: State, rows: np.ndarray) -> State:
        return self.merge(state, {"low": rows.min(axis=0), "high": rows.max(axis=0)})

    def merge(self, state: State, other: State) -> State:
        return state | {"low": np.minimum(state["low"], other["low"]), "high": np.maximum(state["high"], other["high"])}

    def gain(self, state: State, rows: np.ndarray) -> np.ndarray:
        """On the suite's present scale."""
        levels = self._levels(state)
        return np.count_nonzero((rows > levels) & (state["high"] <= levels), axis=1)

    def result(self, state: State) -> float:
        return float(np.mean(state["high"] > self._levels(state)))

    def _levels(self, state: State) -> np.ndarray:
        if np.isinf(state["low"]).any():  # an empty suite
            return state["high"]
        starts = np.unique(state["layer"], return_index=True)[1]
        low, high = np.minimum.reduceat(state["low"], starts), np.maximum.reduceat(state["high"], starts)
        return (low + self.threshold * (high - low))[state["layer"]]


def default_criteria() -> list[Any]:
    return [*map(SuiteNC, _THRESHOLDS), "kmnc", "nbc", "snac", "tknc", "tknp", "lsc", "dsc"]


def tracker(model: Any, sample: np.ndarray, criteria: list[coverage.Criterion]) -> coverage.Tracker:
    """Neurons are the elements of the first weighted layer and of the output. Surprise reads the second convolution.

    A criterion that was given layers of its own keeps them.
    """
    taps = Probe(model, sample).taps
    weighted, criteria = taps.layout("weighted"), [copy.copy(one) for one in criteria]
    convolutions = [path for path, kind in zip(weighted.paths, weighted.kinds, strict=True) if "Conv" in kind]
    for one in criteria:
        if isinstance(one, SurpriseCoverage) and convolutions:
            vars(one).setdefault("layers", convolutions[:2][-1:])
    return coverage.Tracker(model, criteria, [weighted.paths[0], taps.layout().paths[-1]], "element")
