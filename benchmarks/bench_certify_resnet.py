"""CROWN on VNN-COMP's ResNet-2b, beside the figures published for all of CIFAR-10's test images."""

import time

import numpy as np

import kerascov as kc
from benchmarks import shared
from benchmarks.common import report

PUBLISHED = {1: 0.5716, 2: 0.2688}


def main() -> None:
    model = kc.load_model(shared.DATA / "models" / "cifar10_resnet2b_vnncomp.keras")
    with np.load(shared.DATA / "cifar10.npz") as stored:
        x, y = stored["x_test"][:1000] / np.float32(255), stored["y_test"][:1000]
    for levels, published in PUBLISHED.items():
        threat, start = kc.Threat(levels / 255), time.process_time()
        crown = kc.certify(model, x, y, threat, "crown")
        note = f"published: {published:.2%}; {time.process_time() - start:.0f} s of CPU"
        report(
            f"CROWN at {levels}/255, % proved", 100 * crown.certified_accuracy, at_least=100 * published - 3, note=note
        )
        left = np.flatnonzero(crown.correct & ~crown.certified)
        left = left[left < 300]
        more = int(kc.certify(model, x[left], y[left], threat).certified.sum())
        report(f"auto at {levels}/255, further proofs among the first 300", more, at_least=1)
