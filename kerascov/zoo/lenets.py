"""The LeNets as DeepXplore wrote them."""

import keras
from keras import layers

from kerascov.core.errors import InputError

_WIDTHS = {1: ((4, 12), ()), 4: ((6, 16), (84,)), 5: ((6, 16), (120, 84))}


def lenet(version: int = 5, *, input_shape: tuple[int, ...] = (28, 28, 1), classes: int = 10) -> keras.Model:
    """An untrained LeNet-1, -4 or -5, which have 52, 148 and 268 neurons with ten classes."""
    if version not in _WIDTHS:
        raise InputError(f"version must be 1, 4 or 5; got {version!r}.")
    filters, units = _WIDTHS[version]
    x = inputs = keras.Input(input_shape, name="image")
    for block, width in enumerate(filters, 1):
        x = layers.Conv2D(width, 5, padding="same", activation="relu", name=f"block{block}_conv1")(x)
        x = layers.MaxPooling2D(name=f"block{block}_pool1")(x)
    x = layers.Flatten(name="flatten")(x)
    for number, width in enumerate(units, 1):
        x = layers.Dense(width, activation="relu", name=f"fc{number}")(x)
    x = layers.Dense(classes, name="before_softmax")(x)
    return keras.Model(inputs, layers.Activation("softmax", name="predictions")(x), name=f"lenet{version}")
