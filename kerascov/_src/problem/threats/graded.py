"""What corruptions, sensor faults and damaged sound share: named kinds, each at several severities."""

import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from kerascov._src import backend
from kerascov._src.core import random
from kerascov._src.core.errors import InputError, one_of

Function = Callable[[np.ndarray, int], Any]
Names = str | Function | Iterable[str | Function] | Mapping[str, Function] | None


class Fault(NamedTuple):
    kind: str
    severity: int
    way: str = ""

    @property
    def cell(self) -> tuple[str, int]:
        return f"{self.kind} {self.way}".strip(), self.severity

    def __str__(self) -> str:
        return f"{self.cell[0]} {self.severity}"


def named(names: Any, known: Collection[str], noun: str) -> dict[str, Any]:
    """Each kind by its name: one of the `known` names, or a function of the user's."""
    if isinstance(names, Mapping):
        pairs = list(names.items())
    else:
        listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        pairs = [(one if isinstance(one, str) else getattr(one, "__name__", "own"), one) for one in listed]
    kinds = {str(name): one if callable(one) else one_of(f"Each {noun}", one, known) for name, one in pairs}
    if not kinds:
        raise InputError(f"names is empty. Name at least one {noun}, or leave it out for all.")
    if len(kinds) < len(pairs):
        raise InputError(f"Two {noun}s have the same name. List each once, or name your functions in a dict.")
    return kinds


def graded(severities: Any, most: int) -> tuple[int, ...]:
    listed = list(severities) if isinstance(severities, Iterable) else [severities]
    if not listed or any(isinstance(one, bool) or one not in range(1, most + 1) for one in listed):
        raise InputError(f"severities must be whole numbers from 1 to {most}; got {severities!r}.")
    return tuple(sorted(set(map(int, listed))))


def in_words(names: Collection[str], severities: Iterable[int]) -> str:
    kinds = ", ".join(names).replace("_", " ") if len(names) < 5 else f"{len(names)} kinds"
    return f"({kinds}) at severity {', '.join(map(str, severities))}"


def salted(key: Any, seed: int, names: Iterable[str], case: Any) -> Any:
    """By name and not by position, so that a kind is the same in every list that has it, and at every severity."""
    return random.fold(key, ops.take(np.array([random.keys(seed, np.arange(1), name)[0] for name in names]), case))


def in_python(function: Function, x: Any, severity: Any) -> Any:
    """A function of NumPy arrays and one severity, from inside a compiled step."""
    return backend.on_host(functools.partial(_by_severity, function), x, severity)


def _by_severity(function: Function, x: np.ndarray, severity: np.ndarray) -> np.ndarray:
    changed = np.empty_like(x)
    for own in np.unique(severity).tolist():
        changed[severity == own] = function(x[severity == own], own)
    return changed


def try_out(kinds: dict[str, Any], shape: tuple[int, ...], severities: tuple[int, ...], of_images: bool) -> None:
    """An error inside a compiled step would come back without its traceback."""
    for name, kind in kinds.items():
        if callable(kind):
            (_try_out if isinstance(kind, Hashable) else _try_out.__wrapped__)(name, kind, shape, severities, of_images)


@functools.lru_cache(maxsize=64)
def _try_out(name: str, function: Function, shape: tuple[int, ...], severities: Any, of_images: bool) -> None:
    ramp = np.linspace(0, 1, 2 * math.prod(shape), dtype="float32").reshape(2, *shape)
    noun, argument, most = ("corruption", "images", 32) if of_images else ("fault", "x", math.inf)
    for severity in severities:
        try:
            made = np.asarray(function(ramp.copy(), severity))
        except TypeError as error:
            raise InputError(f"The {noun} {name!r} is called as function({argument}, severity): {error}") from error
        if made.shape != ramp.shape or made.dtype.kind != "f" or not np.abs(made).max() < most:
            raise InputError(
                f"The {noun} {name!r} must return finite floats{' from 0 to 1' if of_images else ''} in the shape that "
                f"it is given, {ramp.shape}. It returned {made.dtype} of shape {made.shape}."
            )
