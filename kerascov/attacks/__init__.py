"""Attacks. Configure one with a threat, then call it: `PGD(threat)(model, x, y)`."""

from kerascov.attacks.apgd import APGD
from kerascov.attacks.base import Attack, AttackResult
from kerascov.attacks.carlini_wagner import CW
from kerascov.attacks.cleverhans import from_cleverhans
from kerascov.attacks.coverage_preserving import CoveragePreservingPGD
from kerascov.attacks.jsma import JSMA
from kerascov.attacks.pgd import BIM, FGSM, PGD
from kerascov.attacks.square import RandomSearch, Square

__all__ = [
    "APGD",
    "BIM",
    "CW",
    "FGSM",
    "JSMA",
    "PGD",
    "Attack",
    "AttackResult",
    "CoveragePreservingPGD",
    "RandomSearch",
    "Square",
    "from_cleverhans",
]
