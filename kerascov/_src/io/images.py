"""Image files of any size, mode and orientation, and their masks. Only the rows that are asked for are in memory."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from keras import ops
from PIL import ExifTags, Image, ImageOps

from kerascov._src.core.errors import InputError, has_tensorflow
from kerascov._src.io import resizing
from kerascov._src.io.arrays import check_size

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # others, such as EPS, would run a program
_MOST_PIXELS = 150_000_000
_FILES_PER_TASK = 64


def is_stray(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def find(folder: Path, suffixes: tuple[str, ...] = SUFFIXES) -> list[Path]:
    """The images under a folder, in a fixed order."""
    found, visited = [], set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        fresh = os.path.realpath(parent) not in visited  # a link may lead back up
        visited.add(os.path.realpath(parent))
        folders[:] = sorted(name for name in folders if fresh and not is_stray(name))
        found += [
            Path(parent, name)
            for name in sorted(files)
            if fresh and name.lower().endswith(suffixes) and not is_stray(name)
        ]
    return found


class File(NamedTuple):
    """One that is known to decode."""

    path: Path
    size: tuple[int, int]  # its height and width as stored
    mode: str
    format: str
    orientation: int  # its EXIF tag, which is 1 for no turn
    highest: int  # its brightest value if it has over 8 bits, and otherwise 0


@dataclass(frozen=True)
class Images:
    """Stands for an array (files, height, width, channels) of values from 0 to 255. Indexing it reads those rows.

    Attributes:
        wanted: The model's height, width and channels; None where the first image decides.
        resize: "keras" for the pixels of Keras's folder loader, or the name of a Pillow filter.
        layer: The `Resizing` layer of a model that takes any size. Files that differ, or are larger, get its size.
        fit: As in a `Recipe`. Without one, images are stretched, or resized by `layer`.
        decoder: As in a `Recipe`.
    """

    files: list[File]
    wanted: tuple[int | None, int | None, int | None]
    layer: Any = None
    fit: str | None = None
    resize: str | None = None
    upright: bool = True
    decoder: str | None = None

    def __len__(self) -> int:
        return len(self.files)

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """The height and width of each file, after any turn."""
        return np.array([one.size[::-1] if self.upright and one.orientation > 4 else one.size for one in self.files])

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        size = self.sizes[0].tolist()
        if self.layer and ((self.sizes != size).any() or np.prod(size) > self.layer.height * self.layer.width):
            size = self.layer.height, self.layer.width
        channels = 1 if self.files[0].mode in ("L", "LA", "1") else 3
        return len(self), *(wanted or own for wanted, own in zip(self.wanted, (*size, channels), strict=True))

    @property
    def resized(self) -> np.ndarray:
        return (self.sizes != self.shape[1:3]).any(axis=1)

    @property
    def misshapen(self) -> np.ndarray:
        """Which files have other proportions than the model's, by half a pixel of its own or more."""
        height, width = self.shape[1:3]
        return np.abs(self.sizes[:, 0] / self.sizes[:, 1] * width - height) >= 0.5

    @property
    def tagged(self) -> np.ndarray:
        return np.array([one.orientation != 1 for one in self.files])

    @property
    def by_model(self) -> bool:
        """Whether the model's own layer does the resizing."""
        own_size = self.layer is not None and self.shape[1:3] == (self.layer.height, self.layer.width)
        return own_size and self.fit is None and self.resize is None

    @functools.cached_property
    def _deep_white(self) -> int:
        """Programs also save 8-bit values in 16 or 32 bits. One file cannot tell, since it may just be dark."""
        return 65535 if max(one.highest for one in self.files) > 255 else 255

    @functools.cached_property
    def lack_tensorflow(self) -> bool:
        """Whether Pillow decodes some files only because TensorFlow is not installed."""
        return not has_tensorflow() and any(map(self._is_for_tensorflow, self.files))

    def _is_for_tensorflow(self, file: File) -> bool:
        as_keras = self.resize in (None, "keras") and self.decoder is None
        return as_keras and _decoders_differ(file, self.shape[3], self._deep_white)

    def __getitem__(self, rows: Any) -> np.ndarray:
        chosen = np.arange(len(self))[rows]
        check_size(f"The {len(chosen):,} images", 4 * len(chosen) * int(np.prod(self.shape[1:])))
        pixels = np.empty((len(chosen), *self.shape[1:]), np.float32)

        def load(at: int) -> None:
            pixels[at] = self._fitted(self._decoded(self.files[chosen[at]]))

        for_each(load, range(len(chosen)), threads=not self.by_model)  # a layer is not to be called from several
        return pixels

    def _decoded(self, file: File) -> np.ndarray:
        channels, pixels = self.shape[3], None
        if self._is_for_tensorflow(file) and not self.lack_tensorflow:
            pixels = _by_tensorflow(file.path, channels)
        if pixels is None:
            pixels = _by_pillow(file.path, channels, self._deep_white)
        if not self.upright or file.orientation == 1:
            return pixels
        # A fresh image has this tag alone, so that damage to the file's other tags costs nothing.
        image = Image.fromarray(pixels[..., 0] if channels == 1 else pixels)
        image.getexif()[ExifTags.Base.Orientation] = file.orientation
        return np.atleast_3d(np.asarray(ImageOps.exif_transpose(image)))

    def _fitted(self, pixels: np.ndarray) -> np.ndarray:
        size, fit = (self.shape[1], self.shape[2]), self.fit or "stretch"
        if pixels.shape[:2] == size and not fit.startswith("center"):
            return pixels
        if self.by_model:
            resized = resizing.by_layer(ops.convert_to_tensor(pixels.astype(np.float32)), self.layer)
            return ops.convert_to_numpy(ops.cast(resized, "float32")).clip(0, 255)  # a bicubic filter overshoots
        if self.resize not in (None, "keras"):
            return resizing.by_pillow(pixels, size, fit, str(self.resize))
        return resizing.by_numpy(pixels, size, fit)


