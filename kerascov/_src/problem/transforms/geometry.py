"""Moving pixels."""

import numpy as np
from keras import ops

from kerascov._src.backend import Tensor, take_rows
from kerascov._src.core import random

_ELASTIC_NODES = 6


def warp(images: Tensor, maps: Tensor, reflect: bool = False) -> Tensor:
    """`maps`, shaped (n, 2, 3), take each output (row, column) to its source, about the centre."""
    _, height, width, _ = images.shape
    centre = np.array([height - 1, width - 1]) / 2
    grid = np.concatenate([np.indices((height, width)).reshape(2, -1) - centre[:, None], np.ones((1, height * width))])
    source = ops.matmul(ops.reshape(maps, (-1, 3)), grid.astype("float32"))
    source = ops.reshape(source, (-1, 2, height * width)) + centre[:, None].astype("float32")
    return resample(images, source[:, 0], source[:, 1], reflect)


def resample(images: Tensor, row: Tensor, column: Tensor, reflect: bool) -> Tensor:
    """Bilinear values at a place for each pixel, shaped (n, height × width). Outside is black, or a mirror image."""
    _, height, width, channels = images.shape
    if reflect:
        row, column = _reflected(row, height), _reflected(column, width)
    # A black frame lets every out-of-range read be a clamp.
    row, column = ops.clip(row + 1, 0, height + 1), ops.clip(column + 1, 0, width + 1)
    framed = ops.reshape(ops.pad(images, ((0, 0), (1, 2), (1, 2), (0, 0))), (-1, channels))
    top, left = ops.floor(row), ops.floor(column)
    down, right = (row - top)[..., None], (column - left)[..., None]
    stride = width + 3
    corner = first_pixels(images, (height + 3) * stride) + ops.cast(top, "int32") * stride + ops.cast(left, "int32")
    a, b, c, d = (take_rows(framed, corner + offset) for offset in (0, 1, stride, stride + 1))
    mixed = (1 - down) * (a + right * (b - a)) + down * (c + right * (d - c))
    return ops.reshape(mixed, (-1, height, width, channels))


def first_pixels(images: Tensor, pixels: int) -> Tensor:
    """Where each image starts in a flat list of all pixels, shaped (n, 1)."""
    return ops.arange(ops.shape(images)[0], dtype="int32")[:, None] * pixels


def _reflected(place: Tensor, size: int) -> Tensor:
    within = ops.mod(place + 0.5, 2.0 * size)
    return ops.clip(ops.minimum(within, 2 * size - within) - 0.5, 0, size - 1)


def elastic(images: Tensor, deviation: Tensor, key: Tensor) -> Tensor:
    """A smooth random displacement, with this standard deviation in pixels along each axis."""
    _, height, width, _ = images.shape

    def smoothing(size: int) -> np.ndarray:
        distance = np.linspace(0, _ELASTIC_NODES - 1, size)[:, None] - np.arange(_ELASTIC_NODES)
        weights = np.exp(-(distance**2))
        return (weights / np.linalg.norm(weights, axis=1, keepdims=True)).astype("float32")

    nodes = random.normal(key, (2, _ELASTIC_NODES, _ELASTIC_NODES)) * deviation[:, None, None, None]
    moves = ops.reshape(ops.matmul(ops.matmul(smoothing(height), nodes), smoothing(width).T), (-1, 2, height * width))
    source = moves + np.indices((height, width), "float32").reshape(2, -1)
    return resample(images, source[:, 0], source[:, 1], reflect=True)


def occlude(images: Tensor, top: Tensor, left: Tensor, size: float, colour: Tensor) -> Tensor:
    """Cover `size` of each side. `top` and `left` run from 0 to 1 over the places where the patch fits."""

    def covered(start: Tensor, side: int) -> Tensor:
        length = max(1, round(size * side))
        offset = np.arange(side, dtype="float32") - ops.floor(start[:, None] * (side - length) + 0.501)
        return (offset >= 0) & (offset < length)

    patch = covered(top, images.shape[1])[:, :, None, None] & covered(left, images.shape[2])[:, None, :, None]
    return ops.where(patch, colour, images)
