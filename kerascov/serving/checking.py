"""What `check` returns."""

from kerascov._src.serve.checking import Agreement

__all__ = ["Agreement"]
