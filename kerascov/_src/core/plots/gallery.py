"""Grids of images, given as floats in [0, 1] shaped (n, height, width, channels)."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from PIL import Image


def gallery(rows: Mapping[str, np.ndarray], captions: Mapping[str, Sequence[str]] | None = None) -> Figure:
    """One labelled row per entry; `captions` puts a line of text over each image of a row."""
    columns = max(len(images) for images in rows.values())
    figure = Figure(figsize=(1.05 * columns + 0.4, 1.25 * len(rows)), layout="constrained")
    for axes, (name, images) in zip(figure.subplots(len(rows), columns, squeeze=False), rows.items(), strict=True):
        for axis, image in zip(axes, images, strict=True):
            axis.imshow(np.asarray(picture(image)), cmap="gray", vmin=0, vmax=255, interpolation="nearest")
            axis.set(xticks=[], yticks=[])
        for axis, text in zip(axes, (captions or {}).get(name, ()), strict=False):
            axis.set_title(text, fontsize=8)
        axes[0].set_ylabel(name, fontsize=9)
    return figure


def picture(image: np.ndarray) -> Image.Image:
    """One image, rounded to 8 bits."""
    pixels = np.rint(np.clip(image, 0, 1) * 255).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
