"""The share of each fuzzer's time that goes to network passes, on ResNet-20, by two measures.

In passes: the time inside compiled functions that run a network, less the share of passes that repeat a seed.
Bare: what one plain pass per seed and per distinct candidate would take alone. Reading neurons counts against this one.
"""

import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import keras
import numpy as np
from keras import ops

from benchmarks import fuzzing_setups as setups
from benchmarks import shared
from benchmarks.common import race, report, timed
from kerascov._src import backend

BATCH = 64
# Seeds, and candidates for each.
SIZES = {"FOLFuzz": (32, 9), "DLFuzz": (64, 9), "ADAPT": (64, 9), "DeepXplore": (64, 9)}


def bare(model: keras.Model, x: np.ndarray, order: int = 0, call: Any = None) -> Callable[[int], None]:
    """Runs that many passes of the model, or of its first or second derivative."""

    def value(x: Any, order: int) -> Any:
        if not order:
            return ops.logsumexp(ops.reshape((call or model)(x), (ops.shape(x)[0], -1)), axis=1)
        gradient = backend.value_and_grad(lambda x: (value(x, order - 1), ()), x)[2]
        return ops.sum(gradient * gradient, axis=(1, 2, 3))

    compiled = backend.compile(lambda x, _: value(x, order), model)

    def run(count: int) -> None:
        for start in range(0, count, BATCH):
            compiled(x[: min(BATCH, count - start)])

    return run


def in_passes(fuzz: Callable[[], Any]) -> float:
    spans, original = [], backend.Compiled.__call__

    def watched(self: Any, *args: Any, **options: Any) -> Any:
        start, outputs = time.perf_counter(), original(self, *args, **options)
        if self._models:
            spans.append((start, time.perf_counter()))
        return outputs

    with mock.patch.object(backend.Compiled, "__call__", watched):
        seconds, cases = timed(fuzz)
    inside = reached = 0.0
    for start, end in sorted(spans):  # batches overlap, and a moment counts once
        inside, reached = inside + max(end - max(start, reached), 0), max(reached, end)
    return inside / seconds * (1 - cases.seeds["given"] / cases.cost.passes)


def main(*only: str) -> None:
    setup = setups.cifar10()
    x, y = setup.seeds(BATCH)
    forward, gradient, second = (bare(shared.logits_of(setup.model), x, order) for order in range(3))
    other = [bare(shared.logits_of(setup.others[0]), x, order) for order in range(2)]
    fuzzers = setup.fuzzers(deepxplore_steps=9)
    aeg, extractor = fuzzers["CAGFuzz"].aeg, bare(fuzzers["CAGFuzz"].filter.extractor, x)
    generator = bare(
        aeg, x, call=lambda images: aeg.translate_back(images, ops.zeros_like(images[:, 0, 0, 0], "int32"))
    )
    for name in only or fuzzers:
        fuzzer = fuzzers[name]
        seeds, each = SIZES.get(name, (32, 40))

        def fuzz(fuzzer: Any = fuzzer, seeds: int = seeds, each: int = each) -> Any:
            return fuzzer(setup.model, x[:seeds], y[:seeds], budget=seeds * each, restart=True, verbose=False)

        cases = fuzz()
        report(f"{name}, ResNet-20: time in passes / whole run", in_passes(fuzz), at_least=0.7)
        tried, extra = cases.tried, cases.extra_passes
        distinct = cases.cost.forward - 2 * seeds
        needed = [(forward, seeds)] + {
            "FOLFuzz": [(second, tried)],
            "DLFuzz": [(gradient, tried)],
            "ADAPT": [(gradient, tried)],
            "RandomNoise": [(forward, tried)],
            "DeepXplore": [(other[0], seeds), (gradient, tried), (other[1], tried)],
            "DeepHunter": [(forward, distinct)],
            "CAGFuzz": [
                (forward, distinct),
                (generator, extra.get("generator")),
                (extractor, extra.get("extractor")),
            ],
        }[name]
        for run, _ in needed:
            run(BATCH)
        sides = {"fuzzer": fuzz, "passes": lambda needed=needed: [run(count) for run, count in needed]}
        seconds = race(sides, rounds=2, warm_up=False)
        report(f"{name}, ResNet-20: bare passes / whole run", seconds["passes"] / seconds["fuzzer"])
