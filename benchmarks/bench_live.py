"""What live coverage adds to an epoch of `fit`."""

import statistics
import time

import keras

import kerascov as kc
from benchmarks import shared
from benchmarks.common import report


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


def main():
    for batch_size in (32, 128):
        compare("LeNet-5", shared.deepxplore_lenet(5), shared.mnist("train", 3200), batch_size, rounds=11)
    compare("ResNet-20", shared.resnet20(), shared.cifar10("train", 160), 32, rounds=11)
