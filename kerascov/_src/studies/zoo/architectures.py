"""The networks of the four papers, and one for certified training. `width` scales every layer but the last."""

import collections
import itertools
import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import layers

from kerascov._src.core.errors import InputError, one_of, real_number, whole_number

# With Keras's 0.99, the statistics of a short run lag so far behind that inference is near chance.
_MOMENTUM = 0.9
Shape = tuple[int, ...]
_COLOUR = (32, 32, 3)

_LENETS = {1: ((4, 12), ()), 4: ((6, 16), (84,)), 5: ((6, 16), (120, 84))}
_SADLS = {1: ((64,), (512, 128)), 2: ((64,), (128,)), 3: ((32, 64, 128), (1024, 512))}
_VGGS = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}
_RESNETS = {18: (2, 2, 2, 2), 20: (3, 3, 3), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}
# A letter is an inception module, and a space a pooling layer.
_GOOGLENETS = {12: "ab c", 16: "ab cde", 22: "ab cdefg gh"}
_MODULES = {
    "a": (64, 96, 128, 16, 32, 32),
    "b": (128, 128, 192, 32, 96, 64),
    "c": (192, 96, 208, 16, 48, 64),
    "d": (160, 112, 224, 24, 64, 64),
    "e": (128, 128, 256, 24, 64, 64),
    "f": (112, 144, 288, 32, 64, 64),
    "g": (256, 160, 320, 32, 128, 128),
    "h": (384, 192, 384, 48, 128, 128),
}


