"""Coverage and surprise: their time, their memory, and what they add to `fit`."""

import contextlib
import io
import multiprocessing
import statistics
import sys
import time
import warnings

import keras
import numpy as np
import tensorflow as tf
from scipy.stats import gaussian_kde

import kerascov as kc
from benchmarks import shared
from benchmarks.common import peak_bytes, race, report, timed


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
    report(f"{name}: six criteria per channel / bare forward pass", ratio, at_most=1.1, note=note)


def per_element(model, x, reference):
    from dnn_tip import neuron_coverage as tip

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


def bench_coverage():
    """Six criteria from one pass: against the bare forward pass per channel, and against dnn-tip per element."""
    lenet, digits, reference = shared.deepxplore_lenet(5), shared.mnist()[0], shared.mnist("train", 2048)[0]
    per_channel("LeNet-5", lenet, digits, reference, 256, rounds=11)
    images = shared.cifar10("test", 640)[0]
    per_channel("ResNet-20", shared.resnet20(), images, shared.cifar10("train", 256)[0], 64, rounds=7)
    per_element(lenet, digits, reference)


def grow(name, model, granularity, small):
    random = np.random.default_rng(0)

    def images(count):
        return (random.random((8, *model.input_shape[1:]), "float32") for _ in range(count // 8))

    tracker = kc.coverage.Tracker(model, granularity=granularity).adapt(images(16))
    tracker.update(images(small))
    before = peak_bytes()
    tracker.update(images(9 * small))
    note = f"{before / 1e9:.2f} GB, then {peak_bytes() / 1e9:.2f} GB"
    work = f"{name} per {granularity}: peak memory at {10 * small:,} / {small:,} inputs"
    report(work, peak_bytes() / before, at_most=1.05, note=note)


def lenet():
    grow("LeNet-5", kc.zoo.lenet(5), "element", 4096)


def resnet50():
    grow("ResNet50", keras.applications.ResNet50(weights=None), "channel", 200)
    report("ResNet50 per channel: peak memory / 3 GB", peak_bytes() / 3e9, at_most=1)


def bench_coverage_memory():
    """Peak memory as the suite grows tenfold. Inputs are streamed, so that only kerascov's own use shows."""
    # A peak never falls, so each case needs a process of its own.
    for case in (lenet, resnet50):
        process = multiprocessing.get_context("spawn").Process(target=case)
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(process.exitcode)


class Alternating(kc.callbacks.Coverage):
    """Measures odd epochs only, so that one `fit` times both sides in turn, on the same weights."""

    def __init__(self):
        super().__init__()
        self.seconds = []

    def _is_due(self, epoch):
        return epoch % 2 == 1

    def on_epoch_begin(self, epoch, logs=None):
        self.started = time.perf_counter()
        super().on_epoch_begin(epoch, logs)

    def on_epoch_end(self, epoch, logs=None):
        super().on_epoch_end(epoch, logs)
        self.seconds.append(time.perf_counter() - self.started)


def compare(name, model, data, batch_size, rounds):
    model.compile(keras.optimizers.Adam(1e-4), "sparse_categorical_crossentropy")
    timer = Alternating()
    model.fit(*data, batch_size=batch_size, epochs=2 * rounds + 2, callbacks=[timer], verbose=0)
    # The first epoch of each side traces its step.
    plain, live = timer.seconds[2::2], timer.seconds[3::2]
    ratio = statistics.median(ours / theirs for ours, theirs in zip(live, plain, strict=True))
    note = f"{len(data[0]) / statistics.median(plain):,.0f} inputs a second without"
    report(f"{name}, batches of {batch_size}: fit with live coverage / plain fit", ratio, at_most=1.1, note=note)


def bench_live():
    """What live coverage adds to an epoch of `fit`."""
    for batch_size in (32, 128):
        compare("LeNet-5", shared.deepxplore_lenet(5), shared.mnist("train", 3200), batch_size, rounds=11)
    compare("ResNet-20", shared.resnet20(), shared.cifar10("train", 160), 32, rounds=11)


def traces(model, x):
    found = kc.activations(model, x, ["fc2", "predictions"])
    return found["fc2"], found["predictions"].argmax(axis=1)


def dsa(train, test):
    from dnn_tip import surprise as tip

    test = tuple(part[:500] for part in test)
    with contextlib.redirect_stderr(io.StringIO()):
        peer_seconds, expected = timed(lambda: tip.DSA(*train)(*test))
    seconds = race({"ours": lambda: kc.surprise.DSA().adapt(*train).score(*test)}, rounds=9)["ours"]
    found = kc.surprise.DSA().adapt(*train).score(*test)
    np.testing.assert_allclose(found, expected, atol=1e-4)
    note = f"{peer_seconds:.1f} s against {seconds:.3f} s; values within {np.abs(found - expected).max():.0e}"
    report("DSA, 500 inputs against 60,000 traces: dnn-tip / ours", peer_seconds / seconds, at_least=100, note=note)


def lsa(train, test):
    from dnn_tip import surprise as tip

    method = kc.surprise.LSA().adapt(*train)
    kept = np.delete(np.arange(train[0].shape[1]), method.dropped)

    def peer():
        scores = np.empty(len(test[0]))
        for label in range(10):
            density = gaussian_kde(train[0][train[1] == label][:, kept].T.astype("float64"))
            scores[test[1] == label] = -density.logpdf(test[0][test[1] == label][:, kept].T)
        return scores

    peer_seconds, expected = timed(peer)
    seconds = race({"ours": lambda: kc.surprise.LSA().adapt(*train).score(*test)}, rounds=3)["ours"]
    found = method.score(*test)
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6)
    note = f"{peer_seconds:.1f} s against {seconds:.2f} s; values within {np.abs(found - expected).max():.0e}"
    work = f"LSA, {len(found):,} inputs, {len(kept)} features: SciPy's KDE / ours"
    report(work, peer_seconds / seconds, at_least=2.5, note=note)
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(record=True):
            tip.LSA(train[0][train[1] == 0])
        outcome = "runs"
    except np.linalg.LinAlgError:
        outcome = "raises LinAlgError"
    print(f"  {np.isfinite(found).sum():,} of {len(found):,} scores are finite; dnn-tip's LSA {outcome}")


def cam(model, x, reference, sections):
    from dnn_tip import prioritizers

    profiles = kc.coverage.Tracker(model, kc.coverage.KMNC(sections)).adapt(reference).profiles(x)
    scores = profiles.sum(axis=1)
    copies = [profiles.copy() for _ in range(3)]  # dnn-tip erases what it is given
    orders = {}
    seconds = race(
        {
            "peer": lambda: orders.update(peer=list(prioritizers.cam(scores, copies.pop()))),
            "ours": lambda: orders.update(ours=kc.coverage.cam(profiles)),
        },
        rounds=3,
        warm_up=False,
    )
    curves = [np.bitwise_or.accumulate(np.packbits(profiles, axis=1)[order]) for order in orders.values()]
    np.testing.assert_array_equal(*curves)
    note = f"{seconds['peer']:.2f} s against {seconds['ours']:.3f} s; same coverage after each pick"
    work = f"CAM, {len(x):,} inputs, KMNC with {sections} sections: dnn-tip / ours"
    report(work, seconds["peer"] / seconds["ours"], at_least=10, note=note)


def bench_surprise():
    """DSA, LSA and CAM against dnn-tip and SciPy, on LeNet-5's traces of MNIST. Fitting is timed too."""
    model, x_train, x_test = shared.deepxplore_lenet(5), shared.mnist("train")[0], shared.mnist()[0]
    train, test = traces(model, x_train), traces(model, x_test)
    dsa(train, test)
    lsa(train, test)
    for sections in (10, 100):
        cam(model, x_test, x_train, sections)
