"""The built-in criteria, and their names."""

import copy
from collections import Counter
from typing import Any, TypeVar

import numpy as np

from kerascov._src.core.errors import InputError, one_of, real_number, whole_number
from kerascov._src.measure.coverage.criterion import Criterion, Reference, State
from kerascov._src.measure.neurons import NeuronLayout, Neurons
from kerascov._src.measure.surprise import DSA, LSA, MDSA, Surprise

Moments = tuple[Any, np.ndarray, np.ndarray]  # count, mean, covariance
Self = TypeVar("Self", bound="SurpriseCoverage")


class NC(Criterion):
    """Neuron coverage (Pei et al.): the share of neurons that exceed a threshold on some input.

    Args:
        threshold: The value to exceed.
        scaling: "per_input" first scales each layer's output to [0, 1], input by input. "none" compares raw values.

    Example:
        ```python
        kc.coverage.measure(model, x, criteria=kc.coverage.NC(threshold=0.75))["nc"]
        ```
    """

    def __init__(self, threshold: float = 0.5, scaling: str = "per_input", **common: Any) -> None:
        super().__init__(**common)
        self.scaling = one_of("scaling", scaling, ("per_input", "none"))
        self.threshold = real_number("threshold", threshold)
        if self.needs_scaled and not 0 <= self.threshold < 1:
            raise InputError(
                f"Scaled values lie in [0, 1], so threshold must be at least 0 and below 1; got {threshold}. "
                "Pass scaling='none' to compare raw values."
            )

    @property
    def needs_scaled(self) -> bool:  # type: ignore[override]
        return self.scaling == "per_input"

    def profile(self, neurons: Neurons, fitted: Any) -> Any:
        return (neurons.scaled if self.needs_scaled else neurons.values) > self.threshold


class KMNC(Criterion):
    """K-multisection neuron coverage (Ma et al.): the share of equal sections of each neuron's range that are hit.

    Args:
        sections: How many parts each neuron's range on the reference data is cut into.

    Example:
        ```python
        kc.coverage.measure(model, x, x_train, criteria=kc.coverage.KMNC(sections=10))["kmnc"]
        ```
    """

    needs_reference = "ranges"

    def __init__(self, sections: int = 10, **common: Any) -> None:
        super().__init__(**common)
        self.sections = whole_number("sections", sections)

    @property
    def items_per_neuron(self) -> int:  # type: ignore[override]
        return self.sections

    def adapt(self, reference: Reference) -> dict[str, np.ndarray]:
        return {"low": reference.low, "high": reference.high}

    def profile(self, neurons: Neurons, fitted: Any) -> Any:
        ops, (section, inside) = neurons.ops, self._locate(neurons, fitted, "int32")
        first = ops.arange(neurons.layout.size, dtype="int32") * self.sections
        return ops.where(inside, section + first, -1)

    def summary(self, neurons: Neurons, fitted: Any) -> Any:
        if self.sections > 31:
            return self.profile(neurons, fitted)
        # One bit per section, folded by halves: far cheaper than a one-hot table or a scatter.
        dtype = "int16" if self.sections <= 15 else "int32"
        ops, (section, inside) = neurons.ops, self._locate(neurons, fitted, dtype)
        bits, rows = ops.left_shift(ops.cast(inside, dtype), section), ops.shape(section)[0]
        for _ in range(8):
            half = (rows + 1) // 2
            bits, rows = ops.bitwise_or(bits[:half], bits[rows - half :]), half
        masks = ops.convert_to_tensor(1 << np.arange(self.sections, dtype=dtype))
        return ops.not_equal(ops.bitwise_and(bits[:, :, None], masks), 0)

    def _locate(self, neurons: Neurons, fitted: Any, dtype: str) -> tuple[Any, Any]:
        ops, values, low, high = neurons.ops, neurons.values, fitted["low"], fitted["high"]
        span = ops.where(high > low, high - low, np.float32(1))
        position = ops.clip(self.sections * (values - low) / span, 0, self.sections - 1)
        return ops.cast(position, dtype), (values >= low) & (values <= high)

    def details(self, state: State, fitted: Any) -> dict[str, Any]:
        return {"dead_neurons": int(np.count_nonzero(fitted["low"] == fitted["high"]))}


class _Corners(Criterion):
    needs_reference = "ranges"

    def __init__(self, sigmas: float = 0.0, **common: Any) -> None:
        super().__init__(**common)
        self.sigmas = real_number("sigmas", sigmas, low=0)

    def adapt(self, reference: Reference) -> dict[str, np.ndarray]:
        margin = np.float32(self.sigmas) * reference.std
        return {"low": reference.low - margin, "high": reference.high + margin}


