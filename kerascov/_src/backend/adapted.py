"""What `adapt` learns, which neither a config nor `set_weights` carries, and the tokens that it did not learn."""

import contextlib
import functools
import importlib
import threading
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from kerascov._src.backend.layers import layers_of, readers_of
from kerascov._src.backend.patching import wrapped
from kerascov._src.backend.running import NAME, Tensor, current_scope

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


class Tokens(NamedTuple):
    """For each row, how much was looked up and how much of it was unknown: bytes of text, or else values."""

    total: Tensor
    unknown: Tensor
    is_text: bool
    replaced: bool  # the lookup has no place for unknown tokens, and was given a known one instead


@contextlib.contextmanager
def tokens_counted(model: Any, positions: Collection[int] | None = None) -> Iterator[dict[int, Tokens]]:
    """Yield a dictionary that fills, by each lookup's position in the model. Lookups inside loops are left out.

    A lookup with no place for unknown tokens would fail the whole batch, so it is given a known one instead.
    """
    layers, scope, counted = layers_of(model), current_scope(), dict[int, Tokens]()
    lookups = [layer for layer in layers if isinstance(layer, IndexLookup) and not layer.invert]
    of_text = {id(layer._lookup_layer) for layer in layers if isinstance(layer, keras.layers.TextVectorization)}

    def counting(position: int, call: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def counted_call(inputs: Any) -> Any:
            if current_scope() != scope:
                return call(inputs)
            inputs, new = _counted(lookups[position], inputs, id(lookups[position]) in of_text)
            old = counted.get(position, Tokens(0, 0, False, False))
            counted[position] = new._replace(total=old.total + new.total, unknown=old.unknown + new.unknown)
            return call(inputs)

        return counted_call

    with contextlib.ExitStack() as stack:
        for position, lookup in enumerate(lookups if NAME == "tensorflow" else []):
            if positions is None or position in positions:
                stack.enter_context(wrapped(lookup, "call", functools.partial(counting, position)))
        yield counted


def required_token(symbolic_input: Any) -> Any:
    """A value for an input whose lookup refuses unknown ones; None for other inputs."""
    for reader in readers_of(symbolic_input):
        if isinstance(reader, IndexLookup) and not reader.num_oov_indices and not reader.invert:
            return _known_token(reader)
        nested = getattr(reader, "inputs", None) or [] if isinstance(reader, keras.Model) else []
        for inner in nested:
            if (len(nested) == 1 or inner.name == symbolic_input.name) and (token := required_token(inner)) is not None:
                return token
    return None


def _known_token(lookup: Any) -> Any:
    import tensorflow as tf

    with tf.init_scope():
        return np.asarray(lookup.get_vocabulary()[-1]).item()


def _counted(lookup: Any, inputs: Any, is_text: bool) -> tuple[Any, Tokens]:
    import tensorflow as tf

    sparse, ragged = isinstance(inputs, tf.SparseTensor), isinstance(inputs, tf.RaggedTensor)
    values = inputs.values if sparse else inputs.flat_values if ragged else tf.convert_to_tensor(inputs)
    values = values if values.dtype == tf.string else tf.cast(values, lookup._key_dtype)

    def reshaped(flat: Tensor) -> Any:
        return inputs.with_values(flat) if sparse else inputs.with_flat_values(flat) if ragged else flat

    def by_row(flat: Tensor) -> Tensor:
        whole = reshaped(flat)
        return (tf.sparse.reduce_sum if sparse else tf.reduce_sum)(whole, list(range(1, len(whole.shape))))

    size = tf.cast(tf.strings.length(values), "float32") if is_text else tf.ones_like(values, "float32")
    unknown = lookup.lookup_table.lookup(values) == lookup._default_value
    if lookup.mask_token is not None:
        unknown &= values != lookup._mask_key
    if not lookup.num_oov_indices:
        inputs = reshaped(tf.where(unknown, tf.constant(_known_token(lookup), values.dtype), values))
    return inputs, Tokens(by_row(size), by_row(size * tf.cast(unknown, "float32")), is_text, not lookup.num_oov_indices)
