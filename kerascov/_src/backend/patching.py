"""Wrapping a function for a while, in one thread only.

No lock is held meanwhile: the replicas of a strategy are traced in threads that take turns in mid-step.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

Function = Callable[..., Any]

_LOCK, _ABSENT = threading.Lock(), object()
_SHADOWS: dict[tuple[int, str], dict[Any, Any]] = {}  # an attribute's own value, and then that of each use


class _Switch:
    """Stands in for a function, and runs the calling thread's version of it."""

    def __init__(self, original: Function, was_own: bool) -> None:
        self.__wrapped__, self.was_own = original, was_own
        self.versions: dict[int, list[Function]] = {}

    def current(self) -> Function:
        return self.versions.get(threading.get_ident(), [self.__wrapped__])[-1]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.current()(*args, **kwargs)


@contextlib.contextmanager
def wrapped(owner: Any, name: str, wrap: Callable[[Function], Function]) -> Iterator[None]:
    """Have this thread call `wrap(owner.name)` in its place, unseen by Keras's tracking of state."""
    attributes, thread = vars(owner), threading.get_ident()
    with _LOCK:
        switch = attributes.get(name)
        if not isinstance(switch, _Switch):
            switch = attributes[name] = _Switch(getattr(owner, name), name in attributes)
        switch.versions[thread] = [*switch.versions.get(thread, []), wrap(switch.current())]
    try:
        yield
    finally:
        with _LOCK:
            switch.versions[thread].pop()
            if not switch.versions[thread]:
                del switch.versions[thread]
            if not switch.versions and switch.was_own:
                attributes[name] = switch.__wrapped__
            elif not switch.versions:
                del attributes[name]


def own_attributes(owner: Any) -> dict[str, Any]:
    """`vars(owner)` as it is when nothing is wrapped."""
    return {
        name: value.__wrapped__ if type(value) is _Switch else value
        for name, value in list(vars(owner).items())
        if type(value) is not _Switch or value.was_own
    }


@contextlib.contextmanager
def shadowed(owner: Any, **values: Any) -> Iterator[None]:
    """Set attributes for a while, unseen by Keras's tracking of state. Uses may overlap, and end in any order."""
    attributes, use = vars(owner), object()
    with _LOCK:
        for name, value in values.items():
            _SHADOWS.setdefault((id(owner), name), {None: attributes.get(name, _ABSENT)})[use] = value
        attributes.update(values)
    try:
        yield
    finally:
        with _LOCK:
            for name in values:
                held = _SHADOWS[id(owner), name]
                del held[use]
                attributes[name] = next(reversed(held.values()))
                if attributes[name] is _ABSENT:
                    del attributes[name]
                if len(held) == 1:
                    del _SHADOWS[id(owner), name]


def with_shortcut(shortcut: Callable[..., Any], convolve: Callable[..., Any]) -> Callable[..., Any]:
    """Keras's `conv`, which offers plain 2-D convolutions to `shortcut` first. That declines by returning None."""

    def conv(
        inputs: Any,
        kernel: Any,
        strides: Any = 1,
        padding: str = "valid",
        data_format: Any = None,
        dilation_rate: Any = 1,
    ) -> Any:
        plain = (
            isinstance(kernel, keras.Variable)  # a computed one may depend on the input, and needs its gradient
            and len(kernel.shape) == 4
            and (data_format or keras.config.image_data_format()) == "channels_last"
            and np.all(np.equal(dilation_rate, 1))
            and inputs.dtype == np.float32
            and inputs.shape[3] == kernel.shape[2]
        )
        outputs = shortcut(inputs, kernel, strides, padding) if plain else None
        return convolve(inputs, kernel, strides, padding, data_format, dilation_rate) if outputs is None else outputs

    return conv
