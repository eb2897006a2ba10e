"""ResNet-20 on CIFAR-10 at L∞ 8/255, fine-tuned with default settings, and judged by APGD-CE on 200 images.

python -m benchmarks.harden_resnet IMAGES EPOCHS
"""

import sys
import time

import keras
import numpy as np

import kerascov as kc
from benchmarks import shared

if __name__ == "__main__":
    images, epochs = map(int, sys.argv[1:])
    keras.utils.set_random_seed(0)
    model, threat, (x, y) = shared.resnet20(), kc.Threat(8, space=shared.CIFAR_SPACE), shared.cifar10("train")
    rows, trainer, started = (
        np.random.permutation(len(x))[:images],
        kc.AdversarialTraining(model, threat),
        time.process_time(),
    )
    trainer.compile()
    trainer.fit(x[rows], y[rows], batch_size=50, epochs=epochs, verbose=2)
    print(f"{(time.process_time() - started) / 60:.0f} minutes of CPU time")
    print(kc.evaluate(model, *shared.cifar10(n=200), threat, [kc.attacks.APGD(threat)]))
