"""Commands from start to exit, with TensorFlow's oneDNN kernels against without them."""

import os
import subprocess
import sys
import tempfile

import numpy as np

from benchmarks import shared
from benchmarks.common import report, timed

LENET, RESNET = (shared.DATA / "models" / f"{name}_deephunter.h5" for name in ("mnist_lenet5", "cifar10_resnet20"))
PLAN = "--plan=measured=2000,attacked={},curve=0,fuzz=0,effort=0"
JOBS = {
    "audit, LeNet-5": ["audit", LENET, "mnist.npz", "--threat=linf", PLAN.format(2000)],
    "audit, ResNet-20": ["audit", RESNET, "cifar10.npz", "--threat=linf", PLAN.format(500), "--scale=1"],
    "harden, LeNet-5": ["harden", LENET, "mnist.npz", "--eps=0.1", "--rounds=1"],
}


def main():
    with tempfile.TemporaryDirectory() as folder:
        for name, load in {"mnist": shared.mnist, "cifar10": shared.cifar10}.items():
            x, y = load("train", 5000)
            np.savez(f"{folder}/{name}.npz", x=x, y=y)
        for name, arguments in JOBS.items():
            command, seconds = [sys.executable, "-m", "kerascov", *arguments], []
            for setting in "01":
                options = {"cwd": folder, "env": os.environ | {"TF_ENABLE_ONEDNN_OPTS": setting}}
                seconds.append(timed(lambda: subprocess.run(command, capture_output=True, check=True, **options))[0])  # noqa: B023
            report(
                f"{name}: speed with oneDNN / without",
                seconds[0] / seconds[1],
                note="{:.0f} s, then {:.0f} s".format(*seconds),
            )
