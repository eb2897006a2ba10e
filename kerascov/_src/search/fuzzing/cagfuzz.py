"""CAGFuzz (Zhang, Ren, Dai and Dong, "Coverage-Guided Adversarial Generative Fuzzing Testing").

Steered mutants are x + Q(z; style) - Q(z) with z = P(x), and the style climbs the model's margin. The difference
cancels the generator's reconstruction error, so a style of zeros gives the seed itself.
"""

from typing import Any

import numpy as np
from keras import ops

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.core import losses, rows
from kerascov._src.core.errors import InputError, one_of, real_number, whole_number
from kerascov._src.measure.coverage.criteria import NC
from kerascov._src.measure.coverage.criterion import Criterion
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.threats.space import array_bounds
from kerascov._src.search.fuzzing.base import Fuzzer
from kerascov._src.search.fuzzing.context import FuzzContext, Rows, SeedState, Strategy, indices
from kerascov._src.search.fuzzing.feedback import one_criterion
from kerascov._src.search.fuzzing.findings import Pictures
from kerascov._src.search.fuzzing.mutation import Mutants, MutationStrategy, Pick
from kerascov._src.search.generative.aeg import AEG
from kerascov._src.search.generative.features import DeepFeatureFilter

_STEERED_LIMIT = 0.1
_FRUITLESS_PICKS = 3
_LONGEST_CLIMB, _RIVALS = 20, 3
_FIRST_RATE, _MOMENTUM = 1.0, 0.85
#: As shares of the budget: how far a step should move the image, and how far it may stray before projection.
_STRIDE, _OVERSHOOT = 0.7, 1.5


class CAGFuzz(Fuzzer):
    """CAGFuzz (Zhang et al.): mutates images through a CycleGAN, and keeps mutants whose features match the seed's.

    The result holds the errors; its `pool` holds the correctly classified mutants that raised coverage.

    Args:
        aeg: A trained `kc.generative.AEG`. Its `space` says how the arrays relate to pixels.
        threat: Optional. Mutants are also projected into it.
        filter: What compares the features. By default `kc.generative.DeepFeatureFilter()`, which downloads VGG-19.
        steer: Search the generator's variations of each seed for failures, by the model's gradient. This is our
            extension. Without a threat, its mutants stay within a tenth of the seed's L2 norm. It does not use
            `mutants`, `noise` or `max_depth`.
        criterion: The coverage criterion that guides it, as a name or a `kc.coverage.Criterion`. By default NC at 0.1.
        gain: "parent" pools a mutant that covers more items than its parent, as the paper does; "suite" one that covers
            an item nothing has yet. By default "parent" for NC and "suite" for the others.
        mutants: How many to make from each parent picked, as Q(P(x) + noise). A parent's first has no noise.
        noise: The standard deviation of that noise, where images span [-1, 1].
        max_depth: The most times that one chain of mutants goes through the generator. Each trip loses detail, and
            after five the filter passes digits that no longer show their class.

    Example:
        ```python
        aeg = kc.generative.AEG((8, 8, 1))
        aeg.compile()
        aeg.fit(x_train, y_train, epochs=20)
        judge = kc.generative.DeepFeatureFilter(other_model).calibrate(x_train, y_train)
        findings = kc.fuzzing.CAGFuzz(aeg, filter=judge)(model, x, y)
        ```
    """

    needs_classes = True

    def __init__(
        self,
        aeg: AEG,
        threat: Threat | None = None,
        *,
        filter: DeepFeatureFilter | None = None,
        steer: bool = False,
        criterion: str | Criterion | None = None,
        reference: Any = None,
        gain: str | None = None,
        mutants: int = 10,
        noise: float = 0.05,
        max_depth: int = 2,
    ) -> None:
        if not isinstance(aeg, AEG):
            raise InputError(
                f"CAGFuzz needs a trained kc.generative.AEG; got {type(aeg).__name__}. To fuzz with another "
                "generator, call it from the mutator of a MutationFuzzer."
            )
        super().__init__(threat, space=aeg.space if threat is None else None)
        ours, theirs = (array_bounds(space, aeg.image_shape) for space in (self.space, aeg.space))
        if not np.allclose(ours, theirs, atol=1e-5):
            raise InputError(f"The threat has {self.space}, but the AEG was built for {aeg.space}. Use one space.")
        self.aeg = aeg
        self.steer = bool(steer)
        if steer:
            self._relative_limit = _STEERED_LIMIT
        self.criterion = one_criterion(NC(0.1) if criterion is None else criterion, reference)
        self._reference = reference
        default = "parent" if isinstance(self.criterion, NC) else "suite"
        self.gain = one_of("gain", default if gain is None else gain, ("parent", "suite"))
        self.mutants = whole_number("mutants", mutants)
        self.noise = real_number("noise", noise, 0)
        self.max_depth = whole_number("max_depth", max_depth)
        if filter is not None and not isinstance(filter, DeepFeatureFilter):
            raise InputError(f"filter must be a kc.generative.DeepFeatureFilter; got {type(filter).__name__}.")
        self.filter = filter or DeepFeatureFilter()

    def strategy(self, context: FuzzContext) -> Strategy:
        return (SteeredStrategy if self.steer else GeneratorStrategy)(context, self)


def recency(times: np.ndarray) -> np.ndarray:
    """The chance of each entry of a pool to be picked, from the times at which they entered."""
    weights = np.exp(times - times.max())
    return weights / weights.sum()


