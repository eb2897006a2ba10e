"""The figures of the studies."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure


def heat_map(r: np.ndarray, marks: np.ndarray, rows: Sequence[str], columns: Sequence[str], label: str) -> Figure:
    figure = Figure(figsize=(2.6 + 0.6 * len(columns), 1.6 + 0.4 * len(rows)), layout="constrained")
    panel = figure.subplots()
    figure.colorbar(panel.imshow(r, cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto"), label=label)
    for (row, column), value in np.ndenumerate(r):
        text = "?" if np.isnan(value) else f"{value:.2f}{marks[row, column]}"
        panel.text(column, row, text, ha="center", va="center", size=8, color="white" if abs(value) > 0.6 else "black")
    panel.set_xticks(range(len(columns)), columns, rotation=45, ha="right")
    panel.set_yticks(range(len(rows)), rows)
    return figure


def curves(panels: Mapping[str, Mapping[str, tuple[Any, Any, Any]]], across: str) -> Figure:
    """A panel per title, and in it a line per label, given as (x, mean, spread)."""
    columns = min(len(panels), 4)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(3 * columns, 2.5 * rows), layout="constrained")
    for number, (title, lines) in enumerate(panels.items(), 1):
        panel = figure.add_subplot(rows, columns, number, title=title, xlabel=across)
        for label, (x, mean, spread) in lines.items():
            panel.errorbar(x, mean, spread, marker=".", capsize=2, label=label)
    figure.axes[0].legend(fontsize=8)
    return figure
