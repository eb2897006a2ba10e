"""The faults of sensors, in series of readings."""

import copy
import math
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
from keras import ops

from kerascov._src.core import random
from kerascov._src.core.errors import InputError, real_number
from kerascov._src.problem import data
from kerascov._src.problem.inputs import GAP
from kerascov._src.problem.source import Source
from kerascov._src.problem.threats import graded
from kerascov._src.problem.threats.base import Signal
from kerascov._src.problem.threats.signals import SignalThreat, by_severity

_RUNS = (0.05, 0.1, 0.15, 0.25, 0.34)  # at the last, the three places cover every step
#: By severity: deviations of the channel, a factor for "gain" and "stretch", or a share of the steps.
_SIZES = {
    "noise": (0.1, 0.2, 0.3, 0.45, 0.6),
    "spike": (2, 3, 4, 5, 6),
    "drift": (0.2, 0.4, 0.6, 0.8, 1),
    "offset": (0.1, 0.2, 0.3, 0.4, 0.5),
    "gain": (1.1, 1.2, 1.3, 1.4, 1.5),
    "stuck": _RUNS,
    "gap": _RUNS,
    "lag": (0.01, 0.02, 0.04, 0.07, 0.1),
    "stretch": (1.05, 1.1, 1.15, 1.2, 1.3),
    "clip": (2, 1.6, 1.3, 1, 0.75),
}
_CHANNELS = (0, 0.25, 0.33, 0.5, 1)  # the share that fails, which is at least one
_SPIKES = (0, 0.01, 0.02, 0.03, 0.04)  # the share of steps, beside one that is sure to have one
_PLACES = {"at the start": 0.0, "in the middle": 0.5, "at the end": 1.0}
_DIRECTIONS = ("up", "down")
_FEWEST_STEPS, _MOST_WINDOWS = 3, 10_000


