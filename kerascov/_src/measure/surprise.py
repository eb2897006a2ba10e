"""Surprise adequacy (Kim, Feldt and Yoo): how unlike the reference data an input's activations are.

The methods run in NumPy: densities need float64, which a JAX device does not offer by default.
"""

import abc
import math
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
from scipy.linalg import solve_triangular

from kerascov._src.core.errors import InputError, one_of, real_number, warn, whole_number
from kerascov._src.measure.probe import Probe, View, columns_of, has_classes, in_order, peeked
from kerascov._src.measure.taps import Layers
from kerascov._src.problem import data
from kerascov._src.problem.source import Source

_BLOCK = 1024  # traces per product; with _QUERIES, small enough to stay in cache
_QUERIES = 512
_PAIR_VALUES = 1 << 22
_KERNEL_VALUES = 1 << 18  # kernel terms held at once
_SCORED_VALUES = 1 << 20  # traces are scored in groups of this size, for large matrix products
_MOST_TRACE_BYTES = 2_000_000_000

Self = TypeVar("Self", bound="Surprise")


class Neighbors:
    """Traces grouped by class.

    A float32 product ranks them, with a known bound on its rounding error. The few that this bound cannot
    rule out are then measured in float64. Ties go to the lower index.
    """

    def __init__(self, traces: np.ndarray, classes: np.ndarray) -> None:
        order = np.argsort(classes, kind="stable")
        self.traces, classes = np.take(traces, order, axis=0), classes[order]
        # Centring keeps the norms small, and with them the error; any point near the data will do.
        self._centre = self.traces[:: max(1, len(traces) // 256)].mean(axis=0)
        extent = float(max(self.traces.max(), -self.traces.min()))
        self._unit = 1.0 if 1e-6 < extent < 1e6 else extent or 1.0
        cuts = np.flatnonzero(np.diff(classes)) + 1
        self._blocks = [
            (start, min(start + _BLOCK, end))
            for first, end in zip([0, *cuts], [*cuts, len(classes)], strict=True)
            for start in range(first, end, _BLOCK)
        ]
        self._block_class = classes[[start for start, _ in self._blocks]]
        self._table = np.empty((len(traces), traces.shape[1] + 1), "float32")
        for start, end in self._blocks:
            moved = self._moved(self.traces[start:end])
            self._table[start:end, :-1] = moved
            self._table[start:end, -1] = np.einsum("ij,ij->i", moved, moved)
        self._reach = np.sqrt([self._table[start:end, -1].max() for start, end in self._blocks])

    def nearest(self, queries: np.ndarray, classes: np.ndarray, same: bool) -> tuple[np.ndarray, np.ndarray]:
        """The row of `traces` nearest to each query, in its own class or in the others, and the distance."""
        parts = (slice(at, at + _QUERIES) for at in range(0, len(queries), _QUERIES))
        return data.concatenate([self._search(queries[part], classes[part], same) for part in parts])

    def _moved(self, points: np.ndarray) -> np.ndarray:
        moved = points - self._centre
        return moved if self._unit == 1 else moved / self._unit

    def _search(self, queries: np.ndarray, classes: np.ndarray, same: bool) -> tuple[np.ndarray, np.ndarray]:
        moved = self._moved(queries.astype("float64"))
        norms = np.linalg.norm(moved, axis=1)
        # Row by row, probes @ table.T is the squared distance less a constant, over a positive factor.
        factor = np.maximum(norms, 1)[:, None]
        probes = (np.column_stack([-2 * moved, np.ones(len(moved))]) / factor).astype("float32")
        error = (probes.shape[1] + 8) * 2.0**-23 * self._reach * (2 * norms[:, None] + self._reach) / factor
        allowed = (classes[:, None] == self._block_class) == same
        least = np.full(allowed.shape, np.inf)
        for block, (start, end) in enumerate(self._blocks):
            asking = np.flatnonzero(allowed[:, block])
            if len(asking):
                least[asking, block] = (self._table[start:end] @ probes[asking].T).min(axis=0)
        limit = (least + error).min(axis=1)[:, None] + error
        hopeful = allowed & (least <= limit)

        best, squares = np.zeros(len(queries), "int64"), np.full(len(queries), np.inf)
        for block in np.flatnonzero(hopeful.any(axis=0)).tolist():
            start, end = self._blocks[block]
            asking = np.flatnonzero(hopeful[:, block])
            close = probes[asking] @ self._table[start:end].T <= limit[asking, block, None]
            who, rows = np.divmod(np.flatnonzero(close), end - start)
            step = max(1, _PAIR_VALUES // probes.shape[1])
            for at in range(0, len(who), step):
                self._settle(queries, asking[who[at : at + step]], start + rows[at : at + step], best, squares)
        return best, np.sqrt(squares)

    def _settle(
        self, queries: np.ndarray, who: np.ndarray, rows: np.ndarray, best: np.ndarray, squares: np.ndarray
    ) -> None:
        """Measure the pairs exactly and keep improvements. Rows come in rising order for each query."""
        gaps = queries[who].astype("float64") - self.traces[rows]
        exact = np.einsum("ij,ij->i", gaps, gaps)
        order = np.lexsort((exact, who))
        first = order[np.flatnonzero(np.diff(who[order], prepend=-1))]
        better = first[exact[first] < squares[who[first]]]
        best[who[better]], squares[who[better]] = rows[better], exact[better]


class Surprise(abc.ABC):
    """Compares a trace with the reference traces of its own predicted class."""

    _fewest = 1  # reference traces that a class needs
    _width: int | None = None
    _arguments: tuple[str, ...]  # of the constructor

    def adapt(self: Self, traces: Any, classes: Any) -> Self:
        """Fit to reference traces, (inputs, features), and the classes predicted for them."""
        traces, classes = _checked(traces, classes)
        if not len(traces):
            raise InputError("There are no reference traces. Pass those of the training inputs.")
        self._width = None
        labels, counts = np.unique(classes, return_counts=True)
        self._known = labels[counts >= self._fewest]
        self._warned: set[int] = set()
        self._fit(traces, classes)
        self._width = traces.shape[1]
        return self

    def score(self, traces: Any, classes: Any) -> np.ndarray:
        """One float64 score per trace. It is NaN, with a warning, if its class has too few references."""
        name = type(self).__name__
        if self._width is None:
            raise InputError(f"This {name} has no reference yet. Call adapt(traces, classes) first.")
        traces, classes = _checked(traces, classes)
        if traces.shape[1] != self._width:
            raise InputError(
                f"The traces have {traces.shape[1]} features, but the reference had {self._width}. "
                "Read both from the same layers."
            )
        known = np.isin(classes, self._known)
        if missing := set(classes[~known].tolist()) - self._warned:
            self._warned |= missing
            warn(
                f"{name} is NaN for inputs predicted as class {', '.join(map(str, sorted(missing)))}: "
                f"it needs {self._fewest} or more reference inputs predicted so. Use a larger reference."
            )
        scores = np.full(len(traces), np.nan)
        if known.any():
            scores[known] = self._score(traces[known], classes[known])
        return scores

    def details(self) -> dict[str, Any]:
        """What fitting dropped or repaired."""
        return {}

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._arguments}

    @abc.abstractmethod
    def _fit(self, traces: np.ndarray, classes: np.ndarray) -> None: ...

    @abc.abstractmethod
    def _score(self, traces: np.ndarray, classes: np.ndarray) -> np.ndarray: ...

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self.settings().items())})"


