"""What `kc.evaluate`, `kc.robustness_curve` and `kc.sweep` return."""

from kerascov._src.search.evaluation.curve import RobustnessCurve
from kerascov._src.search.evaluation.evaluate import Evaluation
from kerascov._src.search.evaluation.sweep import Sweep

__all__ = ["Evaluation", "RobustnessCurve", "Sweep"]