class SensorFaults(SignalThreat):
    """The threat that some channels of a series suffer one fault, such as noise, drift, or a run of stuck readings.

    Inputs are shaped (steps, channels), or (steps,) for one channel. Sizes are in each channel's standard deviations.

    Args:
        reference: Typical data, which gives those deviations: windows as the model takes them, or a frame or an array
            with a row for each reading and a column for each channel.
        names: Any of `SensorFaults.NAMES`, by default all, and functions of your own, or a dict of such functions by
            name. A function takes a NumPy array shaped (n, steps, channels) and a severity, and returns one like it.
        severities: Those to try, from 1, the mildest, to 5.
        fill: What your pipeline puts in the place of a "gap": the channel's "mean", a "linear" bridge, or a number,
            which may be NaN.
        padding: The value that fills every channel of a padded step, if the model does not mask it.
        seed: Noise, and which channels fail, follow this and the input, so they are the same in every run.

    Example:
        ```python
        windows = np.random.default_rng(0).normal(size=(100, 24, 3))
        faulty = kc.threats.SensorFaults(windows, ["stuck", "drift"]).sample(windows)
        ```
    """

    WAYS = {  # noqa: RUF012
        "noise": ("",),
        "spike": ("anywhere", "at the end"),
        "drift": _DIRECTIONS,
        "offset": _DIRECTIONS,
        "gain": _DIRECTIONS,
        "stuck": tuple(_PLACES),
        "gap": tuple(_PLACES),
        "lag": ("",),
        "stretch": ("fast", "slow"),
        "clip": ("",),
    }
    NAMES, HARSHEST = tuple(WAYS), 5

    def __init__(
        self,
        reference: Any,
        names: graded.Names = None,
        severities: int | Iterable[int] = (1, 2, 3, 4, 5),
        *,
        fill: str | float = "mean",
        padding: float | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(names, severities, seed)
        is_number = isinstance(fill, numbers.Real) and not math.isinf(fill)
        if not is_number and fill not in ("mean", "linear"):
            raise InputError(f"fill is 'mean', 'linear', or a number such as 0 or NaN; got {fill!r}.")
        self.fill = fill if isinstance(fill, str) else "nan" if math.isnan(fill) else float(fill)
        self._channels = tuple(map(str, reference.columns)) if data.is_frame(reference) else ()
        values = _readings(reference)
        self._shape = values.shape[1:]
        self.padding = self._padding = None if padding is None else float(real_number("padding", padding))
        # Which value is padding may only be learnt from the model, and the reference is not kept.
        fills = (self._padding,) if padding is not None else (None, *_fills(values))
        self._moments = {fill: _moments(values, fill) for fill in fills}
        if not self._moments[self._padding][0][1].any():
            raise InputError("The reference never varies, so most faults would have the size 0. Give typical data.")

    def padded_with(self, value: float) -> "SensorFaults":
        if self._padding is not None or value not in self._moments:
            return self
        padded = copy.copy(self)
        padded._padding = value
        return padded

    @property
    def signal(self) -> Signal:
        return Signal(self._channels)

    @property
    def makes_gaps(self) -> bool:
        return self.fill == "nan"

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if len(shape) not in (1, 2) or shape[0] < _FEWEST_STEPS:
            raise InputError(
                f"SensorFaults needs series shaped (steps, channels) with {_FEWEST_STEPS} steps or more, but each "
                f"input has shape {shape}. For other data, use kc.Threat."
            )
        channels, known = math.prod(shape[1:]), math.prod(self._shape[-1:])
        is_windows = channels == 1 and self._shape == shape[:1] and not self._channels
        if channels != known and not is_windows:
            raise InputError(
                f"The reference of SensorFaults has {known} channels, but inputs of shape {shape} have "
                f"{channels}. Give it an array of inputs as the model takes them, with the channels last."
            )
        super().check_shape(shape)

    def _scale(self, x: Any) -> np.ndarray:
        """(means, deviations)."""
        return self._moments[self._padding][x.shape[2] == 1]

    def readings(self, x: Any, free: Any) -> Any:
        return free if self._padding is None else free & ops.any(x != self._padding, axis=2, keepdims=True)

    def key_of(self, x: Any, free: Any) -> Any:
        unit = np.exp2(-np.ceil(np.log2(np.maximum(np.abs(self._scale(x)).max(axis=0), 1e-30))))
        return random.key_of(ops.where(free, x, 0.0) * unit)

    def change(self, kind: str, way: str, x: Any, severity: Any, key: Any, free: Any) -> Any:
        size, channels = by_severity(_SIZES[kind], severity), x.shape[2]
        made = self._fault(kind, way, _Steps(x, free), size, severity, key)
        if channels == 1:
            return made
        # Channels fail in one random order, so that a higher severity only adds to them.
        first = random.integers(random.fold(key, 1), channels)[:, None, None]
        place = ops.cast((ops.arange(channels, dtype="int32") + channels - first) % channels, "float32")
        return ops.where(
            place < by_severity(np.maximum(np.ceil(np.multiply(_CHANNELS, channels)), 1), severity), made, x
        )

    def _fault(self, kind: str, way: str, steps: "_Steps", size: Any, severity: Any, key: Any) -> Any:
        x, (mean, deviation), sign = steps.x, self._scale(steps.x), -1.0 if way in ("down", "slow") else 1.0
        if kind == "noise":
            return x + size * deviation * random.normal(key, x.shape[1:])
        if kind == "offset":
            return x + sign * size * deviation
        if kind == "gain":
            return x + (size**sign - 1) * (x - mean)
        if kind == "clip":
            return ops.minimum(ops.maximum(x, mean - size * deviation), mean + size * deviation)
        at, last = steps.at, steps.last
        if kind == "drift":
            return x + sign * size * deviation * at / ops.maximum(last, 1.0)
        if kind == "spike":
            lots = random.uniform(key, (x.shape[1], 1))
            sure = last if way == "at the end" else ops.floor(random.uniform(random.fold(key, 2), (1, 1)) * (last + 1))
            signs = random.signs(random.fold(key, 3), (x.shape[1], 1))
            return x + ops.where((lots < by_severity(_SPIKES, severity)) | (at == sure), signs, 0.0) * size * deviation
        if kind == "stretch":  # the last reading is the present, whatever the clock's pace
            place = ops.maximum(last - (last - at) * size**sign, 0.0)
            return _blend(steps.read(ops.floor(place)), steps.read(ops.ceil(place)), place - ops.floor(place))
        length = ops.maximum(ops.ceil(size * (last + 1) - 1e-3), 1.0)
        if kind == "lag":
            return steps.read(ops.maximum(at - length, 0.0))
        earliest = float(kind == "stuck")  # which needs a good reading to repeat
        start = earliest + ops.floor(_PLACES[way] * ops.maximum(last + 1 - length - earliest, 0.0))
        return ops.where((at >= start) & (at < start + length), self._run(kind, steps, start, start + length), x)

    def _run(self, kind: str, steps: "_Steps", start: Any, stop: Any) -> Any:
        """What stands in the place of a run of readings."""
        if kind == "stuck":
            return steps.last_before(start)
        if self.fill != "linear":
            return {"mean": self._scale(steps.x)[0], "nan": GAP}.get(self.fill, self.fill)  # type: ignore[arg-type]
        at, last = steps.at, steps.last
        before, after = ops.where(start > 0, start - 1, stop), ops.where(stop <= last, stop, start - 1)
        return _blend(steps.read(before), steps.read(after), (at - start + 1) / (stop - start + 1))

    def describe(self) -> str:
        fill = None if self.fill == "mean" else math.nan if self.makes_gaps else self.fill
        return self.stated("reference", fill=fill, padding=self.padding)

    def __str__(self) -> str:
        return f"sensor faults {graded.in_words(self.names, self.severities)}"


class _Steps:
    """A batch's readings, counted from each input's first real one, so that no fault begins or ends in padding."""

    def __init__(self, x: Any, free: Any) -> None:
        real, steps = ops.any(free, axis=2, keepdims=True), ops.arange(x.shape[1], dtype="float32")[:, None]
        self.x, self._free = x, free
        self._first = ops.amin(ops.where(real, steps, x.shape[1] - 1.0), axis=1, keepdims=True)
        self.at = steps - self._first
        self.last = ops.amax(ops.where(real, steps, 0.0), axis=1, keepdims=True) - self._first

    def last_before(self, stop: Any) -> Any:
        """Each channel's last reading before this position. Where there is none, each step keeps its own."""
        places = ops.where(self._free & (self.at < stop), self.at, -1.0)
        last = ops.amax(places, axis=1, keepdims=True)
        return ops.where(last >= 0, ops.sum(ops.where(places == last, self.x, 0.0), axis=1, keepdims=True), self.x)

    def read(self, at: Any) -> Any:
        """The readings at these positions. Where there is none, each step keeps its own."""
        count, channels = self.x.shape[1:]
        step = ops.cast(ops.clip(at + self._first, 0, count - 1)[:, :, 0], "int32")
        rows = step + count * ops.arange(ops.shape(step)[0], dtype="int32")[:, None]
        x, free = (ops.take(ops.reshape(one, (-1, channels)), rows, axis=0) for one in (self.x, self._free))
        return ops.where(free, x, self.x)


def _blend(before: Any, after: Any, share: Any) -> Any:
    return before + share * (after - before)


def _readings(reference: Any) -> np.ndarray:
    given = data.unpack(reference)[0]
    try:
        values = np.asarray(Source(None, given).head(_MOST_WINDOWS).x if data.is_stream(given) else given, np.float32)
    except (TypeError, ValueError):
        raise InputError(
            "The reference of SensorFaults must be one array or frame of numbers. Leave out any column of times or "
            "text, and pad series of several lengths to one."
        ) from None
    if not 1 <= values.ndim <= 3 or values.size < 2 or np.isinf(values).any():
        raise InputError(
            "The reference of SensorFaults is finite readings shaped (windows, steps, channels) or (readings, "
            f"channels); got shape {values.shape}."
        )
    return values


def _steps(values: np.ndarray) -> np.ndarray:
    return values.reshape(-1, math.prod(values.shape[2:]) if values.ndim > 2 else 1)


def _fills(values: np.ndarray) -> list[float]:
    """The values that could be padding: of those that fill a whole step, the commonest and the two extremes."""
    steps = _steps(values)
    found, counts = np.unique(steps[(steps == steps[:, :1]).all(axis=1), 0], return_counts=True)
    return found[[int(counts.argmax()), 0, -1]].tolist() if len(found) else []


def _moments(values: np.ndarray, padding: float | None) -> list[np.ndarray]:
    """The means and the deviations: of each column, and of all together.

    A matrix may be readings by channel, or windows of one channel, which only the inputs show.
    """
    found = []
    for readings in (values.reshape(-1, math.prod(values.shape[1:][-1:])), values.reshape(-1, 1)):
        unknown = np.isnan(readings) | (padding is not None and (readings == padding).all(axis=1, keepdims=True))
        known = np.ma.masked_array(readings, unknown)
        found.append(np.array([one(0, np.float64).filled(0) for one in (known.mean, known.std)], np.float32))
    return found
