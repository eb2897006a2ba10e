"""The CycleGAN's two kinds of network, for images in [-1, 1]."""

import itertools
from collections.abc import Iterator

import keras
from keras import layers

_LEVELS = 4


def generator(shape: tuple[int, ...], filters: int, groups: int, seed: int, name: str) -> keras.Model:
    """A U-Net. It pads to a multiple of 16 and crops back, so any image size works."""
    seeds = itertools.count(seed)
    extra = [max(32, -(-side // 16) * 16) - side for side in shape[:2]]
    margin = tuple((n // 2, n - n // 2) for n in extra)
    image = keras.Input(shape)
    x = layers.ZeroPadding2D(margin, data_format="channels_last")(layers.Rescaling(1, 1)(image))
    x = layers.Rescaling(1, -1)(x)  # so that the padding is black, not grey
    skips = []
    for level in range(_LEVELS):
        x = layers.LeakyReLU(0.2)(_convolution(filters << level, seeds, strides=2)(x))
        x = layers.GroupNormalization(groups)(x)
        skips.append(x)
    for level in reversed(range(_LEVELS - 1)):
        x = _convolution(filters << level, seeds, activation="relu")(_doubled(x))
        x = layers.Concatenate()([layers.GroupNormalization(groups)(x), skips[level]])
    x = _convolution(shape[2], seeds, activation="tanh")(_doubled(x))
    return keras.Model(image, layers.Cropping2D(margin, data_format="channels_last")(x), name=name)


def discriminator(shape: tuple[int, ...], filters: int, groups: int, seed: int, name: str) -> keras.Model:
    """Scores each 16 × 16 patch: 1 for real, 0 for generated."""
    seeds = itertools.count(seed)
    x = image = keras.Input(shape)
    for level in range(_LEVELS):
        x = layers.LeakyReLU(0.2)(_convolution(filters << level, seeds, strides=2)(x))
        if level:
            x = layers.GroupNormalization(groups)(x)
    return keras.Model(image, _convolution(1, seeds)(x), name=name)


def _convolution(filters: int, seeds: Iterator[int], strides: int = 1, activation: str | None = None) -> keras.Layer:
    return layers.Conv2D(
        filters,
        4,
        strides=strides,
        padding="same",
        data_format="channels_last",
        activation=activation,
        kernel_initializer=keras.initializers.GlorotUniform(next(seeds)),
    )


def _doubled(x: keras.KerasTensor) -> keras.KerasTensor:
    return layers.UpSampling2D(data_format="channels_last")(x)
