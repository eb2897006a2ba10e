"""What is kept with a model, such as its traces, and for how long.

A trace freezes all that a pass reads but the values of weights. Stock layers read only their own settings, so their
traces last until one of those changes. Other code may read anything, so its traces last for one public call.
"""

import contextlib
import contextvars
import functools
import inspect
import itertools
import threading
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from kerascov._src.backend.layers import constants_of, layers_of
from kerascov._src.backend.patching import own_attributes

_ENTRIES_PER_MODEL, _DEEPEST = 64, 8
_PLAIN = frozenset((bool, int, float, complex, str, bytes, type(None)))
_KERAS = ("keras", "tensorflow", "builtins")
_STOCK = (*_KERAS, "keras_hub", "kerascov", "jax", "jaxlib", "numpy")
# `compile` and `fit` set these, and no pass reads them.
_OF_TRAINING = frozenset(
    {
        "compiled",
        "history",
        "loss",
        "optimizer",
        "steps_per_execution",
        "_called",
        "_initial_epoch",
        "_jax_state_synced",
    }
    | {f"stop_{doing}" for doing in ("training", "evaluating", "predicting")}
    | {f"{doing}_function" for doing in ("train", "test", "predict")}
)
_PRIVATE_SETTINGS = ("_standardize", "_split")  # of TextVectorization


@dataclass(eq=False)
class _Kept:
    settings: Any
    call: int | None  # the one for which it holds, if the model has code of the user's
    notes: dict[Any, Any]
    entries: dict[Hashable, Any] = field(default_factory=dict)
    token: object = field(default_factory=object)  # stands for this state of the model in other models' keys


_LOCK, _COUNT = threading.RLock(), itertools.count(1)
_BY_MODEL: "weakref.WeakKeyDictionary[Any, _Kept]" = weakref.WeakKeyDictionary()
_WITHOUT_MODEL: dict[Hashable, Any] = {}
_SERIALS: dict[int, tuple[int, weakref.ref[Any]]] = {}  # by address, for as long as each object lives
_LENT_CALL = contextvars.ContextVar("call", default=0)


def as_list(models: Any) -> list[Any]:
    return list(models) if isinstance(models, Sequence) else [] if models is None else [models]


def memo(models: Any, key: Hashable) -> dict[Any, Any]:
    """A dictionary that lasts as long as the (first) model's traces may. It must not refer to the model."""
    with _LOCK:
        first, *others = as_list(models) or [None]
        entries = _WITHOUT_MODEL if first is None else _kept(first).entries
        key = key, *(_kept(other).token for other in others)
        entries[key] = entries.pop(key, {})
        if len(entries) > _ENTRIES_PER_MODEL:
            del entries[next(iter(entries))]
        return entries[key]


def notes_on(model: Any) -> dict[Any, Any]:
    """A dictionary that lasts as long as the model, for what concerns speed alone."""
    with _LOCK:
        return _kept(model).notes


def _kept(model: Any) -> _Kept:
    settings, kept = _settings_of_model(model), _BY_MODEL.get(model)
    # What a later call has made, in another thread, is no older than this one's own would be.
    if kept is None or kept.settings != settings or (kept.call is not None and kept.call < _current_call()):
        call = _current_call() if has_custom_code(model, _STOCK) else None
        kept = _BY_MODEL[model] = _Kept(settings, call, kept.notes if kept else {})
    return kept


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
    current = kept is not None and has_custom_code(model) and kept.settings == _settings_of_model(model)
    yield
    if kept is not None and current:
        kept.settings = _settings_of_model(model)


def _current_call() -> int:
    """The number of the public call in progress: the outermost frame of ours, or the `fit` that our callback is in.

    The stack is asked, so that no entry point has to announce itself, and none can forget to.
    """
    if lent := _LENT_CALL.get():
        return lent
    frame: Any = inspect.currentframe()
    outermost = frame
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        in_fit = (package, frame.f_code.co_name) == ("keras", "fit")
        if package == "kerascov" or (in_fit and isinstance(outermost.f_locals.get("self"), keras.callbacks.Callback)):
            outermost = frame
        frame = frame.f_back
    # Kept in the frame, the number ends with it and keeps nothing alive.
    return outermost.f_locals.setdefault("kerascov call", next(_COUNT))


