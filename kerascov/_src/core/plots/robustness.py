"""Accuracy against the budget, against rounds of hardening, and by variation."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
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


def margins(values: Any) -> Any:
    figure, ax = plt.subplots(figsize=(5.5, 3.5), layout="constrained")
    ax.hist(values, bins=40)
    ax.axvline(0, color="black")
    ax.set(xlabel="Proved margin (certified to the right of the line)", ylabel="Inputs")
    return figure


def heat_map(rows: Sequence[str], columns: Sequence[Any], values: Any, title: str, across: str, ax: Any = None) -> Any:
    size = max(5.5, 2.8 + 0.27 * len(columns)), 1.3 + 0.27 * len(rows)
    ax = plt.subplots(figsize=size, layout="constrained")[1] if ax is None else ax
    image = ax.imshow(values, vmin=0, vmax=1, cmap="viridis", aspect="auto")
    ax.set_xticks(range(len(columns)), list(map(str, columns)), rotation=0 if len(columns) <= 5 else 90)
    ax.set_yticks(range(len(rows)), rows)
    ax.set_xlabel(across)
    ax.set_title(title, fontsize=10)
    if len(columns) <= 8:
        for (row, column), value in np.ndenumerate(values):
            ax.text(column, row, f"{value:.0%}", ha="center", va="center", color="black" if value > 0.6 else "white")
    ax.figure.colorbar(image, ax=ax, format=PercentFormatter(1))
    return ax.figure
