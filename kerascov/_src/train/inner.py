"""The attack inside a training step."""

import math
from dataclasses import dataclass

from keras import ops, tree

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.core import random, rows
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.base import ContinuousThreat
from kerascov._src.problem.threats.region import Region


@dataclass(frozen=True, eq=False)
class InnerAttack:
    """One batch to perturb, in inference mode. Unlike a measuring attack it keeps the last point, unjudged."""

    problem: Problem
    region: Region
    x0: Tensor
    other_inputs: list[Tensor]
    y: Tensor
    clean_logits: Tensor
    keys: Tensor

    def rows(self, part: slice) -> "InnerAttack":
        def of_rows(array: Tensor) -> Tensor:
            return array[part] if len(array.shape) == len(self.x0.shape) else array

        region = self.region.with_arrays({name: of_rows(array) for name, array in self.region.arrays.items()})
        each = self.x0, self.other_inputs, self.y, self.clean_logits, self.keys
        return InnerAttack(self.problem, region, *tree.map_structure(lambda tensor: tensor[part], each))

    def partly_clean(self, x: Tensor) -> Tensor:
        """x, with a random share of the clean inputs put back, as the threat asks."""
        share = self.region.threat.clean_share
        return rows.where(random.uniform(random.fold(self.keys, -1)) < share, self.x0, x) if share else x

    def worst(self, steps: int, size: float, effort: int = 1) -> Tensor:
        """So many steps from a random start, or the worst of as many draws if the threat has no gradients.

        `effort` multiplies the draws of a threat whose steps start from the worst of several.
        """
        threat = self.region.threat
        if not isinstance(threat, ContinuousThreat):
            return self._worst_draw(steps)
        if threat.training_starts > 1:
            return self.ascend(self._worst_draw(effort * threat.training_starts), steps, size)
        return self.ascend(self.region.project(self.region.draw(self.x0, self.keys), self.x0), steps, size)

    def _worst_draw(self, steps: int) -> Tensor:
        def variation(worst: Tensor, number: Tensor) -> Tensor:
            draws = random.Draws(random.fold(self.keys, number))
            return self.region.clip(self.region.threat.redraw(worst, self.x0, draws, number), self.x0)

        if steps == 1:  # there is nothing to choose, so the model is not asked
            return ops.stop_gradient(variation(self.x0, 0))

        def drawn(state: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
            taken, worst, highest = state
            x = variation(worst, taken)
            with backend.fast_kernels():
                loss = self.problem.objective.loss(self.problem.outputs(x, self.other_inputs), self.y)
            return taken + 1, *rows.where(loss > highest, (x, loss), (worst, highest))

        start = ops.zeros((), "int32"), self.x0, ops.full_like(self.keys, -math.inf, "float32")
        return ops.stop_gradient(backend.while_loop(lambda state: state[0] < steps, drawn, start)[1])

    def close_start(self) -> Tensor:
        """Just off the clean input, where the divergence has no gradient."""
        noise = 0.01 * self.region.radius * random.normal(self.keys, self.x0.shape[1:])
        return self.region.project(self.x0 + noise, self.x0)

    def gradient(self, x: Tensor, against_clean: bool = False) -> Tensor:
        def loss(x: Tensor) -> tuple[Tensor, tuple[()]]:
            logits, objective = self.problem.logits(x, self.other_inputs), self.problem.objective
            if against_clean:
                return self.problem.loss_scale * objective.divergence(self.clean_logits, logits), ()
            return self.problem.loss_scale * objective.loss(objective.decision(logits), self.y), ()

        with backend.fast_kernels():
            gradient = backend.value_and_grad(loss, x)[2]
        return ops.where(ops.isfinite(gradient), gradient, 0.0)

    def ascend(self, start: Tensor, steps: Tensor, size: Tensor, against_clean: bool = False) -> Tensor:
        """`steps` projected steps of `size` budgets each."""
        project = self.region.projector(self.x0)

        def step(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            taken, x = state
            x = x + size * self.region.ascent(self.gradient(x, against_clean))
            return taken + 1, project(x)

        return ops.stop_gradient(backend.while_loop(lambda s: s[0] < steps, step, (ops.zeros((), "int32"), start))[1])
