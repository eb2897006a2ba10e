"""What the tables of metrics share."""

import dataclasses
import math
from typing import Any

import numpy as np
from scipy import special

from kerascov._src.core.errors import First
from kerascov._src.core.results import Result
from kerascov._src.problem.problem import Problem


class Figures(Result):
    """Figures as attributes, by key, or as a frame."""

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name.lower()]

    def to_frame(self) -> Any:
        import pandas as pd

        names = [field.name for field in dataclasses.fields(self) if field.type is float]  # type: ignore[arg-type]
        return pd.DataFrame({"value": [getattr(self, name) for name in names]}, index=names)


def mean(values: Any) -> float:
    return float(np.mean(values, dtype=np.float64)) if len(values) else math.nan


def outcome(problem: Problem, x: Any, first: First = 0) -> tuple[np.ndarray, np.ndarray]:
    """(float64 probabilities, predicted classes)."""
    logits = problem.predict_logits(x, first)
    return special.softmax(logits.astype(np.float64), axis=1), problem.objective.decision(logits).argmax(axis=1)
