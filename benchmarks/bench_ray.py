"""Two single-core Ray workers against one, start-up aside, with the same results."""

import numpy as np
import ray

import kerascov as kc
from benchmarks import shared
from benchmarks.common import race, report
from kerascov.distributed import Cluster


def main():
    model, (x, y), threat = shared.deepxplore_lenet(), shared.mnist(n=2048), kc.Threat(0.05)
    Cluster("local")
    cores, results = int(ray.cluster_resources()["CPU"]), {}
    works = {
        "evaluate": lambda: kc.evaluate(model, x, y, threat, "quick", ray="local"),
        "FOL-Fuzz": lambda: kc.fuzzing.FOLFuzz(threat)(model, x, y, budget=40_000, ray="local", verbose=False),
    }

    def on(workers, work):
        """The other cores are reserved meanwhile."""
        idle = [ray.util.placement_group([{"CPU": 1}]) for _ in range(cores - workers)]
        ray.get([group.ready() for group in idle])
        results[workers] = work()
        for group in idle:
            ray.util.remove_placement_group(group)

    for name, work in works.items():
        on(2, work)
        seconds = race({workers: lambda w=workers, work=work: on(w, work) for workers in (1, 2)}, 2, warm_up=False)
        if not np.array_equal(results[1].x, results[2].x):
            raise RuntimeError(f"{name} gave other results on two workers.")
        note = f"{seconds[1]:.1f} s and {seconds[2]:.1f} s, equal results"
        report(f"{name}, LeNet-5: throughput of two workers / one", seconds[1] / seconds[2], at_least=1.7, note=note)
