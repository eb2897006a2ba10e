"""The four papers' studies on any models, and the correlation analysis that they use."""

from kerascov._src.studies.correlation import Correlation, correlate, differences
from kerascov._src.studies.entry import Study, cagfuzz, dong, robot, yan

__all__ = ["Correlation", "Study", "cagfuzz", "correlate", "differences", "dong", "robot", "yan"]
