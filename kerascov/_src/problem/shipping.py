"""Sending models to workers. Keras's own pickling would load them with safe mode off, so they go as `.keras` files."""

import io
import tempfile
import uuid
import zipfile
from pathlib import Path
from typing import Any

import keras

from kerascov._src import backend
from kerascov._src.backend import adapted, parts
from kerascov._src.backend.predicting import preprocessor_of
from kerascov._src.core.errors import InputError
from kerascov._src.core.identity import fingerprint
from kerascov._src.problem.checks import check_same_outputs, is_black_box, keras_model, unwrapped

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
                contents, *rest = _parts(model)
                return _kept, (f"{token} {fingerprint(model.weights)} {_besides_weights(contents)}", contents, *rest)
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
    if is_black_box(model):
        raise InputError("Ray cannot send a black box to its workers. Leave out ray=.")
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
    names = [layer.name for layer in _network(model)]
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder, "model.keras"))
        return Path(folder, "model.keras").read_bytes(), parts.custom_objects(model), names


def _network(model: Any) -> list[Any]:
    """The layers outside a KerasHub preprocessor, which makes some of its own only when it is first called."""
    preprocessor = preprocessor_of(model)
    skipped = set(map(id, backend.layers_of(preprocessor))) if isinstance(preprocessor, keras.Layer) else set()
    return [layer for layer in backend.layers_of(model) if id(layer) not in skipped]


def _besides_weights(contents: bytes) -> list[int]:
    """Checksums of the settings and vocabularies, which can change while the weights stay."""
    with zipfile.ZipFile(io.BytesIO(contents)) as archive:
        return [file.CRC for file in archive.infolist() if file.filename.startswith(("config.json", "assets/"))]


def _kept(identity: str, *sent: Any) -> Any:
    """In a worker. A model that comes again unchanged keeps its traces."""
    _MODELS[identity] = _MODELS.pop(identity, None) or _opened(*sent)
    if len(_MODELS) > _MOST_KEPT:
        del _MODELS[next(iter(_MODELS))]
    return _MODELS[identity]


def _opened(contents: bytes, custom: dict[str, Any], names: list[str]) -> Any:
    with tempfile.TemporaryDirectory() as folder, adapted.exact_vocabularies():
        Path(folder, "model.keras").write_bytes(contents)
        model = keras.saving.load_model(Path(folder, "model.keras"), custom, compile=False, safe_mode=True)
    # Keras numbers the sublayers of custom classes afresh, and neurons are found by name.
    for layer, name in zip(_network(model), names, strict=True):
        layer.name = name
    return model
