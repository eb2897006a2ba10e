"""Fuzzers: searches around seed inputs for many distinct failures. All are called as `Fuzzer` describes."""

from kerascov.fuzzing.base import Fuzzer
from kerascov.fuzzing.findings import Findings
from kerascov.fuzzing.fol import FOLFuzz

__all__ = ["FOLFuzz", "Findings", "Fuzzer"]
