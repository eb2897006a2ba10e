"""A threat as tensors in the model's units: where attacks and fuzzers may move."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops

from kerascov._src.backend import Tensor
from kerascov._src.backend.snapshot import settings_of
from kerascov._src.core import random, rows
from kerascov._src.problem.threats.base import ContinuousThreat, FiniteThreat, ThreatModel, drawn_variation
from kerascov._src.problem.threats.space import InputSpace, array_bounds, check_bounds, spread


@dataclass(frozen=True, eq=False)
class Region:
    """A threat cut by the box [low, high], with the features that may not change held still.

    Pass `arrays` to a compiled function as shared data and use `with_arrays` there, so that new bounds or a new budget
    need no new trace. Every array has the shape of one input, except after `only`.
    """

    threat: Any
    arrays: dict[str, Tensor]

    @classmethod
    def of(cls, threat: ThreatModel, shape: tuple[int, ...]) -> "Region":
        threat.check_shape(shape)
        arrays = box(threat.space, shape)
        width = arrays["high"] - arrays["low"]
        return cls(threat, {**arrays, "radius": np.where(np.isfinite(width), width, arrays["pixel"])})

    @property
    def key(self) -> Hashable:
        """All but `arrays`, for `backend.compile`."""
        threat = self.threat
        if type(threat).__module__.startswith("kerascov."):  # these are told by value, so equal ones share a trace
            threat = type(threat), vars(threat) | {"space": vars(threat.space)}
        return settings_of(threat, ("draw", "contains", "project", "direction", "apply", "variations", "search_order"))

    @property
    def radius(self) -> Tensor:
        """How far each feature may move at most."""
        return self.arrays["radius"]

    @property
    def low(self) -> Tensor:
        return self.arrays["low"]

    @property
    def high(self) -> Tensor:
        return self.arrays["high"]

    def with_arrays(self, arrays: dict[str, Tensor]) -> Any:
        return dataclasses.replace(self, arrays=arrays)

    def scaled(self, factor: Tensor) -> Any:
        """With a multiple of the budget, if the threat has one."""
        return self.with_arrays({**self.arrays, "radius": factor * self.radius})

    def only(self, free: Tensor | None) -> Any:
        """With each input's own features held still where `free`, which has a row per input, is False."""
        if free is None:
            return self
        free = ops.cast(free, "float32")
        return self.with_arrays({**self.arrays, "radius": self.radius * free, "free": self.arrays["free"] * free})

    def relative(self, delta: Tensor) -> Tensor:
        """A change in units of `radius`; 0 for features that may not change."""
        return delta * ops.where(self.radius > 0, 1 / ops.maximum(self.radius, 1e-30), 0.0)

    def clip(self, x: Tensor, x0: Tensor) -> Tensor:
        """Into the box, with masked features restored."""
        x = ops.minimum(ops.maximum(x, self.low), self.high)
        return ops.where(self.arrays["free"] > 0, x, x0)

    def draw(self, x0: Tensor, key: Tensor) -> Tensor:
        """A random variation of each input, not yet clipped."""
        return self.threat.draw(x0, random.Draws(key))

    def variation_drawn(self, x0: Tensor, key: Tensor) -> Tensor:
        """The position in a finite threat's list of what `draw` gives for this key, or -1 if that is not known."""
        if type(self.threat).draw is FiniteThreat.draw:
            return drawn_variation(self.threat, x0, random.Draws(key))
        return ops.full_like(key, -1)

    def draw_far(self, x0: Tensor, key: Tensor) -> Tensor:
        """`draw` from the edge, if that is known."""
        return self.draw(x0, key)

    def extent(self, x: Tensor, x0: Tensor) -> Tensor:
        """At most 1 for the allowed points."""
        return ops.where(self.threat.contains(x, x0), 1.0, math.inf)

    def project(self, x: Tensor, x0: Tensor) -> Tensor:
        """An allowed point: the nearest, or x0 if the threat cannot tell which that is."""
        return self.projector(x0)(x)

    def projector(self, x0: Tensor) -> Callable[[Tensor], Tensor]:
        """`project` around x0, with what a loop need not repeat worked out once."""
        if isinstance(self.threat, ContinuousThreat):
            return lambda x: self.clip(self.threat.project(x, x0), x0)
        return lambda x: rows.where(self.threat.contains(self.clip(x, x0), x0), self.clip(x, x0), x0)

    def ascent(self, gradient: Tensor) -> Tensor:
        """The step of one whole budget that raises a linear function most."""
        return self.threat.direction(gradient * self.arrays["free"]) * self.arrays["free"]

    def snap(self, x: Tensor, x0: Tensor, *, projected: bool = True) -> Tensor:
        """A point made valid: on the levels, if there are any, and with no step turned into padding."""
        if "level" in self.arrays:
            wanted = (x - x0) / self.arrays["level"]
            moves = self._whole_moves(wanted, x0) if projected else ops.round(wanted)
            x = ops.where(moves == 0, x0, self.clip(x0 + moves * self.arrays["level"], x0))
        return self._unpadded(x, x0) if "padding" in self.arrays else x

    def _whole_moves(self, wanted: Tensor, x0: Tensor) -> Tensor:
        return ops.round(wanted)

    def _unpadded(self, x: Tensor, x0: Tensor) -> Tensor:
        def is_padding(x: Tensor) -> Tensor:
            return ops.all(x == self.arrays["padding"], axis=-1, keepdims=True)

        back = ops.sign(x0 - x) * self.arrays["level"] if "level" in self.arrays else 1e-4 * (x0 - x)
        x = ops.where(is_padding(x), x + back, x)
        return ops.where(is_padding(x), x0, x)


def box(space: InputSpace, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """The arrays of a region that follow from the space alone. "pixel" is one of its units in the model's."""
    (low, high), pixel = array_bounds(space, shape), 1 / spread(space, "std", space.std, shape)
    arrays = {"low": low, "high": high, "free": np.ones(shape), "pixel": pixel}
    return {name: array.astype(np.float32) for name, array in arrays.items()}


def sample(threat: ThreatModel, x: np.ndarray, seed: int) -> np.ndarray:
    from kerascov._src.problem.threats.lp import mask_by_input

    threat.check_shape(x.shape[1:])
    check_bounds(threat.space, x)
    region, x0 = threat.region(x.shape[1:]).only(mask_by_input(threat, x.shape[1:])), ops.convert_to_tensor(x)
    drawn = region.draw(x0, random.keys(seed, np.arange(len(x)), "sample"))
    return ops.convert_to_numpy(region.snap(region.clip(drawn, x0), x0))
