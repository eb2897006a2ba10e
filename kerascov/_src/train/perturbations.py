"""Each training input's last perturbation, from which its next attack starts (Zheng et al., ATTA)."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.problem import data
from kerascov._src.problem.problem import Problem
from kerascov._src.train.inner import InnerAttack

INPUTS, ROWS, FREE = "kerascov_inputs", "kerascov_rows", "kerascov_free"
_MOST_BYTES = 1 << 30
_LEAST_VISITS, _VISITS_FOR_ONE_STEP = 3, 6
_STEP_SIZE = 0.5


def steps_for(count: int, shape: tuple[int, ...], visits: float) -> int | None:
    """The steps that each visit needs. None if inputs return too seldom, or are too many, to be remembered."""
    if visits < _LEAST_VISITS or 2 * count * math.prod(shape) > _MOST_BYTES:
        return None
    return 1 if visits >= _VISITS_FOR_ONE_STEP else 2


def annotated(x: Any, rows: Any = None, free: Any = None) -> Any:
    """Inputs with their `rows` in the data, or with the values that a mask per input leaves `free`, if any."""
    notes = {name: note for name, note in ((ROWS, rows), (FREE, free)) if note is not None}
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
            rows = backend.native.searchsorted(self.known, fingerprints(inner.x0))
            rows = ops.minimum(rows, self.variable.shape[0] - 1)
        last = ops.cast(backend.native.gather(self.variable, rows), "float32")
        start = (inner.close_start() if against_clean else inner.x0) + last * inner.region.radius
        x = inner.ascend(inner.region.project(start, inner.x0), self.steps, _STEP_SIZE, against_clean)
        backend.native.scatter(self.variable, rows, ops.cast(inner.region.relative(x - inner.x0), "float16"))
        return x
