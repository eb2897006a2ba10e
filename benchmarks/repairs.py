"""Repairs from an audit or a list of threats, judged afresh on test data, and the selectors of `harden`."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
from keras import layers

import kerascov as kc
from benchmarks import shared
from benchmarks.common import report


def clean_accuracy(model: Any, x: np.ndarray, y: np.ndarray) -> float:
    return float(np.mean(model.predict(x, batch_size=100, verbose=0).argmax(1) == y))


def errors_removed(name: str, models: list[Any], test: Any, threat: Any, share: float) -> None:
    """Of the mean accuracy under corruptions, and else of the worst case."""
    if getattr(threat, "averaged", False):
        was, now = (kc.sweep(one, *test, threat).mean_accuracy for one in models)
    else:
        was, now = (kc.evaluate(one, *test, threat).robust_accuracy for one in models)
    report(f"errors removed under {name}", (now - was) / (1 - was), at_least=share, note=f"{was:.1%} → {now:.1%}")


def breaking_points(models: list[Any], test: Any, threat: kc.Threat) -> None:
    was, now = (kc.robustness_curve(one, *test, threat, attacks="fmn").breaking_point for one in models)
    report("breaking point, after / before", now / was, at_least=2, note=f"{was:.2g} → {now:.2g}")


def long_repair_resnet(minutes: int = 30) -> None:
    """By the two commands, as a user would. The default audit's two minutes are part of the time."""
    model, data = (str(shared.DATA / name) for name in ("models/cifar10_resnet20_deephunter.h5", "cifar10.npz"))
    scaling = ["--scale=1", "--mean=125.307,122.95,113.865", "--std=62.9932,62.0887,66.7048"]
    os.chdir(tempfile.mkdtemp())
    command, started = [str(Path(sys.executable).with_name("kerascov"))], time.perf_counter()
    subprocess.run([*command, "audit", model, data, *scaling, "--out=audit.json"], check=True)
    left = 60 * minutes - (time.perf_counter() - started) - 30
    subprocess.run([*command, "harden", model, data, "--from=audit.json", f"--time-limit={left:.0f}"], check=True)
    report("minutes", (time.perf_counter() - started) / 60, at_most=minutes)
    models, (x, y), space = [shared.resnet20(), kc.load_model("hardened.keras")], shared.cifar10(), shared.CIFAR_SPACE
    was, now = (clean_accuracy(one, x, y) for one in models)
    report("points of clean accuracy lost", 100 * (was - now), at_most=3, note=f"{was:.1%} → {now:.1%}")
    for threat in (kc.threats.Corruptions, kc.threats.Spatial, kc.threats.Occlusion):
        errors_removed(threat.__name__, models, (x[-300:], y[-300:]), threat(space=space), 0.25)
    breaking_points(models, (x[-100:], y[-100:]), kc.Threat(8, space=space))


def long_repair_pretrained() -> None:
    """KerasHub's ResNet-18 at 48 × 48 on four CIFAR-10 classes, of which the deer are rare."""
    import keras_hub

    def part(name: str, rows: slice, rare: float) -> tuple[np.ndarray, np.ndarray]:
        with np.load(shared.DATA / "cifar10.npz") as stored:
            x, y = stored[f"x_{name}"][rows], stored[f"y_{name}"][rows, 0]
        kept = np.isin(y, (0, 1, 3)) | ((y == 4) & (np.random.default_rng(0).random(len(y)) < rare))
        return np.asarray(keras.ops.image.resize(np.float32(x[kept]), (48, 48))), np.searchsorted([0, 1, 3, 4], y[kept])

    keras.utils.set_random_seed(0)
    train, validation = part("train", slice(4000), 0.2), part("train", slice(4000, 5000), 0.2)
    audited, test = part("test", slice(1500), 0.2), part("test", slice(1500, None), 1)
    stack = [
        layers.Normalization(mean=[123.7, 116.3, 103.5], variance=np.square([58.4, 57.1, 57.4])),
        keras_hub.models.Backbone.from_preset("hf://timm/resnet18.a1_in1k"),
        layers.GlobalAveragePooling2D(),
        layers.Dense(4, "softmax"),
    ]
    model, space = keras.Sequential([keras.Input((48, 48, 3)), *stack]), kc.InputSpace((0, 255))
    model.compile(keras.optimizers.Adam(5e-4), "sparse_categorical_crossentropy")
    model.fit(*train, batch_size=50, epochs=4, verbose=0)
    natural = (kind(space=space) for kind in (kc.threats.Corruptions, kc.threats.Spatial, kc.threats.Occlusion))
    audit = kc.audit(model, *audited, [threat := kc.Threat(8, space=space), *natural])
    done = kc.harden(model, train, validation, audit)
    print(done.verdict, done.cost, sep="\n")
    models, deer = [model, done.model], [one[test[1] == 3] for one in test]
    was, now = (clean_accuracy(one, *deer) for one in models)
    report("points of the rare class's recall gained", 100 * (now - was), at_least=0, note=f"{was:.1%} → {now:.1%}")
    breaking_points(models, [one[:100] for one in test], threat)


