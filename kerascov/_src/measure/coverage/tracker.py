"""Coverage of a test suite: at once with `measure`, or step by step with a `Tracker`."""

import contextlib
import copy
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from kerascov._src.core import identity
from kerascov._src.core.context import Cost
from kerascov._src.core.errors import InputError, one_of, warn, whole_number
from kerascov._src.core.storage import PathLike
from kerascov._src.measure.coverage import prioritization
from kerascov._src.measure.coverage.criteria import DSC, SurpriseCoverage, resolve
from kerascov._src.measure.coverage.criterion import Criterion, Reference, reader_of_classes
from kerascov._src.measure.coverage.state import Choice, CoverageState, Stored, feed_shard, gather_shard, load_state
from kerascov._src.measure.probe import Activations, Columns, Probe, columns_of, has_classes, in_order, peeked
from kerascov._src.measure.taps import GRANULARITIES, Layers, Taps, is_preset
from kerascov._src.problem import data
from kerascov._src.problem.checks import keras_model, refuse_black_box
from kerascov._src.problem.cluster import Cluster, check_ray, check_travels

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class CoverageResult(Mapping[str, float]):
    """Coverage by criterion name, as in `result["nc"]`. It describes a test suite, not robustness.

    Attributes:
        scores: The same values, as a plain dictionary.
        inputs: The size of the suite.
        settings: For each criterion, its parameters, layers, granularity and number of neurons.
        by_layer: `{criterion: {layer path: value}}`, for criteria that split by layer.
        uncovered: `{criterion: {layer path: indices of the neurons with no item covered}}`.
        growth: Arrays of equal length: "inputs", and each criterion's value after that many.
        details: What qualifies a value, such as dead neurons, or scores outside the buckets.
        skipped: The layers that could not be read, with the reason.
    """

    scores: dict[str, float]
    inputs: int = 0
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    by_layer: dict[str, dict[str, float]] = field(default_factory=dict)
    uncovered: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)
    growth: dict[str, np.ndarray] = field(default_factory=dict)
    details: dict[str, dict[str, Any]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    cost: Cost = field(default_factory=Cost)

    def __getitem__(self, name: str) -> float:
        if name not in self.scores:
            raise KeyError(f"{name!r} was not measured, only {list(self)}. Range criteria need a reference.")
        return self.scores[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.scores)

    def __len__(self) -> int:
        return len(self.scores)

    def __repr__(self) -> str:
        lines = [f"Coverage of {self.inputs:,} inputs"]
        for name, value in self.items():
            notes = self.settings.get(name, {}) | self.details.get(name, {})
            notes["layers"] = len(notes.get("layers", ()))
            shown = f"{value:,}" if isinstance(value, int) else f"{value:.4f}"
            text = ", ".join(f"{key}={note}" for key, note in notes.items() if key != "criterion")
            lines.append(f"  {name:<{max(map(len, self))}} {shown:>8}  {text}")
        return "\n".join(lines + [f"  left out: {path} {reason}" for path, reason in self.skipped.items()])

    def to_frame(self) -> "pd.DataFrame":
        """A column per criterion; a row per layer, then the row "all"."""
        import pandas as pd

        paths = list(dict.fromkeys(path for layers in self.by_layer.values() for path in layers))
        columns = {
            name: [*(self.by_layer.get(name, {}).get(path, np.nan) for path in paths), value]
            for name, value in self.items()
        }
        return pd.DataFrame(columns, index=pd.Index([*paths, "all"], name="layer"))

    def plot(self, kind: str = "layers") -> "Figure":
        """Draw coverage by layer ("layers"), by suite size ("growth"), or the neurons "uncovered"."""
        from kerascov._src.core import plots

        one_of("kind", kind, ("layers", "growth", "uncovered"))
        if not self.inputs:
            raise InputError("The suite is empty, so there is nothing to plot. Call update(x) first.")
        if kind == "growth":
            return plots.growth(self.growth["inputs"], {name: self.growth[name] for name in self})
        if not (self.by_layer if kind == "layers" else self.uncovered):
            raise InputError(f"None of {list(self)} has such results for each layer. Use plot('growth').")
        if kind == "layers":
            return plots.by_layer(self.by_layer)
        return plots.uncovered(self.uncovered, {name: self.settings[name]["layers"] for name in self.uncovered})


def summarize(state: CoverageState, skipped: dict[str, str], cost: Cost) -> CoverageResult:
    settings, by_layer, uncovered, details = {}, {}, {}, {}
    for name, criterion in state.criteria.items():
        layout, own = state.layouts[name], state.states[name]
        settings[name] = {
            "criterion": type(criterion).__name__,
            **criterion.settings(),
            "granularity": layout.granularity,
            "layers": dict(zip(layout.paths, layout.widths, strict=True)),
            "neurons": layout.size,
        }
        if (parts := criterion.by_layer(own, layout)) is not None:
            by_layer[name] = dict(zip(layout.paths, map(float, parts), strict=True))
        if criterion.items_per_neuron and "covered" in own:
            idle = own["covered"].reshape(layout.size, -1).sum(axis=1) == 0
            uncovered[name] = {p: np.flatnonzero(idle[s]) for p, s in zip(layout.paths, layout.slices, strict=True)}
        if name in state.fitted or not criterion.needs_reference:
            details[name] = criterion.details(own, state.fitted.get(name))
    values = state.values()
    points = dict([*state.growth, (state.inputs, values)])
    growth = {"inputs": np.array(list(points))} | {n: np.array([p[n] for p in points.values()]) for n in values}
    details = {name: notes for name, notes in details.items() if notes}
    return CoverageResult(values, state.inputs, settings, by_layer, uncovered, growth, details, dict(skipped), cost)


Criteria = str | Criterion | Sequence[str | Criterion] | None
MEMORY_LIMIT = 2_000_000_000
_BATCHES_PER_SHARD = 8


class Tracker:
    """Accumulates the coverage of a test suite, step by step. One forward pass feeds all its criteria.

    Example:
        ```python
        tracker = kc.coverage.Tracker(model, ["nc", "kmnc"]).adapt(x_train)
        tracker.update(x)
        print(tracker.result()["kmnc"], tracker.gain(x_val)["kmnc"].max())
        ```
    """

    def __init__(
        self,
        model: Any,
        criteria: Criteria = None,
        layers: Layers = None,
        granularity: str = "channel",
        *,
        batch_size: int | None = None,
        memory_limit: float = MEMORY_LIMIT,
        ray: str | None = None,
    ) -> None:
        refuse_black_box(model, "Coverage", "neurons")
        self.model = model
        self.criteria = resolve(criteria, reference=False)
        self.layers, self.granularity = layers, one_of("granularity", granularity, GRANULARITIES)
        self.batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
        whole = int(memory_limit) if isinstance(memory_limit, float) and memory_limit % 1 == 0 else memory_limit
        self._memory_limit = whole_number("memory_limit", whole)
        self._default_criteria, self._ray = criteria is None, check_ray(ray)
        self._probe: Probe | None = None
        self.state: CoverageState | None = None  # until the neurons are known
        self._skipped: dict[str, str] = {}
        self._columns: Columns = None
        self._weights: int | None = None  # the checksum of the weights behind the ranges and the state
        self._cost = Cost()

    def adapt(self, reference: Any) -> "Tracker":
        """Fit ranges and traces to reference data, usually the training inputs, and empty the suite."""
        criteria = resolve(None) if self._default_criteria else self.criteria
        sample, batches = peeked(self.model, reference, self.batch_size)
        start = time.perf_counter()
        probe, state = self._discover(sample, criteria)
        count = 0
        if any(criterion.needs_reference for criterion in criteria):
            shards = self._on_ray(gather_shard, state, sample, batches) if self._ray else None
            count = state.adapt(shards or probe.stream(batches, state.views))
        self.criteria, self._probe, self.state = criteria, probe, state
        self._weights, self._columns = checksum(self.model), columns_of(self.model, reference)
        self._cost = Cost(forward=count, seconds=time.perf_counter() - start)
        return self

    def update(self, x: Any) -> "Tracker":
        """Add inputs to the suite. After an error, none of them has been added."""
        start = time.perf_counter()
        sample, batches = peeked(self.model, in_order(self._columns, x), self.batch_size)
        state = self.bind(sample)
        before = state.inputs
        if not self._ray:
            state.feed(self.probe.stream(batches, state.views))
        elif ordered := [name for name, criterion in state.criteria.items() if not criterion.order_free]:
            raise InputError(
                f"'{ordered[0]}' depends on the order of the inputs, so it cannot be sharded. Leave out ray=."
            )
        else:
            state.merge(self._on_ray(feed_shard, state, sample, batches))
        self._cost += Cost(forward=state.inputs - before, seconds=time.perf_counter() - start)
        return self

    def result(self) -> CoverageResult:
        """The coverage of the inputs added so far."""
        if self.state is None:
            return CoverageResult({criterion.name: 0.0 for criterion in self.criteria})
        return summarize(self.state, self._skipped, self._cost)

    def reset(self) -> "Tracker":
        """Empty the suite. What `adapt` fitted stays."""
        if self.state is not None:
            self.state.reset()
        self._cost = Cost()
        return self

    def gain(self, x: Any) -> dict[str, np.ndarray]:
        """For each criterion, what each input would add to the suite by itself. Nothing is added."""
        with self._reading(x) as (state, readings):
            return data.concatenate([state.gain(state.profiles(reading)) for reading in readings])

    def profiles(self, x: Any, criterion: str | None = None) -> np.ndarray:
        """The items of one criterion that each input covers by itself, as booleans (inputs, items)."""
        return np.concatenate([table for table, _ in self._tables(x, criterion, bytes_per_item=1)])

    def prioritize(self, x: Any, criterion: str | None = None, method: str = "cam") -> np.ndarray:
        """The inputs' indices in test order, by additional ("cam") or total ("ctm") coverage."""
        one_of("method", method, ("cam", "ctm"))
        words, scores = [], []
        for table, surprise in self._tables(x, criterion, bytes_per_item=1 / 8 if method == "cam" else 0):
            packed = prioritization.pack(table)
            scores.append(prioritization.count_bits(packed) if surprise is None else surprise)
            if method == "cam":
                words.append(packed)
        if method == "cam":
            return prioritization.cam_packed(np.concatenate(words), np.concatenate(scores))
        totals = np.concatenate(scores)
        if len(totals) > 1 and (totals == totals[0]).all():
            warn("All inputs have the same score, so the CTM order is just the given one. Use method='cam'.")
        return prioritization.ctm(totals)

    def merge(self, other: "Tracker") -> "Tracker":
        """Add another tracker's suite to this one. Both need the same settings, weights and reference."""
        if not isinstance(other, Tracker):
            raise InputError(f"Can only merge a Tracker; got {type(other).__name__}.")
        if other.state is None:
            return self
        weights = self._weights if self._holds_anything() else checksum(self.model)
        if self.state is not None:
            self.state.check_mergeable(other.state)
        if other._holds_anything() and weights != other._weights:
            raise InputError("The two trackers measured different weights, so their coverage does not add up.")
        if self.state is None:
            # States are never changed in place, so a shallow copy is independent.
            self._adopt(other._stored(copy.copy(other.state)), "The other tracker")
        else:
            self._weights = self._weights if self._holds_anything() else other._weights
            self.state.merge([(other.state.states, other.state.inputs)])
        self._cost += other._cost
        self._columns = self._columns or other._columns
        return self

    def save(self, path: PathLike) -> None:
        """Write the suite's state and what `adapt` fitted to an `.npz` file. The model is not included."""
        if self.state is None:
            raise InputError("There is nothing to save yet. Call adapt or update first.")
        self._stored(self.state).save(path)

    def load(self, path: PathLike) -> "Tracker":
        """Replace this tracker's state with a saved one.

        A tracker made without `criteria` or `layers` takes the file's. Criteria of your own must be passed again.
        """
        stored = load_state(path, None if self._default_criteria else self.criteria, self._memory_limit)
        self._adopt(stored, str(path))
        self._cost, self._columns = stored.cost, stored.columns
        if self._holds_anything() and stored.weights != checksum(self.model):
            warn(f"{path} was measured on other weights than this model has now. Its result describes those.")
        return self

    # `state` and the next five serve kerascov's own fuzzers, attacks and callbacks.

    def bind(self, sample: Any) -> CoverageState:
        """The state, checked against the present weights, for batches shaped like `sample`."""
        state = self.open(sample)
        state.check_adapted()
        now = checksum(self.model)
        if now != self._weights and state.fitted:
            raise InputError(
                f"The reference ranges of {', '.join(state.fitted)} belong to other weights: the model has "
                "changed since they were fitted. Call adapt(reference) again."
            )
        if now != self._weights and state.inputs:
            raise InputError("The suite was measured under other weights than the model has now. Call reset() first.")
        self._weights = now
        return state

    def open(self, sample: Any) -> CoverageState:
        """Find the neurons, if that has not been done."""
        if self._probe is None or self.state is None:
            probe, state = self._discover(sample, self.criteria)
            if self.state is not None:
                state.take_over(self.state)
            self._probe, self.state = probe, state
        return self.state

    def adapt_to(self, references: dict[int, Reference], sample: Any) -> None:
        """Take what another tracker of these criteria and weights has fitted."""
        self.open(sample).use_references(references)
        self._weights = checksum(self.model)

    def start(self, taps: Taps) -> None:
        """Begin an empty suite over neurons that the caller will read."""
        self.state = self._new_state(taps, self.criteria)

    @property
    def probe(self) -> Probe:
        if self._probe is None:
            raise InputError("The tracker has seen no data yet. Call adapt or update first.")
        return self._probe

    def _choice(self, criterion: Criterion) -> Choice:
        layers = next(c for c in (criterion.layers, self.layers, criterion.default_layers) if c is not None)
        return layers, criterion.granularity or self.granularity

    def _discover(self, sample: Any, criteria: list[Criterion]) -> tuple[Probe, CoverageState]:
        if not has_classes(self.model) and any(isinstance(criterion, DSC) for criterion in criteria):
            raise InputError(
                f"DSC needs classes to measure between, and a {type(self.model).__name__} has none. "
                "Use LSC or MDSC, which take all its inputs as one class."
            )
        probe = Probe(self.model, sample, reader_of_classes(criteria))
        return probe, self._new_state(probe.taps, criteria)

    def _new_state(self, taps: Taps, criteria: list[Criterion]) -> CoverageState:
        choices = [self._choice(criterion) for criterion in criteria]
        state = CoverageState(criteria, [taps.layout(*choice) for choice in choices], self._memory_limit)
        if any(is_preset(layers) and layers != "penultimate" for layers, _ in choices):
            if taps.skipped != self._skipped:
                taps.warn_of_skipped()
            self._skipped = taps.skipped
        return state

    def _stored(self, state: CoverageState) -> Stored:
        choices = [self._choice(criterion) for criterion in self.criteria]
        return Stored(state, choices, self._weights, self._skipped, self._cost, self._columns)

    def _adopt(self, stored: Stored, source: str) -> None:
        """Take over a suite. Where this tracker names no layers or granularity, it reads the suite's from now on."""
        state, choices, criteria = stored.state, stored.choices, list(stored.state.criteria.values())
        if not self._default_criteria:
            state.check_criteria(self.criteria, source)
        if any(criterion.layers is None and criterion.granularity is None for criterion in self.criteria):
            stored.check_chosen(self.layers, self.granularity, source)
        usual = [[repr(c) for c in resolve(None, reference)] for reference in (True, False)]
        alike = len(set(state.layouts.values())) == 1
        self._default_criteria &= alike and [repr(c) for c in criteria] in usual
        if alike:
            self.layers, self.granularity = choices[0][0] if self.layers is None else self.layers, choices[0][1]
        self.criteria = criteria
        self.state, self._probe, self._weights, self._skipped = state, None, stored.weights, stored.skipped

    def _holds_anything(self) -> bool:
        return self.state is not None and bool(self.state.inputs or self.state.fitted)

    def _on_ray(self, work: Any, state: CoverageState, sample: Any, batches: Iterator[data.Batch]) -> Iterator[Any]:
        cluster = Cluster(str(self._ray))
        check_travels(self.model, sample)
        shards = iter(lambda: list(itertools.islice(batches, _BATCHES_PER_SHARD)), [])
        return cluster.map(work, (self.model, state.portable()), shards)

    @contextlib.contextmanager
    def _reading(self, x: Any) -> Iterator[tuple[CoverageState, Iterator[Activations]]]:
        start, count = time.perf_counter(), 0
        sample, batches = peeked(self.model, in_order(self._columns, x), self.batch_size)
        state = self.bind(sample)

        def readings() -> Iterator[Activations]:
            nonlocal count
            for reading in self.probe.stream(batches, state.views):
                count += data.count(reading)
                yield reading

        yield state, readings()
        self._cost += Cost(forward=count, seconds=time.perf_counter() - start)

    def _tables(
        self, x: Any, name: str | None, bytes_per_item: float
    ) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """Each batch's dense profiles, with the surprise scores if the criterion has them."""
        names = [criterion.name for criterion in self.criteria]
        name = one_of("criterion", names[0] if name is None and len(names) == 1 else name, names)
        with self._reading(x) as (state, readings):
            criterion, layout = state.criteria[name], state.layouts[name]
            if "covered" not in state.states[name]:
                raise InputError(f"'{name}' has no fixed set of items, so inputs have no profile. Use nc or kmnc.")
            count = 0
            for reading in readings:
                count += data.count(reading)
                needed = int(count * criterion.size(layout) * bytes_per_item)
                state.check_memory(needed, f"The profiles of {count:,} inputs", "Use fewer layers or sections")
                scores = None
                if isinstance(criterion, SurpriseCoverage):
                    neurons = state.neurons(reading, name)
                    scores = state.fitted[name].score(neurons.values, neurons.classes)
                    rows = criterion.bucket(scores)
                else:
                    rows = state.profiles(reading)[name]
                yield criterion.dense(rows, layout), scores


def measure(
    model: Any,
    x: Any,
    reference: Any = None,
    *,
    criteria: Criteria = None,
    layers: Layers = None,
    granularity: str = "channel",
    batch_size: int | None = None,
    memory_limit: float = MEMORY_LIMIT,
    ray: str | None = None,
) -> CoverageResult:
    """Measure how much of a model's inner behaviour the inputs `x` exercise.

    Args:
        reference: Usually the training inputs. Criteria learn neurons' ranges, or what is surprising, from them.

    Returns:
        A `CoverageResult`, which maps each criterion's name to its value.

    Example:
        ```python
        print(kc.coverage.measure(model, x, reference=x_train))
        ```
    """
    tracker = Tracker(model, criteria, layers, granularity, batch_size=batch_size, memory_limit=memory_limit, ray=ray)
    if reference is not None:
        tracker.adapt(reference)
    return tracker.update(x).result()


def checksum(model: Any) -> int:
    # A CoverageTap's counts change no output.
    return identity.checksum([weight for weight in keras_model(model).weights if weight.aggregation != "sum"])
