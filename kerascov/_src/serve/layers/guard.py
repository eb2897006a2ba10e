"""What guards share: statistics divided by calibrated limits, and the verdict drawn from them."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from kerascov._src.backend import Tensor
from kerascov._src.core.errors import InputError, real_number, warn
from kerascov._src.problem import data
from kerascov._src.problem.source import Source


class Adapting(keras.layers.Layer):
    """Keeps its statistics in non-trainable float32 weights, whatever the global precision."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "dtype": "float32", "autocast": False})
        self.adapted = False

    def check_adapted(self) -> None:
        if not self.adapted:
            raise InputError(
                f"The {type(self).__name__} {self.name!r} has not been adapted, so it knows nothing of your data. "
                "Call its adapt(data) before running or exporting it."
            )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "adapted": self.adapted}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        layer = cls(**{name: value for name, value in config.items() if name != "adapted"})
        layer.adapted = config["adapted"]
        return layer

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        if self.weights:
            self.adapted = not np.isnan(self.weights[0].numpy()).any()

    def _statistic(self, name: str, *shape: int) -> Any:
        # NaN until adapted, so that a clone which never got its weights passes nothing.
        return self.add_weight(shape=shape, initializer=keras.initializers.Constant(np.nan), trainable=False, name=name)

    def _rows(self, x: Any) -> np.ndarray:
        """All of one input's data, checked, as float32."""
        rows = Source(_ANY_INPUT, x).whole().x
        if not isinstance(rows, np.ndarray) or rows.dtype.kind not in "fiu":
            raise InputError(f"{type(self).__name__}.adapt takes one array of numbers, or a dataset of them.")
        return rows.astype(np.float32, copy=False)

    def _build_for(self, shape: tuple[int, ...]) -> None:
        if not self.built:
            self.build((None, *shape[1:]))


_ANY_INPUT = keras.layers.Identity()
_ANY_INPUT.build(None)


def channels_of(shape: Any) -> int:
    channels = shape[-1] if len(shape) > 1 else 1
    if channels is None:
        raise InputError(f"The last axis needs a fixed size; got shape {tuple(shape)}.")
    return channels


def by_channel(x: Tensor, channels: int, name: str) -> Tensor:
    """Channels-last data as float32 (inputs, positions, channels)."""
    if channels_of(x.shape) != channels:
        raise InputError(f"{name!r} was built for {channels} channels, last, but got shape {tuple(x.shape)}.")
    inner = tuple(x.shape)[1:-1]
    shape = (ops.shape(x)[0], -1, channels) if None in inner else (-1, math.prod(inner), channels)
    return ops.reshape(ops.cast(x, "float32"), shape)


def neurons(x: Tensor, channels: int, name: str) -> Tensor:
    """A value per channel, as coverage reads it."""
    grouped = by_channel(x, channels, name)
    return ops.cast(x, "float32") if len(x.shape) == 2 else ops.mean(grouped, axis=1)


def in_batches(function: Any, rows: np.ndarray) -> np.ndarray:
    size = 16 * data.default_batch_size(rows)
    parts = (function(ops.convert_to_tensor(rows[at : at + size])) for at in range(0, len(rows), size))
    return np.concatenate([ops.convert_to_numpy(part) for part in parts])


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
    allowed = math.floor(rate * (count + 1))
    # A check whose highest value is common, such as an unknown postcode, could spend turns and reject nothing.
    stuck = (statistics == limits).sum(axis=0) > max(allowed, 1)
    alarmed[order[0, ~stuck & (limits > floors)]] = True
    if (alarms := int(alarmed.sum())) > allowed:
        return _joint_limits(statistics, floors, allowed, stuck) * ROUNDING
    for turn in np.argsort((np.arange(2, allowed + 2)[:, None] / shares).ravel(), kind="stable"):
        rank, check = divmod(turn + checks, checks)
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


def _joint_limits(statistics: np.ndarray, floors: np.ndarray, allowed: int, stuck: np.ndarray) -> np.ndarray:
    """For rows too few to let each check have one alarm: a conformal limit on one joint score.

    That is the most that any check lies above its median, in lengths of its upper tail.
    """
    middle, upper = np.quantile(statistics, (0.5, 0.9), axis=0)
    varies = (upper > middle) & ~stuck
    scores = np.where(varies & (statistics > floors), (statistics - middle) / np.where(varies, upper - middle, 1), 0)
    top = statistics.max(axis=0)
    allowed -= int((~varies & ~stuck & (top > floors)).sum())  # such a check keeps an alarm of its own
    # The tails were measured on these same rows, so new ones score a little higher.
    limits = middle + np.sort(scores.max(axis=1))[-max(allowed, 1)] * (1 + 10 / len(scores)) * (upper - middle)
    # One check with a long tail must not blind the others. With one alarm in all, none can be spared for that.
    loosest = top + (top - middle) if allowed > 1 else np.inf
    return np.maximum(np.where(varies, np.minimum(limits, loosest), top), floors)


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
