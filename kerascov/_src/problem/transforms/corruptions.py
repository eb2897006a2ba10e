"""The common corruptions of Hendrycks and Dietterich, by name and severity."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.problem.transforms import blurs, geometry, noise, tones
from kerascov._src.problem.transforms.severities import LARGE_SIDE, LEAST_SIDE, SEVERITIES, SMALL_SIDE, SMALL_UP_TO


def corrupt(name: str, images: Tensor, severity: Tensor, key: Tensor) -> Tensor:
    """`severity` is from 1 to 5 for each image. The result may leave [0, 1]."""
    side, chosen = min(images.shape[1:3]), severity - 1
    small = side <= SMALL_UP_TO
    values: Sequence[Any] = SEVERITIES[name][0 if small else 1]
    scale = max(side, LEAST_SIDE) / (SMALL_SIDE if small else LARGE_SIDE)
    own = ops.take(np.array(values, "float32").reshape(5, -1), chosen, axis=0)
    first, second = own[:, 0], own[:, -1]
    a, b = first[:, None, None, None], second[:, None, None, None]
    return {
        "gaussian_noise": lambda: noise.gaussian(images, a, key),
        "shot_noise": lambda: noise.shot(images, a, key),
        "impulse_noise": lambda: noise.impulse(images, a, key),
        "speckle_noise": lambda: noise.speckle(images, a, key),
        "gaussian_blur": lambda: blurs.convolve(images, [blurs.gaussian_kernel(scale * d) for d in values], chosen),
        "defocus_blur": lambda: blurs.convolve(
            images, [blurs.disk_kernel(radius, d, scale) for radius, d in values], chosen, "reflect"
        ),
        "motion_blur": lambda: blurs.motion_blur(images, scale * first, scale * second, key),
        "zoom_blur": lambda: blurs.zoom_blur(images, [np.arange(1, end, step) for end, step in values], chosen),
        "fog": lambda: tones.fog(images, a, b, key),
        "brightness": lambda: tones.brightness(images, a),
        "contrast": lambda: tones.contrast(images, a),
        "saturate": lambda: tones.saturate(images, a, b),
        "pixelate": lambda: blurs.pixelate(images, values, chosen),
        "jpeg": lambda: backend.on_host(noise.jpeg, images, first),
        "darkness": lambda: tones.shade(images, a),
        "elastic": lambda: geometry.elastic(images, side * first, key),
    }[name]()
