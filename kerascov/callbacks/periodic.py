"""The base of callbacks that add figures to the logs at the end of an epoch."""

import dataclasses
import inspect
import math
from typing import Any

import keras

from kerascov.core.errors import warn, whole_number

_LOG_READERS = (keras.callbacks.CSVLogger, keras.callbacks.TensorBoard, keras.callbacks.RemoteMonitor)


def judged_as(wrapper: Any, model: Any) -> Any:
    """The model being trained, inside the user's `Classifier` or `Task` if there is one."""
    return model if wrapper is None else dataclasses.replace(wrapper, model=model)


class Periodic(keras.callbacks.Callback):
    """Logs `_measure()` under `prefix` in the first epoch, every `every`-th and the last.

    Other epochs log NaN, so that History lines up and no old value passes for a new one.
    """

    def __init__(self, every: int = 1, prefix: str = "") -> None:
        super().__init__()
        self.every = whole_number("every", every)
        self.prefix = prefix
        self._first_epoch = True

    def _names(self) -> list[str]:
        """The keys of `_measure()`."""
        raise NotImplementedError

    def _measure(self) -> dict[str, float]:
        raise NotImplementedError

    def _is_due(self, epoch: int) -> bool:
        return self._first_epoch or (epoch + 1) % self.every == 0 or epoch + 1 == (self.params or {}).get("epochs")

    def on_train_begin(self, logs: Any = None) -> None:
        self._first_epoch = True
        keys = {self.prefix + name for name in self._names()}
        for earlier in self._earlier_callbacks():
            if isinstance(earlier, _LOG_READERS) or getattr(earlier, "monitor", None) in keys:
                theirs, ours = type(earlier).__name__, type(self).__name__
                warn(
                    f"{theirs} is listed before {ours}, so it will not see {', '.join(sorted(keys))}. "
                    f"Use the order callbacks=[{ours}(...), {theirs}(...)]."
                )
            elif isinstance(earlier, Periodic) and keys & {earlier.prefix + name for name in earlier._names()}:
                warn(f"Two {type(self).__name__} callbacks log the same keys. Give one of them a prefix=.")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        figures = self._measure() if self._is_due(epoch) else dict.fromkeys(self._names(), math.nan)
        self._first_epoch = False
        if logs is not None:
            logs.update({self.prefix + name: float(value) for name, value in figures.items()})

    def _earlier_callbacks(self) -> list[Any]:
        # Keras does not tell a callback about its neighbours, but their list is what calls it.
        frame = inspect.currentframe()
        while frame is not None:
            caller = frame.f_locals.get("self") if frame.f_code.co_name == "on_train_begin" else None
            if isinstance(caller, keras.callbacks.CallbackList) and self in caller.callbacks:
                return caller.callbacks[: caller.callbacks.index(self)]
            frame = frame.f_back
        return []
