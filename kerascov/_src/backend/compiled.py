"""Functions compiled once per model and reused across calls and batch sizes."""

import contextlib
import logging
import math
import re
import threading
from collections.abc import Callable, Collection, Hashable
from operator import itemgetter
from typing import Any

import numpy as np
from keras import tree

from kerascov._src.backend.cache import as_list, memo, notes_on
from kerascov._src.backend.calling import fresh_noise, noise_from
from kerascov._src.backend.outside import calls_outside, own_errors
from kerascov._src.backend.running import NAME, full_precision, native, uses_tf32

_SMALLEST_BATCH, _MOST_PADDING = 16, 4


def _as_rows(value: Any) -> np.ndarray:
    array = np.asarray(value)
    return array.astype(object) if array.dtype.kind in "SU" else array


def narrowed(value: Any) -> np.ndarray:
    """In 32 bits, for a number of our own. Whole numbers that do not fit stay as they are."""
    array = _as_rows(value)
    if array.dtype == np.int64 and (array.astype(np.int32) == array).all():
        return array.astype(np.int32)
    return array.astype(np.float32) if array.dtype == np.float64 else array


def _padded_size(rows: int, traced: Collection[int | None], most: float) -> int:
    """Under XLA each batch size costs a compilation, so there are few."""
    wanted = int(min(max(_SMALLEST_BATCH, 1 << (rows - 1).bit_length()), most))
    usable = (size for size in traced if size and rows <= size <= min(_MOST_PADDING * wanted, most))
    return min(usable, default=wanted)


class Compiled:
    """See `compile`."""

    def __init__(self, function: Callable[[Any, Any], Any], models: Any, key: Hashable, trim: bool) -> None:
        self._function = function
        self._models = as_list(models)
        self._variables = list({id(v): v for model in self._models for v in model.variables}.values())
        self._traces = {} if key is None else memo(models, key)
        self._xla: dict[str, bool] = {}
        if self._models and native.wants_xla():
            self._xla = notes_on(self._models[0]).setdefault(("xla", *map(id, self._models)), {})
        self._trim = trim
        self._outside = any(map(calls_outside, self._models))

    def __call__(self, rows: Any, shared: Any = (), *, rounded: bool = False) -> Any:
        """In full precision, unless `rounded` lets the device use TF32 as the caller's own passes would."""
        rounded = rounded and uses_tf32()
        with contextlib.nullcontext() if rounded else full_precision():
            return self._in_parts(rows, shared, rounded)

    def _in_parts(self, rows: Any, shared: Any, rounded: bool) -> Any:
        count = len(tree.flatten(rows)[0])
        if count <= self._traces.get("most rows", count):
            try:
                return self._run(rows, shared, rounded)
            except Exception as error:
                if count == 1 or not self._trim or not native.is_out_of_memory(error):
                    raise
            if "most rows" not in self._traces:
                _notify(
                    f"A batch of {count} ran out of memory, so it is run in parts. A smaller batch_size avoids this."
                )
            self._traces["most rows"] = 1 << (count - 1).bit_length() - 1
        most = self._traces["most rows"]
        pieces = (tree.map_structure(itemgetter(slice(i, i + most)), rows) for i in range(0, count, most))
        parts = [self._in_parts(piece, shared, rounded) for piece in pieces]
        return tree.map_structure(lambda *arrays: np.concatenate(arrays), *parts)

    def _run(self, rows: Any, shared: Any, rounded: bool) -> Any:
        if self._outside:
            # One run at a time, since two would wait on the same queues.
            with self._traces.setdefault("turn", threading.Lock()), own_errors():
                return self._execute(rows, shared, rounded, xla=NAME == "jax")
        if not native.wants_xla() or self._xla.get("refused") or self._traces.get("calls Python"):
            return self._execute(rows, shared, rounded, xla=False)
        try:
            return self._execute(rows, shared, rounded, xla=True)
        except native.XLA_REFUSALS as error:
            outputs = self._execute(rows, shared, rounded, xla=False)  # if this fails too, XLA was not the cause
            if "PyFuncStateless" in str(error):  # that is `on_host`, so the model's other steps can still use XLA
                self._traces["calls Python"] = True
                return outputs
            self._xla["refused"] = True
            reason = re.search(r"unsupported operations.*?: (\w+)", str(error))
            _notify(
                f"XLA cannot compile this model{f' ({reason[1]})' if reason else ''}, so an ordinary graph is used."
            )
            return outputs

    def _execute(self, rows: Any, shared: Any, rounded: bool, xla: bool) -> Any:
        flat_rows, flat_shared = list(map(_as_rows, tree.flatten(rows))), list(map(narrowed, tree.flatten(shared)))
        signature = (
            repr(tree.map_structure(lambda _: 0, (rows, shared))),
            *((array.shape[1:], array.dtype) for array in flat_rows),
            *((array.shape, array.dtype) for array in flat_shared),
            native.placement(self._variables),
            rounded,
        )
        by_size = self._traces.setdefault(signature, {})
        count = len(flat_rows[0])
        flat_shared.append(narrowed(fresh_noise()))
        size = _padded_size(count, by_size, self._traces.get("most rows", math.inf)) if xla else None
        if size not in (None, count):
            flat_rows = [array[np.minimum(np.arange(size), count - 1)] for array in flat_rows]

        def structured(row_leaves: list[Any], shared_leaves: list[Any]) -> Any:
            with noise_from(shared_leaves[-1]):
                return self._function(
                    tree.pack_sequence_as(rows, row_leaves), tree.pack_sequence_as(shared, shared_leaves[:-1])
                )

        if self._outside and NAME == "jax":
            outputs = native.stepwise(structured, flat_rows, flat_shared)
        else:
            if size not in by_size:
                by_size[size] = native.trace(structured, self._variables, flat_rows, flat_shared, xla)
            outputs = by_size[size](self._variables, flat_rows, flat_shared)
        if self._trim and size not in (None, count):
            return tree.map_structure(lambda array: array[:count], outputs)
        return outputs


def _notify(message: str) -> None:
    """These concern speed and not a result, so they are logged, and never join a result's warnings."""
    logging.getLogger("kerascov").error(message)  # the command line hides all lower levels


def compile(
    function: Callable[[Any, Any], Any], models: Any = None, *, key: Hashable = None, trim: bool = True
) -> Compiled:
    """Compile `function(rows, shared)`, to be called with NumPy arrays and to return them.

    `rows` is a structure of arrays with one row per input. Their batch axis is unknown while tracing, or under
    XLA is padded to one of a few sizes by repeating the last row. `shared` holds arrays and numbers that may
    change without a new trace, and are `narrowed`. Rows keep their types.
    A batch that runs out of memory is halved.

    Args:
        models: The Keras model, or list of them, that the function calls. Their current weights are used.
        key: Names the function and every setting it closes over. Traces are then kept with the first
            model and reused by later calls with an equal key. It must not refer to a model.
        trim: Every output has a row per input, so padding is cut off. If false, outputs come back whole.
    """
    return Compiled(function, models, key, trim)
