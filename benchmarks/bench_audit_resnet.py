"""`kerascov audit` with default settings on ResNet-20, from start to exit."""

from benchmarks.bench_audit import audit


def main():
    scaling = "--mean=125.307,122.95,113.865", "--std=62.9932,62.0887,66.7048"
    audit("ResNet-20", "cifar10_resnet20_deephunter.h5", "cifar10.npz", *scaling)
