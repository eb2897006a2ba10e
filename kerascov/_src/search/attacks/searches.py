"""Searches that need no gradients: a threat's own variations, Square (Andriushchenko et al.) and random search."""

import abc
import math
from collections.abc import Hashable
from typing import Any

import numpy as np
from keras import ops

from kerascov._src.backend import Tensor
from kerascov._src.core import random, rows
from kerascov._src.core.errors import InputError, whole_number
from kerascov._src.problem.threats.base import FiniteThreat, ThreatModel
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.threats.space import is_image
from kerascov._src.search.attacks import loop
from kerascov._src.search.attacks.base import AttackBatch
from kerascov._src.search.attacks.loop import (
    VARIATION,
    LossAndGradient,
    MethodState,
    Step,
    StepAttack,
    StepContext,
    filled,
)

_HALVINGS = np.array([10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000])
_SHARES = 0.8 / 2.0 ** np.arange(len(_HALVINGS) + 1)


class RandomDraws(StepAttack):
    """Tries random variations that the threat allows. It is the baseline that other attacks should beat.

    Args:
        draws: The most variations to try for each input.

    Example:
        ```python
        kc.attacks.RandomDraws(threat, draws=100)(model, x, y).flipped.mean()
        ```
    """

    backward_passes = 0
    draws_from_threat = True
    traced = ()

    def __init__(self, threat: ThreatModel, draws: int = 100) -> None:
        super().__init__(threat)
        self.draws = whole_number("draws", draws, 2)

    def settings(self, batch: AttackBatch) -> dict[str, Any]:
        return {"draws": self.draws}

    def start(self, context: StepContext) -> tuple[Tensor, MethodState]:
        return self._drawn(context, context.key)

    def step(self, context: StepContext, x: Tensor, seen: LossAndGradient, memory: MethodState) -> Step:
        return Step(*self._drawn(context, context.step_key), context.step + 2 >= context.settings["draws"])

    def _drawn(self, context: StepContext, key: Tensor) -> tuple[Tensor, MethodState]:
        return context.region.draw(context.x0, key), {VARIATION: context.region.variation_drawn(context.x0, key)}


class Exhaustive(StepAttack):
    """Tries every variation of a finite threat in turn. It leaves each input at its first success.

    Example:
        ```python
        kc.attacks.Exhaustive(kc.threats.Occlusion())(model, x, y).flipped.mean()
        ```
    """

    backward_passes = 0
    draws_from_threat = True
    traced = ()
    is_exhaustive = True
    threat_kind = FiniteThreat
    threat: FiniteThreat

    def __init__(self, threat: FiniteThreat) -> None:
        super().__init__(threat)

    def settings(self, batch: AttackBatch) -> dict[str, Any]:
        return {"order": np.array(self.threat.search_order(batch.problem.shape), "int32")}

    def start(self, context: StepContext) -> tuple[Tensor, MethodState]:
        return self._nth(context, context.step)

    def step(self, context: StepContext, x: Tensor, seen: LossAndGradient, memory: MethodState) -> Step:
        following, last = context.step + 1, context.settings["order"].shape[0] - 1
        return Step(*self._nth(context, ops.minimum(following, last)), following >= last)

    def _nth(self, context: StepContext, number: Tensor) -> tuple[Tensor, MethodState]:
        variation = ops.take(context.settings["order"], number)
        return context.region.apply(context.x0, variation), {VARIATION: variation}


def sides(height: int, width: int, norm: str) -> np.ndarray:
    """The side of the window at each stage."""
    side = np.round(np.sqrt(_SHARES * height * width)).astype(int)
    if norm == "l2":
        side = np.maximum(side + 1 - side % 2, 3)
    return np.clip(side, 1, min(height, width))


