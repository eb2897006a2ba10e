"""How the learning rate and the budget change over a run."""

import math
from typing import Any

import keras
from keras import ops

from kerascov.backend import Tensor

_RATE_WARMUP = 0.1
_UPDATES_IF_UNKNOWN = 1500


class Schedule(keras.optimizers.schedules.LearningRateSchedule):
    """A linear rise and a cosine fall. `fit` sets its span before the step is traced."""

    def __init__(self, peak: float = 2e-3) -> None:
        self.peak, self.first = peak, 0
        self.updates: int | None = None

    def progress(self, iterations: Tensor) -> Tensor:
        """From 0 to 1 over the run."""
        done = ops.cast(iterations, "float32") - self.first + 0.5
        return ops.clip(done / (self.updates or _UPDATES_IF_UNKNOWN), 0.0, 1.0)

    def __call__(self, step: Tensor) -> Tensor:
        progress = self.progress(step)
        falling = (1 + ops.cos(math.pi * (progress - _RATE_WARMUP) / (1 - _RATE_WARMUP))) / 2
        # With no end in sight the rate must not reach 0.
        falling = falling if self.updates else ops.maximum(falling, 0.25)
        return self.peak * ops.where(progress < _RATE_WARMUP, progress / _RATE_WARMUP, falling)

    def get_config(self) -> dict[str, Any]:
        return {"peak": self.peak}
