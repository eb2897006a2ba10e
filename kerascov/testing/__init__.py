"""Checks for an attack, fuzzer, threat or criterion of your own. Each raises AssertionError at a broken promise."""

from kerascov.testing.criteria import check_criterion
from kerascov.testing.searches import check_attack, check_fuzzer
from kerascov.testing.threats import check_threat

__all__ = ["check_attack", "check_criterion", "check_fuzzer", "check_threat"]
