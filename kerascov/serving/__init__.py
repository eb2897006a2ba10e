"""Guard a model, export it for TF Serving, and find what differs between training and serving."""

from kerascov.core.errors import ServingError
from kerascov.serving.checking import check
from kerascov.serving.diagnosis import diagnose
from kerascov.serving.exporting import export
from kerascov.serving.guarding import guard

__all__ = ["ServingError", "check", "diagnose", "export", "guard"]
