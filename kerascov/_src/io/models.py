"""Opens model files, old and new, in Keras's safe mode."""

import contextlib
import copy
import functools
import importlib
import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np

from kerascov._src import backend
from kerascov._src.backend import adapted
from kerascov._src.core.errors import InputError
from kerascov._src.io import configs, exported, legacy_layers, refusals, weights
from kerascov._src.io.configs import Config, objects
from kerascov._src.problem.recipe import Declaration, declare, stored_in

_PACKAGES = ("keras_hub", "keras_nlp")  # the second is its earlier name


def import_if_used(path: Path, config: Config) -> None:
    """Importing KerasHub registers its classes with Keras."""
    names = (str(item.get(key)) for item in objects(config) for key in ("module", "registered_name", "class_name"))
    if any(name.startswith(tuple(package + mark for package in _PACKAGES for mark in ".>")) for name in names):
        _keras_hub(path)


def is_preset(folder: Path) -> bool:
    """Whether `save_to_preset` wrote this folder. It looks like an unzipped `.keras` file of the backbone alone."""
    metadata = json.loads((folder / "metadata.json").read_text())
    return (folder / "task.json").exists() or any(f"{package}_version" in metadata for package in _PACKAGES)


def load_preset(folder: Path, custom_objects: Config) -> keras.Model:
    """The task with its preprocessor, or the backbone if that is all the folder holds."""
    hub = _keras_hub(folder)
    kind = hub.models.Backbone
    if (folder / "task.json").exists():
        name = json.loads((folder / "task.json").read_text())["registered_name"]
        kind = keras.saving.get_registered_object(name, custom_objects)
        if not (isinstance(kind, type) and issubclass(kind, hub.models.Task)):
            raise ValueError(f"Could not locate class {name!r}. ")
    with keras.saving.custom_object_scope(custom_objects):
        return kind.from_preset(str(folder.resolve()))  # a bare name could be taken for one of KerasHub's own presets


def image_features(name: str) -> keras.Model:
    """A pretrained network, from RGB pixels of 0 to 255 to one vector. "owner/name" is on Hugging Face.

    The vector is the backbone's pooled output, or a VGG's fc7 as in CAGFuzz.
    """
    hub = _keras_hub(name)
    preset = f"hf://{name}" if name.count("/") == 1 and "://" not in name and not Path(name).is_dir() else name
    try:
        backbone, converter = hub.models.Backbone.from_preset(preset), hub.layers.ImageConverter.from_preset(preset)
        pixels = keras.Input((*(converter.image_size or (224, 224)), 3))
        features = backbone(converter(pixels))
        if isinstance(backbone, hub.models.VGGBackbone):
            head = hub.models.ImageClassifier.from_preset(preset).head
            fc7 = head.get_layer("fc2")
            if not np.any(fc7.bias.numpy()):  # KerasHub leaves a head untrained if the preset has no weights for it
                raise ValueError("it has no weights for its dense layers")
            for layer in head.layers[: head.layers.index(fc7) + 1]:
                features = layer(features)
        if len(features.shape) > 2:
            features = keras.ops.mean(features, axis=tuple(range(1, len(features.shape) - 1)))
        return keras.Model(pixels, features)
    except Exception as error:  # KerasHub, the hubs' clients and the network each have errors of their own
        raise InputError(
            f"KerasHub could not load {name!r} as an image backbone ({type(error).__name__}: {str(error)[:300]}). "
            "Give a name such as 'timm/resnet18.a1_in1k', or a Keras model of your own."
        ) from error


def _keras_hub(path: Path | str) -> Any:
    try:
        return importlib.import_module("keras_hub")
    except Exception as error:  # a release made for another Keras fails in many ways
        if isinstance(error, ModuleNotFoundError) and error.name == "keras_hub":
            raise InputError(
                f"{path} holds a KerasHub model, and KerasHub is not installed. Run: pip install keras-hub"
            ) from error
        raise InputError(
            f"{path} holds a KerasHub model, but the installed KerasHub cannot be imported with Keras "
            f"{keras.__version__} ({type(error).__name__}: {error}). Upgrade it with pip install -U keras-hub. If this "
            "Keras is newer than its last release, run: pip uninstall keras-hub; pip install keras-hub-nightly"
        ) from error


# Importing these registers their classes with Keras. They sit above this package, hence the late import.
_SERIALISABLE = ("kerascov.generative", "kerascov.layers")
_ADDONS = {"Addons>InstanceNormalization": legacy_layers.InstanceNormalization}
_LARGE, _MOST_EXPANSION = 1 << 26, 100
_WEIGHTS_ONLY = (
    "{path} holds weights only, with no architecture. Build the model in Python, "
    "call model.load_weights(path), then pass the model, or save it with model.save('model.keras')."
)


