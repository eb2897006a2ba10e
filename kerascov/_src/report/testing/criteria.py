"""The promises of a coverage criterion."""

import copy
import tempfile
from pathlib import Path
from typing import Any

from kerascov._src.core.errors import InputError
from kerascov._src.measure.coverage.criterion import Criterion
from kerascov._src.measure.coverage.tracker import Tracker, Tracking
from kerascov._src.problem import data
from kerascov._src.problem.source import Source
from kerascov._src.report.testing.promises import alike, expect


def check_criterion(criterion: Criterion, model: Any, x: Any, reference: Any = None) -> None:
    """Check that a criterion's result survives saving and, if it is `order_free`, batching, order and merging.

    A broken promise raises an `AssertionError` that names it.

    Args:
        criterion: The `kc.coverage.Criterion` to check.
        x: Four inputs or more.
        reference: What to `adapt` to, if the criterion needs it. By default, the first half of x.

    Example:
        ```python
        kc.testing.check_criterion(kc.coverage.NC(), model, x[:8])
        ```
    """
    x = Source(model, x).whole().x
    if (half := data.count(x) // 2) < 2:
        raise InputError("The check splits the inputs, so it needs four or more.")
    first, second = data.take(x, slice(half)), data.take(x, slice(half, None))

    def tracker() -> Tracker:
        new = Tracker(model, [criterion])
        return new.adapt(first if reference is None else reference) if criterion.needs_reference else new

    def result(tracker: Tracker) -> float:
        return tracker.result()[criterion.name]

    part = tracker().update(first)
    state: Any = Tracking(part).state
    held = dict(state.states)
    before = copy.deepcopy(held)
    with tempfile.TemporaryDirectory() as folder:
        part.save(Path(folder) / "suite.npz")
        loaded = Tracker(model, [criterion]).load(Path(folder) / "suite.npz")
    part.gain(second)
    both = result(part.update(second))
    expect(criterion, alike(held, before), "changes its state in place. Return a new one from `update`.")
    expect(criterion, alike(result(loaded.update(second)), both), "gives another result after saving and loading.")
    if criterion.order_free:
        singly = tracker()
        for row in reversed(range(data.count(x))):
            singly.update(data.take(x, [row]))
        expect(criterion, alike(result(singly), both), "depends on order or batching. If so, set order_free = False.")
        merged = tracker().update(first).merge(tracker().update(second))
        expect(criterion, alike(result(merged), both), "gives another result when two suites are merged.")
