"""Scores for test cases, and strategies that choose among them."""

from kerascov._src.measure.scores import deep_gini, entropy, fol, margin, zol
from kerascov._src.measure.selection import Selected, be_st, km_st, random, select, top

__all__ = [
    "Selected",
    "be_st",
    "deep_gini",
    "entropy",
    "fol",
    "km_st",
    "margin",
    "random",
    "select",
    "top",
    "zol",
]
