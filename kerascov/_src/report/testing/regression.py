"""A test that a model has not got worse."""

import os
from typing import Any

from kerascov._src.core.errors import InputError
from kerascov._src.report.comparing import compare
from kerascov._src.report.result import Audit, not_compared


def assert_no_worse(old: Any, new: Any, x: Any = None, y: Any = None, threat: Any = None, **options: Any) -> None:
    """Raise an AssertionError that says what fell, if `new` is worse than `old` by the test of `kc.compare`.

    Args:
        old: A model, or an audit, which may be the path of its JSON file.
        new: A model if `old` is one, and else an audit. Two audits need no data.
        **options: Further arguments of `kc.compare`.

    Example:
        ```python
        kc.testing.assert_no_worse(model, model, x, y, threat)
        ```
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    audits = [isinstance(one, Audit | str | os.PathLike) for one in (old, new)]
    if any(audits) and (not all(audits) or options or any(given is not None for given in (x, y, threat))):
        raise InputError("Give two models with their data, or two audits alone. kc.load_model opens a model's file.")
    if all(audits):
        before, after = (one if isinstance(one, Audit) else Audit.load(one) for one in (old, new))
        found: Any = before.compare(after)
        if doubt := not_compared(found):
            raise InputError(doubt)
    else:
        found = compare(old, new, x, y, threat, **options)
    if found.worse:
        frame = found.changes if all(audits) else found.to_frame()
        table = frame[frame.verdict == "worse"][["under", "class", "inputs", "old", "new"]].round(3)
        raise AssertionError(f"{found.verdict}\n{table.to_string(index=False)}")
