"""Steered CAGFuzz: mutants are x + Q(z; style) - Q(z) with z = P(x), and the style climbs the model's margin.

The difference cancels the generator's reconstruction error, so a style of zeros gives the seed itself.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
from keras import ops

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.core import losses, rows
from kerascov._src.search.fuzzing.context import FuzzContext, Rows, SeedState, indices
from kerascov._src.search.fuzzing.generated import GeneratorStrategy
from kerascov._src.search.fuzzing.mutation import Mutants

if TYPE_CHECKING:
    from kerascov._src.search.fuzzing.cagfuzz import CAGFuzz

_LONGEST_CLIMB, _RIVALS = 20, 3
_FIRST_RATE, _MOMENTUM = 1.0, 0.85
#: As shares of the budget: how far a step should move the image, and how far it may stray before projection.
_STRIDE, _OVERSHOOT = 0.7, 1.5


class SteeredStrategy(GeneratorStrategy):
    """A round is one step of each seed's climb.

    A climb starts from the style of a parent, which is the seed or a mutant that added coverage, and aims at one wrong
    class. It ends at a failure, since going on would only make the image harder to recognise.
    """

    def __init__(self, context: FuzzContext, fuzzer: "CAGFuzz", reference: Any) -> None:
        super().__init__(context, fuzzer, reference)
        self.least, self.usual = _LONGEST_CLIMB // 2, _LONGEST_CLIMB
        self._step = context.compile(
            self._traced_step, ("steered", self.feedback.key), forward=1, backward=1, models=[fuzzer.aeg]
        )

    def root(self, seed: SeedState) -> Rows:
        return {**super().root(seed), "style": np.zeros(self.fuzzer.aeg.style_size, "float32")}

    def open(self, active: list[SeedState]) -> None:
        super().open(active)
        x0, y = self.context.x0[indices(active)], self.context.y[indices(active)]
        translated = self.generate(self.there, x0, y)
        for seed, z, plain in zip(active, translated, self.generate(self.back, translated, y), strict=True):
            seed.state.update(z=z, plain=plain, rate=np.float32(_FIRST_RATE), time=0, steps=0)

    def advance(self, active: list[SeedState]) -> None:
        context = self.context
        for seed in active:
            if not seed.state["steps"]:
                self._start_climb(seed)
        context.spend(active)
        context.counts["generator"] += len(active)
        carried = ("style", "velocity", "rate", "last")
        own = {name: np.stack([seed.state[name] for seed in active]) for name in (*carried, "z", "plain", "rival")}
        given = context.rows(indices(active)) | own
        seen = self._step(given)

        def lineage(row: int) -> Rows:
            return {"style": own["style"][row].copy(), "time": active[row].state["time"]}

        picks = [(seed, seed.state["parent"], 1) for seed in active]
        mutants = Mutants(seen["x"], lineage, lambda row: "a steered style of the generator")
        wrong = self.take_in(picks, np.arange(len(active)), given | {"x": seen["x"]}, seen["reading"], mutants)
        for row, seed in enumerate(active):
            seed.state.update({name: seen[name][row].copy() for name in carried})
            seed.state["steps"] = 0 if wrong[row] else seed.state["steps"] - 1

    def _start_climb(self, seed: SeedState) -> None:
        state, context = seed.state, self.context
        parent = self.parents(seed, 1)[0]
        ranked = np.argsort(-context.logits[seed.index], kind="stable")
        rivals = ranked[ranked != context.y[seed.index]][:_RIVALS]
        noise = seed.rng.standard_normal(len(parent["style"]), "float32")
        state.update(
            parent={"own": parent["own"], "changes": ""},  # a style acts on the seed, whatever it grew from
            style=parent["style"] + state["rate"] * noise / np.linalg.norm(noise),
            velocity=np.zeros_like(noise),
            last=parent["x"],
            # -1 leaves the choice to the margin, which follows whichever class is nearest.
            rival=np.int32(rivals[state["time"] % len(rivals)] if state["time"] else -1),
            steps=_LONGEST_CLIMB,
            time=state["time"] + 1,
        )

    def _traced_step(self, given: Rows, shared: Rows) -> Rows:
        """The candidate "x" of the given style, the model's "reading" of it, and the state of the next step."""
        context, x0, y = self.context, given["x0"], given["y"]
        region = context.ball(given, shared)

        def lead_of_rival(style: Tensor) -> tuple[Tensor, Rows]:
            made = ops.reshape(self.fuzzer.aeg.translate_back(given["z"], y, style), (-1, *context.shape))
            free = region.clip(x0 + made - given["plain"], x0)
            inside = region.project(free, x0)
            valid = ops.stop_gradient(region.snap(ops.stop_gradient(inside), x0))
            # Exactly `valid` in value, with the gradient of the point before rounding.
            reading = self.feedback.read(valid + (inside - ops.stop_gradient(inside)), given)
            logits, rival = reading["logits"], given["rival"]
            aimed = losses.pick(logits, rival) - losses.pick(logits, y)
            lead = ops.where(rival < 0, losses.soft_margin(logits, y), aimed)
            return context.problem.loss_scale * lead, {"x": valid, "reading": reading, "free": free, "inside": inside}

        _, seen, gradient = backend.value_and_grad(lead_of_rival, given["style"])
        free, inside = seen.pop("free"), seen.pop("inside")
        # A style has no unit, so the rate is tuned until a step moves the image by a set share of the budget.
        stride = _STRIDE * rows.length(region.ascent(ops.ones_like(x0)))
        moved = rows.length(free - given["last"])
        rate = ops.minimum(given["rate"] * ops.clip(ops.sqrt(stride / (moved + 1e-12)), 0.5, 2.0), 10.0)
        velocity = _MOMENTUM * given["velocity"] + rows.unit(gradient)
        # Keep the style near the threat's edge, or later steps would shrink beside it.
        shrink = ops.minimum(_OVERSHOOT * rows.length(inside - x0) / (rows.length(free - x0) + 1e-12), 1.0)
        style = given["style"] * shrink[:, None] + rate[:, None] * rows.unit(velocity)
        last = x0 + (free - x0) * rows.per_row(shrink, x0)
        return {**seen, "style": style, "velocity": velocity, "rate": rate, "last": last}
