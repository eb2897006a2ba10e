"""The four papers' studies on any models, and the correlation analysis that they use."""

from kerascov.studies.correlation import Correlation, correlate, differences
from kerascov.studies.entry import cagfuzz, dong, robot, yan
from kerascov.studies.result import Study

__all__ = ["Correlation", "Study", "cagfuzz", "correlate", "differences", "dong", "robot", "yan"]
