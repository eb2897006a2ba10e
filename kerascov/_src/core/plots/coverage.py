"""Coverage by layer, by suite size and by neuron."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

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
