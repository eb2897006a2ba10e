"""DeepHunter (Xie et al., "A Coverage-Guided Fuzz Testing Framework for Deep Neural Networks").

A transform's parameters are drawn on the host from the seed's own generator, so that batches change nothing.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kerascov._src import backend
from kerascov._src.core.errors import InputError, one_of, real_number, whole_number
from kerascov._src.measure.coverage.criterion import Criterion
from kerascov._src.problem.threats.images import MOVING, Corruptions
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.problem.transforms import corruptions, spatial
from kerascov._src.search.fuzzing.base import Fuzzer
from kerascov._src.search.fuzzing.context import FuzzContext, Rows, SeedState, Strategy
from kerascov._src.search.fuzzing.feedback import one_criterion
from kerascov._src.search.fuzzing.findings import Findings, Pictures
from kerascov._src.search.fuzzing.mutation import PRIORITIES, Mutants, MutationStrategy, Pick

AFFINE = ("translation", "scale", "shear", "rotation")
PIXEL = ("contrast", "brightness", "blur", "noise")
BLURS = tuple((kind, size) for kind in ("box", "gaussian", "median") for size in (3, 5))
#: Those of the first four blurs. OpenCV's Gaussian kernels of these sizes are the binomial ones.
KERNELS = [np.outer(taps, taps) / sum(taps) ** 2 for taps in ([1] * 3, [1] * 5, [1, 2, 1], [1, 4, 6, 4, 1])]
_NAMES = AFFINE + PIXEL
_KINDS = _NAMES + tuple(name for name in Corruptions.NAMES if name not in _NAMES)
_FEW_FAILING = 0.1
_CONTRAST, _BRIGHTNESS, _BLUR, _NOISE = (_KINDS.index(name) for name in PIXEL)
_ATTEMPTS, _PARENTS_PER_SCHEDULE = 50, 4
_ROUNDING = 1e-5  # a smaller difference is not a changed value


def affine_maps(kind: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """(n, 2, 3) maps from output (row, column) to source, about the centre.

    Args:
        kind: Indices into `AFFINE`.
        uniform: (n, 2) draws from [0, 1).
    """
    maps = np.tile(np.eye(2, 3), (len(kind), 1, 1))
    signed = 2 * uniform[:, 0] - 1
    moved, scaled, sheared, turned = (kind == i for i in range(len(AFFINE)))
    maps[moved, :, 2] = np.floor(7 * uniform[moved]) - 3
    maps[scaled] /= (0.7 + 0.4 * uniform[scaled, 0])[:, None, None]
    maps[sheared, 1, 0] = 0.3 * signed[sheared]
    angle = np.radians(30) * signed[turned]
    maps[turned, 0, 0] = maps[turned, 1, 1] = np.cos(angle)
    maps[turned, 0, 1], maps[turned, 1, 0] = np.sin(angle), -np.sin(angle)
    return maps.astype("float32")


def _contrast_gain(uniform: np.ndarray) -> np.ndarray:
    return 0.5 + 0.7 * uniform


def _brightness_offset(uniform: np.ndarray) -> np.ndarray:
    return (2 * uniform - 1) * 20 / 255


def _one_of_many(uniform: np.ndarray, count: int) -> np.ndarray:
    return (uniform * count).astype("int32")


def _noise_offsets(rng: np.random.Generator, image: np.ndarray) -> np.ndarray:
    """An offset for each value: Gaussian noise, salt and pepper, or up to nine values drawn anew."""
    kind = rng.integers(3)
    if kind == 0:
        return 0.03 * rng.standard_normal(image.shape, dtype="float32")
    added = np.zeros(image.shape, "float32")
    if kind == 1:
        where = rng.integers(image.size, size=max(1, round(0.004 * image.size)))
        added.flat[where] = 2 * rng.integers(2, size=len(where)) - 1
    else:
        where = rng.integers(image.size, size=rng.integers(1, 10))
        added.flat[where] = rng.random(len(where)) - image.flat[where]
    return added


def _in_words(name: str, uniform: np.ndarray, matrix: np.ndarray) -> str:
    """One transform in words, from its draw and its affine map. Any other name is a corruption's."""
    blur, size = BLURS[int(_one_of_many(uniform, len(BLURS)))]
    amount = {
        "translation": lambda: f"right {0 - matrix[1, 2]:g}, down {0 - matrix[0, 2]:g}",
        "scale": lambda: f"×{1 / matrix[0, 0]:.3f}",
        "shear": lambda: f"{matrix[1, 0]:.3f}",
        "rotation": lambda: f"{np.degrees(np.arcsin(matrix[0, 1])):.1f}°",
        "contrast": lambda: f"×{_contrast_gain(uniform):.3f}",
        "brightness": lambda: f"{_brightness_offset(uniform):+.3f}",
        "blur": lambda: f"{blur} {size}×{size}",
        "noise": lambda: "",
    }.get(name, lambda: 1 + _one_of_many(uniform, 5))
    return f"{name} {amount()}".strip()


