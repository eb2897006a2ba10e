"""Other people's data and models, for benchmarks and tests. They are not part of the repository."""

import os
from pathlib import Path

import h5py
import keras
import numpy as np

import kerascov as kc

DATA = Path(os.environ.get("KERASCOV_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))
CIFAR_SPACE = kc.InputSpace((0, 255), mean=(125.307, 122.95, 113.865), std=(62.9932, 62.0887, 66.7048))


def mnist(part: str = "test", n: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    with np.load(DATA / "mnist.npz") as stored:
        return stored[f"x_{part}"][:n, ..., None] / np.float32(255), stored[f"y_{part}"][:n].astype(np.int32)


def cifar10(part: str = "test", n: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Standardised, as the CIFAR-10 models take it."""
    with np.load(DATA / "cifar10.npz") as stored:
        return CIFAR_SPACE.from_pixels(stored[f"x_{part}"][:n]), stored[f"y_{part}"][:n, 0].astype(np.int32)


def photos(side: int) -> tuple[np.ndarray, np.ndarray]:
    """Twenty ImageNet photographs, with pixels from 0 to 255."""
    files = sorted((DATA / "photos").glob("*.jpg"))
    images = [keras.utils.load_img(file, target_size=(side, side), interpolation="bicubic") for file in files]
    return np.array(images, "float32"), np.array([int(file.stem.rpartition("_")[2]) for file in files])


def deepxplore_lenet(version: int = 5) -> keras.Model:
    model = kc.zoo.lenet(version)
    model.load_weights(DATA / "models" / f"mnist_lenet{version}_deepxplore_weights.h5")
    return model


def resnet20() -> keras.Model:
    return keras.saving.load_model(DATA / "models" / "cifar10_resnet20_deephunter.h5", compile=False)


def robust_cnn() -> keras.Model:
    """The MNIST network of the AutoAttack repository, robust at L∞ 0.3."""
    layers = [keras.Input((28, 28, 1))]
    for pair in ("12", "34"):
        layers += [keras.layers.Conv2D(16, 3, padding="same", activation="relu", name=f"c{i}") for i in pair]
        layers.append(keras.layers.MaxPooling2D())
    layers += [
        keras.layers.Flatten(),
        keras.layers.Dense(256, "relu", name="d1"),
        keras.layers.Dense(10, name="d2"),
    ]
    model = keras.Sequential([*layers, keras.layers.Softmax()])
    with h5py.File(DATA / "models" / "mnist_robust_cnn_autoattack_weights.h5") as file:
        for layer in model.layers:
            if layer.weights:
                group = file[f"clf/{layer.name}"]
                layer.set_weights([group[name][()] for name in group.attrs["weight_names"]])
    return model


def logits_of(model: keras.Model) -> keras.Model:
    """A twin without the final softmax, for peers that need logits."""
    last = model.layers[-1]
    if not isinstance(last, keras.layers.Dense):
        return keras.Model(model.inputs[0], last.input)
    linear = keras.layers.Dense(last.units)
    twin = keras.Model(model.inputs[0], linear(last.input))
    linear.set_weights(last.get_weights())
    return twin
