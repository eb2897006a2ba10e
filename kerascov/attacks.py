"""Attacks. Each is built from a threat, and called as `attack(model, x, y)`."""

from kerascov._src.search.attacks.base import Attack, AttackResult
from kerascov._src.search.attacks.carlini_wagner import CW
from kerascov._src.search.attacks.coverage_preserving import CoveragePreservingPGD
from kerascov._src.search.attacks.fmn import FMN, NearestResult
from kerascov._src.search.attacks.function import from_cleverhans, from_function
from kerascov._src.search.attacks.jsma import JSMA
from kerascov._src.search.attacks.loop import Step, StepAttack, StepContext
from kerascov._src.search.attacks.pgd import APGD, BIM, FGSM, ODI, PGD
from kerascov._src.search.attacks.queries import TableSearch, TextSearch
from kerascov._src.search.attacks.searches import Exhaustive, RandomDraws, RandomSearch, Square

__all__ = [
    "APGD",
    "BIM",
    "CW",
    "FGSM",
    "FMN",
    "JSMA",
    "ODI",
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
