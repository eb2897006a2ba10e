"""Find where a Keras model breaks, repair it, and prove the repair with a fresh attack."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from kerascov import (
        attacks,
        callbacks,
        coverage,
        fuzzing,
        generative,
        layers,
        metrics,
        selection,
        serving,
        studies,
        surprise,
        zoo,
    )
    from kerascov.core.classifier import Classifier, Task
    from kerascov.core.errors import InputError, KerascovWarning
    from kerascov.core.fidelity import clear_cache
    from kerascov.core.probe import activations
    from kerascov.core.space import InputSpace
    from kerascov.core.threat import Threat
    from kerascov.evaluation import evaluate, robustness_curve
    from kerascov.io import load_model
    from kerascov.report import Audit, audit
    from kerascov.training import AdversarialTraining, harden

# Names resolve on first use, so that importing kerascov does not load TensorFlow.
_HOMES = {
    "AdversarialTraining": "training",
    "Audit": "report",
    "Classifier": "core.classifier",
    "InputError": "core.errors",
    "InputSpace": "core.space",
    "KerascovWarning": "core.errors",
    "Task": "core.classifier",
    "Threat": "core.threat",
    "activations": "core.probe",
    "audit": "report",
    "clear_cache": "core.fidelity",
    "evaluate": "evaluation",
    "harden": "training",
    "load_model": "io",
    "robustness_curve": "evaluation",
}

__all__ = [
    "AdversarialTraining",
    "Audit",
    "Classifier",
    "InputError",
    "InputSpace",
    "KerascovWarning",
    "Task",
    "Threat",
    "activations",
    "attacks",
    "audit",
    "callbacks",
    "clear_cache",
    "coverage",
    "evaluate",
    "fuzzing",
    "generative",
    "harden",
    "layers",
    "load_model",
    "metrics",
    "robustness_curve",
    "selection",
    "serving",
    "studies",
    "surprise",
    "zoo",
]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"kerascov.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"kerascov.{name}")
    raise AttributeError(f"module 'kerascov' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
