"""CLEVER, with its sampling and Weibull fits, against the gradients that it needs."""

import numpy as np
import tensorflow as tf

import kerascov as kc
from benchmarks import shared
from benchmarks.common import race, report


def compare(name, model, x, batches, samples, batch_size, rounds, space=None):
    logits, points = shared.logits_of(model), np.repeat(x[:1], batch_size, axis=0)

    @tf.function
    def gradients(x):
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(x)
            z = logits(x, training=False)
            gaps = [z[:, 0] - z[:, rival] for rival in range(1, 10)]
        return [tape.gradient(gap, x) for gap in gaps]

    sides = {
        "ours": lambda: kc.metrics.clever(model, x, norm="l2", batches=batches, samples=samples, space=space),
        "bare": lambda: [gradients(points)[0].numpy() for _ in range(len(x) * batches * samples // batch_size)],
    }
    seconds = race(sides, rounds)
    report(
        f"CLEVER, {name}, {batches}×{samples}: time / bare gradients", seconds["ours"] / seconds["bare"], at_most=1.2
    )


def main():
    compare("LeNet-5", shared.deepxplore_lenet(), shared.mnist(n=1)[0], 50, 128, 256, 5)
    compare("ResNet-20", shared.resnet20(), shared.cifar10(n=1)[0], 10, 32, 64, 3, shared.CIFAR_SPACE)
