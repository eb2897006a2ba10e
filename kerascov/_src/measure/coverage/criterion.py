"""What a coverage criterion is: pure functions over an explicit state that can be merged."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kerascov._src.core.errors import InputError, one_of
from kerascov._src.measure.neurons import NeuronLayout, Neurons
from kerascov._src.measure.taps import GRANULARITIES, Layers
from kerascov._src.problem import data

State = dict[str, np.ndarray]


@dataclass(frozen=True)
class Reference:
    """What `Criterion.adapt` receives. The first four hold one float32 value per neuron."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    traces: np.ndarray | None = None  # (inputs, neurons), if a criterion needs "traces"
    classes: np.ndarray | None = None  # predicted, if that criterion also sets `needs_classes`


class ReferenceBuilder:
    # Two float32 extremes and two float64 moments, then the float32 result.
    BYTES_PER_NEURON = 40

    def __init__(self, size: int, keep_traces: bool) -> None:
        self.count = 0
        self._low, self._high = np.full(size, np.inf, "float32"), np.full(size, -np.inf, "float32")
        self._mean, self._squares = np.zeros(size), np.zeros(size)
        self._keep = keep_traces
        self._kept: list[tuple[np.ndarray, np.ndarray | None]] = []  # traces, and their classes
        self.trace_bytes = 0

    def add(self, values: np.ndarray, classes: np.ndarray | None) -> None:
        mean = values.mean(axis=0, dtype="float64")
        centred = values - mean
        self._pool(len(values), values.min(axis=0), values.max(axis=0), mean, np.einsum("ij,ij->j", centred, centred))
        if self._keep:
            self._kept.append((np.array(values), None if classes is None else np.array(classes)))
            self.trace_bytes += values.nbytes

    def merge(self, other: "ReferenceBuilder") -> None:
        self._pool(other.count, other._low, other._high, other._mean, other._squares)
        self._kept += other._kept
        self.trace_bytes += other.trace_bytes

    def _pool(self, count: int, low: np.ndarray, high: np.ndarray, mean: np.ndarray, squares: np.ndarray) -> None:
        np.minimum(self._low, low, out=self._low)
        np.maximum(self._high, high, out=self._high)
        weight, shift = count / (self.count + count), mean - self._mean
        self._squares += squares + shift**2 * self.count * weight
        self._mean += shift * weight
        self.count += count

    def finish(self) -> Reference:
        mean, std = self._mean.astype("float32"), np.sqrt(self._squares / self.count).astype("float32")
        return Reference(self._low, self._high, mean, std, *(data.concatenate(self._kept) if self._kept else ()))


