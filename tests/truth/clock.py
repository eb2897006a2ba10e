"""A slow machine."""

import time
from unittest import mock


def slowed(factor=10_000):
    """In this context every piece of work seems to take `factor` times as long."""

    def hurried(clock):
        start = clock()
        return lambda: start + factor * (clock() - start)

    clocks = {name: hurried(getattr(time, name)) for name in ("time", "perf_counter", "monotonic")}
    return mock.patch.multiple(time, **clocks)
