"""What happens to sound on its way to a model. The severities are those of Speech Robust Bench (Shah et al.)."""

import functools
import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np
from keras import ops
from scipy import signal

from kerascov._src.core import random
from kerascov._src.core.errors import InputError, whole_number
from kerascov._src.problem.threats import graded
from kerascov._src.problem.threats.base import Signal
from kerascov._src.problem.threats.signals import SignalThreat, by_severity

_SIZES = {
    "noise": (10, 5, 1, -10),  # decibels of signal to noise
    "speed faster": (1.25, 1.5, 1.75, 2),
    "speed slower": (0.875, 0.75, 0.625, 0.5),
    "resample": (0.75, 0.5, 0.25, 0.125),
    "echo": (0.125, 0.25, 0.5, 1),  # seconds
    "low_pass": (4000, 2833, 1667, 500),  # hertz
    "high_pass": (500, 1333, 2167, 3000),
    "gain": (10, 20, 30, 40),  # decibels
    "shift": (0.025, 0.05, 0.1, 0.2),  # seconds
}
_ECHO, _ORDER, _HIGHEST_CUTOFF = 0.3, 4, 0.45
_FEWEST_SAMPLES, _MOST_CHANNELS = 64, 8


class Audio(SignalThreat):
    """The threat that a waveform suffers one kind of damage: noise, an echo, a filter, clipping, or another pace.

    Inputs are shaped (samples,) or (samples, channels), so the model must make its spectrogram itself.

    Args:
        sample_rate: That of the waveforms, in hertz.
        names: Any of `Audio.NAMES`, by default all, and functions of your own, or a dict of such functions by name.
            A function takes a NumPy array shaped (n, samples, channels) and a severity, and returns one like it.
        severities: Those to try, from 1, the mildest, to 4.
        seed: Noise follows this and the waveform, so it is the same in every run.

    Example:
        ```python
        tones = np.sin(np.outer([0.1, 0.2], np.arange(8000)))
        damaged = kc.threats.Audio(8000, ["noise", "echo"]).sample(tones)
        ```
    """

    WAYS = {name.split()[0]: ("",) for name in _SIZES} | {"speed": ("faster", "slower")}
    NAMES, HARSHEST = tuple(WAYS), 4

    def __init__(
        self,
        sample_rate: float | None = None,
        names: graded.Names = None,
        severities: int | Iterable[int] = (1, 2, 3, 4),
        *,
        seed: int = 0,
    ) -> None:
        if sample_rate is None:
            raise InputError("Audio needs the sample rate of the waveforms, in hertz, such as sample_rate=16000.")
        rate = int(sample_rate) if isinstance(sample_rate, float) and sample_rate.is_integer() else sample_rate
        self.sample_rate = whole_number("sample_rate, in hertz,", rate, 1000)
        super().__init__(names, severities, seed)

    @property
    def signal(self) -> Signal:
        return Signal(sample_rate=self.sample_rate)

    @property
    def calls_python(self) -> bool:  # type: ignore[override]
        return any(kind not in ("noise", "gain") for kind in self._kinds.values())

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if len(shape) not in (1, 2) or shape[0] < _FEWEST_SAMPLES or math.prod(shape[1:]) > _MOST_CHANNELS:
            raise InputError(
                f"Audio needs waveforms shaped (samples,) or (samples, channels), but each input has shape {shape}. If "
                "that is a spectrogram, move the step that makes it into the model, or use kc.Threat."
            )
        if not self.search_order(shape):
            raise InputError(f"Inputs of shape {shape} end before the echo begins. Choose other names or severities.")
        super().check_shape(shape)

    def search_order(self, shape: tuple[int, ...]) -> list[int]:
        """Without an echo that comes too late to be heard, which would count as survived."""

        def is_heard(kind: str, severity: int, _: str) -> bool:
            return self._kinds[kind] != "echo" or _SIZES["echo"][severity - 1] * self.sample_rate < shape[0]

        return [at for at in super().search_order(shape) if is_heard(*self.variations[at])]

    def key_of(self, x: Any, free: Any) -> Any:
        return random.key_of(32 * x[:, :: max(x.shape[1] // 256, 1)])

    def change(self, kind: str, way: str, x: Any, severity: Any, key: Any, free: Any) -> Any:
        if kind not in ("noise", "gain"):
            return graded.in_python(
                functools.partial(_filtered, f"{kind} {way}".strip(), self.sample_rate), x, severity
            )
        factor, x = by_severity(10 ** (np.array(_SIZES[kind]) / 20), severity), ops.where(free, x, 0.0)
        if kind == "gain":  # a waveform that passes 1 has another full scale, which its own peak stands for
            peak = ops.maximum(ops.amax(ops.abs(x), axis=(1, 2), keepdims=True), 1.0)
            return ops.minimum(ops.maximum(factor * x, -peak), peak)
        energy, count = (ops.sum(one, axis=(1, 2), keepdims=True) for one in (x * x, ops.cast(free, "float32")))
        return x + ops.sqrt(energy / ops.maximum(count, 1.0)) / factor * random.normal(key, x.shape[1:])

    def describe(self) -> str:
        return self.stated(f"sample_rate={self.sample_rate}")

    def __str__(self) -> str:
        return f"damage to sound {graded.in_words(self.names, self.severities)}"


def _filtered(name: str, rate: int, x: np.ndarray, severity: int) -> np.ndarray:
    size, count = _SIZES[name][severity - 1], x.shape[1]
    if name in ("echo", "shift"):
        delayed = np.pad(x, [(0, 0), (round(size * rate), 0), (0, 0)])[:, :count]
        return x + _ECHO * delayed if name == "echo" else delayed
    if name in ("low_pass", "high_pass"):
        return signal.sosfilt(_butterworth(name, min(size / rate, _HIGHEST_CUTOFF)).copy(), x, axis=1)
    if name == "resample":
        return signal.resample(signal.resample(x, round(count * size), axis=1), count, axis=1)
    pace = Fraction(size)
    whole = math.ceil(count / pace.numerator)  # so that the new length is exact
    x = signal.resample(_fitted(x, whole * pace.numerator), whole * pace.denominator, axis=1)
    return _fitted(x, count)


def _fitted(x: np.ndarray, count: int) -> np.ndarray:
    """Cut, or filled up with silence."""
    return x[:, :count] if x.shape[1] >= count else np.pad(x, [(0, 0), (0, count - x.shape[1]), (0, 0)])


@functools.cache
def _butterworth(name: str, cutoff: float) -> np.ndarray:
    return signal.butter(_ORDER, cutoff, name.replace("_", ""), fs=1, output="sos")
