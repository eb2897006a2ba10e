"""Opens model files, old and new, in Keras's safe mode."""

import contextlib
import importlib
import json
import os
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import h5py
import keras

from kerascov.core.errors import InputError, warn
from kerascov.io import legacy

# Importing these registers their classes with Keras. They sit above this package, hence the late import.
_SERIALISABLE = ("kerascov.generative", "kerascov.layers")
_TENSORFLOW_OPS = ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer")
_WEIGHTS_ONLY = (
    "{path} holds weights only, with no architecture. Build the model in Python, "
    "call model.load_weights(path), then pass the model, or save it with model.save('model.keras')."
)


def load_model(path: str | os.PathLike[str], custom_objects: dict[str, Any] | None = None) -> keras.Model:
    """Load a `.keras` file, or an `.h5` file written by Keras 2 or 3.

    The format is read from the contents, not from the name. The model comes back compiled when its
    training settings can be restored. Files that hold Python code are refused.

    Args:
        path: The model file.
        custom_objects: Your own layers and functions, by the names they were saved under.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"load_model takes the path of a .keras or .h5 file; got a {type(path).__name__}.")
    file = Path(path).expanduser()
    if not file.exists():
        raise InputError(f"There is no model file at {file}.")
    for module in _SERIALISABLE:
        importlib.import_module(module)
    custom = dict(custom_objects or {})
    try:
        if file.is_dir():
            return _load_folder(file, custom)
        if h5py.is_hdf5(file):
            return _load_h5(file, custom)
        if zipfile.is_zipfile(file):
            return _load_archive(file, custom)
    except InputError:
        raise
    except Exception as error:  # Keras raises nearly every type for a file it cannot rebuild
        raise InputError(_explain(file, error)) from error
    raise InputError(
        f"{file} is neither a .keras archive nor an HDF5 file: it is another format, or an incomplete "
        "download. Pickles are never loaded. Save the model with model.save('model.keras')."
    )


def _load_folder(folder: Path, custom: dict[str, Any]) -> keras.Model:
    if (folder / "saved_model.pb").exists() or any(folder.glob("*/saved_model.pb")):
        raise InputError(
            f"{folder} is a TensorFlow SavedModel, which hides its layers from Keras 3. Load it where it "
            "was made (tf_keras.models.load_model) and save it with model.save('model.h5'), or rebuild the "
            "model and save it as .keras."
        )
    if not (folder / "config.json").exists() or not (folder / "metadata.json").exists():
        raise InputError(f"{folder} is a folder with no Keras model in it. Name the .keras or .h5 file.")
    _refuse_code(folder, json.loads((folder / "config.json").read_text()))
    return _load_native(folder, custom)


def _load_archive(file: Path, custom: dict[str, Any]) -> keras.Model:
    with zipfile.ZipFile(file) as archive:
        if "config.json" not in archive.namelist():
            raise InputError(
                f"{file} is a zip archive with no Keras model in it (.npz and PyTorch files are such "
                "archives). Save the model with model.save('model.keras')."
            )
        config = json.loads(archive.read("config.json"))
        _refuse_code(file, config)
        version = str(json.loads(archive.read("metadata.json")).get("keras_version"))
    if version.startswith("2") and legacy.activations_named("hard_sigmoid", config):
        raise InputError(
            f"{file} is from Keras {version} and uses hard_sigmoid, whose slope Keras 3 changed. Save it as .h5 with "
            "that Keras; those files are converted."
        )
    if file.suffix == ".keras":
        return _load_native(file, custom)
    with tempfile.TemporaryDirectory() as folder:  # Keras goes by the extension
        return _load_native(Path(shutil.copyfile(file, Path(folder, "model.keras"))), custom)


def _load_native(path: Path, custom: dict[str, Any]) -> keras.Model:
    custom = {"Addons>InstanceNormalization": legacy.InstanceNormalization, **custom}
    try:
        return keras.saving.load_model(path, custom_objects=custom, safe_mode=True)
    except (TypeError, ValueError):
        # A loss or metric that is not at hand should not keep a model from being tested.
        model = keras.saving.load_model(path, custom_objects=custom, compile=False, safe_mode=True)
    warn(f"The training settings in {path} could not be restored; call model.compile before model.fit.")
    return model


def _load_h5(file: Path, custom: dict[str, Any]) -> keras.Model:
    with h5py.File(file, "r") as stored:
        if "model_config" not in stored.attrs:
            raise InputError(_WEIGHTS_ONLY.format(path=file))
        config = json.loads(stored.attrs["model_config"])
        training = stored.attrs.get("training_config")
        version = stored.attrs.get("keras_version", "2")
    _refuse_code(file, config)
    if not (version.decode() if isinstance(version, bytes) else str(version)).startswith("3"):
        legacy.upgrade(config, custom)
    legacy.replace_addons(config, custom)
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copyfile(file, Path(folder, "model.h5"))
        with h5py.File(copy, "r+") as stored:
            stored.attrs["model_config"] = json.dumps(config)
        model = keras.saving.load_model(copy, custom_objects=custom, compile=False, safe_mode=True)
    if training is not None:
        # Testing needs no optimizer, and fit says so itself if the model is left uncompiled.
        with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
            legacy.compile_like(model, json.loads(training))
    return model


def _refuse_code(path: Path, config: legacy.Config) -> None:
    for item in legacy.objects(config):
        kind = item["class_name"]
        settings = item["config"] if isinstance(item["config"], dict) else {}
        bytecode = kind == "Lambda" and "lambda" in (
            settings.get("function_type"),
            settings.get("output_shape_type"),
        )
        if bytecode or kind == "__lambda__" or (kind == "Lambda" and _is_sequence(settings.get("function"))):
            raise InputError(
                f"{path} holds Python code (a Lambda layer or a lambda), which would run when loaded. "
                "If you trust the file, load it yourself with keras.saving.load_model(path, safe_mode=False) "
                "and pass the model; or replace the lambda with a layer and save it again."
            )
        if kind in _TENSORFLOW_OPS:
            raise InputError(
                f"{path} holds a raw TensorFlow operation ({kind} {settings.get('name')!r}), which Keras 3 "
                "cannot rebuild. Write the model again with keras.ops and call model.load_weights(path)."
            )


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, dict) and value.get("class_name") == "__tuple__")


def _explain(path: Path, error: BaseException) -> str:
    text = str(error)
    for marker in ("Unknown layer", "Could not locate", "Could not interpret"):
        if marker in text:
            missing = text[text.rindex(marker) :].split(". ")[0]
            return (
                f"{path} uses something that is not part of Keras 3 ({missing}). Import the module that "
                "defines it, or pass it as load_model(path, custom_objects={'Name': Name})."
            )
    cause = text.strip().splitlines()[-1][:300] if text.strip() else repr(error)
    return (
        f"Keras 3 could not rebuild the model in {path}: {cause} "
        "If the file is whole, build the model in Python and call model.load_weights(path)."
    )
