"""Changes of light and colour. Amounts are shaped (n, 1, 1, 1)."""

import functools
import math

import numpy as np
from keras import ops

from kerascov._src.backend import Tensor
from kerascov._src.core import random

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
