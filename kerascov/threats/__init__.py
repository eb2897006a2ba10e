"""What may be done to an input. `kc.Threat` is the Lp ball; derive from one of the bases for a threat of your own."""

from kerascov.threats.base import ContinuousThreat, FiniteThreat, ThreatModel
from kerascov.threats.corruptions import Corruptions
from kerascov.threats.spatial import Occlusion, Spatial
from kerascov.threats.table import Table
from kerascov.threats.text import Text

__all__ = ["ContinuousThreat", "Corruptions", "FiniteThreat", "Occlusion", "Spatial", "Table", "Text", "ThreatModel"]
