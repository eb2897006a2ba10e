"""CAGFuzz, steered and as published."""

from typing import Any

import keras
import keras_hub
import numpy as np

import kerascov as kc
from benchmarks import fuzzing as setups
from benchmarks import shared
from benchmarks.common import report
from benchmarks.fuzzing import FOLDER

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


def bench_cagfuzz() -> None:
    """Steered CAGFuzz beside the unsteered method, noise and L2 PGD, inside one L2 ball and at equal passes."""
    measure(setups.mnist(), 200, 2.0, 10)
    measure(setups.cifar10(), 100, 0.3, 3)
    print(f"Galleries are in {setups.FOLDER}")


FILTER, TESTED = "timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"
SIDE, CROP, CROPS, L2, PHOTO_CANDIDATES = 160, 32, 6400, 3.0, 10


def classifier() -> keras.Model:
    task = keras_hub.models.ImageClassifier.from_preset(f"hf://{TESTED}", preprocessor=None)
    pixels = keras.Input((SIDE, SIDE, 3))
    scaled = keras.layers.Normalization(mean=(123.675, 116.28, 103.53), variance=np.square((58.395, 57.12, 57.375)))
    return keras.Model(pixels, task(scaled(pixels)))


def generator(x: np.ndarray, y: np.ndarray, space: kc.InputSpace) -> kc.generative.AEG:
    """It is convolutional throughout, so it can learn from small crops and then take whole images."""
    rng = np.random.default_rng(0)
    rows, corners = rng.integers(len(x), size=CROPS), rng.integers(SIDE - CROP, size=(CROPS, 2))
    crops = np.array(
        [x[row, top : top + CROP, left : left + CROP] for row, (top, left) in zip(rows, corners, strict=True)]
    )
    small, whole = (kc.generative.AEG((side, side, 3), domains="class_pairs", space=space) for side in (CROP, SIDE))
    small.compile()
    small.fit(crops, y[rows], batch_size=16, verbose=0)
    whole.p.set_weights(small.p.get_weights())
    whole.q.set_weights(small.q.get_weights())
    return whole


def bench_cagfuzz_photos() -> None:
    """The whole of CAGFuzz on 20 photographs: ImageNet's ResNet-50 under test, and ResNet-18 as the filter."""
    keras.utils.set_random_seed(0)
    (x, y), space, model = shared.photos(SIDE), kc.InputSpace((0, 255)), classifier()
    aeg, threat = generator(x, y, space), kc.Threat(255 * L2, "l2", space=space)
    judge = kc.generative.DeepFeatureFilter(FILTER).calibrate(x, y, 0.01, space=space)
    print(f"Reconstruction error {np.abs(aeg(x, labels=y) - x).mean() / 255:.3f}; threshold {judge.threshold:.2f}")
    FOLDER.mkdir(exist_ok=True)
    for name, fuzzer in {
        "unsteered": kc.fuzzing.CAGFuzz(aeg, filter=judge),
        "steered": kc.fuzzing.CAGFuzz(aeg, threat, filter=judge, steer=True),
        "noise": kc.fuzzing.RandomNoise(threat),
    }.items():
        found = fuzzer(model, x, y, budget=PHOTO_CANDIDATES * len(x), batch_size=8, verbose=False)
        size = np.median(found.l2) / 255 if len(found) else np.nan
        print(f"{name}: {found.seeds['failing']} of {found.seeds['fuzzed']} seeds fail, at a median L2 of {size:.1f}")
        if len(found):
            found.plot(6).savefig(FOLDER / f"photos_{name}.png", dpi=150)


SEEDS, REPLAYED, EPOCHS, REPEATS = 600, 2000, 4, 3


def bench_cagfuzz_retraining() -> None:
    """Does retraining LeNet-5 on steered CAGFuzz's cases beat as many PGD cases, noisy copies or plain seeds?"""
    setup, figures = setups.mnist(), {}
    model, threat, (x, y), test = setup.model, setup.threat, setup.load("train"), setup.load("test")
    start, corruptions = model.get_weights(), kc.threats.Corruptions(severities=(3, 5))
    model.compile(keras.optimizers.Adam(3e-4), "sparse_categorical_crossentropy")
    model.optimizer.build(model.trainable_variables)
    fresh = [variable.numpy() for variable in model.optimizer.variables]

    def score(name: str) -> None:
        clean = np.mean(model.predict(test[0], batch_size=250, verbose=0).argmax(1) == test[1])
        corrupted = kc.sweep(model, test[0][:1000], test[1][:1000], corruptions).mean_accuracy
        figures.setdefault(name, []).append((100 * clean, 100 * corrupted))

    score("no retraining")
    for repeat in range(REPEATS):
        model.set_weights(start)
        rows = np.random.default_rng(repeat).permutation(len(x))
        seeds, replayed = (x[rows[:SEEDS]], y[rows[:SEEDS]]), rows[-REPLAYED:]
        added = {name: first_of_each_seed(failures(setup, threat, *seeds, name)) for name in ("steered", "PGD")}
        added |= {"noisy copies": (threat.sample(seeds[0], seed=repeat), seeds[1]), "plain seeds": seeds}
        count = min(len(labels) for _, labels in added.values())
        print(f"Repeat {repeat}: {count} cases of each kind, beside {REPLAYED:,} training images", flush=True)
        for name, (cases, labels) in added.items():
            model.set_weights(start)
            model.optimizer.set_weights(fresh)
            keras.utils.set_random_seed(repeat)
            data = np.concatenate([x[replayed], cases[:count]]), np.concatenate([y[replayed], labels[:count]])
            model.fit(*data, batch_size=50, epochs=EPOCHS, verbose=0)
            score(name)
    print("Accuracy in %, for each repeat")
    for name, runs in figures.items():
        clean, corrupted = (" ".join(f"{one:.2f}" for one in column) for column in zip(*runs, strict=True))
        print(f"{name:<14} clean {clean}   corrupted {corrupted}")
