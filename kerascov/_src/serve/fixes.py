"""The usual preprocessing mistakes, each as the change that would undo it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops
from scipy import ndimage, optimize, stats

from kerascov._src.problem.threats.space import show

_GRID = 4
_MOST_FEATURES = 128
_LEAST_DEVIATION = 0.03  # of a feature, against that of the values: float noise must not look like a shift
_RIDGE = 0.03
_TRIALS = 1999


def planes_of(images: np.ndarray) -> np.ndarray:
    """Channels first, where NumPy reduces them many times faster."""
    return np.ascontiguousarray(np.moveaxis(images, 3, 1))


def pooled(planes: np.ndarray) -> np.ndarray:
    """Means over a grid of blocks."""
    down, across = (np.eye(_GRID, dtype=np.float32)[np.arange(side) * _GRID // side] for side in planes.shape[2:])
    columns = planes.reshape(-1, planes.shape[3]) @ (across / across.sum(axis=0))
    return np.tensordot(columns.reshape(*planes.shape[:3], _GRID), down / down.sum(axis=0), (2, 0))


def roughness(planes: np.ndarray, unit: float) -> np.ndarray:
    """Per image, the logarithms of how much neighbouring pixels differ, along each axis and at second order."""
    floor, grey = (0.01 * unit) ** 2, planes.mean(axis=1)
    steps = [np.diff(grey, order, axis).reshape(len(grey), -1) for order in (1, 2) for axis in (1, 2)]
    energies = np.stack([np.einsum("ij,ij->i", step, step) / step.shape[1] for step in steps], axis=1)
    return 0.5 * np.log((energies + floor) / (grey.reshape(len(grey), -1).var(axis=1)[:, None] + 25 * floor))


class Yardstick:
    """Measures samples against a reference: images as (inputs, height, width, channels), or a table."""

    def __init__(self, reference: np.ndarray, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._is_image = reference.ndim == 4
        self.unit = float(reference.std()) or 1.0
        if not self._is_image:
            self._mean, self._deviation = reference.mean(axis=0), reference.std(axis=0)
        raw, least = self._features(reference)
        self._centre, self._scale = raw.mean(axis=0), np.maximum(raw.std(axis=0), least)
        self._mixing = np.eye(raw.shape[1]) if raw.shape[1] <= _MOST_FEATURES else None
        if self._mixing is None:
            self._mixing = np.linalg.qr(self._rng.normal(size=(raw.shape[1], _MOST_FEATURES)))[0]
        # A covariance fits its own rows too well, so one half whitens and the other says what chance gives.
        rows = self._standard(raw)[self._rng.permutation(len(raw))]
        fitted, unseen = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(fitted, rowvar=False)))
        self._origin, self._count = rows.mean(axis=0), len(rows)
        self._whitening = axes / np.sqrt(np.maximum(variances, 0) + _RIDGE + fitted.shape[1] / len(fitted))
        self._unseen = (unseen - unseen.mean(axis=0)) @ self._whitening
        self._chance = float(np.square(self._unseen).sum(axis=1).mean())

    def effect(self, sample: np.ndarray) -> float:
        """The shift of the mean in standard deviations, where it is clearest, less what chance gives."""
        shift = (self._standard(self._features(sample)[0]).mean(axis=0) - self._origin) @ self._whitening
        return float(np.sqrt(max(shift @ shift - self._chance * self._share(len(sample)), 0)))

    def by_chance(self, rows: int) -> np.ndarray:
        """The effects of many samples of the reference's own kind."""
        drawn = min(rows, 50)  # beyond this, means are near enough to normal to be rescaled
        means = (
            sum(self._unseen[picks] for picks in self._rng.integers(len(self._unseen), size=(drawn, _TRIALS))) / drawn
        )
        return np.sqrt(np.maximum(drawn * np.square(means).sum(axis=1) - self._chance, 0) * self._share(rows))

    def _share(self, rows: int) -> float:
        return 1 / rows + 1 / self._count

    def _standard(self, raw: np.ndarray) -> np.ndarray:
        # Beyond a few deviations, growth is logarithmic: a few wild rows must not decide the mean.
        return 3 * np.arcsinh((raw - self._centre) / (3 * self._scale)) @ self._mixing

    def _features(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The features of each row, and the least deviation of each."""
        if not self._is_image:
            size = np.where(self._deviation > 0, self._deviation, np.maximum(np.abs(self._mean), 1))
            standard = (x.astype(np.float64) - self._mean) / size
            return np.hstack([standard, np.log(np.abs(standard) + 0.25)]), np.full(2 * x.shape[1], 0.3)
        planes = planes_of(x)
        blocks, flat = pooled(planes).reshape(len(x), -1), planes.reshape(len(x), x.shape[3], -1)
        values = np.hstack([blocks, flat.std(axis=2), flat.min(axis=2), flat.max(axis=2)]) / self.unit
        least = np.full(values.shape[1], _LEAST_DEVIATION)
        least[blocks.shape[1] + x.shape[3] :] = 5 * _LEAST_DEVIATION  # extremes are often the same in every image
        return np.hstack([values, roughness(planes, self.unit)]).astype(np.float64), np.append(least, [0.05] * 4)


Change = Callable[[np.ndarray], np.ndarray]
_USUAL_FACTORS = (255.0, 1 / 255, 257.0, 1 / 257, 65535.0, 1 / 65535, 127.5, 1 / 127.5, 2.0, 0.5)
_UNLIKE = 1.5  # the ratio of spreads from which a table's column counts as scaled otherwise
_MOST_REORDERED = 500
_ALIKE = 0.1  # two columns whose means and spreads are this near, in spreads, could be taken for each other


class Fix(NamedTuple):
    cause: str
    advice: str
    apply: Change
    freedom: int = 0  # how much was fitted to the requests, which lets a wrong fix look right


class Channels:
    """The statistics of each channel, or of each column of a table."""

    def __init__(self, x: np.ndarray) -> None:
        self.is_image = x.ndim == 4
        self.values = np.ascontiguousarray(x.reshape(-1, x.shape[-1]).T)
        self.low, self.high = self.values.min(axis=1), self.values.max(axis=1)
        self.mean, self.deviation = self.values.mean(axis=1), self.values.std(axis=1)
        self.size = np.hypot(self.mean, self.deviation)


def reshapings(shape: tuple[int, ...], wanted: tuple[int, ...]) -> Iterator[Fix]:
    """For requests whose rows have another shape than the training inputs."""
    for order in itertools.permutations(range(len(shape))) if len(shape) == len(wanted) <= 4 else ():
        if tuple(shape[axis] for axis in order) == wanted:
            axes = (0, *(axis + 1 for axis in order))
            yield Fix("layout", f"Transpose the batch by {axes}.", lambda x, axes=axes: x.transpose(axes))  # type: ignore[misc]
    if np.prod(shape) == np.prod(wanted):
        yield Fix("layout", f"Reshape each input to {wanted}.", lambda x: x.reshape(-1, *wanted))


def refitting(shape: tuple[int, ...], wanted: tuple[int, ...]) -> Fix | None:
    """For channels-last images of another size or number of channels."""
    if shape[2] == wanted[2]:
        advice = f"Resize from {shape[:2]} to {wanted[:2]}, by the method that training used."
        return Fix(
            "resize",
            advice,
            lambda x: ops.convert_to_numpy(ops.image.resize(x, wanted[:2], data_format="channels_last")),
        )
    changes: dict[tuple[int, int], tuple[str, Change]] = {
        (4, 3): ("Drop the alpha channel.", lambda x: x[..., :3]),
        (1, 3): ("Send colour images, not grey ones.", lambda x: np.repeat(x, 3, axis=3)),
        (3, 1): ("Convert the images to grey.", lambda x: x @ np.array([[0.299], [0.587], [0.114]], "float32")),
    }
    change = changes.get((shape[2], wanted[2]))
    return Fix("layout", *change) if change and shape[:2] == wanted[:2] else None


def candidates(reference: np.ndarray, requests: np.ndarray, paired: bool, names: Sequence[Any]) -> Iterator[Fix]:
    """For tables, or channels-last images, of the right shape. `paired` rows come from the same files.

    `names` are those of a table's columns, if it has any.
    """
    ours = Channels(reference)
    yield from _rescalings(ours, Channels(requests), paired, names)
    if reference.ndim != 4:
        return
    height, width, channels = reference.shape[1:]
    if channels == 3:
        advice = "Reverse the channels: the requests are BGR where training had RGB, or the other way round."
        yield Fix("channel_order", advice, lambda x: x[..., ::-1])
        for slope, offset in _lines(ours, Channels(requests[..., ::-1]), paired):
            # Channels that were swapped before they were normalised also got each other's mean and deviation.
            if (np.abs(np.log(np.abs(slope) + 1e-30)) < 0.2).all() and (slope > 0).all():
                swap = f"{advice} Do it before normalising."
                yield Fix("channel_order", swap, lambda x, a=slope, b=offset: x[..., ::-1] * a + b, 3)  # type: ignore[misc]
    if channels > 1:
        advice = "Move the channels with a transpose: they were put in place by a reshape."
        yield Fix("layout", advice, lambda x: x.reshape(-1, channels, height, width).transpose(0, 2, 3, 1))
        yield Fix("layout", advice, lambda x: x.transpose(0, 3, 1, 2).reshape(x.shape))
    yield Fix("layout", "Swap height and width.", lambda x: x.reshape(-1, width, height, channels).swapaxes(1, 2))
    yield Fix("layout", "Flip the images: they are upside down.", lambda x: x[:, ::-1])
    yield Fix("layout", "Flip the images: they are mirrored.", lambda x: x[:, :, ::-1])
    for turns in (1, 2, 3) if height == width else (2,):
        advice = f"Rotate the images by {90 * turns}° anticlockwise."
        yield Fix("layout", advice, lambda x, k=turns: np.rot90(x, k, (1, 2)), 1)  # type: ignore[misc]
    if not paired:
        yield _resampling(reference, requests, ours)


def reorderings(reference: np.ndarray, requests: np.ndarray, names: Sequence[Any]) -> list[Fix]:
    """For a table whose columns may match those of the reference better in another order. The plainest comes first."""
    if reference.ndim != 2 or reference.shape[1] > _MOST_REORDERED:
        return []
    ours, theirs = Channels(reference), Channels(requests)
    apart = np.hypot(ours.mean[:, None] - theirs.mean, ours.deviation[:, None] - theirs.deviation)
    apart /= ours.deviation[:, None] + theirs.deviation + 1e-6 * ours.size[:, None] + 1e-20
    cost, own = np.log1p(apart), np.arange(len(apart))
    # Columns that are alike stay where they are, or all move along together, or else go wherever they fit best.
    staying, free = (optimize.linear_sum_assignment(cost - bonus * np.eye(len(own)))[1] for bonus in (0.3, 0))
    shifted = min((np.roll(own, places) for places in own), key=lambda order: cost[own, order].sum())
    alike, called = bool(((apart < _ALIKE).sum(axis=1) > 1).any()), list(names) or own.tolist()
    # With nothing out of place, the freer orders could only shuffle columns that are alike.
    orders = [staying, shifted, free] if (staying != own).any() else []
    return [_reordering(order, called, alike) for order in orders if (order != own).any()]


def _reordering(order: np.ndarray, called: list[Any], alike: bool) -> Fix:
    moves = [f"column {called[at]!r} holds the values of {called[own]!r}" for own, at in enumerate(order) if at != own]
    advice = f"Put the columns in the order of training: {', and '.join(moves)}."
    if alike:
        advice += " Some columns have such similar values that they cannot be told apart, so check them all."
    return Fix("layout", advice, lambda x: x[:, order])


def look_like_ids(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """For tables of whole numbers: many columns drawn from one skewed pool of values, which are not pixels."""
    tops, (values, counts) = ours.max(axis=0), np.unique(ours[ours > 0], return_counts=True)
    if min(ours.min(), theirs.min()) < 0 or len(tops) < 5 or len(values) < 50:
        return False
    if tops.max() == 255 and counts[-1] > np.median(counts):  # white is common, and a vocabulary's last word is not
        return False
    multiples = np.gcd.reduce(theirs.astype(np.int64), axis=None) > 1  # which a change of units would give
    alike, skewed = np.median(tops[tops > 0]) > tops.max() / 4, counts.max() > 10 * np.median(counts)
    return bool(alike and skewed and not multiples)


def numbered_otherwise(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """Whether each side has frequent ids that the other lacks. Texts on another subject still share common words."""

    def missed(own: np.ndarray, other: np.ndarray) -> bool:
        values, counts = np.unique(own, return_counts=True)
        top = np.argsort(-counts)[1:21]  # the first is usually padding
        expected = counts[top] * other.size / own.size
        found = np.array([(other == value).sum() for value in values[top]])
        return bool(np.mean(stats.poisson.cdf(4 * found, expected) < 0.05) > 0.5) if len(top) else False

    return missed(ours, theirs) and missed(theirs, ours)


def _lines(ours: Channels, theirs: Channels, paired: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Slopes and offsets per channel that would carry the requests onto the reference."""
    if paired:
        slope = _ratio((ours.values * (theirs.values - theirs.mean[:, None])).mean(axis=1), theirs.deviation**2)
        yield slope, ours.mean - slope * theirs.mean
        return
    # Images reach black and white, which gives exact constants; other data has only its moments.
    by_range, by_moments = (
        _ratio(ours.high - ours.low, theirs.high - theirs.low),
        _ratio(ours.deviation, theirs.deviation),
    )
    if ours.is_image:
        yield by_range, ours.low - by_range * theirs.low
        yield -by_range, ours.high + by_range * theirs.low
        yield -by_moments, ours.mean + by_moments * theirs.mean
    yield by_moments, ours.mean - by_moments * theirs.mean


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.ones_like(above), where=below > 0)


