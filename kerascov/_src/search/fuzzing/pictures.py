"""Model inputs seen as pictures, for the methods that need them."""

import numpy as np

from kerascov._src.core.errors import InputError
from kerascov._src.problem.threats.space import InputSpace, array_bounds


class Pictures:
    """Converts inputs of one shape to (n, height, width, channels), RGB in [0, 1], and back."""

    def __init__(self, space: InputSpace, shape: tuple[int, ...], method: str) -> None:
        self._space, self._input_shape = space, shape
        channels = shape[0 if space.data_format == "channels_first" else -1] if len(shape) == 3 else 1
        if len(shape) not in (2, 3) or channels > 4:
            raise InputError(
                f"{method} needs images, but each input has shape {shape}. For channels-first images pass "
                "space=kc.InputSpace(data_format='channels_first'). For other data, use FOLFuzz, DLFuzz, "
                "ADAPT or a MutationFuzzer with a mutator of your own."
            )
        self._low, high = np.array(array_bounds(space, shape), "float32")
        self._width = np.where(high > self._low, high - self._low, 1)
        self.shape: tuple[int, ...] = space.to_images(self._low[None]).shape[1:]

    def of(self, x: np.ndarray) -> np.ndarray:
        return self._space.to_images(x)

    def inputs(self, images: np.ndarray) -> np.ndarray:
        if len(self._input_shape) == 2:
            return self._low + images[..., 0] * self._width
        return self._space.from_images(images)
