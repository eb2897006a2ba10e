"""ResNet-20 on CIFAR-10 at L∞ 8/255, judged by the quick attacks on 500 test images.

python -m benchmarks.harden_resnet IMAGES EPOCHS [FILE]
"""

import sys
import time

import keras
import numpy as np

import kerascov as kc
from benchmarks import shared

if __name__ == "__main__":
    images, epochs = map(int, sys.argv[1:3])
    keras.utils.set_random_seed(0)
    model, threat, (x, y) = shared.resnet20(), kc.Threat(8, space=shared.CIFAR_SPACE), shared.cifar10("train")
    rows, started = np.random.permutation(len(x))[:images], time.process_time()
    trainer = kc.AdversarialTraining(model, threat, warmup=0.1, overshoot=1.25, lift_classes=True)
    trainer.compile()
    trainer.fit(x[rows], y[rows], batch_size=50, epochs=epochs, verbose=2)
    print(f"{(time.process_time() - started) / 60:.0f} minutes of CPU time")
    for path in sys.argv[3:]:
        model.save(path)
    x, y = shared.cifar10()
    print(f"Clean, on all test images: {np.mean(model.predict(x, verbose=0).argmax(1) == y):.2%}")
    result = kc.evaluate(model, x[:500], y[:500], threat, "quick")
    print(result, result.clean_per_class, flush=True)
