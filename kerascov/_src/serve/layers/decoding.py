"""Encoded images to model inputs, so that preprocessing can live inside an export."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.backend.layers import take_inputs_unconverted
from kerascov._src.core.errors import InputError, one_of, whole_number
from kerascov._src.io import resizing
from kerascov._src.problem.threats.space import InputSpace, array_bounds, space_config
from kerascov._src.serve.layers.guard import Adapting

_USUAL_BOUNDS = ((0, 1), (0, 255), (-1, 1))
_GREY = (0.299, 0.587, 0.114)  # ITU-R 601, as Pillow converts


def usual_space(low: float, high: float) -> InputSpace | None:
    """The plain scaling whose two ends the data reaches, if there is one."""
    for bounds in _USUAL_BOUNDS:
        if np.allclose((low, high), bounds, rtol=0, atol=0.01 * (bounds[1] - bounds[0])):
            return InputSpace(bounds)
    return None


@keras.saving.register_keras_serializable(package="kerascov")
class DecodeImage(Adapting):
    """Turns a batch of PNG, JPEG, GIF, BMP or WebP files, as bytes, into what the model takes. TensorFlow only.

    Give `shape` and `space`, or let `adapt` read them from training inputs. Alpha is dropped, and an animation gives
    its first frame. TensorFlow cannot read TIFF or PPM, and reads WebP from version 2.20.

    Args:
        shape: That of one model input, such as (224, 224, 3) or (28, 28).
        space: The model's scaling and channel order, as a `kc.InputSpace`. Black and white become its bounds.
        fit: How a file gets the model's proportions: "stretch", "crop" or "pad", as Keras's folder loader does them,
            or "center", which keeps the middle 87.5% of the shorter side, or another share as in "center:0.95". A
            `keras.layers.Resizing` layer resizes in its own way.
        interpolation: "bilinear", "nearest", "bicubic", "area" or "lanczos3". Use what training used.
        antialias: Whether to smooth an image in shrinking it. Use what training used.
        invalid: For bytes that are no image or are cut short: "raise" fails the whole batch, and "nan" gives a row of
            NaN for a guard to reject. Damage inside a file always fails the batch.
        upright: Whether to turn images by their EXIF tag. Keras's loaders do not.

    Example:
        ```python
        decoder = kc.layers.DecodeImage().adapt(x_train)  # for kc.serving.export(..., decoder=decoder)
        print(decoder.shape, decoder.space)
        ```
    """

    def __init__(
        self,
        shape: Sequence[int] | None = None,
        *,
        space: InputSpace | dict[str, Any] | None = None,
        fit: str | keras.layers.Resizing = "stretch",
        interpolation: str = "bilinear",
        antialias: bool = False,
        invalid: str = "raise",
        upright: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.space = InputSpace(**space) if isinstance(space, dict) else space
        if not isinstance(self.space, InputSpace | None):
            raise InputError(f"space must be a kc.InputSpace; got {space!r}.")
        self.shape = None if shape is None else self._checked(shape)
        self.fit = fit if isinstance(fit, keras.layers.Resizing) else resizing.checked_fit("fit", fit)
        self.interpolation = one_of(
            "interpolation", interpolation, ("bilinear", "nearest", "bicubic", "area", "lanczos3")
        )
        self.antialias, self.invalid = bool(antialias), one_of("invalid", invalid, ("raise", "nan"))
        self.upright = bool(upright)
        self.adapted = self.shape is not None and self.space is not None
        self.supports_jit, self.built = False, True
        take_inputs_unconverted(self)

    def adapt(self, x: Any) -> "DecodeImage":
        """Take the shape from training inputs, and their scaling if it is 0..1, 0..255 or -1..1."""
        x = self._rows(x)
        shape, space = self._checked(x.shape[1:]), self.space or usual_space(x.min(), x.max())
        if space is None:
            raise InputError(
                f"The inputs range from {x.min():g} to {x.max():g}, which does not tell their scaling. "
                "State it with space=kc.InputSpace(bounds, mean, std)."
            )
        self.shape, self.space, self.adapted = shape, space, True
        return self

    def check_adapted(self) -> None:
        if not self.adapted:
            raise InputError("DecodeImage needs shape= and space=, or a call to adapt(x_train) to read them from.")

    def call(self, files: Any) -> Tensor:
        self.check_adapted()
        if backend.NAME != "tensorflow":
            raise InputError(
                "Decoding images needs the TensorFlow backend. Pass the layer to kc.serving.export instead."
            )
        import tensorflow as tf

        from kerascov._src.serve.layers import image_files

        space, shape = self.space or InputSpace(), tuple(self.shape or ())
        first = len(shape) == 3 and space.data_format == "channels_first"
        height, width, channels = (*shape[1:], shape[0]) if first else (*shape, 1)[:3]

        def decode(file: Tensor) -> Tensor:
            image = image_files.pixels_of(file)
            image = tf.cast(image_files.turned_upright(image, file) if self.upright else image, tf.float32)
            if channels == 1:
                image = tf.round(tf.reduce_sum(image * _GREY, axis=2, keepdims=True))
            if isinstance(self.fit, str):
                image = resizing.by_tensorflow(image, (height, width), self.fit, self.interpolation, self.antialias)
            else:
                image = resizing.by_layer(tf.ensure_shape(image, (None, None, channels)), self.fit)
            return tf.clip_by_value(tf.ensure_shape(tf.cast(image, tf.float32), (height, width, channels)), 0, 255)

        def decode_or_nan(file: Tensor) -> Tensor:
            whole = image_files.looks_whole(file)
            return tf.cond(whole, lambda: decode(file), lambda: tf.fill((height, width, channels), np.nan))

        files = tf.reshape(tf.convert_to_tensor(files, tf.string), (-1,))
        signature = tf.TensorSpec((height, width, channels))
        images = tf.map_fn(decode if self.invalid == "raise" else decode_or_nan, files, fn_output_signature=signature)
        images = images[..., ::-1] if space.channel_order == "bgr" else images
        images = tf.reshape(tf.transpose(images, (0, 3, 1, 2)) if first else images, (-1, *shape))
        low, high = array_bounds(space, shape)
        return images / (255 / (high - low)).astype("float32") + low.astype("float32")

    def compute_output_spec(self, files: Any) -> Any:
        self.check_adapted()
        return keras.KerasTensor((files.shape[0], *(self.shape or ())), "float32")

    def get_config(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("shape", "interpolation", "antialias", "invalid", "upright")}
        own["fit"] = self.fit if isinstance(self.fit, str) else self.fit.get_config()
        return {**super().get_config(), **own, "space": self.space and space_config(self.space)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "DecodeImage":
        if isinstance(config.get("fit"), dict):
            config = config | {"fit": keras.layers.Resizing.from_config(config["fit"])}
        return super().from_config(config)

    def _checked(self, shape: Any) -> tuple[int, ...]:
        sides = tuple(whole_number("Each side of shape", side) for side in np.ravel(shape).tolist())
        axis = 0 if self.space and self.space.data_format == "channels_first" else -1
        if len(sides) not in (2, 3) or (len(sides) == 3 and sides[axis] not in (1, 3)):
            raise InputError(f"DecodeImage makes images of 1 or 3 channels, such as (224, 224, 3); got {sides}.")
        if self.space and not np.isfinite(array_bounds(self.space, sides)).all():
            raise InputError("DecodeImage needs finite bounds, for black and white.")
        return sides
