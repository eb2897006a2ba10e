"""The CycleGAN's two kinds of network, for images in [-1, 1]. A conditioned one also takes a class's code."""

import itertools
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers, ops, tree

from kerascov._src.backend import Tensor

_LEVELS = 4
_FREQUENCIES = np.sqrt(np.arange(32, dtype="float32") + 0.5) * 7


class Design(NamedTuple):
    """What both kinds of network are built from. `groups` is that of `GroupNormalization`."""

    shape: tuple[int, ...]
    groups: int
    conditioned: bool


def class_code(labels: Tensor) -> Tensor:
    """A fixed vector for each class, so that no weight depends on how many there are. -1, unknown, gives zeros."""
    return ops.sin(ops.reshape(ops.cast(labels, "float32") + 1, (-1, 1)) * _FREQUENCIES) / 4


class _Builder:
    def __init__(self, design: Design, seed: int) -> None:
        self.image, self._design, self._seeds = keras.Input(design.shape), design, itertools.count(seed)
        self._code = keras.Input(_FREQUENCIES.shape) if design.conditioned else None

    def model(self, output: Any, name: str) -> keras.Model:
        return keras.Model(self.image if self._code is None else [self.image, self._code], output, name=name)

    def convolved(
        self, x: Any, filters: int, strides: int = 1, activation: Any = None, kind: Any = layers.Conv2D
    ) -> Any:
        settings = {"strides": strides, "padding": "same", "data_format": "channels_last"}
        start = keras.initializers.GlorotUniform(next(self._seeds))
        return kind(filters, 4, activation=activation, kernel_initializer=start, **settings)(x)

    def halved(self, x: Any, filters: int) -> Any:
        return layers.LeakyReLU(0.2)(self.told_class(self.convolved(x, filters, 2)))

    def told_class(self, x: Any) -> Any:
        if self._code is None:
            return x
        bias = layers.Dense(x.shape[-1], use_bias=False, kernel_initializer="zeros")(self._code)
        return layers.Add()([x, layers.Reshape((1, 1, -1))(bias)])

    def normalized(self, x: Any) -> Any:
        return layers.GroupNormalization(self._design.groups)(x)

    def padded(self) -> tuple[Any, keras.Layer]:
        """The image on a multiple of 16, so that any size works, and the layer that crops it back."""
        extra = [max(32, -(-side // 16) * 16) - side for side in self._design.shape[:2]]
        margin = tuple((n // 2, n - n // 2) for n in extra)
        x = layers.ZeroPadding2D(margin, data_format="channels_last")(layers.Rescaling(1, 1)(self.image))
        # The two shifts make the padding black, not grey.
        return layers.Rescaling(1, -1)(x), layers.Cropping2D(margin, data_format="channels_last")


def authors_generator(design: Design, filters: int, seed: int, name: str) -> keras.Model:
    """CAGFuzz's U-Net. Every path through it is normalised, so it has to learn to guess an image's exposure."""
    build, skips = _Builder(design, seed), []
    x, crop = build.padded()
    for level in range(_LEVELS):
        x = build.normalized(build.halved(x, filters << level))
        skips.append(x)
    for level in reversed(range(_LEVELS - 1)):
        x = build.told_class(build.convolved(_doubled(x), filters << level, activation="relu"))
        x = layers.Concatenate()([build.normalized(x), skips[level]])
    return build.model(crop(build.convolved(_doubled(x), design.shape[2], activation="tanh")), name)


def light_generator(design: Design, filters: int, seed: int, name: str) -> keras.Model:
    """A U-Net with a third of the arithmetic, whose outermost skip is wide and not normalised, and so loses nothing."""
    build = _Builder(design, seed)
    x, crop = build.padded()
    skips = [build.halved(x, 2 * filters)]
    for level in range(1, _LEVELS):
        skips.append(build.normalized(build.halved(skips[-1], filters << min(level, 2))))
    x = skips.pop()
    for level in reversed(range(_LEVELS - 1)):
        x = layers.ReLU()(build.told_class(build.convolved(x, filters << level, 2, kind=layers.Conv2DTranspose)))
        x = layers.Concatenate()([build.normalized(x), skips[level]])
    return build.model(crop(build.convolved(x, design.shape[2], 2, "tanh", layers.Conv2DTranspose)), name)


def discriminator(design: Design, filters: int, seed: int, name: str) -> keras.Model:
    """Scores each 16 × 16 patch: 1 for real, 0 for generated."""
    build = _Builder(design, seed)
    x = build.halved(build.image, filters)
    for level in range(1, _LEVELS):
        x = build.normalized(build.halved(x, filters << level))
    return build.model(build.convolved(x, 1), name)


def style_size(generator: keras.Model) -> int:
    """How many numbers `restyled` takes for each image."""
    return sum(2 * layer.output.shape[-1] for layer in generator.layers if _takes_style(layer))


def restyled(generator: keras.Model, inputs: Any, style: Tensor) -> Tensor:
    """The generator's output with a gain and a bias on each normalised channel. A style of zeros changes nothing.

    A change at the bottleneck alone would do little, since the skips go round it.
    """
    values, used = dict(zip(map(id, generator.inputs), tree.flatten(inputs), strict=True)), 0
    for layer in generator.layers:
        if isinstance(layer, layers.InputLayer):
            continue
        x = layer(tree.map_structure(lambda source: values[id(source)], layer.input))
        if _takes_style(layer):
            gain, bias = ops.split(ops.cast(style[:, None, None, used : used + 2 * x.shape[-1]], x.dtype), 2, axis=-1)
            x, used = x * (1 + gain) + bias, used + 2 * x.shape[-1]
        values[id(layer.output)] = x
    return values[id(generator.outputs[0])]


def _takes_style(layer: keras.Layer) -> bool:
    return isinstance(layer, layers.GroupNormalization)


def _doubled(x: keras.KerasTensor) -> keras.KerasTensor:
    return layers.UpSampling2D(data_format="channels_last")(x)
