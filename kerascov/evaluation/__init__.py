"""Robust accuracy by a fresh attack, and checks on that figure."""

from kerascov.evaluation.checks import Check
from kerascov.evaluation.curve import RobustnessCurve, robustness_curve
from kerascov.evaluation.evaluate import Evaluation, evaluate
from kerascov.evaluation.sweep import Sweep, sweep

__all__ = ["Check", "Evaluation", "RobustnessCurve", "Sweep", "evaluate", "robustness_curve", "sweep"]
