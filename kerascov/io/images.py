"""Image files of any size, mode and orientation, as 8-bit arrays of one shape."""

import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from kerascov.core.errors import InputError
from kerascov.io.arrays import check_size

MOST_PIXELS = 150_000_000
SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # others, such as EPS, would run a program

#: Height, width and channels; None where the first image decides.
Shape = tuple[int | None, int | None, int | None]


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


def read(files: Sequence[Path], shape: Shape, interpolation: str) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """(images, which files gave one, notes)."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Pillow's, on odd metadata
        if None in shape:
            first = next(filter(None, map(_opened, files)), None) or Image.new("L", (1, 1))
            own = first.height, first.width, 1 if first.mode in ("L", "LA", "1") else 3
            shape = tuple(wanted or side for wanted, side in zip(shape, own, strict=True))  # type: ignore[assignment]
        height, width, channels = (side or 0 for side in shape)
        if channels not in (1, 3, 4):
            raise InputError(f"The model takes {channels} channels, which image files do not have. Pass arrays.")
        check_size(f"The {len(files):,} images", 4 * len(files) * height * width * channels)
        images, resized = np.zeros((len(files), height, width, channels), np.uint8), []

        def load(row: int) -> bool:
            image = _opened(files[row])
            if image is None:
                return False
            image = image.convert({1: "L", 3: "RGB", 4: "RGBA"}[channels])
            if image.size != (width, height):
                resized.append(row)
                image = image.resize((width, height), Image.Resampling[interpolation.upper()])
            images[row] = np.asarray(image).reshape(height, width, channels)
            return True

        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            loaded = np.array(list(pool.map(load, range(len(files)))))
    if not loaded.any():
        raise InputError(f"None of the {len(files):,} image files can be read, such as {files[0]}.")
    notes = [f"Resized {len(resized):,} images to {height}×{width} ({interpolation})."] * bool(resized)
    if not loaded.all():
        notes.append(f"Left out {(~loaded).sum():,} files that cannot be read, such as {files[int(loaded.argmin())]}.")
    return images[loaded], loaded, notes


def _opened(file: Path) -> Image.Image | None:
    too_large = InputError(f"{file} has over {MOST_PIXELS // 10**6} million pixels, the limit. Shrink or remove it.")
    try:
        with Image.open(file, formats=_FORMATS) as stored:
            if stored.width * stored.height > MOST_PIXELS:
                raise too_large
            image = ImageOps.exif_transpose(stored)
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, SyntaxError, ValueError):
        return None
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 255, not scale them
        return Image.fromarray(np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
    if image.mode == "F":
        raise InputError(f"{file} holds floating-point pixels, whose range is unknown. Pass such data as .npy.")
    return image
