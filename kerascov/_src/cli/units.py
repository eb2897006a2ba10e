"""The units of a file's numbers: their scale, their valid range, and whether they are pixels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kerascov._src.cli import console
from kerascov._src.cli.options import DataOptions, numbers
from kerascov._src.core.errors import InputError
from kerascov._src.problem.threats.space import InputSpace, show

#: The scale that a model wants, given the stated space and the value of white in the file.
Inference = Callable[[InputSpace, int], float]


class Units(NamedTuple):
    space: InputSpace
    scale: float
    is_pixels: bool
    bounds_follow_data: bool


def settled(
    raw: np.ndarray, options: DataOptions, from_files: bool, channels_first: bool, infer: Inference | None
) -> Units:
    """From the flags, and where they are silent, from the values. `infer` is None without a model to ask."""
    low, high = float(raw.min()), float(raw.max())
    mean, std = (np.squeeze(numbers(f"--{name}", getattr(options, name))) for name in ("mean", "std"))
    like_pixels = (raw.dtype == np.uint8 and high > 32) or (low, high) in ((0, 1), (0, 255))
    flat_image = raw.ndim == 2 and raw.shape[1] >= 256 and like_pixels
    image = from_files or flat_image or (raw.ndim in (3, 4) and sorted(raw.shape[1:])[-2] >= 8)
    of_bytes = from_files or (raw.dtype == np.uint8 and raw.ndim > 2)
    eight_bit = image and low >= 0 and (32 < high <= 255 or (of_bytes and high > 1))
    order, layout = "bgr" if options.bgr else "rgb", "channels_first" if channels_first else "channels_last"
    scale = 1 / 255 if eight_bit and np.max(mean) <= 1 else 1.0
    untouched = options.bounds is None and not mean.any() and (std == 1).all()
    up_to_one = image and raw.dtype.kind == "f" and not from_files and 0 <= low <= high <= 1 and untouched
    if options.scale is None and infer is not None and (scale < 1 or up_to_one):
        scale = infer(InputSpace((0, 1), mean, std, order, layout), 255 if eight_bit else 1)
    if options.scale is not None:
        scale, *more = numbers("--scale", options.scale)
        if more or not 0 < scale < np.inf:
            raise InputError(f"--scale is one positive number, such as 1/255; got {options.scale!r}.")
        scale = 1 / scale if eight_bit and scale > 1 else scale  # nobody multiplies 8-bit pixels by 255
    usual = (
        [(0, 255)]
        if eight_bit
        else [(0, 65535)]
        if image and raw.dtype == np.uint16 and high > 255
        else [ends for ends in ((0, 1), (-1, 1)) if image and ends[0] <= low <= high <= ends[1]]
    )
    bounds: Any = np.multiply(usual[0] if usual else (low, high) if image else (-np.inf, np.inf), scale)
    if options.bounds is not None and len(bounds := numbers("--bounds", options.bounds)) != 2:
        raise InputError(f"--bounds is LOW,HIGH, such as 0,1; got {options.bounds!r}.")
    times = "" if scale == 1 else f" / {1 / scale:g}" if scale < 1 else f" × {scale:g}"
    formula = f"value{times}" if not mean.any() and (std == 1).all() else f"(value{times} − {show(mean)}) / {show(std)}"
    console.note(f"The model gets {formula}. Scaled values are valid from {bounds[0]:g} to {bounds[1]:g}.")
    space = InputSpace(tuple(bounds), mean, std, order, layout)
    is_pixels = image and bool(np.isfinite(bounds).all())
    return Units(space, scale, is_pixels, image and not usual and options.bounds is None)
