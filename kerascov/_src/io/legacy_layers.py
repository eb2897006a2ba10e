"""Layers and functions that compute what their namesakes did in Keras 2.

A `.keras` file keys weights by class name, so each class keeps the name of the one that it stands for.
"""

from typing import Any

import keras
from keras import ops

_register = keras.saving.register_keras_serializable(package="kerascov")


@_register
class InstanceNormalization(keras.layers.GroupNormalization):
    """Addons' layer of this name."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "groups": -1})


@_register
def hard_sigmoid_of_keras_2(x: Any) -> Any:
    """Keras 3 changed the slope to 1/6. It was the default gate of recurrent layers up to Keras 2.2."""
    return ops.clip(0.2 * x + 0.5, 0, 1)


@_register
class TextVectorization(keras.layers.TextVectorization):
    """Declares the shape of its counts truly. Keras 3 keeps the last axis of a column of texts in it."""

    def compute_output_shape(self, input_shape: Any) -> Any:
        column = len(input_shape) == 2 and input_shape[-1] == 1
        return super().compute_output_shape(input_shape[:-1] if column else input_shape)


@_register
class MultiHeadAttention(keras.layers.MultiHeadAttention):
    """A padded step attends to all steps alike, where Keras 3 has it attend to none."""

    def call(
        self,
        query: Any,
        value: Any,
        key: Any = None,
        query_mask: Any = None,
        value_mask: Any = None,
        key_mask: Any = None,
        attention_mask: Any = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
        use_causal_mask: bool = False,
    ) -> Any:
        # New tensors, since Keras 3 takes the masks off those that it is given, and later layers need them.
        tensors = [None if tensor is None else tensor + 0 for tensor in (query, value, key)]
        masks = None, value_mask, key_mask, attention_mask
        result = super().call(*tensors, *masks, return_attention_scores, training, use_causal_mask)
        if query_mask is None or len(query.shape) != 3:
            return result
        outputs, scores = result if return_attention_scores else (result, None)
        real = ops.cast(query_mask, "bool")
        average = self.output_dense(ops.mean(self.value_dense(value + 0), axis=1, keepdims=True))
        outputs = ops.where(real[:, :, None], outputs, average)
        if scores is None:
            return outputs
        return outputs, ops.where(real[:, None, :, None], scores, 1 / ops.cast(ops.shape(value)[1], scores.dtype))


class _PassesMask:
    """Hands the mask of padded steps to the next layer, which the recurrent layers of Keras 3.16 do not."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.supports_masking = True


@_register
class Bidirectional(_PassesMask, keras.layers.Bidirectional):
    def compute_mask(self, inputs: Any, mask: Any) -> Any:
        """Keras's own fails when the states are returned too."""
        states = 2 * len(keras.tree.flatten(self.forward_layer.state_size)) if self.return_state else 0
        return [mask[0] if isinstance(mask, list) else mask] * (1 if self.merge_mode else 2) + [None] * states


_SEQUENCE_LAYERS = ("RNN", "SimpleRNN", "LSTM", "GRU", "ConvLSTM1D", "ConvLSTM2D", "ConvLSTM3D", "TimeDistributed")
#: By the name of the layer that each stands for.
PASSING_MASKS: dict[str, type] = {"Bidirectional": Bidirectional} | {
    name: _register(type(name, (_PassesMask, getattr(keras.layers, name)), {"__module__": __name__}))
    for name in _SEQUENCE_LAYERS
}
