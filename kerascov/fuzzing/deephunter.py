"""DeepHunter (Xie et al., "A Coverage-Guided Fuzz Testing Framework for Deep Neural Networks")."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kerascov import backend
from kerascov.core.errors import InputError, one_of, real_number, whole_number
from kerascov.coverage import Criterion
from kerascov.fuzzing import transforms
from kerascov.fuzzing.base import Fuzzer
from kerascov.fuzzing.context import FuzzContext, Rows, SeedState, Strategy
from kerascov.fuzzing.feedback import one_criterion
from kerascov.fuzzing.mutation import PRIORITIES, MutationStrategy, Pick
from kerascov.fuzzing.pictures import Pictures
from kerascov.fuzzing.transforms import AFFINE, BLURS, PIXEL
from kerascov.threats.lp import Threat
from kerascov.threats.space import InputSpace

_NAMES = AFFINE + PIXEL
_CONTRAST, _BRIGHTNESS, _BLUR, _NOISE = (_NAMES.index(name) for name in PIXEL)
_ATTEMPTS, _PARENTS_PER_SCHEDULE = 50, 4
_ROUNDING = 1e-5  # a smaller difference is not a changed value


class DeepHunter(Fuzzer):
    """Mutates images with transforms meant to keep their meaning, guided by any coverage criterion.

    A lineage gets at most one affine transform. A pixel transform is valid if, against the (moved) seed,
    fewer than `alpha` of the values changed or none changed by `beta` of the range.

    Args:
        threat: Optional. Mutants are also projected into it.
        criterion, reference, mutants, priority: As for `MutationFuzzer`.
        transforms: Any of "translation", "scale", "shear", "rotation", "contrast", "brightness", "blur"
            and "noise". By default all.
        power_schedule: Share each brood among up to four parents, by how much room each has left to change.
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
        self.transforms = tuple(one_of("Each transform", name, _NAMES) for name in names)
        if not self.transforms:
            raise InputError("transforms is empty. Name at least one, or leave it out for all.")
        self.alpha, self.beta = real_number("alpha", alpha, 0, 1), real_number("beta", beta, 0, 1)
        self.mutants = whole_number("mutants", mutants)
        self.priority = one_of("priority", priority, PRIORITIES)
        self.power_schedule = bool(power_schedule)

    def strategy(self, context: FuzzContext) -> Strategy:
        return _DeepHunterStrategy(context, self)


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
        self._pictures = Pictures(context.space, context.shape, context.name)
        super().__init__(context, fuzzer.criterion, fuzzer._reference, fuzzer.mutants, fuzzer.priority)
        self._fuzzer, self._values = fuzzer, math.prod(context.shape)
        self._kinds = np.array([_NAMES.index(name) for name in fuzzer.transforms])
        self._warp = _compiled("warp", transforms.warp)
        self._shade = _compiled("shade", transforms.shade)
        self._blurs = [_compiled(b, functools.partial(transforms.blur, kind=b[0], size=b[1])) for b in BLURS]

    def root(self, seed: SeedState) -> Rows:
        root = super().root(seed)
        return {
            **root,
            "reference": self._pictures.of(root["x"][None])[0],
            "moved": False,
            "l0": 0,
            "linf": 0.0,
        }

    def parents(self, seed: SeedState, count: int) -> list[Rows]:
        if (self._kinds < len(AFFINE)).all():  # then nothing can follow the first transform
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

    def mutate(self, picks: list[Pick]) -> tuple[np.ndarray, Callable[[int], Rows]]:
        owner = np.repeat(np.arange(len(picks)), [count for _, _, count in picks])
        parents = {name: np.array([p[name] for _, p, _ in picks]) for name in ("x", "reference", "moved", "l0", "linf")}
        originals = self._pictures.of(parents["x"])
        images, maps = originals[owner], np.zeros((len(owner), 2, 3), "float32")
        waiting = np.arange(len(owner))
        for _ in range(_ATTEMPTS):
            source = owner[waiting]
            made, affine, used = self._transform(
                [picks[i][0] for i in source], originals[source], parents["moved"][source]
            )
            l0, linf = change(made, parents["reference"][source])
            few = parents["l0"][source] + l0 < self._fuzzer.alpha * self._values
            slight = np.maximum(parents["linf"][source], linf) < self._fuzzer.beta
            valid = (affine | few | slight) & (change(made, originals[source])[0] > 0)
            images[waiting[valid]], maps[waiting[valid]] = made[valid], used[valid]
            waiting = waiting[~valid]
            if not waiting.size:
                break
        # As a difference, so that values which the transform left alone stay bit for bit.
        x = parents["x"][owner] + (self._pictures.inputs(images) - self._pictures.inputs(originals)[owner])

        def lineage(row: int) -> Rows:
            parent = picks[owner[row]][1]
            if not maps[row].any():
                return {name: parent[name] for name in ("reference", "moved", "l0", "linf")}
            reference = parent["reference"][None]
            l0, linf = change(originals[owner[row]][None], reference)
            return {
                "reference": self._warp(reference, maps[row : row + 1])[0],
                "moved": True,
                "l0": l0[0],
                "linf": linf[0],
            }

        return x, lineage

    def _transform(
        self, active: list[SeedState], images: np.ndarray, moved: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """One random transform of each image: the results, which were affine, and the maps of those."""
        draws = np.array([seed.rng.random(3) for seed in active])
        pixel = self._kinds[self._kinds >= len(AFFINE)]
        kind = self._kinds[(draws[:, 0] * len(self._kinds)).astype(int)]
        kind[moved] = pixel[(draws[moved, 0] * len(pixel)).astype(int)]
        made, affine, amount = np.empty_like(images), kind < len(AFFINE), draws[:, 1]
        maps = transforms.affine_maps(kind, draws[:, 1:]) * affine[:, None, None]
        gain = np.where(kind == _CONTRAST, 0.5 + 0.7 * amount, 1)
        offset = np.zeros_like(images)
        offset[kind == _BRIGHTNESS] = ((2 * amount[kind == _BRIGHTNESS] - 1) * 20 / 255)[:, None, None, None]
        for i in np.flatnonzero(kind == _NOISE):
            offset[i] = transforms.noise(active[i].rng, images[i])
        attack_batches: list[tuple[Any, ...]] = [
            (affine, self._warp, maps),
            (~affine & (kind != _BLUR), self._shade, gain, offset),
        ]
        attack_batches += [
            ((kind == _BLUR) & ((amount * len(BLURS)).astype(int) == i), f) for i, f in enumerate(self._blurs)
        ]
        for chosen, function, *arguments in attack_batches:
            if chosen.any():
                made[chosen] = function(images[chosen], *(argument[chosen] for argument in arguments))
        return made, affine, maps


def _compiled(name: Any, function: Callable[..., Any]) -> Callable[..., np.ndarray]:
    compiled = backend.compile(lambda arrays, _: function(*arrays), key=("transform", name))
    return lambda *arrays: compiled(arrays)
