"""Models that give no single class. Each wrapper goes wherever a model does; `kc.Task` is for any other kind."""

from kerascov.tasks.multi_label import MultiLabel
from kerascov.tasks.regression import Regression
from kerascov.tasks.segmentation import Segmentation

__all__ = ["MultiLabel", "Regression", "Segmentation"]
