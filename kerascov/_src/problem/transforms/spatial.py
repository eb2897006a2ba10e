"""Moving and blurring pixels. Most blurs are products with small matrices, so each image can have its own."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops
from PIL import Image
from scipy import ndimage

from kerascov._src import backend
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


_TINY = 16  # along a shorter side, zooms would round to the same whole pixels
_REGULAR_SIDES = 28, 32, 64  # at many others, the rounding of Pillow's boxes makes a milder severity change more


def gaussian_kernel(deviation: float, radius: int | None = None) -> np.ndarray:
    radius = int(4 * deviation + 0.5) if radius is None else radius
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / deviation) ** 2)
    return np.outer(taps, taps) / taps.sum() ** 2


def disk_kernel(radius: float, deviation: float, scale: float) -> np.ndarray:
    """ImageNet-C's smoothed disk, resized by area. A disk drawn with a scaled radius would grow in jumps."""
    reach = max(int(radius), 8)
    line, scaled = np.arange(-reach, reach + 1), math.ceil(scale * reach)
    disk = (line[:, None] ** 2 + line**2 <= radius**2).astype(float)
    disk = ndimage.correlate(disk / disk.sum(), gaussian_kernel(deviation, 2 if radius > 8 else 1), mode="mirror")
    below = np.clip(np.arange(0.5 - scaled, scaled)[:, None] / scale - line + 0.5, 0, 1)
    shares = np.diff(below, axis=0, prepend=0, append=1)
    return shares @ disk @ shares.T


