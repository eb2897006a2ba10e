"""The two learned parts of CAGFuzz: its generator and its filter."""

from kerascov._src.search.generative.aeg import AEG
from kerascov._src.search.generative.features import DeepFeatureFilter
from kerascov._src.search.generative.grid import SampleGrid

__all__ = ["AEG", "DeepFeatureFilter", "SampleGrid"]
