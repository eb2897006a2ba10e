"""Surprise adequacy: how unlike the reference data an input's activations are."""

from kerascov._src.measure.surprise import DSA, LSA, MDSA, score

__all__ = ["DSA", "LSA", "MDSA", "score"]
