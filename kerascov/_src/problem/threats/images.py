"""The threats on images: corruptions, rotations, shifts and occlusion."""

import abc
import copy
import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from kerascov._src import backend
from kerascov._src.core.errors import InputError, one_of, real_number, whole_number
from kerascov._src.core.random import Draws, key_of
from kerascov._src.problem.threats import graded
from kerascov._src.problem.threats.base import FiniteThreat, drawn_variation
from kerascov._src.problem.threats.space import InputSpace, array_bounds, is_image
from kerascov._src.problem.transforms import corruptions, spatial
from kerascov._src.problem.transforms.corruptions import SEVERITIES, corrupt
from kerascov._src.problem.transforms.spatial import warp


class ImageThreat(FiniteThreat):
    def __init__(self, space: InputSpace | None) -> None:
        if space is not None and not isinstance(space, InputSpace):
            raise InputError(f"space must be a kc.InputSpace; got {space!r}.")
        self.space = space or InputSpace()
        if not np.isfinite(self.space.bounds).all():
            raise InputError(f"{type(self).__name__} needs the values of black and white: give space finite bounds.")

    @abc.abstractmethod
    def change(self, images: Any, variation: Any, key: Any) -> Any:
        """`apply` for pictures shaped (inputs, height, width, channels), in RGB. Each has a key of `core.random`."""

    def channels(self, shape: tuple[int, ...]) -> int:
        return 1 if len(shape) == 2 else shape[0 if self.space.data_format == "channels_first" else -1]

    def sides(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[1:] if len(shape) == 3 and self.space.data_format == "channels_first" else shape[:2]

    def as_at(self, side: int, own: int) -> "ImageThreat":
        """The threat that does to images of the shorter side `own` what this one does to those of `side`."""
        return self

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if not is_image(shape):
            raise InputError(
                f"{type(self).__name__} needs images of at least 4 × 4 pixels, but each input has shape {shape}. "
                "For other data, use kc.Threat."
            )
        if self.channels(shape) > 4:
            other = "channels_last" if self.space.data_format == "channels_first" else "channels_first"
            raise InputError(
                f"{type(self).__name__} needs images of at most 4 channels, but inputs of shape {shape} have "
                f"{self.channels(shape)}. If they are images, pass space=kc.InputSpace(data_format={other!r})."
            )

    def apply(self, x0: Any, variation: Any) -> Any:
        return self._applied(x0, variation, key_of(x0))

    def draw_for_training(self, x0: Any, random: Draws) -> Any:
        """With new noise each time, or a model could learn each image's pattern."""
        return self._applied(x0, drawn_variation(self, x0, random), random.integers(2**23))

    def _applied(self, x0: Any, variation: Any, key: Any) -> Any:
        shape, space = tuple(x0.shape[1:]), self.space
        self.check_shape(shape)
        low, high = np.array(array_bounds(space, shape), "float32")
        first, bgr = space.data_format == "channels_first" and len(shape) == 3, space.channel_order == "bgr"
        unit = not low.any() and (high == 1).all()
        images = ops.clip(x0 if unit else (x0 - low) * (1 / np.where(high > low, high - low, 1)), 0.0, 1.0)
        images = ops.transpose(images, (0, 2, 3, 1)) if first else ops.reshape(images, (-1, *shape, 1)[:4])
        images = ops.flip(images, 3) if bgr else images
        changed = ops.clip(self.change(images, ops.convert_to_tensor(variation), key), 0.0, 1.0)
        changed = ops.flip(changed, 3) if bgr else changed
        changed = ops.transpose(changed, (0, 3, 1, 2)) if first else ops.reshape(changed, (-1, *shape))
        return changed if unit else low + changed * (high - low)

    def stated(self, **arguments: Any) -> str:
        """A call that makes this threat again."""
        space = {} if repr(self.space) == repr(InputSpace()) else {"space": self.space}
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in (arguments | space).items())})"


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
        side: Take the constants for images of this side, whatever their own. They are harsher above 64 pixels, so
            give models of two sizes the same one.

    Example:
        ```python
        threat = kc.threats.Corruptions(["gaussian_blur", "darkness"], severities=(1, 3))
        corrupted = threat.sample(x)
        ```
    """

    NAMES = tuple(SEVERITIES)
    averaged = True
    side: int | None = None  # an instance has it only if given, which keeps the identity that older files hold
    training_draws, clean_share = 2, 0.3
    training_rate = 5e-4  # a repair fine-tunes what the model has learned, where an attack needs new features

    def __init__(
        self,
        names: graded.Names = None,
        severities: int | Iterable[int] = (1, 2, 3, 4, 5),
        space: InputSpace | None = None,
        *,
        seed: int = 0,
        side: int | None = None,
    ) -> None:
        super().__init__(space)
        if side is not None:
            self.side = whole_number("side", side)
        self._all = names is None
        self._kinds = graded.named(self.NAMES if names is None else names, SEVERITIES, "corruption")
        self.names, self.seed = tuple(self._kinds), whole_number("seed", seed, 0)
        self.severities = graded.graded(severities, 5)
        self.variations = [Corruption(name, severity) for name in self.names for severity in self.severities]
        self.calls_python = any(callable(kind) or kind == "jpeg" for kind in self._kinds.values())

    def including_unseen(self) -> "Corruptions":
        """These kinds, and all built-in ones beside them."""
        kinds = dict(zip(self.NAMES, self.NAMES, strict=True)) | self._kinds
        wider = Corruptions(kinds, self.severities, self.space, seed=self.seed, side=self.side)
        wider._all = True
        return wider

    def as_at(self, side: int, own: int) -> "Corruptions":
        pinned = copy.copy(self)
        pinned.side = self.side or side
        return pinned

    def check_shape(self, shape: tuple[int, ...]) -> None:
        super().check_shape(shape)
        channels = self.channels(shape)
        if channels not in (1, 3):
            raise InputError(f"Corruptions needs grey or RGB images, but these have {channels} channels.")
        if channels == 1 and "saturate" in self._kinds.values() and not self._all:
            raise InputError("'saturate' changes colours, and these images are grey. Leave it out of names.")
        graded.try_out(self._kinds, (*self.sides(shape), channels), self.severities, of_images=True)

    def search_order(self, shape: tuple[int, ...]) -> list[int]:
        grey = self.channels(shape) == 1
        usable = (i for i, one in enumerate(self.variations) if not (grey and self._kinds[one.kind] == "saturate"))
        return sorted(usable, key=lambda i: -self.variations[i].severity)

    @property
    def moves_pixels(self) -> bool:  # type: ignore[override]
        return any(kind in MOVING for kind in self._kinds.values() if isinstance(kind, str))

    def change(self, images: Any, variation: Any, key: Any) -> Any:
        def corrupted(name: str, images: Any, severity: Any, key: Any) -> Any:
            kind = self._kinds[name]
            if callable(kind):
                return graded.in_python(kind, images, severity)
            if kind == "saturate" and images.shape[3] == 1:
                return images
            return corrupt(kind, images, severity, key, self.side)

        case = variation // len(self.severities)
        severity = ops.take(np.array(self.severities, "int32"), variation % len(self.severities))
        key = graded.salted(key, self.seed, ("" if callable(kind) else kind for kind in self._kinds.values()), case)
        return backend.by_case(case, [functools.partial(corrupted, name) for name in self.names], images, severity, key)

    def describe(self) -> str:
        names = {} if self._all and self.names == self.NAMES else {"names": list(self.names)}
        severities = {} if len(self.severities) == 5 else {"severities": self.severities}
        return self.stated(
            **names, **severities, **{name: n for name in ("seed", "side") if (n := getattr(self, name))}
        )

    def __str__(self) -> str:
        return f"image corruptions {graded.in_words(self.names, self.severities)}"


_ANGLES, _SHIFTS = 31, 5


class Movement(NamedTuple):
    rotation: float
    right: float
    down: float

    @property
    def cell(self) -> tuple[str, str]:
        return f"right {self.right:g}, down {self.down:g}", f"{self.rotation:.3g}°"

    def __str__(self) -> str:
        return f"rotation {self.cell[1]}, {self.cell[0]}"


class Spatial(ImageThreat):
    """The threat that an image is rotated and then shifted.

    Its variations are the grid of Engstrom et al.: 31 angles and 5 × 5 shifts, with bilinear sampling.

    Args:
        rotation: The largest angle, in degrees. Positive ones turn anticlockwise.
        shift: The largest shift along each axis, in pixels.
        space: The `kc.InputSpace` of the images. By default they are pixels from 0 to 1.
        fill: "black" or "reflect", for what comes into view.

    Example:
        ```python
        moved = kc.threats.Spatial(rotation=15, shift=1).sample(x)
        ```
    """

    training_draws = 10

    moves_pixels = True

    def __init__(
        self, rotation: float = 30, shift: float = 3, space: InputSpace | None = None, *, fill: str = "black"
    ) -> None:
        super().__init__(space)
        self.rotation, self.shift = real_number("rotation", rotation, 0, 180), real_number("shift", shift, 0)
        self.fill = one_of("fill", fill, ("black", "reflect"))
        angles, shifts = (
            np.unique(np.linspace(-most, most, count).round(9) + 0.0).tolist()
            for most, count in ((self.rotation, _ANGLES), (self.shift, _SHIFTS))
        )
        self.variations = [Movement(*point) for point in itertools.product(angles, shifts, shifts)]

    def search_order(self, shape: tuple[int, ...]) -> list[int]:
        """The largest movements do most harm."""
        size = np.abs(self.variations) / np.maximum([self.rotation, 2 * self.shift, 2 * self.shift], 1e-9)
        return np.argsort(-size.sum(axis=1), kind="stable").tolist()

    def change(self, images: Any, variation: Any, key: Any) -> Any:
        rotation, right, down = np.transpose(self.variations)
        cos, sin = np.cos(np.radians(rotation)), np.sin(np.radians(rotation))
        maps = np.array([[cos, sin, -cos * down - sin * right], [-sin, cos, sin * down - cos * right]], "float32")
        return warp(images, ops.take(maps.transpose(2, 0, 1), variation, axis=0), self.fill == "reflect")

    def describe(self) -> str:
        fill = {} if self.fill == "black" else {"fill": self.fill}
        return self.stated(rotation=_short(self.rotation), shift=_short(self.shift), **fill)

    def as_at(self, side: int, own: int) -> "Spatial":
        return Spatial(self.rotation, self.shift * own / side, self.space, fill=self.fill)

    def __str__(self) -> str:
        ways = {
            f"rotations of up to {self.rotation:g}°": self.rotation,
            f"shifts of up to {self.shift:g} px": self.shift,
        }
        return " and ".join(way for way, most in ways.items() if most) or "no movement"


class Patch(NamedTuple):
    """Its upper left corner, as shares of the image's sides."""

    top: float
    left: float

    @property
    def cell(self) -> tuple[str, str]:
        return f"top {self.top:.1%}", f"left {self.left:.1%}"

    def __str__(self) -> str:
        return f"patch at {', '.join(self.cell)}"