class DSA(Surprise):
    """Distance-based surprise adequacy (Kim et al.), on traces, which are rows of neuron values.

    The score is the distance to the nearest reference trace of the same class, divided by a distance to the nearest
    trace of any other class.

    Args:
        anchor: Where that second distance starts: at the "neighbor" just found, as in the paper, or at the "input".

    Example:
        ```python
        (traces,) = kc.activations(model, x_train, "penultimate").values()
        classes = model.predict(x_train).argmax(axis=1)
        kc.surprise.DSA().adapt(traces[:500], classes[:500]).score(traces[500:], classes[500:])
        ```
    """

    _arguments = ("anchor",)

    def __init__(self, anchor: str = "neighbor") -> None:
        self.anchor = one_of("anchor", anchor, ("neighbor", "input"))

    def _fit(self, traces: np.ndarray, classes: np.ndarray) -> None:
        if len(self._known) < 2:
            raise InputError(
                f"DSA needs reference inputs of two classes or more, but all are predicted as class "
                f"{classes[0]}. Use a wider reference, or LSA or MDSA."
            )
        self._neighbors = Neighbors(traces, classes)
        self._to_others = np.full(len(traces), np.nan)  # filled as neighbours are met

    def _score(self, traces: np.ndarray, classes: np.ndarray) -> np.ndarray:
        rows, near = self._neighbors.nearest(traces, classes, same=True)
        if self.anchor == "input":
            far = self._neighbors.nearest(traces, classes, same=False)[1]
        else:
            anchors, first = np.unique(rows, return_index=True)
            new = np.isnan(self._to_others[anchors])
            if new.any():
                found = self._neighbors.nearest(self._neighbors.traces[anchors[new]], classes[first[new]], False)
                self._to_others[anchors[new]] = found[1]
            far = self._to_others[rows]
        return np.divide(near, far, out=np.where(near > 0, np.inf, 0.0), where=far > 0)


