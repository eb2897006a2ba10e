"""Trains the small AEG that the fuzzer benchmarks then use."""

from benchmarks import fuzzing_setups as setups


def main() -> None:
    setups.train_aeg(setups.cifar10())
