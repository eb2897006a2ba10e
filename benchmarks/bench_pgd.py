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
        seconds = race(
            {
                "ours": lambda a=attack: a(lenet, x[:256], y[:256]),
                "bare": bare_loop(lenet, x[:256], y[:256], steps, 256),
            },
            11,
        )
        report(f"PGD-{steps}, LeNet-5: time / bare gradient loop", seconds["ours"] / seconds["bare"], at_most=1.1)

    theirs = foolbox.attacks.LinfPGD(abs_stepsize=0.025, steps=10), peers.for_foolbox(lenet)
    art = ProjectedGradientDescent(
        peers.for_art(lenet), np.inf, 0.1, 0.025, max_iter=10, num_random_init=1, batch_size=256, verbose=False
    )
    sides = {
        "ours": lambda: attack(lenet, x, y),
        "Foolbox": lambda: theirs[0](theirs[1], tf.constant(x), tf.constant(y, tf.int64), epsilons=0.1),
        "ART": lambda: art.generate(x, y),
    }
    seconds = race(sides, 5)
    for peer in ("Foolbox", "ART"):
        report(f"PGD-10, LeNet-5: speed / {peer}", seconds[peer] / seconds["ours"], at_least=2)
