"""When to stop early."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator

from kerascov.core.errors import real_number


class RunContext:
    """Stops work at a time limit, or after Ctrl-C. It goes by the wall clock, so that other machines can read it."""

    def __init__(self, time_limit: float | None = None) -> None:
        self._start = time.time()
        self.limit = math.inf if time_limit is None else real_number("time_limit", time_limit, 0)
        self.stop_reason: str | None = None

    @property
    def seconds(self) -> float:
        return max(time.time() - self._start, 0.0)

    @property
    def left(self) -> float | None:
        """As a `time_limit` for a part of the work."""
        if self.stop_reason == "interrupted":
            return 0.0
        return None if math.isinf(self.limit) else max(self.limit - self.seconds, 0.0)

    def stopped(self) -> bool:
        if self.stop_reason is None and self.seconds >= self.limit:
            self.stop_reason = "time_limit"
        return self.stop_reason is not None

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self.stop_reason = "interrupted"

    @contextlib.contextmanager
    def deferring_interrupt(self) -> Iterator[None]:
        """The first Ctrl-C only stops the clock, so that a round can finish and be saved. A second does not wait."""
        if threading.current_thread() is not threading.main_thread() or (
            signal.getsignal(signal.SIGINT) is not signal.default_int_handler
        ):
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
