"""Models made with KerasHub, which is an optional extra."""

import importlib
import json
from pathlib import Path
from typing import Any

import keras

from kerascov._src.core.errors import InputError
from kerascov._src.io.configs import Config, objects

_PACKAGES = ("keras_hub", "keras_nlp")  # the second is its earlier name


def import_if_used(path: Path, config: Config) -> None:
    """Importing KerasHub registers its classes with Keras."""
    names = (str(item.get(key)) for item in objects(config) for key in ("module", "registered_name", "class_name"))
    if any(name.startswith(tuple(package + mark for package in _PACKAGES for mark in ".>")) for name in names):
        _imported(path)


def is_preset(folder: Path) -> bool:
    """Whether `save_to_preset` wrote this folder. It looks like an unzipped `.keras` file of the backbone alone."""
    metadata = json.loads((folder / "metadata.json").read_text())
    return (folder / "task.json").exists() or any(f"{package}_version" in metadata for package in _PACKAGES)


def load_preset(folder: Path, custom_objects: Config) -> keras.Model:
    """The task with its preprocessor, or the backbone if that is all the folder holds."""
    hub = _imported(folder)
    kind = hub.models.Backbone
    if (folder / "task.json").exists():
        name = json.loads((folder / "task.json").read_text())["registered_name"]
        kind = keras.saving.get_registered_object(name, custom_objects)
        if not (isinstance(kind, type) and issubclass(kind, hub.models.Task)):
            raise ValueError(f"Could not locate class {name!r}. ")
    with keras.saving.custom_object_scope(custom_objects):
        return kind.from_preset(str(folder.resolve()))  # a bare name could be taken for one of KerasHub's own presets


def pooled_backbone(name: str) -> keras.Model:
    """A pretrained image backbone, from RGB pixels of 0 to 255 to one vector. "owner/name" is on Hugging Face."""
    hub = _imported(name)
    preset = f"hf://{name}" if name.count("/") == 1 and "://" not in name and not Path(name).is_dir() else name
    try:
        backbone, converter = hub.models.Backbone.from_preset(preset), hub.layers.ImageConverter.from_preset(preset)
        pixels = keras.Input((*(converter.image_size or (224, 224)), 3))
        features = backbone(converter(pixels))
        return keras.Model(pixels, keras.ops.mean(features, axis=tuple(range(1, len(features.shape) - 1))))
    except Exception as error:  # KerasHub, the hubs' clients and the network each have errors of their own
        raise InputError(
            f"KerasHub could not load {name!r} as an image backbone ({type(error).__name__}: {str(error)[:300]}). "
            "Give a name such as 'timm/resnet18.a1_in1k', or a Keras model of your own."
        ) from error


def _imported(path: Path | str) -> Any:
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
