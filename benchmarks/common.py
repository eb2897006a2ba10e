"""Timing, memory and printing."""

import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def race(sides: dict[str, Callable[[], Any]], rounds: int = 5, warm_up: bool = True) -> dict[str, float]:
    """Median seconds of each side. Sides take turns, so that a noisy machine slows them alike."""
    if warm_up:
        for work in sides.values():
            work()
    turns = [{name: timed(work)[0] for name, work in sides.items()} for _ in range(rounds)]
    return {name: statistics.median(turn[name] for turn in turns) for name in sides}


def report(
    work: str, ratio: float, *, at_most: float | None = None, at_least: float | None = None, note: str = ""
) -> None:
    """Print one ratio, beside its target if it has one."""
    target = ""
    if at_most is not None:
        target = f"at most {at_most:g}: {'met' if ratio <= at_most else 'MISSED'}"
    elif at_least is not None:
        target = f"at least {at_least:g}: {'met' if ratio >= at_least else 'MISSED'}"
    print(f"{work:<68} {ratio:8.2f}x  {target:<22} {note}", flush=True)
