"""DLFuzz (Guo et al., "DLFuzz: Differential Fuzzing Testing of Deep Learning Systems")."""

from typing import Any

import numpy as np

from kerascov._src.backend import Tensor
from kerascov._src.core import rows
from kerascov._src.core.errors import InputError, one_of
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.search.fuzzing.context import FuzzContext, Rows, SeedState, Strategy, indices, rms_scaled
from kerascov._src.search.fuzzing.neuron_gradient import NeuronFuzzer, NeuronStrategy

STRATEGIES = ("most_covered", "least_covered", "top_weights", "near_threshold")


class DLFuzz(NeuronFuzzer):
    """DLFuzz (Guo et al.): climbs towards the runner-up classes while raising chosen neurons.

    Inputs that add neuron coverage join a queue, and the search goes on from them.

    Args:
        threat: By default, an L2 ball of half the seed's norm.
        strategies: How neurons are chosen: any of "most_covered", "least_covered", "top_weights" and "near_threshold".
            They share the `neurons` evenly.
        neurons: How many are chosen at once.
        steps: How many steps to take from each input that comes off the queue.
        step_size: The root mean square of a step, as a share of the range.
        threshold: A neuron counts as covered above this, as in `kc.coverage.NC`.
        layers: The layers to read, as for `kc.activations`.
        space: Without a threat, the `kc.InputSpace` of the inputs. By default their values run from 0 to 1.

    Example:
        ```python
        findings = kc.fuzzing.DLFuzz(threat)(model, x, y, budget=500)
        ```
    """

    def __init__(
        self,
        threat: Threat | None = None,
        *,
        strategies: tuple[str, ...] | list[str] = STRATEGIES,
        neurons: int = 10,
        steps: int = 3,
        step_size: float = 0.02,
        threshold: float = 0.5,
        layers: Any = None,
        space: InputSpace | None = None,
    ) -> None:
        super().__init__(threat, space, neurons, steps, step_size, threshold, layers)
        names = [strategies] if isinstance(strategies, str) else strategies
        self.strategies = tuple(one_of("Each strategy", name, STRATEGIES) for name in names)
        if not self.strategies:
            raise InputError("strategies is empty. Name at least one, or leave it out for all.")

    def strategy(self, context: FuzzContext) -> Strategy:
        return _DLFuzzStrategy(context, self)


def preferences(
    strategy: str, counts: np.ndarray, incoming: np.ndarray, scaled: np.ndarray, threshold: float
) -> np.ndarray:
    """How likely each neuron is to be drawn for each input. A negative entry is one to push down."""
    if strategy == "near_threshold":
        below, above = scaled <= threshold, scaled > threshold
        return 1.0 * (below & (scaled >= threshold - 0.2)) - (above & (scaled <= threshold + 0.25))
    weights = counts if strategy == "most_covered" else counts.max() - counts
    if strategy == "top_weights":
        weights = np.zeros(len(incoming))
        weights[np.argsort(-incoming, kind="stable")[: -(-len(incoming) // 10)]] = 1
    return np.broadcast_to(weights, scaled.shape)


class _DLFuzzStrategy(NeuronStrategy):
    width = 128

    def __init__(self, context: FuzzContext, fuzzer: DLFuzz) -> None:
        super().__init__(context, fuzzer)
        self._strategies, self._incoming = fuzzer.strategies, self.feedback.incoming_weights()

    def class_term(self, logits: Tensor, given: Rows) -> Tensor:
        return 0.5 * rows.total(logits * given["rivals"]) - self.context.problem.objective.support(logits, given["y"])

    def direction(self, gradient: Tensor) -> Tensor:
        return rms_scaled(gradient)

    def entry(self, seen: Rows, row: int) -> Rows:
        return {**super().entry(seen, row), "scaled": seen["scaled"][row].copy()}

    def aim(self, active: list[SeedState], popped: list[Rows]) -> Rows:
        scaled = np.stack([entry.get("scaled", seed.state["root"]) for seed, entry in zip(active, popped, strict=True)])
        neurons = np.zeros(scaled.shape, "float32")
        for i, strategy in enumerate(self._strategies):
            count = len(range(i, self.chosen, len(self._strategies)))
            weights = preferences(strategy, self.state["counts"], self._incoming, scaled, self.threshold)
            # Exponential clocks draw without replacement; the floor makes it uniform once weights run out.
            clocks = np.stack([seed.rng.standard_exponential(self.size) for seed in active]) / (np.abs(weights) + 1e-12)
            drawn = np.argpartition(np.where(neurons == 0, clocks, np.inf), max(count - 1, 0), axis=1)[:, :count]
            np.put_along_axis(neurons, drawn, np.where(np.take_along_axis(weights, drawn, 1) < 0, -1, 1), axis=1)
        logits = np.stack([entry["logits"] for entry in popped])
        return {
            "neurons": neurons,
            "rivals": self.context.problem.objective.rivals(logits, self.context.y[indices(active)], 4),
        }

    def promising(self, active: list[SeedState], seen: Rows, wrong: np.ndarray) -> np.ndarray:
        fired = seen["scaled"] > self.threshold
        # A neuron that several seeds reach in one step counts for the first of them.
        fresh = np.flatnonzero(fired.any(axis=0) & (self.state["counts"] == 0))
        gained = np.bincount(fired[:, fresh].argmax(axis=0), minlength=len(active)) / self.size
        self.state["counts"] += fired.sum(axis=0)
        return gained > 0.01 / np.array([seed.state["number"] for seed in active])
