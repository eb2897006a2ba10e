"""C&W L2 against Foolbox, and JSMA against ART, on LeNet-5."""

import numpy as np
import tensorflow as tf

import kerascov as kc
from benchmarks import peers, shared
from benchmarks.common import race, report


def main():
    import foolbox
    from art.attacks.evasion import SaliencyMapMethod

    model, (x, y), found = shared.deepxplore_lenet(), shared.mnist(n=32), {}
    ours = kc.attacks.CW(steps=100, rounds=5, learning_rate=0.1, initial_constant=0.1, abort_early=False)
    theirs = foolbox.attacks.L2CarliniWagnerAttack(5, 100, 0.1, initial_const=0.1, abort_early=False)
    wrapped = peers.for_foolbox(model)
    sides = {
        "ours": lambda: found.update(ours=ours(model, x, y).x),
        "Foolbox": lambda: found.update(Foolbox=theirs.run(wrapped, tf.constant(x), tf.constant(y, tf.int64)).numpy()),
    }
    sides["ours"]()
    seconds = race(sides, 3, warm_up=False)
    distance = {
        side: np.median(np.where(peers.correct(model, v, y), np.inf, np.linalg.norm((v - x).reshape(32, -1), axis=1)))
        for side, v in found.items()
    }
    report("C&W, 5 rounds of 100 steps: speed / Foolbox", seconds["Foolbox"] / seconds["ours"], at_least=3)
    note = f"ours {distance['ours']:.3f}, Foolbox {distance['Foolbox']:.3f}"
    report("C&W: median L2 / Foolbox", distance["ours"] / distance["Foolbox"], at_most=1.02, note=note)

    x, y, found = x[:16], y[:16], {}
    target = np.argsort(model.predict(x, verbose=0), axis=1)[:, -2]
    art = SaliencyMapMethod(peers.for_art(model), theta=1.0, gamma=0.1, batch_size=16, verbose=False)
    sides = {
        "ours": lambda: found.update(ours=kc.attacks.JSMA()(model, x, y, target=target).x),
        "ART": lambda: found.update(ART=art.generate(x, np.eye(10)[target])),
    }
    seconds = race(sides, 3)
    note = ", ".join(f"{side} {peers.correct(model, v, target).sum()} of 16 on target" for side, v in found.items())
    report("JSMA: speed / ART", seconds["ART"] / seconds["ours"], at_least=10, note=note)
