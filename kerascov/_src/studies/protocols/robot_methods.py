"""The attacks and fuzzers as RobOT's experiments ran them, where those differ from kerascov's own."""

from typing import Any, cast

import numpy as np
from keras import ops

from kerascov import attacks, fuzzing
from kerascov._src.backend import Tensor
from kerascov._src.core import rows
from kerascov._src.measure.scores import CLIPPED_LOSS
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.search.attacks.method import LossAndGradient, MethodState, Step, StepContext
from kerascov._src.search.fuzzing.context import FuzzContext, Rows, SeedState, Strategy
from kerascov._src.search.fuzzing.dlfuzz import AdaptStrategy, preferences
from kerascov._src.search.fuzzing.gradient import GradientStrategy

_DLFUZZ_CYCLE = ("most_covered", "least_covered", "top_weights")


class ClippedPGD(attacks.PGD):
    """PGD on the loss of clipped probabilities, which has no gradient where the model is very sure."""

    def step(self, context: StepContext, x: Tensor, seen: LossAndGradient, memory: MethodState) -> Step:
        # The loss here is the log-odds against the label, which passes ±log(1e7) where a probability is clipped.
        live = ops.cast(ops.abs(seen.loss) <= CLIPPED_LOSS[1], "float32")
        return super().step(context, x, seen._replace(gradient=seen.gradient * rows.per_row(live, x)), memory)


def clipped_attacks(threat: Threat) -> dict[str, attacks.Attack]:
    """FGSM, and 10 steps of a sixth of the budget. Both start at random, and return their last point."""
    return {
        "fgsm": ClippedPGD(threat, 1, threat.budget, keep="last"),
        "pgd": ClippedPGD(threat, 10, threat.budget / 6, keep="last"),
    }


class ReleasedFOLFuzz(fuzzing.FOLFuzz):
    """FOL-Fuzz as in the authors' code: two raw steps a pop, no rival classes, and every failure counts.

    The printed algorithm keeps a failure only if its FOL sets a record, while ADAPT keeps them all.
    """

    def __init__(self, space: InputSpace) -> None:
        super().__init__(step_rule="gradient", steps=2, top_classes=1, space=space)

    def strategy(self, context: FuzzContext) -> Strategy:
        search = cast(GradientStrategy, super().strategy(context))
        search.choosy = False
        return search


class Baseline(fuzzing.ADAPT):
    """ADAPT's loop and objective, with the neurons that "deepxplore" or "dlfuzz" would choose."""

    def __init__(self, choice: str, space: InputSpace) -> None:
        super().__init__(space=space)
        self.choice = choice

    def strategy(self, context: FuzzContext) -> Strategy:
        return _FixedChoice(context, self)


class _FixedChoice(AdaptStrategy):
    def __init__(self, context: FuzzContext, fuzzer: Baseline) -> None:
        super().__init__(context, fuzzer)
        self._choice, self._incoming = fuzzer.choice, self.feedback.incoming_weights()

    def aim(self, active: list[SeedState], popped: list[Rows]) -> Rows:
        neurons = np.zeros((len(active), self.size), "float32")
        for row, seed in zip(neurons, active, strict=True):
            # Exponential clocks draw without replacement; the floor makes it uniform once weights run out.
            clocks = seed.rng.standard_exponential(self.size) / (self._weights(seed.state) + 1e-12)
            row[np.argpartition(clocks, self.chosen - 1)[: self.chosen]] = 1
        return {"neurons": neurons}

    def _weights(self, state: dict[str, Any]) -> np.ndarray:
        if self._choice == "deepxplore":
            return state["counts"] == 0
        turn = _DLFUZZ_CYCLE[len(state["records"]) % len(_DLFUZZ_CYCLE)]
        return preferences(turn, state["counts"], self._incoming, state["root"], self.threshold)