class Criterion:
    """The base of all coverage criteria. To count items that inputs cover, define `profile` and nothing else.

    A criterion holds settings only. A `Tracker` holds the state, which no method may change in place.

    Args:
        name: Its key in results and logs. The default is the class name in lower case.
        layers: The layers that it reads, if those differ from the tracker's.
        granularity: "channel" or "element", if that differs from the tracker's.

    Example:
        ```python
        class Silent(kc.coverage.Criterion):
            def profile(self, neurons, fitted):
                return neurons.values <= 0

        kc.coverage.measure(model, x, criteria=Silent())["silent"]
        ```
    """

    name: str = ""
    layers: Layers = None
    granularity: str | None = None

    #: The layers it reads when neither it nor the tracker names any.
    default_layers = "default"
    #: Items per neuron. None if items do not belong to neurons; then define `size`.
    items_per_neuron: int | None = 1
    #: None, "ranges" or "traces": what `adapt` needs to know about the reference data.
    needs_reference: str | None = None
    #: Whether `profile` reads `neurons.scaled`, or `neurons.classes`.
    needs_scaled = False
    needs_classes = False
    #: False if `profile` takes NumPy arrays and runs outside the compiled step.
    compiled = True
    #: False if the result depends on how the inputs are ordered or batched.
    order_free = True

    def __init__(self, *, name: str | None = None, layers: Layers = None, granularity: str | None = None):
        if name is not None:
            if not isinstance(name, str) or not name:
                raise InputError(f"A criterion's name must be a non-empty string; got {name!r}.")
            self.name = name
        if layers is not None:
            self.layers = layers
        if granularity is not None:
            self.granularity = one_of("granularity", granularity, GRANULARITIES)

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name") or cls.__name__.lower()
        if "profile" in vars(cls) and "summary" not in vars(cls):
            cls.summary = Criterion.summary  # type: ignore[method-assign]  # a parent's would skip this profile

    def adapt(self, reference: Reference) -> Any:
        """Derive `fitted` from the reference data: a dict of arrays, which `profile` receives."""
        return {"low": reference.low, "high": reference.high, "mean": reference.mean, "std": reference.std}

    def profile(self, neurons: Neurons, fitted: Any) -> Any:
        """What each input covers by itself, in `keras.ops`, as one row per input.

        Either booleans with an entry per item, (inputs, neurons) or (inputs, neurons, items per neuron),
        or distinct integer item numbers, with -1 for none.
        """
        raise NotImplementedError(f"{type(self).__name__} must define profile(self, neurons, fitted).")

    def summary(self, neurons: Neurons, fitted: Any) -> Any:
        """A profile with the same effect on `update`, in fewer rows if that is faster."""
        rows = self.profile(neurons, fitted)
        foldable = type(self).update is Criterion.update and "bool" in str(rows.dtype)
        return neurons.ops.any(rows, axis=0, keepdims=True) if foldable else rows

    def size(self, layout: NeuronLayout) -> int:
        """The number of items."""
        if self.items_per_neuron is None:
            raise NotImplementedError(f"{type(self).__name__} must define size(self, layout).")
        return layout.size * self.items_per_neuron

    def state_bytes(self, layout: NeuronLayout) -> int:
        """The size of the state, asked before it is allocated."""
        return self.size(layout)

    def start(self, layout: NeuronLayout) -> State:
        """The state of an empty suite."""
        return {"covered": np.zeros(self.size(layout), bool)}

    def update(self, state: State, rows: np.ndarray) -> State:
        """The state after adding inputs with the profiles `rows`."""
        rows = self._checked(rows, len(state["covered"]))
        if rows.dtype == bool:
            return {**state, "covered": state["covered"] | rows.any(axis=0)}
        covered = state["covered"].copy()
        covered[rows[rows >= 0]] = True
        return {**state, "covered": covered}

    def merge(self, state: State, other: State) -> State:
        """The state of two suites taken together."""
        return {**state, "covered": state["covered"] | other["covered"]}

    def gain(self, state: State, rows: np.ndarray) -> np.ndarray:
        """What each input would add if it alone were added."""
        rows = self._checked(rows, len(state["covered"]))
        if rows.dtype == bool:
            return np.count_nonzero(rows & ~state["covered"], axis=1)
        return np.count_nonzero((rows >= 0) & ~state["covered"][rows], axis=1)

    def result(self, state: State) -> float:
        return int(np.count_nonzero(state["covered"])) / len(state["covered"])

    def by_layer(self, state: State, layout: NeuronLayout) -> list[float] | None:
        """The result for each layer, or None if it has no such parts."""
        if self.items_per_neuron is None or "covered" not in state:
            return None
        covered = state["covered"].reshape(layout.size, -1)
        return [np.count_nonzero(covered[part]) / covered[part].size for part in layout.slices]

    def details(self, state: State, fitted: Any) -> dict[str, Any]:
        """Plain values that qualify the result."""
        return {}

    def settings(self) -> dict[str, Any]:
        """Plain values that define the criterion. States merge only if these are equal."""
        common = ("name", "layers", "granularity")
        return {key: _plain(value) for key, value in vars(self).items() if key not in common and key[0] != "_"}

    def dense(self, rows: np.ndarray, layout: NeuronLayout) -> np.ndarray:
        """Profiles as booleans of shape (inputs, items)."""
        size = self.size(layout)
        rows = self._checked(rows, size)
        if rows.dtype == bool:
            return rows
        table = np.zeros((len(rows), size + 1), bool)  # -1 lands in the spare last column
        np.put_along_axis(table, rows.astype(np.intp), True, axis=1)
        return table[:, :size]

    def _checked(self, rows: np.ndarray, size: int) -> np.ndarray:
        rows = rows.reshape(len(rows), int(np.prod(rows.shape[1:])))
        if rows.dtype == bool and rows.shape[1] == size:
            return rows
        if rows.dtype.kind == "i" and (not rows.size or -1 <= rows.min() <= rows.max() < size):
            return rows
        raise InputError(
            f"The profile of '{self.name}' must hold {size} booleans per input, or item numbers below "
            f"{size}; got {rows.shape[1]} of type {rows.dtype}. Set items_per_neuron, or define size()."
        )

    def __repr__(self) -> str:
        settings = self.settings() | ({"name": self.name} if self.name != type(self).name else {})
        return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in settings.items())})"


def reader_of_classes(criteria: Iterable[Criterion]) -> str:
    """The name of a criterion that needs predicted classes, or ""."""
    return next((type(criterion).__name__ for criterion in criteria if criterion.needs_classes), "")


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return getattr(value, "__qualname__", type(value).__qualname__)
