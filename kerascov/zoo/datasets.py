"""The data that ships with the package."""

from importlib import resources

import numpy as np

Split = tuple[np.ndarray, np.ndarray]


def fashion_mnist_sample() -> tuple[Split, Split]:
    """`(x_train, y_train), (x_test, y_test)`: 7,000 and 1,000 images of Fashion-MNIST, with no download.

    Images are float32, (28, 28, 1), from 0 to 1. They are the first of each official split.
    Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf, © 2017 Zalando SE, MIT licence.
    """
    with (resources.files("kerascov.zoo") / "data/fashion_mnist_sample.npz").open("rb") as file:
        stored = dict(np.load(file))
    train, test = (
        (stored[f"x_{part}"][..., None] / np.float32(255), stored[f"y_{part}"].astype(np.int32))
        for part in ("train", "test")
    )
    return train, test
