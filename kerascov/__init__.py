"""Find where a Keras model breaks, repair it, and prove the repair by a fresh attack or a bound."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from kerascov import (
        attacks,
        callbacks,
        certification,
        coverage,
        fuzzing,
        generative,
        layers,
        metrics,
        selection,
        serving,
        studies,
        surprise,
        tasks,
        testing,
        threats,
        zoo,
    )
    from kerascov.certification.certify import certify
    from kerascov.core.errors import InputError, KerascovWarning
    from kerascov.evaluation.curve import robustness_curve
    from kerascov.evaluation.evaluate import evaluate
    from kerascov.evaluation.sweep import sweep
    from kerascov.io import load_model
    from kerascov.models.blackbox import BlackBox
    from kerascov.models.fidelity import clear_cache
    from kerascov.models.wrappers import Classifier, Task
    from kerascov.probe.reader import activations
    from kerascov.report.audit import audit
    from kerascov.report.comparing import compare
    from kerascov.report.comparison import Comparison
    from kerascov.report.result import Audit
    from kerascov.threats.lp import Threat
    from kerascov.threats.space import InputSpace
    from kerascov.training.adversarial import AdversarialTraining
    from kerascov.training.harden import harden

# Names resolve on first use, so that importing kerascov does not load TensorFlow.
_HOMES = {
    "AdversarialTraining": "training",
    "Audit": "report",
    "BlackBox": "models.blackbox",
    "Classifier": "models.wrappers",
    "Comparison": "report",
    "InputError": "core.errors",
    "InputSpace": "threats.space",
    "KerascovWarning": "core.errors",
    "Task": "models.wrappers",
    "Threat": "threats.lp",
    "activations": "probe.reader",
    "audit": "report",
    "certify": "certification",
    "clear_cache": "models.fidelity",
    "compare": "report",
    "evaluate": "evaluation",
    "harden": "training",
    "load_model": "io",
    "robustness_curve": "evaluation",
    "sweep": "evaluation",
}

__all__ = [
    "AdversarialTraining",
    "Audit",
    "BlackBox",
    "Classifier",
    "Comparison",
    "InputError",
    "InputSpace",
    "KerascovWarning",
    "Task",
    "Threat",
    "activations",
    "attacks",
    "audit",
    "callbacks",
    "certification",
    "certify",
    "clear_cache",
    "compare",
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
    "sweep",
    "tasks",
    "testing",
    "threats",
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
