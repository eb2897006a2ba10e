"""How sure a metric is: its interval, and the test of whether it differs between two models on the same inputs.

The bootstrap is Bayesian, and adds one input that was not seen, as bad or as good as can be. For a share, such as
precision, that gives the Clopper-Pearson interval, so ten of ten is never taken for certainty.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from scipy import sparse, special

from kerascov._src.core.errors import InputError
from kerascov._src.measure.performance import EACH, ERRORS, Scorer, decided

_REPEATED_VALUES = 2_000_000
_DRAWS, _GROUPS, _KERAS_DRAWS = 1000, 1000, 100
_UNSEEN = 4  # so many inputs in a row may be missed by chance, at 2.5%


class Estimate(NamedTuple):
    """A metric, of all inputs or of one part, with its 95% interval."""

    metric: str
    part: int | None
    inputs: int
    better: int  # the direction in which it improves
    value: float
    low: float
    high: float


class Difference(NamedTuple):
    """`low` and `high` bound the new value less the old. `p_value` is the chance of so bad a change by luck."""

    metric: str
    part: int | None
    inputs: int
    better: int
    old: float
    new: float
    low: float
    high: float
    p_value: float


def _listed(by: Scorer, rows: np.ndarray, names: Any) -> list[tuple[str, int | None, int, int]]:
    """(metric, part, inputs, direction) for each column of `_flat`."""
    support, listed = by.support(rows).tolist(), []
    for name in names:
        metric, parts = name.removeprefix(EACH), enumerate(support) if name.startswith(EACH) else [(None, len(rows))]
        listed += [(metric, part, inputs, -1 if metric in ERRORS else 1) for part, inputs in parts]
    return listed


def _flat(values: dict[str, Any], names: Any) -> np.ndarray:
    return np.hstack([values[name] for name in names])


def _names(by: Scorer, attacked: bool) -> list[str]:
    return [name for name in by.names if not (attacked and name in by.clean_only)]


def _draws(by: Scorer, rows: np.ndarray, weights: np.ndarray, names: list[str], unseen: str = "") -> np.ndarray:
    """(draws, figures), with a "spoilt" or a "perfect" input added. The same inputs always get the same draws."""
    typical, their_weights = by.typical(rows, weights)
    added = by.spoilt(typical, rows) if unseen == "spoilt" else by.perfect(typical)
    columns = by.columns(np.vstack([rows, added]), np.r_[weights, bool(unseen) * their_weights])
    # Many inputs are resampled in random groups, which gives the same spread.
    rng, groups = np.random.default_rng(0), min(len(rows), _GROUPS)
    places = np.r_[rng.permutation(len(rows)) % groups, groups + np.arange(len(added))]
    sums = sparse.csr_array((np.r_[weights, their_weights], (places, np.arange(len(places))))) @ columns
    sums = sums.toarray() if sparse.issparse(sums) else sums
    seen = rng.exponential(size=(_DRAWS, groups)) @ sums[:groups]
    more = rng.exponential(size=(_DRAWS, len(added))) @ sums[groups:] if unseen else 0
    # Each part has an unseen input of its own. A figure over many parts has two in all.
    whole, each = by.values(seen + min(1, 2 / by.parts) * more), by.values(seen + more)
    return np.column_stack([(each if name.startswith(EACH) else whole)[name] for name in names])


def estimates(by: Scorer, rows: np.ndarray, weights: np.ndarray, undecided: np.ndarray | None) -> list[Estimate]:
    """`undecided` is None for clean inputs. Otherwise those count as failures, except at the interval's better end."""
    if not (names := _names(by, undecided is not None)):
        return []
    worst = rows if undecided is None else decided(by, rows, undecided)
    sides = _draws(by, worst, weights, names, "spoilt"), _draws(by, rows, weights, names, "perfect")
    ends = np.vstack([np.quantile(side, [0.025, 0.975], axis=0) for side in sides])
    values = _flat(by.scores(worst, weights), names)
    figures = zip(values, np.minimum(ends.min(axis=0), values), np.maximum(ends.max(axis=0), values), strict=True)
    found = (Estimate(*key, *map(float, own)) for key, own in zip(_listed(by, rows, names), figures, strict=True))
    return [one for one in found if one.inputs]


def differences(by: Scorer, rows: list[np.ndarray], weights: np.ndarray, undecided: list[Any]) -> list[Difference]:
    """Each list has the old model's and the new one's. Undecided inputs show neither a loss nor that there is none."""
    if not (names := _names(by, undecided[0] is not None)):
        return []
    worst = [one if open_ is None else decided(by, one, open_) for one, open_ in zip(rows, undecided, strict=True)]
    listed = _listed(by, rows[0], names)
    better = np.array([key[3] for key in listed])

    def gains(old: np.ndarray, new: np.ndarray, *unseen: str) -> np.ndarray:
        was, now = (_draws(by, one, weights, names, added) for one, added in zip((old, new), unseen, strict=True))
        return better * (now - was)

    at_best, at_worst = gains(worst[0], rows[1], "spoilt", "perfect"), gains(rows[0], worst[1], "", "")
    ends = np.sort(better * [np.quantile(at_worst, 0.025, axis=0), np.quantile(at_best, 0.975, axis=0)], axis=0)
    p = chance_of_loss(at_best.mean(axis=0), at_best.std(axis=0))
    figures = zip(*(_flat(by.scores(one, weights), names) for one in worst), *ends, p, strict=True)
    found = (Difference(*key, *map(float, own)) for key, own in zip(listed, figures, strict=True))
    return [one for one in found if one.inputs]


