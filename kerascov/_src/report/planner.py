"""How large each part of an audit is, by the caller's plan or by the time that is left."""

import math
from collections.abc import Collection

import numpy as np

from kerascov._src.core.context import RunContext
from kerascov._src.core.errors import InputError, whole_number
from kerascov._src.problem.threats.base import STANDARD

# The share of the time limit that each part may take. The stronger attacks get what is left.
_SHARES = {"measured": 0.1, "reference": 0.05, "attacked": 0.35, "curve": 0.1, "fuzz": 0.04}
_SIZES = {
    "measured": (100, 20_000),
    "reference": (100, 20_000),
    "attacked": (100, 500),
    "curve": (20, 500),
    "fuzz": (40, 4000),
}
# A part's least size may take this multiple of its share. Beyond that, it shrinks or is left out.
_STRETCH = 2
_WITH_COMPILING = 0.15  # the most that such a part may take in all
FORWARD = 0.4  # of a gradient's time


class Planner:
    """Chooses the size of each part, unless the caller fixed it, and remembers the choices.

    Attributes:
        compiling: The seconds that compiling one gradient took.
    """

    def __init__(self, run: RunContext, plan: dict[str, int], threats: Collection[str] = ()) -> None:
        known = {**dict.fromkeys(_SIZES, math.inf), "certified": math.inf, "effort": STANDARD, "checks": 1}
        if taken := sorted(set(threats) & {*known, "clean", "robust"}):
            raise InputError(f"{taken[0]!r} has a meaning of its own in an audit. Give that threat another name.")
        known |= dict.fromkeys(threats, math.inf)
        for part, value in plan.items():
            if part not in known:
                raise InputError(f"plan has no part {part!r}. Its parts are {', '.join(known)}.")
            if whole_number(part, value, int(part in ("measured", "attacked", "reference"))) > known[part]:
                raise InputError(f"{part} is at most {known[part]}; got {value}.")
        self._run, self._plan, self.compiling = run, plan, 0.0
        self.chosen: dict[str, int] = {}

    def most(self, part: str) -> int:
        """How many inputs to keep at hand."""
        return max(_SIZES[part][1], self._plan.get(part, 0), self._plan.get("attacked", 0))

    def fixed(self, part: str) -> int | None:
        return self._plan.get(part)

    def is_fixed(self, part: str) -> bool:
        """Whether its size does not depend on the model's speed."""
        return part in self._plan or math.isinf(self._run.limit)

    def seconds(self, gradients: float) -> float:
        return gradients * (self._run.gradient_seconds if math.isfinite(self._run.gradient_seconds) else 1e-9)

    def fits(self, share: float, gradients: float, traces: float = 1) -> bool:
        """Whether work, with the compiling of so many gradients' graphs, fits this share of the time limit."""
        needed, left = self.seconds(gradients) + traces * self.compiling, self._run.left
        return not self._run.stopped() and needed <= min(share * self._run.limit, math.inf if left is None else left)

    def size(self, part: str, gradients: float, available: float, least: int = 0, traces: float = 0) -> int:
        """For a part that spends the time of so many gradients on each input. Without `least`, it may be left out."""
        (low, high), share = _SIZES[part], _SHARES[part]
        size = self._plan.get(part, high)
        if not self.is_fixed(part):
            fitting = min(share * self._run.limit, 0.8 * (self._run.left or 0)) / self.seconds(gradients)
            size = int(np.clip(fitting, min(low, _STRETCH * fitting), high))
            size -= size % 10 ** int(math.log10(max(size, 1)))  # round sizes come out the same in most runs
            if not least and (size < low / _STRETCH or not self.fits(_WITH_COMPILING, size * gradients, traces)):
                size = 0
        self.chosen[part] = int(min(max(size, least), available)) if least or not self._run.stopped() else 0
        return self.chosen[part]

    def spare(self) -> float:
        """The seconds left, less what compiling, the page and a machine that slows down may need."""
        return math.inf if self._run.left is None else 0.85 * self._run.left - max(2, 2 * self.compiling)