def bumps(side: int) -> np.ndarray:
    """The L2 pattern: a pyramid above, a pit below, at unit norm."""
    halves = []
    for height in (side // 2, side - side // 2):
        ring = np.maximum(np.abs(np.arange(height) - height // 2)[:, None], np.abs(np.arange(side) - side // 2))
        half = sum((ring <= r) / (r + 1) ** 2 for r in range(side // 2 + 1))
        halves.append(half / np.linalg.norm(half))
    return np.vstack([halves[0], -halves[1]]) / math.sqrt(2)


class _BlackBoxSearch(StepAttack):
    """Keeps a proposal unless it lowers the margin, and so crosses flat steps. Changes are in units of the budget."""

    backward_passes = 0
    compares_outputs = True
    threat_kind = Threat

    def __init__(self, threat: Threat, queries: int = 5000, *, rescale: bool = True, give_up: bool = False) -> None:
        super().__init__(threat)
        self.queries = whole_number("queries", queries, 2)
        self.rescale = bool(rescale)
        self.give_up = bool(give_up)

    def trace_key(self) -> Hashable:
        return self.limits.space.data_format

    @abc.abstractmethod
    def _first(self, context: StepContext) -> Tensor: ...

    @abc.abstractmethod
    def _propose(self, context: StepContext, change: Tensor, stage: Tensor) -> Tensor: ...

    def settings(self, batch: AttackBatch) -> dict[str, Any]:
        queries = max(self.queries // batch.samples, 2)
        return {
            "queries": queries,
            "halvings": _HALVINGS * (queries / 10_000 if self.rescale else 1.0),
            "give_up": self.give_up and loop.can_be_judged(batch),
        }

    def loss_of(self, context: StepContext, outputs: Tensor) -> Tensor:
        return context.margin(outputs)

    def _point(self, context: StepContext, change: Tensor) -> Tensor:
        if self.limits.norm == "l2":
            change = rows.unit(change * ops.sign(context.region.radius))
        return context.region.project(context.x0 + change * context.region.radius, context.x0)

    def start(self, context: StepContext) -> tuple[Tensor, MethodState]:
        x = self._point(context, self._first(context))
        return x, {"top": {"x": x, "loss": filled(context, -math.inf)}, "pace": loop.first_pace(context)}

    def step(self, context: StepContext, x: Tensor, seen: LossAndGradient, memory: MethodState) -> Step:
        top = rows.where(seen.loss >= memory["top"]["loss"], {"x": x, "loss": seen.loss}, memory["top"])
        progress, queries = loop.next_pace(context, memory["pace"], seen.loss), context.settings["queries"]
        hopeless = context.settings["give_up"] & loop.too_slow(context, progress, queries)
        passed = ops.cast(ops.expand_dims(context.step, 1), "float32") > context.settings["halvings"]
        change = context.region.relative(top["x"] - context.x0)
        change = self._propose(context, change, ops.sum(ops.cast(passed, "int32"), axis=1))
        return Step(
            self._point(context, change), {"top": top, "pace": progress}, hopeless | (context.step + 2 >= queries)
        )


class RandomSearch(_BlackBoxSearch):
    """Like `Square`, for data of any shape: it redraws the change on a shrinking random share of the features.

    Args:
        queries: The most forward passes for each input.
        rescale: Fit the shrinking to `queries`, rather than to 10,000.
        give_up: For a classifier, leave an input early if its pace so far would not break it in the queries left.

    Example:
        ```python
        kc.attacks.RandomSearch(threat, queries=200)(model, x, y).flipped.mean()
        ```
    """

    def _first(self, context: StepContext) -> Tensor:
        draw = random.signs if self.limits.norm == "linf" else random.normal
        return draw(context.key, context.x0.shape[1:])

    def _propose(self, context: StepContext, change: Tensor, stage: Tensor) -> Tensor:
        shape, share = change.shape[1:], ops.take(_SHARES.astype("float32"), stage)
        lot = ops.where(context.region.radius > 0, random.uniform(context.step_key, shape), 2.0)
        chosen = lot <= rows.per_row(ops.maximum(share, ops.amin(lot, axis=rows.feature_axes(lot))), lot)
        key = random.fold(context.step_key, 1)
        if self.limits.norm == "linf":
            drawn = random.signs(key, shape)
            # Few features drawn by lot would miss some for long, so every other step then reverses the next in turn.
            free = ops.cast(lot < 2, "int32")
            rank = ops.reshape(ops.cumsum(ops.reshape(free, (-1, math.prod(shape))), axis=1), (-1, *shape))
            count = ops.maximum(rows.total(free), 1)
            its_turn = (rank == rows.per_row(context.step // 2 % count + 1, rank)) & (free > 0)
            in_turn = (context.step % 2 == 1) & (share * ops.cast(count, "float32") <= 3)
            reversed_ = ops.where(its_turn, ops.where(change > 0, -1.0, ops.where(change < 0, 1.0, drawn)), change)
            return rows.where(in_turn, reversed_, ops.where(chosen, drawn, change))
        noise = rows.unit(ops.where(chosen, random.normal(key, shape), 0.0))
        return change + noise * rows.per_row(ops.sqrt(share), noise)


class Square(_BlackBoxSearch):
    """The Square attack (Andriushchenko et al.) on images, which needs no gradients.

    It redraws the change in a shrinking square at a random place, and keeps what brings the model nearer to failing.

    Args:
        queries: The most forward passes for each input.
        rescale: Fit the shrinking to `queries`, rather than to 10,000.
        give_up: For a classifier, leave an input early if its pace so far would not break it in the queries left.

    Example:
        ```python
        kc.attacks.Square(threat, queries=200)(model, x, y).flipped.mean()
        ```
    """

    def check(self, batch: AttackBatch) -> None:
        if not is_image(batch.x0.shape[1:]):
            raise InputError(f"Square needs images, but each input has shape {batch.x0.shape[1:]}. Use RandomSearch.")

    def _channels_first(self, shape: tuple[int, ...]) -> bool:
        stated = self.limits.space.data_format == "channels_first"
        return len(shape) == 3 and (stated or shape[0] <= 3 < shape[2])

    def _to_image(self, x: Tensor) -> Tensor:
        if self._channels_first(tuple(x.shape[1:])):
            return ops.transpose(x, (0, 2, 3, 1))
        return ops.expand_dims(x, 3) if len(x.shape) == 3 else x

    def _from_image(self, image: Tensor, like: Tensor) -> Tensor:
        if self._channels_first(tuple(like.shape[1:])):
            return ops.transpose(image, (0, 3, 1, 2))
        return ops.squeeze(image, 3) if len(like.shape) == 3 else image

    def _first(self, context: StepContext) -> Tensor:
        image = self._to_image(context.x0)
        _, height, width, channels = image.shape
        if self.limits.norm == "linf":
            return self._from_image(ops.zeros_like(image) + random.signs(context.key, (1, width, channels)), context.x0)
        side = min(max(height // 5, 2), width)
        down, across = height // side, width // side
        signs = random.signs(context.key, (down, 1, across, 1, channels))
        tiles = signs * bumps(side).astype("float32")[:, None, :, None]
        tiles = ops.reshape(tiles, (-1, down * side, across * side, channels))
        margins = [(spare // 2, spare - spare // 2) for spare in (0, height % side, width % side, 0)]
        return self._from_image(ops.pad(tiles, margins), context.x0)

    def _propose(self, context: StepContext, change: Tensor, stage: Tensor) -> Tensor:
        image, key = self._to_image(change), context.step_key
        _, height, width, channels = image.shape
        all_sides = sides(height, width, self.limits.norm)
        side = ops.take(all_sides.astype("int32"), stage)
        window, down, across = _window(random.fold(key, 1), side, height, width)
        signs = random.signs(key, (1, 1, channels))
        if self.limits.norm == "linf":
            # A draw that would change nothing is reversed, to spare the query.
            proposal = self._from_image(ops.where(window, signs, image), change)
            moved = rows.largest(context.region.relative(self._point(context, proposal) - context.x0) - change) > 1e-3
            return rows.where(moved, proposal, self._from_image(ops.where(window, -signs, image), change))

        largest = int(all_sides.max())
        patterns = np.stack([np.pad(bumps(s), (0, largest - s)) for s in all_sides]).astype("float32")
        pattern = ops.take(patterns, stage, axis=0)
        pattern = rows.where(random.uniform(random.fold(key, 2)) < 0.5, pattern, ops.transpose(pattern, (0, 2, 1)))
        to_row, to_column = (
            ops.cast(ops.expand_dims(offset, 2) == ops.arange(largest, dtype="int32"), "float32")
            for offset in (down, across)
        )
        placed = ops.expand_dims(to_row @ pattern @ ops.transpose(to_column, (0, 2, 1)), 3)
        donor = _window(random.fold(key, 3), side, height, width)[0]
        inside = ops.where(window, image, 0.0)
        new = signs * placed + inside / ops.sqrt(_energy(inside) + 1e-20)
        unused = ops.maximum(1 - rows.per_row(rows.total(image * image), image), 0.0) / channels
        new = new * ops.sqrt((_energy(ops.where(window | donor, image, 0.0)) + unused) / (_energy(new) + 1e-20))
        return self._from_image(ops.where(window, new, ops.where(donor, 0.0, image)), change)


def _energy(image: Tensor) -> Tensor:
    return ops.sum(image * image, axis=(1, 2), keepdims=True)


def _window(key: Tensor, side: Tensor, height: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """A mask (inputs, height, width, 1), and each row's and column's offset from the window's corner."""
    down, across = (
        ops.arange(size, dtype="int32") - ops.expand_dims(random.integers(random.fold(key, axis), size - side + 1), 1)
        for axis, size in enumerate((height, width))
    )
    in_rows, in_columns = ((offset >= 0) & (offset < ops.expand_dims(side, 1)) for offset in (down, across))
    return ops.reshape(in_rows, (-1, height, 1, 1)) & ops.reshape(in_columns, (-1, 1, width, 1)), down, across
