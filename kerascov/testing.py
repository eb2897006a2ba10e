"""Assertions for your tests: on a new model, and on an attack, fuzzer, threat or criterion of your own."""

from kerascov._src.report.testing.criteria import check_criterion
from kerascov._src.report.testing.regression import assert_no_worse
from kerascov._src.report.testing.searches import check_attack, check_fuzzer
from kerascov._src.report.testing.threats import check_threat

__all__ = ["assert_no_worse", "check_attack", "check_criterion", "check_fuzzer", "check_threat"]
