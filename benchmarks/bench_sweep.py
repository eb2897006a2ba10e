"""A sweep of corruptions beside the bare forward passes, its memory, and what early exits save under `Spatial`."""

import numpy as np

import kerascov as kc
from benchmarks import shared
from benchmarks.bench_coverage_memory import peak_bytes
from benchmarks.common import race, report
from kerascov._src import backend

BATCH, INPUTS, DIGITS = 64, 64, 250


def memory() -> None:
    """First, since a peak never falls. LeNet and one kind keep the run short, and both sides fill the read buffer."""
    model = kc.load_model(shared.DATA / "models" / "cifar10_lenet_onepixel.h5")
    (x, y), threat, peaks = (
        shared.cifar10(n=500),
        kc.threats.Corruptions("gaussian_noise", 3, space=shared.CIFAR_SPACE),
        [],
    )
    for repeats in (20, 200):
        kc.sweep(model, ((x, y) for _ in range(repeats)), threat=threat)
        peaks.append(peak_bytes())
    note = f"{peaks[0] / 1e9:.2f} GB, then {peaks[1] / 1e9:.2f} GB"
    report("Peak memory of a sweep at 100,000 / 10,000 inputs", peaks[1] / peaks[0], at_most=1.05, note=note)


def speed() -> None:
    model, (x, y) = shared.resnet20(), shared.cifar10(n=INPUTS)
    threat = kc.threats.Corruptions(space=shared.CIFAR_SPACE)
    forward = backend.compile(lambda images, _: model(images), model, key="bare")
    seconds = race(
        {
            "sweep": lambda: kc.sweep(model, x, y, threat, batch_size=BATCH),
            "bare": lambda: [forward(x) for _ in range(1 + len(threat.variations))],
        },
        rounds=3,
    )
    note = f"{seconds['sweep']:.1f} s"
    report("ResNet-20: sweep / bare forward passes", seconds["sweep"] / seconds["bare"], at_most=1.3, note=note)


def early_exits() -> None:
    model, (x, y), threat = shared.deepxplore_lenet(), shared.mnist(n=DIGITS), kc.threats.Spatial()
    full, early = kc.sweep(model, x, y, threat), kc.evaluate(model, x, y, threat)
    if not np.isclose(full.robust_accuracy, early.robust_accuracy):
        raise SystemExit(f"The full grid gives {full.robust_accuracy:.1%}, and evaluate {early.robust_accuracy:.1%}.")
    share, note = early.cost.passes / full.cost.passes, f"both give {full.robust_accuracy:.1%}"
    report("LeNet-5 under Spatial: passes of evaluate / those of the full grid", share, at_most=0.5, note=note)


def main() -> None:
    memory()
    speed()
    early_exits()
