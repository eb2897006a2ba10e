"""What DLFuzz and ADAPT share: a climb that raises chosen neurons and is judged by neuron coverage."""

from abc import abstractmethod
from typing import Any

import numpy as np
from keras import ops

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.core.errors import real_number, whole_number
from kerascov._src.measure.coverage.structural import NC
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.search.fuzzing.base import Fuzzer
from kerascov._src.search.fuzzing.context import FuzzContext, Rows, SeedState, indices
from kerascov._src.search.fuzzing.feedback import neuron_feedback
from kerascov._src.search.fuzzing.gradient import GradientStrategy


class NeuronFuzzer(Fuzzer):
    _relative_limit = 0.5
    uses_gradients = True

    def __init__(
        self,
        threat: Threat | None,
        space: InputSpace | None,
        neurons: int,
        steps: int,
        step_size: float,
        threshold: float,
        layers: Any,
    ) -> None:
        super().__init__(threat, space=space)
        self.neurons, self.steps = whole_number("neurons", neurons), whole_number("steps", steps)
        self.step_size = real_number("step_size", step_size, 0)
        self.threshold, self.layers = NC(threshold).threshold, layers


class NeuronStrategy(GradientStrategy):
    """`aim` gives "neurons": a weight per neuron, whose raw values the objective adds up."""

    def __init__(self, context: FuzzContext, fuzzer: NeuronFuzzer) -> None:
        self.feedback = feedback = neuron_feedback(context, fuzzer.threshold, fuzzer.layers)
        super().__init__(
            context, (type(self), feedback.key), {"step_size": fuzzer.step_size}, {"scaled": (feedback.layout.size,)}
        )
        self.size, self.threshold = feedback.layout.size, fuzzer.threshold
        self.chosen = min(fuzzer.neurons, self.size)
        self.steps, self.least, self.usual = fuzzer.steps, 2 * fuzzer.steps, 10 * fuzzer.steps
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
            return scale * (
                self.class_term(seen["logits"], given) + 0.5 * ops.sum(values * given["neurons"], axis=1)
            ), seen

        _, seen, gradient = backend.value_and_grad(objective, given["x"])
        move = shared["step_size"] * unit * self.direction(gradient * (unit / scale))
        return {**seen, "next": self.context.confine(given["x"] + move, given, shared)}

    def begin(self, seeds: np.ndarray) -> None:
        self.state = {
            "seeds": np.zeros(self.size, bool),
            "counts": np.zeros(self.size, np.int64),
            "opened": 0,
        }

    def open(self, active: list[SeedState]) -> None:
        super().open(active)
        new = [seed for seed in active if "root" not in seed.state]
        if new:
            scaled = self._read(self.context.rows(indices(new)))["scaled"]
            self.state["seeds"] |= (scaled > self.threshold).any(axis=0)
            self.state["counts"] += (scaled > self.threshold).sum(axis=0)
            for seed, row in zip(new, scaled, strict=True):
                self.state["opened"] += 1
                seed.state.update(root=row.copy(), number=self.state["opened"])

    def merge(self, state: Rows, pool: dict[str, np.ndarray]) -> None:
        self.state = {name: value + state[name] for name, value in self.state.items()}  # for booleans, + is "or"

    def coverage(self) -> dict[str, float]:
        return {
            "before": float(self.state["seeds"].mean()),
            "after": float((self.state["counts"] > 0).mean()),
        }
