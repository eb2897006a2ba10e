"""Candidates a second on LeNet-5, against the same methods run on one input at a time in eager mode."""

from typing import Any

import keras
import numpy as np
from keras import ops

import kerascov as kc
from benchmarks import shared
from benchmarks.common import race, report
from kerascov._src.backend import value_and_grad
from kerascov._src.problem.transforms import spatial
from kerascov._src.search.fuzzing import deephunter, dlfuzz

EPS, EAGER_CANDIDATES = 2.0, 90


class Eager:
    """Each method's work per candidate, with no checks and no record of findings."""

    def __init__(self, model: keras.Model, x: np.ndarray, y: np.ndarray) -> None:
        self.x, self.y, self.rng = x, y, np.random.default_rng(0)
        self.logits = shared.logits_of(model)
        outputs = [layer.output for layer in model.layers[1:] if layer.name != "flatten"]
        self.layers = keras.Model(model.inputs[0], outputs)

    def project(self, x: Any, x0: np.ndarray) -> Any:
        return ops.clip(x0 + (x - x0) * ops.minimum(1.0, EPS / (ops.norm(ops.ravel(x - x0)) + 1e-12)), 0, 1)

    def covered(self, x: Any) -> tuple[np.ndarray, int]:
        outputs = [ops.convert_to_numpy(output)[0] for output in self.layers(x)]
        scaled = [((a - a.min()) / (np.ptp(a) + 1e-12)).reshape(-1, a.shape[-1]).mean(0) for a in outputs]
        return np.concatenate(scaled) > 0.5, outputs[-1].argmax()

    def fol(self) -> None:
        for x0, y in zip(self.x[: EAGER_CANDIDATES // 3, None], self.y, strict=False):

            def first_order(x: Any, y: int = y) -> tuple[Any, Any]:
                def loss(x: Any) -> tuple[Any, Any]:
                    z = self.logits(x)[0]
                    return ops.logsumexp(z) - z[y], ops.softmax(z)

                _, p, gradient = value_and_grad(loss, x)
                return p, ops.norm(ops.ravel(gradient))

            def objective(x: Any, y: int = y) -> tuple[Any, Any]:
                p, fol = first_order(x)
                return ops.sum(ops.top_k(p, 5)[0]) - 2 * p[y] + fol, ()

            x = ops.convert_to_tensor(x0)
            for _ in range(3):
                gradient = value_and_grad(objective, x)[2]
                x = self.project(x + 0.1 * self.rng.uniform(0.5, 1.5) * gradient, x0)
                first_order(x)

    def adapt(self) -> None:
        fixed = self.rng.integers(2, size=(268, dlfuzz.FIXED))
        for x0, y in zip(self.x[: EAGER_CANDIDATES // 3, None], self.y, strict=False):
            counts, strategy = np.zeros((1, 268), int), self.rng.uniform(-5, 5, (1, dlfuzz.FEATURES))
            chosen = np.argsort(dlfuzz.neuron_scores(strategy, fixed, counts, counts > 0)[0])[-10:]

            def objective(x: Any, y: int = y, chosen: np.ndarray = chosen) -> tuple[Any, Any]:
                outputs = self.layers(x)
                values = ops.concatenate([ops.mean(ops.reshape(a, (-1, a.shape[-1])), axis=0) for a in outputs])
                return 0.5 * ops.sum(ops.take(values, chosen)) - 0.5 * outputs[-1][0, y], ()

            x = ops.convert_to_tensor(x0)
            for _ in range(3):
                x = self.project(x + 0.1 * value_and_grad(objective, x)[2], x0)
                counts += self.covered(x)[0]

    def deephunter(self) -> None:
        suite = np.zeros(268, bool)
        for x0 in self.x[:EAGER_CANDIDATES, None]:
            for _ in range(50):
                kind, draws = self.rng.integers(8), self.rng.random((1, 2)).astype("float32")
                if kind < 4:
                    x = spatial.warp(x0, deephunter.affine_maps(np.array([kind]), draws))
                    break
                if kind == 6:
                    at, kernels = self.rng.integers(6, size=1), deephunter.KERNELS
                    x = np.asarray(spatial.convolve(x0, kernels, at) if at < 4 else spatial.median(x0, 2 * at[0] - 5))
                else:
                    offset = {4: 0, 5: (draws[0, 0] - 0.5) * 40 / 255}.get(kind)
                    offset = deephunter.noise(self.rng, x0) if offset is None else offset
                    x = np.clip(x0 * (0.5 + 0.7 * draws[0, 0] if kind == 4 else 1) + offset, 0, 1)
                l0, linf = deephunter.change(x, x0)
                if l0[0] < 0.02 * x0.size or linf[0] < 0.2:
                    break
            suite |= self.covered(x)[0]


def main() -> None:
    model, (x, y), threat = shared.deepxplore_lenet(), shared.mnist("test", 256), kc.Threat(EPS, "l2")
    eager = Eager(model, x, y)
    for fuzzer, slow, target in (
        (kc.fuzzing.FOLFuzz(threat), eager.fol, 100),
        (kc.fuzzing.ADAPT(threat), eager.adapt, 30),
        (kc.fuzzing.DeepHunter(), eager.deephunter, 30),
    ):

        def fuzz(fuzzer: Any = fuzzer) -> Any:
            return fuzzer(model, x, y, budget=15_000, verbose=False)

        tried, seconds = fuzz().tried, race({"ours": fuzz, "eager": slow}, rounds=3)
        ours, theirs = tried / seconds["ours"], EAGER_CANDIDATES / seconds["eager"]
        work = f"{type(fuzzer).__name__}, LeNet-5: candidates a second / eager, one at a time"
        report(work, ours / theirs, at_least=target, note=f"{ours:,.0f} against {theirs:.0f}")
