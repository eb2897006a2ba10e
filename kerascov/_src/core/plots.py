"""Figures from plain arrays, which results offer as `plot()`."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from PIL import Image

_MOST_LABELS = 60
_COLUMNS = 512  # wider layers are shown in this many groups of neurons


def by_layer(values: Mapping[str, Mapping[str, float]]) -> Figure:
    """One panel of bars per criterion, with the layers in the order in which they run."""
    paths = list(dict.fromkeys(path for layers in values.values() for path in layers))
    figure, panels = _panels(len(values), paths)
    for panel, (name, layers) in zip(panels, values.items(), strict=True):
        panel.barh([paths.index(path) for path in layers], list(layers.values()))
        panel.set(title=name, xlim=(0, max(1.0, *layers.values())))
    return figure


def growth(inputs: np.ndarray, values: Mapping[str, np.ndarray]) -> Figure:
    """Shares in one panel, and each count or unbounded measure in its own."""
    unbounded = [[name] for name, curve in values.items() if curve.max() > 1]
    groups = [group for group in ([name for name in values if [name] not in unbounded], *unbounded) if group]
    figure = Figure(figsize=(4.2 * len(groups), 3.2), layout="constrained")
    for panel, names in zip(figure.subplots(1, len(groups), squeeze=False)[0], groups, strict=True):
        for name in names:
            panel.plot(inputs, values[name], marker=".", label=name)
        panel.set(xlabel="inputs in the suite", ylabel="coverage", xscale="log", ylim=(0, None))
        panel.legend()
    return figure


def uncovered(neurons: Mapping[str, Mapping[str, np.ndarray]], widths: Mapping[str, Mapping[str, int]]) -> Figure:
    """One strip per layer, stretched to full width, dark where neurons were never covered."""
    paths = list(dict.fromkeys(path for layers in neurons.values() for path in layers))
    figure, panels = _panels(len(neurons), paths)
    for panel, (name, layers) in zip(panels, neurons.items(), strict=True):
        image = np.full((len(paths), _COLUMNS), np.nan)
        for path, indices in layers.items():
            idle = np.zeros(widths[name][path])
            idle[indices] = 1
            starts = np.arange(_COLUMNS) * len(idle) // _COLUMNS
            image[paths.index(path)] = np.add.reduceat(idle, starts) / np.diff(starts, append=len(idle)).clip(1)
        panel.imshow(image, cmap="Reds", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
        count, total = sum(map(len, layers.values())), sum(widths[name].values())
        panel.set(title=f"{name}: {count:,} of {total:,}", xticks=[], xlabel="neurons never covered")
    return figure


def _panels(count: int, paths: list[str]) -> tuple[Figure, Any]:
    figure = Figure(figsize=(2 + 2 * count, 1.2 + 0.22 * min(len(paths), _MOST_LABELS)), layout="constrained")
    panels = figure.subplots(1, count, sharey=True, squeeze=False)[0]
    step = -(-len(paths) // _MOST_LABELS)
    panels[0].set_yticks(range(0, len(paths), step), paths[::step], fontsize=8)
    panels[0].set_ylim(len(paths) - 0.5, -0.5)
    return figure, panels


def gallery(
    rows: Mapping[str, np.ndarray], captions: Mapping[str, Sequence[str]] | None = None, as_curves: bool = False
) -> Figure:
    """One labelled row per entry; `captions` puts a line of text over each image of a row."""
    columns = max(len(images) for images in rows.values())
    figure = Figure(figsize=(1.05 * columns + 0.4, 1.25 * len(rows)), layout="constrained")
    for axes, (name, images) in zip(figure.subplots(len(rows), columns, squeeze=False), rows.items(), strict=True):
        for axis, image in zip(axes, images, strict=True):
            if as_curves:
                axis.plot(image, linewidth=0.6)
            else:
                axis.imshow(np.asarray(picture(image)), cmap="gray", vmin=0, vmax=255, interpolation="nearest")
            axis.set(xticks=[], yticks=[])
        for axis, text in zip(axes, (captions or {}).get(name, ()), strict=False):
            axis.set_title(text, fontsize=8)
        axes[0].set_ylabel(name, fontsize=9)
    return figure


def picture(image: np.ndarray) -> Image.Image:
    """One image, rounded to 8 bits."""
    pixels = np.rint(np.clip(image, 0, 1) * 255).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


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


def study_heat_map(r: np.ndarray, marks: np.ndarray, rows: Sequence[str], columns: Sequence[str], label: str) -> Figure:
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
