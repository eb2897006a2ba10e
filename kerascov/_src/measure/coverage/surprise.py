"""Surprise coverage (Kim, Feldt and Yoo): the share of equal buckets of a surprise score that are hit."""

from typing import Any, TypeVar

import numpy as np

from kerascov._src.core.errors import InputError, real_number, whole_number
from kerascov._src.measure.coverage.criterion import Criterion, State
from kerascov._src.measure.coverage.reference import Reference
from kerascov._src.measure.probe.neurons import Layout, Neurons
from kerascov._src.measure.surprise.methods import DSA, LSA, MDSA, Surprise

Self = TypeVar("Self", bound="SurpriseCoverage")


class SurpriseCoverage(Criterion):
    """Buckets between `lower` and `upper`. Scores outside them, and NaN, hit nothing and are counted."""

    items_per_neuron = None
    needs_reference = "traces"
    needs_classes = True
    compiled = False
    # These read one layer, whatever the tracker's other criteria read.
    layers = "penultimate"
    granularity = "channel"

    def __init__(self, method: Surprise, upper: float, lower: float, buckets: int, **common: Any) -> None:
        super().__init__(**common)
        self._method = method
        self.lower, self.upper = real_number("lower", lower), real_number("upper", upper)
        self.buckets = whole_number("buckets", buckets)
        if self.upper <= self.lower:
            raise InputError(f"upper must be above lower; got lower={lower} and upper={upper}.")

    @classmethod
    def from_scores(cls: type[Self], scores: Any, **arguments: Any) -> Self:
        """Take the limits from the scores of held-out clean data, never from the suite to be measured."""
        values = np.asarray(scores, "float64")
        values = values[np.isfinite(values)]
        if not values.size:
            raise InputError("scores holds no finite value to take limits from.")
        return cls(lower=float(values.min()), upper=float(values.max()), **arguments)

    def adapt(self, reference: Reference) -> Surprise:
        return type(self._method)(**self._method.settings()).adapt(reference.traces, reference.classes)

    def profile(self, neurons: Neurons, fitted: Any) -> Any:
        return self.bucket(fitted.score(neurons.values, neurons.classes))

    def bucket(self, scores: np.ndarray) -> np.ndarray:
        """The profiles of inputs with these scores."""
        inside = (scores >= self.lower) & (scores <= self.upper)
        position = self.buckets * (np.where(inside, scores, self.lower) - self.lower) / (self.upper - self.lower)
        return np.where(inside, np.minimum(position, self.buckets - 1).astype("int32"), -1)[:, None]

    def size(self, layout: Layout) -> int:
        return self.buckets

    def start(self, layout: Layout) -> State:
        return {**super().start(layout), "outside": np.zeros((), "int64")}

    def update(self, state: State, rows: np.ndarray) -> State:
        return {**super().update(state, rows), "outside": state["outside"] + np.count_nonzero(rows < 0)}

    def merge(self, state: State, other: State) -> State:
        return {**super().merge(state, other), "outside": state["outside"] + other["outside"]}

    def details(self, state: State, fitted: Any) -> dict[str, Any]:
        return {"outside": int(state["outside"]), **fitted.details()}

    def settings(self) -> dict[str, Any]:
        return super().settings() | self._method.settings()


class LSC(SurpriseCoverage):
    """Likelihood-based surprise coverage: the share of buckets of the `kc.surprise.LSA` score that are hit.

    Args:
        upper: The score at which the last bucket ends. Scores outside the buckets cover nothing.
        lower: The score at which the first bucket begins.
        buckets: How many equal parts the range of scores has.
        min_variance: Features whose variance within any class is below this are dropped.
        max_features: How many of the other features to keep, the most variable first.
        **common: `name`, `layers` and `granularity`, as for `Criterion`.

    Example:
        ```python
        kc.coverage.measure(model, x, x_train, criteria=kc.coverage.LSC(upper=100, buckets=20))["lsc"]
        ```
    """

    def __init__(
        self,
        upper: float = 2000.0,
        lower: float = 0.0,
        buckets: int = 1000,
        *,
        min_variance: float = 1e-5,
        max_features: int = 300,
        **common: Any,
    ) -> None:
        super().__init__(LSA(min_variance, max_features), upper, lower, buckets, **common)


class DSC(SurpriseCoverage):
    """Distance-based surprise coverage: the share of buckets of the `kc.surprise.DSA` score that are hit.

    Args:
        upper: The score at which the last bucket ends. Scores outside the buckets cover nothing.
        lower: The score at which the first bucket begins.
        buckets: How many equal parts the range of scores has.
        anchor: "neighbor" or "input", as for `kc.surprise.DSA`.
        **common: `name`, `layers` and `granularity`, as for `Criterion`.

    Example:
        ```python
        kc.coverage.measure(model, x, x_train, criteria=kc.coverage.DSC(upper=2, buckets=20))["dsc"]
        ```
    """

    def __init__(
        self,
        upper: float = 5.0,
        lower: float = 0.0,
        buckets: int = 1000,
        *,
        anchor: str = "neighbor",
        **common: Any,
    ) -> None:
        super().__init__(DSA(anchor), upper, lower, buckets, **common)


class MDSC(SurpriseCoverage):
    """Mahalanobis surprise coverage: the share of buckets of the `kc.surprise.MDSA` score that are hit.

    Args:
        upper: The score at which the last bucket ends. It has no customary value: give one, or use `from_scores`.
        lower: The score at which the first bucket begins.
        buckets: How many equal parts the range of scores has.
        squared: Whether to use the square of the distance.
        min_variance: Features whose variance within any class is below this are dropped.
        max_features: How many of the other features to keep, the most variable first.
        **common: `name`, `layers` and `granularity`, as for `Criterion`.

    Example:
        ```python
        criterion = kc.coverage.MDSC.from_scores(kc.surprise.score(model, x_val, x_train, "mdsa"), buckets=20)
        kc.coverage.measure(model, x, x_train, criteria=criterion)["mdsc"]
        ```
    """

    def __init__(
        self,
        upper: float | None = None,
        lower: float = 0.0,
        buckets: int = 1000,
        *,
        squared: bool = False,
        min_variance: float = 1e-5,
        max_features: int = 300,
        **common: Any,
    ) -> None:
        if upper is None:
            raise InputError(
                "MDSC needs an upper limit. Pass MDSC(upper=...), or MDSC.from_scores(scores) with the "
                "kc.surprise.score(..., method='mdsa') of held-out clean data."
            )
        method = MDSA(min_variance, max_features, squared=squared)
        super().__init__(method, upper, lower, buckets, **common)
