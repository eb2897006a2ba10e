"""The criteria of DeepXplore (Pei et al.) and DeepGauge (Ma et al.)."""

from typing import Any

import numpy as np

from kerascov._src.core.errors import InputError, one_of, real_number, whole_number
from kerascov._src.measure.coverage.criterion import Criterion, State
from kerascov._src.measure.coverage.reference import Reference
from kerascov._src.measure.probe.neurons import Layout, Neurons


class NC(Criterion):
    """Neuron coverage (Pei et al.): the share of neurons that exceed a threshold on some input.

    Args:
        threshold: The value to exceed.
        scaling: "per_input" first scales each layer's output to [0, 1], input by input. "none" compares raw values.
        **common: `name`, `layers` and `granularity`, as for `Criterion`.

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
        **common: `name`, `layers` and `granularity`, as for `Criterion`.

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
        **common: `name`, `layers` and `granularity`, as for `Criterion`.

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
        **common: `name`, `layers` and `granularity`, as for `Criterion`.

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
        **common: `name`, `layers` and `granularity`, as for `Criterion`.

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
        **common: `name`, `layers` and `granularity`, as for `Criterion`.

    Example:
        ```python
        kc.coverage.measure(model, x, criteria=kc.coverage.TKNP(k=2))["tknp"]
        ```
    """

    items_per_neuron = None

    def state_bytes(self, layout: Layout) -> int:
        return 0

    def start(self, layout: Layout) -> State:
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
