"""Assertions for your tests: on a new model, and on an attack, fuzzer, threat or criterion of your own."""

from kerascov._src.report.assertions import assert_no_worse, check_attack, check_criterion, check_fuzzer, check_threat

__all__ = ["assert_no_worse", "check_attack", "check_criterion", "check_fuzzer", "check_threat"]
