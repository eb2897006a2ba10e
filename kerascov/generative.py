"""The two learned parts of CAGFuzz: its generator and its filter."""

from kerascov._src.search.generative.aeg import AEG, SampleGrid
from kerascov._src.search.generative.features import DeepFeatureFilter

__all__ = ["AEG", "DeepFeatureFilter", "SampleGrid"]
