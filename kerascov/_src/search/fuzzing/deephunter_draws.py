"""The parameters of DeepHunter's transforms, which `problem.transforms` then applies.

They are drawn on the host from the seed's own generator, which is what keeps a run independent of the batch size.
"""

import numpy as np

AFFINE = ("translation", "scale", "shear", "rotation")
PIXEL = ("contrast", "brightness", "blur", "noise")
BLURS = tuple((kind, size) for kind in ("box", "gaussian", "median") for size in (3, 5))
#: Those of the first four blurs. OpenCV's Gaussian kernels of these sizes are the binomial ones.
KERNELS = [np.outer(taps, taps) / sum(taps) ** 2 for taps in ([1] * 3, [1] * 5, [1, 2, 1], [1, 4, 6, 4, 1])]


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


def gain(uniform: np.ndarray) -> np.ndarray:
    return 0.5 + 0.7 * uniform


def offset(uniform: np.ndarray) -> np.ndarray:
    return (2 * uniform - 1) * 20 / 255


def one_of_many(uniform: np.ndarray, count: int) -> np.ndarray:
    return (uniform * count).astype("int32")


def noise(rng: np.random.Generator, image: np.ndarray) -> np.ndarray:
    """An offset for each value: Gaussian noise, salt and pepper, or up to nine values drawn anew."""
    kind = rng.integers(3)
    if kind == 0:
        return 0.03 * rng.standard_normal(image.shape, dtype="float32")
    added = np.zeros(image.shape, "float32")
    if kind == 1:
        where = rng.integers(image.size, size=max(1, round(0.004 * image.size)))
        added.flat[where] = 2 * rng.integers(2, size=len(where)) - 1
    else:
        where = rng.integers(image.size, size=rng.integers(1, 10))
        added.flat[where] = rng.random(len(where)) - image.flat[where]
    return added


def described(name: str, uniform: np.ndarray, matrix: np.ndarray) -> str:
    """One transform in words, from its draw and its affine map. Any other name is a corruption's."""
    blur, size = BLURS[int(one_of_many(uniform, len(BLURS)))]
    amount = {
        "translation": lambda: f"right {0 - matrix[1, 2]:g}, down {0 - matrix[0, 2]:g}",
        "scale": lambda: f"×{1 / matrix[0, 0]:.3f}",
        "shear": lambda: f"{matrix[1, 0]:.3f}",
        "rotation": lambda: f"{np.degrees(np.arcsin(matrix[0, 1])):.1f}°",
        "contrast": lambda: f"×{gain(uniform):.3f}",
        "brightness": lambda: f"{offset(uniform):+.3f}",
        "blur": lambda: f"{blur} {size}×{size}",
        "noise": lambda: "",
    }.get(name, lambda: 1 + one_of_many(uniform, 5))
    return f"{name} {amount()}".strip()
