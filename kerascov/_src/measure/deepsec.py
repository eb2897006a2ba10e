"""DeepSec's metrics (Ling et al.): how strong and visible attacks are, and the side effects of a defence."""

import dataclasses
import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageFilter
from scipy import ndimage, special

from kerascov._src.core.errors import First, InputError, one_of, real_number, warn, whole_number
from kerascov._src.core.results import Result
from kerascov._src.measure.scores import clean_forms, seeds_of
from kerascov._src.problem import data
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.threats.space import InputSpace, array_bounds

SSIM_WINDOW = 7
_MEANS = ("acac", "actc", "nte", "ald_0", "ald_2", "ald_inf", "l0", "l2", "linf", "ass", "psd", "rgb", "ric")


class Figures(Result):
    """Figures as attributes, by key, or as a frame."""

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name.lower()]

    def to_frame(self) -> Any:
        import pandas as pd

        names = [field.name for field in dataclasses.fields(self) if field.type is float]  # type: ignore[arg-type]
        return pd.DataFrame({"value": [getattr(self, name) for name in names]}, index=names)


def mean(values: Any) -> float:
    return float(np.mean(values, dtype=np.float64)) if len(values) else math.nan


def outcome(problem: Problem, x: Any, first: First = 0) -> tuple[np.ndarray, np.ndarray]:
    """(float64 probabilities, predicted classes)."""
    logits = problem.predict_logits(x, first)
    return special.softmax(logits.astype(np.float64), axis=1), problem.objective.decision(logits).argmax(axis=1)


def ssim(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    a, b, edge = a.astype(np.float64), b.astype(np.float64), SSIM_WINDOW // 2

    def local(images: np.ndarray) -> np.ndarray:
        return ndimage.uniform_filter(images, (1, SSIM_WINDOW, SSIM_WINDOW, 1))[:, edge:-edge, edge:-edge]

    mean_a, mean_b, unbiased = local(a), local(b), SSIM_WINDOW**2 / (SSIM_WINDOW**2 - 1)
    variances = unbiased * (local(a * a + b * b) - mean_a**2 - mean_b**2)
    covariance = unbiased * (local(a * b) - mean_a * mean_b)
    luminance = (2 * mean_a * mean_b + 0.01**2) / (mean_a**2 + mean_b**2 + 0.01**2)
    return (luminance * (2 * covariance + 0.03**2) / (variances + 0.03**2)).mean(axis=(1, 2, 3))


def sensitivity_distance(clean: np.ndarray, changed: np.ndarray, weighting: str) -> np.ndarray:
    """PSD: a change counts for more where the clean image is flat."""
    clean = clean.astype(np.float64)
    mean, square = (ndimage.uniform_filter(v, (1, 3, 3, 1), mode="mirror") for v in (clean, clean * clean))
    deviation = np.sqrt(np.maximum(square - mean * mean, 0))
    weight = 1 - deviation if weighting == "deepsec" else 1 / np.maximum(deviation, 1 / 255)
    return (np.abs(changed - clean) * weight).sum(axis=(1, 2, 3))


def _through_pillow(images: np.ndarray, change: Callable[[Image.Image], Image.Image]) -> np.ndarray:
    pixels = np.round(np.clip(images, 0, 1) * 255).astype(np.uint8)
    changed = [np.asarray(change(Image.fromarray(p[..., 0] if p.shape[2] == 1 else p))) for p in pixels]
    return np.reshape(changed, images.shape) / np.float32(255)


def _compressed(image: Image.Image, quality: int) -> Image.Image:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return Image.open(file)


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
    handlings = {
        "rgb": lambda image: image.filter(ImageFilter.GaussianBlur(radius)),
        "ric": lambda image: _compressed(image, quality),
    }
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
    targets = None if target is None else np.asarray(target if np.ndim(target) else np.full(data.count(clean), target))
    flags, parts = [], []
    notes: set[str] = set()
    for chunk in problem.source.chunks():
        seeds = seeds_of(problem, chunk, clean)
        (values, other_inputs), originals = problem.split(chunk.x), problem.split(seeds.x)[0]
        before, (p, after) = problem.predict(seeds.x), outcome(problem, chunk.x, chunk.indices)
        labels = before if seeds.y is None else seeds.y
        goal = labels if targets is None else problem.objective.labels(targets[chunk.indices], chunk.indices)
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
        for name, figure in _on_images(space, originals, values, weighting, handlings, notes).items():
            if name in handlings:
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
        notes.add("0 examples succeed, so the means over successes are NaN.")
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
    handlings: dict[str, Any],
    notes: set[str],
) -> dict[str, np.ndarray]:
    """ASS and PSD, and for RGB and RIC the handled images, as far as the data allows."""
    try:
        clean, changed = space.to_images(clean), space.to_images(changed)
    except InputError as error:
        notes.add(f"ASS, PSD, RGB and RIC are NaN. {error}")
        return {}
    figures = {"psd": sensitivity_distance(clean, changed, weighting)}
    if min(clean.shape[1:3]) >= SSIM_WINDOW:
        figures["ass"] = ssim(clean, changed)
    else:
        notes.add(f"ASS is NaN: it needs images of at least 7×7, and these are {clean.shape[1:3]}.")
    if clean.shape[3] in (1, 3):
        figures |= {name: _through_pillow(changed, change) for name, change in handlings.items()}
    else:
        notes.add(f"RGB and RIC are NaN: they need 1 or 3 channels, and these images have {clean.shape[3]}.")
    return figures


