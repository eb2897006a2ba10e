"""Model files."""

from kerascov.io.models import load_model

__all__ = ["load_model"]
