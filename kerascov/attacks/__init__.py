"""Attacks. Each is built from a threat, and called as `attack(model, x, y)`."""

from kerascov.attacks.apgd import APGD
from kerascov.attacks.base import Attack, AttackResult
from kerascov.attacks.carlini_wagner import CW
from kerascov.attacks.cleverhans import from_cleverhans
from kerascov.attacks.coverage_preserving import CoveragePreservingPGD
from kerascov.attacks.fmn import FMN, NearestResult
from kerascov.attacks.function import from_function
from kerascov.attacks.jsma import JSMA
from kerascov.attacks.loop import StepAttack
from kerascov.attacks.method import Step, StepContext
from kerascov.attacks.pgd import BIM, FGSM, PGD
from kerascov.attacks.searches import Exhaustive, RandomDraws
from kerascov.attacks.square import RandomSearch, Square
from kerascov.attacks.table_search import TableSearch
from kerascov.attacks.text_search import TextSearch

__all__ = [
    "APGD",
    "BIM",
    "CW",
    "FGSM",
    "FMN",
    "JSMA",
    "PGD",
    "Attack",
    "AttackResult",
    "CoveragePreservingPGD",
    "Exhaustive",
    "NearestResult",
    "RandomDraws",
    "RandomSearch",
    "Square",
    "Step",
    "StepAttack",
    "StepContext",
    "TableSearch",
    "TextSearch",
    "from_cleverhans",
    "from_function",
]
