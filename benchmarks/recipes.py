"""Gives other people's image models a labelled folder and no flags, and holds the result against `predict`."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
from keras.applications import densenet, mobilenet_v2, resnet50
from PIL import Image

import kerascov as kc
from benchmarks import shared

IMAGES, MOST_ASKED = 500, 0.2


class Subject(NamedTuple):
    name: str
    model: keras.Model
    data: str
    preprocess: Callable[[np.ndarray], np.ndarray]  # from 0..255


def stand_in(task: keras.Model, preprocess: Callable[[np.ndarray], np.ndarray], built_in: bool = False) -> keras.Model:
    """The task's network as it would be after training on `preprocess`, which its first two layers take up."""
    copy = type(task).from_config(task.get_config())
    copy.set_weights(task.get_weights())
    colours = 255 * np.eye(4, 3, -1, np.float32)[None, None]  # black, red, green and blue
    given, wanted = (f(colours.copy())[0, 0] for f in (preprocess, densenet.preprocess_input))
    affine = np.linalg.solve(np.c_[given, np.ones(4)], wanted)
    convolution = next(one for one in copy.backbone.layers if isinstance(one, keras.layers.Conv2D))
    norm = next(one for one in copy.backbone.layers if isinstance(one, keras.layers.BatchNormalization))
    (kernel,) = convolution.get_weights()
    convolution.set_weights([np.einsum("ic,hwco->hwio", affine[:3], kernel)])
    norm.moving_mean.assign_sub(np.einsum("c,hwco->o", affine[3], kernel).astype("float32"))
    x = image = keras.Input((224, 224, 3))
    if built_in:  # as EfficientNet begins
        normalise = keras.layers.Normalization(mean=(0.485, 0.456, 0.406), variance=np.square((0.229, 0.224, 0.225)))
        x = normalise(keras.layers.Rescaling(1 / 255)(x))
    return keras.Model(image, keras.layers.Softmax()(copy.output_dense(copy.pooler(copy.backbone(x)))))


def subjects() -> Iterator[Subject]:
    import keras_hub

    for file in sorted((shared.DATA / "models").iterdir()):
        if "deepxplore" in file.name:
            model = shared.deepxplore_lenet(int(file.name.removeprefix("mnist_lenet")[0]))
        else:
            model = shared.robust_cnn() if "weights" in file.name else kc.load_model(file)
        standardised = file.name.startswith("cifar10") and file.suffix == ".h5"
        preprocess = shared.CIFAR_SPACE.from_pixels if standardised else lambda x: x / 255
        yield Subject(file.stem, model, file.name.partition("_")[0], preprocess)
    task = keras_hub.models.ImageClassifier.from_preset("hf://timm/resnet18.a1_in1k")
    yield Subject("KerasHub's ResNet-18", task, "photos", lambda x: x)
    for kind, family in (("caffe", resnet50), ("torch", densenet), ("tf", mobilenet_v2)):
        yield Subject(f"stand-in, {kind}", stand_in(task, family.preprocess_input), "photos", family.preprocess_input)
    yield Subject("stand-in, built-in", stand_in(task, densenet.preprocess_input, True), "photos", lambda x: x)


def write_folders(root: Path, images: int) -> None:
    for name in ("mnist", "cifar10"):
        with np.load(shared.DATA / f"{name}.npz") as stored:
            pairs = zip(stored["x_test"][:images], stored["y_test"].ravel(), strict=False)
        for number, (pixels, label) in enumerate(pairs):
            (root / name / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(root / name / str(label) / f"{number}.png")
    (root / "photos").symlink_to(shared.DATA / "photos")


def truth(subject: Subject, folder: Path) -> float:
    """By Keras's own loader, or for a model that resizes, by `predict` on each photo as it is."""
    shape = subject.model.inputs[0].shape[1:]
    files = sorted(folder.glob("*.jpg"))
    labels = [int(file.stem.rpartition("_")[2]) for file in files] or "inferred"
    if None in shape:
        photos = (keras.ops.convert_to_numpy(keras.ops.cast(keras.utils.load_img(f), "float32")) for f in files)
        answers = [subject.model.predict(photo[None], verbose=0).argmax() for photo in photos]
        return float(np.mean(np.equal(answers, labels)))
    size, colours = ((28, 28), "grayscale") if subject.data == "mnist" else (shape[:2], "rgb")
    options = {"image_size": size, "color_mode": colours, "batch_size": 10_000, "shuffle": False, "verbose": False}
    ((x, y),) = keras.utils.image_dataset_from_directory(folder, labels, **options).as_numpy_iterator()
    x = subject.preprocess(x.copy()).reshape(-1, *shape)
    return float(np.mean(subject.model.predict(x, verbose=0).argmax(axis=1) == y))


def bench_recipes(images: int = IMAGES) -> None:
    outcomes = []
    with tempfile.TemporaryDirectory() as scratch:
        write_folders(root := Path(scratch), images)
        for subject in subjects():
            subject.model.save(file := root / "model.keras")
            command = [sys.executable, "-m", "kerascov", "compare", file, file, root / subject.data, "--json"]
            done = subprocess.run(command, capture_output=True, text=True)
            right = truth(subject, root / subject.data)
            if done.returncode == 2 and "Add the flags" in done.stderr:
                outcome, said = "asks", ""
            else:
                seen = json.loads(done.stdout)["changes"][0]["old"]
                outcome, said = "equal" if np.isclose(seen, right) else "WRONG", f", the command {seen:.1%}"
            outcomes.append(outcome)
            print(f"{subject.name:40} {outcome:6} predict {right:.1%}{said}", flush=True)
    print(f"It asked for {outcomes.count('asks')} of {len(outcomes)}.")
    if "WRONG" in outcomes or outcomes.count("asks") > MOST_ASKED * len(outcomes):
        sys.exit("A figure is wrong, or the command asks for more than one model in five.")
