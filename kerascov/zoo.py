"""The architectures and data sets of the papers. Models are untrained, and take their weights from Keras's seed."""

from kerascov._src.studies.zoo.architectures import certifiable, googlenet, lenet, resnet, sadl, vgg
from kerascov._src.studies.zoo.datasets import cifar10, fashion_mnist, fashion_mnist_sample, mnist, svhn

__all__ = [
    "certifiable",
    "cifar10",
    "fashion_mnist",
    "fashion_mnist_sample",
    "googlenet",
    "lenet",
    "mnist",
    "resnet",
    "sadl",
    "svhn",
    "vgg",
]
