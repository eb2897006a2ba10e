"""What guards share: statistics divided by calibrated limits, and the verdict drawn from them."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kerascov._src.backend import Tensor
from kerascov._src.core.errors import InputError, real_number, warn
from kerascov._src.serve.layers.adapting import Adapting, in_batches

REASONS = (
    "ok",
    "not_finite",
    "input_range",
    "input_statistics",
    "activation_range",
    "surprise",
    "low_confidence",
    "unknown_tokens",
    "empty_text",
)
"""What each code in a guard's "reason" output means: the code is a position in this tuple."""
#: The codes from the least telling to the most, which is given if several hold. What is wrong with an input
#: explains what is odd in the model.
_URGENCY = (0, 6, 5, 4, 3, 7, 8, 2, 1)
#: Rounding differs between batch sizes, and must not decide the fate of rows that tie with a limit.
ROUNDING = 1 + 1e-5
Limit = tuple[str, float, float]
#: Scores stay finite, since strict JSON has no infinity.
HIGHEST_SCORE = 1e9
_EXPECTED_ALARMS = 10


def verdict(scores: Tensor, reasons: Sequence[str]) -> dict[str, Tensor]:
    """From a column per check, in which above 1 fails. NaN in a column means "not_finite"."""
    broken = ops.isnan(scores)
    scores = ops.where(broken, HIGHEST_SCORE, ops.minimum(scores, HIGHEST_SCORE))
    urgency = np.array([_URGENCY.index(REASONS.index(reason)) for reason in reasons], "float32")
    worst = ops.amax(ops.where(broken, len(_URGENCY) - 1.0, ops.cast(scores > 1, "float32") * urgency), axis=1)
    reason = ops.take(np.array(_URGENCY, "int32"), ops.cast(worst, "int32"))
    return {"accepted": worst <= 0, "reason": reason, "score": ops.amax(scores, axis=1)}


def verdict_spec(rows: int | None) -> dict[str, Any]:
    types = {"accepted": "bool", "reason": "int32", "score": "float32"}
    return {name: keras.KerasTensor((rows,), dtype) for name, dtype in types.items()}


def check_rate(rate: Any) -> float:
    if not 0 < real_number("false_alarm_rate", rate) < 0.5:
        raise InputError(f"false_alarm_rate is a share above 0 and below 0.5, such as 0.01; got {rate!r}.")
    return float(rate)


def halves(count: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Rows to fit statistics on, and others to set limits on: rows that were fitted would look too normal."""
    order = np.random.default_rng(seed).permutation(count)
    return np.sort(order[: count // 2]), np.sort(order[count // 2 :])


def check_enough(count: int, rate: float, share: float = 1.0) -> None:
    """`share` of the `count` rows will set the limits."""
    if count * share * rate < 1:
        raise InputError(
            f"A false-alarm rate of {rate:g} cannot be set from {count:,} rows. Give at least "
            f"{math.ceil(1 / rate / share):,}, and better {math.ceil(_EXPECTED_ALARMS / rate / share):,}."
        )
    if count * share * rate < _EXPECTED_ALARMS / 2:
        warn(
            f"With {count:,} rows, the false-alarm rate may be twice or half the {rate:g} asked for. "
            f"{math.ceil(_EXPECTED_ALARMS / rate / share):,} rows or more would settle it."
        )


def limits_for(statistics: np.ndarray, floors: np.ndarray, shares: np.ndarray, rate: float) -> np.ndarray:
    """A limit per column, such that at most `rate` of new rows like these exceed any of them.

    Checks take turns, in proportion to their shares, to lower their limit past one more row. A new row exceeds
    the k-th highest of n with probability k / (n + 1), so the rows that the limits rest on count as alarms too.
    """
    count, checks = statistics.shape
    order = np.argsort(-statistics, axis=0, kind="stable")
    limits, alarmed = np.maximum(statistics.max(axis=0), floors), np.zeros(count, bool)
    allowed, alarms = math.floor(rate * (count + 1)), 0
    # A check whose highest value is common, such as an unknown postcode, could spend turns and reject nothing.
    stuck = (statistics == limits).sum(axis=0) > max(allowed, 1)
    for turn in np.argsort((np.arange(1, allowed + 2)[:, None] / shares).ravel(), kind="stable"):
        rank, check = divmod(turn, checks)
        row = order[rank, check]
        if stuck[check] or limits[check] == floors[check]:
            continue
        above = statistics[row, check] > floors[check]
        alarms += not (above and alarmed[row])
        if alarms > allowed:
            break
        limits[check] = max(statistics[row, check], floors[check])
        alarmed[row] |= above
    return limits * ROUNDING


class Guard(Adapting):
    """Returns, for each row, "accepted", a "reason" (an index into `REASONS`) and a "score" (above 1 rejects)."""

    #: For each check: its reason, its share of the false alarms, and the least that its limit may be.
    _checks: tuple[Limit, ...]

    def __init__(self, false_alarm_rate: float = 0.01, checks: Sequence[Limit] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._checks = tuple(checks or self._checks)
        self.false_alarm_rate = check_rate(false_alarm_rate)
        self._limits = self._statistic("limits", len(self._checks))

    def call(self, x: Tensor) -> dict[str, Tensor]:
        return verdict(self._scores(x), self._reasons)

    def compute_output_spec(self, x: Any) -> dict[str, Any]:
        return verdict_spec(x.shape[0])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "false_alarm_rate": self.false_alarm_rate}

    @property
    def _reasons(self) -> list[str]:
        return [reason for reason, _, _ in self._checks]

    def _measure(self, x: Tensor) -> Tensor:
        """(inputs, checks): higher is stranger."""
        raise NotImplementedError

    def _scores(self, x: Tensor) -> Tensor:
        self.check_adapted()
        return self._measure(x) / self._limits


def calibrate(guards: Sequence[Guard], inputs: Sequence[np.ndarray], rate: float) -> None:
    """Set the limits of fitted guards to one false-alarm rate in all. Their inputs describe the same rows."""
    statistics = np.hstack([in_batches(guard._measure, rows) for guard, rows in zip(guards, inputs, strict=True)])
    if not np.isfinite(statistics).all():
        raise InputError("The data's statistics overflow float32. Scale the data down.")
    _, shares, floors = zip(*(check for guard in guards for check in guard._checks), strict=True)
    limits = limits_for(statistics, np.array(floors), np.array(shares), rate)
    for guard in guards:
        guard._limits.assign(limits[: len(guard._checks)].astype("float32"))
        limits, guard.adapted = limits[len(guard._checks) :], True