class Stack:
    """A network under construction. Layers are numbered within it, so their names do not depend on other models."""

    def __init__(self, input_shape: Shape, width: float) -> None:
        if not isinstance(input_shape, tuple | list) or len(input_shape) != 3:
            raise InputError(f"input_shape is (height, width, channels); got {input_shape!r}.")
        self._width = real_number("width", width, 1e-3)
        self._counts: collections.Counter[str] = collections.Counter()
        self.input = keras.Input(tuple(input_shape), name="image")

    def scaled(self, units: int) -> int:
        return max(1, round(units * self._width))

    def name(self, kind: str) -> str:
        self._counts[kind] += 1
        return f"{kind}{self._counts[kind]}"

    def conv(self, x: Any, filters: int, size: int, **options: Any) -> Any:
        options = {"padding": "same", **options}
        return layers.Conv2D(self.scaled(filters), size, name=options.pop("name", self.name("conv")), **options)(x)

    def dense(self, x: Any, units: int, activation: str | None = "relu", **options: Any) -> Any:
        x = layers.Flatten(name="flatten")(x) if len(x.shape) > 2 else x
        return layers.Dense(self.scaled(units), activation, name=self.name("fc"), **options)(x)

    def norm(self, x: Any) -> Any:
        return layers.BatchNormalization(momentum=_MOMENTUM, name=self.name("norm"))(x)

    def relu(self, x: Any) -> Any:
        return layers.ReLU(name=self.name("relu"))(x)

    def dropout(self, x: Any) -> Any:
        return layers.Dropout(0.5, name=self.name("dropout"))(x)

    def pool(self, x: Any, size: int = 2, strides: int = 2, padding: str = "valid") -> Any:
        return layers.MaxPooling2D(size, strides, padding, name=self.name("pool"))(x)

    def unit(self, x: Any, filters: int, size: int, strides: int = 1) -> Any:
        return self.relu(self.norm(self.conv(x, filters, size, strides=strides)))

    def residual(self, x: Any, filters: int, strides: int, bottleneck: bool) -> Any:
        if bottleneck:
            path = self.conv(self.unit(self.unit(x, filters // 4, 1, strides), filters // 4, 3), filters, 1)
        else:
            path = self.conv(self.unit(x, filters, 3, strides), filters, 3)
        if strides > 1 or x.shape[-1] != path.shape[-1]:
            x = self.norm(self.conv(x, filters, 1, strides=strides))
        return self.relu(layers.Add(name=self.name("add"))([self.norm(path), x]))

    def inception(self, x: Any, widths: tuple[int, ...]) -> Any:
        plain, before_3, by_3, before_5, by_5, pooled = widths
        branches = [
            self.unit(x, plain, 1),
            self.unit(self.unit(x, before_3, 1), by_3, 3),
            self.unit(self.unit(x, before_5, 1), by_5, 5),
            self.unit(self.pool(x, 3, 1, "same"), pooled, 1),
        ]
        return layers.Concatenate(name=self.name("join"))(branches)

    def classifier(self, x: Any, classes: int, name: str) -> keras.Model:
        x = layers.Flatten(name="flatten")(x) if len(x.shape) > 2 else x
        x = layers.Dense(whole_number("classes", classes, 2), name="before_softmax")(x)
        return keras.Model(self.input, layers.Activation("softmax", name="predictions")(x), name=name)


def _plan(plans: Mapping[int, Any], version: int) -> Any:
    if version not in plans:
        raise InputError(f"version must be one of {', '.join(map(str, plans))}; got {version!r}.")
    return plans[version]


def lenet(
    version: int = 5, *, input_shape: Shape = (28, 28, 1), classes: int = 10, width: float = 1.0, padding: str = "same"
) -> keras.Model:
    """Build a LeNet with DeepXplore's layer names.

    Args:
        version: 1, 4 or 5, which have DeepXplore's 52, 148 and 268 neurons.
        padding: That of the convolutions: "same", or "valid" as in Yan et al.

    Returns:
        An untrained, uncompiled Keras model.

    Example:
        ```python
        network = kc.zoo.lenet(5)
        ```
    """
    (filters, units), stack = _plan(_LENETS, version), Stack(input_shape, width)
    x, padding = stack.input, one_of("padding", padding, ("same", "valid"))
    for block, count in enumerate(filters, 1):
        x = stack.conv(x, count, 5, padding=padding, activation="relu", name=f"block{block}_conv1")
        x = layers.MaxPooling2D(name=f"block{block}_pool1")(x)
    for count in units:
        x = stack.dense(x, count)
    return stack.classifier(x, classes, f"lenet{version}")


def certifiable(*, input_shape: Shape = (28, 28, 1), classes: int = 10, width: float = 1.0) -> keras.Model:
    """Build a small network for certified training on images from 0 to 1. It has strides in place of pooling.

    It begins with three soft thresholds on each value, which it may move. A change that stays on one side of a
    threshold has no effect, so that most boxes end there.

    Returns:
        An untrained, uncompiled Keras model.

    Example:
        ```python
        trainer = kc.AdversarialTraining(kc.zoo.certifiable(), threat, method="certified")
        ```
    """
    stack = Stack(input_shape, width)
    channels = input_shape[-1]
    thresholds = layers.Dense(3 * channels, "hard_sigmoid", name="thresholds")
    x = thresholds(layers.Rescaling(30.0, -15, name="steep")(stack.input))
    thresholds.set_weights([np.tile(np.eye(channels), 3), np.repeat([-6.0, 0, 6], channels)])

    def narrow(fan_in: int) -> Any:
        """A deviation of √(2π) / fan-in lets no box grow at the start (Shi et al.)."""
        return keras.initializers.RandomNormal(stddev=math.sqrt(2 * math.pi) / fan_in)

    for filters in (16, 32):
        x = stack.relu(stack.norm(stack.conv(x, filters, 4, strides=2, kernel_initializer=narrow(16 * x.shape[-1]))))
    x = stack.dense(x, 256, None, kernel_initializer=narrow(math.prod(x.shape[1:])))
    return stack.classifier(stack.relu(stack.norm(x)), classes, "certifiable")


def sadl(version: int = 1, *, input_shape: Shape = _COLOUR, classes: int = 10, width: float = 1.0) -> keras.Model:
    """Build one of the SADL convolutional networks, which Yan et al. train on SVHN.

    Args:
        version: 1, 2 or 3.

    Returns:
        An untrained, uncompiled Keras model.

    Example:
        ```python
        network = kc.zoo.sadl(2, width=0.5)
        ```
    """
    (filters, units), stack = _plan(_SADLS, version), Stack(input_shape, width)
    x, deep = stack.input, version == 3
    for count in filters:
        for _ in range(2):
            x = stack.norm(stack.conv(x, count, 3, padding="same" if deep else "valid", activation="relu"))
        x = stack.pool(x)
    x = stack.dropout(x)
    for count in units:
        penalty = keras.regularizers.L2(0.01) if deep else None
        x = stack.dropout(stack.norm(stack.dense(x, count, kernel_regularizer=penalty)))
    return stack.classifier(x, classes, f"sadl{version}")


def vgg(version: int = 16, *, input_shape: Shape = _COLOUR, classes: int = 10, width: float = 1.0) -> keras.Model:
    """Build a VGG with batch normalisation, as in Dong et al.

    Args:
        version: 11, 13, 16 or 19.

    Returns:
        An untrained, uncompiled Keras model.

    Example:
        ```python
        network = kc.zoo.vgg(11, width=1 / 8)
        ```
    """
    depths, stack = _plan(_VGGS, version), Stack(input_shape, width)
    x = stack.input
    for filters, depth in zip((64, 128, 256, 512, 512), depths, strict=True):
        for _ in range(depth):
            x = stack.unit(x, filters, 3)
        x = stack.pool(x, padding="same")
    return stack.classifier(stack.dense(stack.dense(x, 4096), 4096), classes, f"vgg{version}")


def resnet(version: int = 20, *, input_shape: Shape = _COLOUR, classes: int = 10, width: float = 1.0) -> keras.Model:
    """Build a residual network.

    Args:
        version: 20 for He et al.'s CIFAR-10 network. Or 18, 34, 50 or 101 as in Dong et al., where every stage strides.

    Returns:
        An untrained, uncompiled Keras model.

    Example:
        ```python
        network = kc.zoo.resnet(20)
        ```
    """
    depths, stack = _plan(_RESNETS, version), Stack(input_shape, width)
    first, bottleneck = 16 if version == 20 else 64, version >= 50
    x = stack.unit(stack.input, first, 3)
    for stage, depth in enumerate(depths):
        for block in range(depth):
            strides = 2 if block == 0 and (stage or version != 20) else 1
            x = stack.residual(x, first * 2**stage * (4 if bottleneck else 1), strides, bottleneck)
    return stack.classifier(layers.GlobalAveragePooling2D(name="average")(x), classes, f"resnet{version}")


def googlenet(version: int = 22, *, input_shape: Shape = _COLOUR, classes: int = 10, width: float = 1.0) -> keras.Model:
    """Build a GoogLeNet, as in Dong et al.

    Args:
        version: 12, 16 or 22. The shorter two end in the original's auxiliary head.

    Returns:
        An untrained, uncompiled Keras model.

    Example:
        ```python
        network = kc.zoo.googlenet(12, width=1 / 8)
        ```
    """
    modules, stack = _plan(_GOOGLENETS, version), Stack(input_shape, width)
    x = stack.unit(stack.input, 192, 3)
    for module in modules:
        x = stack.pool(x, 3, 2, "same") if module == " " else stack.inception(x, _MODULES[module])
    if version == 22:
        x = layers.AveragePooling2D(7, 1, name="average")(x)
    else:
        x = stack.dense(stack.unit(layers.AveragePooling2D(5, 3, name="average")(x), 256, 1), 1024, None)
    return stack.classifier(x, classes, f"googlenet{version}")


def tiny(version: tuple[str, int, int], *, input_shape: Shape, classes: int) -> keras.Model:
    """A few blocks of one family, as (family, blocks, filters). Correlations over architectures need dozens."""
    (family, blocks, filters), stack = version, Stack(input_shape, 1)

    def conv(x: Any, size: int, count: int = filters, **options: Any) -> Any:
        return stack.conv(x, count, size, activation="relu", **options)

    x = stack.pool(conv(stack.input, 5, strides=2))
    for _ in range(blocks):
        if family == "vgg":
            x = conv(x, 3)
        elif family == "resnet":
            x = stack.relu(layers.Add(name=stack.name("add"))([x, stack.conv(conv(x, 3), filters, 3)]))
        else:
            x = layers.Concatenate(name=stack.name("join"))([conv(x, size, filters // 2) for size in (1, 3, 5)])
    return stack.classifier(stack.dense(x, 4 * filters), classes, f"{family}{blocks}x{filters}")


#: By name, such as "resnet2x12" for two blocks of 12 filters.
TINY: dict[str, tuple[Any, Any]] = {
    f"{family}{blocks}x{filters}": (tiny, (family, blocks, filters))
    for family, blocks, filters in itertools.product(("vgg", "resnet", "googlenet"), (1, 2, 3), (8, 10, 12, 16, 20))
}
#: Each architecture by its model's name, as (builder, version).
BY_NAME: dict[str, tuple[Any, int]] = {
    f"{builder.__name__}{version}": (builder, version)
    for builder, plans in ((lenet, _LENETS), (sadl, _SADLS), (vgg, _VGGS), (resnet, _RESNETS), (googlenet, _GOOGLENETS))
    for version in plans
}
