"""Sending models to workers. Keras's own pickling would load them with safe mode off, so they go as `.keras` files."""

import io
import tempfile
import uuid
from pathlib import Path
from typing import Any

import keras

from kerascov import backend
from kerascov.core.errors import InputError
from kerascov.core.identity import fingerprint
from kerascov.core.model import check_same_outputs, keras_model, unwrapped

_MOST_KEPT = 3
_MODELS: dict[str, Any] = {}


def packed(work: Any) -> bytes:
    """Anything that Ray could send, with the models inside it."""
    from ray import cloudpickle

    class Packer(cloudpickle.CloudPickler):
        def reducer_override(self, item: Any) -> Any:
            if isinstance(item, keras.Model):
                model = unwrapped(item)
                token = backend.memo(model, "shipping").setdefault("token", uuid.uuid4().hex)
                return _kept, (f"{token} {fingerprint(model.weights)}", *_parts(model))
            if isinstance(item, keras.Layer):  # one of a model's layers, given as layers=
                return str, (item.name,)
            return super().reducer_override(item)

    file = io.BytesIO()
    try:
        Packer(file).dump(work)
    except Exception as error:
        raise InputError(
            f"The work cannot be sent to Ray's workers: {error}. Keep open files, locks and datasets out of your own "
            "criteria, attacks and mutators, or leave out ray=."
        ) from error
    return file.getvalue()


def check_travels(model: Any, sample: Any) -> None:
    """Refuse a model that would arrive changed, or not at all."""
    model = keras_model(model)
    known = backend.memo(model, "shipping")
    try:
        if "travels" not in known:
            check_same_outputs(model, _opened(*_parts(model)), sample)
            known["travels"] = True
    except Exception as error:
        raise InputError(
            f"The model cannot be sent to Ray's workers, since it does not survive saving as a .keras file: "
            f"{str(error).strip()[-300:]} Give its custom classes a complete get_config(), and its Lambda layers named "
            "functions, or leave out ray=."
        ) from error


def _parts(model: Any) -> tuple[bytes, dict[str, Any], list[str]]:
    layers = model._flatten_layers()
    used = [part for layer in layers for part in (type(layer), *map(vars(layer).get, ("activation", "function")))]
    custom = {
        name: part
        for part in used
        if hasattr(part, "__name__") and not part.__module__.startswith("keras.")
        for name in (part.__name__, keras.saving.get_registered_name(part))
    }
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder, "model.keras"))
        return Path(folder, "model.keras").read_bytes(), custom, [layer.name for layer in layers]


def _kept(identity: str, *parts: Any) -> Any:
    """In a worker. A model that comes again unchanged keeps its traces."""
    _MODELS[identity] = _MODELS.pop(identity, None) or _opened(*parts)
    if len(_MODELS) > _MOST_KEPT:
        del _MODELS[next(iter(_MODELS))]
    return _MODELS[identity]


def _opened(contents: bytes, custom: dict[str, Any], names: list[str]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.keras").write_bytes(contents)
        model = keras.saving.load_model(Path(folder, "model.keras"), custom, compile=False, safe_mode=True)
    # Keras numbers the sublayers of custom classes afresh, and neurons are found by name.
    for layer, name in zip(model._flatten_layers(), names, strict=True):
        layer.name = name
    return model
