"""Accuracy against the budget, and against rounds of hardening."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.ticker import MaxNLocator, PercentFormatter


def _accuracy_axes(ax: Any) -> Any:
    ax = plt.subplots(figsize=(5.5, 3.5), layout="constrained")[1] if ax is None else ax
    ax.set_ylim(-0.02, 1.02)
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.grid(alpha=0.3)
    return ax


def curve(
    eps: Sequence[float],
    accuracy: Sequence[float],
    intervals: Sequence[tuple[float, float]],
    norm: str,
    inputs: int,
    ax: Any = None,
) -> Any:
    ax = _accuracy_axes(ax)
    ax.plot(eps, accuracy, marker="o")
    ax.fill_between(eps, *zip(*intervals, strict=True), alpha=0.2, label=f"95% interval, {inputs:,} inputs")
    ax.set(xlabel=f"ε ({'L∞' if norm == 'linf' else 'L2'})", ylabel="Robust accuracy")
    ax.legend()
    return ax.figure


def rounds(accuracies: Mapping[str, Sequence[float]], fol: Sequence[Any]) -> Any:
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.5), layout="constrained")
    for label, values in accuracies.items():
        left.plot(values, marker="o", label=label)
    _accuracy_axes(left).set(xlabel="Round", ylabel="Accuracy")
    left.xaxis.set_major_locator(MaxNLocator(integer=True))
    left.legend()
    right.boxplot(fol, positions=range(len(fol)), showfliers=False)
    right.set(xlabel="Round", ylabel="FOL after PGD")
    return figure
