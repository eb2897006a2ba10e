"""CROWN on VNN-COMP's ResNet-2b, beside the figures published for all of CIFAR-10's test images."""

import numpy as np

import kerascov as kc
from benchmarks import shared
from benchmarks.common import report, timed

PUBLISHED = {1: 0.5716, 2: 0.2688}


def main() -> None:
    model = kc.load_model(shared.DATA / "models" / "cifar10_resnet2b_vnncomp.keras")
    with np.load(shared.DATA / "cifar10.npz") as stored:
        x, y = stored["x_test"][:1000] / np.float32(255), stored["y_test"][:1000]
    for levels, published in PUBLISHED.items():
        least = published - 0.03
        for method in ("crown", "auto"):
            seconds, proof = timed(lambda e=levels, m=method: kc.certify(model, x, y, kc.Threat(e / 255), m))
            note = f"published for CROWN: {published:.2%}; {seconds:.0f} s"
            report(f"{method} at {levels}/255, certified accuracy", proof.certified_accuracy, at_least=least, note=note)
            least = proof.certified_accuracy + 0.001
