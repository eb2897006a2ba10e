"""The attack inside a training step."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.core import random, rows
from kerascov._src.problem import data
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.base import ContinuousThreat, Region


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

    def within(self, region: Region, share: Tensor) -> "InnerAttack":
        """In this share of another region's budget."""
        return dataclasses.replace(self, region=region.scaled(share))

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
            return self.region.clip(self.region.varying.redraw(worst, self.x0, draws, number), self.x0)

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


INPUTS, ROWS, FREE, SHARES = "kerascov_inputs", "kerascov_rows", "kerascov_free", "kerascov_shares"
_MOST_BYTES = 1 << 30
_LEAST_VISITS, _VISITS_FOR_ONE_STEP = 3, 6
_STEP_SIZE = 0.5


def steps_for(count: int, shape: tuple[int, ...], visits: float) -> int | None:
    """The steps that each visit needs. None if inputs return too seldom, or are too many, to be remembered."""
    if visits < _LEAST_VISITS or 2 * count * math.prod(shape) > _MOST_BYTES:
        return None
    return 1 if visits >= _VISITS_FOR_ONE_STEP else 2


def annotated(x: Any, rows: Any = None, free: Any = None, shares: Any = None) -> Any:
    """Inputs with their `rows` in the data, the values that a mask per input leaves `free`, or `shares` of budgets."""
    notes = {name: note for name, note in ((ROWS, rows), (FREE, free), (SHARES, shares)) if note is not None}
    return {INPUTS: x, **notes} if notes else x


def unannotated(x: Any) -> tuple[Any, Tensor | None, Tensor | None]:
    """(x, rows, free)."""
    return (x[INPUTS], x.get(ROWS), x.get(FREE)) if isinstance(x, dict) and INPUTS in x else (x, None, None)


def fingerprints(values: Tensor) -> Tensor:
    """A number for each input. The arithmetic is whole, so an input has the same one in any batch and on any device."""
    size = math.prod(values.shape[1:])
    factors = np.random.default_rng(0).integers(2**30, size=size, dtype=np.int32) * 2 + 1
    whole = ops.cast(ops.clip(ops.reshape(values, (-1, size)) * 4096, -2e9, 2e9), "int32")
    return ops.sum(whole * factors, axis=1)


def recurring_inputs(problem: Problem, dataset: Any) -> np.ndarray | None:
    """The sorted fingerprints of a dataset's inputs. None if the next pass has others, or they are too many."""

    def of(batch: data.Batch) -> np.ndarray:
        return ops.convert_to_numpy(fingerprints(ops.cast(problem.split(batch.x)[0], "float32")))

    found = []
    for chunk in problem.read(dataset).chunks():
        if steps_for(chunk.indices[-1] + 1, problem.shape, math.inf) is None:
            return None
        found.append(of(chunk))
    known = np.unique(np.concatenate(found))
    return known if np.isin(of(next(problem.read(dataset).batches(64))), known).mean() > 0.9 else None


class PerturbationCache:
    """Holds perturbations in units of the budget, so that they grow with it. It is no weight of the trainer.

    Inputs come with their row numbers, or are told by their fingerprints among the `known` ones.
    """

    def __init__(self, count: int, shape: tuple[int, ...], steps: int, known: np.ndarray | None = None) -> None:
        self.steps, self.known = steps, known
        self.variable = backend.native.unreplicated(
            lambda: keras.Variable("zeros", (count, *shape), "float16", trainable=False, autocast=False)
        )

    def ascend(self, inner: InnerAttack, rows: Tensor | None, against_clean: bool = False) -> Tensor:
        if rows is None:  # a stray input borrows a neighbour's perturbation, which is as good as a random start
            rows = ops.searchsorted(self.known, fingerprints(inner.x0))
            rows = ops.minimum(rows, self.variable.shape[0] - 1)
        last = ops.cast(backend.native.gather(self.variable, rows), "float32")
        start = (inner.close_start() if against_clean else inner.x0) + last * inner.region.radius
        x = inner.ascend(inner.region.project(start, inner.x0), self.steps, _STEP_SIZE, against_clean)
        backend.native.scatter(self.variable, rows, ops.cast(inner.region.relative(x - inner.x0), "float16"))
        return x
