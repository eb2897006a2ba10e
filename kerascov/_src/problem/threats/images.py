"""What the threats on images share: they change pictures from 0 to 1, whatever form the model takes them in."""

import abc
from typing import TYPE_CHECKING, Any

import numpy as np

from kerascov._src.core.errors import InputError
from kerascov._src.problem.threats.base import FiniteThreat, drawn_variation
from kerascov._src.problem.threats.space import InputSpace, array_bounds, is_image

if TYPE_CHECKING:
    from kerascov._src.core.random import Draws


class ImageThreat(FiniteThreat):
    def __init__(self, space: InputSpace | None) -> None:
        if space is not None and not isinstance(space, InputSpace):
            raise InputError(f"space must be a kc.InputSpace; got {space!r}.")
        self.space = space or InputSpace()
        if not np.isfinite(self.space.bounds).all():
            raise InputError(f"{type(self).__name__} needs the values of black and white: give space finite bounds.")

    @abc.abstractmethod
    def change(self, images: Any, variation: Any, key: Any) -> Any:
        """`apply` for pictures shaped (inputs, height, width, channels), in RGB. Each has a key of `core.random`."""

    def channels(self, shape: tuple[int, ...]) -> int:
        return 1 if len(shape) == 2 else shape[0 if self.space.data_format == "channels_first" else -1]

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if not is_image(shape):
            raise InputError(
                f"{type(self).__name__} needs images of at least 4 × 4 pixels, but each input has shape {shape}. "
                "For other data, use kc.Threat."
            )
        if self.channels(shape) > 4:
            other = "channels_last" if self.space.data_format == "channels_first" else "channels_first"
            raise InputError(
                f"{type(self).__name__} needs images of at most 4 channels, but inputs of shape {shape} have "
                f"{self.channels(shape)}. If they are images, pass space=kc.InputSpace(data_format={other!r})."
            )

    def apply(self, x0: Any, variation: Any) -> Any:
        from kerascov._src.core.random import key_of

        return self._applied(x0, variation, key_of(x0))

    def draw_for_training(self, x0: Any, random: "Draws") -> Any:
        """With new noise each time, or a model could learn each image's pattern."""
        return self._applied(x0, drawn_variation(self, x0, random), random.integers(2**23))

    def _applied(self, x0: Any, variation: Any, key: Any) -> Any:
        from keras import ops

        shape, space = tuple(x0.shape[1:]), self.space
        self.check_shape(shape)
        low, high = np.array(array_bounds(space, shape), "float32")
        first, bgr = space.data_format == "channels_first" and len(shape) == 3, space.channel_order == "bgr"
        unit = not low.any() and (high == 1).all()
        images = ops.clip(x0 if unit else (x0 - low) * (1 / np.where(high > low, high - low, 1)), 0.0, 1.0)
        images = ops.transpose(images, (0, 2, 3, 1)) if first else ops.reshape(images, (-1, *shape, 1)[:4])
        images = ops.flip(images, 3) if bgr else images
        changed = ops.clip(self.change(images, ops.convert_to_tensor(variation), key), 0.0, 1.0)
        changed = ops.flip(changed, 3) if bgr else changed
        changed = ops.transpose(changed, (0, 3, 1, 2)) if first else ops.reshape(changed, (-1, *shape))
        return changed if unit else low + changed * (high - low)

    def stated(self, **arguments: Any) -> str:
        """A call that makes this threat again."""
        space = {} if repr(self.space) == repr(InputSpace()) else {"space": self.space}
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in (arguments | space).items())})"
