"""What `diagnose` returns."""

from kerascov._src.serve.diagnosis import Diagnosis

__all__ = ["Diagnosis"]