class NBC(_Corners):
    """Neuron boundary coverage (Ma et al.): the share of the ends of neurons' reference ranges that are passed.

    Args:
        sigmas: By how many of the neuron's standard deviations an end must be passed.

    Example:
        ```python
        kc.coverage.measure(model, x, x_train, criteria=kc.coverage.NBC())["nbc"]
        ```
    """

    items_per_neuron = 2  # the lower end, then the upper

    def profile(self, neurons: Neurons, fitted: Any) -> Any:
        return neurons.ops.stack([neurons.values < fitted["low"], neurons.values > fitted["high"]], axis=-1)

    def summary(self, neurons: Neurons, fitted: Any) -> Any:
        ops = neurons.ops
        least, most = (reduce(neurons.values, axis=0, keepdims=True) for reduce in (ops.min, ops.max))
        return ops.stack([least < fitted["low"], most > fitted["high"]], axis=-1)


class SNAC(_Corners):
    """Strong neuron activation coverage (Ma et al.): the share of neurons that rise above their reference range.

    Args:
        sigmas: By how many of its standard deviations a neuron must do so.

    Example:
        ```python
        kc.coverage.measure(model, x, x_train, criteria=kc.coverage.SNAC())["snac"]
        ```
    """

    def profile(self, neurons: Neurons, fitted: Any) -> Any:
        return neurons.values > fitted["high"]

    def summary(self, neurons: Neurons, fitted: Any) -> Any:
        return neurons.ops.amax(neurons.values, axis=0, keepdims=True) > fitted["high"]


class _TopK(Criterion):
    def __init__(self, k: int = 2, **common: Any) -> None:
        super().__init__(**common)
        self.k = whole_number("k", k)

    def profile(self, neurons: Neurons, fitted: Any) -> Any:
        return neurons.top(self.k)


class TKNC(_TopK):
    """Top-k neuron coverage (Ma et al.): the share of neurons that were once among the largest of their layer.

    Args:
        k: How many neurons of each layer count for one input.

    Example:
        ```python
        kc.coverage.measure(model, x, criteria=kc.coverage.TKNC(k=2))["tknc"]
        ```
    """


class TKNP(_TopK):
    """Top-k neuron patterns (Ma et al.): the number of distinct choices of every layer's largest neurons.

    It is a count, not a share. Each pattern is kept as a 64-bit hash.

    Args:
        k: How many neurons of each layer form the pattern.

    Example:
        ```python
        kc.coverage.measure(model, x, criteria=kc.coverage.TKNP(k=2))["tknp"]
        ```
    """

    items_per_neuron = None

    def state_bytes(self, layout: NeuronLayout) -> int:
        return 0

    def start(self, layout: NeuronLayout) -> State:
        return {"patterns": np.zeros(0, "uint64")}

    def update(self, state: State, rows: np.ndarray) -> State:
        return self.merge(state, {"patterns": np.unique(_hashes(rows))})

    def merge(self, state: State, other: State) -> State:
        known = state["patterns"]
        new = other["patterns"][~_contains(known, other["patterns"])]
        return {"patterns": np.insert(known, np.searchsorted(known, new), new)}

    def gain(self, state: State, rows: np.ndarray) -> np.ndarray:
        return (~_contains(state["patterns"], _hashes(rows))).astype("int64")

    def result(self, state: State) -> float:
        return len(state["patterns"])


