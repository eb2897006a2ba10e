"""CAGFuzz (Zhang, Ren, Dai and Dong, "Coverage-Guided Adversarial Generative Fuzzing Testing")."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kerascov import backend
from kerascov.core.errors import InputError, one_of, real_number, whole_number
from kerascov.coverage import NC, Criterion
from kerascov.fuzzing.base import Fuzzer
from kerascov.fuzzing.context import FuzzContext, Rows, SeedState, Strategy
from kerascov.fuzzing.feedback import one_criterion
from kerascov.fuzzing.mutation import MutationStrategy, Pick
from kerascov.fuzzing.pictures import Pictures
from kerascov.generative import AEG, DeepFeatureFilter
from kerascov.generative.features import feature_reader
from kerascov.threats.lp import Threat
from kerascov.threats.space import array_bounds

_FRUITLESS_PICKS = 3


class CAGFuzz(Fuzzer):
    """Mutates images through a CycleGAN, and keeps the mutants whose deep features match the root seed's.

    The result holds the errors; its `pool` holds the correctly classified mutants that raised coverage.

    Args:
        aeg: A trained `kc.generative.AEG`. Its `space` says how the arrays relate to pixels.
        threat: Optional. Mutants are also projected into it.
        filter: By default `DeepFeatureFilter()`, which downloads VGG-19.
        criterion, reference: As for `MutationFuzzer`. By default NC at 0.1.
        gain: "parent" pools a mutant that covers more items than its parent, as the paper does; "suite"
            one that covers an item nothing has yet. By default "parent" for NC and "suite" for the others.
        mutants: Made from each parent picked: Q(P(x) + noise). A parent's first has no noise.
        noise: Its standard deviation, where images span [-1, 1].
        max_depth: The most times that one lineage goes through the generator. Each trip loses
            detail, and after five the filter passes digits that no longer show their class.
    """

    def __init__(
        self,
        aeg: AEG,
        threat: Threat | None = None,
        *,
        filter: DeepFeatureFilter | None = None,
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
        if not np.allclose(
            array_bounds(self.space, aeg.image_shape), array_bounds(aeg.space, aeg.image_shape), atol=1e-5
        ):
            raise InputError(f"The threat has {self.space}, but the AEG was built for {aeg.space}. Use one space.")
        self.aeg = aeg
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
        return _CAGFuzzStrategy(context, self)


def recency(times: np.ndarray) -> np.ndarray:
    """The chance of each entry of a pool to be picked, from the times at which they entered."""
    weights = np.exp(times - times.max())
    return weights / weights.sum()


class _CAGFuzzStrategy(MutationStrategy):
    def __init__(self, context: FuzzContext, fuzzer: CAGFuzz) -> None:
        aeg = fuzzer.aeg
        Pictures(context.space, context.shape, context.name)  # refuses other data
        if (*context.shape, 1)[:3] != (*aeg.image_shape, 1)[:3]:
            raise InputError(f"The AEG makes images of shape {aeg.image_shape}, but the seeds have {context.shape}.")
        super().__init__(context, fuzzer.criterion, fuzzer._reference, fuzzer.mutants)
        self._fuzzer, self.usual = fuzzer, 2 * fuzzer.mutants
        self._features = feature_reader(fuzzer.filter, context.x0[:2], context.space)
        self._there = backend.compile(lambda x, _: aeg.translate(x), aeg, key="translate")
        self._back = backend.compile(lambda x, _: aeg.translate_back(x), aeg, key="translate back")
        low, high = np.array(array_bounds(aeg.space, aeg.image_shape), "float32")
        self._spread = (fuzzer.noise * (high - low) / 2).reshape(context.shape)
        context.counts.update(generator=0, extractor=0)

    def root(self, seed: SeedState) -> Rows:
        return {
            **super().root(seed),
            "time": 0,
            "depth": 0,
            "fruitless": 0,
            "own": self.state["own"][seed.index],
        }

    def parents(self, seed: SeedState, count: int) -> list[Rows]:
        queue = seed.state["queue"]
        return [queue[seed.rng.choice(len(queue), p=recency(np.array([entry["time"] for entry in queue])))]]

    def advance(self, active: list[SeedState]) -> None:
        super().advance(active)
        for seed in active:
            seed.state["queue"] = [
                entry
                for entry in seed.state["queue"]
                if entry["fruitless"] < _FRUITLESS_PICKS and entry["depth"] < self._fuzzer.max_depth
            ]
            seed.done = not seed.state["queue"]

    def mutate(self, picks: list[Pick]) -> tuple[np.ndarray, Callable[[int], Rows]]:
        translated = self._generate(self._there, np.stack([parent["x"] for _, parent, _ in picks]))
        broods, lineages = [], []
        for (seed, parent, count), image in zip(picks, translated, strict=True):
            noise = seed.rng.standard_normal((count, *image.shape), "float32")
            if parent["fuzzed"] == 1:
                noise[0] = 0
            broods.append(image + self._spread * noise)
            parent["fruitless"] += 1  # until a mutant proves otherwise
            seed.state["time"] = seed.state.get("time", 0) + 1
            lineages += [{"time": seed.state["time"], "depth": parent["depth"] + 1, "fruitless": 0}] * count
        return self._generate(self._back, np.concatenate(broods)), lineages.__getitem__

    def sift(
        self, picks: list[Pick], owner: np.ndarray, x: np.ndarray, wrong: np.ndarray, profiles: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Rows]:
        feedback, criterion = self.feedback, self.feedback.criterion
        own = criterion.gain(feedback.empty(), profiles)
        if self._fuzzer.gain == "parent":
            gains = own > np.array([parent["own"] for _, parent, _ in picks])[owner]
        else:
            gains = criterion.gain(self.state["suite"], profiles) > 0
        kept = self._filtered(picks, owner, x, np.flatnonzero(wrong | gains))
        pooled = kept & ~wrong
        if pooled.any():
            self.state["suite"], added = feedback.absorb(self.state["suite"], profiles[pooled])
            if self._fuzzer.gain == "suite":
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
            kept[useful[mine[self._fuzzer.filter.keep(similarity)]]] = True
        return kept

    def _generate(self, network: backend.Compiled, x: np.ndarray) -> np.ndarray:
        size = self.context.batch_size
        self.context.counts["generator"] += len(x)
        made = np.concatenate([network(x[i : i + size]) for i in range(0, len(x), size)]).reshape(x.shape)
        if not np.isfinite(made).all():
            raise InputError("The AEG gives NaN: its training diverged. Train it again at a lower rate.")
        return made
