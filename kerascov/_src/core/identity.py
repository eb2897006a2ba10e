"""What tells one call from another, also in another process, so that a checkpoint resumes only its own."""

import contextlib
import functools
import hashlib
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kerascov._src.core.errors import InputError, warn
from kerascov._src.core.storage import PathLike

_DEEPEST = 8


def _contents(arrays: Any) -> list[Any]:
    leaves = [leaf if isinstance(leaf, np.ndarray) else ops.convert_to_numpy(leaf) for leaf in tree.flatten(arrays)]
    return [
        repr(array.tolist()).encode() if array.dtype.hasobject else np.ascontiguousarray(array).view(np.uint8).data
        for array in leaves
    ]


def fingerprint(arrays: Any) -> str:
    """Identifies a nest of arrays or variables by its values."""
    summary = hashlib.sha256()
    for part in _contents(arrays):
        summary.update(part)
    return summary.hexdigest()[:16]


def checksum(arrays: Any) -> int:
    """A faster and weaker `fingerprint`, which saved trackers and hardening checkpoints hold."""
    total = 0
    for part in _contents(arrays):
        total = zlib.crc32(part, total)
    return total


def described(owner: Any, by_repr: tuple[type, ...] = ()) -> dict[str, Any]:
    """An object's public attributes as JSON. Those of the types `by_repr` stand as their repr."""
    return {name: as_json(value, by_repr) for name, value in vars(owner).items() if not name.startswith("_")}


def as_json(value: Any, by_repr: tuple[type, ...] = ()) -> Any:
    """A setting as JSON. An object may say what it stands as with an `identity` method."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, list | tuple):
        return [as_json(item, by_repr) for item in value]
    if isinstance(value, keras.Layer):  # a layer's name may be a counter, so it is no identity
        return f"{type(value).__name__} {fingerprint(value.weights)}"
    if isinstance(value, np.ndarray):
        return fingerprint(value)
    if callable(getattr(value, "identity", None)):
        return value.identity()
    if isinstance(value, by_repr):
        return repr(value)
    if callable(value) or not hasattr(value, "__dict__"):
        return getattr(value, "__qualname__", type(value).__qualname__)
    return {"type": type(value).__name__, **described(value, by_repr)}


def digest_of_state(owner: Any) -> str:
    """Identifies an object of the user's by all that it holds, in private and class attributes too."""
    return hashlib.sha256(repr(_state(owner, 0)).encode()).hexdigest()[:16]


def _state(value: Any, depth: int) -> Any:
    if depth > _DEEPEST:
        return None
    if isinstance(value, np.ndarray | keras.Variable) or ops.is_tensor(value):
        return tuple(value.shape), fingerprint([np.atleast_1d(ops.convert_to_numpy(value))])
    if isinstance(value, Mapping):
        return sorted((repr(key), repr(_state(item, depth + 1))) for key, item in value.items())
    if isinstance(value, list | tuple | range | set | frozenset):
        items = [repr(_state(item, depth + 1)) for item in value]
        return sorted(items) if isinstance(value, set | frozenset) else items
    if isinstance(value, functools.partial):
        return _state((value.func, value.args, value.keywords), depth + 1)
    if isinstance(value, types.FunctionType):
        constants = [one for one in value.__code__.co_consts if not isinstance(one, types.CodeType)]
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__name__, _state((constants, value.__defaults__, closure), depth + 1)
    if isinstance(value, keras.Layer | type | types.ModuleType | types.MethodType) or not hasattr(value, "__dict__"):
        return as_json(value)
    inherited = {name: one for base in reversed(type(value).__mro__) for name, one in vars(base).items()}
    settings = {name: one for name, one in inherited.items() if name[:2] != "__" and not hasattr(one, "__get__")}
    return type(value).__name__, _state(settings | vars(value), depth + 1)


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
