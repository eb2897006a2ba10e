"""The count of passes that each result carries."""

from kerascov._src.core.context import Cost

__all__ = ["Cost"]
