"""How the arrays that a model takes relate to pixels."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kerascov._src.core.errors import First, InputError, one_of, row_number
from kerascov._src.core.identity import fingerprint

_STATE_BOUNDS = "State the range that the model takes with bounds=, or its scaling with space=kc.InputSpace(...)."


def numbers(name: str, value: Any, *, finite: bool = True) -> np.ndarray:
    """A read-only float64 copy of a number or an array of them."""
    try:
        array = np.array(value, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a number or an array of numbers; got {value!r}.") from error
    if array.size == 0 or np.isnan(array).any() or (finite and np.isinf(array).any()):
        raise InputError(f"{name} must hold {'finite ' if finite else ''}numbers; got {value!r}.")
    array.flags.writeable = False
    return array


def series_names(**arguments: Any) -> dict[str, tuple[Any, ...]]:
    """The column names of the arguments that are pandas Series or frames, which `numbers` drops."""
    labelled = {name: value for name, value in arguments.items() if type(value).__name__ in ("Series", "DataFrame")}
    named = {name: tuple(value.axes[-1]) for name, value in labelled.items()}
    return {name: index for name, index in named.items() if index != tuple(range(len(index)))}


def check_series(owner: Any, columns: list[Any]) -> None:
    """Hold the Series that a threat or a space was given against the columns of the data."""
    for name, given in getattr(owner, "_series", {}).items():
        if list(given) != columns:
            raise InputError(
                f"{name} is for the columns {list(given)}, but the data has {columns}, and a kc.Threat goes "
                f"by position. Give both in the model's order, as with {name}[frame.columns], or use "
                "kc.threats.Table, which goes by name."
            )


def plain(array: np.ndarray) -> Any:
    return float(array) if array.ndim == 0 else array


def show(value: Any) -> str:
    array = np.asarray(value)
    if array.size > 6:
        return f"<{array.shape} values from {array.min():g} to {array.max():g}>"
    text = ", ".join(f"{number:g}" for number in array.ravel())
    return text if array.ndim == 0 else f"({text})"


class InputSpace:
    """Says that `array = (pixel - mean) / std`, so that budgets and bounds can be given in pixels.

    Args:
        bounds: The lowest and highest pixel value, each a number or an array per channel or feature.
        mean: What was subtracted: a number, or one per channel in the order of the array's channels.
        std: What the result was divided by, in the same form.
        channel_order: "rgb" or "bgr", the order of the array's channels.
        data_format: "channels_last" or "channels_first".

    Example:
        ```python
        space = kc.InputSpace((0, 255), std=255)  # the model takes pixel / 255
        threat = kc.Threat(8, space=space)  # 8 of the 255 grey levels
        pixels = space.to_pixels(x)
        ```
    """

    def __init__(
        self,
        bounds: tuple[ArrayLike, ArrayLike] = (0, 1),
        mean: ArrayLike = 0.0,
        std: ArrayLike = 1.0,
        channel_order: str = "rgb",
        data_format: str = "channels_last",
    ) -> None:
        try:
            low, high = bounds
        except (TypeError, ValueError) as error:
            raise InputError(f"bounds must be a pair (lowest, highest); got {bounds!r}.") from error
        if named := series_names(bounds=low, mean=mean, std=std) | series_names(bounds=high):
            self._series = named
        low, high = numbers("bounds", low, finite=False), numbers("bounds", high, finite=False)
        if (low.ndim and high.ndim and low.shape != high.shape) or (low > high).any() or (low == high).all():
            raise InputError(f"bounds must be (lowest, highest); got ({show(low)}, {show(high)}).")
        self.bounds = plain(low), plain(high)
        self.mean = plain(numbers("mean", mean))
        self.std = plain(numbers("std", std))
        if np.any(self.std <= 0):
            raise InputError(f"std must be positive; got {show(std)}.")
        self.channel_order = one_of("channel_order", channel_order, ("rgb", "bgr"))
        self.data_format = one_of("data_format", data_format, ("channels_last", "channels_first"))

    def to_pixels(self, x: ArrayLike) -> np.ndarray:
        """Model inputs in the units of `bounds`, with their layout unchanged."""
        x = np.asarray(x)
        mean, std = (spread(self, name, getattr(self, name), x.shape[1:]) for name in ("mean", "std"))
        return (x * std + mean).astype(np.float32)

    def from_pixels(self, pixels: ArrayLike) -> np.ndarray:
        """The inverse of `to_pixels`."""
        pixels = np.asarray(pixels)
        mean, std = (spread(self, name, getattr(self, name), pixels.shape[1:]) for name in ("mean", "std"))
        return ((pixels - mean) / std).astype(np.float32)

    def to_images(self, x: ArrayLike) -> np.ndarray:
        """Model inputs as pictures: (inputs, height, width, channels), RGB, from 0 to 1."""
        x = np.asarray(x)
        if x.ndim not in (3, 4):
            raise InputError(f"This needs a batch of images, but each input has shape {x.shape[1:]}.")
        low, high = array_bounds(self, x.shape[1:])
        if not np.isfinite(high - low).all():
            raise InputError("Images need finite bounds. Give bounds=(lowest, highest).")
        images = ((x - low) / np.where(high > low, high - low, 1)).astype(np.float32)
        if x.ndim == 3:
            return images[..., None]
        images = np.moveaxis(images, 1, -1) if self.data_format == "channels_first" else images
        return images[..., ::-1] if self.channel_order == "bgr" else images

    def from_images(self, images: ArrayLike) -> np.ndarray:
        """The inverse of `to_images`. Grey images keep their channel axis."""
        x = np.asarray(images)
        x = x[..., ::-1] if self.channel_order == "bgr" else x
        x = np.moveaxis(x, -1, 1) if self.data_format == "channels_first" else x
        low, high = array_bounds(self, x.shape[1:])
        return (low + x * (high - low)).astype(np.float32)

    def identity(self) -> str:
        """Equal in another process, so that a checkpoint can be matched to it."""
        return exact_repr(self, self)

    def __repr__(self) -> str:
        return (
            f"InputSpace(bounds=({show(self.bounds[0])}, {show(self.bounds[1])}), mean={show(self.mean)}, "
            f"std={show(self.std)}, channel_order={self.channel_order!r}, data_format={self.data_format!r})"
        )


def spread(space: InputSpace, name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """A number, or values per channel or per feature, broadcast to the shape of one input."""
    array = np.asarray(value)
    if space.data_format == "channels_first" and array.ndim == 1:
        array = array.reshape((-1,) + (1,) * (len(shape) - 1))
    elif (*array.shape, 1) == shape:
        array = array[..., None]
    try:
        return np.broadcast_to(array, shape)
    except ValueError:
        raise InputError(
            f"{name} has shape {np.shape(value)}, which does not fit inputs of shape {shape}. "
            "Give one number, one per channel, or one per feature."
        ) from None


def array_bounds(space: InputSpace, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The bounds in the model's units, each with the shape of one input."""
    mean, std = spread(space, "mean", space.mean, shape), spread(space, "std", space.std, shape)
    low, high = ((spread(space, "bounds", bound, shape) - mean) / std for bound in space.bounds)
    return low, high