class _Gaussian(Surprise):
    """Whitens each class by the Cholesky factor of its covariance."""

    _fewest = 2
    _ddof: int
    _arguments: tuple[str, ...] = "min_variance", "max_features"

    def __init__(self, min_variance: float = 1e-5, max_features: int = 300) -> None:
        self.min_variance = real_number("min_variance", min_variance, low=0)
        self.max_features = whole_number("max_features", max_features)

    def details(self) -> dict[str, Any]:
        return {"dropped_features": len(self.dropped), "regularized_classes": list(self.regularized)}

    def _fit(self, traces: np.ndarray, classes: np.ndarray) -> None:
        self._kept = self._choose_features(traces, classes)
        self.dropped = np.setdiff1d(np.arange(traces.shape[1]), self._kept)
        self.regularized: list[int] = []
        self._groups: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        for label in self._known.tolist():
            group = traces[classes == label][:, self._kept].astype("float64")
            mean = group.mean(axis=0)
            group -= mean
            covariance = group.T @ group / (len(group) - self._ddof)
            spectrum = np.linalg.eigvalsh(covariance)
            if spectrum[0] <= 1e-10 * spectrum[-1]:
                covariance += 1e-6 * (covariance.diagonal().mean() or 1.0) * np.eye(len(mean))
                self.regularized.append(label)
            self._groups[label] = mean, np.linalg.cholesky(covariance)

    def _choose_features(self, traces: np.ndarray, classes: np.ndarray) -> np.ndarray:
        if not len(self._known):
            raise InputError("No class has two reference inputs, so none has a covariance. Pass more of them.")
        spreads = [traces[classes == label].var(axis=0, dtype="float64") for label in self._known]
        kept = np.flatnonzero(np.min(spreads, axis=0) >= self.min_variance)
        if not len(kept):
            raise InputError(
                f"All {traces.shape[1]} features have a variance below min_variance={self.min_variance:g} "
                "within some class. Choose other layers, lower min_variance, or use DSA."
            )
        if len(kept) > self.max_features:
            overall = traces[:, kept].var(axis=0, dtype="float64")
            kept = np.sort(kept[np.argsort(-overall, kind="stable")[: self.max_features]])
        return kept

    def _score(self, traces: np.ndarray, classes: np.ndarray) -> np.ndarray:
        scores = np.empty(len(traces))
        for label in np.unique(classes).tolist():
            members = classes == label
            scores[members] = self._score_class(label, self._whitened(label, traces[members]))
        return scores

    def _whitened(self, label: int, traces: np.ndarray) -> np.ndarray:
        mean, factor = self._groups[label]
        return solve_triangular(factor, (traces[:, self._kept] - mean).T, lower=True, check_finite=False).T

    @abc.abstractmethod
    def _score_class(self, label: int, white: np.ndarray) -> np.ndarray: ...


