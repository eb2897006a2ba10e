"""Fuzzers: searches around seed inputs for many distinct failures. All are called as `Fuzzer` describes."""

from kerascov._src.search.fuzzing.base import Fuzzer
from kerascov._src.search.fuzzing.cagfuzz import CAGFuzz
from kerascov._src.search.fuzzing.context import FuzzContext, SeedState, Strategy
from kerascov._src.search.fuzzing.deephunter import DeepHunter
from kerascov._src.search.fuzzing.deepxplore import DeepXplore
from kerascov._src.search.fuzzing.dlfuzz import ADAPT, DLFuzz
from kerascov._src.search.fuzzing.findings import Findings
from kerascov._src.search.fuzzing.fol import FOLFuzz
from kerascov._src.search.fuzzing.mutation import MutationFuzzer, RandomNoise

__all__ = [
    "ADAPT",
    "CAGFuzz",
    "DLFuzz",
    "DeepHunter",
    "DeepXplore",
    "FOLFuzz",
    "Findings",
    "FuzzContext",
    "Fuzzer",
    "MutationFuzzer",
    "RandomNoise",
    "SeedState",
    "Strategy",
]
