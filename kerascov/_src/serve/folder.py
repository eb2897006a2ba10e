"""A SavedModel on disk, run as TF Serving runs it: as a plain graph, under the names of its signatures."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from kerascov._src.core.errors import InputError, ServingError, need_tensorflow
from kerascov._src.serve.forms import Form, form_of


def versions(base: Path) -> dict[int, Path]:
    return {int(child.name): child for child in base.iterdir() if child.name.isascii() and child.name.isdigit()}


def _not_about_this_loader(record: logging.LogRecord) -> bool:
    """TensorFlow calls its plain-graph loader deprecated, which a user can do nothing about."""
    return "loader_impl) is deprecated" not in record.getMessage()


class Folder:
    """One version: the folder itself, or the highest number inside it."""

    def __init__(self, path: Path, cpu_only: bool = False) -> None:
        need_tensorflow("Running a SavedModel")
        import tensorflow as tf

        if path.is_dir() and not (path / "saved_model.pb").exists():
            path = max(versions(path).items(), default=(0, path))[1]
        if not (path / "saved_model.pb").exists():
            raise InputError(
                f"There is no SavedModel at {path}. Name a folder made by export, or a URL such as "
                "http://HOST:8501/v1/models/NAME."
            )
        config = tf.compat.v1.ConfigProto(device_count={"GPU": 0} if cpu_only else {}, allow_soft_placement=True)
        config.gpu_options.allow_growth = True
        self._session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
        tf.get_logger().addFilter(_not_about_this_loader)
        try:
            found = tf.compat.v1.saved_model.load(self._session, ["serve"], str(path)).signature_def
        except Exception as error:  # TensorFlow raises nearly every type for a damaged folder
            raise InputError(f"The SavedModel at {path} cannot be loaded: {error}") from error
        finally:
            tf.get_logger().removeFilter(_not_about_this_loader)
        self.name, self.version = str(path), int(path.name) if path.name.isdecimal() else None
        self._definitions = {name: entry for name, entry in found.items() if not name.startswith("__")}
        #: The inputs of each signature.
        self.signatures = {name: forms_in(entry.inputs) for name, entry in self._definitions.items()}

    def predict(self, signature: str, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        import tensorflow as tf

        entry = self._definitions[signature]
        feeds = {entry.inputs[name].name: array for name, array in inputs.items()}
        try:
            return self._session.run({name: output.name for name, output in entry.outputs.items()}, feeds)
        except tf.errors.OpError as error:
            raise ServingError("rejected", f"{self.name} refused the inputs: {error.message[-500:]}") from error


def forms_in(tensors: Any) -> dict[str, Form]:
    """Of the inputs or the outputs of a SignatureDef."""
    from tensorflow.core.framework.types_pb2 import DataType

    return {
        name: form_of(DataType.Name(t.dtype), [side.size for side in t.tensor_shape.dim], t.tensor_shape.unknown_rank)
        for name, t in tensors.items()
    }
