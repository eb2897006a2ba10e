"""DeepHunter's image transforms, on batches in [0, 1] shaped (n, height, width, channels).

Each image has its own parameters. They are drawn on the host from the seed's own generator, which is
what keeps a run independent of the batch size.
"""

from typing import Any

import numpy as np
from keras import ops

AFFINE = ("translation", "scale", "shear", "rotation")
PIXEL = ("contrast", "brightness", "blur", "noise")
BLURS = tuple((kind, size) for kind in ("box", "gaussian", "median") for size in (3, 5))

# OpenCV's Gaussian kernels of these sizes are the binomial ones.
_TAPS = {
    ("box", 3): [0, 1, 1, 1, 0],
    ("box", 5): [1, 1, 1, 1, 1],
    ("gaussian", 3): [0, 1, 2, 1, 0],
    ("gaussian", 5): [1, 4, 6, 4, 1],
}


def affine_maps(kind: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """(n, 2, 3) maps from output (row, column) to source, about the centre.

    Args:
        kind: Indices into `AFFINE`.
        uniform: (n, 2) draws from [0, 1).
    """
    maps = np.tile(np.eye(2, 3), (len(kind), 1, 1))
    signed = 2 * uniform[:, 0] - 1
    moved, scaled, sheared, turned = (kind == i for i in range(len(AFFINE)))
    maps[moved, :, 2] = np.floor(7 * uniform[moved]) - 3
    maps[scaled] /= (0.7 + 0.4 * uniform[scaled, 0])[:, None, None]
    maps[sheared, 1, 0] = 0.3 * signed[sheared]
    angle = np.radians(30) * signed[turned]
    maps[turned, 0, 0] = maps[turned, 1, 1] = np.cos(angle)
    maps[turned, 0, 1], maps[turned, 1, 0] = np.sin(angle), -np.sin(angle)
    return maps.astype("float32")


def warp(images: Any, maps: Any) -> Any:
    """Bilinear resampling, with black outside the image."""
    _, height, width, channels = images.shape
    centre = np.array([height - 1, width - 1]) / 2
    grid = np.concatenate([np.indices((height, width)).reshape(2, -1) - centre[:, None], np.ones((1, height * width))])
    source = ops.einsum("nij,jp->nip", maps, grid.astype("float32")) + centre[:, None].astype("float32")
    # A black frame lets every out-of-range read be a clamp.
    row, column = ops.clip(source[:, 0] + 1, 0, height + 1), ops.clip(source[:, 1] + 1, 0, width + 1)
    framed = ops.reshape(ops.pad(images, ((0, 0), (1, 2), (1, 2), (0, 0))), (-1, channels))
    top, left = ops.floor(row), ops.floor(column)
    down, right = (row - top)[..., None], (column - left)[..., None]
    stride = width + 3
    start = ops.arange(ops.shape(images)[0], dtype="int32")[:, None] * ((height + 3) * stride)
    corner = start + ops.cast(top, "int32") * stride + ops.cast(left, "int32")
    a, b, c, d = (ops.take(framed, corner + offset, axis=0) for offset in (0, 1, stride, stride + 1))
    mixed = (1 - down) * (a + right * (b - a)) + down * (c + right * (d - c))
    return ops.reshape(mixed, (-1, height, width, channels))


def shade(images: Any, gain: Any, offset: Any) -> Any:
    """Contrast, brightness and noise: `offset` is per value, `gain` per image."""
    return ops.clip(images * gain[:, None, None, None] + offset, 0, 1)


def blur(images: Any, kind: str, size: int) -> Any:
    """A box, Gaussian or median filter, with the edge repeated outwards."""
    _, height, width, _ = images.shape
    padded = ops.take(images, np.clip(np.arange(-2, height + 2), 0, height - 1), axis=1)
    padded = ops.take(padded, np.clip(np.arange(-2, width + 2), 0, width - 1), axis=2)
    if kind == "median":
        offsets = range(2 - size // 2, 3 + size // 2)
        return _median([padded[:, i : i + height, j : j + width] for i in offsets for j in offsets])
    taps = [(i, tap / sum(_TAPS[kind, size])) for i, tap in enumerate(_TAPS[kind, size]) if tap]
    rows: Any = sum(tap * padded[:, i : i + height] for i, tap in taps)
    return sum(tap * rows[:, :, i : i + width] for i, tap in taps)


def _median(values: list[Any]) -> Any:
    """Forgetful selection: elementwise minima and maxima beat sorting a tiny axis many times over."""
    held, rest = values[: len(values) // 2 + 2], values[len(values) // 2 + 2 :]
    while len(held) > 1:
        for i in range(1, len(held)):
            held[0], held[i] = ops.minimum(held[0], held[i]), ops.maximum(held[0], held[i])
        for i in range(1, len(held) - 1):
            held[i], held[-1] = ops.minimum(held[i], held[-1]), ops.maximum(held[i], held[-1])
        held, rest = held[1:-1] + rest[:1], rest[1:]
    return held[0]


def noise(rng: np.random.Generator, image: np.ndarray) -> np.ndarray:
    """An offset for `shade`: Gaussian noise, salt and pepper, or up to nine values drawn anew."""
    kind = rng.integers(3)
    if kind == 0:
        return 0.03 * rng.standard_normal(image.shape, dtype="float32")
    offset = np.zeros(image.shape, "float32")
    if kind == 1:
        where = rng.integers(image.size, size=max(1, round(0.004 * image.size)))
        offset.flat[where] = 2 * rng.integers(2, size=len(where)) - 1
    else:
        where = rng.integers(image.size, size=rng.integers(1, 10))
        offset.flat[where] = rng.random(len(where)) - image.flat[where]
    return offset
