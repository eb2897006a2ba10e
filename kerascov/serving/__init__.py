"""Guard a model, export it for TF Serving, and watch how it does on what it is sent."""

from kerascov._src.core.errors import ServingError
from kerascov._src.serve.checking import check
from kerascov._src.serve.diagnosis import diagnose
from kerascov._src.serve.exporting import export
from kerascov._src.serve.guarding import guard
from kerascov._src.serve.monitor import Estimate, Monitor
from kerascov._src.serve.recalibrating import recalibrate

__all__ = ["Estimate", "Monitor", "ServingError", "check", "diagnose", "export", "guard", "recalibrate"]
