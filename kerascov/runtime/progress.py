"""Progress bars."""

import contextlib
from collections.abc import Callable, Iterator

Advance = Callable[[float], None]


@contextlib.contextmanager
def progress(description: str, total: float | None, verbose: bool) -> Iterator[Advance]:
    """Yield a function that advances a bar on stderr. Off a terminal, only the final state is printed."""
    if not verbose:
        yield lambda amount: None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = ("{task.description}", bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeElapsedColumn())
    with bars.Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as bar:
        task = bar.add_task(description, total=total)
        yield lambda amount: bar.advance(task, amount)
