"""Surprise adequacy: how unlike the reference data an input's activations are."""

from kerascov._src.measure.surprise.methods import DSA, LSA, MDSA
from kerascov._src.measure.surprise.scoring import score

__all__ = ["DSA", "LSA", "MDSA", "score"]
