"""DLFuzz (Guo et al.) and ADAPT (Lee, Cha, Lee and Oh), which climb towards failure while raising chosen neurons."""

from abc import abstractmethod
from typing import Any

import numpy as np
from keras import ops

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.core import rows
from kerascov._src.core.errors import InputError, one_of, real_number, whole_number
from kerascov._src.measure.coverage.criteria import NC
from kerascov._src.measure.neurons import NeuronLayout
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.search.fuzzing.base import Fuzzer
from kerascov._src.search.fuzzing.context import FuzzContext, Rows, SeedState, Strategy, indices, rms_scaled
from kerascov._src.search.fuzzing.feedback import CoverageFeedback
from kerascov._src.search.fuzzing.gradient import GradientStrategy

STRATEGIES = ("most_covered", "least_covered", "top_weights", "near_threshold")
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


class NeuronFuzzer(Fuzzer):
    """The defaults are ADAPT's."""

    _relative_limit = 0.5
    uses_gradients = True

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
        super().__init__(threat, space=space)
        self.neurons, self.steps = whole_number("neurons", neurons), whole_number("steps", steps)
        self.step_size = real_number("step_size", step_size, 0)
        self.threshold, self.layers = NC(threshold).threshold, layers


class NeuronStrategy(GradientStrategy):
    """`aim` gives "neurons": a weight per neuron, whose raw values the objective adds up."""

    def __init__(self, context: FuzzContext, fuzzer: NeuronFuzzer) -> None:
        self.feedback = feedback = CoverageFeedback(context, NC(fuzzer.threshold, layers=fuzzer.layers))
        self.size, self.threshold, shared = feedback.layout.size, fuzzer.threshold, {"step_size": fuzzer.step_size}
        super().__init__(context, fuzzer.steps, (type(self), feedback.key), shared, {"scaled": (self.size,)})
        self.incoming = feedback.incoming_weights()
        self.chosen = min(fuzzer.neurons, self.size)
        self._read = context.compile(self.look, ("nc", feedback.key), forward=1)

    @abstractmethod
    def class_term(self, logits: Tensor, given: Rows) -> Tensor:
        """The part of the objective that pushes towards another class."""

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient

    def look(self, given: Rows, shared: Rows) -> Rows:
        return self.feedback.neurons(given["x"], given)[0]

    def step(self, given: Rows, shared: Rows) -> Rows:
        scale, unit = self.context.problem.loss_scale, shared["unit"]

        def objective(x: Tensor) -> tuple[Tensor, Rows]:
            seen, values = self.feedback.neurons(x, given)
            raised = 0.5 * ops.sum(values * given["neurons"], axis=1)
            return scale * (self.class_term(seen["logits"], given) + raised), seen

        _, seen, gradient = backend.value_and_grad(objective, given["x"])
        move = shared["step_size"] * unit * self.direction(gradient * (unit / scale))
        return {**seen, "next": self.context.confine(given["x"] + move, given, shared)}

    def begin(self, seeds: np.ndarray) -> None:
        self.state = {"seeds": np.zeros(self.size, bool), "counts": np.zeros(self.size, np.int64), "opened": 0}

    def open(self, active: list[SeedState]) -> None:
        super().open(active)
        if new := [seed for seed in active if "root" not in seed.state]:
            scaled = self._read(self.context.rows(indices(new)))["scaled"]
            self.state["seeds"] |= (scaled > self.threshold).any(axis=0)
            self.state["counts"] += (scaled > self.threshold).sum(axis=0)
            for seed, row in zip(new, scaled, strict=True):
                self.state["opened"] += 1
                seed.state.update(root=row.copy(), number=self.state["opened"])

    def merge(self, state: Rows, pool: dict[str, np.ndarray]) -> None:
        self.state = {name: value + state[name] for name, value in self.state.items()}  # for booleans, + is "or"

    def coverage(self) -> dict[str, float]:
        return {"before": float(self.state["seeds"].mean()), "after": float((self.state["counts"] > 0).mean())}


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
        super().__init__(
            threat, neurons=neurons, steps=steps, step_size=step_size, threshold=threshold, layers=layers, space=space
        )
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
        self._strategies = fuzzer.strategies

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
            weights = preferences(strategy, self.state["counts"], self.incoming, scaled, self.threshold)
            # Exponential clocks draw without replacement; the floor makes it uniform once weights run out.
            clocks = np.stack([seed.rng.standard_exponential(self.size) for seed in active]) / (np.abs(weights) + 1e-12)
            drawn = np.argpartition(np.where(neurons == 0, clocks, np.inf), max(count - 1, 0), axis=1)[:, :count]
            np.put_along_axis(neurons, drawn, np.where(np.take_along_axis(weights, drawn, 1) < 0, -1, 1), axis=1)
        logits, y = np.stack([entry["logits"] for entry in popped]), self.context.y[indices(active)]
        return {"neurons": neurons, "rivals": self.context.problem.objective.rivals(logits, y, 4)}

    def promising(self, active: list[SeedState], seen: Rows, wrong: np.ndarray) -> np.ndarray:
        fired = seen["scaled"] > self.threshold
        # A neuron that several seeds reach in one step counts for the first of them.
        fresh = np.flatnonzero(fired.any(axis=0) & (self.state["counts"] == 0))
        gained = np.bincount(fired[:, fresh].argmax(axis=0), minlength=len(active)) / self.size
        self.state["counts"] += fired.sum(axis=0)
        return gained > 0.01 / np.array([seed.state["number"] for seed in active])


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

    Example:
        ```python
        findings = kc.fuzzing.ADAPT(threat)(model, x, y, budget=500)
        ```
    """

    def strategy(self, context: FuzzContext) -> Strategy:
        return AdaptStrategy(context, self)


def fixed_features(layout: NeuronLayout, incoming: np.ndarray) -> np.ndarray:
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
        self._fixed = fixed_features(self.feedback.layout, self.incoming)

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
