"""The whole of CAGFuzz on 20 photographs: ImageNet's ResNet-50 under test, and ResNet-18 as the filter."""

import keras
import keras_hub
import numpy as np

import kerascov as kc
from benchmarks import shared
from benchmarks.fuzzing_setups import FOLDER

FILTER, TESTED = "timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"
SIDE, CROP, CROPS, L2, CANDIDATES = 160, 32, 6400, 3.0, 10


def classifier() -> keras.Model:
    task = keras_hub.models.ImageClassifier.from_preset(f"hf://{TESTED}", preprocessor=None)
    pixels = keras.Input((SIDE, SIDE, 3))
    scaled = keras.layers.Normalization(mean=(123.675, 116.28, 103.53), variance=np.square((58.395, 57.12, 57.375)))
    return keras.Model(pixels, task(scaled(pixels)))


def generator(x: np.ndarray, y: np.ndarray, space: kc.InputSpace) -> kc.generative.AEG:
    """It is convolutional throughout, so it can learn from small crops and then take whole images."""
    rng = np.random.default_rng(0)
    rows, corners = rng.integers(len(x), size=CROPS), rng.integers(SIDE - CROP, size=(CROPS, 2))
    crops = np.array(
        [x[row, top : top + CROP, left : left + CROP] for row, (top, left) in zip(rows, corners, strict=True)]
    )
    small, whole = (kc.generative.AEG((side, side, 3), domains="class_pairs", space=space) for side in (CROP, SIDE))
    small.compile()
    small.fit(crops, y[rows], batch_size=16, verbose=0)
    whole.p.set_weights(small.p.get_weights())
    whole.q.set_weights(small.q.get_weights())
    return whole


def main() -> None:
    keras.utils.set_random_seed(0)
    (x, y), space, model = shared.photos(SIDE), kc.InputSpace((0, 255)), classifier()
    aeg, threat = generator(x, y, space), kc.Threat(255 * L2, "l2", space=space)
    judge = kc.generative.DeepFeatureFilter(FILTER).calibrate(x, y, 0.01, space=space)
    print(f"Reconstruction error {np.abs(aeg(x, labels=y) - x).mean() / 255:.3f}; threshold {judge.threshold:.2f}")
    FOLDER.mkdir(exist_ok=True)
    for name, fuzzer in {
        "unsteered": kc.fuzzing.CAGFuzz(aeg, filter=judge),
        "steered": kc.fuzzing.CAGFuzz(aeg, threat, filter=judge, steer=True),
        "noise": kc.fuzzing.RandomNoise(threat),
    }.items():
        found = fuzzer(model, x, y, budget=CANDIDATES * len(x), batch_size=8, verbose=False)
        size = np.median(found.l2) / 255 if len(found) else np.nan
        print(f"{name}: {found.seeds['failing']} of {found.seeds['fuzzed']} seeds fail, at a median L2 of {size:.1f}")
        if len(found):
            found.plot(6).savefig(FOLDER / f"photos_{name}.png", dpi=150)
