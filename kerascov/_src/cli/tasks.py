"""From --task and its flags to the wrapper that judges a model."""

import math
from typing import Any

from kerascov import tasks
from kerascov._src.cli.options import DataOptions, TaskOptions, numbers
from kerascov._src.core.errors import InputError
from kerascov._src.problem.wrappers import Classifier


def wrapped(model: Any, reading: DataOptions, judging: TaskOptions) -> Any:
    name = judging.name()
    head: dict[str, Any] = {"output": reading.output, "from_logits": reading.from_logits}
    given = None if reading.threshold is None else numbers("--threshold", str(reading.threshold))
    if name == "classification":
        if given and len(given) > 1:
            raise InputError("A classifier has one --threshold. For one for each label, add --task multi-label.")
        return Classifier(model, threshold=given[0] if given else None, **head)
    if name == "multi-label":
        return tasks.MultiLabel(model, _one_or_all(given or [0.5]), **head)
    if given:
        raise InputError(f"--threshold is for a binary classifier or --task multi-label, but this is a {name}.")
    if name == "segmentation":
        least = 0.5 if judging.min_iou is None else judging.min_iou
        return tasks.Segmentation(model, least, ignore_class=judging.ignore_class, **head)
    if judging.tolerance is None:
        raise InputError("--task regression needs --tolerance: the largest error that passes, in the output's units.")
    if reading.from_logits is not None:
        raise InputError("A regression has neither logits nor probabilities. Leave out --from-logits.")
    return tasks.Regression(model, _one_or_all(numbers("--tolerance", judging.tolerance)), output=reading.output)


def target_count(task: Any) -> int | None:
    """How many numbers a label has: None for a class, and 0 if the model does not declare it."""
    if task is None or isinstance(task, Classifier):
        return None
    sides = output_sides(task)
    return math.prod(sides) if sides else 0


def output_sides(task: Any) -> tuple[int, ...]:
    """Of one input's output. Empty unless the model declares one head, of a fixed shape."""
    try:
        (head,) = task.model.outputs
    except (AttributeError, TypeError, ValueError):
        return ()
    return () if None in head.shape[1:] else tuple(head.shape[1:])


def metrics_in_words(metrics: dict[str, tuple[float, float]], second: str) -> list[str]:
    return [f"{name} {clean:.4g} clean and {other:.4g} {second}" for name, (clean, other) in metrics.items()]


def _one_or_all(values: list[float]) -> Any:
    return values[0] if len(values) == 1 else values
