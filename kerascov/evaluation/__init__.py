"""Robust accuracy by a fresh attack, and checks on that figure."""

from kerascov.evaluation.checks import Check
from kerascov.evaluation.curve import RobustnessCurve, robustness_curve
from kerascov.evaluation.evaluate import Evaluation, evaluate

__all__ = ["Check", "Evaluation", "RobustnessCurve", "evaluate", "robustness_curve"]
