"""Counting and sampling by class, so that a rare class is not lost in an average."""

import numpy as np


def in_turns(labels: np.ndarray) -> np.ndarray:
    """An order of the rows in which the classes take turns, so that its start has as many of each as it can."""
    order = np.argsort(labels, kind="stable")
    turn = np.empty(len(labels), np.int64)
    turn[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return np.argsort(turn, kind="stable")


def class_means(values: np.ndarray, labels: np.ndarray, classes: int = 0) -> np.ndarray:
    """NaN for a class without rows."""
    counts = np.bincount(labels, minlength=classes)
    return np.bincount(labels, values, classes) / np.where(counts, counts, np.nan)


def gmean(hits: np.ndarray, counts: np.ndarray) -> float:
    """The geometric mean of the classes' accuracies, which is near 0 if one class is given up.

    Half a hit and half a miss are added to each, so that one class at 0 does not hide the others.
    """
    return float(np.exp(np.log((hits + 0.5) / (counts + 1))[counts > 0].mean()))