class DeepHunter(Fuzzer):
    """DeepHunter (Xie et al.): mutates images with transforms meant to keep their meaning, guided by coverage.

    A chain of mutants gets at most one affine transform. A pixel transform is valid if, against the (moved) seed, few
    values changed or none changed by much. That rule forbids changes as ordinary as darkening, so finding little says
    little: name corruptions in `transforms`, or use `kc.sweep`.

    Args:
        threat: Optional. Mutants are also projected into it.
        transforms: Any of "translation", "scale", "shear", "rotation", "contrast", "brightness", "blur" and "noise",
            which are the default. The other names of `kc.threats.Corruptions`, such as "darkness", act like an affine
            transform: a chain gets one at most, and the validity rule does not apply to it.
        alpha: A pixel transform is valid if less than this share of the values changed.
        beta: It is also valid if no value changed by this share of the range.
        power_schedule: Share those mutants among up to four parents, by how much room each has left to change.

    Example:
        ```python
        findings = kc.fuzzing.DeepHunter(transforms=["rotation", "contrast"])(model, x, y, budget=500)
        print(findings.changes[:3])
        ```
    """

    def __init__(
        self,
        threat: Threat | None = None,
        *,
        criterion: str | Criterion = "nc",
        reference: Any = None,
        transforms: tuple[str, ...] | list[str] = _NAMES,
        alpha: float = 0.02,
        beta: float = 0.2,
        mutants: int = 20,
        priority: str = "fresh",
        power_schedule: bool = False,
        space: InputSpace | None = None,
    ) -> None:
        super().__init__(threat, space=space)
        self.criterion, self._reference = one_criterion(criterion, reference), reference
        names = [transforms] if isinstance(transforms, str) else transforms
        self.transforms = tuple(one_of("Each transform", name, _KINDS) for name in names)
        if not self.transforms:
            raise InputError("transforms is empty. Name at least one, or leave it out for the usual eight.")
        self.alpha, self.beta = real_number("alpha", alpha, 0, 1), real_number("beta", beta, 0, 1)
        self.mutants = whole_number("mutants", mutants)
        self.priority = one_of("priority", priority, PRIORITIES)
        self.power_schedule = bool(power_schedule)

    def strategy(self, context: FuzzContext) -> Strategy:
        return _DeepHunterStrategy(context, self)

    def doubts(self, findings: Findings) -> list[str]:
        failing, fuzzed = findings.seeds["failing"], findings.seeds["fuzzed"]
        if failing >= _FEW_FAILING * fuzzed or not set(self.transforms) & set(PIXEL):
            return []
        return [
            f"DeepHunter broke {failing} of {fuzzed} seeds, which is no all-clear. Its validity rule keeps changes of "
            f"contrast, brightness, blur and noise under {self.beta:.0%} of the range, and real darkness or blur goes "
            "beyond that. Measure those with kc.sweep(model, x, y, kc.threats.Corruptions()) or kerascov sweep."
        ]