class GeneratorStrategy(MutationStrategy):
    def __init__(self, context: FuzzContext, fuzzer: CAGFuzz) -> None:
        aeg = fuzzer.aeg
        Pictures(context.space, context.shape, context.name)  # refuses other data
        if (*context.shape, 1)[:3] != (*aeg.image_shape, 1)[:3]:
            raise InputError(f"The AEG makes images of shape {aeg.image_shape}, but the seeds have {context.shape}.")
        super().__init__(context, fuzzer.criterion, fuzzer._reference, fuzzer.mutants)
        self.fuzzer, self.usual = fuzzer, 2 * fuzzer.mutants
        self._features = fuzzer.filter._reader(context.x0[:2], context.space)
        self.there = backend.compile(lambda given, _: aeg.translate(*given), aeg, key="translate")
        self.back = backend.compile(lambda given, _: aeg.translate_back(*given), aeg, key="translate back")
        low, high = np.array(array_bounds(aeg.space, aeg.image_shape), "float32")
        self._spread = (fuzzer.noise * (high - low) / 2).reshape(context.shape)
        context.counts.update(generator=0, extractor=0)

    def root(self, seed: SeedState) -> Rows:
        return super().root(seed) | {"time": 0, "depth": 0, "fruitless": 0, "own": self.state["own"][seed.index]}

    def parents(self, seed: SeedState, count: int) -> list[Rows]:
        queue = seed.state["queue"]
        return [queue[seed.rng.choice(len(queue), p=recency(np.array([entry["time"] for entry in queue])))]]

    def advance(self, active: list[SeedState]) -> None:
        super().advance(active)
        for seed in active:
            seed.state["queue"] = [
                entry
                for entry in seed.state["queue"]
                if entry["fruitless"] < _FRUITLESS_PICKS and entry["depth"] < self.fuzzer.max_depth
            ]
            seed.done = not seed.state["queue"]

    def mutate(self, picks: list[Pick]) -> Mutants:
        labels = self.context.y[[seed.index for seed, _, _ in picks]]
        translated = self.generate(self.there, np.stack([parent["x"] for _, parent, _ in picks]), labels)
        broods, lineages = [], []
        for (seed, parent, count), image in zip(picks, translated, strict=True):
            noise = seed.rng.standard_normal((count, *image.shape), "float32")
            if parent["fuzzed"] == 1:
                noise[0] = 0
            broods.append(image + self._spread * noise)
            parent["fruitless"] += 1  # until a mutant proves otherwise
            seed.state["time"] = seed.state.get("time", 0) + 1
            lineages += [{"time": seed.state["time"], "depth": parent["depth"] + 1, "fruitless": 0}] * count
        labels = np.repeat(labels, [count for _, _, count in picks])
        x = self.generate(self.back, np.concatenate(broods), labels)
        return Mutants(x, lineages.__getitem__, lambda row: "a trip through the generator")

    def sift(
        self, picks: list[Pick], owner: np.ndarray, x: np.ndarray, wrong: np.ndarray, profiles: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Rows]:
        feedback, criterion = self.feedback, self.feedback.criterion
        own = criterion.gain(feedback.empty(), profiles)
        if self.fuzzer.gain == "parent":
            gains = own > np.array([parent["own"] for _, parent, _ in picks])[owner]
        else:
            gains = criterion.gain(self.state["suite"], profiles) > 0
        kept = self._filtered(picks, owner, x, np.flatnonzero(wrong | gains))
        pooled = kept & ~wrong
        if pooled.any():
            self.state["suite"], added = feedback.absorb(self.state["suite"], profiles[pooled])
            if self.fuzzer.gain == "suite":
                pooled[pooled] = added
        for i in np.unique(owner[pooled | (kept & wrong)]):
            picks[i][1]["fruitless"] = 0
        return kept & wrong, pooled, {"own": own}

    def _filtered(self, picks: list[Pick], owner: np.ndarray, x: np.ndarray, useful: np.ndarray) -> np.ndarray:
        """Which of the useful candidates pass. The extractor sees only them, and each seed once."""
        kept = np.zeros(len(x), bool)
        if not useful.size:
            return kept
        asking = np.unique(owner[useful])
        unseen = [picks[i][0] for i in asking if "features" not in picks[i][0].state]
        features = self._features(np.concatenate([x[useful], self.context.x0[[seed.index for seed in unseen]]]))
        self.context.counts["extractor"] += len(features)
        for seed, vector in zip(unseen, features[len(useful) :], strict=True):
            seed.state["features"] = vector.copy()
        for i in asking:
            mine = np.flatnonzero(owner[useful] == i)
            similarity = features[mine] @ picks[i][0].state["features"]
            kept[useful[mine[self.fuzzer.filter.keep(similarity)]]] = True
        return kept

    def generate(self, network: backend.Compiled, x: np.ndarray, labels: np.ndarray) -> np.ndarray:
        size = self.context.batch_size
        self.context.counts["generator"] += len(x)
        parts = [network((x[i : i + size], labels[i : i + size])) for i in range(0, len(x), size)]
        made = np.concatenate(parts).reshape(x.shape)
        if not np.isfinite(made).all():
            raise InputError("The AEG gives NaN: its training diverged. Train it again at a lower rate.")
        return made


class SteeredStrategy(GeneratorStrategy):
    """A round is one step of each seed's climb.

    A climb starts from the style of a parent, which is the seed or a mutant that added coverage, and aims at one wrong
    class. It ends at a failure, since going on would only make the image harder to recognise.
    """

    def __init__(self, context: FuzzContext, fuzzer: CAGFuzz) -> None:
        super().__init__(context, fuzzer)
        self.least, self.usual = _LONGEST_CLIMB // 2, _LONGEST_CLIMB
        key = "steered", self.feedback.key
        self._step = context.compile(self._traced_step, key, forward=1, backward=1, models=[fuzzer.aeg])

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
