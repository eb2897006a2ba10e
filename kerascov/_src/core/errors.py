"""What kerascov raises and warns with, and the checks on plain arguments."""

import contextlib
import importlib.util
import math
import numbers
import os
import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


#: Numbers a batch's rows as the user does: the number of its first row, or those of all its rows.
First = Any


def row_number(first: First, row: Any) -> int:
    return int(first[row] if hasattr(first, "__len__") else first + row)


_in_command = False


@contextlib.contextmanager
def in_command() -> Iterator[None]:
    """Within this, remedies name flags."""
    global _in_command
    _in_command = True
    try:
        yield
    finally:
        _in_command = False


@dataclass(frozen=True)
class Remedy:
    """A way out, as it is written in Python and on the command line. As text, it is that of the caller."""

    python: str
    flags: str

    def __str__(self) -> str:
        return self.flags if _in_command else self.python


class InputError(ValueError):
    """A model, data or argument that cannot be used. The message names the cause and the way out.

    Example:
        ```python
        try:
            kc.Threat(-0.1)
        except kc.InputError as error:  # it is also a ValueError
            print(error)
        ```
    """

    def __str__(self) -> str:
        """The arguments are the cause and any `Remedy`, which is put in words only now."""
        return " ".join(filter(None, map(str, self.args)))


class NotFinite(InputError):
    """The model gave NaN or infinity, as it does once training has diverged."""


class ServingError(RuntimeError):
    """A server could not be used.

    Args:
        kind: Why, which is kept as the attribute `kind`: "unreachable", "timeout", "unavailable", "loading",
            "not_found", "version_changed", "rejected", "too_large" or "bad_reply".
        message: What went wrong, with what the server said.

    Example:
        ```python
        try:
            kc.serving.check(model, x, "http://localhost:8501/v1/models/shop")
        except kc.serving.ServingError as error:
            print(error.kind, error)
        ```
    """

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class KerascovWarning(UserWarning):
    """A result is valid but may not mean what it seems to.

    Example:
        ```python
        import warnings

        warnings.simplefilter("error", kc.KerascovWarning)  # in a test, fail on any such warning
        ```
    """


def warn(message: str) -> None:
    """Warn, pointing at the caller's own line."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, KerascovWarning, stacklevel=level)


@contextlib.contextmanager
def warnings_collected() -> Iterator[list[str]]:
    """Hold back our own warnings, and list their messages. Others are shown as usual."""
    messages: list[str] = []
    with warnings.catch_warnings():
        show: Callable[..., None] = warnings.showwarning

        def collect(message: Any, category: Any, *rest: Any, **named: Any) -> None:
            messages.append(str(message)) if category is KerascovWarning else show(message, category, *rest, **named)

        warnings.simplefilter("always", KerascovWarning)
        warnings.showwarning = collect
        yield messages


def has_tensorflow() -> bool:
    return bool(getattr(importlib.util.find_spec("tensorflow"), "origin", None))  # an uninstall may leave its folder


def need_tensorflow(work: str, otherwise: str = "") -> None:
    if not has_tensorflow():
        raise InputError(f"{work} needs TensorFlow, which is not installed. Run: pip install tensorflow{otherwise}")


def withhold_unknown_values(error: Exception) -> None:
    """If this is the error of a lookup that refuses unknown values, raise one that does not quote them."""
    if "found OOV values" in str(error):
        raise InputError(
            "An input has a value that is not in the vocabulary of a lookup with num_oov_indices=0. "
            "Correct or remove such rows."
        ) from None


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}; got {value!r}.")
    return int(value)


def real_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number; got {value!r}.")
    if not low <= float(value) <= high:
        raise InputError(f"{name} must lie between {low:g} and {high:g}; got {value!r}.")
    return float(value)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value
