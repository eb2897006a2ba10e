"""How strong and how visible adversarial examples are (Ling et al., DeepSec)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from kerascov._src.core.errors import InputError, one_of, real_number, warn, whole_number
from kerascov._src.core.results import Result
from kerascov._src.measure.metrics import perception
from kerascov._src.measure.metrics.table import Figures, mean, outcome
from kerascov._src.measure.selection.scores import clean_forms, seeds_of
from kerascov._src.problem import data
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.threats.space import InputSpace, array_bounds

_MEANS = ("acac", "actc", "nte", "ald_0", "ald_2", "ald_inf", "l0", "l2", "linf", "ass", "psd", "rgb", "ric")
_NO_SUCCESS = "0 examples succeed, so the means over successes are NaN."


@dataclass(frozen=True, eq=False, repr=False)
class AttackMetrics(Figures):
    """How strong and how visible adversarial examples are, by the metrics of DeepSec (Ling et al.).

    From `acac` to `ric` they are means over the successes. δ is the change, and distances take the bounds as 0 to 1.

    Attributes:
        mr: The share of successes among all inputs.
        mr_of_correct: The share of successes among the inputs that were right when clean.
        acac: The probability of the predicted class.
        actc: The probability of the true class.
        nte: The gap between the two largest probabilities.
        ald_0: ‖δ‖ / ‖x0‖ in L0.
        ald_2: The same in L2.
        ald_inf: The same in L∞.
        l0: The share of the features that changed.
        l2: The Euclidean length of δ.
        linf: The largest change of one feature.
        ass: Structural similarity (SSIM) to the clean image.
        psd: Perturbation sensitivity distance, in which a change weighs more where the image is smooth.
        rgb: The share that still succeeds after Gaussian blur.
        ric: The share that still succeeds after JPEG compression.
        cc: Seconds of generation per input, compilation included; NaN for ready-made examples without `seconds`.
        successes: How many examples succeed.
        notes: Why any figure is NaN, or rests on fewer inputs.
    """

    mr: float
    mr_of_correct: float
    acac: float
    actc: float
    nte: float
    ald_0: float
    ald_2: float
    ald_inf: float
    l0: float
    l2: float
    linf: float
    ass: float
    psd: float
    rgb: float
    ric: float
    cc: float
    inputs: int
    successes: int
    threat: Threat | None
    notes: tuple[str, ...]


def attack(
    model: Any,
    x: Any,
    y: Any = None,
    x0: Any = None,
    *,
    target: Any = None,
    space: InputSpace | None = None,
    seconds: float | None = None,
    psd: str = "inverse",
    blur_radius: float = 0.5,
    jpeg_quality: int = 90,
    batch_size: int | None = None,
) -> AttackMetrics:
    """Measure how strong and how visible adversarial examples are.

    Args:
        x: The result of an attack, a fuzzer or `kc.evaluate`; or the examples as arrays.
        x0: For arrays, the clean form of each example.
        target: The class aimed at, or one per input.
        space: The `kc.InputSpace` of the inputs. By default the result's, or values from 0 to 1.
        seconds: The time that making ready-made examples took.
        psd: "inverse" weighs a change by 1 / σ of its neighbourhood, as in the paper; "deepsec" by 1 − σ, as in its
            code.
        blur_radius: That of the Gaussian blur behind the figure `rgb`.
        jpeg_quality: That of the compression behind the figure `ric`.

    Returns:
        An `AttackMetrics`.

    Example:
        ```python
        found = kc.attacks.PGD(threat)(model, x, y)
        print(kc.metrics.attack(model, found).to_frame())
        ```
    """
    threat, weighting = getattr(x, "threat", None), one_of("psd", psd, ("inverse", "deepsec"))
    radius, quality = real_number("blur_radius", blur_radius, 0), whole_number("jpeg_quality", jpeg_quality)
    found: Any = x
    if isinstance(x, Result):
        x, y, x0, target = found.x, found.y, found.x0, getattr(found, "target", target)
        space = space or getattr(threat or found, "space", None)
        if seconds is None and hasattr(found, "stop_reason"):  # the cost of a selection is not that of its cases
            seconds = found.cost.seconds
    if x0 is None or data.is_stream(x):
        raise InputError("Pass the result of an attack, or arrays: the examples x, their labels y and clean forms x0.")
    space = space or InputSpace()
    problem = Problem(model, x, y, Threat(0, space=space), classes_for="The attack metrics", batch_size=batch_size)
    clean = clean_forms(problem, x0)
    targets = None if target is None else np.full(data.count(clean), target) if np.ndim(target) == 0 else target
    flags, parts = [], []
    notes: set[str] = set()
    for chunk in problem.source.chunks():
        seeds = seeds_of(problem, chunk, clean)
        (values, other_inputs), originals = problem.split(chunk.x), problem.split(seeds.x)[0]
        before, (p, after) = problem.predict(seeds.x), outcome(problem, chunk.x, chunk.indices)
        labels = before if seeds.y is None else seeds.y
        goal = (
            labels if targets is None else problem.objective.labels(np.asarray(targets)[chunk.indices], chunk.indices)
        )
        success = (after == goal) ^ (targets is None)
        flags.append((success, before == labels))
        if not success.any():
            continue
        values, other_inputs, originals, p, after, labels, goal = data.take(
            (values, other_inputs, originals, p, after, labels, goal), success
        )
        ranked, rows = np.sort(p, axis=1), np.arange(len(p))
        figures = {"acac": p[rows, after], "actc": p[rows, labels], "nte": ranked[:, -1] - ranked[:, -2]}
        figures |= _distances(space, originals, values)
        for name, figure in _on_images(space, originals, values, weighting, radius, quality, notes).items():
            if name in ("rgb", "ric"):
                handled = problem.join(space.from_images(figure).reshape(values.shape), other_inputs)
                figure = (problem.predict(handled) == goal) ^ (targets is None)
            figures[name] = figure
        parts.append(figures)

    success, correct = data.concatenate(flags)
    if getattr(found, "inputs", len(success)) > len(success):  # the evaluation of a dataset
        notes.add(f"The means rest on the first {len(success):,} failures, which are all that the evaluation kept.")
        correct, standing = found.correct, int(found.robust.sum()) + found.undecided
        success = ~correct | (np.cumsum(correct) > standing)  # only their number matters
    if not parts:
        notes.add(_NO_SUCCESS)
        warn(_NO_SUCCESS)
    columns = {name: np.concatenate([part.get(name, []) for part in parts] or [[]]) for name in _MEANS}
    if blank := int(np.isnan(columns["ald_2"]).sum()):
        notes.add(f"ALD leaves out {blank} examples whose clean form is all zero.")
    return AttackMetrics(
        mr=mean(success),
        mr_of_correct=mean(success[correct]),
        **{name: mean(column[~np.isnan(column)]) for name, column in columns.items()},
        cc=math.nan if seconds is None else real_number("seconds", seconds, 0) / len(success),
        inputs=len(success),
        successes=int(success.sum()),
        threat=threat,
        notes=tuple(sorted(notes)),
    )


def _distances(space: InputSpace, clean: np.ndarray, changed: np.ndarray) -> dict[str, np.ndarray]:
    low, high = array_bounds(space, clean.shape[1:])
    boxed = np.isfinite(high - low) & (high > low)
    low, width = np.where(boxed, low, 0), np.where(boxed, high - low, 1)
    x0, delta = (np.abs(v / width).reshape(len(clean), -1) for v in (clean - low, changed.astype(float) - clean))
    norms = {
        "0": lambda v: (v > 1e-6).mean(axis=1),
        "2": lambda v: np.linalg.norm(v, axis=1),
        "inf": lambda v: v.max(axis=1),
    }
    blank, figures = (x0 <= 1e-6).all(axis=1), {}
    for name, norm in norms.items():
        figures[f"l{name}"] = norm(delta)
        figures[f"ald_{name}"] = norm(delta) / np.where(blank, np.nan, norm(x0))
    return figures


def _on_images(
    space: InputSpace,
    clean: np.ndarray,
    changed: np.ndarray,
    weighting: str,
    radius: float,
    quality: int,
    notes: set[str],
) -> dict[str, np.ndarray]:
    """ASS and PSD, and for RGB and RIC the handled images, as far as the data allows."""
    try:
        clean, changed = space.to_images(clean), space.to_images(changed)
    except InputError as error:
        notes.add(f"ASS, PSD, RGB and RIC are NaN. {error}")
        return {}
    figures = {"psd": perception.sensitivity_distance(clean, changed, weighting)}
    if min(clean.shape[1:3]) >= perception.SSIM_WINDOW:
        figures["ass"] = perception.ssim(clean, changed)
    else:
        notes.add(f"ASS is NaN: it needs images of at least 7×7, and these are {clean.shape[1:3]}.")
    if clean.shape[3] in (1, 3):
        figures |= {
            "rgb": perception.blurred(changed, radius),
            "ric": perception.compressed(changed, quality),
        }
    else:
        notes.add(f"RGB and RIC are NaN: they need 1 or 3 channels, and these images have {clean.shape[3]}.")
    return figures
