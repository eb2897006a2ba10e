"""`kerascov audit` with default settings on LeNet-5, from start to exit."""

import json
import subprocess
import sys
import tempfile

from benchmarks import shared
from benchmarks.common import report, timed


def audit(name, model, data, *flags):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "kerascov", "audit", shared.DATA / "models" / model, shared.DATA / data]
        command += [*flags, "--json", "--out", f"{folder}/report.html"]
        seconds, done = timed(lambda: subprocess.run(command, capture_output=True, check=True))
    found = json.loads(done.stdout)
    report(f"{name}: {seconds:.0f} s / 3 minutes", seconds / 180, at_most=1)
    print(f"  {found['verdict']} {found['settings']['plan']}", *found["warnings"])


def main():
    audit("LeNet-5", "mnist_lenet5_deephunter.h5", "mnist.npz")
