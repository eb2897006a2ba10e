"""`python -m benchmarks.harden_classes [rare] [backbone] [share]`: the defaults of `harden`."""

import sys
import time
from typing import Any

import keras
import numpy as np
import pandas as pd
from keras import layers

import kerascov as kc
from benchmarks import shared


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


def rare() -> None:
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


def cats_and_dogs(part: str) -> tuple[np.ndarray, np.ndarray]:
    x, y = shared.cifar10(part)
    rows = np.isin(y, (3, 5))
    return x[rows], (y[rows] == 5).astype(int)


def backbone() -> None:
    keras.utils.set_random_seed(0)
    (x, y), test, resnet = cats_and_dogs("train"), cats_and_dogs("test"), shared.resnet20()
    features = keras.Model(resnet.input, resnet.layers[-2].output)
    model = keras.Sequential([keras.Input((32, 32, 3)), features, layers.Dense(2, "softmax")])
    for features.trainable, rate, epochs in ((False, 1e-2, 2), (True, 1e-5, 1)):
        model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
        model.fit(x[:1000], y[:1000], batch_size=50, epochs=epochs, verbose=0)
    threat = kc.Threat(1, space=shared.CIFAR_SPACE)
    done = kc.harden(model, (x[:1000], y[:1000]), (x[1000:1100], y[1000:1100]), threat, verbose=False)
    print(done.to_frame()[["clean_accuracy", "robust_accuracy"]])
    compare("cats and dogs", model, done, [part[:200] for part in test], threat, "quick")
    for one in (model, done.model):
        print(f"  clean on all {len(test[1]):,}: {np.mean(one.predict(test[0], verbose=0).argmax(1) == test[1]):.1%}")


class Stopwatch(keras.callbacks.Callback):
    seconds = 0.0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._start = time.process_time()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.seconds += (time.process_time() - self._start) * bool(batch)  # the first may be traced


def share() -> None:
    model, threat, (x, y), watch = shared.deepxplore_lenet(5), kc.Threat(0.3), shared.mnist("train"), Stopwatch()
    start = time.process_time()
    done = kc.harden(
        model, (x[:55_000], y[:55_000]), (x[55_000:], y[55_000:]), threat, callbacks=[watch], verbose=False
    )
    seconds = time.process_time() - start
    print(f"LeNet-5: {watch.seconds / seconds:.0%} of {seconds:.0f} s in training steps")
    compare("LeNet-5", model, done, shared.mnist(n=500), threat, "quick")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("rare", "backbone", "share"):
        globals()[name]()
