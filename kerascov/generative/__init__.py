"""The two learned parts of CAGFuzz: its generator and its filter."""

from kerascov.generative.aeg import AEG

__all__ = ["AEG"]
