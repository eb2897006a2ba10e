"""The fuzzers: what they find at an equal number of passes, and their speed."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np
from keras import layers, ops

import kerascov as kc
from benchmarks import shared
from benchmarks.common import race, report, timed
from kerascov._src import backend
from kerascov._src.backend import value_and_grad
from kerascov._src.problem.transforms import spatial
from kerascov._src.search.fuzzing import deephunter, dlfuzz

#: Trained networks are kept here between benchmarks, and galleries are written here.
FOLDER = Path(tempfile.gettempdir()) / "kerascov-benchmarks"
AEG_IMAGES, AEG_EPOCHS = 12_800, 2


@dataclass
class Setup:
    name: str
    model: keras.Model
    others: list[keras.Model]
    load: Callable[..., tuple[np.ndarray, np.ndarray]]
    space: kc.InputSpace
    threat: kc.Threat

    def seeds(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The first test images that the model gets right."""
        x, y = self.load("test", int(1.2 * count) + 10)
        right = np.flatnonzero(self.model.predict(x, batch_size=64, verbose=0).argmax(1) == y)[:count]
        return x[right], y[right]

    def aeg(self, afresh: bool = False) -> kc.generative.AEG:
        def train() -> keras.Model:
            x, y = self.load("train", AEG_IMAGES)
            aeg = kc.generative.AEG(x.shape[1:], domains="class_pairs", space=self.space)
            aeg.compile()
            aeg.fit(x, y, batch_size=16, epochs=AEG_EPOCHS, verbose=0)
            return aeg

        return self._kept("class_pairs", train, afresh)

    def filter(self) -> kc.generative.DeepFeatureFilter:
        """A small CNN trained apart from the model under test, set to pass 1% of different-class pairs."""
        x, y = self.load("train", 13_000)

        def train() -> keras.Model:
            stack = [layers.Conv2D(width, 3, strides=2, activation="relu") for width in (16, 32)]
            head = [layers.Flatten(), layers.Dense(64, "relu"), layers.Dense(10, "softmax")]
            cnn = keras.Sequential([keras.Input(x.shape[1:]), *stack, *head])
            cnn.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")
            cnn.fit(x[1000:], y[1000:], batch_size=64, epochs=5, verbose=0)
            return cnn

        return kc.generative.DeepFeatureFilter(self._kept("filter", train)).calibrate(x[:1000], y[:1000], 0.01)

    def fuzzers(self, deepxplore_steps: int = 50) -> dict[str, kc.fuzzing.Fuzzer]:
        f = kc.fuzzing
        fuzzers = [method(self.threat) for method in (f.FOLFuzz, f.DLFuzz, f.ADAPT, f.RandomNoise)]
        fuzzers += [
            f.DeepXplore(self.others, steps=deepxplore_steps, space=self.space),
            f.DeepHunter(space=self.space),
            f.CAGFuzz(self.aeg(), filter=self.filter()),
        ]
        return {type(fuzzer).__name__: fuzzer for fuzzer in fuzzers}

    def _kept(self, part: str, train: Callable[[], keras.Model], afresh: bool = False) -> keras.Model:
        path = FOLDER / f"{self.name}_{part}.keras"
        if afresh or not path.exists():
            FOLDER.mkdir(exist_ok=True)
            keras.utils.set_random_seed(0)
            train().save(path)
        return kc.load_model(path)


def mnist() -> Setup:
    others = [shared.deepxplore_lenet(version) for version in (1, 4)]
    return Setup("mnist", shared.deepxplore_lenet(), others, shared.mnist, kc.InputSpace(), kc.Threat(2, "l2"))


def cifar10() -> Setup:
    other, space = kc.load_model(shared.DATA / "models" / "cifar10_lenet_onepixel.h5"), shared.CIFAR_SPACE
    return Setup("cifar10", shared.resnet20(), [other], shared.cifar10, space, kc.Threat(255, "l2", space=space))


