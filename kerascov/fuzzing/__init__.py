"""Fuzzers: searches around seed inputs for many distinct failures. All are called as `Fuzzer` describes."""

from kerascov.fuzzing.adapt import ADAPT
from kerascov.fuzzing.base import Fuzzer
from kerascov.fuzzing.cagfuzz import CAGFuzz
from kerascov.fuzzing.context import FuzzContext, SeedState, Strategy
from kerascov.fuzzing.deephunter import DeepHunter
from kerascov.fuzzing.deepxplore import DeepXplore
from kerascov.fuzzing.dlfuzz import DLFuzz
from kerascov.fuzzing.findings import Findings
from kerascov.fuzzing.fol import FOLFuzz
from kerascov.fuzzing.mutation import MutationFuzzer, RandomNoise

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