@dataclass(frozen=True, eq=False, repr=False)
class DefenceMetrics(Figures):
    """What a defence did to clean inputs, by the metrics of DeepSec (Ling et al.). They do not measure robustness.

    Attributes:
        cav: The change in accuracy, which is `crr - csr`.
        crr: The share of inputs that the defence made right.
        csr: The share that it made wrong.
        ccv: The mean absolute change in the true class's probability, over inputs that both get right.
        cos: The mean Jensen-Shannon divergence of the outputs, over the same inputs.
        both_correct: How many inputs both models get right.
    """

    cav: float
    crr: float
    csr: float
    ccv: float
    cos: float
    inputs: int
    both_correct: int


def defence(original: Any, defended: Any, x: Any, y: Any = None, *, batch_size: int | None = None) -> DefenceMetrics:
    """Compare a model with its defended version on clean, labelled inputs.

    Args:
        original: The classifier before hardening.
        defended: The classifier after it, with the same classes.

    Returns:
        A `DefenceMetrics`.

    Example:
        ```python
        kc.metrics.defence(model, other_model, x, y).cav
        ```
    """
    before = Problem(original, x, y, classes_for="defence", batch_size=batch_size)
    after = Problem(defended, before.sample, classes_for="defence", batch_size=batch_size)
    if before.source.first.y is None:
        raise InputError("The defence metrics need labels. Pass y, or a dataset of (x, y).")
    if before.classes != after.classes:
        raise InputError(f"The models have {before.classes} and {after.classes} classes; they must have the same.")
    parts = []
    for chunk in before.chunks():
        labels, ((p, old), (q, new)) = chunk.y, (outcome(one, chunk.x, chunk.indices) for one in (before, after))
        divergence = (special.rel_entr(p, (p + q) / 2) + special.rel_entr(q, (p + q) / 2)).sum(axis=1) / 2
        parts.append((old == labels, new == labels, np.abs(p - q)[np.arange(len(p)), labels], divergence))
    was, now, change, divergence = data.concatenate(parts)
    both = was & now
    if not both.any():
        warn("0 inputs are classified correctly by both models, so CCV and COS are NaN.")
    crr, csr = mean(~was & now), mean(was & ~now)
    return DefenceMetrics(crr - csr, crr, csr, mean(change[both]), mean(divergence[both]), len(was), int(both.sum()))
