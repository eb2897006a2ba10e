"""All fuzzers at an equal number of passes: LeNet-5 on MNIST."""

from benchmarks import fuzzing_setups as setups


def main() -> None:
    setups.compare(setups.mnist(), seeds=200, passes=64_000, deepxplore_steps=50)
