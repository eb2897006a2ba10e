"""APGD-CE 100, APGD-DLR 100 and Square 1,000 on the robust CNN at L∞ 0.3, against ART.

`make bench` takes 64 images to stay under two minutes. For the long runs:

    python -m benchmarks.bench_cascade 200             # both sides on 200 images
    python -m benchmarks.bench_cascade 1000 standard   # our default cascade, with and without giving up
    python -m benchmarks.bench_cascade 1000 standard MODEL.keras EPS   # the same on another MNIST model
"""

import sys

import numpy as np

import kerascov as kc
from benchmarks import peers, shared
from benchmarks.common import report, timed

THREAT = kc.Threat(0.3)


def art(model, x, y):
    from art.attacks.evasion import AutoProjectedGradientDescent, SquareAttack

    np.random.seed(0)
    classifier, common = peers.for_art(model), {"eps": 0.3, "batch_size": 256, "verbose": False}
    attacks = [
        AutoProjectedGradientDescent(classifier, eps_step=0.6, max_iter=100, nb_random_init=1, loss_type=loss, **common)
        for loss in ("cross_entropy", "difference_logits_ratio")
    ]
    standing = np.flatnonzero(peers.correct(model, x, y))
    for attack in [*attacks, SquareAttack(classifier, max_iter=1000, **common)]:
        standing = standing[peers.correct(model, attack.generate(x[standing], np.eye(10)[y[standing]]), y[standing])]
    return len(standing) / len(x)


def main(images=64):
    model, (x, y) = shared.robust_cnn(), shared.mnist(n=images)
    attacks = [kc.attacks.APGD(THREAT), kc.attacks.APGD(THREAT, loss="dlr"), kc.attacks.Square(THREAT, 1000)]
    ours, result = timed(lambda: kc.evaluate(model, x, y, THREAT, attacks))
    theirs, figure = timed(lambda: art(model, x, y))
    note = f"ours {result.robust_accuracy:.1%} in {ours:.0f} s, ART {figure:.1%} in {theirs:.0f} s"
    report(f"Robust CNN, {images} images, ART's budget: speed / ART", theirs / ours, at_least=4, note=note)


def standard(images, path=None, eps=0.3):
    model, threat = kc.load_model(path) if path else shared.robust_cnn(), kc.Threat(float(eps))
    x, y = shared.mnist(n=images)
    x = x.reshape(-1, *model.input_shape[1:])
    gradients = kc.attacks.PGD(threat, 10), kc.attacks.APGD(threat), kc.attacks.APGD(threat, loss="targeted")
    search = kc.attacks.Square if x.ndim == 4 else kc.attacks.RandomSearch
    seconds = []
    for attacks in ("standard", [*gradients, search(threat, rescale=False)]):
        taken, result = timed(lambda attacks=attacks: kc.evaluate(model, x, y, threat, attacks, checks=True))
        print(result, result.to_frame().to_string(), f"First 200: {result.robust[:200].mean():.1%}", sep="\n")
        seconds.append(taken)
    note = "{:.0f} s against {:.0f} s".format(*seconds)
    report("Giving up on hopeless inputs: speed / every step run", seconds[1] / seconds[0], at_least=2, note=note)


if __name__ == "__main__":
    standard(int(sys.argv[1]), *sys.argv[3:]) if sys.argv[2:3] == ["standard"] else main(int(sys.argv[1]))
