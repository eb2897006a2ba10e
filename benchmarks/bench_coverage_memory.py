"""Peak memory as the suite grows tenfold. Inputs are streamed, so that only kerascov's own use shows."""

import multiprocessing
import resource
import sys

import numpy as np

from benchmarks.common import report


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def grow(name, model, granularity, small):
    import kerascov as kc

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
    import kerascov as kc

    grow("LeNet-5", kc.zoo.lenet(5), "element", 4096)


def resnet50():
    import keras

    grow("ResNet50", keras.applications.ResNet50(weights=None), "channel", 200)
    report("ResNet50 per channel: peak memory / 3 GB", peak_bytes() / 3e9, at_most=1)


def main():
    # A peak never falls, so each case needs a process of its own.
    for case in (lenet, resnet50):
        process = multiprocessing.get_context("spawn").Process(target=case)
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(process.exitcode)
