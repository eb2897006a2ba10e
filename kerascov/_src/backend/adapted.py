"""What `adapt` learns. Keras keeps it outside the weights, so neither a config nor `set_weights` carries it."""

import contextlib
import importlib
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kerascov._src.backend.layers import layers_of

IndexLookup: Any = keras.layers.StringLookup.__base__  # which Keras does not export
#: The layers whose state `copy_state` carries over. A TextVectorization holds a lookup.
LAYERS = (IndexLookup, keras.layers.Normalization, keras.layers.Discretization, keras.utils.FeatureSpace)
_LOAD_AS_KERAS = IndexLookup.load_assets
_LOADING = threading.RLock()


def copy_state(old: Any, new: Any) -> None:
    """Give `new` the statistics, bins or vocabulary of `old`."""
    if isinstance(old, keras.layers.Normalization):
        if old.built and not new.built:  # built by a call, it could keep constants of a graph that is then gone
            new.build_from_config(old.get_build_config())
        new.set_weights(old.get_weights())
        new.finalize_state()
    elif isinstance(old, keras.layers.Discretization):
        new.bin_boundaries, new.summary = old.bin_boundaries, old.summary
    elif isinstance(old, keras.utils.FeatureSpace):
        new._is_adapted = old._is_adapted
    else:
        # The table cannot be written to: adapting either layer again makes a new one.
        new.lookup_table, new._frozen_vocab_size = old.lookup_table, old._frozen_vocab_size
        if hasattr(old, "idf_weights_const"):
            _set_idf_weights(new, old.idf_weights_const)


def _set_idf_weights(lookup: Any, weights: Any) -> None:
    lookup.idf_weights = importlib.import_module("tensorflow").Variable(weights, trainable=False)
    lookup.idf_weights_const = lookup.idf_weights.value()


def lacks_vocabulary(layer: Any) -> bool:
    """Whether this is a lookup, a TextVectorization or a KerasHub tokenizer that was never given its tokens."""
    layer = getattr(layer, "_lookup_layer", layer)
    if isinstance(layer, IndexLookup):
        return int(layer.lookup_table.size()) == 0
    in_files = type(layer).__module__.startswith("keras_hub.") and getattr(layer, "file_assets", None)
    return bool(in_files) and all(getattr(layer, name, None) is None for name in ("vocabulary", "proto"))


def refresh_statistics(model: Any) -> None:
    """After weights were assigned: `Normalization` works from constants that it derives from them."""
    for layer in layers_of(model):
        if isinstance(layer, keras.layers.Normalization) and layer.weights:
            layer.finalize_state()


@contextlib.contextmanager
def exact_vocabularies() -> Iterator[None]:
    """Around loading. Keras drops an empty last token, splits tokens at U+2028, and fails on some tf-idf weights."""
    with _LOADING:
        before = IndexLookup.load_own_variables, IndexLookup.load_assets
        IndexLookup.load_own_variables, IndexLookup.load_assets = _load_idf_weights, _load_vocabulary
        try:
            yield
        finally:
            IndexLookup.load_own_variables, IndexLookup.load_assets = before


def _load_idf_weights(lookup: Any, store: Any) -> None:
    if lookup.output_mode == "tf_idf":
        _set_idf_weights(lookup, np.asarray(store["idf_weights"]))


def _load_vocabulary(lookup: Any, folder: str) -> None:
    size = lookup._frozen_vocab_size  # from the config; unknown if the layer's owner made it anew
    if lookup.input_vocabulary is not None or not size:
        return _LOAD_AS_KERAS(lookup, folder)
    with Path(folder, "vocabulary.txt").open(newline="") as file:
        text = file.read()
    tokens = text.split("\r\n" if text.count("\r\n") == text.count("\n") else "\n")
    if any(tokens[size:]):
        raise ValueError(f"A token of {lookup.name!r} holds a line break, which a .keras file cannot keep.")
    vocabulary = tokens[:size] if lookup.vocabulary_dtype == "string" else [int(token) for token in tokens[:size]]
    weights = lookup.idf_weights_const.numpy()[:size] if lookup.output_mode == "tf_idf" else None
    return lookup.set_vocabulary(vocabulary, weights)
