"""The common corruptions of Hendrycks and Dietterich, by name and severity."""

import functools
import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops
from PIL import Image

from kerascov._src import backend
from kerascov._src.backend import Tensor, erfinv
from kerascov._src.core import random
from kerascov._src.problem.transforms import spatial

#: The first list is CIFAR-10-C's, for 32 pixels, and the second ImageNet-C's, for 224. Lengths scale with the side.
SMALL_SIDE, SMALL_UP_TO, LARGE_SIDE = 32, 64, 224
LEAST_SIDE = 28  # scaled any further down, a blur would stay within one pixel
SEVERITIES: dict[str, tuple[list[Any], list[Any]]] = {
    "gaussian_noise": ([0.04, 0.06, 0.08, 0.09, 0.1], [0.08, 0.12, 0.18, 0.26, 0.38]),
    "shot_noise": ([500, 250, 100, 75, 50], [60, 25, 12, 5, 3]),
    "impulse_noise": ([0.01, 0.02, 0.03, 0.05, 0.07], [0.03, 0.06, 0.09, 0.17, 0.27]),
    "speckle_noise": ([0.06, 0.1, 0.12, 0.16, 0.2], [0.15, 0.2, 0.35, 0.45, 0.6]),
    "gaussian_blur": ([0.4, 0.6, 0.7, 0.8, 1], [1, 2, 3, 4, 6]),
    "defocus_blur": (
        [(0.3, 0.4), (0.4, 0.5), (0.5, 0.6), (1, 0.2), (1.5, 0.1)],
        [(3, 0.1), (4, 0.5), (6, 0.5), (8, 0.5), (10, 0.5)],
    ),
    "motion_blur": ([(6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5)], [(10, 3), (15, 5), (15, 8), (15, 12), (20, 15)]),
    "zoom_blur": (
        [(1.06, 0.01), (1.11, 0.01), (1.16, 0.01), (1.21, 0.01), (1.26, 0.01)],
        [(1.11, 0.01), (1.16, 0.01), (1.21, 0.02), (1.26, 0.02), (1.31, 0.03)],
    ),
    "fog": (
        [(0.2, 3), (0.5, 3), (0.75, 2.5), (1, 2), (1.5, 1.75)],
        [(1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4)],
    ),
    "brightness": ([0.05, 0.1, 0.15, 0.2, 0.3], [0.1, 0.2, 0.3, 0.4, 0.5]),
    "contrast": ([0.75, 0.5, 0.4, 0.3, 0.15], [0.4, 0.3, 0.2, 0.1, 0.05]),
    "saturate": (
        [(0.3, 0), (0.1, 0), (1.5, 0), (2, 0.1), (2.5, 0.2)],
        [(0.3, 0), (0.1, 0), (2, 0), (5, 0.1), (20, 0.2)],
    ),
    "pixelate": ([0.95, 0.9, 0.85, 0.75, 0.65], [0.6, 0.5, 0.4, 0.3, 0.25]),
    "jpeg": ([80, 65, 58, 50, 40], [25, 18, 15, 10, 7]),
    # The last two are kerascov's own. Elastic's are shares of the side.
    "darkness": ([0.8, 0.65, 0.5, 0.35, 0.2],) * 2,
    "elastic": ([0.01, 0.015, 0.02, 0.027, 0.035],) * 2,
}


_EXACT_BELOW, _EXACT_COUNTS = 1.0, 6


def gaussian(images: Tensor, deviation: Tensor, key: Tensor) -> Tensor:
    return images + deviation * random.normal(key, images.shape[1:])


def speckle(images: Tensor, deviation: Tensor, key: Tensor) -> Tensor:
    return gaussian(images, images * deviation, key)


def impulse(images: Tensor, share: Tensor, key: Tensor) -> Tensor:
    lot = random.uniform(key, images.shape[1:])
    # 1 below share / 2, and 0 below share. Arithmetic is several times quicker than `where`.
    return ops.cast(lot < share / 2, "float32") + images * ops.cast(lot >= share, "float32")


def shot(images: Tensor, photons: Tensor, key: Tensor) -> Tensor:
    """Poisson counts, by inverting their distribution: exactly for small means, else by Cornish and Fisher's series."""
    mean, lot = images * photons, random.uniform(key, images.shape[1:])
    z, root = 2**0.5 * erfinv(2 * lot - 1), ops.sqrt(ops.maximum(mean, _EXACT_BELOW))
    large = ops.floor(mean + root * z + (z * z + 2) * (1 / 6 - z / (72 * root)))
    chance, small = ops.exp(-ops.minimum(mean, _EXACT_BELOW)), 0.0
    for count in range(1, _EXACT_COUNTS + 1):
        lot -= chance
        small, chance = small + ops.cast(lot > 0, "float32"), chance * mean * (1 / count)
    return (large + ops.cast(mean < _EXACT_BELOW, "float32") * (small - large)) / photons


def jpeg(images: np.ndarray, quality: np.ndarray) -> np.ndarray:
    """A trip through Pillow's codec, on arrays."""
    pixels = np.rint(images * 255).astype(np.uint8)
    for image, own in zip(pixels[..., 0] if pixels.shape[3] == 1 else pixels, quality.ravel(), strict=True):
        file = io.BytesIO()
        Image.fromarray(image).save(file, "JPEG", quality=int(own))
        image[:] = Image.open(file, formats=["JPEG"])
    return pixels / np.float32(255)


