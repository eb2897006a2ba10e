"""Running two small batches at a time, which keeps the device busy between operations and during the caller's work."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from keras import tree

# Input values in a batch up to which holding a second one's activations is harmless.
_SMALL_BATCH = 1 << 20


def overlapped(work: Callable[[Any], Any], batches: Iterable[Any], inputs: Callable[[Any], Any]) -> Iterator[Any]:
    """`work(batch)` for each batch, in order. `inputs(batch)` gives the arrays that it runs the model on."""
    traced = None
    running: deque[Future[Any]] = deque()
    with ThreadPoolExecutor(2) as workers:
        for batch in batches:
            shapes = [array.shape for array in tree.flatten(inputs(batch))]
            # A new shape may need a trace, which has to be made alone and in the caller's thread.
            overlap = shapes == traced and sum(map(math.prod, shapes)) <= _SMALL_BATCH
            if overlap:
                running.append(workers.submit(work, batch))
            while len(running) > (2 if overlap else 0):
                yield running.popleft().result()
            if not overlap:
                traced = shapes
                yield work(batch)
        while running:
            yield running.popleft().result()
