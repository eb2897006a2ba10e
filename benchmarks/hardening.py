"""Adversarial training, and `harden` with its defaults."""

import time
from typing import Any

import keras
import numpy as np
import pandas as pd
from keras import layers

import kerascov as kc
from benchmarks import peers, shared, tables
from benchmarks.common import race, report


def bench_training():
    """Adversarial training of LeNet-5 with PGD-5 and batches of 100, against ART's Madry trainer."""
    from art.defences.trainer import AdversarialTrainerMadryPGD

    x, y = shared.mnist("train", 10_000)
    trainer = kc.AdversarialTraining(shared.deepxplore_lenet(), kc.Threat(0.3), steps=5)
    trainer.compile()
    classifier = peers.for_art(shared.deepxplore_lenet(), keras.optimizers.Adam())
    art = AdversarialTrainerMadryPGD(classifier, 1, 100, eps=0.3, eps_step=0.12, max_iter=5)
    sides = {
        "ours": lambda: trainer.fit(x, y, batch_size=100, verbose=0),
        "ART": lambda: art.fit(x[:1000], np.eye(10)[y[:1000]]),
    }
    seconds = race(sides, 3, warm_up=False)
    ours, theirs = 10_000 / seconds["ours"], 1000 / seconds["ART"]
    report("PGD-5 training: examples a second / ART", ours / theirs, at_least=8, note=f"{ours:.0f} and {theirs:.0f}")


def compare(name: str, model: keras.Model, done: Any, test: Any, threat: kc.Threat, attacks: Any = None) -> None:
    for when, one in (("before", model), ("after", done.model)):
        result = kc.evaluate(one, *test, threat, attacks)
        classes = ", ".join(f"{result.clean_per_class[c]:.0%}/{robust:.0%}" for c, robust in result.per_class.items())
        print(
            f"{name}, {when}: {result.clean_accuracy:.1%} clean, {result.robust_accuracy:.1%} robust; classes {classes}"
        )
    print(
        f"  round {done.best_round} ({done.stop_reason}), rate {done.learning_rate:g}, frozen batch normalisation "
        f"{done.frozen_batch_norm}, weights {done.class_weight}, {done.cost}",
        flush=True,
    )


def long_harden_rare() -> None:
    table = pd.read_csv(shared.DATA / "tables" / "mammography.csv").sample(frac=1, random_state=0)
    y, x = table.pop("label").to_numpy(), table.to_numpy("float32")
    train, validation, test = ((x[part], y[part]) for part in (slice(5800), slice(5800, 7800), slice(7800, None)))
    threat = kc.Threat(0.25 * x.std(axis=0), bounds=(-np.inf, np.inf))
    for weight, epochs in ((42.0, 8), (1.0, 40)):
        keras.utils.set_random_seed(0)
        stack = layers.Dense(32, "relu"), layers.Dense(16, "relu"), layers.Dense(1, "sigmoid")
        model = keras.Sequential([keras.Input((6,)), *stack])
        model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy")
        model.fit(*train, epochs=epochs, batch_size=256, class_weight={0: 1.0, 1: weight}, verbose=0)
        done = kc.harden(model, train, validation, threat, verbose=False)
        compare(f"mammography, trained with the weight {weight:g}", model, done, test, threat)


#: ImageNet-C keeps the first three apart for validation. The fourth stands for its digital kinds.
UNSEEN = ("speckle_noise", "gaussian_blur", "saturate", "pixelate")
SEEN = [name for name in kc.threats.Corruptions.NAMES if name not in UNSEEN]


def long_harden_corruptions(updates: int) -> None:
    """Judged on test images that `harden` never saw."""
    model, (x, y), test = shared.resnet20(), shared.cifar10("train"), shared.cifar10()
    threat = kc.threats.Corruptions(SEEN, space=shared.CIFAR_SPACE)
    done = timed_hardening(model, (x[100:], y[100:]), (x[:100], y[:100]), threat, updates)
    for name, one in (("before", model), ("after", done.model)):
        clean = (one.predict(test[0], batch_size=100, verbose=0).argmax(1) == test[1]).mean()
        table = kc.sweep(one, test[0][:500], test[1][:500], threat.including_unseen(), seen=threat)
        print(
            f"{name}: clean {clean:.2%}; mean {table.mean_accuracy:.1%}, seen {table.seen_accuracy:.1%}, "
            f"unseen {table.unseen_accuracy:.1%}; worst case {table.robust_accuracy:.1%}",
            flush=True,
        )


def long_harden_spatial(updates: int) -> None:
    """Judged on test images that `harden` never saw."""
    model, (x, y), test = shared.deepxplore_lenet(), shared.mnist("train"), shared.mnist()
    threat = kc.threats.Spatial()
    done = timed_hardening(model, (x[100:], y[100:]), (x[:100], y[:100]), threat, updates)
    for name, one in (("before", model), ("after", done.model)):
        clean = (one.predict(test[0], batch_size=250, verbose=0).argmax(1) == test[1]).mean()
        robust = kc.evaluate(one, test[0][:1000], test[1][:1000], threat).robust_accuracy
        print(f"{name}: clean {clean:.2%}; on the full grid {robust:.1%}", flush=True)


