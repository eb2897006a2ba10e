"""PGD with every step run, against the bare gradient loop, Foolbox and ART."""

import numpy as np
import tensorflow as tf

import kerascov as kc
from benchmarks import peers, shared
from benchmarks.common import race, report


def bare_loop(model, x, y, steps, batch_size):
    """Sign steps and a clip, with no start, no judging and no checks."""
    logits = shared.logits_of(model)

    @tf.function
    def loop(x0, labels):
        x = x0
        for _ in tf.range(steps):
            with tf.GradientTape() as tape:
                tape.watch(x)
                loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits(x, training=False))
            x = tf.clip_by_value(x + 0.01 * tf.sign(tape.gradient(loss, x)), x0 - 0.1, x0 + 0.1)
        return x

    return lambda: [loop(x[i : i + batch_size], y[i : i + batch_size]).numpy() for i in range(0, len(x), batch_size)]


def main():
    import foolbox
    from art.attacks.evasion import ProjectedGradientDescent

    lenet, (x, y), threat = shared.deepxplore_lenet(), shared.mnist(n=512), kc.Threat(0.1)
    for steps in (40, 10):
        attack = kc.attacks.PGD(threat, steps)
        seconds = race({"ours": lambda a=attack: a(lenet, x, y), "bare": bare_loop(lenet, x, y, steps, 256)}, 7)
        report(f"PGD-{steps}, LeNet-5: time / bare gradient loop", seconds["ours"] / seconds["bare"], at_most=1.1)

    theirs = foolbox.attacks.LinfPGD(abs_stepsize=0.025, steps=10), peers.for_foolbox(lenet)
    art = ProjectedGradientDescent(
        peers.for_art(lenet), np.inf, 0.1, 0.025, max_iter=10, num_random_init=1, batch_size=256, verbose=False
    )
    sides = {
        "ours": lambda: attack(lenet, x, y),
        "Foolbox": lambda: theirs[0](theirs[1], tf.constant(x), tf.constant(y), epsilons=0.1),
        "ART": lambda: art.generate(x, y),
    }
    seconds = race(sides, 3)
    for peer in ("Foolbox", "ART"):
        report(f"PGD-10, LeNet-5: speed / {peer}", seconds[peer] / seconds["ours"], at_least=2)

    resnet, (images, labels) = shared.resnet20(), shared.cifar10(n=32)
    deep = kc.attacks.PGD(kc.Threat(8, space=shared.CIFAR_SPACE), 40)
    seconds = race({"ours": lambda: deep(resnet, images, labels), "bare": bare_loop(resnet, images, labels, 40, 32)}, 5)
    report("PGD-40, ResNet-20: time / bare gradient loop", seconds["ours"] / seconds["bare"], at_most=1.1)