def load_model(path: str | os.PathLike[str], custom_objects: dict[str, Any] | None = None) -> keras.Model:
    """Load a `.keras` or `.h5` file written by Keras 2 or 3, a KerasHub preset, a `.tflite` file or a SavedModel.

    The format is read from the contents, not from the name. Files that hold Python code are refused.

    Args:
        path: The model file or folder.
        custom_objects: Your own layers and functions, by the names they were saved under.

    Returns:
        A Keras model, compiled if its training settings can be restored. A `.tflite` file or a SavedModel
        folder gives a `kc.BlackBox`.

    Example:
        ```python
        model.save("model.keras")
        loaded = kc.load_model("model.keras")
        ```
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"load_model takes the path of a .keras, .h5 or .tflite file; got a {type(path).__name__}.")
    file = Path(path).expanduser()
    if not os.path.exists(file):  # Path's own method raises for a name that is too long
        raise InputError(f"There is no model file at {file}.")
    for module in _SERIALISABLE:
        importlib.import_module(module)
    custom = dict(custom_objects or {})
    with _explained(file), adapted.exact_vocabularies():
        model = _load(file, custom)
        version = exported.saved_model_in(file) if file.is_dir() else None
        if (stored := stored_in(version or file)) != Declaration():  # a guard has declared its own threshold
            declare(model, stored)
    return model


def _load(file: Path, custom: dict[str, Any]) -> keras.Model:
    if file.is_dir():
        return _load_folder(file, custom)
    if exported.is_litert(file):  # first, since one with metadata is a zip archive too
        return exported.load_litert(file)
    with file.open("rb") as contents:
        zipped = contents.read(2) == b"PK"
    if h5py.is_hdf5(file) and not zipped:  # HDF5 may start at an offset, as an archive's weights do
        return _load_h5(file, custom)
    if zipfile.is_zipfile(file):
        return _load_archive(file, custom)
    if file.suffix == ".tflite":
        raise InputError(f"{file} is damaged: it does not begin as a LiteRT model does. Download or convert it again.")
    raise InputError(
        f"{file} is neither a .keras archive nor an HDF5 file: it is another format, or an incomplete "
        "download. Pickles are never loaded. Save the model with model.save('model.keras')."
    )


@contextlib.contextmanager
def _explained(path: Path, version: str = "") -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Keras raises nearly every type for a file it cannot rebuild
        raise InputError(refusals.explain(path, version, error)) from error


def _load_folder(folder: Path, custom: dict[str, Any]) -> keras.Model:
    if saved := exported.saved_model_in(folder):
        return exported.load_saved_model(saved)
    if inner := next(folder.glob("*/saved_model.pb"), None):
        raise InputError(f"{folder} holds a SavedModel further down. Name its own folder, such as {inner.parent}.")
    if not (folder / "config.json").exists() or not (folder / "metadata.json").exists():
        raise InputError(f"{folder} is a folder with no Keras model in it. Name the .keras or .h5 file.")
    refusals.refuse_links(folder)
    config = json.loads((folder / "config.json").read_text())
    _check(folder, config)
    if is_preset(folder):
        for part in folder.glob("*.json"):
            refusals.refuse_code(folder, stored := json.loads(part.read_text()))
            refusals.refuse_paths(part, stored)
        return load_preset(folder, custom)
    version = _version((folder / "metadata.json").read_bytes())
    with _explained(folder, version):
        if version.startswith("2"):
            return _load_keras_2_folder(folder, folder, config, custom)
        return _load_native(folder, config, custom)


def _load_archive(file: Path, custom: dict[str, Any]) -> keras.Model:
    with zipfile.ZipFile(file) as archive, tempfile.TemporaryDirectory() as folder:
        if "config.json" not in archive.namelist():
            raise InputError(
                f"{file} is a zip archive with no Keras model in it (.npz and PyTorch files are such "
                "archives). Save the model with model.save('model.keras')."
            )
        if sum(member.file_size for member in archive.infolist()) > max(_LARGE, _MOST_EXPANSION * file.stat().st_size):
            raise InputError(
                f"{file} would unpack to over {_MOST_EXPANSION} times its size, which no file written by Keras does. "
                "If you trust it, unzip it and load the folder."
            )
        config, version = json.loads(archive.read("config.json")), _version(archive.read("metadata.json"))
        _check(file, config)
        with _explained(file, version):
            if version.startswith("2"):
                archive.extractall(folder)
                return _load_keras_2_folder(file, Path(folder), config, custom)
            return _load_native(file, config, custom)


def _version(metadata: bytes) -> str:
    return str(json.loads(metadata).get("keras_version"))


def _check(path: Path, config: Config) -> None:
    refusals.refuse_code(path, config)
    import_if_used(path, config)


def _load_native(path: Path, config: Config, custom: dict[str, Any]) -> keras.Model:
    load = functools.partial(keras.saving.load_model, custom_objects={**_ADDONS, **custom}, safe_mode=True)
    # Keras goes by the extension.
    as_it_is = not configs.upgrade_early_keras_3(config) and (path.suffix == ".keras" or path.is_dir())
    with tempfile.TemporaryDirectory() as folder:
        source = path if as_it_is else _edited(path, config, Path(folder, "upgraded"))
        with contextlib.suppress(TypeError, ValueError):
            return load(source)
        # A loss or metric that is not at hand should not keep a model from being tested. With compile=False, Keras
        # still compiles the models inside a model.
        if [item.pop("compile_config") for item in configs.objects(config["config"]) if item.get("compile_config")]:
            source = _edited(path, config, Path(folder, "uncompiled"))
        return load(source, compile=False)


def _edited(path: Path, config: Config, folder: Path) -> Path:
    """A copy in `folder`, with another configuration."""
    if path.is_dir():
        shutil.copytree(path, folder, copy_function=shutil.copyfile)
        folder.chmod(0o700)  # the original may be read-only
    else:
        shutil.unpack_archive(path, folder, "zip")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _load_keras_2_folder(path: Path, folder: Path, config: Config, custom: dict[str, Any]) -> keras.Model:
    custom, training = {**_ADDONS, **custom}, config.get("compile_config")
    configs.upgrade(config, custom)
    refusals.refuse_removed(path, config, custom)
    model = _rebuilt(config, custom)
    with h5py.File(folder / "model.weights.h5", "r") as stored:
        weights.check_self_contained(stored)
        weights.read_keras_2_archive(stored, folder / "assets", model, config)
    _finish(model, config)
    if training:
        _compile(model, training)
    return model


def _load_h5(file: Path, custom: dict[str, Any]) -> keras.Model:
    with h5py.File(file, "r") as stored:
        if "model_config" not in stored.attrs:
            raise InputError(_WEIGHTS_ONLY.format(path=file))
        config = json.loads(stored.attrs["model_config"], object_hook=configs.decoded)
        training = stored.attrs.get("training_config")
        version = stored.attrs.get("keras_version", "2")
        version = version.decode() if isinstance(version, bytes) else str(version)
        _check(file, config)
        refusals.refuse_code(file, json.loads(training or "{}"))
        with _explained(file, version):
            from_keras_2 = not version.startswith("3")
            if from_keras_2:
                configs.upgrade(config, custom)
            configs.upgrade_early_keras_3(config)
            configs.replace_addons(config, custom)
            refusals.refuse_removed(file, config, custom)
            weights.check_self_contained(stored)
            if configs.children(config) is None:
                model = _load_subclassed_h5(file, config, custom)
            else:
                model = _rebuilt(config, custom)
                weights.read_h5(stored["model_weights"], model, config, from_keras_2)
            _finish(model, config)
    refusals.refuse_lost_vocabulary(file, model)
    if training is not None:
        _compile(model, json.loads(training))
    return model


def _load_subclassed_h5(file: Path, config: Config, custom: dict[str, Any]) -> keras.Model:
    """Its layers get new names each time, so their weights can only be matched by position, as Keras does."""
    # The file names the outermost class without the package that it was registered under.
    registered = keras.saving.get_custom_objects().items()
    same = {kind for name, kind in registered if name.endswith(f">{config['class_name']}")}
    custom = {config["class_name"]: same.pop(), **custom} if len(same) == 1 else custom
    with tempfile.TemporaryDirectory() as folder:
        edited = shutil.copyfile(file, Path(folder, "model.h5"))
        with h5py.File(edited, "r+") as stored:
            stored.attrs["model_config"] = json.dumps(config)
        return keras.saving.load_model(edited, custom_objects=custom, compile=False, safe_mode=True)


def _rebuilt(config: Config, custom: dict[str, Any]) -> keras.Model:
    config = copy.deepcopy(config)
    configs.locate(config, custom)
    for item in configs.objects(config):
        if configs.children(item) is not None:
            item["config"].pop("trainable", None)  # Keras would pass it on to every layer inside
    return keras.saving.deserialize_keras_object(config, custom_objects=custom, safe_mode=True)


def _finish(model: keras.Model, config: Config) -> None:
    adapted.refresh_statistics(model)
    items = [item for item in configs.objects(config) if configs.children(item) is not None]
    frozen = {item["config"].get("name") for item in items if item["config"].get("trainable") is False}
    for layer in backend.layers_of(model):
        if layer.name in frozen and not layer.trainable_weights:
            layer.trainable = False


def _compile(model: keras.Model, training: Config) -> None:
    """Testing needs no optimizer, and fit says so itself if there is none."""
    with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
        configs.compile_like(model, training)
