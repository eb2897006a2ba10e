"""Callbacks for `model.fit`. List them before the callbacks that read their figures."""

from kerascov.callbacks.coverage import Coverage
from kerascov.callbacks.robustness import Robustness
from kerascov.callbacks.selection import Selection

__all__ = ["Coverage", "Robustness", "Selection"]
