"""Bringing one image to a model's size, alike for the commands and inside an export."""

import re
from typing import Any

import numpy as np
from keras import ops
from PIL import Image, ImageOps

from kerascov._src.core.errors import InputError

_USUAL_SHARE = 0.875  # 224 pixels of 256


def checked_fit(name: str, fit: Any) -> str:
    if not isinstance(fit, str) or not re.fullmatch(r"stretch|crop|pad|center(:0?\.0*[1-9]\d*)?", fit):
        raise InputError(
            f"{name} is stretch, crop, pad, center, or center with the share that is kept, such as center:0.95; "
            f"got {fit!r}."
        )
    return fit


def fit_of(layer: Any) -> str:
    """Of a `Resizing` layer."""
    return "crop" if layer.crop_to_aspect_ratio else "pad" if layer.pad_to_aspect_ratio else "stretch"


def by_layer(image: Any, layer: Any) -> Any:
    """What a `Resizing` layer makes of a float32 image with its channels last."""
    if layer.data_format == "channels_last":
        return layer(image[None])[0]
    return ops.transpose(layer(ops.transpose(image, (2, 0, 1))[None])[0], (1, 2, 0))


def by_tensorflow(
    image: Any, size: tuple[int, int], fit: str, method: str = "bilinear", antialias: bool = False
) -> Any:
    """For a graph. By default, the pixels of Keras's folder loader, whose cropping and padding these are too."""
    import tensorflow as tf

    sides = tf.shape(image)[:2]
    if fit == "pad":
        # In a graph, resize_with_pad's division is optimised into a product, which often rounds to a row less.
        shrinking = tf.reduce_max(tf.math.divide_no_nan(tf.cast(sides, "float32"), np.array(size, np.float32)))
        inner = tf.math.divide_no_nan(tf.cast(sides, "float32"), shrinking)
        corner = tf.cast(tf.maximum((size - inner) / 2, 0), "int32")
        image = tf.image.resize(image, tf.maximum(tf.cast(inner, "int32"), 1), method, antialias=antialias)
        return tf.image.pad_to_bounding_box(image, *tf.unstack(corner), *size)
    if fit == "crop":
        kept = tf.clip_by_value(sides[::-1] * size // size[::-1], 1, sides)
        image = tf.image.crop_to_bounding_box(image, *tf.unstack((sides - kept) // 2), *tf.unstack(kept))
    if not fit.startswith("center"):
        return tf.image.resize(image, size, method, antialias=antialias)
    least = _before_cropping(size, fit)
    larger = tf.maximum(sides * least[::-1] // sides[::-1], least)
    corner = tf.cast(tf.round((larger - size) / 2), "int32")
    image = tf.image.resize(image, larger, method, antialias=antialias)
    return tf.image.crop_to_bounding_box(image, *tf.unstack(corner), *size)


def by_numpy(pixels: np.ndarray, size: tuple[int, int], fit: str) -> np.ndarray:
    """The default pixels of `by_tensorflow`, bit for bit."""
    sides = np.array(pixels.shape[:2])
    if fit == "pad":
        inner = sides.astype(np.float32) / np.divide(sides, size, dtype=np.float32).max()
        corner, whole = np.maximum((size - inner) / 2, 0).astype(int), np.maximum(inner.astype(int), 1)
        return np.pad(_bilinear(pixels, whole), [*zip(corner, size - whole - corner, strict=True), (0, 0)])
    if fit.startswith("center"):
        larger, (top, left) = _before_centring(sides, size, fit)
        return _bilinear(pixels, larger)[top : top + size[0], left : left + size[1]]
    kept = np.clip(sides[::-1] * size // size[::-1], 1, sides) if fit == "crop" else sides
    top, left = (sides - kept) // 2
    return _bilinear(pixels[top : top + kept[0], left : left + kept[1]], size)


def _bilinear(pixels: np.ndarray, size: Any) -> np.ndarray:
    """Without antialiasing. The order of the float32 operations is TensorFlow's."""

    def neighbours(old: int, new: int) -> tuple[np.ndarray, np.ndarray]:
        at = (np.arange(new, dtype=np.float32) + 0.5) * (np.float32(old) / np.float32(new)) - 0.5
        return np.clip([np.floor(at), np.ceil(at)], 0, old - 1).astype(int), at - np.floor(at)

    (rows, down), (columns, across) = map(neighbours, pixels.shape[:2], size)
    lines = pixels[rows]
    left, right = (lines.take(side, 2).astype(np.float32) for side in columns)
    top, bottom = left + (right - left) * across[:, None].repeat(pixels.shape[2], 1)
    return top + (bottom - top) * down[:, None, None]


def by_pillow(pixels: np.ndarray, size: tuple[int, int], fit: str, name: str) -> np.ndarray:
    """With one of Pillow's filters. Its "center" is that of torchvision."""
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    method, (height, width) = Image.Resampling[name.upper()], size
    if fit.startswith("center"):
        larger, (top, left) = np.array(_before_centring(np.array(pixels.shape[:2]), size, fit), int).tolist()
        image = image.resize((larger[1], larger[0]), method).crop((left, top, left + width, top + height))
    else:
        resize: Any = {"stretch": Image.Image.resize, "crop": ImageOps.fit, "pad": ImageOps.pad}[fit]
        image = resize(image, (width, height), method)
    return np.atleast_3d(np.asarray(image))


def _before_centring(sides: np.ndarray, size: tuple[int, int], fit: str) -> tuple[np.ndarray, np.ndarray]:
    """The size to resize to, and the corner of the part that is then kept."""
    least = _before_cropping(size, fit)
    larger = np.maximum(sides * least[::-1] // sides[::-1], least)
    return larger, np.rint((larger - size) / 2).astype(int)


def _before_cropping(size: tuple[int, int], fit: str) -> np.ndarray:
    return np.divide(size, float(fit.partition(":")[2] or _USUAL_SHARE)).astype(np.int32)
