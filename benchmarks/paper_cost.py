"""An estimate of the studies' cost at the paper size on MNIST: their work, over each model's measured training speed.

Work is in training examples. A gradient counts as one and a forward pass as a third. Fuzzing and coverage are left out.
"""

import functools
import time

import keras
import numpy as np

import kerascov as kc
from kerascov._src.studies.sizes import SIZES, default_models
from kerascov._src.studies.zoo.architectures import BY_NAME

IMAGES, SHAPE = 60_000, (28, 28, 1)
JUDGING = 500 * (1000 + 5000 / 3)  # supposing that half of the 1,000 inputs survive the standard cascade at ε/3


def work(study):
    """For one model and seed."""
    size = SIZES[study]["paper"]
    trained, retrained = size.epochs * IMAGES, size.retraining_epochs * IMAGES
    if study == "yan":
        adversarial = 2 * size.adversarial_epochs * IMAGES  # one step from each input's last perturbation
        return trained + (size.steps + 2) * retrained + adversarial + 3 * JUDGING
    if study == "dong":
        attacks = 3 * IMAGES * (1 + size.cw_steps + 80)  # three strengths of FGSM, C&W and JSMA
        clever = len(size.clever_norms) * size.clever_inputs * size.clever_batches * size.clever_samples * 9
        return trained + 3 * 4 * retrained + attacks + 4 * clever + 5 * JUDGING
    if study == "robot":
        retrainings = 5 * len(size.percents) + 9 * len(size.fuzzer_percents) + 5 * len(size.passes)
        return trained + 1.1 * retrainings * retrained + JUDGING
    return 5 * trained + 4 * retrained + 3 * JUDGING


def seconds_per_example(step, size):
    x, y = np.zeros((size, *SHAPE), "float32"), np.zeros(size, "int32")
    step(x, y)
    started = time.process_time()
    step(x, y)
    return (time.process_time() - started) / size


@functools.cache
def training(name):
    builder, version = BY_NAME[name]
    model = builder(version, input_shape=SHAPE)
    model.compile(keras.optimizers.Adam(), "sparse_categorical_crossentropy")
    return seconds_per_example(model.train_on_batch, 256 if builder is kc.zoo.lenet else 32)


def generator():
    aeg = kc.generative.AEG(SHAPE, "paper")
    aeg.compile()
    steps = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: steps.append(time.process_time()))
    aeg.fit(np.zeros((8, *SHAPE), "float32"), epochs=2, callbacks=[clock], verbose=0)
    return (steps[1] - steps[0]) / 8 * IMAGES * SIZES["cagfuzz"]["paper"].generator_epochs


if __name__ == "__main__":
    for study, sizes in SIZES.items():
        seconds = work(study) * sum(map(training, default_models(study, "paper", "mnist", colour=False)))
        seconds = sizes["paper"].seeds * seconds + (generator() if study == "cagfuzz" else 0)  # one for all seeds
        print(f"{study}: about {seconds / 3600:,.0f} core-hours", flush=True)