_MOST_OCTAVES = 6  # finer ones are fainter than one grey level


def shade(images: Tensor, gain: Tensor, offset: Tensor = 0.0) -> Tensor:
    return ops.clip(images * gain + offset, 0, 1)


def mean_colour(images: Tensor) -> Tensor:
    return ops.mean(ops.mean(images, axis=1, keepdims=True), axis=2, keepdims=True)


def contrast(images: Tensor, factor: Tensor) -> Tensor:
    return shade(images, factor, (1 - factor) * mean_colour(images))


def brightness(images: Tensor, added: Tensor) -> Tensor:
    """Adds to HSV's value, which scales a pixel's channels alike. Black turns grey."""
    channels = _channels(images)
    value = functools.reduce(ops.maximum, channels)
    raised = ops.minimum(value + added, 1.0)
    gain, grey = raised / ops.maximum(value, 1e-30), raised * ops.cast(value <= 0, "float32")
    return _joined([channel * gain + grey for channel in channels])


def saturate(images: Tensor, factor: Tensor, added: Tensor) -> Tensor:
    """Changes HSV's saturation. Grey has the hue of red."""
    channels = _channels(images)
    value = functools.reduce(ops.maximum, channels)
    chroma = value - functools.reduce(ops.minimum, channels)
    saturation = ops.minimum(factor * chroma / ops.maximum(value, 1e-30) + added, 1.0)
    grey = ops.cast(chroma <= 1e-6, "float32")
    scale, spread = (1 - grey) / ops.maximum(chroma, 1e-6), value * saturation
    lacks = [(value - channel) * scale + (grey if i else 0.0) for i, channel in enumerate(channels)]
    return _joined([value - spread * lack for lack in lacks])


def fog(images: Tensor, strength: Tensor, decay: Tensor, key: Tensor) -> Tensor:
    """Adds a fractal cloud. As in ImageNet-C's code, an octave's amplitude is the last one's over decay²."""
    _, height, width, _ = images.shape

    def enlarging(size: int, nodes: int) -> np.ndarray:
        distance = np.linspace(0, nodes - 1, size)[:, None] - np.arange(nodes)
        return np.maximum(1 - np.abs(distance), 0).astype("float32")

    cloud: Tensor = 0.0
    for octave in range(min(_MOST_OCTAVES, int(math.log2(max(height, width))))):
        nodes = 2 ** (octave + 1) + 1
        heights = random.uniform(random.fold(key, octave), (nodes, nodes)) / decay[..., 0] ** (2 * octave)
        cloud += ops.matmul(ops.matmul(enlarging(height, nodes), heights), enlarging(width, nodes).T)
    cloud -= ops.min(cloud, axis=(1, 2), keepdims=True)
    cloud /= ops.max(cloud, axis=(1, 2), keepdims=True)
    top = ops.max(images, axis=(1, 2, 3), keepdims=True)
    return (images + strength * cloud[..., None]) * (top / (top + strength))


def _channels(images: Tensor) -> list[Tensor]:
    """Reducing or broadcasting along so short an axis is slow."""
    return [images[..., i : i + 1] for i in range(images.shape[3])]


def _joined(channels: list[Tensor]) -> Tensor:
    return ops.transpose(ops.stack([channel[..., 0] for channel in channels], axis=1), (0, 2, 3, 1))


def corrupt(name: str, images: Tensor, severity: Tensor, key: Tensor, like: int | None = None) -> Tensor:
    """`severity` is from 1 to 5 for each image, with the constants for the side `like`. The result may leave [0, 1]."""
    side, chosen = min(images.shape[1:3]), severity - 1
    small = (like or side) <= SMALL_UP_TO
    values: Sequence[Any] = SEVERITIES[name][0 if small else 1]
    scale = max(side, LEAST_SIDE) / (SMALL_SIDE if small else LARGE_SIDE)
    own = ops.take(np.array(values, "float32").reshape(5, -1), chosen, axis=0)
    first, second = own[:, 0], own[:, -1]
    a, b = first[:, None, None, None], second[:, None, None, None]
    return {
        "gaussian_noise": lambda: gaussian(images, a, key),
        "shot_noise": lambda: shot(images, a, key),
        "impulse_noise": lambda: impulse(images, a, key),
        "speckle_noise": lambda: speckle(images, a, key),
        "gaussian_blur": lambda: spatial.convolve(images, [spatial.gaussian_kernel(scale * d) for d in values], chosen),
        "defocus_blur": lambda: spatial.convolve(
            images, [spatial.disk_kernel(radius, d, scale) for radius, d in values], chosen, "reflect"
        ),
        "motion_blur": lambda: spatial.motion_blur(images, scale * first, scale * second, key),
        "zoom_blur": lambda: spatial.zoom_blur(images, [np.arange(1, end, step) for end, step in values], chosen),
        "fog": lambda: fog(images, a, b, key),
        "brightness": lambda: brightness(images, a),
        "contrast": lambda: contrast(images, a),
        "saturate": lambda: saturate(images, a, b),
        "pixelate": lambda: spatial.pixelate(images, values, chosen),
        "jpeg": lambda: backend.on_host(jpeg, images, first),
        "darkness": lambda: shade(images, a),
        "elastic": lambda: spatial.elastic(images, side * first, key),
    }[name]()
