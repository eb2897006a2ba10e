"""Calling a user's Python function from a compiled step.

A plain host callback keeps one of the framework's threads while it waits. If the function uses that framework too, as
`model.predict` does, it may need the very same thread, and then both wait for ever. So a TensorFlow graph waits on a
queue, which takes no thread, and on JAX such a step is not compiled as a whole.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from keras import ops

from kerascov._src.backend.running import NAME, Tensor

Arrays = list[np.ndarray]
Function = Callable[[Arrays], Arrays]
Shapes = list[tuple[int, ...]]

_TICKETS = itertools.count()
_JOBS: dict[int, Future[Arrays]] = {}  # until their result, or their error, has been taken


class Outside:
    """Runs functions from arrays to float32 arrays, all with a row per input.

    It has a thread of its own, so they run one at a time, and see nothing of the tapes and scopes around the pass.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "kerascov-black-box")

    def on_arrays(self, function: Function, arrays: Arrays) -> Arrays:
        return self._thread.submit(function, [np.array(array) for array in arrays]).result()

    def on_tensors(self, function: Function, tensors: list[Tensor], shapes: Callable[[], Shapes]) -> list[Tensor]:
        """No gradient passes. `shapes` gives those of the outputs' rows, and is asked only while tracing."""
        tensors = [ops.stop_gradient(t) if "float" in str(t.dtype) else t for t in tensors]
        if not any(map(_is_traced, tensors)):
            return [ops.convert_to_tensor(array) for array in self.on_arrays(function, tensors)]
        return (self._in_graph if NAME == "tensorflow" else self._in_jit)(function, tensors, shapes())

    def _in_graph(self, function: Function, tensors: list[Tensor], shapes: Shapes) -> list[Tensor]:
        import tensorflow as tf

        with tf.init_scope(), tf.device("CPU:0"):
            finished = tf.queue.FIFOQueue(-1, tf.bool, shapes=[()])

        def work(arrays: Arrays) -> Arrays:
            try:
                return function(arrays)
            finally:
                finished.enqueue(True)

        def start(*arrays: np.ndarray) -> np.int64:
            ticket = next(_TICKETS)
            _JOBS[ticket] = self._thread.submit(work, [np.array(array) for array in arrays])
            return np.int64(ticket)

        def collect(ticket: Any, _: Any) -> Arrays:
            if (error := _JOBS[int(ticket)].exception()) is not None:
                raise RuntimeError(f"{error} (black box call {ticket})")
            return _JOBS.pop(int(ticket)).result()

        ticket = tf.numpy_function(start, tensors, tf.int64)
        with tf.control_dependencies([ticket]):
            done = finished.dequeue()
        outputs = tf.nest.flatten(tf.numpy_function(collect, [ticket, done], [tf.float32] * len(shapes)))
        rows = tensors[0].shape[0]
        return [tf.ensure_shape(output, (rows, *shape)) for output, shape in zip(outputs, shapes, strict=True)]

    def _in_jit(self, function: Function, tensors: list[Tensor], shapes: Shapes) -> list[Tensor]:
        import jax

        like = [jax.ShapeDtypeStruct((len(tensors[0]), *shape), np.float32) for shape in shapes]
        return jax.pure_callback(lambda *arrays: self.on_arrays(function, list(arrays)), like, *tensors)


def _is_traced(tensor: Tensor) -> bool:
    if NAME == "jax":
        import jax

        return isinstance(tensor, jax.core.Tracer)
    import tensorflow as tf

    return tf.is_symbolic_tensor(tensor)


def calls_outside(model: Any) -> bool:
    return isinstance(getattr(model, "outside", None), Outside)


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    """Around the run of a graph: raise what the function raised, in place of the graph's report of it."""
    try:
        yield
    except Exception as error:
        ticket = re.search(r"\(black box call (\d+)\)", str(error))
        job = _JOBS.pop(int(ticket[1]), None) if ticket else None
        if job is None or (raised := job.exception()) is None:
            raise
        raise raised from raised.__cause__
