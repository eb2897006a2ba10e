"""What may be done to an input. `kc.Threat` is the Lp ball; derive from one of the bases for a threat of your own."""

from kerascov._src.problem.threats.audio import Audio
from kerascov._src.problem.threats.base import ContinuousThreat, FiniteThreat, ThreatModel
from kerascov._src.problem.threats.images import Corruptions, Occlusion, Spatial
from kerascov._src.problem.threats.sensors import SensorFaults
from kerascov._src.problem.threats.table import Table
from kerascov._src.problem.threats.text import Text

__all__ = [
    "Audio",
    "ContinuousThreat",
    "Corruptions",
    "FiniteThreat",
    "Occlusion",
    "SensorFaults",
    "Spatial",
    "Table",
    "Text",
    "ThreatModel",
]