class Occlusion(ImageThreat):
    """The threat that a patch of one colour hides part of an image. Its places are half a patch apart.

    Args:
        size: The patch's height and width, as a share of the image's.
        space: The `kc.InputSpace` of the images. By default they are pixels from 0 to 1.
        fill: A grey level or an RGB colour, from 0 to 1. By default each image's own mean colour.

    Example:
        ```python
        kc.sweep(model, x, y, kc.threats.Occlusion(0.25)).robust_accuracy
        ```
    """

    def __init__(self, size: float = 0.25, space: InputSpace | None = None, *, fill: Any = None) -> None:
        super().__init__(space)
        self.size = real_number("size", size, 0.02, 1)
        self.fill = None if fill is None else tuple(real_number("fill", one, 0, 1) for one in np.ravel(fill).tolist())
        room = 1 - self.size
        starts = [min(step * self.size / 2, room) for step in range(math.ceil(2 * room / self.size - 1e-9) + 1)]
        self.variations = [Patch(top, left) for top in starts for left in starts]

    def check_shape(self, shape: tuple[int, ...]) -> None:
        super().check_shape(shape)
        if self.fill is not None and len(self.fill) not in (1, self.channels(shape)):
            raise InputError(f"fill has {len(self.fill)} values, but the images have {self.channels(shape)} channels.")

    def search_order(self, shape: tuple[int, ...]) -> list[int]:
        """The subject is most often in the middle."""
        return np.argsort(np.hypot(*(np.transpose(self.variations) - (1 - self.size) / 2)), kind="stable").tolist()

    def change(self, images: Any, variation: Any, key: Any) -> Any:
        places = ops.take(np.array(self.variations, "float32") / max(1 - self.size, 1e-9), variation, axis=0)
        colour = corruptions.mean_colour(images) if self.fill is None else np.array(self.fill, "float32")
        return spatial.occlude(images, places[:, 0], places[:, 1], self.size, colour)

    def describe(self) -> str:
        return self.stated(size=self.size, **({} if self.fill is None else {"fill": self.fill}))

    def __str__(self) -> str:
        return f"a patch that hides {self.size:.0%} of the image's height and width"


def _short(number: float) -> float:
    return number if number % 1 else int(number)
