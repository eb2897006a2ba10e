"""The state of several criteria over one suite, fed with what a probe reads."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from kerascov._src import backend
from kerascov._src.core.errors import InputError
from kerascov._src.measure.coverage.criterion import Criterion, State
from kerascov._src.measure.coverage.reference import Reference, ReferenceBuilder
from kerascov._src.measure.probe.neurons import Layout, Neurons
from kerascov._src.measure.probe.reader import Activations, View, neurons_of
from kerascov._src.problem import data

Profiles = dict[str, np.ndarray]
Builders = dict[int, ReferenceBuilder]  # by view

# Small readings are pooled up to this many values, which still fit the cache, since each call has a fixed price.
_POOLED_VALUES = 1 << 18


class CoverageState:
    def __init__(self, criteria: Sequence[Criterion], layouts: Sequence[Layout], memory_limit: int) -> None:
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

    def gather(self, readings: Iterable[Activations], parts: Iterable[Builders] = ()) -> Builders:
        """What the criteria need to know of reference data, from its readings or from parts already gathered."""
        needs = [(self.view_of[n], c.needs_reference) for n, c in self.criteria.items() if c.needs_reference]
        builders = {i: ReferenceBuilder(self.views[i].layout.size, (i, "traces") in needs) for i in dict(needs)}

        def check(builder: ReferenceBuilder) -> None:
            what = f"The traces of the first {builder.count:,} reference inputs"
            self.check_memory(builder.trace_bytes, what, "Use a smaller reference or narrower layers")

        for reading in readings:
            for index, builder in builders.items():
                builder.add(reading[f"values{index}"], reading.get("classes"))
                check(builder)
        for part in parts:
            for index, builder in builders.items():
                builder.merge(part[index])
                check(builder)
        return builders

    def adapt(self, builders: Builders) -> int:
        """Fit the criteria to what was gathered, and start an empty suite. Returns the number of inputs."""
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

    def profiles(self, reading: Activations, observed: Profiles | None = None, summary: bool = False) -> Profiles:
        """Each criterion's profiles for a reading of arrays. `observed` spares the work of `observe`."""
        self.check_adapted()
        if observed is None:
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

    def commit(self, rows: Profiles, inputs: int | None = None) -> None:
        """Add inputs to the suite, given the profiles of all the criteria."""
        self.states = {name: c.update(self.states[name], rows[name]) for name, c in self.criteria.items()}
        self.inputs += data.count(rows) if inputs is None else inputs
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

    def add(self, reading: Activations) -> None:
        self.commit(self.profiles(reading, summary=True), data.count(reading))

    def merge(self, suites: Iterable[tuple[dict[str, State], int]]) -> None:
        """Add other suites, each as its states and its size. If they fail half way, nothing is added."""
        with self._undone_on_error():
            for states, inputs in suites:
                self.states = {name: c.merge(self.states[name], states[name]) for name, c in self.criteria.items()}
                self.inputs += inputs
                self.growth = [*self.growth, (self.inputs, self.values())]

    def copy(self) -> "CoverageState":
        """An independent copy. It is cheap, since states are never changed in place."""
        return copy.copy(self)

    def portable(self) -> "CoverageState":
        """An empty copy that another process can take."""
        twin = self.copy()
        twin._steps, twin.references = {}, {}
        twin.reset()
        return twin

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