def _rescalings(ours: Channels, theirs: Channels, paired: bool, names: Sequence[Any]) -> Iterator[Fix]:
    def usual(factor: float) -> float | None:
        return next((known for known in _USUAL_FACTORS if abs(np.log(factor / known)) < 0.15), None)

    factor = float(np.linalg.norm(ours.size) or 1) / float(np.linalg.norm(theirs.size) or 1)
    if paired or abs(np.log(factor)) > 0.15:
        for times, freedom in ((factor, 1), (usual(factor), 0)):
            if times:
                advice = (
                    f"Multiply the requests by {times:.5g}."
                    if times > 1
                    else f"Divide the requests by {1 / times:.5g}."
                )
                yield Fix("scale", advice, lambda x, times=times: x * times, freedom)  # type: ignore[misc]
    if is_image := ours.is_image:
        ends = ours.low + ours.high
        yield Fix("inverted", f"Invert the images: {_numbers(ends)} - x.", lambda x: ends - x)
    for slope, offset in _lines(ours, theirs, paired):
        cause, steepness = "normalisation", np.abs(slope) + 1e-30
        unlike = np.abs(np.log(steepness)) > np.log(_UNLIKE)
        if is_image and (slope < 0).all():
            cause = "inverted"
        elif is_image and {usual(channel) for channel in steepness} in ({255.0}, {1 / 255}):
            cause = "scale"  # pixels in the wrong units, and then normalised
        elif not is_image and not paired:
            if not unlike.any():
                continue  # a line for each column would explain any drift
            if unlike.mean() < 0.5:
                factors = np.where(unlike, _ratio(ours.size, theirs.size), 1)
                columns = [names[column] if names else column for column in np.flatnonzero(unlike).tolist()]
                advice = f"Multiply columns {columns} by about {_numbers(factors[unlike])}."
                yield Fix("scale", advice, lambda x, factors=factors: x * factors, 1)  # type: ignore[misc]
                continue
        advice = f"Normalise as in training: the requests need x * {_numbers(slope)} + {_numbers(offset)}."
        advice += f" The columns are {list(names)}." if names else ""
        yield Fix(cause, advice, lambda x, a=slope, b=offset: x * a + b, 2)  # type: ignore[misc]


