"""Guard a model, export it for TF Serving, and find what differs between training and serving."""

from kerascov._src.core.errors import ServingError
from kerascov._src.serve.checking import check
from kerascov._src.serve.diagnosis import diagnose
from kerascov._src.serve.exporting import export
from kerascov._src.serve.guarding import guard

__all__ = ["ServingError", "check", "diagnose", "export", "guard"]
