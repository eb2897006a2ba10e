"""What a guard rejects, and what it adds to an export's time."""

import tempfile

import numpy as np
import tensorflow as tf

import kerascov as kc
from benchmarks import shared
from benchmarks.common import race, report


def one_nan(x):
    x = x.copy()
    x[:, 5, 5, 0] = np.nan
    return x


def measure(name, model, train, test, must, others, rounds):
    def rejected(guarded, x):
        return 1 - guarded.predict(x, batch_size=100, verbose=0)["accepted"].mean()

    held_out, unseen = np.split(test, 2)
    guarded = kc.serving.guard(model, train, 0.01, held_out=held_out)
    print(f"{name}: false alarms at 1% (0.5% to 2%) on {len(unseen):,} unseen rows: {rejected(guarded, unseen):.2%}")
    print(f"  with limits set on training inputs instead: {rejected(kc.serving.guard(model, train), unseen):.2%}")
    for label, spoil in (must | {"one NaN": one_nan} | others).items():
        target = "" if label in others else " (at least 99%)"
        print(f"  rejected, {label}{target}: {rejected(guarded, spoil(unseen[:500])):.1%}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        signatures = tf.saved_model.load(str(kc.serving.export(guarded, folder))).signatures
    batch = tf.constant(unseen[:32])
    seconds = race({key: lambda key=key: signatures[key](batch) for key in ("serving_default", "guarded")}, rounds)
    ratio, note = seconds["guarded"] / seconds["serving_default"], f"{1000 * seconds['guarded']:.1f} ms"
    report(f"{name}, batch 32: guarded export / plain export", ratio, at_most=1.15, note=note)


def main():
    order = np.random.default_rng(0).permutation(10_000)  # the halves of MNIST's test set have different writers
    must = {
        "0..255": lambda x: 255 * x,
        "divided by 255 twice": lambda x: x / 255,
        "standardised": lambda x: (x - 0.13) / 0.31,
    }
    others = {"inverted": lambda x: 1 - x, "Fashion-MNIST": lambda x: kc.zoo.fashion_mnist_sample()[1][0]}
    measure(
        "LeNet-5",
        shared.deepxplore_lenet(),
        shared.mnist("train", 10_000)[0],
        shared.mnist()[0][order],
        must,
        others,
        1001,
    )

    space = shared.CIFAR_SPACE
    must = {
        "0..255, not normalised": space.to_pixels,
        "0..1, not normalised": lambda x: space.to_pixels(x) / 255,
        "0..1, then normalised": lambda x: space.from_pixels(space.to_pixels(x) / 255),
        "normalised twice": space.from_pixels,
    }
    others = {
        "BGR": lambda x: space.from_pixels(space.to_pixels(x)[..., ::-1]),
        "inverted": lambda x: space.from_pixels(255 - space.to_pixels(x)),
    }
    measure(
        "ResNet-20", shared.resnet20(), shared.cifar10("train", 4000)[0], shared.cifar10(n=7000)[0], must, others, 41
    )
