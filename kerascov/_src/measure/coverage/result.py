"""What a coverage measurement returns."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from kerascov._src.core.cost import Cost
from kerascov._src.core.errors import InputError, one_of
from kerascov._src.measure.coverage.state import CoverageState

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class CoverageResult(Mapping[str, float]):
    """Coverage by criterion name, as in `result["nc"]`. It describes a test suite, not robustness.

    Attributes:
        scores: The same values, as a plain dictionary.
        inputs: The size of the suite.
        settings: For each criterion, its parameters, layers, granularity and number of neurons.
        by_layer: `{criterion: {layer path: value}}`, for criteria that split by layer.
        uncovered: `{criterion: {layer path: indices of the neurons with no item covered}}`.
        growth: Arrays of equal length: "inputs", and each criterion's value after that many.
        details: What qualifies a value, such as dead neurons, or scores outside the buckets.
        skipped: The layers that could not be read, with the reason.
    """

    scores: dict[str, float]
    inputs: int = 0
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    by_layer: dict[str, dict[str, float]] = field(default_factory=dict)
    uncovered: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)
    growth: dict[str, np.ndarray] = field(default_factory=dict)
    details: dict[str, dict[str, Any]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    cost: Cost = field(default_factory=Cost)

    def __getitem__(self, name: str) -> float:
        if name not in self.scores:
            raise KeyError(f"{name!r} was not measured, only {list(self)}. Range criteria need a reference.")
        return self.scores[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.scores)

    def __len__(self) -> int:
        return len(self.scores)

    def __repr__(self) -> str:
        lines = [f"Coverage of {self.inputs:,} inputs"]
        for name, value in self.items():
            notes = self.settings.get(name, {}) | self.details.get(name, {})
            notes["layers"] = len(notes.get("layers", ()))
            shown = f"{value:,}" if isinstance(value, int) else f"{value:.4f}"
            text = ", ".join(f"{key}={note}" for key, note in notes.items() if key != "criterion")
            lines.append(f"  {name:<{max(map(len, self))}} {shown:>8}  {text}")
        return "\n".join(lines + [f"  left out: {path} {reason}" for path, reason in self.skipped.items()])

    def to_frame(self) -> "pd.DataFrame":
        """A column per criterion; a row per layer, then the row "all"."""
        import pandas as pd

        paths = list(dict.fromkeys(path for layers in self.by_layer.values() for path in layers))
        columns = {
            name: [*(self.by_layer.get(name, {}).get(path, np.nan) for path in paths), value]
            for name, value in self.items()
        }
        return pd.DataFrame(columns, index=pd.Index([*paths, "all"], name="layer"))

    def plot(self, kind: str = "layers") -> "Figure":
        """Draw coverage by layer ("layers"), by suite size ("growth"), or the neurons "uncovered"."""
        from kerascov._src.core.plots import coverage as plots

        one_of("kind", kind, ("layers", "growth", "uncovered"))
        if not self.inputs:
            raise InputError("The suite is empty, so there is nothing to plot. Call update(x) first.")
        if kind == "growth":
            return plots.growth(self.growth["inputs"], {name: self.growth[name] for name in self})
        if not (self.by_layer if kind == "layers" else self.uncovered):
            raise InputError(f"None of {list(self)} has such results for each layer. Use plot('growth').")
        if kind == "layers":
            return plots.by_layer(self.by_layer)
        return plots.uncovered(self.uncovered, {name: self.settings[name]["layers"] for name in self.uncovered})


def summarize(coverage_state: CoverageState, skipped: dict[str, str], cost: Cost) -> CoverageResult:
    settings, by_layer, uncovered, details = {}, {}, {}, {}
    for name, criterion in coverage_state.criteria.items():
        layout, state = coverage_state.layouts[name], coverage_state.states[name]
        settings[name] = {
            "criterion": type(criterion).__name__,
            **criterion.settings(),
            "granularity": layout.granularity,
            "layers": dict(zip(layout.paths, layout.widths, strict=True)),
            "neurons": layout.size,
        }
        if (parts := criterion.by_layer(state, layout)) is not None:
            by_layer[name] = dict(zip(layout.paths, map(float, parts), strict=True))
        if criterion.items_per_neuron and "covered" in state:
            idle = state["covered"].reshape(layout.size, -1).sum(axis=1) == 0
            uncovered[name] = {p: np.flatnonzero(idle[s]) for p, s in zip(layout.paths, layout.slices, strict=True)}
        if name in coverage_state.fitted or not criterion.needs_reference:
            details[name] = criterion.details(state, coverage_state.fitted.get(name))
    values = coverage_state.values()
    points = dict([*coverage_state.growth, (coverage_state.inputs, values)])
    growth = {"inputs": np.array(list(points))} | {n: np.array([p[n] for p in points.values()]) for n in values}
    details = {name: notes for name, notes in details.items() if notes}
    return CoverageResult(
        values, coverage_state.inputs, settings, by_layer, uncovered, growth, details, dict(skipped), cost
    )
