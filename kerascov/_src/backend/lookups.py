"""Counting, for each row of a pass, the tokens that a model's lookup layers do not know."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from kerascov._src.backend.adapted import IndexLookup
from kerascov._src.backend.layers import layers_of, readers_of
from kerascov._src.backend.native import NAME, Tensor
from kerascov._src.backend.patching import wrapped
from kerascov._src.backend.tracing import current_scope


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
