from . import (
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
from ._src.core.errors import InputError, KerascovWarning
from ._src.io.models import load_model
from ._src.measure.probe import activations
from ._src.problem.blackbox import BlackBox
from ._src.problem.fidelity import clear_cache
from ._src.problem.threats.lp import Threat
from ._src.problem.threats.space import InputSpace
from ._src.problem.wrappers import Classifier, Task
from ._src.report.audit import Audit
from ._src.report.auditing import audit
from ._src.report.comparing import Comparison, compare
from ._src.search.certification.certify import certify
from ._src.search.evaluation.curve import robustness_curve
from ._src.search.evaluation.evaluate import evaluate
from ._src.search.evaluation.sweep import sweep
from ._src.train.adversarial import AdversarialTraining
from ._src.train.harden import harden

__version__: str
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
