"""Sensor noise and compression. Amounts are shaped (n, 1, 1, 1), and each image has a key of `core.random`."""

import io

import numpy as np
from keras import ops
from PIL import Image

from kerascov._src.backend import Tensor, erfinv
from kerascov._src.core import random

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
