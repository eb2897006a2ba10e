"""Keras layers that guard a served model. Importing this module registers every serialisable class."""

from kerascov._src.search.generative import aeg  # noqa: F401
from kerascov._src.serve.layers import guarded, guards  # noqa: F401
from kerascov._src.serve.layers.decoding import DecodeImage
from kerascov._src.serve.layers.guard import REASONS
from kerascov._src.serve.layers.guards import ActivationGuard, ConfidenceGuard, InputGuard
from kerascov._src.serve.layers.tap import CoverageTap

__all__ = ["REASONS", "ActivationGuard", "ConfidenceGuard", "CoverageTap", "DecodeImage", "InputGuard"]
