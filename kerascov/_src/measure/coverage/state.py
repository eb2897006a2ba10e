"""The state of several criteria over one suite, fed with what a probe reads."""

import contextlib
import copy
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from kerascov._src import backend
from kerascov._src.core import storage
from kerascov._src.core.context import Cost
from kerascov._src.core.errors import InputError
from kerascov._src.measure.coverage.criteria import BUILT_IN
from kerascov._src.measure.coverage.criterion import Criterion, Reference, ReferenceBuilder, State, reader_of_classes
from kerascov._src.measure.neurons import NeuronLayout, Neurons
from kerascov._src.measure.probe import Activations, Columns, Probe, View, neurons_of
from kerascov._src.measure.taps import Layers, is_preset
from kerascov._src.problem import data

Profiles = dict[str, np.ndarray]
Builders = dict[int, ReferenceBuilder]  # by view
Choice = tuple[Layers, str]  # the layers and the granularity that a criterion reads

_KIND, _VERSION = "coverage tracker", 1
# Small readings are pooled up to this many values, which still fit the cache, since each call has a fixed price.
_POOLED_VALUES = 1 << 18


class CoverageState:
    def __init__(self, criteria: Sequence[Criterion], layouts: Sequence[NeuronLayout], memory_limit: int) -> None:
        self.criteria = {criterion.name: criterion for criterion in criteria}
        self.layouts = dict(zip(self.criteria, layouts, strict=True))
        self.memory_limit = memory_limit
        scaled = {self.layouts[c.name] for c in criteria if c.needs_scaled}
        distinct = list(dict.fromkeys(layouts))
        self.views = tuple(View(layout, layout in scaled) for layout in distinct)
        self.view_of = {name: distinct.index(layout) for name, layout in self.layouts.items()}
        self._check_size()
        self.references: dict[int, Reference] = {}  # by view
        self.fitted: dict[str, Any] = {}
        self._steps: dict[bool, Any] = {}
        self.reset()

    def reset(self) -> None:
        self.states: dict[str, State] = {n: c.start(self.layouts[n]) for n, c in self.criteria.items()}
        self.inputs = 0
        self.growth: list[tuple[int, dict[str, float]]] = []

    def values(self) -> dict[str, float]:
        return {name: criterion.result(self.states[name]) for name, criterion in self.criteria.items()}

    def gather(self, parts: Iterable[Any]) -> Builders:
        """What the criteria need to know of reference data, from its readings or from shards' builders."""
        needs = [(self.view_of[n], c.needs_reference) for n, c in self.criteria.items() if c.needs_reference]
        builders = {i: ReferenceBuilder(self.views[i].layout.size, (i, "traces") in needs) for i in dict(needs)}

        for part in parts:
            for index, builder in builders.items():
                if index in part:
                    builder.merge(part[index])
                else:
                    builder.add(part[f"values{index}"], part.get("classes"))
                what = f"The traces of the first {builder.count:,} reference inputs"
                self.check_memory(builder.trace_bytes, what, "Use a smaller reference or narrower layers")
        return builders

    def adapt(self, parts: Iterable[Any]) -> int:
        """Fit the criteria to what `gather` finds, and start an empty suite. Returns the number of inputs."""
        builders = self.gather(parts)
        self.use_references({index: builder.finish() for index, builder in builders.items()})
        return max(builder.count for builder in builders.values())

    def use_references(self, references: dict[int, Reference]) -> None:
        needing = [(name, c) for name, c in self.criteria.items() if c.needs_reference]
        self.fitted = {name: c.adapt(references[self.view_of[name]]) for name, c in needing}
        self.references = references
        self.reset()

    def neurons(self, reading: Activations, name: str) -> Neurons:
        """What the named criterion sees of a reading, of tensors or of arrays."""
        return neurons_of(reading, self.views, self.view_of[name])

    @property
    def compiled_fitted(self) -> dict[str, Any]:
        """The `shared` argument of a compiled step that calls `observe`."""
        return {n: fitted for n, fitted in self.fitted.items() if self.criteria[n].compiled and fitted}

    def observe(self, reading: Activations, fitted: dict[str, Any], summary: bool = False) -> dict[str, Any]:
        """Inside a compiled function: the profiles of the criteria that can run there."""
        neurons = [neurons_of(reading, self.views, index) for index in range(len(self.views))]
        return {
            name: (c.summary if summary else c.profile)(neurons[self.view_of[name]], fitted.get(name))
            for name, c in self.criteria.items()
            if c.compiled
        }

    def profiles(self, reading: Activations, summary: bool = False) -> Profiles:
        """Each criterion's profiles for a reading of arrays."""
        self.check_adapted()
        observed = self._step(summary)(reading, self.compiled_fitted)
        # Padding repeats the last row, so it adds nothing to a summary, and is cut from the rest.
        rows = {name: array[: data.count(reading)] for name, array in observed.items()}
        for name, criterion in self.criteria.items():
            if not criterion.compiled:
                rows[name] = np.asarray(criterion.profile(self.neurons(reading, name), self.fitted.get(name)))
        return rows

    def gain(self, rows: Profiles) -> dict[str, np.ndarray]:
        """What each input would add by itself. Nothing changes."""
        return {name: self.criteria[name].gain(self.states[name], part) for name, part in rows.items()}

    def add(self, reading: Activations) -> None:
        rows = self.profiles(reading, summary=True)
        self.states = {name: c.update(self.states[name], rows[name]) for name, c in self.criteria.items()}
        self.inputs += data.count(reading)
        if not self.growth or self.inputs >= 1.1 * self.growth[-1][0]:
            self.growth = [*self.growth, (self.inputs, self.values())]

    def feed(self, readings: Iterable[Activations]) -> None:
        """Add a stream of readings. If it fails half way, nothing is added."""
        pooling = all(criterion.order_free for criterion in self.criteria.values())
        # Pools start small, to leave points on the growth curve where it is steep.
        most = _POOLED_VALUES // sum(view.layout.size for view in self.views) if pooling else 0
        with self._undone_on_error():
            waiting: list[Activations] = []
            held = 0
            for reading in readings:
                waiting.append(reading)
                held += data.count(reading)
                if held + data.count(reading) > min(most, self.inputs):
                    self.add(data.concatenate(waiting))
                    waiting, held = [], 0
            if waiting:
                self.add(data.concatenate(waiting))

    def merge(self, suites: Iterable[tuple[dict[str, State], int]]) -> None:
        """Add other suites, each as its states and its size. If they fail half way, nothing is added."""
        with self._undone_on_error():
            for states, inputs in suites:
                self.states = {name: c.merge(self.states[name], states[name]) for name, c in self.criteria.items()}
                self.inputs += inputs
                self.growth = [*self.growth, (self.inputs, self.values())]

    def portable(self) -> "CoverageState":
        """An empty copy that another process can take."""
        twin = copy.copy(self)
        twin._steps, twin.references = {}, {}
        twin.reset()
        return twin

    def take_over(self, stored: "CoverageState") -> None:
        """Move a loaded state into this one, which was made for the model at hand."""
        self._check_same_neurons(stored, "The stored state")
        self.references, self.fitted = stored.references, stored.fitted
        self.states, self.inputs, self.growth = stored.states, stored.inputs, stored.growth

    def check_criteria(self, expected: Iterable[Criterion], source: str) -> None:
        _compare(expected, list(map(_identity, self.criteria.values())), source)

    def check_mergeable(self, other: "CoverageState") -> None:
        other.check_criteria(self.criteria.values(), "The other tracker")
        self._check_same_neurons(other, "The other tracker")
        ours, theirs = (
            [a for r in side.references.values() for a in (r.low, r.high, r.mean)] for side in (self, other)
        )
        # Batch size moves the last bits of an activation, which is no reason to refuse.
        if len(ours) != len(theirs) or not all(map(functools.partial(np.allclose, rtol=1e-4, atol=1e-5), ours, theirs)):
            raise InputError(
                "The two trackers were adapted to different reference data or weights, so their sections and "
                "buckets differ. Adapt one, save it, and load that file into the other."
            )

    def _check_same_neurons(self, theirs: "CoverageState", source: str) -> None:
        for name, layout in self.layouts.items():
            other = theirs.layouts[name]
            # Not the paths: Keras numbers unnamed layers afresh each time a model is built.
            if dataclasses.replace(layout, paths=other.paths) != other:
                here, there = (f"{x.size:,} {x.granularity} neurons in {list(x.paths)}" for x in (layout, other))
                raise InputError(
                    f"{source} has '{name}' over {there}, but this tracker reads {here}. "
                    "Use the same model, layers and granularity."
                )

    def check_adapted(self) -> None:
        waiting = [name for name, c in self.criteria.items() if c.needs_reference and name not in self.fitted]
        if waiting:
            raise InputError(
                f"{', '.join(waiting)} must first be fitted to reference data, usually the training inputs. "
                "Pass reference=x_train, or call tracker.adapt(x_train)."
            )

    def check_memory(self, needed: int, what: str, remedy: str) -> None:
        if needed > self.memory_limit:
            raise InputError(
                f"{what} would take {_size(needed)}, above the limit of {_size(self.memory_limit)}. "
                f"{remedy}, or raise memory_limit."
            )

    def _check_size(self) -> None:
        ranged = {self.layouts[name] for name, c in self.criteria.items() if c.needs_reference}
        needed = sum(c.state_bytes(self.layouts[name]) for name, c in self.criteria.items())
        needed += ReferenceBuilder.BYTES_PER_NEURON * sum(layout.size for layout in ranged)
        # Even a small batch holds each neuron's value several times over.
        needed += 64 * sum(view.layout.size for view in self.views)
        widest = max((view.layout for view in self.views), key=lambda layout: layout.size)
        coarser = "granularity='channel', " if widest.granularity == "element" else ""
        self.check_memory(
            needed,
            f"Tracking {', '.join(self.criteria)} over {widest.size:,} neurons",
            f"Use {coarser}fewer layers=[...] or fewer sections",
        )
        for name, criterion in self.criteria.items():
            if criterion.items_per_neuron and criterion.size(self.layouts[name]) >= 2**31:
                raise InputError(f"'{name}' has over 2**31 items. Use fewer layers or sections.")

    def _step(self, summary: bool) -> Callable[[Activations, Any], Profiles]:
        compiled = [name for name, criterion in self.criteria.items() if criterion.compiled]
        ours = all(type(self.criteria[name]).__module__.startswith("kerascov.") for name in compiled)
        step = functools.partial(self.observe, summary=summary)
        # Channel means are so few that NumPy is done with them before a compiled call has begun.
        if ours and all(self.layouts[name].granularity == "channel" for name in compiled):
            return step
        if summary not in self._steps:
            # A user's criterion may close over anything, so only our own share traces between states.
            key = ("criteria", repr(self.criteria), self.views, tuple(self.view_of.values()), summary)
            self._steps[summary] = backend.compile(step, key=key if ours else None, trim=False)
        return self._steps[summary]

    @contextlib.contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        before = self.states, self.inputs, self.growth
        try:
            yield
        except BaseException:
            self.states, self.inputs, self.growth = before
            raise


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"


