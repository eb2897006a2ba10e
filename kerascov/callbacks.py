"""Callbacks for `model.fit`. List them before the callbacks that read their figures."""

from kerascov._src.train.callbacks.coverage import Coverage
from kerascov._src.train.callbacks.robustness import Robustness
from kerascov._src.train.callbacks.selection import Selection

__all__ = ["Coverage", "Robustness", "Selection"]
