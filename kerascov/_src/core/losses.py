"""Losses on logits, one value per input."""

import numpy as np
from keras import ops

from kerascov._src.backend import Tensor

_EXCLUDED = -1e30


def is_class(logits: Tensor, y: Tensor) -> Tensor:
    return ops.expand_dims(y, 1) == np.arange(logits.shape[-1], dtype="int32")  # Keras would trace seven operations


def pick(logits: Tensor, y: Tensor) -> Tensor:
    return ops.sum(ops.where(is_class(logits, y), logits, 0.0), axis=1)


def without(logits: Tensor, y: Tensor) -> Tensor:
    return ops.where(is_class(logits, y), _EXCLUDED, logits)


def predicted(logits: Tensor) -> Tensor:
    return ops.cast(ops.argmax(logits, axis=1), "int32")


def margin(logits: Tensor, y: Tensor) -> Tensor:
    """The best other logit minus that of class y: positive when misclassified."""
    return ops.amax(without(logits, y), axis=1) - pick(logits, y)


def soft_margin(logits: Tensor, y: Tensor) -> Tensor:
    """The m of cross-entropy = softplus(m). Its gradient has the same direction and never underflows."""
    return ops.logsumexp(without(logits, y), axis=1) - pick(logits, y)


def divergence(logits: Tensor, other: Tensor) -> Tensor:
    """KL(softmax(logits) ‖ softmax(other)), over the last axis."""
    log_p = ops.log_softmax(logits)
    return ops.sum(ops.exp(log_p) * (log_p - ops.log_softmax(other)), axis=-1)
