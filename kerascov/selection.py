"""Scores for test cases, and strategies that choose among them."""

from kerascov._src.measure.selection.choosing import Selected, select
from kerascov._src.measure.selection.scores import deep_gini, entropy, fol, margin, zol
from kerascov._src.measure.selection.strategies import be_st, km_st, random, top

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
