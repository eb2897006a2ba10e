"""Surprise adequacy (Kim, Feldt and Yoo) on arrays of activation traces.

These run in NumPy: densities need float64, which a JAX device does not offer by default.
"""

import abc
import math
from typing import Any, TypeVar

import numpy as np
from scipy.linalg import solve_triangular

from kerascov._src.core.errors import InputError, one_of, real_number, warn, whole_number
from kerascov._src.measure.surprise.neighbors import Neighbors

Self = TypeVar("Self", bound="Surprise")

_KERNEL_VALUES = 1 << 18  # kernel terms held at once


class Surprise(abc.ABC):
    """Compares a trace with the reference traces of its own predicted class."""

    _fewest = 1  # reference traces that a class needs
    _width: int | None = None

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
        missing = set(classes[~known].tolist()) - self._warned
        if missing:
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

    @abc.abstractmethod
    def settings(self) -> dict[str, Any]:
        """The constructor's arguments."""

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

    def __init__(self, anchor: str = "neighbor") -> None:
        self.anchor = one_of("anchor", anchor, ("neighbor", "input"))

    def settings(self) -> dict[str, Any]:
        return {"anchor": self.anchor}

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

    def __init__(self, min_variance: float = 1e-5, max_features: int = 300) -> None:
        self.min_variance = real_number("min_variance", min_variance, low=0)
        self.max_features = whole_number("max_features", max_features)

    def settings(self) -> dict[str, Any]:
        return {"min_variance": self.min_variance, "max_features": self.max_features}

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
            self._fit_class(label, group)
        if self.regularized:
            warn(
                f"{type(self).__name__}: the covariance of class {', '.join(map(str, self.regularized))} is "
                "singular, so 1e-6 of its mean variance was added to the diagonal. Scores there are finite "
                "but can be very large; more reference inputs or a lower max_features would avoid it."
            )

    def _fit_class(self, label: int, centred: np.ndarray) -> None:
        return None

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
            centred = traces[members][:, self._kept] - self._groups[label][0]
            scores[members] = self._score_class(label, self._whitened(label, centred))
        return scores

    def _whitened(self, label: int, centred: np.ndarray) -> np.ndarray:
        return solve_triangular(self._groups[label][1], centred.T, lower=True, check_finite=False).T

    @abc.abstractmethod
    def _score_class(self, label: int, white: np.ndarray) -> np.ndarray: ...


class LSA(_Gaussian):
    """Likelihood-based surprise adequacy (Kim et al.), on traces, which are rows of neuron values.

    The score is minus the log of a Gaussian kernel density of the class's reference traces, with Scott's bandwidth.
    After `adapt`, `dropped` lists the features left out and `regularized` the classes whose covariance was singular.

    Args:
        min_variance: Features whose variance within any class is below this are dropped.
        max_features: How many of the other features to keep, the most variable first.

    Example:
        ```python
        kc.surprise.score(model, x, x_train, kc.surprise.LSA(max_features=4))
        ```
    """

    _ddof = 1

    def _fit(self, traces: np.ndarray, classes: np.ndarray) -> None:
        self._kernels: dict[int, tuple[np.ndarray, float, float]] = {}
        super()._fit(traces, classes)

    def _fit_class(self, label: int, centred: np.ndarray) -> None:
        count, features = centred.shape
        bandwidth = count ** (-1 / (features + 4))
        centres = self._whitened(label, centred) / bandwidth
        log_volume = np.log(math.sqrt(2 * math.pi) * bandwidth * self._groups[label][1].diagonal()).sum()
        table = np.vstack([centres.T, -0.5 * np.einsum("ij,ij->i", centres, centres)])
        self._kernels[label] = table, bandwidth, math.log(count) + log_volume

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
        min_variance: Features whose variance within any class is below this are dropped.
        max_features: How many of the other features to keep, the most variable first.
        squared: Whether to give the square of the distance, as dnn-tip does.

    Example:
        ```python
        kc.surprise.score(model, x, x_train, kc.surprise.MDSA(max_features=4))
        ```
    """

    _ddof = 0

    def __init__(self, min_variance: float = 1e-5, max_features: int = 300, *, squared: bool = False) -> None:
        super().__init__(min_variance, max_features)
        self.squared = bool(squared)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"squared": self.squared}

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
