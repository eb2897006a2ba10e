"""Resizing one image as Keras's folder loader does."""

import numpy as np


def as_keras_loader(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Bilinear between pixel centres, with no antialiasing and no rounding: the default of `tf.image.resize`."""
    top, bottom, down = _neighbours(image.shape[0], height)
    left, right, across = _neighbours(image.shape[1], width)

    def blended(rows: np.ndarray) -> np.ndarray:
        # Only the pixels that count are converted, since a photograph as float32 is large.
        start, end = (image[rows[:, None], columns].astype(np.float32) for columns in (left, right))
        return start + (end - start) * across[:, None]

    upper = blended(top)
    return upper + (blended(bottom) - upper) * down[:, None, None]


def _neighbours(old: int, new: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each new pixel, the old ones on either side of its centre, and the weight of the second."""
    half = np.float32(0.5)
    centres = (np.arange(new, dtype=np.float32) + half) * (np.float32(old) / np.float32(new)) - half
    before, after = (ends.astype(int).clip(0, old - 1) for ends in (np.floor(centres), np.ceil(centres)))
    return before, after, centres - np.floor(centres)
