"""When accuracy is low: which common scaling, or which order of classes, would fit?"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from kerascov._src.core.context import Cost, RunContext
from kerascov._src.core.errors import InputError, Remedy
from kerascov._src.problem import data
from kerascov._src.problem.logits import AS_LOGITS, without_classes
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.space import InputSpace

_INPUTS = 200
_GAIN, _LEAST_GAINED = 0.1, 12  # in accuracy and in inputs, for another reading of the data to count as the right one
_NEAR = 0.3  # of the way from chance to perfect


def check_classifies(problem: Problem) -> None:
    """Without labels, only its final activation or its loss shows that a model is a classifier."""
    loss = str(getattr(problem.model, "loss", None)).lower()
    stated = getattr(problem.spec, "from_logits", True) is not None or getattr(problem.spec, "threshold", None)
    if not problem.classes or stated or problem.inspection.logit_source.source != "output" or "entropy" in loss:
        return
    message = (
        "The model has a linear output and there are no labels, so nothing shows that it classifies. If it does, give "
        f"labels or pass {AS_LOGITS}. {without_classes('', 'Regression')}"
    )
    if math.prod(problem.output_shape[1:]) == 1:
        raise InputError(message)
    problem.doubt(f"Its largest output was taken for its class. {message}")


def explain(
    problem: Problem, rows: data.Batch, predicted: np.ndarray, space: InputSpace, run: RunContext, rest: float
) -> str | None:
    """`rest` is the accuracy outside a weak slice. A reading that only mends that slice is not the right one."""
    x, y = rows.x, rows.y
    if y is None or not problem.classes:
        return None
    accuracy, chance = float(np.mean(predicted == y)), 1 / problem.classes
    floor = chance + _NEAR * (1 - chance)

    def clearly(rows: slice) -> float:
        """What another reading must reach on these rows."""
        gained = float(np.mean(predicted[rows] == y[rows])) + max(_GAIN, _LEAST_GAINED / len(y[rows]))
        return max(gained, floor, min(rest + _GAIN / 2, 0.95))

    if accuracy + _GAIN > 1 or len(y) < 2:
        return None
    text = (
        f"Clean accuracy is {accuracy:.1%}, and chance is {chance:.1%}. The scaling of the inputs or the order of the "
        "classes is probably wrong, so the other figures mean little."
    )
    values, other_inputs = problem.split(data.take(x, slice(min(len(y), _INPUTS))))
    tried = [(0.0, "")]
    for name, scaled in _scalings(values, space) if clearly(slice(_INPUTS)) <= 1 and problem.inputs.chosen else ():
        if run.stopped():
            break
        run.spend(Cost(len(scaled)))
        with contextlib.suppress(InputError):  # the model may be undefined outside its bounds
            tried.append((float(np.mean(problem.predict(problem.join(scaled, other_inputs)) == y[:_INPUTS])), name))
    if (best := max(tried, key=lambda entry: entry[0]))[0] >= clearly(slice(_INPUTS)):
        return f"{text} It is {best[0]:.1%} with {best[1]}."
    # An order is chosen on half of the inputs and scored on the rest, since some order fits any few.
    counts = np.zeros((problem.classes,) * 2)
    np.add.at(counts, (y[::2], predicted[::2]), 1)
    order = linear_sum_assignment(counts, maximize=True)[1]
    if (matched := float(np.mean(order[y[1::2]] == predicted[1::2]))) >= clearly(slice(1, None, 2)):
        moves = [f"{label} as {order[label]}" for label in np.unique(y) if order[label] != label]
        more = ", …" if len(moves) > 12 else ""
        how = Remedy("", " (--classes sets the order)")
        return f"{text} It is {matched:.1%} if label {', '.join(moves[:12])}{more} is read{how}."
    if accuracy >= floor:
        return None
    resized = ""
    if values.ndim > 2:
        resized = f" If the images were resized, try {Remedy('another way', 'another --resize or --fit')}."
    return (
        f"{text} No common scaling or other order fits, so the model may be untrained or meant for other data.{resized}"
    )


def _scalings(values: np.ndarray, space: InputSpace) -> Iterator[tuple[str, np.ndarray]]:
    try:
        images = space.to_images(values)
    except InputError:
        yield (
            f"each column standardised{Remedy('', ' (--mean, --std)')}",
            (values - values.mean(0)) / (values.std(0) + 1e-12),
        )
        return

    def listed(numbers: Any) -> str:
        return ",".join(f"{number:.3f}" for number in numbers)

    own = images.mean(axis=(0, 1, 2)), images.std(axis=(0, 1, 2)) + 1e-6
    mean, std = map(listed, own)
    options: list[tuple[str, str, tuple[Any, ...]]] = [
        ("pixels from 0 to 1", "--scale 1/255, or --scale 1 for data from 0 to 1", ((0, 1),)),
        ("pixels from 0 to 255", "--scale 1, or --scale 255 for data from 0 to 1", ((0, 255),)),
        ("pixels from -1 to 1", "--mean 0.5 --std 0.5", ((0, 1), 0.5, 0.5)),
        ("the data's own mean and deviation", f"--mean {mean} --std {std}", ((0, 1), *own)),
        ("the data's own mean taken off", f"--mean {mean}", ((0, 1), own[0])),
    ]
    if images.shape[3] == 3:
        torch, caffe = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), (103.939, 116.779, 123.68)
        options.append(
            ("ImageNet's statistics", f"--mean {listed(torch[0])} --std {listed(torch[1])}", ((0, 1), *torch))
        )
        flags = f"--scale 1 --bgr --mean {listed(caffe)}, with --scale 255 for data from 0 to 1"
        options.append(("Caffe's preprocessing", flags, ((0, 255), caffe, 1, "bgr")))
    for name, flags, arguments in options:
        scaled = InputSpace(*arguments, data_format=space.data_format).from_images(images)  # type: ignore[misc]
        yield str(Remedy(name, f"{name} ({flags})")), scaled.reshape(values.shape)
    yield "the images inverted", space.from_images(1 - images).reshape(values.shape)
