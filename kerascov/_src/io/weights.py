"""Reads weights from `.h5` files and Keras 2 archives into a rebuilt model.

Layers are matched by name. Keras goes by position, which changes with frozen layers and between versions, and two
layers of one shape then swap their weights unnoticed.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np

from kerascov._src import backend
from kerascov._src.backend.layers import own_weights
from kerascov._src.io.configs import Config, children, name_of

_LAYER_LISTS = ("layers", "_layer_checkpoint_dependencies")  # the second in Keras 2.13
_LARGE, _MOST_EXPANSION = 1 << 30, 1000


def check_self_contained(group: h5py.Group) -> None:
    """HDF5 can point at other files, and declare far more than it stores. Keras writes neither."""
    waiting, seen = [group], {group.id}
    while waiting:
        parent = waiting.pop()
        for name in parent:
            if not isinstance(parent.get(name, getlink=True), h5py.HardLink) or parent[name].id in seen:
                raise ValueError(f"{name!r} is a link, which Keras never writes.")
            item = parent[name]
            if isinstance(item, h5py.Group):
                seen.add(item.id)
                waiting.append(item)
            elif item.external or item.is_virtual:
                raise ValueError(f"{name!r} is stored outside the file, which Keras never does.")
            elif item.nbytes > max(_LARGE, _MOST_EXPANSION * item.id.get_storage_size()):
                raise ValueError(f"{name!r} declares {item.nbytes} bytes that the file does not hold.")


def read_h5(stored: h5py.Group, model: Any, config: Config, from_keras_2: bool) -> None:
    """`stored` has a group for each of the model's layers, with all the weights inside that layer in one list."""
    for layer, item in _layers(model, config):
        group = stored.get(item.get("stored_name", layer.name))
        arrays = [group[name] for name in _weight_names(group)] if group is not None else []
        if isinstance(layer, keras.layers.Discretization) and arrays:
            _set_bins(layer, arrays[0])
            continue
        if from_keras_2:
            ordered = [weight for part in _split_as_keras_2(layer, item) for weight in part]
        else:
            frozen = item["config"].get("trainable") is False
            ordered = sorted(layer.weights, key=lambda weight: not frozen and not weight.trainable)
        _assign(layer.name, list({id(weight): weight for weight in ordered}.values()), arrays)
    if "top_level_model_weights" in stored:
        group = stored["top_level_model_weights"]
        _assign(model.name, own_weights(model), [group[name] for name in _weight_names(group)])


def _assign(name: str, weights: list[Any], arrays: list[Any]) -> None:
    wanted, found = [tuple(weight.shape) for weight in weights], [array.shape for array in arrays]
    if wanted != found:
        raise ValueError(f"Layer {name!r} takes weights of the shapes {wanted}, but the file has {found}.")
    for weight, array in zip(weights, arrays, strict=True):
        weight.assign(np.asarray(array))


def _weight_names(group: h5py.Group) -> list[str]:
    """A list too long for one attribute is spread over numbered ones."""
    keys = ["weight_names", *(f"weight_names{chunk}" for chunk in range(len(group.attrs)))]
    names = [name for key in keys for name in group.attrs.get(key, [])]
    return [name.decode() if isinstance(name, bytes) else name for name in names]


def _split_as_keras_2(layer: Any, item: Config) -> tuple[list[Any], list[Any]]:
    """(trainable weights, the others), in the order of Keras 2."""
    if children(item) is None:
        return layer.trainable_weights, layer.non_trainable_weights
    split = [_split_as_keras_2(*pair) for pair in _layers(layer, item)]
    trainable, others = ([weight for pair in split for weight in pair[side]] for side in (0, 1))
    return ([], trainable + others) if item["config"].get("trainable") is False else (trainable, others)


def _layers(model: Any, item: Config) -> Iterator[tuple[Any, Config]]:
    """The model's layers with their entries, in the order of the file."""
    by_name = {layer.name: layer for layer in model.layers}
    return ((by_name[name_of(child)], child) for child in children(item) or [] if name_of(child) in by_name)


def _set_bins(layer: Any, summary: Any) -> None:
    """Keras 2 stored a summary of the adapted data, and derived the bins from it."""
    layer.summary = np.asarray(summary)
    if layer.summary.size:
        layer.finalize_state()


def read_keras_2_archive(stored: h5py.Group, assets: Path, model: Any, config: Config) -> None:
    """`stored` nests as the model does. Lists of layers are keyed by class and position, attributes by name."""
    reader = _ArchiveReader(assets)
    reader.read(stored, model, config)
    for layer in backend.layers_of(model):
        if own_weights(layer) and id(layer) not in reader.done:
            raise ValueError(f"The file has no weights for layer {layer.name!r}.")


class _ArchiveReader:
    def __init__(self, assets: Path) -> None:
        self.assets = assets
        self.done: set[int] = set()

    def read(self, group: h5py.Group, layer: Any, item: Config | None = None) -> None:
        self._read_own(group, layer)
        for name in sorted(set(group) - {"vars"}):
            if name in _LAYER_LISTS and item is not None and children(item) is not None:
                self._read_list(group[name], _layers(layer, item))
            elif isinstance(inner := getattr(layer, name, None), keras.Layer):
                self.read(group[name], inner)
            elif isinstance(inner, list | tuple | dict):
                listed = inner.values() if isinstance(inner, dict) else inner
                unread = (one for one in listed if isinstance(one, keras.Layer) and id(one) not in self.done)
                self._read_list(group[name], ((one, None) for one in unread))

    def _read_own(self, group: h5py.Group, layer: Any) -> None:
        arrays = {name: np.asarray(array) for name, array in group.get("vars", {}).items()}
        if isinstance(layer, keras.layers.Discretization) and arrays:
            _set_bins(layer, arrays["0"])
        elif arrays:
            layer.load_own_variables(arrays)
            self.done.add(id(layer))
        folder = self.assets / group.name.lstrip("/")
        if hasattr(layer, "load_assets") and ".." not in folder.relative_to(self.assets).parts and folder.is_dir():
            layer.load_assets(str(folder))

    def _read_list(self, group: h5py.Group, layers: Iterable[tuple[Any, Config | None]]) -> None:
        groups = _by_class(group)
        for layer, item in layers:
            if groups[_class_key(layer)]:
                self.read(groups[_class_key(layer)].pop(0), layer, item)


def _class_key(layer: Any) -> str:
    return type(layer).__name__.replace("_", "").lower()


def _by_class(group: h5py.Group) -> dict[str, list[h5py.Group]]:
    """From "dense", "dense_2" and so on. The numbers rise in every version, but not always by one."""
    found = []
    for name in group:
        stem, *number = re.split(r"_(?=\d+$)", name)
        found.append((int(*number), stem.replace("_", ""), name))
    groups = defaultdict(list)
    for _, key, name in sorted(found):
        groups[key].append(group[name])
    return groups
