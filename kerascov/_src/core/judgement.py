"""The three outcomes of every report, comparison and gate, and the one rule that decides between them."""

from collections.abc import Iterable
from typing import NamedTuple

PASSED, FAILED, INCONCLUSIVE = "passed", "failed", "inconclusive"


class Ruling(NamedTuple):
    """The outcome of one condition. `reason` says what is too low, or what would decide it."""

    status: str
    reason: str = ""


def outcome(too_low: bool, high_enough: bool) -> str:
    """From what is beyond doubt. A figure that is NaN shows neither."""
    return FAILED if too_low else PASSED if high_enough else INCONCLUSIVE


def status_of(rulings: Iterable[Ruling]) -> str:
    """One failure fails them all, and where nothing was tested nothing has passed."""
    found = {one.status for one in rulings}
    return outcome(FAILED in found, found == {PASSED})


def reasons(rulings: Iterable[Ruling]) -> list[str]:
    """What failed, or if nothing did, what stands in the way of a pass."""
    rulings = list(rulings)
    status = status_of(rulings)
    return list(dict.fromkeys(one.reason for one in rulings if one.status == status != PASSED))
