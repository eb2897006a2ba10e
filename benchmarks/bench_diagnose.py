"""How often `diagnose` names the right cause from 200 test images, against 2,000 training images."""

from collections import Counter

import numpy as np

import kerascov as kc
from benchmarks import shared

TRIALS, CLEAN_TRIALS = 20, 100
RNG = np.random.default_rng(0)


def measure(name, train, test, mistakes):
    print(f"{name}: at least 95% for each mistake, and 99% for none")
    for cause, label, spoil in [(None, "clean", lambda x: x), *mistakes]:
        trials = TRIALS if cause else CLEAN_TRIALS
        found = [
            kc.serving.diagnose(RNG.choice(train, 2000, replace=False), spoil(RNG.choice(test, 200, replace=False)))
            for _ in range(trials)
        ]
        causes, effects = Counter(one.cause for one in found), [one.effect for one in found]
        right = causes.pop(cause, 0)
        print(
            f"  {label:<28} {cause!s:<14} {right}/{trials}  effect {min(effects):.2f} to {max(effects):.2f}",
            *causes.items(),
            flush=True,
        )


def main():
    layouts = [
        ("layout", "channels first", lambda x: x.transpose(0, 3, 1, 2)),
        ("layout", "height and width swapped", lambda x: x.transpose(0, 2, 1, 3)),
    ]
    mistakes = [
        ("scale", "0..255", lambda x: 255 * x),
        ("scale", "divided by 255 twice", lambda x: x / 255),
        ("normalisation", "standardised", lambda x: (x - 0.13) / 0.31),
        ("normalisation", "-1..1", lambda x: 2 * x - 1),
        ("inverted", "inverted", lambda x: 1 - x),
    ]
    measure("MNIST", shared.mnist("train")[0], shared.mnist()[0], mistakes + layouts)

    def in_pixels(change):
        return lambda x: space.from_pixels(change(space.to_pixels(x)))

    space = shared.CIFAR_SPACE
    mistakes = [
        ("scale", "0..1, then normalised", in_pixels(lambda p: p / 255)),
        ("channel_order", "BGR before normalising", in_pixels(lambda p: p[..., ::-1])),
        ("channel_order", "BGR after normalising", lambda x: x[..., ::-1]),
        ("normalisation", "not normalised", space.to_pixels),
        ("normalisation", "normalised twice", space.from_pixels),
        ("inverted", "inverted", in_pixels(lambda p: 255 - p)),
        ("layout", "reshaped, not transposed", lambda x: x.transpose(0, 3, 1, 2).reshape(x.shape)),
    ]
    measure("CIFAR-10", shared.cifar10("train")[0], shared.cifar10()[0], mistakes + layouts)
