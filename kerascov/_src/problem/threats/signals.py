"""The base of the threats on series and sound."""

import abc
import copy
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from keras import ops

from kerascov._src import backend
from kerascov._src.core.errors import whole_number
from kerascov._src.core.random import Draws
from kerascov._src.problem.threats import graded
from kerascov._src.problem.threats.base import FiniteThreat, drawn_variation
from kerascov._src.problem.threats.graded import Fault
from kerascov._src.problem.threats.space import InputSpace


class SignalThreat(FiniteThreat):
    """`WAYS` has the built-in kinds, each with the ways in which it is tried."""

    WAYS: Mapping[str, tuple[str, ...]]
    HARSHEST: int
    space = InputSpace((-np.inf, np.inf))
    averaged = True
    training_draws, clean_share, training_rate = 2, 0.3, 1e-3
    _free: Any = True

    def __init__(self, names: graded.Names, severities: Any, seed: int) -> None:
        self._kinds = graded.named(list(self.WAYS) if names is None else names, self.WAYS, "fault")
        self.severities, self.seed = graded.graded(severities, self.HARSHEST), whole_number("seed", seed, 0)
        self._list_variations()

    def _list_variations(self) -> None:
        self.names = tuple(self._kinds)
        self._cases = [
            (name, way) for name, kind in self._kinds.items() for way in (("",) if callable(kind) else self.WAYS[kind])
        ]
        self.variations = [Fault(name, severity, way) for name, way in self._cases for severity in self.severities]

    @abc.abstractmethod
    def change(self, kind: str, way: str, x: Any, severity: Any, key: Any, free: Any) -> Any:
        """A built-in kind, on (inputs, steps, channels). `free` is False at padding and at empty cells."""

    @abc.abstractmethod
    def key_of(self, x: Any, free: Any) -> Any:
        """One that follows each input's own values."""

    def readings(self, x: Any, free: Any) -> Any:
        """Which values may change, given those that the model and its data leave `free`."""
        return free

    @property
    def calls_python(self) -> bool:  # type: ignore[override]
        return any(map(callable, self._kinds.values()))

    def including_unseen(self) -> "SignalThreat":
        """These kinds, and all built-in ones beside them."""
        wider = copy.copy(self)
        wider._kinds = dict(zip(self.WAYS, self.WAYS, strict=True)) | self._kinds
        wider._list_variations()
        return wider

    def confined_to(self, free: Any) -> "SignalThreat":
        confined = copy.copy(self)
        confined._free = free > 0
        return confined

    def check_shape(self, shape: tuple[int, ...]) -> None:
        graded.try_out(self._kinds, (shape[0], math.prod(shape[1:])), self.severities, of_images=False)

    def search_order(self, shape: tuple[int, ...]) -> list[int]:
        return sorted(range(len(self.variations)), key=lambda i: -self.variations[i].severity)

    def apply(self, x0: Any, variation: Any) -> Any:
        return self._applied(x0, ops.convert_to_tensor(variation), None)

    def draw_for_training(self, x0: Any, random: Draws) -> Any:
        """With new noise and other channels each time, or a model could learn each input's pattern."""
        return self._applied(x0, drawn_variation(self, x0, random), random.integers(2**23))

    def _applied(self, x0: Any, variation: Any, key: Any) -> Any:
        def changed(name: str, way: str, x: Any, severity: Any, key: Any, free: Any) -> Any:
            if callable(kind := self._kinds[name]):
                return graded.in_python(kind, x, severity)
            return self.change(kind, way, x, severity, key, free)

        shape = tuple(x0.shape[1:])
        parts = x0, ops.logical_and(self._free, ~ops.isnan(x0))
        x, free = (ops.reshape(part, (-1, shape[0], math.prod(shape[1:]))) for part in parts)
        free, case = self.readings(x, free), variation // len(self.severities)
        severity = ops.take(np.array(self.severities, "int32"), variation % len(self.severities))
        salts = ("" if callable(self._kinds[name]) else self._kinds[name] + way for name, way in self._cases)
        key = graded.salted(self.key_of(x, free) if key is None else key, self.seed, salts, case)
        made = backend.by_case(case, [functools.partial(changed, *one) for one in self._cases], x, severity, key, free)
        return ops.reshape(ops.where(free, made, x), (-1, *shape))

    def stated(self, first: str, **settings: Any) -> str:
        """A call that makes this threat again. `settings` that are None have their defaults."""
        settings["names"] = None if self.names == tuple(self.WAYS) else list(self.names)
        settings |= {"severities": None if len(self.severities) == self.HARSHEST else self.severities}
        given = (f"{name}={value!r}" for name, value in settings.items() if value is not None)
        return f"{type(self).__name__}({', '.join([first, *given, *([f'seed={self.seed}'] if self.seed else [])])})"


def by_severity(table: Any, severity: Any) -> Any:
    """Each input's entry, fit to broadcast over its steps and channels."""
    return ops.take(np.array(table, "float32"), severity - 1)[:, None, None]