def _numbers(values: np.ndarray) -> str:
    rounded = np.array([float(f"{value:.4g}") for value in values])
    return show(rounded[0] if (rounded == rounded[0]).all() else rounded)


def _resampling(reference: np.ndarray, requests: np.ndarray, ours: Channels) -> Fix:
    """Blurs or sharpens the requests to the roughness of the reference, which stands in for resizing them alike."""

    def rough(x: np.ndarray) -> float:
        return float(roughness(planes_of(x), float(ours.deviation.mean())).mean())

    def filtered(x: np.ndarray, amount: float) -> np.ndarray:
        for axis in (1, 2):
            x = ndimage.convolve1d(x, np.array([amount, 1 - 2 * amount, amount]), axis, mode="nearest")
        return np.clip(x, ours.low, ours.high)

    amounts = np.array([0.25, 0.12, 0, -0.25, -0.6, -1.2])
    gap, few = rough(reference[:512]) - rough(requests), requests[:32]
    gains = np.array([rough(filtered(few, amount)) for amount in amounts]) - rough(few)
    amount = float(np.interp(gap, np.maximum.accumulate(gains), amounts))
    look = "smoother" if gap > 0 else "sharper or noisier"
    advice = f"Resize as training did, with the same interpolation and antialiasing: the requests are {look}."
    return Fix("resize", advice, lambda x: filtered(x, amount), 2)
