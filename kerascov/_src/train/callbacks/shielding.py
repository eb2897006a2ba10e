"""Keeping what a callback does, and what goes wrong in it, away from the training that it watches."""

import contextlib
import copy
import random
import re
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kerascov._src import backend
from kerascov._src.core.errors import InputError, NotFinite, warn, warnings_collected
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