def power_schedule(distances: np.ndarray, room: float, mutants: int) -> np.ndarray:
    """Mutants for each parent, from its L1 distance to its reference."""
    potential = np.maximum(room - distances, 0)
    shares = potential / potential.sum() if potential.any() else np.full(len(distances), 1 / len(distances))
    return np.ceil(mutants * shares - 1e-9).astype(int)


def change(images: np.ndarray, references: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(L0, L∞) per image."""
    difference = np.abs(images - references).reshape(len(images), -1)
    return np.count_nonzero(difference > _ROUNDING, axis=1), difference.max(axis=1)


class _DeepHunterStrategy(MutationStrategy):
    """Beside its input, a queue entry has its lineage: the `reference` image, whether it has been `moved`,
    and the `l0` and `linf` that it had reached before moving."""

    def __init__(self, context: FuzzContext, fuzzer: DeepHunter) -> None:
        if moving := [name for name in fuzzer.transforms if name in (*AFFINE, *MOVING)]:
            context.problem.check_labels_stay(f"DeepHunter's {', '.join(moving)}", f"Pass transforms={PIXEL}.")
        self._pictures = Pictures(context.space, context.shape, context.name)
        super().__init__(context, fuzzer.criterion, fuzzer._reference, fuzzer.mutants, fuzzer.priority)
        self._fuzzer, self._values = fuzzer, math.prod(context.shape)
        self._kinds = np.array([_KINDS.index(name) for name in fuzzer.transforms])
        self._pixel_kinds = self._kinds[(self._kinds >= len(AFFINE)) & (self._kinds < len(_NAMES))]
        self._warp = _compiled("warp", spatial.warp)
        self._shade = _compiled("shade", corruptions.shade)
        self._convolve = _compiled("convolve", lambda images, chosen: spatial.convolve(images, KERNELS, chosen))
        self._medians = {
            at: _compiled(("median", size), functools.partial(spatial.median, size=size))
            for at, (kind, size) in enumerate(BLURS)
            if kind == "median"
        }
        self._corruptions = {}
        for kind in self._kinds[self._kinds >= len(_NAMES)].tolist():
            threat = Corruptions(_KINDS[kind])
            threat.check_shape(self._pictures.shape)
            self._corruptions[kind] = _compiled(_KINDS[kind], threat.apply)

    def root(self, seed: SeedState) -> Rows:
        root = super().root(seed)
        return root | {"reference": self._pictures.of(root["x"][None])[0], "moved": False, "l0": 0, "linf": 0.0}

    def parents(self, seed: SeedState, count: int) -> list[Rows]:
        if not self._pixel_kinds.size:  # then nothing can follow the first transform
            return seed.state["queue"][:1]
        return super().parents(seed, count)

    def pick(self, seed: SeedState) -> list[Pick]:
        if not self._fuzzer.power_schedule:
            return super().pick(seed)
        parents = self.parents(seed, _PARENTS_PER_SCHEDULE)
        distances = [np.abs(self._pictures.of(p["x"][None])[0] - p["reference"]).sum() for p in parents]
        counts = power_schedule(np.array(distances), self._fuzzer.beta * self._values, self.brood)
        counts = np.diff(np.minimum(counts.cumsum(), seed.left), prepend=0).tolist()
        return [(seed, parent, count) for parent, count in zip(parents, counts, strict=True) if count]

    def mutate(self, picks: list[Pick]) -> Mutants:
        owner = np.repeat(np.arange(len(picks)), [count for _, _, count in picks])
        parents = {name: np.array([p[name] for _, p, _ in picks]) for name in ("x", "reference", "moved", "l0", "linf")}
        originals = self._pictures.of(parents["x"])
        images, maps = originals[owner], np.zeros((len(owner), 2, 3), "float32")
        waiting, kinds, amounts = np.arange(len(owner)), np.zeros(len(owner), int), np.zeros(len(owner))
        for _ in range(_ATTEMPTS):
            source = owner[waiting]
            seeds = [picks[i][0] for i in source]
            made, kind, amount, used = self._transform(seeds, originals[source], parents["moved"][source])
            l0, linf = change(made, parents["reference"][source])
            few = parents["l0"][source] + l0 < self._fuzzer.alpha * self._values
            slight = np.maximum(parents["linf"][source], linf) < self._fuzzer.beta
            valid = (~np.isin(kind, self._pixel_kinds) | few | slight) & (change(made, originals[source])[0] > 0)
            for kept, drawn in ((images, made), (maps, used), (kinds, kind), (amounts, amount)):
                kept[waiting[valid]] = drawn[valid]
            waiting = waiting[~valid]
            if not waiting.size:
                break
        # As a difference, so that values which the transform left alone stay bit for bit.
        x = parents["x"][owner] + (self._pictures.inputs(images) - self._pictures.inputs(originals)[owner])

        def lineage(row: int) -> Rows:
            parent = picks[owner[row]][1]
            corrupted = kinds[row] >= len(_NAMES)
            if not (corrupted or maps[row].any()):
                return {name: parent[name] for name in ("reference", "moved", "l0", "linf")}
            reference = parent["reference"][None]
            l0, linf = change(originals[owner[row]][None], reference)
            reference = images[row].copy() if corrupted else self._warp(reference, maps[row : row + 1])[0]
            return {"reference": reference, "moved": True, "l0": l0[0], "linf": linf[0]}

        def in_words(row: int) -> str:
            if row in waiting:
                return "no change"
            limited = " (kept within the threat)" if self.context.limited else ""
            return _in_words(_KINDS[kinds[row]], amounts[row], maps[row]) + limited

        return Mutants(x, lineage, in_words)

    def _transform(
        self, active: list[SeedState], images: np.ndarray, moved: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """One random transform of each image: the results, their kinds, the draws that sized them, and affine maps."""
        uniform, pixel = np.array([seed.rng.random(3) for seed in active]), self._pixel_kinds
        kind = self._kinds[_one_of_many(uniform[:, 0], len(self._kinds))]
        kind[moved] = pixel[_one_of_many(uniform[moved, 0], len(pixel))]
        made, affine, amount = np.empty_like(images), kind < len(AFFINE), uniform[:, 1]
        maps = affine_maps(kind, uniform[:, 1:]) * affine[:, None, None]
        gain = np.where(kind == _CONTRAST, _contrast_gain(amount), 1)[:, None, None, None]
        offset = np.zeros_like(images)
        offset[kind == _BRIGHTNESS] = _brightness_offset(amount[kind == _BRIGHTNESS])[:, None, None, None]
        for i in np.flatnonzero(kind == _NOISE):
            offset[i] = _noise_offsets(active[i].rng, images[i])
        blur = _one_of_many(amount, len(BLURS))
        groups: list[tuple[Any, ...]] = [
            (affine, self._warp, maps),
            (np.isin(kind, (_CONTRAST, _BRIGHTNESS, _NOISE)), self._shade, gain, offset),
            ((kind == _BLUR) & (blur < len(KERNELS)), self._convolve, blur),
            *(((kind == _BLUR) & (blur == at), median) for at, median in self._medians.items()),
            *((kind == own, corrupt, _one_of_many(amount, 5)) for own, corrupt in self._corruptions.items()),
        ]
        for chosen, function, *arguments in groups:
            if chosen.any():
                made[chosen] = function(images[chosen], *(argument[chosen] for argument in arguments))
        return made, kind, amount, maps


def _compiled(name: Any, function: Callable[..., Any]) -> Callable[..., np.ndarray]:
    compiled = backend.compile(lambda arrays, _: function(*arrays), key=("transform", name))
    return lambda *arrays: compiled(list(map(backend.narrowed, arrays)))