def _readings(model: Any, state: CoverageState, shard: list[data.Batch]) -> Iterator[Activations]:
    return Probe(model, shard[0].x, reader_of_classes(state.criteria.values())).stream(iter(shard), state.views)


def gather_shard(shared: tuple[Any, CoverageState], shard: list[data.Batch]) -> Builders:
    return shared[1].gather(_readings(*shared, shard))


def feed_shard(shared: tuple[Any, CoverageState], shard: list[data.Batch]) -> tuple[dict[str, State], int]:
    state = shared[1]
    state.reset()
    state.feed(_readings(*shared, shard))
    return state.states, state.inputs


class Stored(NamedTuple):
    """A suite, with all that another tracker needs to take it over."""

    state: CoverageState
    choices: list[Choice]
    weights: int | None
    skipped: dict[str, str]
    cost: Cost
    columns: Columns

    def save(self, path: storage.PathLike) -> None:
        state, criteria = self.state, []
        arrays: dict[str, np.ndarray] = {}
        for index, (name, criterion) in enumerate(state.criteria.items()):
            layers, layout = self.choices[index][0], dataclasses.asdict(state.layouts[name])
            ours, preset = type(criterion) in BUILT_IN.values(), layers if is_preset(layers) else None
            criteria.append({**_identity(criterion), "built_in": ours, "preset": preset, "layout": layout})
            arrays |= {f"state.{index}.{key}": array for key, array in state.states[name].items()}
        for index, reference in state.references.items():
            arrays |= {f"reference.{index}.{key}": a for key, a in vars(reference).items() if a is not None}
        header = {
            "criteria": criteria,
            "inputs": state.inputs,
            "growth": [(count, {name: float(v) for name, v in values.items()}) for count, values in state.growth],
            "weights": self.weights,
            "skipped": self.skipped,
            "cost": dataclasses.asdict(self.cost),
            "columns": self.columns,  # files without it are read alike
        }
        storage.save_arrays(path, _KIND, _VERSION, header, arrays)

    def check_chosen(self, layers: Layers, granularity: str, source: str) -> None:
        """Refuse a suite of which no criterion reads what the tracker was told to, as far as names can show."""

        def fits(choice: Choice, layout: NeuronLayout) -> bool:
            if granularity not in ("channel", choice[1]):
                return False
            if layers is None or is_preset(layers):
                return layers in (None, choice[0])
            names = [getattr(one, "name", one) for one in (layers if isinstance(layers, list | tuple) else [layers])]
            return _name_parts(names) <= _name_parts(layout.paths)

        if not any(map(fits, self.choices, self.state.layouts.values())):
            layout = next(iter(self.state.layouts.values()))
            raise InputError(
                f"{source} has {layout.granularity} neurons in {list(layout.paths)}, which are not this tracker's. "
                "Give it the same layers and granularity, or leave them out."
            )


