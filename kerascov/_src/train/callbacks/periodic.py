"""The base of callbacks that add figures to the logs at the end of an epoch."""

import contextlib
import copy
import dataclasses
import math
import random
import re
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kerascov._src import backend
from kerascov._src.backend.layers import neighbours
from kerascov._src.core.errors import InputError, NotFinite, warn, warnings_collected, whole_number
from kerascov._src.problem import data
from kerascov._src.problem.checks import as_tensors, unwrapped
from kerascov._src.problem.source import Source


class Shield:
    """A callback's doubts and failures during one `fit`, each of which is told once."""

    def __init__(self) -> None:
        self._told: set[str] = set()
        self._untold: list[str] = []

    def tell(self, message: str, kind: str | None = None) -> None:
        """At the end of `around`. Messages that differ only in their figures are of one kind."""
        kind = kind or re.sub(r"[\d.,]+", "", message)
        if kind not in self._told:
            self._told.add(kind)
            self._untold.append(message)

    def attempt(self, work: Callable[[], Any], consequence: str) -> Any:
        """What `work` returns, or None if it fails. Ctrl-C passes."""
        try:
            return work()
        except Exception as error:
            cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
            self.tell(f"{consequence} Training goes on, and this is said only once. {cause}", "failure")
            return None

    @contextlib.contextmanager
    def around(self) -> Iterator[None]:
        """Leaves the random streams as they were, and gives one warning at most."""
        with randomness_kept(), np.errstate(all="ignore"), warnings_collected() as doubts:
            yield
        for message in doubts:
            self.tell(message)
        untold, self._untold = self._untold, []
        if untold:
            warn("\n".join(untold))


@contextlib.contextmanager
def randomness_kept() -> Iterator[None]:
    """`fit` shuffles with the global generators, and reading an augmented dataset draws from them or seeds them."""
    states = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def refuse_bad_data(check: Callable[[], Any], model: Any, *inputs: Any) -> bool:
    """Run a check before training. It may raise for the data or the settings, but not for a model that gives NaN.

    Returns whether the check passed. Any other failure will recur in the measurement, and is told then.
    """
    try:
        check()
    except InputError as error:
        diverged = [_gives_nan(unwrapped(model), x) for x in inputs if x is not None]
        if not any(diverged) and not isinstance(error, NotFinite):
            raise
    except Exception:
        return False
    else:
        return True
    return False


def _gives_nan(model: Any, x: Any) -> bool:
    def finite(tensors: Any) -> bool:
        numbers = [t for t in tensors if "float" in keras.backend.standardize_dtype(t.dtype)]
        return all(np.isfinite(ops.convert_to_numpy(ops.cast(tensor, "float32"))).all() for tensor in numbers)

    found = not finite(model.weights)
    for batch in Source(model, x).batches():  # to the end, since this is what refuses bad data
        with contextlib.suppress(Exception):
            found = found or not finite(tree.flatten(backend.call(model, as_tensors(batch.x))))
    return found


def repeatable(name: str, source: Any) -> Any:
    """The data, in a form that can be read again and again without moving training's own place in it."""
    x = data.unpack(source)[0]
    if isinstance(x, keras.utils.PyDataset) and isinstance(x, Iterator):
        return _ByIndex(x)
    data.check_repeatable(name, source)
    return source


class _ByIndex(keras.utils.PyDataset):
    """One epoch of an endless iterator such as `ImageDataGenerator.flow`, which counts the batches asked of it."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self._source = copy.copy(source)

    @property
    def num_batches(self) -> int | None:
        return self._source.num_batches

    def __getitem__(self, step: int) -> Any:
        return self._source[step]


def averaged_updates(model: Any) -> int | None:
    """How many updates the model's optimizer has averaged; None if it keeps no averages."""
    optimizer = getattr(model, "optimizer", None)
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)  # of a LossScaleOptimizer
    averaging = [one for one in getattr(optimizer, "optimizers", [optimizer]) if getattr(one, "use_ema", False)]
    return sum(int(ops.convert_to_numpy(one.iterations)) for one in averaging) if averaging else None


def swapped_by(callbacks: list[Any]) -> bool:
    """Whether one of these puts the averages in the model at the end of each epoch."""
    kinds = keras.callbacks.SwapEMAWeights, AveragesBetweenEpochs
    return any(isinstance(one, kinds) and one.swap_on_epoch for one in callbacks)


def keeps_weights(callback: Any) -> bool:
    return isinstance(callback, keras.callbacks.ModelCheckpoint) or getattr(callback, "restore_best_weights", False)


@contextlib.contextmanager
def averages_in(model: Any) -> Iterator[None]:
    """Do for a while what `fit` does at its end. The optimizer is only read, and the weights return bit for bit."""
    trained = _put_averages_in(model)
    try:
        yield
    finally:
        _put_back(model, trained)


class AveragesBetweenEpochs(keras.callbacks.Callback):
    """Holds the averages in the model from validation to the next epoch, so that checkpoints are what was validated."""

    swap_on_epoch = True

    def on_train_begin(self, logs: Any = None) -> None:
        self._trained: list[np.ndarray] | None = None

    def on_test_begin(self, logs: Any = None) -> None:
        if self._trained is None and averaged_updates(self.model):
            self._trained = _put_averages_in(self.model)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.on_test_begin()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._trained is not None:
            _put_back(self.model, self._trained)
            self._trained = None


def _put_averages_in(model: Any) -> list[np.ndarray]:
    """Returns the weights that they replace."""
    variables = model.trainable_weights
    trained = [ops.convert_to_numpy(variable).copy() for variable in variables]
    model.optimizer.finalize_variable_values(variables)
    for variable in variables:  # on JAX each now shares its average's buffer, which `evaluate` would free
        variable.assign(ops.convert_to_numpy(variable).copy())
    return trained


def _put_back(model: Any, trained: list[np.ndarray]) -> None:
    for variable, value in zip(model.trainable_weights, trained, strict=True):
        variable.assign(value)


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
        self._updates_before = None if swapped_by(before) else averaged_updates(self.model)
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
            chooses = keeps_weights(later) and getattr(later, "monitor", None) in keys
            if chooses and self._updates_before is not None and not swapped_by(after[:position]):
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
        averaged = self._updates_before not in (None, averaged_updates(self.model))
        with averages_in(self.model) if averaged else contextlib.nullcontext():
            return self._measure()
