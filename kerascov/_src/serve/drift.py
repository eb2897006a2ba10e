"""How far a sample of inputs lies from the training inputs, as one effect size over many features."""

import numpy as np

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
