"""How a guarded model's output is judged, as plain settings that a file can hold."""

import dataclasses
from typing import Any

from kerascov import tasks
from kerascov._src.core.errors import InputError
from kerascov._src.problem.wrappers import Classifier, Task, Wrapper

_KINDS = {kind.__name__: kind for kind in (tasks.Regression, tasks.MultiLabel, tasks.Segmentation)}


def head_of(spec: Any) -> dict[str, Any]:
    """A classifier's has no "task". Of a user's own task only the output is kept, since the rest is code."""
    if not isinstance(spec, Classifier) and type(spec) not in _KINDS.values():
        return {"task": "Task", "output": spec.output}
    names = [field.name for field in dataclasses.fields(spec) if field.name not in ("model", "inputs")]
    settings = {name: getattr(spec, name) for name in names}
    settings = {name: value.item() if hasattr(value, "item") else value for name, value in settings.items()}
    return settings if isinstance(spec, Classifier) else {"task": type(spec).__name__, **settings}


def judged(model: Any, head: dict[str, Any]) -> Wrapper | None:
    """The wrapper that `head_of` described, or None for a user's own task."""
    settings = dict(head)
    task = settings.pop("task", None)
    return None if task == "Task" else (Classifier if task is None else _KINDS[task])(model, **settings)


def watched(model: Any, head: dict[str, Any]) -> Wrapper:
    """What the guards need: a classifier's classes, and of any other task only which output it is."""
    if "task" not in head:
        return Classifier(model, **head)
    return Task(model, loss=_not_kept, failure=_not_kept, output=head["output"])


def _not_kept(y_true: Any, y_pred: Any) -> Any:
    raise InputError("A guard does not keep its task's functions. Pass the task itself.")