@dataclass(frozen=True)
class Masks:
    """Like `Images`, for the numbers in masks: grey levels, or the positions in a palette."""

    paths: list[Path]
    values: frozenset[int]  # all that occur
    size: tuple[int, ...]  # empty for that of the images

    def read(self, rows: np.ndarray, images: Images) -> np.ndarray:
        """Cropped or padded as their images are."""
        fit = resizing.fit_of(images.layer) if images.by_model else images.fit or "stretch"
        height, width = self.size or images.shape[1:3]

        def load(row: int) -> np.ndarray:
            return resizing.by_pillow(_numbers_in(self.paths[row])[..., None], (height, width), fit, "nearest")[..., 0]

        return np.stack(for_each(load, rows.tolist()))


def masks_for(names: list[str], folder: Path, size: tuple[int, ...], upright: bool) -> Masks:
    """Each is named as its image is."""
    known = {file.relative_to(folder).with_suffix("").as_posix(): file for file in find(folder)}
    stems = [str(PurePosixPath(name).with_suffix("")) for name in names]
    if missing := [name for name, stem in zip(names, stems, strict=True) if stem not in known]:
        raise InputError(f"{folder} has no mask for the image {missing[0]}. Give each mask its image's name.")

    def values_in(path: Path) -> list[int]:
        file = examined(path)
        if file is None or file.format == "JPEG" or Image.getmodebands(file.mode) != 1:
            raise InputError(f"The mask {path} cannot be read as class numbers. Save it as a grey or palette PNG.")
        if upright and file.orientation != 1:
            raise InputError(f"The mask {path} has an EXIF tag that turns it. Save it upright, or pass --no-upright.")
        return np.unique(_numbers_in(path)).tolist()

    paths = [known[stem] for stem in stems]
    return Masks(paths, frozenset().union(*for_each(values_in, paths)), size)


def _numbers_in(path: Path) -> np.ndarray:
    with Image.open(path, formats=_FORMATS) as mask:
        return np.asarray(mask).astype(np.int32)


def for_each(function: Callable[[Any], Any], items: Sequence[Any], threads: bool = True) -> list[Any]:
    def some(start: int) -> list[Any]:
        return [function(item) for item in items[start : start + step]]

    workers = min(os.cpu_count() or 1, 8)
    step = int(np.clip(len(items) // workers, 1, _FILES_PER_TASK))
    with warnings.catch_warnings(), ThreadPoolExecutor(workers) as pool:
        warnings.simplefilter("ignore")  # Pillow's, on odd metadata
        parts = (pool.map if threads else map)(some, range(0, len(items), step))
        return [result for part in parts for result in part]


def examined(path: Path) -> File | None:
    """None if it is damaged or no image."""
    too_large = InputError(f"{path} has over {_MOST_PIXELS // 10**6} million pixels, the limit. Shrink or remove it.")
    try:
        with Image.open(path, formats=_FORMATS) as stored:
            (width, height), mode, kind = stored.size, stored.mode, stored.format or ""
            if width * height > _MOST_PIXELS:
                raise too_large
            orientation = 1 if kind == "TIFF" else _orientation(stored)  # Pillow turns a TIFF by itself
            stored.draft(None, (1, 1))  # a JPEG shows its damage at an eighth of its size too
            stored.load()
            values = np.asarray(stored) if mode.startswith("I") else np.zeros(1)
    except (InputError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except Exception:  # Pillow's readers fail on damage in many ways
        return None
    if mode == "F" or values.min() < 0 or values.max() > 65535:
        kind = "floating-point pixels" if mode == "F" else "values outside 0..65535"
        raise InputError(f"{path} holds {kind}, whose range is unknown. Pass such data as .npy.")
    return File(path, (height, width), mode, kind, orientation, int(values.max()))


def _orientation(stored: Image.Image) -> int:
    with contextlib.suppress(Exception):
        # The PNG reader's own version also takes tags after the pixels, which an export's decoder does not.
        found = Image.Image.getexif(stored).get(ExifTags.Base.Orientation, 1)
        return int(found) if found in range(2, 9) else 1
    return 1


def _decoders_differ(file: File, channels: int, deep_white: int) -> bool:
    """TensorFlow, which Keras's loader uses, has a faster JPEG transform than Pillow, and rounds to grey otherwise."""
    if file.format != "PNG":
        return file.format in ("JPEG", "MPO")
    if file.mode.startswith("I"):
        return deep_white > 255
    return channels == 1 and file.mode not in ("1", "L", "LA")


def _by_tensorflow(path: Path, channels: int) -> np.ndarray | None:
    import tensorflow as tf

    try:
        with tf.device("CPU"):
            pixels = tf.io.decode_image(path.read_bytes(), channels, expand_animations=False).numpy()
    except tf.errors.OpError:
        return None
    return pixels if pixels.shape[2:] == (channels,) else None


def _by_pillow(path: Path, channels: int, deep_white: int) -> np.ndarray:
    image: Image.Image
    with Image.open(path, formats=_FORMATS) as image:
        if image.mode.startswith("I"):  # Pillow would clip 16 bits to 255, not scale them
            image = Image.fromarray(np.rint(np.asarray(image) * (255 / deep_white)).astype(np.uint8))
        return np.atleast_3d(np.asarray(image.convert({1: "L", 3: "RGB", 4: "RGBA"}[channels])))
