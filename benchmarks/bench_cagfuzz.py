"""Steered CAGFuzz beside the unsteered method, noise and L2 PGD, inside one L2 ball and at equal passes."""

from typing import Any

import numpy as np

import kerascov as kc
from benchmarks import fuzzing_setups as setups
from benchmarks.common import report

CANDIDATES = 20  # for each seed, of the steered search. Each costs a forward and a backward pass.


def failures(setup: setups.Setup, threat: kc.Threat, x: np.ndarray, y: np.ndarray, name: str) -> Any:
    """The findings of one method, or PGD's result."""
    if name == "PGD":
        return kc.attacks.PGD(threat, CANDIDATES, keep="first")(setup.model, x, y)
    steer = name == "steered"
    fuzzer = (
        kc.fuzzing.RandomNoise(threat)
        if name == "noise"
        else kc.fuzzing.CAGFuzz(setup.aeg(), threat, filter=setup.filter(), steer=steer)
    )
    return fuzzer(setup.model, x, y, budget=CANDIDATES * len(x) * (1 if steer else 2), restart=True, verbose=False)


def first_of_each_seed(found: Any) -> tuple[np.ndarray, np.ndarray]:
    rows = found.success if hasattr(found, "success") else np.unique(found.seed_index, return_index=True)[1]
    return np.asarray(found.x[rows]), found.y[rows]


def measure(setup: setups.Setup, seeds: int, l2: float, at_least: float) -> None:
    x, y = setup.seeds(seeds)
    threat, failing = kc.Threat(l2 * setup.space.bounds[1], "l2", space=setup.space), {}
    print(f"{setup.name}, {seeds} seeds, L2 {l2:g} with pixels from 0 to 1")
    print(f"{'':<10}  passes  failing seeds  right for another model  seconds")
    for name in ("steered", "unsteered", "noise", "PGD"):
        found = failures(setup, threat, x, y, name)
        cases, labels = first_of_each_seed(found)
        failing[name], right = len(labels), 0
        if len(labels):
            right = int((setup.others[-1].predict(cases, verbose=0).argmax(1) == labels).sum())
            if name != "PGD":
                found.plot(12).savefig(setups.FOLDER / f"{setup.name}_{name}.png")
        print(f"{name:<10}{found.cost.passes:8,}{len(labels):15}{right:25}{found.cost.seconds:9.1f}", flush=True)
    ratio = failing["steered"] / max(failing["noise"], 1)
    report("Seeds that fail, steered against noise", ratio, at_least=at_least, note=f"{failing['steered'] / seeds:.0%}")


def main() -> None:
    measure(setups.mnist(), 200, 2.0, 10)
    measure(setups.cifar10(), 100, 0.3, 3)
    print(f"Galleries are in {setups.FOLDER}")
