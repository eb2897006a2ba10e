"""The region of a `Table`: a box around the numbers, and a limit on how many categories differ."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops

from kerascov._src.backend import Tensor
from kerascov._src.core import random
from kerascov._src.problem.threats.ball import LpBall
from kerascov._src.problem.threats.region import box


@dataclass(frozen=True, eq=False)
class TableRegion(LpBall):
    """A category's radius spans all its choices, and no gradient moves it."""

    @classmethod
    def of(cls, threat: Any, shape: tuple[int, ...]) -> "TableRegion":
        fields = {"radius": "budget", "least": "low", "most": "high", "whole": "whole"}
        arrays = {name: [getattr(column, field) for column in threat.columns] for name, field in fields.items()}
        arrays |= {"category": [bool(column.choices) for column in threat.columns], "changes": threat.changes}
        return cls(
            threat, box(threat.space, shape) | {name: np.array(a, "float32") for name, a in arrays.items()}, "linf"
        )

    @property
    def key(self) -> Hashable:
        return "table"

    def ends(self, x0: Any) -> tuple[Any, Any]:
        """The lowest and highest allowed values. A record outside the reference's range may only move towards it."""
        maths: Any = np if isinstance(x0, np.ndarray) else ops
        down = maths.minimum(maths.maximum(x0 - self.arrays["least"], 0.0), self.radius)
        up = maths.minimum(maths.maximum(self.arrays["most"] - x0, 0.0), self.radius)
        down, up = (maths.where(self.arrays["whole"] > 0, maths.floor(way), way) for way in (down, up))
        # x0 + (most − x0) may round to beyond it.
        least, most = maths.minimum(self.arrays["least"], x0), maths.maximum(self.arrays["most"], x0)
        return maths.maximum(x0 - down, least), maths.minimum(x0 + up, most)

    def projector(self, x0: Tensor) -> Callable[[Tensor], Tensor]:
        (lowest, highest), category = self.ends(ops.convert_to_tensor(x0)), self.arrays["category"] > 0

        def project(x: Tensor) -> Tensor:
            x = ops.minimum(ops.maximum(ops.where(category, ops.round(x), x), lowest), highest)
            changed = ops.cumsum(ops.cast((x != x0) & category, "float32"), axis=1)
            return ops.where((changed > self.arrays["changes"]) & category, x0, x)

        return project

    def snap(self, x: Tensor, x0: Tensor, *, projected: bool = True) -> Tensor:
        return ops.where(self.arrays["whole"] > 0, x0 + ops.round(x - x0), x)

    def clip(self, x: Tensor, x0: Tensor) -> Tensor:
        return self.project(x, x0)

    def extent(self, x: Tensor, x0: Tensor) -> Tensor:
        return ops.where(self.contains(x, x0), self.size(x - x0), math.inf)

    def ascent(self, gradient: Tensor) -> Tensor:
        return super().ascent(gradient) * (1 - self.arrays["category"])

    def draw(self, x0: Tensor, key: Tensor) -> Tensor:
        count, category = x0.shape[1], (self.arrays["category"] > 0) & (self.radius > 0)
        lowest, highest = self.ends(ops.convert_to_tensor(x0))
        whole = self.arrays["whole"]
        step = random.uniform(key, (count,)) * (highest - lowest + whole)
        x = ops.minimum(lowest + ops.where(whole > 0, ops.floor(step), step), highest)
        lots = ops.where(category, random.uniform(random.fold(key, 1), (count,)), 2.0)
        ahead = ops.sum(ops.cast(lots[:, None, :] < lots[:, :, None], "float32"), axis=2)
        return ops.where((ahead >= self.arrays["changes"]) & category, x0, x)

    def draw_far(self, x0: Tensor, key: Tensor) -> Tensor:
        return self.draw(x0, key)
