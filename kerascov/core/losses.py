"""Losses on logits, one value per input."""

from collections.abc import Callable

from keras import ops

from kerascov import backend
from kerascov.backend import Tensor
from kerascov.core import rows

_EXCLUDED = -1e30


def is_class(logits: Tensor, y: Tensor) -> Tensor:
    return ops.expand_dims(y, 1) == ops.arange(logits.shape[-1], dtype="int32")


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


def cross_entropy_gradient(
    logits_of: Callable[[Tensor], Tensor], x: Tensor, y: Tensor, loss_scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """(logits, input gradient of the cross-entropy), precise even where the softmax rounds to 1."""

    def scaled_margin(x: Tensor) -> tuple[Tensor, Tensor]:
        logits = logits_of(x)
        return loss_scale * soft_margin(logits, y), logits

    scaled, logits, gradient = backend.value_and_grad(scaled_margin, x)
    return logits, gradient * rows.per_row(ops.sigmoid(scaled / loss_scale) / loss_scale, gradient)
