"""Many inputs, and several workers."""

import re
import threading
from pathlib import Path

import keras
import numpy as np

import kerascov as kc
from benchmarks import shared
from benchmarks.common import report, timed
from kerascov._src.problem.cluster import Cluster

SMALL, LARGE = 10_000, 100_000


def private_bytes():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def with_peak(work, least=2):
    """(seconds, the most private memory meanwhile). Findings mapped from a file are the system's to page out."""
    peak, done = [private_bytes()], threading.Event()

    def watch():
        while not done.wait(0.02):
            peak[0] = max(peak[0], private_bytes())

    threading.Thread(target=watch, daemon=True).start()
    runs = [timed(work)[0]]
    while sum(runs) < least:  # one short run is mostly noise
        runs.append(timed(work)[0])
    done.set()
    return np.median(runs), peak[0]


def bench_scaling():
    """Time per input and peak memory at 100,000 inputs against 10,000. The model is tiny, so our own work shows."""
    keras.utils.set_random_seed(0)
    (images, labels), threat = kc.zoo.fashion_mnist_sample()[0], kc.Threat(0.03)
    layers = [keras.layers.Flatten(), keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((28, 28, 1)), *layers])
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(images, labels, epochs=3, verbose=0)
    x, y = np.random.default_rng(0).random((LARGE, 28, 28, 1), "float32"), np.resize(labels, LARGE)
    for part in np.split(x, range(len(images), LARGE, len(images))):
        part += 50 * images[: len(part)]
        part /= 51

    def stream(count):
        return ((x[at : at + 500], y[at : at + 500]) for at in range(0, count, 500))

    works = {
        "coverage": lambda n: kc.coverage.measure(model, stream(n), stream(n)),
        "evaluate": lambda n: kc.evaluate(model, stream(n), None, threat, [kc.attacks.PGD(threat, 10)]),
        "selection": lambda n: kc.selection.select(model, stream(n), 1000, by="deep_gini"),
        "selection by KM-ST": lambda n: kc.selection.select(
            model, (x[:n], y[:n]), 1000, by="fol", strategy="km_st", threat=threat
        ),
        "FOL-Fuzz": lambda n: kc.fuzzing.FOLFuzz(threat)(model, x[:n], y[:n], budget=6 * n, verbose=False),
        "DeepHunter": lambda n: kc.fuzzing.DeepHunter(mutants=2)(model, x[:n], y[:n], budget=2 * n, verbose=False),
    }
    for name, work in works.items():
        work(1000)
        (short, low), (long, high) = (with_peak(lambda n=n, work=work: work(n)) for n in (SMALL, LARGE))
        per_input = long / short * SMALL / LARGE
        report(f"{name}: time per input", per_input, at_most=1.2, note=f"{short:.1f} s, then {long:.1f} s")
        low, high = low - x.nbytes, high - x.nbytes
        note = f"{low / 1e6:.0f} MB, then {high / 1e6:.0f} MB"
        report(f"{name}: peak memory beside the caller's array", high / low, at_most=1.2, note=note)


def bench_ray():
    """Two single-core Ray workers against one, start-up aside, with the same results."""
    import ray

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
    import ray

    ray.get([ray.util.placement_group([{"CPU": 1}]).ready() for _ in range(cores)])
