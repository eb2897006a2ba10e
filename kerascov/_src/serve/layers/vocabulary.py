"""The guard on categories and words that a model's lookup layers do not know."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
from keras import ops

from kerascov._src.backend import Tensor
from kerascov._src.backend.lookups import Tokens
from kerascov._src.serve.layers.guard import HIGHEST_SCORE, Guard

# Counted as known text, so that of two messages with no known word, the longer is the stranger.
_ASSUMED_BYTES = 0.5
_FLOOR = 1e-3


@keras.saving.register_keras_serializable(package="kerascov")
class VocabularyGuard(Guard):
    """Each lookup has a limit of its own, since a new postcode may be usual where a new housing type is not.

    Args:
        lookups: Their positions among the model's lookup layers.
        texts: Those of them that belong to a `TextVectorization`.
    """

    def __init__(
        self, false_alarm_rate: float = 0.01, *, lookups: Sequence[int], texts: Sequence[int], **kwargs: Any
    ) -> None:
        # Some clean messages are one misspelt word, and the limit must get past those to catch a short encoded one.
        checks = [("unknown_tokens", 15 if position in texts else 5, _FLOOR) for position in lookups]
        checks += [("empty_text", 5, _FLOOR)] * len(texts)
        super().__init__(false_alarm_rate, checks=checks, **kwargs)
        self.lookups, self.texts, self.built = tuple(lookups), tuple(texts), True

    def statistics(self, tokens: Mapping[int, Tokens]) -> Tensor:
        """What this guard is called with: the unknown share of each lookup, and whether each text is empty."""
        counts = [tokens[position] for position in self.lookups]
        shares = [c.unknown * (not c.replaced) / ops.maximum(c.total + _ASSUMED_BYTES * c.is_text, 1) for c in counts]
        return ops.stack(shares + [ops.cast(tokens[position].total == 0, "float32") for position in self.texts], 1)

    def replaced(self, tokens: Mapping[int, Tokens]) -> list[Tensor]:
        """Columns of scores. No limit may pass a row whose prediction is that of another token."""
        counts = [tokens[position] for position in self.lookups]
        return [ops.where(c.unknown[:, None] > 0, HIGHEST_SCORE, 0.0) for c in counts if c.replaced]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "lookups": list(self.lookups), "texts": list(self.texts)}

    def _measure(self, x: Tensor) -> Tensor:
        return x
