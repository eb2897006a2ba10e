"""DeepSec's attack and defence metrics, the global Lipschitz bound, and CLEVER."""

from kerascov._src.measure.clever import Clever, clever
from kerascov._src.measure.deepsec import AttackMetrics, DefenceMetrics, attack, defence
from kerascov._src.measure.lipschitz import Lipschitz, lipschitz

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
