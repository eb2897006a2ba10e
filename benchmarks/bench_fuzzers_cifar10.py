"""All fuzzers at an equal number of passes: ResNet-20 on CIFAR-10."""

from benchmarks import fuzzing_setups as setups


def main() -> None:
    setups.compare(setups.cifar10(), seeds=40, passes=4_000, deepxplore_steps=20)
