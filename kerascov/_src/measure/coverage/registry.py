"""Criteria by name."""

import copy
from collections import Counter
from typing import Any

from kerascov._src.core.errors import InputError, one_of
from kerascov._src.measure.coverage.criterion import Criterion
from kerascov._src.measure.coverage.nlc import NLC
from kerascov._src.measure.coverage.structural import KMNC, NBC, NC, SNAC, TKNC, TKNP
from kerascov._src.measure.coverage.surprise import DSC, LSC, MDSC

BUILT_IN: dict[str, Any] = {cls.name: cls for cls in (NC, KMNC, NBC, SNAC, TKNC, TKNP, NLC, LSC, DSC, MDSC)}


def resolve(criteria: Any, reference: bool = True) -> list[Criterion]:
    """Private copies of the criteria. None means the structural ones that `reference` allows."""
    if criteria is None:
        return [cls() for cls in (NC, KMNC, NBC, SNAC, TKNC, TKNP) if reference or not cls.needs_reference]
    resolved = [_one(item) for item in (criteria if isinstance(criteria, list | tuple) else [criteria])]
    if not resolved:
        raise InputError("criteria is empty. Name at least one, or leave it out for the default.")
    name, count = Counter(criterion.name for criterion in resolved).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} criteria are named {name!r}. Tell them apart with name=, such as '{name}_2'.")
    return resolved


def _one(item: Any) -> Criterion:
    if isinstance(item, str):
        return BUILT_IN[one_of("A criterion's name", item.lower(), BUILT_IN)]()
    if isinstance(item, type) and issubclass(item, Criterion):
        return item()
    if not isinstance(item, Criterion):
        raise InputError(f"criteria takes names such as 'nc', or kc.coverage.Criterion objects; got {item!r}.")
    if item.needs_reference not in (None, "ranges", "traces"):
        raise InputError(f"needs_reference must be None, 'ranges' or 'traces'; got {item.needs_reference!r}.")
    return copy.copy(item)