def check_bounds(space: InputSpace, x: np.ndarray, first: First = 0, remedy: str = _STATE_BOUNDS) -> None:
    """Refuse inputs outside the bounds, allowing for float32 rounding. `first` is the index of x[0]."""
    low, high = array_bounds(space, x.shape[1:])
    low, high = low - 1e-6 * np.maximum(np.abs(low), 1), high + 1e-6 * np.maximum(np.abs(high), 1)
    if len(x) and ((np.fmin.reduce(x) < low).any() or (np.fmax.reduce(x) > high).any()):
        row, *feature = np.argwhere((x < low) | (x > high))[0].tolist()
        pixels, (lowest, highest) = space.to_pixels(x), space.bounds
        raise InputError(
            f"The data ranges from {np.nanmin(pixels):g} to {np.nanmax(pixels):g}, outside the bounds "
            f"({show(lowest)}, {show(highest)}); first at input {row_number(first, row)}, "
            f"feature {tuple(feature)}. {remedy}"
        )


def space_config(space: InputSpace) -> dict[str, Any]:
    """Arguments that rebuild the space, fit for JSON."""
    return {
        name: [np.asarray(end).tolist() for end in value] if name == "bounds" else np.asarray(value).tolist()
        for name, value in vars(space).items()
        if name != "_series"
    }


def exact_repr(owner: Any, space: InputSpace, *own: Any) -> str:
    """A repr, which abbreviates arrays, and the fingerprint of those."""
    arrays = [value for value in (*own, *space.bounds, space.mean, space.std) if np.ndim(value)]
    return f"{owner!r} {fingerprint(arrays)}" if arrays else repr(owner)


def is_image(shape: tuple[int, ...]) -> bool:
    return len(shape) in (2, 3) and sorted(shape)[-2] >= 4
