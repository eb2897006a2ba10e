"""The few blocks that all the architectures are built from."""

import collections
from typing import Any

import keras
from keras import layers

from kerascov._src.core.errors import InputError, real_number, whole_number

# With Keras's 0.99, the statistics of a short run lag so far behind that inference is near chance.
_MOMENTUM = 0.9


class Stack:
    """A network under construction. Layers are numbered within it, so their names do not depend on other models."""

    def __init__(self, input_shape: tuple[int, ...], width: float) -> None:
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