def timed_hardening(model: keras.Model, train: tuple, validation: tuple, threat: object, updates: int) -> object:
    keras.utils.set_random_seed(0)
    started = time.process_time()
    done = kc.harden(model, train, validation, threat, updates=updates, verbose=False)
    print(done.to_frame().iloc[:, :5], f"{(time.process_time() - started) / 60:.1f} minutes of CPU time", sep="\n")
    return done


def long_harden_resnet(images, epochs, path=None):
    """ResNet-20 on CIFAR-10 at L∞ 8/255, judged by the quick attacks on 500 test images."""
    keras.utils.set_random_seed(0)
    model, threat, (x, y) = shared.resnet20(), kc.Threat(8, space=shared.CIFAR_SPACE), shared.cifar10("train")
    rows, started = np.random.permutation(len(x))[:images], time.process_time()
    trainer = kc.AdversarialTraining(model, threat, warmup=0.1, overshoot=1.25, lift_classes=True)
    trainer.compile()
    trainer.fit(x[rows], y[rows], batch_size=50, epochs=epochs, verbose=2)
    print(f"{(time.process_time() - started) / 60:.0f} minutes of CPU time")
    if path:
        model.save(path)
    x, y = shared.cifar10()
    print(f"Clean, on all test images: {np.mean(model.predict(x, verbose=0).argmax(1) == y):.2%}")
    result = kc.evaluate(model, x[:500], y[:500], threat, "quick")
    print(result, result.clean_per_class, flush=True)


_PLAN = {"attacked": 200, "effort": 1, "curve": 0, "fuzz": 0, "checks": 0, "certified": 0}


def long_harden_text(seed: int = 0) -> None:
    model, train, validation, (x, y) = tables.spam(seed)
    threat = kc.threats.Text(edits=2)
    done = kc.harden(model, train, validation, threat, max_clean_drop=0.03, verbose=False)
    for name, one in (("before", model), ("after", done.model)):
        result = kc.evaluate(one, x, y, threat)
        print(
            f"text, {name}: {(result.correct & ~result.robust).sum()} failures in {len(y):,} messages; recall "
            f"{result.correct[y == 1].mean():.1%} clean and {result.robust[y == 1].mean():.1%} attacked; "
            f"{result.correct[y == 0].mean():.1%} of ham right"
        )
    print(f"  round {done.best_round}, rate {done.learning_rate:g}, weights {done.class_weight}, {done.cost}")


def audited(name: str, task: Any, parts: list[Any], threat: kc.Threat) -> None:
    train, validation, test = parts
    done = kc.harden(task(), train, validation, threat, verbose=False)
    for when, one in (("before", task()), ("after", task(done.model))):
        report = kc.audit(one, *test, threat, plan=_PLAN, time_limit=None)
        metric, (clean, attacked) = next(iter(report.metrics.items()))
        print(
            f"{name}, {when}: {report.clean_accuracy:.1%} pass clean and {report.robust_accuracy:.1%} attacked; "
            f"{metric} {clean:.3g} clean and {attacked:.3g} attacked"
        )
    print(f"  round {done.best_round}, {done.stop_reason}, {done.cost}")


def long_harden_regression() -> None:
    from sklearn.datasets import load_diabetes

    keras.utils.set_random_seed(0)
    x, y = load_diabetes(return_X_y=True)
    x = (x / x.std(axis=0)).astype("float32")
    parts = [(x[rows], y[rows]) for rows in np.split(np.random.default_rng(0).permutation(len(y)), [260, 340])]
    hidden = [layers.Dense(64, "relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((10,)), *hidden, layers.Dense(1), layers.Rescaling(77, 152)])
    model.compile("adam", "mse")
    model.fit(*parts[0], epochs=60, verbose=0)
    threat = kc.Threat(0.1, bounds=(-np.inf, np.inf))
    audited("diabetes", lambda one=model: kc.tasks.Regression(one, tolerance=75), parts, threat)


def cluttered(images: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Garments on a noisy ground. A pixel is ground, footwear, or any other garment."""
    ground = np.random.default_rng(0).uniform(0, 0.5, images.shape).astype("float32")
    inside = images > 0.1
    masks = inside[..., 0] * np.where(np.isin(labels, (5, 7, 9)), 1, 2)[:, None, None]
    return np.where(inside, images, ground), masks.astype("uint8")


def u_net() -> keras.Model:
    x = inputs = keras.Input((28, 28, 1))
    skips = []
    for width in (8, 16):
        skips.append(x := layers.Conv2D(width, 3, padding="same", activation="relu")(x))
        x = layers.MaxPooling2D()(x)
    x = layers.Conv2D(32, 5, padding="same", activation="relu")(x)
    for width in (16, 8):
        x = layers.Concatenate()([layers.UpSampling2D()(x), skips.pop()])
        x = layers.Conv2D(width, 3, padding="same", activation="relu")(x)
    return keras.Model(inputs, layers.Conv2D(3, 1, activation="softmax")(x))


def long_harden_segmentation() -> None:
    keras.utils.set_random_seed(0)
    (x, y), test = (cluttered(*part) for part in kc.zoo.fashion_mnist_sample())
    model = u_net()
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")
    model.fit(x[:2000], y[:2000], epochs=8, verbose=0)
    parts = [(x[:2000], y[:2000]), (x[2000:2200], y[2000:2200]), test]
    audited("U-Net", lambda one=model: kc.tasks.Segmentation(one, min_iou=0.5), parts, kc.Threat(0.05))
