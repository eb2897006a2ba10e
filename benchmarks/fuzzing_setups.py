"""The two settings in which fuzzers are compared, and the networks trained for them."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np
from keras import layers

import kerascov as kc
from benchmarks import shared
from benchmarks.common import timed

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
