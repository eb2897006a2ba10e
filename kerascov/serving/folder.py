"""A SavedModel on disk, run as TF Serving would run it."""

from pathlib import Path
from typing import Any

import numpy as np

from kerascov.core.errors import InputError, ServingError
from kerascov.serving.forms import Form


def versions(base: Path) -> dict[int, Path]:
    return {int(child.name): child for child in base.iterdir() if child.name.isascii() and child.name.isdigit()}


class Folder:
    """One version: the folder itself, or the highest number inside it."""

    def __init__(self, path: Path) -> None:
        import tensorflow as tf

        if path.is_dir() and not (path / "saved_model.pb").exists():
            path = max(versions(path).items(), default=(0, path))[1]
        if not (path / "saved_model.pb").exists():
            raise InputError(
                f"There is no SavedModel at {path}. Name a folder made by export, or a URL such as "
                "http://HOST:8501/v1/models/NAME."
            )
        try:
            self._loaded = tf.saved_model.load(str(path))
        except Exception as error:  # TensorFlow raises nearly every type for a damaged folder
            raise InputError(f"The SavedModel at {path} cannot be loaded: {error}") from error
        self.name, self.version = str(path), int(path.name) if path.name.isdecimal() else None
        #: The inputs of each signature.
        self.signatures = {
            name: {key: _form(spec) for key, spec in function.structured_input_signature[1].items()}
            for name, function in self._loaded.signatures.items()
        }

    def predict(self, signature: str, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        import tensorflow as tf

        forms = self.signatures[signature]
        tensors = {
            name: tf.constant(array if array.dtype.hasobject else array.astype(forms[name].dtype), forms[name].dtype)
            for name, array in inputs.items()
        }
        try:
            return {name: output.numpy() for name, output in self._loaded.signatures[signature](**tensors).items()}
        except tf.errors.OpError as error:
            raise ServingError("rejected", f"{self.name} refused the inputs: {error.message[-500:]}") from error


def _form(spec: Any) -> Form:
    return Form(spec.dtype.name, None if spec.shape.rank is None else tuple(spec.shape))
