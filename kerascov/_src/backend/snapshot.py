"""Everything that a trace of a model freezes, as a value that can be compared. Weights' values are not frozen."""

import dis
import functools
import itertools
import sys
import sysconfig
import types
import weakref
import zlib
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np

from kerascov._src.backend.layers import constants_of, layers_of
from kerascov._src.backend.patching import own_attributes

_PLAIN = frozenset((bool, int, float, complex, str, bytes, type(None)))
_ENTRY_POINTS = ("__call__", "call", "compute_mask", "predict", "predict_step", "preprocess_samples")
# `compile` and `fit` set these, and no pass reads them.
_OF_TRAINING = frozenset(
    {"compiled", "history", "loss", "optimizer", "steps_per_execution"}
    | {f"stop_{doing}" for doing in ("training", "evaluating", "predicting")}
    | {f"{doing}_function" for doing in ("train", "test", "predict")}
)
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# Objects of these packages are told by their identity: they are immutable, or no pass reads what changes in them.
_FRAMEWORKS = {"jax", "jaxlib", "keras", "keras_hub", "kerascov", "numpy", "tensorflow"}
_OPAQUE = (sys.stdlib_module_names - {"__main__"}) | _FRAMEWORKS
_DEEPEST = 8
_COUNT = itertools.count()
_SERIALS: dict[int, tuple[int, weakref.ref[Any]]] = {}  # by address, for as long as each object lives


def snapshot(model: Any) -> list[Any]:
    """The layers' settings and, for the user's own code, the attributes, closures and globals that it reads.

    It holds no strong reference to the model.
    """
    walk, layers, weights = _Walk(), layers_of(model), [id(variable) for variable in model.weights]
    constants = [np.asarray(one) for layer in layers for one in constants_of(layer) if id(one) not in weights]
    return [[walk.layer(layer) for layer in layers], weights, walk.value(constants, 0, ())]


def settings_of(owner: Any, methods: tuple[str, ...]) -> str:
    """The same for a user's object, whose methods are traced."""
    return repr(_Walk().value(owner, 0, methods))


def has_custom_code(model: Any) -> bool:
    """Whether a pass runs a class or a function that is not Keras's own."""
    return any(
        _custom_classes(type(layer))
        or any(callable(value) and not _of_keras(value) for name, value in _settings(layer).items())
        for layer in layers_of(model)
    )


def _of_keras(item: Any) -> bool:
    return str(getattr(item, "__module__", "")).partition(".")[0] in ("keras", "tensorflow", "builtins")


def _custom_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if not _of_keras(base)]


def _settings(layer: Any) -> dict[str, Any]:
    return {name: value for name, value in own_attributes(layer).items() if name[0] != "_" and name not in _OF_TRAINING}


