"""Models that give no single class. Each wrapper goes wherever a model does; `kc.Task` is for any other kind."""

from kerascov._src.problem.tasks.anomaly import Anomaly
from kerascov._src.problem.tasks.multi_label import MultiLabel
from kerascov._src.problem.tasks.regression import Regression
from kerascov._src.problem.tasks.segmentation import Segmentation

__all__ = ["Anomaly", "MultiLabel", "Regression", "Segmentation"]
