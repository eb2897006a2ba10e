"""Noise, blur, weather, light and compression."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from kerascov._src.core.errors import InputError, one_of, whole_number
from kerascov._src.problem.threats.images import ImageThreat
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.problem.transforms.severities import SEVERITIES

Function = Callable[[np.ndarray, int], Any]

#: The kinds under which a mask would no longer fit.
MOVING = ("elastic", "zoom_blur")


class Corruption(NamedTuple):
    kind: str
    severity: int

    def __str__(self) -> str:
        return f"{self.kind} {self.severity}"


class Corruptions(ImageThreat):
    """The threat that an image suffers one corruption at one severity: noise, blur, weather, light or compression.

    Args:
        names: Any of `Corruptions.NAMES`, by default all, and functions of your own, or a dict of such functions by
            name. A function takes NumPy images shaped (n, height, width, channels), in RGB from 0 to 1, and a severity.
            It returns images of the same kind.
        severities: Those to try, from 1, the mildest, to 5.
        space: The `kc.InputSpace` of the images. By default they are pixels from 0 to 1.
        seed: Noise follows this and the image, so it is the same in every run.

    Example:
        ```python
        threat = kc.threats.Corruptions(["gaussian_blur", "darkness"], severities=(1, 3))
        corrupted = threat.sample(x)
        ```
    """

    NAMES = tuple(SEVERITIES)
    averaged = True
    training_draws, clean_share = 2, 0.3
    training_rate = 5e-4  # a repair fine-tunes what the model has learned, where an attack needs new features

    def __init__(
        self,
        names: str | Function | Iterable[str | Function] | Mapping[str, Function] | None = None,
        severities: int | Iterable[int] = (1, 2, 3, 4, 5),
        space: InputSpace | None = None,
        *,
        seed: int = 0,
    ) -> None:
        super().__init__(space)
        self._all, self._kinds = names is None, _named(self.NAMES if names is None else names)
        self.names, self.seed = tuple(self._kinds), whole_number("seed", seed, 0)
        listed = list(severities) if isinstance(severities, Iterable) else [severities]
        if not listed or any(isinstance(one, bool) or one not in (1, 2, 3, 4, 5) for one in listed):
            raise InputError(f"severities must be whole numbers from 1 to 5; got {severities!r}.")
        self.severities = tuple(sorted(set(map(int, listed))))
        self.variations = [Corruption(name, severity) for name in self.names for severity in self.severities]
        self.calls_python = any(callable(kind) or kind == "jpeg" for kind in self._kinds.values())

    def including_unseen(self) -> "Corruptions":
        """These kinds, and all built-in ones beside them."""
        kinds = dict(zip(self.NAMES, self.NAMES, strict=True)) | self._kinds
        wider = Corruptions(kinds, self.severities, self.space, seed=self.seed)
        wider._all = True
        return wider

    def check_shape(self, shape: tuple[int, ...]) -> None:
        super().check_shape(shape)
        channels = self.channels(shape)
        if channels not in (1, 3):
            raise InputError(f"Corruptions needs grey or RGB images, but these have {channels} channels.")
        if channels == 1 and "saturate" in self._kinds.values() and not self._all:
            raise InputError("'saturate' changes colours, and these images are grey. Leave it out of names.")
        sides = shape[1:] if len(shape) == 3 and self.space.data_format == "channels_first" else shape[:2]
        for name, kind in self._kinds.items():
            if callable(kind):
                attempt = _try_out if isinstance(kind, Hashable) else _try_out.__wrapped__
                attempt(name, kind, (*sides, channels), self.severities)

    def search_order(self, shape: tuple[int, ...]) -> list[int]:
        grey = self.channels(shape) == 1
        usable = (i for i, one in enumerate(self.variations) if not (grey and self._kinds[one.kind] == "saturate"))
        return sorted(usable, key=lambda i: -self.variations[i].severity)

    @property
    def moves_pixels(self) -> bool:  # type: ignore[override]
        return any(kind in MOVING for kind in self._kinds.values() if isinstance(kind, str))

    def change(self, images: Any, variation: Any, key: Any) -> Any:
        from keras import ops

        from kerascov._src import backend
        from kerascov._src.core import random
        from kerascov._src.problem.transforms.corruptions import corrupt

        def corrupted(name: str, images: Any, severity: Any, key: Any) -> Any:
            kind = self._kinds[name]
            if callable(kind):
                return backend.on_host(functools.partial(_by_severity, kind), images, severity)
            if kind == "saturate" and images.shape[3] == 1:
                return images
            return corrupt(kind, images, severity, key)

        case = variation // len(self.severities)
        severity = ops.take(np.array(self.severities, "int32"), variation % len(self.severities))
        # By name and not by position, so that a corruption is the same in every list that has it.
        salts = [
            random.keys(self.seed, np.arange(1), "" if callable(kind) else kind)[0] for kind in self._kinds.values()
        ]
        key = random.fold(key, ops.take(np.array(salts), case))  # one draw for all severities, so that it only grows
        return backend.by_case(case, [functools.partial(corrupted, name) for name in self.names], images, severity, key)

    def describe(self) -> str:
        names = {} if self._all and self.names == self.NAMES else {"names": list(self.names)}
        severities = {} if len(self.severities) == 5 else {"severities": self.severities}
        return self.stated(**names, **severities, **({"seed": self.seed} if self.seed else {}))


def _named(names: Any) -> dict[str, Any]:
    if isinstance(names, Mapping):
        pairs = list(names.items())
    else:
        listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        pairs = [(one if isinstance(one, str) else getattr(one, "__name__", "own"), one) for one in listed]
    kinds = {str(name): one if callable(one) else one_of("Each corruption", one, SEVERITIES) for name, one in pairs}
    if not kinds:
        raise InputError("names is empty. Name at least one corruption, or leave it out for all.")
    if len(kinds) < len(pairs):
        raise InputError("Two corruptions have the same name. List each once, or name your functions in a dict.")
    return kinds


def _by_severity(function: Function, images: np.ndarray, severity: np.ndarray) -> np.ndarray:
    changed = np.empty_like(images)
    for own in np.unique(severity).tolist():
        changed[severity == own] = function(images[severity == own], own)
    return changed


@functools.lru_cache(maxsize=64)
def _try_out(name: str, function: Function, shape: tuple[int, ...], severities: tuple[int, ...]) -> None:
    """An error inside a compiled step would come back without its traceback."""
    ramp = np.linspace(0, 1, 2 * math.prod(shape), dtype="float32").reshape(2, *shape)
    for severity in severities:
        try:
            made = np.asarray(function(ramp.copy(), severity))
        except TypeError as error:
            raise InputError(f"The corruption {name!r} is called as function(images, severity): {error}") from error
        if made.shape != ramp.shape or made.dtype.kind != "f" or not np.abs(made).max() < 32:
            raise InputError(
                f"The corruption {name!r} must return finite floats from 0 to 1 in the shape that it is given, "
                f"{ramp.shape}. It returned {made.dtype} of shape {made.shape}."
            )
