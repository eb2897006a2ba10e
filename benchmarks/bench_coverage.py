"""Six criteria from one pass: against the bare forward pass per channel, and against dnn-tip per element."""

import keras
import numpy as np
import tensorflow as tf
from dnn_tip import neuron_coverage as tip

import kerascov as kc
from benchmarks import shared
from benchmarks.common import race, report, timed


def per_channel(name, model, x, reference, batch_size, rounds):
    tracker = kc.coverage.Tracker(model, batch_size=batch_size).adapt(reference)
    forward = tf.function(lambda batch: model(batch, training=False))
    forward = forward.get_concrete_function(tf.TensorSpec((None, *x.shape[1:])))
    starts = range(0, len(x), batch_size)
    seconds = race(
        {
            "bare": lambda: [forward(tf.constant(x[at : at + batch_size])).numpy() for at in starts],
            "ours": lambda: tracker.reset().update(x).result(),
        },
        rounds,
    )
    note = f"{len(x):,} inputs in {seconds['ours']:.2f} s"
    ratio = seconds["ours"] / seconds["bare"]
    report(f"{name}: six criteria per channel / bare forward pass", ratio, at_most=1.15, note=note)


def per_element(model, x, reference):
    tracker = kc.coverage.Tracker(model, granularity="element").adapt(reference)
    paths = tracker.result().settings["nc"]["layers"]
    tapped = keras.Model(model.input, [model.get_layer(path).output for path in paths])
    fitted = tapped.predict(reference, batch_size=256, verbose=0)
    low, high, std = ([statistic(layer, axis=0) for layer in fitted] for statistic in (np.min, np.max, np.std))
    methods = [
        tip.NAC(0.5),
        tip.KMNC(low, high, 10),
        tip.NBC(low, high, std, 0),
        tip.SNAC(high, std, 0),
        tip.TKNC(2),
    ]

    def peer():
        covered = [False] * len(methods)
        for at in range(0, len(x), 1024):
            layers = tapped.predict(x[at : at + 1024], batch_size=256, verbose=0)
            covered = [old | method(layers)[1].any(axis=0) for old, method in zip(covered, methods, strict=True)]

    # The peer is slow and already traced, so it runs once, between two sets of our runs.
    ours = {"ours": lambda: tracker.reset().update(x).result()}
    before, slow, after = race(ours, rounds=3), timed(peer)[0], race(ours, rounds=3, warm_up=False)
    seconds = {"peer": slow, "ours": (before["ours"] + after["ours"]) / 2}
    note = f"{seconds['peer']:.1f} s against {seconds['ours']:.2f} s"
    ratio = seconds["peer"] / seconds["ours"]
    report("LeNet-5: predict + dnn-tip / six criteria per element", ratio, at_least=5, note=note)


def main():
    lenet, digits, reference = shared.deepxplore_lenet(5), shared.mnist()[0], shared.mnist("train", 2048)[0]
    per_channel("LeNet-5", lenet, digits, reference, 256, rounds=11)
    images = shared.cifar10("test", 640)[0]
    per_channel("ResNet-20", shared.resnet20(), images, shared.cifar10("train", 256)[0], 64, rounds=7)
    per_element(lenet, digits, reference)
