"""PGD with every step run on ResNet-20, against the bare gradient loop."""

import kerascov as kc
from benchmarks import shared
from benchmarks.bench_pgd import bare_loop
from benchmarks.common import race, report


def main():
    model, (x, y) = shared.resnet20(), shared.cifar10(n=32)
    attack = kc.attacks.PGD(kc.Threat(8, space=shared.CIFAR_SPACE), 40)
    seconds = race({"ours": lambda: attack(model, x, y), "bare": bare_loop(model, x, y, 40, 32)}, 5)
    report("PGD-40, ResNet-20: time / bare gradient loop", seconds["ours"] / seconds["bare"], at_most=1.1)
