"""The two learned parts of CAGFuzz: its generator and its filter."""

from kerascov.generative.aeg import AEG
from kerascov.generative.features import DeepFeatureFilter
from kerascov.generative.grid import SampleGrid

__all__ = ["AEG", "DeepFeatureFilter", "SampleGrid"]
