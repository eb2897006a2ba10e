"""`python -m benchmarks.certified_training {scratch,lenet} EPOCHS [FILE]`: MNIST at L∞ 0.3, with the defaults.

It is judged by interval bounds on all 10,000 test images. With a FILE, the model is saved there.
"""

import sys
import time

import keras

import kerascov as kc
from benchmarks import shared

THREAT = kc.Threat(0.3)


def trained(start: str, epochs: int) -> keras.Model:
    keras.utils.set_random_seed(0)
    model, began = kc.zoo.certifiable() if start == "scratch" else shared.deepxplore_lenet(5), time.process_time()
    trainer = kc.AdversarialTraining(model, THREAT, "certified")
    trainer.compile()
    trainer.fit(*shared.mnist("train"), batch_size=100, epochs=epochs, verbose=2)
    proof = kc.certify(model, *shared.mnist(), THREAT, "ibp")
    print(
        f"{model.count_params():,} parameters, {(time.process_time() - began) / 60:.1f} minutes of CPU time: "
        f"{proof.clean_accuracy:.2%} clean, {proof.certified_accuracy:.2%} certified"
    )
    return model


if __name__ == "__main__":
    model = trained(sys.argv[1], int(sys.argv[2]))
    for path in sys.argv[3:]:
        model.save(path)
