"""Several threats at once, each under a name of its own."""

import re
from collections.abc import Mapping
from typing import Any

from kerascov._src.core.errors import InputError
from kerascov._src.problem.threats.base import FiniteThreat, ThreatModel, check_threat
from kerascov._src.problem.threats.lp import Threat


def name_of(threat: ThreatModel) -> str:
    """The norm of a `Threat`, and otherwise the class's name in snake case."""
    if isinstance(threat, Threat):
        return threat.norm
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(threat).__name__).lower()


def is_several(threat: Any) -> bool:
    return isinstance(threat, Mapping | list | tuple)


def is_averaged(threat: ThreatModel) -> bool:
    return isinstance(threat, FiniteThreat) and threat.averaged


def named_threats(given: Any) -> dict[str, ThreatModel]:
    """From one threat, a list, or a dict by name. In a list, a second of one kind is "linf_2"."""
    if is_several(given) and not given:
        raise InputError("The list of threats is empty. Give at least one, such as kc.threats.Corruptions().")
    if isinstance(given, Mapping):
        return {str(name): check_threat(threat) for name, threat in given.items()}
    threats = [check_threat(threat) for threat in (given if is_several(given) else [given])]
    names = list(map(name_of, threats))
    counts = [names[: i + 1].count(name) for i, name in enumerate(names)]
    return {name + f"_{n}" * (n > 1): threat for name, n, threat in zip(names, counts, threats, strict=True)}
