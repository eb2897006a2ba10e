"""ADAPT (Lee, Cha, Lee and Oh, "Effective White-Box Testing of Deep Neural Networks with Adaptive
Neuron-Selection Strategy")."""

from typing import Any

import numpy as np

from kerascov._src.backend import Tensor
from kerascov._src.measure.probe.neurons import Layout
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.search.fuzzing.context import FuzzContext, Rows, SeedState, Strategy
from kerascov._src.search.fuzzing.gradient import GradientStrategy
from kerascov._src.search.fuzzing.neuron_gradient import NeuronFuzzer, NeuronStrategy

FIXED, FEATURES = 17, 29
_POPULATION, _HISTORY, _LIMIT = 100, 300, 5
# Parts of class names, for all layer types but the seventh, "other".
_TYPES = (
    ("Normalization",),
    ("Pooling",),
    ("Conv",),
    ("Dense",),
    ("Activation", "ReLU", "ELU", "Softmax"),
    ("Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum", "Concatenate", "Dot"),
)


class ADAPT(NeuronFuzzer):
    """ADAPT (Lee et al.): raises the neurons that a strategy ranks highest, and breeds strategies by their coverage.

    Each seed has its own coverage and strategies. Breeding starts after 100 restarts of a seed, which takes a budget of
    a little over 300 for it; until then the strategies are random.

    Args:
        threat: By default, an L2 ball of half the seed's norm.
        neurons: How many are raised at once.
        steps: How many steps to take from each input that comes off the queue.
        step_size: Multiplies the raw gradient, with inputs on a scale from 0 to 1.
        threshold: A neuron counts as covered above this, as in `kc.coverage.NC`.
        layers: The layers to read, as for `kc.activations`.
        space: Without a threat, the `kc.InputSpace` of the inputs. By default their values run from 0 to 1.

    Example:
        ```python
        findings = kc.fuzzing.ADAPT(threat)(model, x, y, budget=500)
        ```
    """

    def __init__(
        self,
        threat: Threat | None = None,
        *,
        neurons: int = 10,
        steps: int = 3,
        step_size: float = 0.1,
        threshold: float = 0.5,
        layers: Any = None,
        space: InputSpace | None = None,
    ) -> None:
        super().__init__(threat, space, neurons, steps, step_size, threshold, layers)

    def strategy(self, context: FuzzContext) -> Strategy:
        return AdaptStrategy(context, self)


def fixed_features(layout: Layout, incoming: np.ndarray) -> np.ndarray:
    """(neurons, 17): one of 4 depths, one of 6 ranks by incoming weight, and one of 7 layer types."""
    rank = np.argsort(np.argsort(-incoming, kind="stable"))
    types = [next((i for i, parts in enumerate(_TYPES) if any(p in kind for p in parts)), 6) for kind in layout.kinds]
    groups = (
        (4, layout.layer_of * 4 // len(layout.paths)),
        (6, np.minimum(rank * 10 // layout.size, 5)),
        (7, np.array(types)[layout.layer_of]),
    )
    return np.hstack([np.eye(size)[which] for size, which in groups])


def neuron_scores(strategies: np.ndarray, fixed: np.ndarray, counts: np.ndarray, failing: np.ndarray) -> np.ndarray:
    """strategy · features, for each seed and neuron. The last 12 features come from the seed's coverage."""
    rank = np.empty(counts.shape, np.int64)
    np.put_along_axis(rank, np.argsort(-counts, axis=1, kind="stable"), np.arange(counts.shape[1]), axis=1)
    decile = rank * 10 // np.maximum(np.count_nonzero(counts, axis=1, keepdims=True), 1)
    by_count = np.take_along_axis(strategies, np.where(counts > 0, FIXED + 2 + decile, FIXED + 1), axis=1)
    return strategies[:, :FIXED] @ fixed.T + failing * strategies[:, FIXED : FIXED + 1] + by_count


def choose_parents(covered: np.ndarray, count: int) -> list[int]:
    """Greedy set cover of the records' neurons, topped up with the records that cover most."""
    chosen: list[int] = []
    missing = covered.any(axis=0)
    while missing.any() and len(chosen) < count:
        chosen.append(int(np.count_nonzero(covered & missing, axis=1).argmax()))
        missing &= ~covered[chosen[-1]]
    rest = [i for i in np.argsort(-covered.sum(axis=1), kind="stable").tolist() if i not in chosen]
    return chosen + rest[: count - len(chosen)]


def breed(parents: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Two children for each pair, by uniform crossover and Gaussian noise."""
    first, second = (np.tile(rng.permutation(parents), (2, 1)) for _ in range(2))
    children = np.where(rng.random(first.shape) < 0.5, first, second)
    return np.clip(children + rng.standard_normal(first.shape), -_LIMIT, _LIMIT)


class AdaptStrategy(NeuronStrategy):
    """A seed holds its strategies in the order of use, and for each the neurons that it `reached`."""

    def __init__(self, context: FuzzContext, fuzzer: ADAPT) -> None:
        super().__init__(context, fuzzer)
        self._fixed = fixed_features(self.feedback.layout, self.feedback.incoming_weights())

    def class_term(self, logits: Tensor, given: Rows) -> Tensor:
        return 0.5 * self.context.problem.objective.doubt(logits, given["y"])  # −p/2, up to a constant

    def open(self, active: list[SeedState]) -> None:
        super().open(active)
        for seed in active:
            seed.state.update(
                counts=(seed.state["root"] > self.threshold).astype(np.int32),
                failing=np.zeros(self.size, bool),
                strategies=seed.rng.uniform(-_LIMIT, _LIMIT, (_POPULATION, FEATURES)),
                records=[],
                reached=np.zeros(self.size, bool),
            )

    def aim(self, active: list[SeedState], popped: list[Rows]) -> Rows:
        strategies = np.stack([seed.state["strategies"][len(seed.state["records"])] for seed in active])
        counts, failing = (np.stack([seed.state[name] for seed in active]) for name in ("counts", "failing"))
        scores = neuron_scores(strategies, self._fixed, counts, failing)
        # Many neurons have equal features; always taking the first of them would repeat candidates.
        scores += 1e-6 * np.stack([seed.rng.random(self.size) for seed in active])
        neurons = np.zeros(scores.shape, "float32")
        np.put_along_axis(neurons, np.argpartition(-scores, self.chosen - 1, axis=1)[:, : self.chosen], 1, axis=1)
        return {"neurons": neurons}

    def promising(self, active: list[SeedState], seen: Rows, wrong: np.ndarray) -> np.ndarray:
        fired = seen["scaled"] > self.threshold
        gained = (fired & (np.stack([seed.state["counts"] for seed in active]) == 0)).any(axis=1)
        self.state["counts"] += fired.sum(axis=0)
        for seed, row, fails in zip(active, fired, wrong, strict=True):
            seed.state["counts"] += row
            seed.state["reached"] |= row
            if fails:
                seed.state["failing"] |= row
        return gained

    def after_pop(self, active: list[SeedState]) -> None:
        finished = [seed for seed in active if not seed.state["queue"]]
        for seed in finished:
            state = seed.state
            state["records"].append(np.packbits(state["reached"]))
            state["reached"] = np.zeros(self.size, bool)
            if len(state["records"]) == len(state["strategies"]):
                state["records"], used = state["records"][-_HISTORY:], state["strategies"][-_HISTORY:]
                parents = choose_parents(np.unpackbits(state["records"], axis=1) > 0, _POPULATION // 2)
                state["strategies"] = np.concatenate([used, breed(used[parents], seed.rng)])
        GradientStrategy.open(self, finished)  # back to the root, with the coverage kept
