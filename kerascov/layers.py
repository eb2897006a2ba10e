"""Keras layers that guard a served model. Importing this package registers every serialisable class."""

import kerascov.generative
import kerascov.layers.guarded
import kerascov.layers.vocabulary  # noqa: F401
from kerascov._src.serve.layers.decoding import DecodeImage
from kerascov._src.serve.layers.guard import REASONS
from kerascov._src.serve.layers.guards import ActivationGuard, ConfidenceGuard, InputGuard
from kerascov._src.serve.layers.tap import CoverageTap

__all__ = ["REASONS", "ActivationGuard", "ConfidenceGuard", "CoverageTap", "DecodeImage", "InputGuard"]
