"""Surprise adequacy: how unlike the reference data an input's activations are."""

from kerascov.surprise.methods import DSA, LSA, MDSA
from kerascov.surprise.scoring import score

__all__ = ["DSA", "LSA", "MDSA", "score"]