class LSA(_Gaussian):
    """Likelihood-based surprise adequacy (Kim et al.), on traces, which are rows of neuron values.

    The score is minus the log of a Gaussian kernel density of the class's reference traces, with Scott's bandwidth.
    After `adapt`, `dropped` lists the features left out and `regularized` the classes whose covariance was singular.

    Example:
        ```python
        kc.surprise.score(model, x, x_train, kc.surprise.LSA(max_features=4))
        ```
    """

    _ddof = 1

    def _fit(self, traces: np.ndarray, classes: np.ndarray) -> None:
        super()._fit(traces, classes)
        self._kernels = {label: self._kernel(label, traces[classes == label]) for label in self._groups}

    def _kernel(self, label: int, traces: np.ndarray) -> tuple[np.ndarray, float, float]:
        count, features = len(traces), len(self._kept)
        bandwidth = count ** (-1 / (features + 4))
        centres = self._whitened(label, traces) / bandwidth
        log_volume = np.log(math.sqrt(2 * math.pi) * bandwidth * self._groups[label][1].diagonal()).sum()
        table = np.vstack([centres.T, -0.5 * np.einsum("ij,ij->i", centres, centres)])
        return table, bandwidth, math.log(count) + log_volume

    def _score_class(self, label: int, white: np.ndarray) -> np.ndarray:
        table, bandwidth, offset = self._kernels[label]
        points = np.column_stack([white / bandwidth, np.ones(len(white))])
        scores = offset + 0.5 * np.einsum("ij,ij->i", points[:, :-1], points[:, :-1])
        step = max(16, _KERNEL_VALUES // table.shape[1])
        for at in range(0, len(points), step):
            terms = points[at : at + step] @ table
            peak = terms.max(axis=1)
            terms -= peak[:, None]
            # Terms this small change no digit of the sum, and underflow is slow.
            np.exp(np.maximum(terms, -60, out=terms), out=terms)
            scores[at : at + step] -= peak + np.log(terms.sum(axis=1))
        return scores


class MDSA(_Gaussian):
    """Mahalanobis surprise: a trace's distance to the mean of its class, in units of that class's covariance.

    Args:
        squared: Whether to give the square of the distance, as dnn-tip does.

    Example:
        ```python
        kc.surprise.score(model, x, x_train, kc.surprise.MDSA(max_features=4))
        ```
    """

    _ddof = 0
    _arguments = *_Gaussian._arguments, "squared"

    def __init__(self, min_variance: float = 1e-5, max_features: int = 300, *, squared: bool = False) -> None:
        super().__init__(min_variance, max_features)
        self.squared = bool(squared)

    def _score_class(self, label: int, white: np.ndarray) -> np.ndarray:
        squares = np.einsum("ij,ij->i", white, white)
        return squares if self.squared else np.sqrt(squares)


def _checked(traces: Any, classes: Any) -> tuple[np.ndarray, np.ndarray]:
    traces, classes = np.asarray(traces), np.asarray(classes)
    if traces.ndim != 2 or not traces.shape[1] or traces.dtype.kind not in "fiub":
        raise InputError(
            f"traces must be numbers of shape (inputs, features); got {traces.dtype} of shape {traces.shape}."
        )
    if classes.shape not in ((len(traces),), (len(traces), 1)):
        raise InputError(
            f"classes must hold one predicted class for each of the {len(traces)} traces; got shape "
            f"{classes.shape}. Take the argmax of probabilities or one-hot rows first."
        )
    if classes.dtype.kind not in "iub" and (classes.dtype.kind != "f" or np.any(classes % 1 != 0)):
        raise InputError("classes must be whole numbers: the predicted class of each trace.")
    if traces.dtype != "float32":
        traces = traces.astype("float64", copy=False)
    if not np.isfinite(traces).all():
        raise InputError(f"Trace {np.argmin(np.isfinite(traces).all(axis=1))} holds NaN or infinity.")
    return traces, classes.reshape(-1).astype("int64")


METHODS: dict[str, Any] = {"dsa": DSA, "lsa": LSA, "mdsa": MDSA}


class Scorer:
    """A method fitted to a model's reference traces, for scoring any number of batches."""

    def __init__(self, model: Any, reference: Any, method: Any, layers: Layers, batch_size: int | None) -> None:
        if reference is None:
            raise InputError("Surprise is measured against reference data. Pass reference=x_train.")
        if isinstance(method, Surprise):
            self.method = type(method)(**method.settings())
        else:
            self.method = METHODS[one_of("method", method, METHODS)]()
        if isinstance(self.method, DSA) and not has_classes(model):
            raise InputError(
                f"DSA needs classes to measure between, and a {type(model).__name__} has none. "
                "Use 'lsa' or 'mdsa', which take all its inputs as one class."
            )
        self._model, self._batch_size, self._columns = model, batch_size, columns_of(model, reference)
        sample, batches = peeked(model, reference, batch_size)
        self._probe = Probe(model, sample, classes_for=type(self.method).__name__)
        self._view = View(self._probe.taps.layout("penultimate" if layers is None else layers))
        groups, held = [], 0
        for traces, classes in self._traces(batches):
            groups.append((traces, classes))
            held += traces.nbytes
            if held > _MOST_TRACE_BYTES:
                raise InputError(
                    f"The reference traces, of {traces.shape[1]:,} values each, take over "
                    f"{held / 1e9:.1f} GB. Use a smaller reference or narrower layers."
                )
        traces, classes = data.concatenate(groups)
        #: The number of reference inputs, each of which took one forward pass.
        self.references = len(traces)
        self.method.adapt(traces, classes)

    def __call__(self, x: Any) -> np.ndarray:
        batches = Source(self._model, in_order(self._columns, x)).batches(self._batch_size)
        return np.concatenate([self.method.score(*group) for group in self._traces(batches)])

    def _traces(self, batches: Iterator[data.Batch]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        waiting, held = [], 0
        for reading in self._probe.stream(batches, [self._view]):
            waiting.append((reading["values0"], reading["classes"]))
            held += reading["values0"].size
            if held >= _SCORED_VALUES:
                yield data.concatenate(waiting)
                waiting, held = [], 0
        if waiting:
            yield data.concatenate(waiting)


def score(
    model: Any,
    x: Any,
    reference: Any,
    method: str | Surprise = "dsa",
    *,
    layers: Layers = None,
    batch_size: int | None = None,
) -> np.ndarray:
    """Score how unlike the training inputs each input is, as the model's neurons see it.

    Args:
        reference: Usually the training inputs. They and `x` are grouped by the class that the model predicts, so no
            labels are needed. A task's inputs are all one class.
        method: "dsa", "lsa", "mdsa", or a `DSA`, `LSA` or `MDSA` whose settings are used.
        layers: The layers whose channel means form an input's trace. The default is the input of the final dense layer.

    Returns:
        One score for each input. Higher is more surprising.

    Example:
        ```python
        strangest = kc.surprise.score(model, x, reference=x_train).argsort()[-5:]
        ```
    """
    return Scorer(model, reference, method, layers, batch_size)(x)
