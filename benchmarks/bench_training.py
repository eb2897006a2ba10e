"""Adversarial training of LeNet-5 with PGD-5 and batches of 100, against ART's Madry trainer."""

import keras
import numpy as np

import kerascov as kc
from benchmarks import peers, shared
from benchmarks.common import race, report


def main():
    from art.defences.trainer import AdversarialTrainerMadryPGD

    x, y = shared.mnist("train", 10_000)
    trainer = kc.AdversarialTraining(shared.deepxplore_lenet(), kc.Threat(0.3), steps=5)
    trainer.compile()
    classifier = peers.for_art(shared.deepxplore_lenet(), keras.optimizers.Adam())
    art = AdversarialTrainerMadryPGD(classifier, 1, 100, eps=0.3, eps_step=0.12, max_iter=5)
    sides = {
        "ours": lambda: trainer.fit(x, y, batch_size=100, verbose=0),
        "ART": lambda: art.fit(x[:1000], np.eye(10)[y[:1000]]),
    }
    seconds = race(sides, 3, warm_up=False)
    ours, theirs = 10_000 / seconds["ours"], 1000 / seconds["ART"]
    report("PGD-5 training: examples a second / ART", ours / theirs, at_least=8, note=f"{ours:.0f} and {theirs:.0f}")
