"""Architectures and data to try things on."""

from kerascov.zoo.datasets import fashion_mnist_sample
from kerascov.zoo.lenets import lenet

__all__ = ["fashion_mnist_sample", "lenet"]
