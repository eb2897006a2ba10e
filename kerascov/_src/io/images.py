"""Image files of any size, mode and orientation, as arrays of one shape with values from 0 to 255."""

import os
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from kerascov._src.core.errors import InputError
from kerascov._src.io import decoding, resizing
from kerascov._src.io.arrays import check_size

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")

#: Height, width and channels; None where the first image decides.
Shape = tuple[int | None, int | None, int | None]
#: "keras" for the pixels of Keras's folder loader, the name of a Pillow filter, or a model's own function.
Resize = str | Callable[[np.ndarray], np.ndarray]


def is_stray(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def find(folder: Path) -> list[Path]:
    """The images under a folder, in a fixed order."""
    found, visited = [], set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        fresh = os.path.realpath(parent) not in visited  # a link may lead back up
        visited.add(os.path.realpath(parent))
        folders[:] = sorted(name for name in folders if fresh and not is_stray(name))
        found += [
            Path(parent, name)
            for name in sorted(files)
            if fresh and name.lower().endswith(SUFFIXES) and not is_stray(name)
        ]
    return found


def read(
    files: Sequence[Path], shape: Shape, resize: Resize, upright: bool = True, own_size: tuple[int, int] | None = None
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """(images, which files gave one, notes). They are uint8 unless resizing may have left fractions.

    `own_size` is what a model that takes any size makes of it. Files that differ, or are larger, are brought to that.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Pillow's, on odd metadata
        headers = [decoding.header_of(file, upright) for file in files]
        first = next(filter(None, headers), None)
        own = (first.height, first.width, 1 if first.mode in ("L", "LA", "1") else 3) if first else (1, 1, 1)
        if own_size and (len({one[:2] for one in headers if one}) > 1 or own[0] * own[1] > own_size[0] * own_size[1]):
            own = (*own_size, own[2])
        height, width, channels = (wanted or side for wanted, side in zip(shape, own, strict=True))
        if channels not in (1, 3, 4):
            raise InputError(f"The model takes {channels} channels, which image files do not have. Pass arrays.")
        check_size(f"The {len(files):,} images", 4 * len(files) * height * width * channels)
        resize = "keras" if callable(resize) and (height, width) != own_size else resize
        resized = sum(header[:2] != (height, width) for header in headers if header)
        fractions = resized and (resize == "keras" or callable(resize))
        images = np.zeros((len(files), height, width, channels), np.float32 if fractions else np.uint8)

        def load(row: int) -> bool:
            header = headers[row]
            pixels = None if header is None else decoding.pixels_of(files[row], header, channels, resize == "keras")
            if pixels is not None:
                images[row] = _resized(pixels, height, width, resize)
            return pixels is not None

        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            # A Keras layer is not to be called from several threads.
            loaded = np.array(list((map if callable(resize) else pool.map)(load, range(len(files)))))
    if not loaded.any():
        raise InputError(f"None of the {len(files):,} image files can be read, such as {files[0]}.")
    method = (
        "as the model itself does"
        if callable(resize)
        else "as Keras's folder loader does"
        if resize == "keras"
        else f"with Pillow's {resize} filter"
    )
    notes = [f"Resized {resized:,} images to {height}×{width}, {method}."] * bool(resized)
    if turned := sum(header.orientation != 1 for header in headers if header):
        notes.append(
            f"Turned {turned:,} images upright by their EXIF tag. Keras's loaders do not, and nor does --no-upright."
        )
    if not loaded.all():
        notes.append(f"Left out {(~loaded).sum():,} files that cannot be read, such as {files[int(loaded.argmin())]}.")
    return images if loaded.all() else images[loaded], loaded, notes


def _resized(pixels: np.ndarray, height: int, width: int, resize: Resize) -> np.ndarray:
    if pixels.shape[:2] == (height, width):
        return pixels
    if callable(resize):
        return resize(pixels).clip(0, 255)  # a bicubic filter overshoots at edges
    if resize == "keras":
        return resizing.as_keras_loader(pixels, height, width)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    return np.atleast_3d(np.asarray(image.resize((width, height), Image.Resampling[resize.upper()])))
