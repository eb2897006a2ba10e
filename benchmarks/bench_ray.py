"""Two single-core Ray workers against one, start-up aside, with the same results."""

import numpy as np
import ray

import kerascov as kc
from benchmarks import shared
from benchmarks.common import report, timed
from kerascov._src.problem.cluster import Cluster


def main():
    model, (x, y), threat = shared.deepxplore_lenet(), shared.mnist(n=1024), kc.Threat(0.05)
    works = {
        "evaluate": lambda: kc.evaluate(model, x, y, threat, "quick", ray="local"),
        "FOL-Fuzz": lambda: kc.fuzzing.FOLFuzz(threat)(model, x, y, budget=30_000, ray="local", verbose=False),
    }
    Cluster("local")
    # Ray ends a worker that idles, so the sides cannot take turns without paying for start-up again.
    reserve(int(ray.cluster_resources()["CPU"]) - 2)
    for work in works.values():
        work()
    two = {name: median_run(work) for name, work in works.items()}
    reserve(1)
    for name, work in works.items():
        (slow, alone), (fast, together) = median_run(work), two[name]
        if not np.array_equal(alone.x, together.x):
            raise RuntimeError(f"{name} gave other results on two workers.")
        note = f"{slow:.1f} s and {fast:.1f} s, equal results"
        report(f"{name}, LeNet-5: throughput of two workers / one", slow / fast, at_least=1.7, note=note)


def median_run(work):
    return sorted((timed(work) for _ in range(3)), key=lambda run: run[0])[1]


def reserve(cores):
    ray.get([ray.util.placement_group([{"CPU": 1}]).ready() for _ in range(cores)])