def long_repair_lenet(minutes: int = 10) -> None:
    model, (x, y), test = shared.deepxplore_lenet(5), shared.mnist("train"), shared.mnist()
    threats = {"L∞ 0.1": kc.Threat(0.1), "movement": kc.threats.Spatial(), "occlusion": kc.threats.Occlusion()}
    done = kc.harden(model, (x[2000:], y[2000:]), (x[:2000], y[:2000]), threats, time_limit=60 * minutes)
    report("minutes", done.cost.seconds / 60, at_most=minutes)
    report("clean accuracy", clean_accuracy(done.model, *test), at_least=0.98)
    for name, threat in threats.items():
        errors_removed(name, [model, done.model], [one[:500] for one in test], threat, 0.5)


def long_repair_threshold(seed: int = 0) -> None:
    """The mammography model, at the threshold with the best F1 on the validation data."""
    from sklearn.metrics import precision_recall_curve

    table = pd.read_csv(shared.DATA / "tables" / "mammography.csv").sample(frac=1, random_state=seed)
    y, x = table.pop("label").to_numpy(), table.to_numpy("float32")
    train, validation, test = ((x[part], y[part]) for part in (slice(5800), slice(5800, 7800), slice(7800, None)))
    keras.utils.set_random_seed(seed)
    stack = layers.Dense(32, "relu"), layers.Dense(16, "relu"), layers.Dense(1, "sigmoid")
    model = keras.Sequential([keras.Input((6,)), *stack])
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy")
    model.fit(*train, epochs=40, batch_size=256, verbose=0)
    precision, recall, thresholds = precision_recall_curve(validation[1], model.predict(validation[0], verbose=0))
    threshold = float(thresholds[np.argmax((precision * recall / (precision + recall + 1e-9))[:-1])])
    threat, judged = (
        kc.Threat(0.25 * x.std(axis=0), bounds=(-np.inf, np.inf)),
        kc.Classifier(model, threshold=threshold),
    )
    done = kc.harden(model, train, validation, kc.audit(judged, *validation, threat, time_limit=20))
    was, now = (
        kc.evaluate(kc.Classifier(one, threshold=threshold), *test, threat).metrics for one in (model, done.model)
    )
    for name, at, figure, least in (("robust recall", 1, "recall", 1.001), ("clean precision", 0, "precision", 0.9)):
        before, after = was[figure][at], now[figure][at]
        report(f"{name}, after / before", after / before, at_least=least, note=f"{before:.1%} → {after:.1%}")


def fol_and_diversity(model: Any, pool: Any, n: int) -> np.ndarray:
    """Each next case has the largest product of its FOL's rank and its distance from those chosen, in the logits."""
    fol = kc.selection.fol(model, pool.x, pool.y, SELECTORS_THREAT)
    places, rank = np.log(model.model.predict(pool.x, verbose=0) + 1e-12), np.argsort(np.argsort(fol)) + 1.0
    chosen, nearest = [int(rank.argmax())], np.full(len(rank), np.inf)
    while len(chosen) < n:
        nearest = np.minimum(nearest, np.linalg.norm(places - places[chosen[-1]], axis=1))
        chosen.append(int((rank * nearest).argmax()))
    return np.array(chosen)


SELECTORS_THREAT = kc.Threat(0.1)


class LastWeights(keras.callbacks.Callback):
    def on_train_end(self, logs: Any = None) -> None:
        self.weights = self.model.model.get_weights()


def long_selectors(seeds: int = 3) -> None:
    """Each keeps 100 of about 900 cases in each of three rounds. The standard attacks judge the last round."""
    (x, y), test = kc.zoo.fashion_mnist_sample()
    selectors: dict[str, Any] = {name: name for name in ("random", "be_st", "km_st", "deep_gini")}
    figures = []
    for seed in range(seeds):
        keras.utils.set_random_seed(seed)
        model = kc.zoo.lenet(5)
        model.compile(keras.optimizers.Adam(2e-3), "sparse_categorical_crossentropy")
        model.fit(x[:6800], y[:6800], batch_size=50, epochs=4, verbose=0)
        for name, selector in (selectors | {"fol_and_diversity": fol_and_diversity}).items():
            effort = {"rounds": 3, "updates": 150, "seeds": 500, "cases": 100, "max_clean_drop": 1, "seed": seed}
            data = (x[:6800], y[:6800]), (x[6800:], y[6800:])
            last = LastWeights()
            done = kc.harden(
                model, *data, SELECTORS_THREAT, selector=selector, callbacks=[last], verbose=False, **effort
            )
            done.model.set_weights(last.weights)
            found = kc.evaluate(done.model, *test, SELECTORS_THREAT)
            figures.append((name, found.clean_accuracy, found.robust_accuracy, done.cost.passes))
            print(seed, *figures[-1], flush=True)
    table = pd.DataFrame(figures, columns=["selector", "clean", "robust", "passes"])
    print(table.groupby("selector").agg(["mean", "std"]).round(3))
