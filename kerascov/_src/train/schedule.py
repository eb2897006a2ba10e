"""How the learning rate and the budget change over a run."""

import math
from typing import Any

import keras
from keras import ops

from kerascov._src.backend import Tensor
from kerascov._src.core.errors import warn

_RATE_WARMUP = 0.1
_UPDATES_IF_UNKNOWN = 1500
_MOST_COUNTED_STEPS = 20_000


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


def steps_of(x: Any, steps_per_epoch: int | None) -> int | None:
    """The length of a dataset that does not know it, which the schedule needs."""
    if steps_per_epoch is None and hasattr(x, "cardinality") and int(x.cardinality()) == -2:
        if (steps := sum(1 for _ in x.take(_MOST_COUNTED_STEPS))) < _MOST_COUNTED_STEPS:
            return steps
        warn("The dataset may be endless, so the schedule has no length to fit. Pass steps_per_epoch.")
    return None


class Span(keras.callbacks.Callback):
    """Fits the schedule to the run, from its first epoch, which is not 0 when it resumes."""

    def __init__(self, schedule: Schedule, steps: int | None) -> None:
        super().__init__()
        self._schedule, self._steps, self._set = schedule, steps, False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if not self._set:
            steps, self._set = self.params["steps"] or self._steps, True
            self._schedule.updates = steps and steps * self.params["epochs"]
            self._schedule.first = int(self.model.optimizer.iterations.numpy()) - epoch * (steps or 0)