def load_state(path: storage.PathLike, criteria: list[Criterion] | None, memory_limit: int) -> Stored:
    header, arrays = storage.load_arrays(path, _KIND, _VERSION)

    def group(prefix: str) -> dict[str, np.ndarray]:
        return {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}

    entries = header["criteria"]
    choices = [(e["preset"] or e["layout"]["paths"], e["layout"]["granularity"]) for e in entries]
    criteria = criteria or [_rebuilt(entry, choice, path) for entry, choice in zip(entries, choices, strict=True)]
    _compare(criteria, entries, str(path))
    state = CoverageState(criteria, [_layout(entry["layout"]) for entry in entries], memory_limit)
    references = {i: Reference(**parts) for i in range(len(state.views)) if (parts := group(f"reference.{i}."))}
    if references:
        state.use_references(references)
    state.states = {name: group(f"state.{index}.") for index, name in enumerate(state.criteria)}
    state.inputs, state.growth = header["inputs"], [tuple(point) for point in header["growth"]]
    return Stored(state, choices, header["weights"], header["skipped"], Cost(**header["cost"]), header.get("columns"))


def _name_parts(paths: Iterable[Any]) -> set[str]:
    """Unnamed layers are numbered afresh in each process, so their numbers do not count."""
    return {re.sub(r"_\d+$", "", part) for path in paths for part in re.split("[/#:]", str(path))}


