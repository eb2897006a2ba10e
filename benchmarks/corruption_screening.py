"""Ways to train a CIFAR-10 LeNet against corruptions, at an equal number of passes through it.

python -m benchmarks.corruption_screening [RECIPE ...]
"""

import sys

import keras
import numpy as np

import kerascov as kc
from benchmarks import shared

#: ImageNet-C keeps the first three apart for validation. The fourth stands for its digital kinds.
UNSEEN = ("speckle_noise", "gaussian_blur", "saturate", "pixelate")
SEEN = [name for name in kc.threats.Corruptions.NAMES if name not in UNSEEN]
PASSES, BATCH, SEEDS = 180_000, 50, 3
_UPDATE = 3  # in forward passes: a backward pass takes about two

threat = kc.threats.Corruptions(SEEN, space=shared.CIFAR_SPACE)


def trained(model: keras.Model, x: np.ndarray, y: np.ndarray, passes: int, seed: int, draws: int = 0) -> None:
    """On the arrays as they are, or on the worst of so many draws."""
    count = passes // (_UPDATE + draws * (draws > 1))
    rows = np.resize(np.random.default_rng(seed).permutation(len(x)), count)
    rate = keras.optimizers.schedules.CosineDecay(
        0.0, 0.9 * count / BATCH, warmup_target=1e-3, warmup_steps=count // 500
    )
    trainer = kc.AdversarialTraining(model, threat, steps=draws, seed=seed) if draws else model
    trainer.compile(keras.optimizers.Adam(rate), None if draws else "sparse_categorical_crossentropy")
    trainer.fit(x[rows], y[rows], batch_size=BATCH, shuffle=False, verbose=0)


def mixed(changed: np.ndarray, x: np.ndarray, y: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """With as many clean images as the threat's own training has."""
    clean = np.random.default_rng(seed).random(len(x)) < threat.clean_share
    return np.where(clean[:, None, None, None], x, changed), y


def augmix(model: keras.Model, x: np.ndarray, y: np.ndarray, seed: int) -> None:
    layer, pixels = keras.layers.AugMix((0, 255), seed=seed), shared.CIFAR_SPACE.to_pixels(x)
    rows = np.resize(np.arange(len(x)), PASSES // _UPDATE)
    changed = keras.Sequential([keras.layers.Lambda(lambda images: layer(images, training=True))]).predict(
        pixels[rows], batch_size=BATCH, verbose=0
    )
    trained(model, *mixed(shared.CIFAR_SPACE.from_pixels(changed), x[rows], y[rows], seed), PASSES, seed)


def selected(model: keras.Model, x: np.ndarray, y: np.ndarray, seed: int) -> None:
    """RobOT's BE-ST keeps half of the draws. Without a gradient attack there is no FOL, so it ranks by DeepGini."""
    rows = np.resize(np.arange(len(x)), 2 * PASSES // (_UPDATE + 2))
    parts = [threat.sample(x[part], seed=100 * seed + i) for i, part in enumerate(np.array_split(rows, 8))]
    pool = np.concatenate(parts)
    kept = kc.selection.select(model, (pool, y[rows]), len(rows) // 2, "deep_gini", "be_st", seed=seed).indices
    trained(model, *mixed(pool[kept], x[rows[kept]], y[rows[kept]], seed), PASSES - len(rows), seed)


RECIPES = {
    "none": lambda model, x, y, seed: None,
    "clean": lambda model, x, y, seed: trained(model, x, y, PASSES, seed),
    "random": lambda model, x, y, seed: trained(model, x, y, PASSES, seed, 1),
    "worst_of_2": lambda model, x, y, seed: trained(model, x, y, PASSES, seed, 2),
    "worst_of_4": lambda model, x, y, seed: trained(model, x, y, PASSES, seed, 4),
    "be_st": selected,
    "augmix": augmix,
}

if __name__ == "__main__":
    train, test = shared.cifar10("train"), shared.cifar10(n=600)
    model = kc.load_model(shared.DATA / "models" / "cifar10_lenet_onepixel.h5")
    start, everything = model.get_weights(), kc.threats.Corruptions(severities=(1, 3, 5), space=shared.CIFAR_SPACE)
    print("Accuracy in %: clean, seen kinds, unseen kinds, worst case")
    for name in sys.argv[1:] or RECIPES:
        for seed in range(1 if name == "none" else SEEDS):
            model.set_weights(start)
            RECIPES[name](model, *train, seed)
            found = kc.sweep(model, *test, everything, seen=threat)
            figures = found.clean_accuracy, found.seen_accuracy, found.unseen_accuracy, found.robust_accuracy
            print(f"{name:<12}", *(f"{100 * one:6.1f}" for one in figures), flush=True)
