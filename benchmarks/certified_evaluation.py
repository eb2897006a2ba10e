"""`python -m benchmarks.certified_evaluation FILE IMAGES`: `evaluate` with and without proofs, MNIST at L∞ 0.3.

FILE is a model that `benchmarks.certified_training` saved.
"""

import sys
import time

import kerascov as kc
from benchmarks import shared
from benchmarks.common import report

if __name__ == "__main__":
    model, (x, y), seconds = kc.load_model(sys.argv[1]), shared.mnist(n=int(sys.argv[2])), []
    for certify in (True, False):
        start = time.process_time()
        result = kc.evaluate(model, x, y, kc.Threat(0.3), certify=certify)
        seconds.append(time.process_time() - start)
        print(
            f"certify={certify}: {result.robust_accuracy:.1%} robust, {result.verdicts}, {seconds[-1]:.0f} s",
            flush=True,
        )
    report("evaluate, CPU time without / with proofs", seconds[1] / seconds[0], at_least=5)
