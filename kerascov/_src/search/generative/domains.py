"""Splitting training images into the two domains that a CycleGAN translates between."""

from typing import Any

import numpy as np

from kerascov._src.core.errors import InputError

#: The share of images that are trained without their class, so that the generator also works without labels.
_UNLABELLED = 0.125


def classes_of(labels: Any, count: int) -> np.ndarray:
    labels = np.asarray(labels)
    if labels.shape[:1] != (count,):
        raise InputError(f"There are {count} images but the labels have shape {labels.shape}.")
    labels = labels.reshape(count, -1)
    return labels.argmax(1) if labels.shape[1] > 1 else labels[:, 0]


def halves(x: np.ndarray, classes: np.ndarray | None, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Two random halves, with the same share of each class."""
    order = rng.permutation(len(x))
    if classes is not None:
        order = order[np.argsort(classes[order], kind="stable")]
    pairs = rng.permutation(order[: len(x) // 2 * 2].reshape(-1, 2))
    return x[pairs[:, 0]], x[rng.permutation(pairs[:, 1])]


def class_pairs(x: np.ndarray, classes: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Each image, a random one of its class's partner, and its class. Some stand as class -1, beside any image."""
    if classes.dtype.kind not in "biuf" or (classes < 0).any() or (classes % 1).any():
        raise InputError("domains='class_pairs' needs the model's class numbers as labels, from 0, or one-hot rows.")
    other = np.zeros(len(x), int)
    for own, partner in partners(x, classes).items():
        mine = np.flatnonzero(classes == own)
        other[mine] = np.resize(rng.permutation(np.flatnonzero(classes == partner)), len(mine))
    unlabelled = rng.random(len(x)) < _UNLABELLED
    other[unlabelled] = rng.permutation(np.flatnonzero(unlabelled))
    return x, x[other], np.where(unlabelled, -1, classes).astype("int32")


def partners(x: np.ndarray, classes: np.ndarray) -> dict[int, int]:
    """For each class, the one whose mean image is nearest. The authors chose such pairs by eye, as car and truck."""
    present = np.unique(classes)
    if len(present) < 2:
        raise InputError("domains='class_pairs' needs images of at least two classes. For one, use domains='halves'.")
    means = np.array([x[classes == one].mean(axis=0).ravel() for one in present], "float64")
    products = means @ means.T
    distances = np.diag(products) - 2 * products + np.diag(np.full(len(present), np.inf))
    return dict(zip(present.astype(int).tolist(), present[distances.argmin(axis=1)].astype(int).tolist(), strict=True))