def _identity(criterion: Criterion) -> dict[str, Any]:
    return {"name": criterion.name, "class": type(criterion).__name__, "settings": criterion.settings()}


def _compare(criteria: Iterable[Criterion], theirs: list[dict[str, Any]], source: str) -> None:
    ours = list(map(_identity, criteria))
    if ours != [{key: entry[key] for key in ours[0]} for entry in theirs]:
        here, there = (", ".join(f"{e['name']} {e['settings']}" for e in side) for side in (ours, theirs))
        raise InputError(f"{source} has the criteria {there}, but this tracker has {here}. Give both the same.")


def _layout(stored: dict[str, Any]) -> NeuronLayout:
    paths, widths, kinds, positions = (tuple(stored[k]) for k in ("paths", "widths", "kinds", "positions"))
    return NeuronLayout(paths, widths, kinds, positions, stored["granularity"])


def _rebuilt(entry: dict[str, Any], choice: Choice, path: storage.PathLike) -> Criterion:
    if not entry["built_in"]:
        raise InputError(
            f"{path} holds the criterion {entry['class']}, which is not part of kerascov. Pass the same "
            "criteria again: Tracker(model, criteria=[...]).load(path)."
        )
    kind, (layers, granularity) = BUILT_IN[entry["class"].lower()], choice
    return kind(**entry["settings"], name=entry["name"], layers=layers, granularity=granularity)
