"""Robust accuracy of an undefended model by PGD-40, against CleverHans."""

import keras
import numpy as np

import kerascov as kc
from benchmarks import peers, shared
from benchmarks.common import race, report


def compare(name, model, x, y, eps):
    from cleverhans.tf2.attacks.projected_gradient_descent import projected_gradient_descent

    threat, logits, figures = kc.Threat(eps), shared.logits_of(model), {}
    attack = kc.attacks.PGD(threat, 40, eps / 10, random_start=False)

    def ours():
        figures["ours"] = kc.evaluate(model, x, y, threat, [attack]).robust_accuracy

    def theirs():
        options = {"clip_min": 0.0, "clip_max": 1.0, "sanity_checks": False}
        found = [
            projected_gradient_descent(logits, x[i : i + 256], eps, eps / 10, 40, np.inf, y=y[i : i + 256], **options)
            for i in range(0, len(x), 256)
        ]
        figures["CleverHans"] = np.mean(peers.correct(model, np.concatenate(found), y) & peers.correct(model, x, y))

    seconds = race({"ours": ours, "CleverHans": theirs}, 3)
    note = ", ".join(f"{side} {figure:.1%}" for side, figure in figures.items())
    report(f"{name}, L∞ {eps}: speed / CleverHans", seconds["CleverHans"] / seconds["ours"], at_least=5, note=note)


def main():
    (x, y), (x_test, y_test) = kc.zoo.fashion_mnist_sample()
    keras.utils.set_random_seed(0)
    model = kc.zoo.lenet(5)
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(x, y, epochs=10, verbose=0)
    compare("Fashion-MNIST LeNet-5", model, x_test, y_test, 0.1)
    compare("MNIST LeNet-5", shared.deepxplore_lenet(), *shared.mnist(n=1024), 0.3)
