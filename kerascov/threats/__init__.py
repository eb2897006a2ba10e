"""What may be done to an input. `kc.Threat` is the Lp ball; derive from one of these for a threat of your own."""

from kerascov.threats.base import ContinuousThreat, FiniteThreat, ThreatModel

__all__ = ["ContinuousThreat", "FiniteThreat", "ThreatModel"]
