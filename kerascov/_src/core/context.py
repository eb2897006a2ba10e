"""Time, seed, cost, progress and Ctrl-C for one call, however many stages that call has."""

import contextlib
import copy
import math
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from keras import tree

from kerascov._src.backend.cache import in_this_call
from kerascov._src.core.errors import real_number, whole_number


@dataclass(frozen=True)
class Cost:
    """What a result cost. Passes are counted per input: one gradient of one input is a forward and a backward pass.

    Attributes:
        forward: Forward passes through the model.
        backward: Backward passes.
        passes: The sum of both.
        seconds: The time taken.
    """

    forward: int = 0
    backward: int = 0
    seconds: float = field(default=0.0, compare=False)

    @property
    def passes(self) -> int:
        return self.forward + self.backward

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.forward + other.forward, self.backward + other.backward, self.seconds + other.seconds)

    def __repr__(self) -> str:
        return f"{self.forward:,} forward + {self.backward:,} backward passes in {self.seconds:.3g} s"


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
                running.append(workers.submit(in_this_call(work), batch))
            while len(running) > (2 if overlap else 0):
                yield running.popleft().result()
            if not overlap:
                traced = shapes
                yield work(batch)
        while running:
            yield running.popleft().result()


Advance = Callable[[float], None]


class RunContext:
    """It goes by the wall clock, so that other machines can read it.

    Args:
        cluster: The Ray cluster that shares the work, if there is one.
        partial: Whether Ctrl-C ends the work with what it has. Otherwise it is raised, for work that is no use in part.

    Attributes:
        stop_reason: None, "time_limit" or "interrupted".
        gradient_seconds: The least time that one input's gradient has been seen to take.
    """

    def __init__(
        self,
        time_limit: float | None = None,
        seed: int = 0,
        verbose: bool = False,
        cluster: Any = None,
        partial: bool = True,
    ) -> None:
        self.cluster, self._partial = cluster, partial
        self._start, self._passes = time.time(), Cost()
        self.limit = math.inf if time_limit is None else real_number("time_limit", time_limit, 0)
        self.seed, self.verbose = whole_number("seed", seed, 0), verbose
        self.stop_reason: str | None = None
        self.gradient_seconds = math.inf

    @property
    def seconds(self) -> float:
        return max(time.time() - self._start, 0.0)

    @property
    def left(self) -> float | None:
        """As a `time_limit` for a part of the work."""
        if self.stop_reason == "interrupted":
            return 0.0
        return None if math.isinf(self.limit) else max(self.limit - self.seconds, 0.0)

    @property
    def cost(self) -> Cost:
        return Cost(self._passes.forward, self._passes.backward, self.seconds)

    def spend(self, cost: Cost) -> None:
        """Count passes. Seconds are the clock's own."""
        self._passes += cost

    def resume_from(self, cost: Cost) -> None:
        """Count on from what an earlier call had spent."""
        self._start, self._passes = time.time() - cost.seconds, cost

    def for_worker(self) -> "RunContext":
        """The same clock and seed, with no cost yet."""
        other = copy.copy(self)
        other.cluster, other.verbose, other._passes = None, False, Cost()
        return other

    def absorb(self, result: Any) -> Any:
        """Take over the cost and the Ctrl-C of a stage that had a context of its own."""
        self.spend(result.cost)
        if getattr(result, "stop_reason", None) == "interrupted":
            self.stop_reason = "interrupted"
        return result

    def stopped(self) -> bool:
        if self.stop_reason is None and self.seconds >= self.limit:
            self.stop_reason = "time_limit"
        return self.stop_reason is not None

    @contextlib.contextmanager
    def within(self, share: float) -> Iterator[None]:
        """Hold a first part of the work to a share of the time limit."""
        limit, self.limit = self.limit, share * self.limit
        try:
            yield
        finally:
            self.limit = limit
            if share < 1 and self.stop_reason == "time_limit":
                self.stop_reason = None

    def say(self, text: str) -> None:
        if self.verbose:
            from rich.console import Console

            Console(stderr=True, highlight=False, markup=False, soft_wrap=True).print(f"{self.seconds:4.0f} s  {text}")

    @contextlib.contextmanager
    def progress(self, description: str, total: float | None) -> Iterator[Advance]:
        """Yield a function that advances a bar on stderr. Off a terminal, only the final state is printed."""
        if not self.verbose:
            yield ignore
            return
        from rich import progress as bars
        from rich.console import Console

        columns = ("{task.description}", bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeElapsedColumn())
        with bars.Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as bar:
            task = bar.add_task(description, total=total)
            yield lambda amount: bar.advance(task, amount)

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            if not self._partial:
                raise
            self.stop_reason = "interrupted"

    @contextlib.contextmanager
    def deferring_interrupt(self) -> Iterator[None]:
        """The first Ctrl-C only stops the clock, so that a round can finish and be saved. A second does not wait."""
        is_ours = threading.current_thread() is threading.main_thread() and self._partial
        if not is_ours or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return

        def note(*_: object) -> None:
            if self.stop_reason == "interrupted":
                raise KeyboardInterrupt
            self.stop_reason = "interrupted"

        signal.signal(signal.SIGINT, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def ignore(amount: float) -> None:
    """Stands in for a progress bar."""


def completed(result: Any) -> Any:
    """Attacks and fuzzers answer Ctrl-C with a partial result, which must not pass for a whole one."""
    if getattr(result, "stop_reason", None) == "interrupted":
        raise KeyboardInterrupt
    return result