def in_this_call(work: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For work that another thread does as a part of the current call."""
    context = contextvars.Context()
    context.run(_LENT_CALL.set, _current_call())
    return lambda item: context.copy().run(work, item)


def has_custom_code(model: Any, packages: tuple[str, ...] = _KERAS) -> bool:
    """Whether a pass runs a class or a function from outside Keras, or outside these packages."""
    for layer in layers_of(model):
        classes = [type(part) for part in (layer.operations if isinstance(layer, keras.Function) else ())]
        functions = [value for value in _attributes(layer).values() if callable(value)]
        if not all(_is_from(code, packages) for code in (type(layer), *classes, *functions)):
            return True
    return False


def _is_from(code: Any, packages: tuple[str, ...]) -> bool:
    return str(getattr(code, "__module__", "")).partition(".")[0] in packages


def _attributes(layer: Any) -> dict[str, Any]:
    """Those that may be settings. Of a user's own layer only numbers, words and arrays: the rest may be its notes."""
    of_keras, stock = _is_from(type(layer), _KERAS), _is_from(type(layer), _STOCK)

    def counts(name: str, value: Any) -> bool:
        if name in _OF_TRAINING or name.endswith("_initializer"):
            return False
        if type(value) in _PLAIN or isinstance(value, np.ndarray):
            return name[0] != "_" or not of_keras
        return stock and (name[0] != "_" or name in _PRIVATE_SETTINGS)

    return {name: value for name, value in own_attributes(layer).items() if counts(name, value)}


def _settings_of_model(model: Any) -> list[Any]:
    """It holds no strong reference to the model."""
    layers, weights = layers_of(model), [id(variable) for variable in model.weights]
    constants = [np.asarray(one) for layer in layers for one in constants_of(layer) if id(one) not in weights]
    own = [(id(one), one.dtype_policy.name, one.trainable, _described(_attributes(one), [])) for one in layers]
    return [own, weights, _described(constants, [])]


def settings_of(owner: Any) -> str:
    """A key for the traces of a threat, an attack or a task. With code of the user's, it holds for one call."""
    code: list[Any] = []
    described = _described(owner, code)
    return repr((described, all(_is_from(one, _STOCK) for one in code) or _current_call()))


def _described(value: Any, code: list[Any], depth: int = 0) -> Any:
    """A value that can be compared. The classes and functions that are met are added to `code`."""
    if type(value) in _PLAIN:
        return value
    if _is_from(type(value), ("pandas",)) and hasattr(value, "to_numpy"):
        value = value.to_numpy()
    if isinstance(value, np.ndarray | np.generic):
        contents = repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
        return value.shape, value.dtype.str, zlib.crc32(contents)
    if depth > _DEEPEST:
        return None
    if isinstance(value, Mapping):
        return [(_described(key, code), _described(item, code, depth + 1)) for key, item in list(value.items())]
    if isinstance(value, list | tuple | set | frozenset):
        plain = _PLAIN.issuperset(map(type, value))  # a vocabulary is long
        return tuple(value) if plain else [_described(item, code, depth + 1) for item in value]
    if isinstance(value, functools.partial):
        return _described([value.func, value.args, value.keywords], code, depth + 1)
    if inspect.ismethod(value):  # which is a new object each time
        return _described([value.__self__, value.__func__], code, depth + 1)
    is_code = inspect.isroutine(value) or inspect.isclass(value)
    code.append(value if is_code else type(value))
    # The attributes of the user's own objects count too, since a callback may change them within a call.
    opaque = is_code or isinstance(value, keras.Layer) or _is_from(type(value), _STOCK)
    return _identity(value), None if opaque else _described(getattr(value, "__dict__", None), code, depth + 4)


def _identity(value: Any) -> Any:
    """The serial number tells an object from a later one at the same address."""
    if (address := id(value)) not in _SERIALS:
        try:
            _SERIALS.setdefault(address, (next(_COUNT), weakref.ref(value, functools.partial(_SERIALS.pop, address))))
        except TypeError:
            return address
    return address, _SERIALS[address][0]