def chance_of_loss(gain: Any, deviation: Any) -> Any:
    return np.nan_to_num(special.ndtr(gain / np.maximum(deviation, 1e-300)), nan=1)


class KerasMetric:
    """A Keras metric, or a function of `(y_true, y_pred)`, on the labels as they were given and the model's output."""

    def __init__(self, metric: Any, name: str) -> None:
        is_metric, self.name = isinstance(metric, keras.metrics.Metric), name
        self._metric = metric if is_metric else keras.metrics.MeanMetricWrapper(metric, "metric")
        kind = type(self._metric)
        self._takes_weights = kind.__module__.startswith("keras.") and kind is not keras.metrics.MeanMetricWrapper

    def mean(self, y: np.ndarray, outputs: np.ndarray) -> float:
        with self._state_kept():
            return float(self._value(y, outputs, np.ones(len(y))).mean())

    def estimates(self, y: np.ndarray, outputs: np.ndarray, weights: np.ndarray, undecided: Any) -> list[Estimate]:
        with self._state_kept():
            ideal, poor, better = self._extremes(y, outputs)
            worst = outputs if undecided is None else _replaced(outputs, poor, undecided)
            value, spread = self._known(y, worst, weights), 1.96 * np.nanstd(self._draws(y, worst, weights), axis=0)
            # Resampling cannot show errors that the data lacks.
            unseen = np.unique(y.reshape(len(y), -1), axis=0, return_index=True)[1]
            unseen = np.repeat(unseen[[0, -1]], _UNSEEN if len(unseen) <= 2 else _UNSEEN // 2)
            rows = np.r_[np.arange(len(y)), unseen]
            ends = [value - spread, value + spread]
            for seen, added in ((worst, poor), (outputs, ideal)):
                ends.append(self._value(y[rows], np.concatenate([seen, added[unseen]]), weights[rows]))
        figures = zip(value, np.min(ends, axis=0), np.max(ends, axis=0), strict=True)
        return [Estimate(*self._key(at, value, y, better), *map(float, own)) for at, own in enumerate(figures)]

    def differences(self, y: np.ndarray, outputs: list[np.ndarray], weights: np.ndarray) -> list[Difference]:
        with self._state_kept():
            better = self._extremes(y, outputs[0])[2]
            old, new = (self._known(y, one, weights) for one in outputs)
            deviation = np.nanstd(np.subtract(*(self._draws(y, one, weights) for one in outputs)), axis=0)
        ends = new - old - 1.96 * deviation, new - old + 1.96 * deviation
        figures = zip(old, new, *ends, chance_of_loss(better * (new - old), deviation), strict=True)
        return [Difference(*self._key(at, old, y, better), *map(float, own)) for at, own in enumerate(figures)]

    def _key(self, at: int, values: np.ndarray, y: np.ndarray, better: int) -> tuple[str, int | None, int, int]:
        return self.name, at if len(values) > 1 else None, len(y), better

    def _extremes(self, y: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        """(right outputs, wrong ones, the direction in which the metric goes from those to these)."""
        if y.size == outputs.size:
            ideal = np.nan_to_num(y).reshape(outputs.shape).astype(outputs.dtype)
        else:
            ideal = (y.reshape(*outputs.shape[:-1], 1) == np.arange(outputs.shape[-1])).astype(outputs.dtype)
        are_flags = np.isin(ideal, (0, 1)).all()
        poor = 1 - ideal if are_flags else outputs + np.abs(outputs - ideal).max() * np.where(outputs < ideal, -1, 1)
        right, wrong = (self._value(y, one, np.ones(len(y))).mean() for one in (ideal, poor))
        return ideal, poor, -1 if right < wrong else 1

    def _draws(self, y: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        rng = np.random.default_rng(0)
        drawn = (rng.integers(len(y), size=len(y)) for _ in range(_KERAS_DRAWS))
        return np.array([self._value(y[rows], outputs[rows], weights[rows]) for rows in drawn])

    def _known(self, y: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        if not np.isfinite(value := self._value(y, outputs, weights)).all():
            raise InputError(f"The metric {self.name!r} is NaN or infinite here. Give one that skips unknown labels.")
        return value

    def _value(self, y: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        y = y.reshape(outputs.shape) if y.size == outputs.size else y
        weighted = {} if np.allclose(weights, 1) else {"sample_weight": weights.astype("float32")}
        if weighted and not self._takes_weights:  # so the rows are repeated instead
            count = int(max(len(y), min(weights.sum().round(), _REPEATED_VALUES // outputs[0].size)))
            rows = np.searchsorted(np.cumsum(weights), (np.arange(count) + 0.5) * weights.sum() / count)
            y, outputs, weighted = y[rows], outputs[rows], {}
        try:
            self._metric.reset_state()
            self._metric.update_state(*map(keras.ops.convert_to_tensor, (y, outputs)), **weighted)
            return np.ravel(keras.ops.convert_to_numpy(self._metric.result())).astype(np.float64)
        except Exception as error:
            raise InputError(
                f"The metric {self.name!r} does not fit labels of shape {y.shape} and outputs of shape "
                f"{outputs.shape}. Give one that model.evaluate would take. ({type(error).__name__})"
            ) from error

    @contextlib.contextmanager
    def _state_kept(self) -> Iterator[None]:
        """The metric is the caller's."""
        state = [(one, keras.ops.convert_to_numpy(one).copy()) for one in self._metric.variables]
        try:
            yield
        finally:
            self._metric.reset_state()
            for variable, value in state:
                variable.assign(value)


def _replaced(outputs: np.ndarray, others: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.where(rows.reshape(-1, *[1] * (outputs.ndim - 1)), others, outputs)
