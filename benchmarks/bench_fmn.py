"""FMN against Foolbox's, each with its default number of steps, on LeNet-5 and 64 MNIST images."""

import numpy as np
import tensorflow as tf

import kerascov as kc
from benchmarks import peers, shared
from benchmarks.common import race, report

# Foolbox's name, the order of the norm, and the best of the step sizes that were tried for Foolbox.
NORMS = {"linf": ("LInf", np.inf, 10.0), "l2": ("L2", 2, 1.0), "l1": ("L1", 1, 1.0), "l0": ("L0", 0, 1.0)}


def race_in(norm, model, x, y):
    import foolbox

    (name, order, step_size), wrapped, found = NORMS[norm], peers.for_foolbox(model), {}
    theirs = getattr(foolbox.attacks, f"{name}FMNAttack")(max_stepsize=step_size)
    sides = {
        "ours": lambda: found.update(ours=kc.attacks.FMN(norm)(model, x, y).x),
        "Foolbox": lambda: found.update(Foolbox=theirs.run(wrapped, tf.constant(x), tf.constant(y, tf.int64)).numpy()),
    }
    sides["ours"]()
    seconds, distance = race(sides, 3, warm_up=False), {}
    for side, points in found.items():
        sizes = np.linalg.norm((points - x).reshape(len(x), -1), order, axis=1)
        distance[side] = np.median(np.where(peers.correct(model, points, y), np.inf, sizes))
    report(f"FMN in {norm}: speed / Foolbox", seconds["Foolbox"] / seconds["ours"], at_least=3)
    note = f"ours {distance['ours']:.4g}, Foolbox {distance['Foolbox']:.4g}"
    report(f"FMN in {norm}: median distance / Foolbox", distance["ours"] / distance["Foolbox"], at_most=1.02, note=note)


def main():
    model = shared.deepxplore_lenet()
    for norm in NORMS:
        race_in(norm, model, *shared.mnist(n=64))