def _hashes(rows: np.ndarray) -> np.ndarray:
    """Scramble each neuron's number (SplitMix64) and add them up, so that order does not matter."""
    mixed = (rows.astype("uint64") + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return (mixed ^ (mixed >> np.uint64(31))).sum(axis=1, dtype="uint64")


def _contains(ordered: np.ndarray, values: np.ndarray) -> np.ndarray:
    if not len(ordered):
        return np.zeros(len(values), bool)
    return ordered[np.searchsorted(ordered, values).clip(max=len(ordered) - 1)] == values


class NLC(Criterion):
    """NeuraL Coverage (Yuan et al.): how widely each layer's outputs are spread.

    It is the sum over layers of the mean absolute entry of the layer's covariance matrix. It reads the conv, dense and
    recurrent layers by default. It has no upper limit and can fall as inputs are added.

    Args:
        gain_only: Let a layer keep a batch only if its term rises, as the paper's fuzzer does. The result then depends
            on order and batch size.

    Example:
        ```python
        kc.coverage.measure(model, x, criteria=kc.coverage.NLC())["nlc"]
        ```
    """

    items_per_neuron = None
    default_layers = "weighted"
    compiled = False  # the covariances are kept in float64

    def __init__(self, gain_only: bool = False, **common: Any) -> None:
        super().__init__(**common)
        self.gain_only = bool(gain_only)

    @property
    def order_free(self) -> bool:  # type: ignore[override]
        return not self.gain_only

    def profile(self, neurons: Neurons, fitted: Any) -> Any:
        return neurons.values

    def state_bytes(self, layout: NeuronLayout) -> int:
        return 8 * sum(width * (width + 1) for width in layout.widths)

    def start(self, layout: NeuronLayout) -> State:
        return _state([(0, np.zeros(width), np.zeros((width, width))) for width in layout.widths])

    def update(self, state: State, rows: np.ndarray) -> State:
        if not len(rows):
            return state
        layers = []
        for old, values in zip(_layers(state), _split(state, rows), strict=True):
            mean = values.mean(axis=0)
            centred = values - mean
            layers.append(self._join(old, (len(values), mean, centred.T @ centred / len(values))))
        return _state(layers)

    def merge(self, state: State, other: State) -> State:
        return _state([self._join(a, b) for a, b in zip(_layers(state), _layers(other), strict=True)])

    def gain(self, state: State, rows: np.ndarray) -> np.ndarray:
        total = np.zeros(len(rows))
        for old, values in zip(_layers(state), _split(state, rows), strict=True):
            after = [_term(_pooled(old, (1, row, np.zeros(1)))) for row in values]
            change = np.array(after) - _term(old)
            total += np.maximum(change, 0) if self.gain_only else change
        return total

    def result(self, state: State) -> float:
        return sum(_term(layer) for layer in _layers(state))

    def by_layer(self, state: State, layout: NeuronLayout) -> list[float]:
        return [_term(layer) for layer in _layers(state)]

    def _join(self, old: Moments, new: Moments) -> Moments:
        joined = _pooled(old, new)
        # The first batch always stays: a single input has no spread, and could never get in.
        return old if self.gain_only and old[0] and _term(joined) <= _term(old) else joined


def _pooled(a: Moments, b: Moments) -> Moments:
    if not b[0]:
        return a
    weight, shift = b[0] / (a[0] + b[0]), b[1] - a[1]
    covariance = (1 - weight) * a[2] + weight * b[2] + np.outer(weight * (1 - weight) * shift, shift)
    return a[0] + b[0], a[1] + weight * shift, covariance


def _term(layer: Moments) -> float:
    return float(np.abs(layer[2]).mean())


def _layers(state: State) -> list[Moments]:
    return [(count, state[f"mean{i}"], state[f"covariance{i}"]) for i, count in enumerate(state["counts"])]


def _state(layers: list[Moments]) -> State:
    state = {"counts": np.array([layer[0] for layer in layers], "int64")}
    for i, (_, mean, covariance) in enumerate(layers):
        state[f"mean{i}"], state[f"covariance{i}"] = mean, covariance
    return state


def _split(state: State, rows: np.ndarray) -> list[np.ndarray]:
    ends = np.cumsum([len(mean) for _, mean, _ in _layers(state)])
    return np.split(rows.astype("float64"), ends[:-1], axis=1)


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

    def size(self, layout: NeuronLayout) -> int:
        return self.buckets

    def start(self, layout: NeuronLayout) -> State:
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
        anchor: "neighbor" or "input", as for `kc.surprise.DSA`.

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
        squared: Whether to use the square of the distance.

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
        super().__init__(MDSA(min_variance, max_features, squared=squared), upper, lower, buckets, **common)


BUILT_IN: dict[str, Any] = {cls.name: cls for cls in (NC, KMNC, NBC, SNAC, TKNC, TKNP, NLC, LSC, DSC, MDSC)}


def resolve(criteria: Any, reference: bool = True) -> list[Criterion]:
    """Private copies of the criteria. None means the structural ones that `reference` allows."""
    if criteria is None:
        return [cls() for cls in (NC, KMNC, NBC, SNAC, TKNC, TKNP) if reference or not cls.needs_reference]
    resolved = [_one(item) for item in (criteria if isinstance(criteria, list | tuple) else [criteria])]
    if not resolved:
        raise InputError("criteria is empty. Name at least one, or leave it out for the default.")
    name, count = Counter(criterion.name for criterion in resolved).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} criteria are named {name!r}. Tell them apart with name=, such as '{name}_2'.")
    return resolved


def _one(item: Any) -> Criterion:
    if isinstance(item, str):
        return BUILT_IN[one_of("A criterion's name", item.lower(), BUILT_IN)]()
    if isinstance(item, type) and issubclass(item, Criterion):
        return item()
    if not isinstance(item, Criterion):
        raise InputError(f"criteria takes names such as 'nc', or kc.coverage.Criterion objects; got {item!r}.")
    if item.needs_reference not in (None, "ranges", "traces"):
        raise InputError(f"needs_reference must be None, 'ranges' or 'traces'; got {item.needs_reference!r}.")
    return copy.copy(item)
