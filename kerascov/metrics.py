"""DeepSec's attack and defence metrics, the global Lipschitz bound, and CLEVER."""

from kerascov._src.measure.metrics.attack_metrics import AttackMetrics, attack
from kerascov._src.measure.metrics.clever_score import Clever, clever
from kerascov._src.measure.metrics.defence_metrics import DefenceMetrics, defence
from kerascov._src.measure.metrics.lipschitz_bound import Lipschitz, lipschitz

__all__ = [
    "AttackMetrics",
    "Clever",
    "DefenceMetrics",
    "Lipschitz",
    "attack",
    "clever",
    "defence",
    "lipschitz",
]
