"""`python -m benchmarks.harden_tasks [text] [regression] [segmentation]`: audit, harden with defaults, audit again."""

import sys
from typing import Any

import keras
import numpy as np
from keras import layers

import kerascov as kc
from benchmarks import tables

_PLAN = {"attacked": 200, "effort": 1, "curve": 0, "fuzz": 0, "checks": 0, "certified": 0}


def text(seed: int = 0) -> None:
    model, train, validation, (x, y) = tables.spam(seed)
    threat = kc.threats.Text(edits=2)
    done = kc.harden(model, train, validation, threat, verbose=False)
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


def regression() -> None:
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


def segmentation() -> None:
    keras.utils.set_random_seed(0)
    (x, y), test = (cluttered(*part) for part in kc.zoo.fashion_mnist_sample())
    model = u_net()
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")
    model.fit(x[:2000], y[:2000], epochs=8, verbose=0)
    parts = [(x[:2000], y[:2000]), (x[2000:2200], y[2000:2200]), test]
    audited("U-Net", lambda one=model: kc.tasks.Segmentation(one, min_iou=0.5), parts, kc.Threat(0.05))


if __name__ == "__main__":
    for name in sys.argv[1:] or ("text", "regression", "segmentation"):
        globals()[name]()
