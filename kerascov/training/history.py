"""What `harden` reports."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kerascov.core.cost import Cost
from kerascov.core.results import Result
from kerascov.evaluation.sweep_result import Sweep
from kerascov.threats.base import ThreatModel


@dataclass(frozen=True, eq=False, repr=False)
class Round(Result):
    """The model after a round, on the validation data. Round 0 is the model as it was given.

    Attributes:
        robust_accuracy: Under a fresh attack on this round's model.
        static_accuracy: On the examples that fooled round 0's model; NaN if there were none. It is what the
            RobOT paper reports, and says nothing about a fresh attack.
        coverage: A description of the validation data on this model, not a score.
        fol: The first-order loss after PGD, for each of the first 256 inputs.
        generated, selected: The failing cases found in this round, and those added to the training data.
        admissible: Within the limit on clean accuracy lost, and not collapsed to one class.
        cost: Of the run so far.
        metrics: A task's own figures, as (clean, attacked).
    """

    round: int
    clean_accuracy: float
    robust_accuracy: float
    static_accuracy: float
    coverage: dict[str, float]
    fol: np.ndarray
    generated: int
    selected: int
    admissible: bool
    cost: Cost
    metrics: dict[str, tuple[float, float]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False, repr=False)
class Hardened(Result):
    """The most robust admissible model of a run, which is a copy of the given one if none was better.

    Its figures chose it, so they lean high: verify with `kc.evaluate` on data that `harden` did not see.

    Attributes:
        best_round: The index in `history` of `model`.
        stop_reason: "target", "rounds", "time_limit", "max_passes", "clean_accuracy", "collapse", "diverged",
            "callback" or "interrupted".
        defence: The side effects on clean validation inputs, as from `kc.metrics.defence`. None for a task.
        metrics: A task's own figures for `model`, as (clean, attacked).
        overlap: How many validation inputs are in the training data too.
        before, after: Under corruptions, a `kc.sweep` of the given model and of `model`, on at most 500 validation
            inputs. Each gives the kinds that training saw apart from the other built-in ones. They are None for
            other threats, and if a fifth of the budget would not cover 20 inputs.
    """

    model: Any
    clean_accuracy: float
    robust_accuracy: float
    best_round: int
    stop_reason: str
    history: tuple[Round, ...] = field(repr=False)
    threat: ThreatModel
    defence: Any = field(repr=False)
    overlap: int
    warnings: list[str]
    cost: Cost
    before: Sweep | None = field(default=None, repr=False)
    after: Sweep | None = field(default=None, repr=False)
    metrics: dict[str, tuple[float, float]] = field(default_factory=dict)

    def to_frame(self) -> Any:
        """One row per round."""
        import pandas as pd

        def row(done: Round) -> dict[str, Any]:
            figures = {k: v for k, v in vars(done).items() if k not in ("coverage", "fol", "cost", "metrics")}
            for name, (clean, attacked) in done.metrics.items():
                figures |= {f"clean_{name}": clean, f"robust_{name}": attacked}
            quantiles = zip(("fol_p10", "fol_median", "fol_p90"), np.quantile(done.fol, (0.1, 0.5, 0.9)), strict=True)
            return figures | done.coverage | dict(quantiles) | {"passes": done.cost.passes}

        return pd.DataFrame(map(row, self.history)).set_index("round")

    def plot(self) -> Any:
        """Draw the accuracies and the FOL distribution by round, and return the figure."""
        from kerascov.plots.robustness import rounds

        labels = {"clean": "Clean", "robust": "Robust (fresh attack)", "static": "Static (old examples)"}
        lines = {label: [getattr(r, f"{name}_accuracy") for r in self.history] for name, label in labels.items()}
        return rounds(lines, [done.fol for done in self.history])
