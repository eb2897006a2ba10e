"""What `harden` reports."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kerascov._src.core.context import Cost
from kerascov._src.core.results import Result
from kerascov._src.problem.threats.base import ThreatModel
from kerascov._src.search.evaluation.sweep import Sweep


@dataclass(frozen=True, eq=False, repr=False)
class Round(Result):
    """The model after a round, on the validation data. Round 0 is the model as it was given.

    Attributes:
        round: Its number.
        clean_accuracy: The share of all validation inputs that are right as they were given.
        robust_accuracy: The share that is right under a fresh attack on this round's model, within the first threat.
        under: That share under each threat by name, at each smaller budget that is measured, and on average over
            corruptions.
        shares: The share of each `kc.Threat`'s budget that the round was trained at.
        gain: The rise of those accuracies over round 0, averaged over budgets, classes and the threats trained against.
        loss: The largest fall on clean inputs, of any head, in accuracy or balanced accuracy. A metric's counts half.
        objection: Why this round cannot be returned. It is empty if the round is a good trade.
        static_accuracy: Accuracy on the examples that fooled round 0's model; NaN if there were none. It is what the
            RobOT paper reports, and says nothing about a fresh attack.
        certified_accuracy: In certified retraining, what interval bounds prove. `robust_gmean` then counts proofs.
        coverage: A description of the validation data on this model, not a score.
        fol: The first-order loss after PGD, for each of the first 256 inputs.
        generated: How many failing cases were found in this round.
        selected: How many of them were added to the training data.
        admissible: Within the limits on what any head, class or metric may lose, and not collapsed to one class.
        cost: That of the run so far.
        metrics: A task's own figures, or a classifier's "balanced_accuracy" and "worst_class_accuracy", each as (clean,
            attacked).
        per_output: A task's first metric for each output, in the same form.
        per_class: (clean accuracy, robust accuracy) of each class.
        robust_gmean: The geometric mean of the classes' robust accuracies, which is near 0 if one class is.
        fallen_classes: Those that have lost more than `max_class_drop`, the worst first.
        attacked: How many validation inputs were attacked.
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
    per_output: dict[int, tuple[float, float]] = field(default_factory=dict, repr=False)
    per_class: dict[int, tuple[float, float]] = field(default_factory=dict, repr=False)
    robust_gmean: float | None = None
    fallen_classes: list[int] = field(default_factory=list)
    attacked: int | None = None
    certified_accuracy: float | None = None
    under: dict[str, float] = field(default_factory=dict)
    shares: dict[str, float] = field(default_factory=dict, repr=False)
    gain: float = 0.0
    loss: float = 0.0
    objection: str = ""

    @property
    def worst_class(self) -> int | None:
        """The class of lowest clean accuracy. None for a task."""
        return min(self.per_class, key=self.per_class.__getitem__, default=None)


@dataclass(frozen=True, eq=False, repr=False)
class Hardened(Result):
    """The model of the round that was the best trade, which is a copy of the given one if none was a good trade.

    The figures on the validation data chose it, so they lean high. Those on `test_data` chose nothing.

    Attributes:
        model: The Keras model of the best round.
        verdict: What was returned, and the figures before and after, in words.
        status: "passed" if `test_data` bears the trade out, "failed" if something has fallen past its limit there, and
            otherwise "inconclusive".
        changes: A data frame of the figures before and after on `test_data`, as from `Comparison.to_frame()`. It is
            None without such data, and if the model is returned as it was.
        changed_metrics: Likewise for the other metrics.
        clean_accuracy: That of the best round, on the validation data.
        robust_accuracy: Likewise, under a fresh attack.
        certified_accuracy: Likewise, in certified retraining.
        metrics: Those of the best round.
        history: A `Round` for the given model, and one for each round of training.
        best_round: The index in `history` of `model`.
        stop_reason: "target", "rounds", "time_limit", "max_passes", "clean_accuracy", "collapse", "diverged",
            "callback" or "interrupted".
        defence: The side effects on clean validation inputs, as from `kc.metrics.defence`. None for a task.
        learning_rate: The peak rate that the trial chose, or None if there was no trial.
        frozen_batch_norm: Whether the trial froze batch normalisation for the run.
        class_weight: What training started with: as given, or as the model implied. None if classes weighed alike.
        overlap: How many validation inputs are in the training data too.
        before: Under corruptions alone, a `kc.sweep` of the given model on at most 500 validation inputs. It gives the
            kinds that training saw apart from the other built-in ones. It is None for other threats, and if a fifth of
            the budget would not cover 20 inputs.
        after: The same sweep of `model`.
    """

    model: Any
    clean_accuracy: float
    robust_accuracy: float
    best_round: int
    stop_reason: str
    history: tuple[Round, ...] = field(repr=False)
    threat: ThreatModel  # the first
    defence: Any = field(repr=False)
    overlap: int
    warnings: list[str]
    cost: Cost
    before: Sweep | None = field(default=None, repr=False)
    after: Sweep | None = field(default=None, repr=False)
    metrics: dict[str, tuple[float, float]] = field(default_factory=dict)
    learning_rate: float | None = None
    frozen_batch_norm: bool = False
    class_weight: dict[int, float] | None = None
    certified_accuracy: float | None = None
    status: str = "inconclusive"
    verdict: str = field(default="", repr=False)
    changes: Any = field(default=None, repr=False)
    changed_metrics: Any = field(default=None, repr=False)

    def to_frame(self) -> Any:
        """One row per round, with the columns that decide first."""
        import pandas as pd

        def row(done: Round) -> dict[str, Any]:
            figures = {name: getattr(done, name) for name in ("clean_accuracy", "robust_accuracy", "gain", "loss")}
            figures |= done.under | {k: v for k, v in vars(done).items() if isinstance(v, int | float | np.generic)}
            figures |= {"worst_class": done.worst_class} if done.per_class else {}
            for name, (clean, attacked) in done.metrics.items():
                figures |= {f"clean_{name}": clean, f"robust_{name}": attacked}
            quantiles = zip(("fol_p10", "fol_median", "fol_p90"), np.quantile(done.fol, (0.1, 0.5, 0.9)), strict=True)
            return figures | done.coverage | dict(quantiles) | {"passes": done.cost.passes}

        return pd.DataFrame(map(row, self.history)).set_index("round")

    def plot(self) -> Any:
        """Draw the accuracies and the FOL distribution by round, and return the figure."""
        from kerascov._src.core.plots import rounds

        labels = {"clean": "Clean", "robust": "Robust (fresh attack)", "static": "Static (old examples)"}
        lines = {label: [getattr(r, f"{name}_accuracy") for r in self.history] for name, label in labels.items()}
        if self.certified_accuracy is not None:
            lines["Certified"] = [done.certified_accuracy for done in self.history]
        if self.history[0].per_class:
            worst = [done.metrics.get("worst_class_accuracy", (np.nan, np.nan)) for done in self.history]
            lines |= {"Worst class, clean": [one[0] for one in worst], "Worst class, robust": [one[1] for one in worst]}
        return rounds(lines, [done.fol for done in self.history])
