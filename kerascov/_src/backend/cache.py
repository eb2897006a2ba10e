"""What is kept with a model between calls, for as long as the model lives unedited."""

import contextlib
import threading
import weakref
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from kerascov._src.backend.snapshot import has_custom_code, snapshot

_ENTRIES_PER_MODEL = 64


@dataclass(eq=False)
class _Kept:
    snapshot: Any
    custom: bool
    entries: dict[Hashable, Any] = field(default_factory=dict)
    token: object = field(default_factory=object)  # stands for this state of the model in other models' keys


_LOCK = threading.RLock()
_BY_MODEL: "weakref.WeakKeyDictionary[Any, _Kept]" = weakref.WeakKeyDictionary()
_WITHOUT_MODEL: dict[Hashable, Any] = {}


def as_list(models: Any) -> list[Any]:
    return list(models) if isinstance(models, Sequence) else [] if models is None else [models]


def _kept(model: Any) -> _Kept:
    now = snapshot(model)
    if model not in _BY_MODEL or _BY_MODEL[model].snapshot != now:
        _BY_MODEL[model] = _Kept(now, has_custom_code(model))
    return _BY_MODEL[model]


def memo(models: Any, key: Hashable) -> dict[Any, Any]:
    """A dictionary that lasts as long as the (first) model does, unedited. It must not refer to the model."""
    with _LOCK:
        first, *others = as_list(models) or [None]
        entries = _WITHOUT_MODEL if first is None else _kept(first).entries
        key = key, *(_kept(other).token for other in others)
        entries[key] = entries.pop(key, {})
        if len(entries) > _ENTRIES_PER_MODEL:
            del entries[next(iter(entries))]
        return entries[key]


def clear(model: Any = None) -> None:
    """Forget what is kept with one model, or everything."""
    with _LOCK:
        if model is None:
            _BY_MODEL.clear()
            _WITHOUT_MODEL.clear()
        else:
            _BY_MODEL.pop(model, None)


@contextlib.contextmanager
def own_pass(model: Any) -> Iterator[None]:
    """What custom code notes during one of our passes, such as its last attention map, is no edit of the model."""
    kept = _BY_MODEL.get(model)
    current = kept is not None and kept.custom and kept.snapshot == snapshot(model)
    yield
    if kept is not None and current:
        kept.snapshot = snapshot(model)
