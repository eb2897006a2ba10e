"""The base of callbacks that add figures to the logs at the end of an epoch."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import keras

from kerascov._src.backend.layers import neighbours
from kerascov._src.core.errors import warn, whole_number
from kerascov._src.problem.checks import unwrapped
from kerascov._src.train.callbacks import averaging
from kerascov._src.train.callbacks.shielding import Shield

_LOG_READERS = (keras.callbacks.CSVLogger, keras.callbacks.TensorBoard, keras.callbacks.RemoteMonitor)


def judged_as(wrapper: Any, model: Any) -> Any:
    """The model being trained, inside the user's `Classifier` or `Task` if there is one.

    A wrapper's own model stays if it shares the weights being trained, as one that is joined to its preprocessing does.
    """
    if wrapper is None:
        return model
    theirs, fitted = unwrapped(wrapper), unwrapped(model)
    is_joined = theirs is not fitted and set(map(id, getattr(theirs, "weights", ()))) & set(map(id, fitted.weights))
    return wrapper if is_joined else dataclasses.replace(wrapper, model=model)


class Periodic(keras.callbacks.Callback):
    """Logs `_measure()` under `prefix` in the first epoch, every `every`-th and the last.

    Other epochs log NaN, so that History lines up and no old value passes for a new one. So does a figure whose
    measurement fails. If the optimizer averages the weights, the averages are measured.
    """

    def __init__(self, every: int = 1, prefix: str = "") -> None:
        super().__init__()
        self.every = whole_number("every", every)
        self.prefix = prefix
        self._first_epoch = True
        self._shield = Shield()
        self._updates_before: int | None = None  # None if it is not for us to bring in averaged weights

    def _names(self) -> list[str]:
        """The keys of `_measure()`."""
        raise NotImplementedError

    def _measure(self) -> dict[str, float]:
        """The figures that can be had."""
        raise NotImplementedError

    def _attempt(self, work: Callable[[], Any], names: list[str]) -> Any:
        keys = ", ".join(self.prefix + name for name in names)
        return self._shield.attempt(work, f"{type(self).__name__} logs {keys} as NaN for this epoch.")

    def _is_due(self, epoch: int) -> bool:
        return self._first_epoch or (epoch + 1) % self.every == 0 or epoch + 1 == (self.params or {}).get("epochs")

    def on_train_begin(self, logs: Any = None) -> None:
        self._first_epoch, self._shield = True, Shield()
        keys = {self.prefix + name for name in self._names()}
        before, after = neighbours(self)
        self._updates_before = None if averaging.swapped_by(before) else averaging.averaged_updates(self.model)
        for earlier in before:
            if isinstance(earlier, _LOG_READERS) or getattr(earlier, "monitor", None) in keys:
                theirs, ours = type(earlier).__name__, type(self).__name__
                warn(
                    f"{theirs} is listed before {ours}, so it will not see {', '.join(sorted(keys))}. "
                    f"Use the order callbacks=[{ours}(...), {theirs}(...)]."
                )
            elif isinstance(earlier, Periodic) and keys & {earlier.prefix + name for name in earlier._names()}:
                warn(f"Two {type(self).__name__} callbacks log the same keys. Give one of them a prefix=.")
        for position, later in enumerate(after):
            chooses = averaging.keeps_weights(later) and getattr(later, "monitor", None) in keys
            if chooses and self._updates_before is not None and not averaging.swapped_by(after[:position]):
                warn(
                    f"{later.monitor} is that of the optimizer's averaged weights, but {type(later).__name__} keeps "
                    "the unaveraged ones. List keras.callbacks.SwapEMAWeights(swap_on_epoch=True) first."
                )

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        figures = dict.fromkeys(self._names(), math.nan)
        if self._is_due(epoch):
            with self._shield.around():
                figures.update(self._attempt(self._measure_final_weights, self._names()) or {})
        self._first_epoch = False
        if logs is not None:
            logs.update({self.prefix + name: float(value) for name, value in figures.items()})

    def _measure_final_weights(self) -> dict[str, float]:
        # Averages that this run has not updated are empty, or belong to other weights.
        averaged = self._updates_before not in (None, averaging.averaged_updates(self.model))
        with averaging.averages_in(self.model) if averaged else contextlib.nullcontext():
            return self._measure()