def train_aeg(setup: Setup) -> None:
    seconds, aeg = timed(lambda: setup.aeg(afresh=True))
    x, y = setup.load("test", 1000)
    error = np.abs(setup.space.to_images(aeg(x, labels=y)) - setup.space.to_images(x)).mean()
    print(f"Small AEG, {AEG_EPOCHS} epochs of {AEG_IMAGES:,} images: {seconds:.0f} s, error {error:.4f} (at most 0.03)")


def compare(setup: Setup, seeds: int, passes: int, deepxplore_steps: int) -> None:
    """Every fuzzer on the same seeds, with a budget set to cost `passes` passes."""
    x, y = setup.seeds(seeds)
    tracker = kc.coverage.Tracker(setup.model, ["nc", "kmnc"]).adapt(setup.load("train", 500)[0])
    before = tracker.update(x).result()
    per_candidate = {
        "FOLFuzz": 14 / 3,
        "DLFuzz": 7 / 3,
        "ADAPT": 7 / 3,
        "DeepXplore": 2 + 2 * len(setup.others),
    }
    print(f"{seeds} seeds; L2 on a 0-1 scale; coverage gained by the findings, in points")
    print(f"{'':<12}  passes   tried   cases  failing seeds  pairs  median L2     NC   KMNC  seconds")
    for name, fuzzer in setup.fuzzers(deepxplore_steps).items():
        fuzzer(setup.model, x[:2], y[:2], budget=4, verbose=False)  # compile
        each = per_candidate.get(name, 1)
        start = {"FOLFuzz": 1, "RandomNoise": 1, "DeepXplore": 1.5 * each}.get(name, 2) * seeds
        cases = fuzzer(setup.model, x, y, budget=int((passes - start) / each), restart=True, verbose=False)
        after, distance = before, np.nan
        if len(cases):
            after = tracker.reset().update(x).update(cases.x).result()
            distance = np.median(cases.l2) / setup.space.bounds[1]
            cases.plot().savefig(FOLDER / f"{setup.name}_{name}.png")
        pairs = len(set(zip(cases.y, cases.predicted, strict=True)))
        gains = "".join(f"{100 * (after[key] - before[key]):7.1f}" for key in ("nc", "kmnc"))
        print(
            f"{name:<12}{cases.cost.passes:8,}{cases.tried:8,}{len(cases):8,}{cases.seeds['failing']:15}{pairs:7}"
            f"{distance:11.2f}{gains}{cases.cost.seconds:9.1f}",
            flush=True,
        )
    print(f"Galleries are in {FOLDER}")


def bench_aeg_mnist() -> None:
    """Trains the small AEG that the fuzzer benchmarks then use."""
    train_aeg(mnist())


def bench_aeg_cifar10() -> None:
    """Trains the small AEG that the fuzzer benchmarks then use."""
    train_aeg(cifar10())


def bench_fuzzers_mnist() -> None:
    """All fuzzers at an equal number of passes: LeNet-5 on MNIST."""
    compare(mnist(), seeds=200, passes=64_000, deepxplore_steps=50)


def bench_fuzzers_cifar10() -> None:
    """All fuzzers at an equal number of passes: ResNet-20 on CIFAR-10."""
    compare(cifar10(), seeds=40, passes=4_000, deepxplore_steps=20)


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


def bench_fuzz_overhead(*only: str) -> None:
    """The share of each fuzzer's time that goes to network passes, on ResNet-20, by two measures.

    In passes: the time inside compiled functions that run a network, less the share of passes that repeat a seed.
    Bare: what one plain pass per seed and per distinct candidate would take alone. Reading neurons counts against this
    one.
    """
    setup = cifar10()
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
                    offset = deephunter._noise_offsets(self.rng, x0) if offset is None else offset
                    x = np.clip(x0 * (0.5 + 0.7 * draws[0, 0] if kind == 4 else 1) + offset, 0, 1)
                l0, linf = deephunter.change(x, x0)
                if l0[0] < 0.02 * x0.size or linf[0] < 0.2:
                    break
            suite |= self.covered(x)[0]


def bench_fuzz_speed() -> None:
    """Candidates a second on LeNet-5, against the same methods run on one input at a time in eager mode."""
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
