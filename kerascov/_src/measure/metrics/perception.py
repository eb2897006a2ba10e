"""How visible a change is, and what everyday handling does to it. Images are (n, h, w, c), from 0 to 1."""

import io
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageFilter
from scipy import ndimage

SSIM_WINDOW = 7


def ssim(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    a, b, edge = a.astype(np.float64), b.astype(np.float64), SSIM_WINDOW // 2

    def local(images: np.ndarray) -> np.ndarray:
        return ndimage.uniform_filter(images, (1, SSIM_WINDOW, SSIM_WINDOW, 1))[:, edge:-edge, edge:-edge]

    mean_a, mean_b, unbiased = local(a), local(b), SSIM_WINDOW**2 / (SSIM_WINDOW**2 - 1)
    variances = unbiased * (local(a * a + b * b) - mean_a**2 - mean_b**2)
    covariance = unbiased * (local(a * b) - mean_a * mean_b)
    luminance = (2 * mean_a * mean_b + 0.01**2) / (mean_a**2 + mean_b**2 + 0.01**2)
    return (luminance * (2 * covariance + 0.03**2) / (variances + 0.03**2)).mean(axis=(1, 2, 3))


def sensitivity_distance(clean: np.ndarray, changed: np.ndarray, weighting: str) -> np.ndarray:
    """PSD: a change counts for more where the clean image is flat."""
    clean = clean.astype(np.float64)
    mean, square = (ndimage.uniform_filter(v, (1, 3, 3, 1), mode="mirror") for v in (clean, clean * clean))
    deviation = np.sqrt(np.maximum(square - mean * mean, 0))
    weight = 1 - deviation if weighting == "deepsec" else 1 / np.maximum(deviation, 1 / 255)
    return (np.abs(changed - clean) * weight).sum(axis=(1, 2, 3))


def _through_pillow(images: np.ndarray, change: Callable[[Image.Image], Image.Image]) -> np.ndarray:
    pixels = np.round(np.clip(images, 0, 1) * 255).astype(np.uint8)
    changed = [np.asarray(change(Image.fromarray(p[..., 0] if p.shape[2] == 1 else p))) for p in pixels]
    return np.reshape(changed, images.shape) / np.float32(255)


def blurred(images: np.ndarray, radius: float) -> np.ndarray:
    return _through_pillow(images, lambda image: image.filter(ImageFilter.GaussianBlur(radius)))


def compressed(images: np.ndarray, quality: int) -> np.ndarray:
    def round_trip(image: Image.Image) -> Image.Image:
        file = io.BytesIO()
        image.save(file, "JPEG", quality=quality)
        return Image.open(file)

    return _through_pillow(images, round_trip)
