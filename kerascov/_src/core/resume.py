"""What every checkpoint has in common: it belongs to one call, and failing to write it loses nothing."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from kerascov._src.core.errors import InputError, warn
from kerascov._src.core.storage import PathLike


def check_same_call(stored: Mapping[str, Any], current: Mapping[str, Any], path: PathLike) -> None:
    """Refuse the work of another call. What an earlier version did not record is not compared."""
    if changed := [name for name in stored if name in current and not _equal(stored[name], current[name])]:
        raise another_call(path, changed)


def another_call(path: PathLike, changed: list[str]) -> InputError:
    listed = " and ".join(filter(None, [", ".join(changed[:-1]), changed[-1]]))
    return InputError(
        f"{path} is the checkpoint of a run with other {listed}. Repeat that call to resume it, or "
        "name another path to start afresh."
    )


def _equal(stored: Any, current: Any) -> bool:
    if not (isinstance(stored, dict) and {"outputs", "tolerance"} <= stored.keys()):
        return stored == current
    # A model's outputs round differently on another processor.
    then, now = np.array(stored["outputs"], float), np.array(current["outputs"], float)
    close = then.shape == now.shape and np.allclose(then, now, 0, stored["tolerance"] * np.abs(then).max(initial=0))
    return stored["layers"] == current["layers"] and close


@contextlib.contextmanager
def saving_checkpoint(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        warn(
            f"The checkpoint {path} could not be written ({error.strerror or error}). The run goes on and returns its "
            "result, but it can be resumed only from the last checkpoint that was written."
        )
