"""Why a model file cannot be opened, and the way out."""

import json
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import h5py
import keras

from kerascov._src import backend
from kerascov._src.backend import adapted
from kerascov._src.core.errors import InputError
from kerascov._src.io import configs
from kerascov._src.io.configs import Config, is_from_keras, objects, settings_of

_OF_DAMAGE = (OSError, EOFError, zipfile.BadZipFile, zlib.error, json.JSONDecodeError, UnicodeDecodeError)
_TENSORFLOW_OPS = (*configs.TENSORFLOW_FUNCTIONS, "TensorFlowOpLayer", "InstanceMethod", "InstanceProperty")
# Keras's safe mode lists the functions that it forbids, and that list grows with each release. These are allowed.
_MODEL_PARTS = re.compile(
    r"\w+|(src|layers|models|ops|random|activations|initializers|regularizers|constraints|losses|metrics|optimizers|"
    r"dtype_policies|mixed_precision|quantizers|distillation|engine|legacy|_legacy|backend)\..+|"
    r"utils\.(FeatureSpace|normalize|to_categorical|pad_sequences)|applications\.\w+\.preprocess_input"
)
# Keras imports only from its own packages. A bare name may also mean keras.losses.get and the like.
_LOADERS = re.compile(
    r"(keras(_hub|_nlp|_cv)?|builtins|None)\.(.*\.)?(get|deserialize)|"
    r"keras(_hub|_nlp|_cv)?\.(.*\.)?(load_\w+|save_\w+|\w+_from_json|set_\w+|clear_session)"
)
LACKING_OPERATIONS = re.compile("Flex|Select TensorFlow op|custom op")


def refuse_code(path: Path, config: Config) -> None:
    for item in objects(config):
        kind, settings = item["class_name"], settings_of(item)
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
        name = f"{item.get('module')}.{item['config'] if kind == 'function' else kind}"
        if _LOADERS.fullmatch(name) or (name.startswith("keras.") and not _MODEL_PARTS.fullmatch(name[6:])):
            raise InputError(
                f"{path} would call {name[:100]!r} when loaded, which is no part of a model. If you trust the file, "
                "load it yourself with keras.saving.load_model(path), and pass the model."
            )


def refuse_links(folder: Path) -> None:
    """The files of a snapshot in Hugging Face's cache are links to the blobs of its own repository."""
    root = folder.resolve()
    blobs = [parent.with_name("blobs") for parent in root.parents if parent.name == "snapshots"]
    for link in filter(Path.is_symlink, root.rglob("*")):
        target = link.resolve()
        if not (target.is_relative_to(root) or (target.parent in blobs and not target.is_dir())):
            raise InputError(
                f"{link} is a link to something outside the model's folder. If you trust it, put a copy in its place."
            )


def refuse_paths(path: Path, config: Config) -> None:
    """KerasHub finds a tokenizer's assets and the shards of the weights by names that the preset gives."""
    names = [settings_of(item).get("config_file", "") for item in objects(config)]
    names += keras.tree.flatten(config.get("weight_map", [])) if isinstance(config, dict) else []
    if any(re.search(r"[/\\:]", str(name)) for name in names):
        raise InputError(
            f"{path} gives a path for a file's name, and so could read outside the model's folder. If you trust it, "
            "load it yourself with from_preset, and pass the model."
        )


def refuse_removed(path: Path, config: Config, custom_objects: Config) -> None:
    """For what is left of Keras 2 after its configuration was upgraded."""
    for item in objects(config):
        kind, settings = item["class_name"], settings_of(item)
        if kind in _TENSORFLOW_OPS and is_from_keras(item, custom_objects):
            raise InputError(
                f"{path} is from Keras 2 and holds a raw TensorFlow operation ({kind} {settings.get('name')!r}) that "
                f"has no counterpart here. Write the model again with keras.ops, {_then_weights(path, '2')}"
            )
        if kind in configs.REMOVED and is_from_keras(item, custom_objects):
            raise InputError(
                f"{path} is from Keras 2 and uses {kind}, which Keras 3 removed. Write a layer with the same arguments "
                f"and weights, and pass it as load_model(path, custom_objects={{{kind!r}: {kind}}})."
            )


def refuse_lost_vocabulary(path: Path, model: Any) -> None:
    """For a model read from an `.h5` file."""
    for layer in backend.layers_of(model):
        if adapted.lacks_vocabulary(layer):
            raise InputError(
                f"{path} lacks the vocabulary of layer {layer.name!r}: the .h5 format stores no tokenizer, and nothing "
                "that a lookup learnt with adapt. Save the original with model.save('model.keras'). If it is gone, "
                "build the model in Python, adapt that layer to the same data, and call model.load_weights(path)."
            )


def explain(path: Path, version: str, error: BaseException) -> str:
    """A message for an error that came out of Keras. `version` is that of the Keras that wrote the file, if known."""
    text = str(error)
    if lost := re.search(r"A token of .* cannot keep\.", text):
        return f"{path} is damaged. {lost[0]} Replace the line breaks in the data, adapt the layer and save it again."
    upgrade = ""
    if _release(version) > _release(keras.__version__):
        upgrade = f" The file is from Keras {version} and this is {keras.__version__}: try pip install -U keras first."
    for marker in ("Unknown layer: '", "Could not locate", "Could not interpret"):
        if marker in text:
            missing = text[text.rindex(marker) :].split(". ")[0]
            return (
                f"{path} uses something that is not part of Keras 3 ({missing}). Import the module that "
                f"defines it, or pass it as load_model(path, custom_objects={{'Name': Name}}).{upgrade}"
            )
    if isinstance(error, _OF_DAMAGE) or "Unable to synchronously" in text:  # as HDF5 reports it
        return f"{path} is damaged or cannot be read ({text[:300] or repr(error)}). Copy, download or save it again."
    text = text.partition("List of objects that could not be loaded")[0]
    cause = text.strip().splitlines()[-1].removeprefix("Exception encountered: ")[:300] if text.strip() else repr(error)
    origin = f", which is from Keras {version}" if version.startswith("2") else ""
    return (
        f"Keras 3 could not rebuild the model in {path}{origin}: {cause.rstrip('.')}.{upgrade} "
        f"If the file is whole, build the model in Python, {_then_weights(path, version)}"
    )


def explain_litert(path: Path, error: BaseException) -> str:
    cause = " ".join(str(error).split())[:300].rstrip(".")
    if LACKING_OPERATIONS.search(cause):
        return (
            f"{path} needs operations that LiteRT lacks ({cause.split('. ')[0]}). Convert it with "
            "target_spec.supported_ops=[tf.lite.OpsSet.TFLITE_BUILTINS], or run it in a function of your own and pass "
            "kc.BlackBox(function)."
        )
    return (
        f"{path} is a damaged or incomplete LiteRT model, or is too new for this LiteRT ({cause}). Download or convert "
        "it again, or run: pip install -U ai-edge-litert"
    )


def _then_weights(path: Path, version: str) -> str:
    if version.startswith("2") and (path.is_dir() or not h5py.is_hdf5(path)):
        # Keras 3 cannot find the weights in every Keras 2 archive.
        return "save the original as 'model.h5' with Keras 2 (tf_keras), and call model.load_weights('model.h5')."
    return "and call model.load_weights(path)."


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, dict) and value.get("class_name") == "__tuple__")