def convolve(images: Tensor, kernels: Sequence[np.ndarray], chosen: Tensor, edge: str = "edge") -> Tensor:
    """Each image with its `chosen` kernel, which is square and odd. `edge` is a mode of `numpy.pad`."""
    radius = max(len(kernel) for kernel in kernels) // 2
    # A kernel is a sum of a few separable ones.
    u, s, v = np.linalg.svd([np.pad(kernel, radius - len(kernel) // 2) for kernel in kernels])
    terms = int((s > 1e-4 * s[:, :1]).sum(axis=1).max())
    factors = [
        np.pad(taps[:, :terms], ((0, 0), (0, 0), (0, 1))).astype("float32")
        for taps in (u.swapaxes(1, 2), s[..., None] * v)
    ]

    def matrices(taps: np.ndarray, term: Tensor, size: int) -> Tensor:
        offset = ops.arange(size + 2 * radius, dtype="int32") - ops.arange(size, dtype="int32")[:, None]
        offset = ops.where((offset < 0) | (offset > 2 * radius), 2 * radius + 1, offset)  # the added zero
        band = ops.take(ops.take(taps, term, axis=1), offset, axis=1)
        source = np.pad(np.arange(size), radius, edge)  # type: ignore[call-overload]
        return ops.take(ops.matmul(band, ops.one_hot(source, size, dtype="float32")), chosen, axis=0)

    planes = _planes(images)

    def term(number: Tensor) -> Tensor:
        down, across = (matrices(taps, number, size) for taps, size in zip(factors, images.shape[1:3], strict=True))
        return _between(down, planes, across)

    return _images(_sum(term, terms, planes))


def pixelate(images: Tensor, shares: Sequence[float], chosen: Tensor) -> Tensor:
    """Pillow's box filter down to a share of each side, and up again."""

    def matrix(size: int, share: float) -> np.ndarray:
        if min(shares) > 0.5 and size not in _REGULAR_SIDES:
            # The filter then merges a few pairs of pixels. Here each severity keeps the pairs of the one before.
            turn = np.argsort(np.argsort((np.arange(size // 2) * 0.618 + 0.5) % 1))
            pairs = np.kron(np.diag(np.clip(size * (1 - share) - turn, 0, 1)), [[-0.5, 0.5], [0.5, -0.5]])
            return (np.eye(size) + np.pad(pairs, (0, size % 2))).astype("float32")
        identity, box = Image.fromarray(np.eye(size, dtype="float32")), Image.Resampling.BOX
        return np.asarray(identity.resize((size, int(size * share)), box).resize((size, size), box))

    def matrices(size: int) -> Tensor:
        return ops.take(np.array([matrix(size, share) for share in shares]), chosen, axis=0)

    return _images(_between(matrices(images.shape[1]), _planes(images), matrices(images.shape[2])))


def zoom_blur(images: Tensor, zooms: Sequence[np.ndarray], chosen: Tensor) -> Tensor:
    """The mean of each image and its enlarged centres, for the `chosen` list of factors."""
    factors = np.unique(np.concatenate(zooms).round(6))
    counts = np.array([np.isin(factors, own.round(6)) * (1 + (factors == 1)) for own in zooms])
    weights = ops.take((counts / counts.sum(axis=1, keepdims=True)).astype("float32"), chosen, axis=0)
    planes = _planes(images)

    def matrix(number: Tensor, size: int) -> Tensor:
        # As ImageNet-C does: cut out whole pixels, enlarge them corner to corner, and trim.
        cut = np.ceil(size / factors - 1e-9)[:, None]
        enlarged = np.round(cut * factors[:, None])
        source = (size - cut) // 2 + ((enlarged - size) // 2 + np.arange(size)) * (cut - 1) / (enlarged - 1)
        if size < _TINY:
            source = (size - 1) / 2 + (np.arange(size) - (size - 1) / 2) / factors[:, None]
        distance = ops.take(source.astype("float32"), number, axis=0)[:, None] - np.arange(size, dtype="float32")
        return ops.relu(1 - ops.abs(distance))

    def term(number: Tensor) -> Tensor:
        zoomed = _between(matrix(number, images.shape[1])[None], planes, matrix(number, images.shape[2]))
        return zoomed * ops.take(weights, number, axis=1)[:, None, None, None]

    needed = ops.max(ops.where(weights > 0, np.arange(1, len(factors) + 1, dtype="int32"), 0))
    return _images(_sum(term, needed, planes))


def motion_blur(images: Tensor, radius: Tensor, deviation: Tensor, key: Tensor) -> Tensor:
    """A streak that fades like half a Gaussian, at an angle within ±45°. The edge is repeated."""
    _, height, width, channels = images.shape
    angle, pixels = (random.uniform(key) - 0.5) * math.pi / 2, ops.reshape(images, (-1, channels))
    reach = ops.floor(ops.minimum(2 * radius, 3.5 * deviation))

    def source(size: int, distance: Tensor) -> Tensor:
        return ops.clip(np.arange(size, dtype="int32") + ops.cast(ops.round(distance), "int32")[:, None], 0, size - 1)

    def add(state: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        step, total, weights = state
        weight = ops.where(step <= reach, ops.exp(-0.5 * ops.square(step / deviation)), 0.0)
        row = first_pixels(images, height * width) + source(height, step * ops.sin(angle)) * width
        moved = backend.take_rows(pixels, row[:, :, None] + source(width, step * ops.cos(angle))[:, None])
        return step + 1, total + weight[:, None, None, None] * moved, weights + weight

    start = ops.ones(()), images, ops.ones_like(angle)
    _, total, weights = backend.while_loop(lambda state: state[0] <= ops.max(reach), add, start)
    return total / weights[:, None, None, None]


def median(images: Tensor, size: int) -> Tensor:
    """A median filter, with the edge repeated."""
    _, height, width, _ = images.shape
    padded = ops.take(images, np.pad(np.arange(height), size // 2, "edge"), axis=1)
    padded = ops.take(padded, np.pad(np.arange(width), size // 2, "edge"), axis=2)
    values = [padded[:, i : i + height, j : j + width] for i in range(size) for j in range(size)]
    # Forgetful selection: elementwise minima and maxima beat sorting a tiny axis many times over.
    held, rest = values[: len(values) // 2 + 2], values[len(values) // 2 + 2 :]
    while len(held) > 1:
        for i in range(1, len(held)):
            held[0], held[i] = ops.minimum(held[0], held[i]), ops.maximum(held[0], held[i])
        for i in range(1, len(held) - 1):
            held[i], held[-1] = ops.minimum(held[i], held[-1]), ops.maximum(held[i], held[-1])
        held, rest = held[1:-1] + rest[:1], rest[1:]
    return held[0]


def _planes(images: Tensor) -> Tensor:
    """(n, height, channels, width): either side is then a plain matrix product."""
    return ops.transpose(images, (0, 1, 3, 2))


_images = _planes


def _between(down: Tensor, planes: Tensor, across: Tensor) -> Tensor:
    """down · image · acrossᵀ for each channel."""
    _, height, channels, width = planes.shape
    mixed = ops.matmul(down, ops.reshape(planes, (-1, height, channels * width)))
    mixed = ops.matmul(ops.reshape(mixed, (-1, height * channels, width)), ops.swapaxes(across, -1, -2))
    return ops.reshape(mixed, (-1, height, channels, width))


def _sum(term: Any, count: Any, like: Tensor) -> Tensor:
    start = ops.zeros((), "int32"), ops.zeros_like(like)
    return backend.while_loop(lambda state: state[0] < count, lambda s: (s[0] + 1, s[1] + term(s[0])), start)[1]
