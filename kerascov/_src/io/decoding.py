"""One image file: what its header says, and its 8-bit pixels."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from kerascov._src.core.errors import InputError

MOST_PIXELS = 150_000_000
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # others, such as EPS, would run a program
#: By EXIF orientation: whether to swap rows and columns, and the axes to reverse after that.
_TURNS = {
    2: (False, (1,)),
    3: (False, (0, 1)),
    4: (False, (0,)),
    5: (True, ()),
    6: (True, (1,)),
    7: (True, (0, 1)),
    8: (True, (0,)),
}


class Header(NamedTuple):
    """`height` and `width` are those after turning by `orientation`, which is 1 for no turn."""

    height: int
    width: int
    mode: str
    format: str
    orientation: int


def header_of(file: Path, upright: bool) -> Header | None:
    """None if the file is no image."""
    too_large = InputError(f"{file} has over {MOST_PIXELS // 10**6} million pixels, the limit. Shrink or remove it.")
    try:
        with Image.open(file, formats=_FORMATS) as stored:
            (width, height), mode, kind = stored.size, stored.mode, stored.format or ""
            if width * height > MOST_PIXELS:
                raise too_large
            # Pillow turns a TIFF by itself.
            orientation = _orientation(stored) if upright and kind != "TIFF" else 1
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except Exception:  # Pillow's readers fail on damage in many ways
        return None
    if mode == "F":
        raise InputError(f"{file} holds floating-point pixels, whose range is unknown. Pass such data as .npy.")
    if orientation in _TURNS and _TURNS[orientation][0]:
        height, width = width, height
    return Header(height, width, mode, kind, orientation)


def _orientation(stored: Image.Image) -> int:
    """Only this tag is read, and nothing is written back, so that damage to the others costs nothing."""
    with contextlib.suppress(Exception):
        # The PNG reader's own version would decode every file, to look for tags after the pixels.
        found = Image.Image.getexif(stored).get(ExifTags.Base.Orientation)
        return int(found) if found in _TURNS else 1
    return 1


def pixels_of(file: Path, header: Header, channels: int, as_keras: bool) -> np.ndarray | None:
    """uint8 (height, width, channels), or None if the file is damaged."""
    pixels = _by_tensorflow(file, channels) if as_keras and _decoders_differ(header, channels) else None
    if pixels is None:
        pixels = _by_pillow(file, channels)
    if pixels is None or header.orientation not in _TURNS:
        return pixels
    swapped, axes = _TURNS[header.orientation]
    return np.flip(pixels.swapaxes(0, 1) if swapped else pixels, axes)


def _decoders_differ(header: Header, channels: int) -> bool:
    """TensorFlow, which Keras's loader uses, has a faster JPEG transform than Pillow, and rounds to grey otherwise."""
    if header.format == "PNG":
        return header.mode.startswith("I") or (channels == 1 and header.mode not in ("1", "L", "LA"))
    return header.format in ("JPEG", "MPO")


def _by_tensorflow(file: Path, channels: int) -> np.ndarray | None:
    import tensorflow as tf

    try:
        with tf.device("CPU"):
            pixels = tf.io.decode_image(file.read_bytes(), channels, expand_animations=False).numpy()
    except (tf.errors.OpError, OSError):
        return None
    return pixels if pixels.shape[2:] == (channels,) else None


def _by_pillow(file: Path, channels: int) -> np.ndarray | None:
    image: Image.Image
    try:
        with Image.open(file, formats=_FORMATS) as image:
            if image.mode.startswith("I"):  # Pillow would clip 16 bits to 255, not scale them
                image = Image.fromarray(np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
            return np.atleast_3d(np.asarray(image.convert({1: "L", 3: "RGB", 4: "RGBA"}[channels])))
    except MemoryError:
        raise
    except Exception:  # as for the header
        return None
