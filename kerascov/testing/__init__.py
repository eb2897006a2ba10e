"""Assertions for your tests: on a new model, and on an attack, fuzzer, threat or criterion of your own."""

from kerascov.testing.criteria import check_criterion
from kerascov.testing.regression import assert_no_worse
from kerascov.testing.searches import check_attack, check_fuzzer
from kerascov.testing.threats import check_threat

__all__ = ["assert_no_worse", "check_attack", "check_criterion", "check_fuzzer", "check_threat"]