@functools.cache
def _is_library(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    package = module.partition(".")[0]
    return package in ("kerascov", *sys.builtin_module_names) or str(file).startswith(_INSTALLED)


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """(the globals that code reads, all the global and attribute names in it)."""
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    read = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    quoted = [text for text in code.co_consts if isinstance(text, str) and text.isidentifier()]  # as for getattr
    named = *code.co_names, *quoted, *(name for part in inner for name in part[1])
    return (*read, *(name for part in inner for name in part[0])), named


def _read_by(function: types.FunctionType) -> dict[str, Any]:
    """The globals and the closure of a function."""
    found = {name: function.__globals__[name] for name in _names(function.__code__)[0] if name in function.__globals__}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return found | {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


def _names_with_helpers(function: types.FunctionType) -> tuple[str, ...]:
    """The names in a function and in the user's functions that it calls, to which it may hand its objects."""
    functions = [function]
    for one in functions:
        called = (value for value in _read_by(one).values() if isinstance(value, types.FunctionType))
        functions += [
            helper for helper in called if helper not in functions and not _is_library(str(helper.__module__))
        ]
    return tuple(name for one in functions for name in _names(one.__code__)[1])


def _identity(value: Any) -> Any:
    """The serial number tells an object from a later one at the same address."""
    if (address := id(value)) not in _SERIALS:
        try:
            _SERIALS.setdefault(address, (next(_COUNT), weakref.ref(value, functools.partial(_SERIALS.pop, address))))
        except TypeError:
            return address
    return address, _SERIALS[address][0]


def _function_in(member: Any) -> Any:
    """The Python function inside a method, a property or a decorator, if there is one."""
    for name in ("__func__", "fget", "__wrapped__"):
        if callable(inner := getattr(member, name, None)):
            return _function_in(inner)
    return member if isinstance(member, types.FunctionType) else None


class _Walk:
    def __init__(self) -> None:
        self._seen: set[int] = set()

    def layer(self, layer: Any) -> Any:
        members, used = self._members(layer, _ENTRY_POINTS)
        return id(layer), layer.dtype_policy.name, layer.trainable, self._items(_settings(layer) | members, 0, used)

    def _members(self, owner: Any, names: Iterable[str]) -> tuple[dict[str, Any], tuple[str, ...]]:
        """(the named attributes and methods of a custom object and those that they name in turn, all those names)."""
        if not (classes := _custom_classes(type(owner))):
            return {}, ()
        places, used, found = [own_attributes(owner), *map(vars, classes)], list(dict.fromkeys(names)), {}
        for name in used:
            if name not in _OF_TRAINING and (held := [place[name] for place in places if name in place]):
                found[name] = held
                methods = [_function_in(vars(base)[name]) for base in classes if name in vars(base)]
                named = (one for method in filter(None, methods) for one in _names_with_helpers(method))
                used += [one for one in dict.fromkeys(named) if one not in used]
        return found, tuple(used)

    def _items(self, items: Mapping[Any, Any], depth: int, used: tuple[str, ...]) -> Any:
        return [
            (key if type(key) in _PLAIN else id(key), item if type(item) in _PLAIN else self.value(item, depth, used))
            for key, item in list(items.items())
        ]

    def value(self, value: Any, depth: int, used: tuple[str, ...]) -> Any:
        """`used` are the attribute names in the code that reads the value."""
        if type(value) in _PLAIN:
            return value
        if isinstance(value, np.ndarray | np.generic):
            contents = repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
            return value.shape, value.dtype.str, zlib.crc32(contents)
        if depth > _DEEPEST:
            return None
        if isinstance(value, list | tuple | set | frozenset | deque):
            plain = _PLAIN.issuperset(map(type, value))  # a vocabulary is long
            return tuple(value) if plain else [self.value(item, depth + 1, used) for item in value]
        if isinstance(value, Mapping):
            return self._items(value, depth + 1, used)
        if isinstance(value, types.MethodType):
            owner, function = value.__self__, value.__func__
            own = self._members(owner, [function.__name__])[0] if isinstance(owner, keras.Layer) else {"self": owner}
            return self._items({**own, "function": function}, depth + 1, used)
        if isinstance(value, functools.partial):
            return self.value([value.func, value.args, value.keywords], depth + 1, used)
        if isinstance(value, types.ModuleType):
            read = () if _is_library(value.__name__) else used
            return self._items({name: vars(value)[name] for name in read if name in vars(value)}, depth + 1, used)
        if id(value) in self._seen or isinstance(value, keras.Layer | keras.Variable):
            return _identity(value)
        self._seen.add(id(value))
        return _identity(value), self._inside(value, depth + 1, used)

    def _inside(self, value: Any, depth: int, used: tuple[str, ...]) -> Any:
        if isinstance(value, property | staticmethod | classmethod) or "__wrapped__" in getattr(value, "__dict__", ()):
            value = _function_in(value)
        if isinstance(value, types.FunctionType):
            return None if _is_library(str(value.__module__)) else self._function(value, depth)
        kind = value if isinstance(value, type) else type(value)
        package = kind.__module__.partition(".")[0]
        if package == "pandas" and hasattr(value, "to_numpy"):
            return self.value(value.to_numpy(), depth, used)
        namespace = kind is types.SimpleNamespace or kind.__name__ == "Namespace"
        if not hasattr(value, "__dict__") or (package in _OPAQUE and not namespace):
            return None
        if isinstance(value, type):
            inherited = {name: item for base in reversed(_custom_classes(value)) for name, item in vars(base).items()}
            return self._items({name: inherited[name] for name in used if name in inherited}, depth, used)
        members, used = self._members(value, ("__call__", *used))
        return self._items({**vars(value), **members}, depth, used)

    def _function(self, function: types.FunctionType, depth: int) -> Any:
        found = _read_by(function) | {"defaults": (function.__defaults__, function.__kwdefaults__)}
        return self._items(found, depth, _names_with_helpers(function))
