"""Each training input's last perturbation, from which its next attack starts (Zheng et al., ATTA)."""

import math
from typing import Any

import keras
from keras import ops

from kerascov import backend
from kerascov.backend import Tensor
from kerascov.training.inner import InnerAttack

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


class PerturbationCache:
    """Holds perturbations in units of the budget, so that they grow with it. It is no weight of the trainer."""

    def __init__(self, count: int, shape: tuple[int, ...], steps: int) -> None:
        self.steps = steps
        self.variable = backend.native.unreplicated(
            lambda: keras.Variable("zeros", (count, *shape), "float16", trainable=False, autocast=False)
        )

    def ascend(self, inner: InnerAttack, rows: Tensor) -> Tensor:
        last = ops.cast(backend.native.gather(self.variable, rows), "float32")
        x = inner.ascend(inner.region.project(inner.x0 + last * inner.region.radius, inner.x0), self.steps, _STEP_SIZE)
        backend.native.scatter(self.variable, rows, ops.cast(inner.region.relative(x - inner.x0), "float16"))
        return x
