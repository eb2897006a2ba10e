"""CAGFuzz's search: mutants come from the generator, and count only if they pass the filter."""

from typing import TYPE_CHECKING, Any

import numpy as np

from kerascov._src import backend
from kerascov._src.core.errors import InputError
from kerascov._src.problem.threats.space import array_bounds
from kerascov._src.search.fuzzing.context import FuzzContext, Rows, SeedState
from kerascov._src.search.fuzzing.mutation import Mutants, MutationStrategy, Pick
from kerascov._src.search.fuzzing.pictures import Pictures
from kerascov._src.search.generative.features import feature_reader

if TYPE_CHECKING:
    from kerascov._src.search.fuzzing.cagfuzz import CAGFuzz

_FRUITLESS_PICKS = 3


def recency(times: np.ndarray) -> np.ndarray:
    """The chance of each entry of a pool to be picked, from the times at which they entered."""
    weights = np.exp(times - times.max())
    return weights / weights.sum()


class GeneratorStrategy(MutationStrategy):
    def __init__(self, context: FuzzContext, fuzzer: "CAGFuzz", reference: Any) -> None:
        aeg = fuzzer.aeg
        Pictures(context.space, context.shape, context.name)  # refuses other data
        if (*context.shape, 1)[:3] != (*aeg.image_shape, 1)[:3]:
            raise InputError(f"The AEG makes images of shape {aeg.image_shape}, but the seeds have {context.shape}.")
        super().__init__(context, fuzzer.criterion, reference, fuzzer.mutants)
        self.fuzzer, self.usual = fuzzer, 2 * fuzzer.mutants
        self._features = feature_reader(fuzzer.filter, context.x0[:2], context.space)
        self.there = backend.compile(lambda given, _: aeg.translate(*given), aeg, key="translate")
        self.back = backend.compile(lambda given, _: aeg.translate_back(*given), aeg, key="translate back")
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
