"""Rotations, shifts and occlusion."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from kerascov._src.core.errors import InputError, one_of, real_number
from kerascov._src.problem.threats.images import ImageThreat
from kerascov._src.problem.threats.space import InputSpace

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
        from keras import ops

        from kerascov._src.problem.transforms.geometry import warp

        rotation, right, down = np.transpose(self.variations)
        cos, sin = np.cos(np.radians(rotation)), np.sin(np.radians(rotation))
        maps = np.array([[cos, sin, -cos * down - sin * right], [-sin, cos, sin * down - cos * right]], "float32")
        return warp(images, ops.take(maps.transpose(2, 0, 1), variation, axis=0), self.fill == "reflect")

    def describe(self) -> str:
        fill = {} if self.fill == "black" else {"fill": self.fill}
        return self.stated(rotation=_short(self.rotation), shift=_short(self.shift), **fill)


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
        from keras import ops

        from kerascov._src.problem.transforms import geometry, tones

        places = ops.take(np.array(self.variations, "float32") / max(1 - self.size, 1e-9), variation, axis=0)
        colour = tones.mean_colour(images) if self.fill is None else np.array(self.fill, "float32")
        return geometry.occlude(images, places[:, 0], places[:, 1], self.size, colour)

    def describe(self) -> str:
        return self.stated(size=self.size, **({} if self.fill is None else {"fill": self.fill}))


def _short(number: float) -> float:
    return number if number % 1 else int(number)
