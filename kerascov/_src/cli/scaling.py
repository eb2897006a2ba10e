"""Whether a model takes pixels from 0 to 255 or from 0 to 1, by how it behaves."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from kerascov._src import backend
from kerascov._src.cli import probing
from kerascov._src.cli.probing import Arrival
from kerascov._src.problem.checks import declared_inputs, is_black_box
from kerascov._src.report.data_checks import clearly_better

_PROBES = 8
_EVIDENCE = 64
_BATCH_NORM_ROWS = 32
_FITS, _MISFITS = 0.9, 0.7  # accuracies
_SHRINKS = 1 / 32  # a gain below this is meant for 0..255: the usual ones run from 1/255 to 1/57
_SMALL_KERNEL = 0.02  # the weights of one unit start with a length near 1


class Range(NamedTuple):
    """`raw` is 0..255. Unless it is `sure`, it is a guess, and `why` says what is in the way."""

    raw: bool
    sure: bool
    why: str = ""


_PLAIN = Range(False, True)


def evidence_rows(count: int) -> np.ndarray:
    """The inputs that are tried in each way of reading the data. No --seed is to change what is inferred."""
    return np.random.default_rng(0).permutation(count)[:_EVIDENCE]


def probed(model: Any, shape: tuple[int, ...]) -> Range:
    """From what reaches the first layers with a kernel, for black, white and noise in either range."""
    if any("int" in str(tensor.dtype) for tensor in declared_inputs(model)):
        return Range(True, True, "its input is of whole numbers")
    if is_black_box(model):
        return Range(False, False, "a black box hides what it does with them")
    probes = np.random.default_rng(0).random((_PROBES, *shape), np.float32)
    probes[0], probes[1] = 0, 1
    pairs = _arrivals(model, probes)
    if not pairs:
        rescaling = (layer for layer in backend.layers_of(model) if isinstance(layer, keras.layers.Rescaling))
        shrinks = any(np.max(layer.scale) < _SHRINKS for layer in rescaling)
        return Range(shrinks, False, "no layer with a kernel was seen to receive them")
    found = _agreed([_judged(*pair) for pair in pairs])
    if not found.raw and _only_mixes_colours(pairs[0][1]):
        behind = _agreed([_judged(*pair) for pair in _arrivals(model, probes, pairs[0][1].layer)])
        if behind.raw:
            return Range(True, False, f"it scales pixels down only after the layer {pairs[0][1].layer.name!r}")
    return found


def weighed(
    guess: Range, model: Any, inputs: Callable[[bool], np.ndarray], right: Callable[[np.ndarray], Any]
) -> Range:
    """The guess, unless the labels or the statistics of training settle it.

    Args:
        inputs: Gives some of the data, from 0 to 255 if asked for raw pixels and otherwise from 0 to 1.
        right: Which of these the model gets right; None without labels.
    """
    ours = right(inputs(guess.raw))
    if ours is not None and (not guess.sure or ours.mean() < _FITS):
        other = right(inputs(not guess.raw))
        for raw, best, rest in ((guess.raw, ours, other), (not guess.raw, other, ours)):
            if clearly_better(best, rest):
                # Against the model's own behaviour, the better of two ranges may still not be the right one.
                sure = raw == guess.raw or not guess.sure or (best.mean() >= _FITS and rest.mean() <= _MISFITS)
                ranges = ("0..255", "0..1")[:: 1 if raw else -1]
                why = (
                    f"it gets {best.mean():.0%} of a sample right as {ranges[0]}, and {rest.mean():.0%} as {ranges[1]}"
                )
                return Range(raw, sure, why)
    if ours is not None and guess.sure and ours.mean() >= _FITS:
        return guess
    return _by_batch_norm(guess, model, inputs)


def _arrivals(model: Any, probes: np.ndarray, through: Any = None) -> list[tuple[Arrival | None, Arrival]]:
    unit, raw = (probing.at_first_kernels(model, top * probes, through) for top in (1, 255))
    return [(small, large) for small, large in zip(unit, raw, strict=False) if large is not None]


def _agreed(branches: list[Range | None]) -> Range:
    telling = [branch for branch in branches if branch is not None]
    if len({branch.raw for branch in telling if branch.sure}) > 1:
        return Range(telling[0].raw, False, "one of its branches scales them and another does not")
    return next((branch for branch in telling if branch.sure and branch.raw), telling[0] if telling else _PLAIN)


def _judged(small: Arrival | None, large: Arrival) -> Range | None:
    """For one layer, given what the probes from 0 to 1 and from 0 to 255 became. None if either range will do."""
    name, raw = repr(large.layer.name), large.input
    unit = np.broadcast_to(raw[0], raw.shape) if small is None else small.input
    # Black is left out of this, since standardising each image divides it by zero.
    if np.allclose(unit[2:], raw[2:], rtol=0, atol=0.05 * np.ptp(raw[2:])):
        return None
    spans = np.ptp(unit, axis=0), np.ptp(raw, axis=0)
    unclear = f"its preprocessing before the layer {name} fits neither"
    if not (moved := spans[1] > 0).any():
        return Range(False, False, unclear)
    narrow, wide = (float(np.median(span[moved])) for span in spans)
    scaled = Range(True, True, f"it scales them itself, before the layer {name}")
    if not 0.4 < 255 * narrow / wide < 2.5:  # not linear, even allowing for 16-bit rounding
        if narrow < 0.15 and 0.5 <= wide <= 8:
            return scaled
        return _PLAIN if 0.9 <= narrow <= 8 and not 1.5 < wide / narrow < 100 else Range(narrow < 0.15, False, unclear)
    gain = wide / 255
    centre = float(np.median(255 * np.abs(raw[0][moved]) / spans[1][moved]))  # the pixel value that becomes 0
    if gain < 1e-3:  # 16-bit pixels, or scaling twice
        return Range(True, False, unclear)
    if gain <= _SHRINKS or 8 <= centre <= 300:
        return scaled
    if gain < 0.9 or centre > 1.5:
        return Range(gain < 0.1, False, unclear)
    return _inside(small, large) if small is not None and gain < 1.1 else _PLAIN


def _inside(small: Arrival, large: Arrival) -> Range:
    """Pixels reach this layer as they are, so any scaling is in its weights or in its own code."""
    weights = ops.convert_to_numpy(ops.cast(probing.kernel_of(large.layer), "float32"))
    length, name = float(np.linalg.norm(weights)) / weights.shape[-1] ** 0.5, repr(large.layer.name)
    if isinstance(large.layer, keras.layers.TFSMLayer | keras.layers.JaxLayer):
        return Range(False, False, f"the layer {name} hides what it does with them")
    if 0 < length < _SMALL_KERNEL:
        return Range(
            length < _SMALL_KERNEL / 2, False, f"the weights of the layer {name} are small enough to scale them"
        )
    if type(large.layer).call.__module__.startswith(("keras.", "keras_hub.")) or not length:
        return _PLAIN
    gain = float(np.std(small.output[2:], axis=0).mean() / (length * np.std(small.input[2:], axis=0).mean()))
    if gain > 0.05 and np.abs(small.output[0]).mean() < 8 * max(length, 1):
        return _PLAIN
    return Range(True, False, f"the layer {name} seems to scale them in its own code")


def _only_mixes_colours(arrival: Arrival) -> bool:
    """As a convolution does that turns grey into the three channels of a pretrained network."""
    linear = getattr(arrival.layer, "activation", None) is keras.activations.linear
    given, made = arrival.input.shape, arrival.output.shape
    return linear and len(made) == 4 and made[:3] == given[:3] and made[3] == 3 != given[3]


def _by_batch_norm(guess: Range, model: Any, inputs: Callable[[bool], np.ndarray]) -> Range:
    """The first batch normalisation remembers the variance of training, and the two ranges differ in it by 255²."""
    ours = _statistics(model, inputs(guess.raw))
    if ours is None:
        return guess
    found = guess
    if not ours.fits and (other := _statistics(model, inputs(not guess.raw))) and other.fits:
        # Near 1, a variance may be only what it started from.
        if guess.sure and 0.5 < other.variance < 2:
            return guess
        found, ours = Range(not guess.raw, False), other
    learnt = f"the statistics that the layer {ours.name!r} learnt"
    if ours.fits and not found.sure:
        centred = ours.shift < 1
        why = f"the data so fits {learnt}" if centred else f"{learnt} suggest that a mean was taken off in training"
        return Range(found.raw, centred, why)
    if guess == _PLAIN and ours.variance > 2 and ours.ratio < 1 / 8:
        return Range(False, False, f"the data varies far less than {learnt}")
    return guess


class _Statistics(NamedTuple):
    name: str
    variance: float  # as learnt
    ratio: float  # of the data's variance to that
    shift: float  # of the data's mean, in standard deviations

    @property
    def fits(self) -> bool:
        # After brief training a large variance is still on its way up from 1.
        return 1 / 8 < self.ratio < (40 if self.variance > 2 else 8)


def _statistics(model: Any, x: np.ndarray) -> _Statistics | None:
    def is_trained(layer: Any) -> bool:
        is_norm = isinstance(layer, keras.layers.BatchNormalization)
        return is_norm and bool((ops.convert_to_numpy(layer.moving_variance) != 1).any())

    if not any(map(is_trained, backend.layers_of(model))):
        return None
    arrival = probing.at_first(model, x[:_BATCH_NORM_ROWS], is_trained)
    if arrival is None:
        return None
    layer = arrival.layer
    mean, variance = (ops.convert_to_numpy(one) for one in (layer.moving_mean, layer.moving_variance))
    values = np.moveaxis(arrival.input, layer.axis, -1).reshape(-1, len(mean)).astype(np.float64)
    if not (alive := (variance > 1e-12) & (values.var(axis=0) > 0)).any():
        return None
    seen, mean, variance = values[:, alive], mean[alive], variance[alive]
    ratio = seen.var(axis=0) / variance
    # A moving mean lags behind by as much as the variance does.
    gap = np.minimum(*(np.abs(seen.mean(axis=0) - mean * lag) for lag in (1, np.maximum(ratio, 1))))
    shift = gap / np.sqrt(np.maximum(variance, seen.var(axis=0)))
    return _Statistics(layer.name, *(float(np.median(one)) for one in (variance, ratio, shift)))
