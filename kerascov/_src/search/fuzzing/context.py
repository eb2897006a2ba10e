"""One fuzzing run as its method sees it. Budget, bounds and success are enforced here, not by the method."""

import hashlib
import math
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from keras import ops, tree

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.core import rows
from kerascov._src.core.context import overlapped
from kerascov._src.core.errors import InputError
from kerascov._src.measure.coverage.criterion import Reference
from kerascov._src.problem import data
from kerascov._src.problem.problem import FRESH_PASSES, Problem
from kerascov._src.problem.threats.base import Region, ThreatModel
from kerascov._src.problem.threats.lp import LpBall, Threat

Rows = dict[str, Any]

MEMORY_BYTES = 64 << 20
_SPOOLED_BYTES = 4 << 20
_COLUMNS = {"seed_index": "int64", "predicted": "int32", "l2": "float32", "linf": "float32", "changes": "object"}


def digest(array: np.ndarray) -> int:
    """63 bits that identify an array's values. Adding 0 makes -0.0 equal to 0.0."""
    data = (array + 0).tobytes() if array.dtype.kind == "f" else repr(array.tolist()).encode()
    return int.from_bytes(hashlib.sha1(data, usedforsecurity=False).digest()[:8], "little") >> 1


def salted(values: np.ndarray, salt: int) -> int:
    """The salt may be the digest of these very values, as for a table, so the two must not cancel."""
    return (digest(values) + salt) % 2**63


def stacked(rows: Iterable[np.ndarray], shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Rows as one array, which is mapped from a temporary file if it is large."""
    if np.dtype(dtype).hasobject or math.prod(shape) * np.dtype(dtype).itemsize <= MEMORY_BYTES:
        return np.array(list(rows), dtype).reshape(shape)
    with tempfile.TemporaryFile() as file:
        for row in rows:
            file.write(row.tobytes())
        file.flush()
        return np.memmap(file, dtype, "c", shape=shape)


class Store:
    """Distinct cases, each with its seed, prediction, distances and the changes that made it."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape, self._row_bytes = shape, 4 * math.prod(shape)
        self._file = tempfile.SpooledTemporaryFile(_SPOOLED_BYTES)  # noqa: SIM115 (the run closes it)
        self._seen: set[int] = set()
        self._facts: list[tuple[Any, ...]] = []

    def __len__(self) -> int:
        return len(self._facts)

    def add(self, x: np.ndarray, *columns: np.ndarray, salts: np.ndarray) -> None:
        """Keep the new rows. Equal rows with different `salts` (their other inputs) are different cases."""
        self._file.seek(len(self) * self._row_bytes)
        for row, salt, *facts in zip(x, salts.tolist(), *(column.tolist() for column in columns), strict=True):
            key = salted(row, salt)
            if key not in self._seen:
                self._seen.add(key)
                self._file.write(row.tobytes())
                self._facts.append(tuple(facts))  # last, so that an interrupt leaves no half row

    def arrays(self) -> dict[str, np.ndarray]:
        """`x` and the columns, by seed and then in the order found, whatever order the seeds ran in."""
        columns = {
            name: np.array([facts[i] for facts in self._facts], dtype)
            for i, (name, dtype) in enumerate(_COLUMNS.items())
        }
        order = np.argsort(columns["seed_index"], kind="stable")
        x = stacked(map(self._row, order.tolist()), (len(self), *self._shape), "float32")
        return {"x": x, **{name: column[order] for name, column in columns.items()}}

    def restore(self, arrays: dict[str, np.ndarray], salts: np.ndarray) -> None:
        arrays = {"changes": np.full(len(arrays["x"]), ""), **arrays}  # format 1 has none
        self.add(arrays["x"], *(arrays[name] for name in _COLUMNS), salts=salts[arrays["seed_index"]])

    def close(self) -> None:
        self._file.close()

    def _row(self, position: int) -> np.ndarray:
        self._file.seek(position * self._row_bytes)
        return np.frombuffer(self._file.read(self._row_bytes), "float32")


@dataclass(eq=False)
class SeedState:
    """One seed's search, as a `Strategy` sees it.

    Attributes:
        index: The seed's row in the data, and in `FuzzContext.x0`.
        left: How many candidates it may still try.
        rng: The NumPy generator to draw from, so that a resumed run finds the same cases.
        state: The method's own: a nest of arrays and numbers, so that it can be saved.
        done: Set this to end the seed's search early.
    """

    index: int
    left: int
    rng: np.random.Generator
    state: dict[str, Any] = field(default_factory=dict)
    done: bool = False


class Tried(NamedTuple):
    """Candidates as they were judged, the model's logits on them, and which of them fail."""

    x: np.ndarray
    logits: np.ndarray
    failed: np.ndarray


class Strategy(ABC):
    """The base of a fuzzing method of your own: how a set of seeds takes one round. Give `open` and `advance`.

    Args:
        context: The run's `FuzzContext`, which is kept as `self.context`.

    Example:
        ```python
        class Walk(kc.fuzzing.Strategy):
            def open(self, active):
                for seed in active:
                    seed.state["x"] = self.context.x0[seed.index]

            def advance(self, active):
                tried = self.context.try_candidates(active, [seed.rng.normal(seed.state["x"], 0.05) for seed in active])
                for seed, point in zip(active, tried.x):
                    seed.state["x"] = point

        class RandomWalk(kc.fuzzing.Fuzzer):
            def strategy(self, context):
                return Walk(context)

        findings = RandomWalk(threat)(model, x, y, budget=500)
        ```
    """

    #: The fewest candidates worth giving a seed, and the number it gets when no budget is named.
    least, usual = 1, 20
    #: How many seeds run together. A method whose seeds share state must fix it, or batching would matter.
    width: int | None = None
    #: Whether it keeps cases in `FuzzContext.pool`.
    pools = False

    def __init__(self, context: "FuzzContext") -> None:
        self.context = context
        #: What the seeds share, in the form of `SeedState.state`.
        self.state: dict[str, Any] = {}

    def admit(self, seeds: np.ndarray) -> np.ndarray:
        """Which of the correctly classified seeds the method can use."""
        return seeds

    def begin(self, seeds: np.ndarray) -> None:  # noqa: B027 (optional)
        """Set up `state` from the seeds that will be fuzzed. Not called on resuming."""

    @abstractmethod
    def open(self, active: list[SeedState]) -> None:
        """Give new seeds their state, or start seeds afresh."""

    @abstractmethod
    def advance(self, active: list[SeedState]) -> None:
        """Let each seed try at least one candidate, through `FuzzContext.try_candidates`, or mark it done."""

    def coverage(self) -> dict[str, float]:
        return {}

    def part(self, state: dict[str, Any], seeds: np.ndarray) -> dict[str, Any]:
        """The state that a shard of these seeds starts from, given the run's first."""
        return state

    def merge(self, state: dict[str, Any], pool: dict[str, np.ndarray]) -> None:  # noqa: B027 (optional)
        """Take in a shard's last state, and the cases that it pooled."""


class FuzzContext:
    """The seeds, the model and the limits of one run, with the only ways to spend budget and to record a case.

    The fuzzer makes it, and hands it to its `Strategy`. Without a threat, cases stay within the share `relative` of
    their seed's L2 norm, unless that is None. A shard is given the `logits` and `references` of the whole run.

    Attributes:
        x0: The seeds, with one row each.
        y: Their labels, or the model's predictions if none were given.
        shape: The shape of one seed.
    """

    def __init__(
        self,
        name: str,
        problem: Problem,
        seeds: data.Batch,
        threat: ThreatModel | None,
        relative: float | None,
        logits: np.ndarray | None = None,
        references: dict[int, Reference] | None = None,
    ) -> None:
        self.name, self.problem, self.threat, self.seeds = name, problem, threat, seeds
        self.space, self.batch_size = problem.threat.space, problem.batch_size  # type: ignore[union-attr]
        self.sample, self._free = data.take(seeds.x, slice(8)), seeds.free
        self.x0, self.other_inputs = problem.split(seeds.x)
        self.shape: tuple[int, ...] = self.x0.shape[1:]
        self.limited = threat is not None or relative is not None
        self.region = problem.region(threat or Threat(1, "l2", space=self.space))
        self._scale = np.ones(len(self.x0), "float32")
        if threat is None and relative is not None:
            self._scale = relative * self._seed_norms()
        #: What a change of 1 on the papers' [0, 1] scale is here; 0 for features that may not change.
        self.unit = self._unit()
        self.counts = {"forward": seeds.size if logits is None else 0, "backward": 0, "tried": 0}
        if logits is None:
            logits = self.problem.usual_outputs(seeds.x, seeds.indices)
            self.counts["forward"] += seeds.size * FRESH_PASSES * self.problem.is_random
        self.logits: np.ndarray = logits
        self.references = references
        self.y: np.ndarray = problem.labels(seeds, logits)
        self.salts = np.zeros(len(self.y), np.int64)
        for i, array in enumerate(self.other_inputs):
            self.salts ^= np.array([digest(array[row : row + 1]) >> i for row in range(len(array))])
        self.found, self.pool = Store(self.shape), Store(self.shape)
        #: What else a checkpoint depends on: the neurons that guide the run, and their reference ranges.
        self.basis: list[list[str]] = []
        self._try: Callable[[Rows], Rows] | None = None
        self.moved = np.zeros(len(self.y), bool)
        #: What `Findings.changes` says of a case, unless the strategy says more of each.
        self.change = name

    def rows(self, index: np.ndarray, x: np.ndarray | None = None) -> Rows:
        """What a compiled function needs to know about inputs `x`, which descend from the seeds `index`."""
        x0 = self.x0[index]
        other_inputs = [array[index] for array in self.other_inputs]
        return {
            "x": x0 if x is None else x,
            "x0": x0,
            "y": self.y[index],
            "other_inputs": other_inputs,
            "scale": self._scale[index],
            **({} if self._free is None else {"free": self._free[index]}),
        }

    def compile(
        self,
        function: Callable[[Rows, Rows], Any],
        key: Hashable,
        *,
        forward: int = 0,
        backward: int = 0,
        models: Sequence[Any] = (),
        shared: Rows | None = None,
        as_predict: bool = False,
    ) -> Callable[[Rows], Any]:
        """`function(rows, shared)` for any number of rows, each charged the passes named here.

        It runs in full precision and with fast kernels, or else `as_predict` does, which may be in TF32.
        """
        key = ("fuzzing", key, self.problem.key, self.region.key, self.limited)

        def traced(given: Rows, shared: Rows) -> Any:
            with backend.fast_kernels(exact=as_predict):
                return function(given, shared)

        compiled = backend.compile(traced, [self.problem.model, *models], key=key)
        constants = {"region": self.region.arrays, "unit": self.unit, **(shared or {})}

        def batched(given: Rows) -> Any:
            count, size = data.count(given), self.batch_size
            given = tree.map_structure(backend.narrowed, given) | {"other_inputs": given["other_inputs"]}
            self.counts["forward"] += forward * count
            self.counts["backward"] += backward * count
            parts = (data.take(given, slice(i, i + size)) for i in range(0, count, size))
            run = partial(compiled, shared=constants, rounded=as_predict)
            return data.concatenate(list(overlapped(run, parts, itemgetter("x"))))

        return batched

    def ball(self, given: Rows, shared: Rows) -> Region:
        """Inside a compiled function: each row's region."""
        region = self.region.with_arrays(shared["region"])
        return region.scaled(rows.per_row(given["scale"], given["x0"])).only(given.get("free"))

    def confine(self, x: Tensor, given: Rows, shared: Rows) -> Tensor:
        """Inside a compiled function: the nearest input that the run allows."""
        region, x0 = self.ball(given, shared), given["x0"]
        return region.snap(region.project(x, x0) if self.limited else region.clip(x, x0), x0, projected=self.limited)

    def correct(self) -> np.ndarray:
        """The seeds that the model gets right; a random one, on most passes."""
        if not self.problem.is_random:
            return np.flatnonzero(~self.problem.objective.failed(self.logits, self.y))
        self.counts["forward"] += FRESH_PASSES * len(self.y)
        return np.flatnonzero(self.problem.failure_rate(self.seeds.x, self.y) <= 0.5)

    def try_candidates(self, seeds: Sequence[SeedState], x: Any) -> Tried:
        """Project a candidate for each entry of `seeds` onto the limits, charge it, and keep it if it fails."""
        x, index = np.asarray(x, np.float32), indices(seeds)
        if x.shape != (len(seeds), *self.shape) or not np.isfinite(x).all():
            raise InputError(
                f"{self.name} must try finite candidates of shape {(len(seeds), *self.shape)}; got {x.shape}."
            )

        def judged(given: Rows, shared: Rows) -> Rows:
            x = self.confine(given["x"], given, shared)
            return {"x": x, "logits": self.problem.outputs(x, given["other_inputs"])}

        self._try = self._try or self.compile(judged, "candidates", forward=1)
        self.spend(seeds)
        given = self.rows(index, x)
        seen = self._try(given)
        wrong = self.wrong(given | seen, index, seen["logits"])
        self.record(self.found, index[wrong], seen["x"][wrong], seen["logits"][wrong])
        return Tried(seen["x"], seen["logits"], wrong)

    def spend(self, active: Sequence[SeedState]) -> None:
        """Charge one candidate to each entry; a seed may be listed many times."""
        for seed in active:
            if seed.left <= 0:
                raise RuntimeError(f"{self.name} overran the budget of seed {seed.index}.")
            seed.left -= 1
        self.counts["tried"] += len(active)

    def wrong(self, given: Rows, index: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """Which candidates are misclassified, given the model's logits on those very arrays."""
        wrong, finite = self.problem.objective.verdict(logits, given["y"])
        if not finite.all():
            raise InputError(
                f"The model's output or gradient is NaN or infinite near seed {index[~finite][0]}. Check "
                "that the bounds hold only inputs that the model is defined on."
            )
        self.moved[index[_flat(given["x"] != given["x0"]).any(axis=1)]] = True
        if wrong.any() and self.problem.is_random:  # one unlucky pass is no failure
            x = self.problem.join(given["x"][wrong], [array[index[wrong]] for array in self.other_inputs])
            self.counts["forward"] += FRESH_PASSES * int(wrong.sum())
            wrong[wrong] = self.problem.failure_rate(x, given["y"][wrong]) > 0.5
        elif wrong.any() and (backend.uses_tf32() or backend.rounds_otherwise(self.problem.model)):
            again = self._users_logits(self.rows(index[wrong], given["x"][wrong]))
            wrong[wrong] = self.problem.objective.failed(again, given["y"][wrong])
        return wrong

    @cached_property
    def _users_logits(self) -> Callable[[Rows], np.ndarray]:
        """A case has to fail in the user's own arithmetic too."""

        def logits(given: Rows, _: Rows) -> Tensor:
            return self.problem.outputs(given["x"], given["other_inputs"])

        return self.compile(logits, "logits", forward=1, as_predict=True)

    def record(
        self, store: Store, index: np.ndarray, x: np.ndarray, logits: np.ndarray, changes: Sequence[str] | None = None
    ) -> None:
        """Keep cases in `found` or in `pool`, after checking them against the limits."""
        if not len(x):
            return
        layout, other_inputs = self.problem.inputs, data.take(self.other_inputs, index)
        arrays, x0, x = self.region.arrays, self.x0[index], layout.canonical(x, other_inputs)
        delta = layout.delta(x, x0)
        # Seeds may lie a rounding error outside the box, and x0 + δ is rounded too.
        slack = 1e-6 * np.maximum(np.abs(x), 1)
        allowed = (x >= arrays["low"] - slack) & (x <= arrays["high"] + slack)
        valid = _flat(allowed if self._free is None else np.where(self._free[index], allowed, x == x0)).all(axis=1)
        if self.limited and isinstance(self.region, LpBall):
            radius = np.maximum(arrays["radius"], 1e-12)
            reach = _flat(np.maximum(np.abs(delta) - slack, 0) / radius)
            size = np.linalg.norm(reach, np.inf if self.region.norm == "linf" else 2, axis=1)
            valid &= size <= 1.001 * self._scale[index] + 1e-6
        if not valid.all() or (store is self.found and not self.problem.objective.failed(logits, self.y[index]).all()):
            raise RuntimeError(f"{self.name} reported a case that is outside its limits or is no failure.")
        pixels = _flat(delta / arrays["pixel"])
        distances = np.linalg.norm(pixels, axis=1), np.abs(pixels).max(axis=1)
        if listed := layout.changes(layout.join(x, other_inputs), layout.join(x0, other_inputs)):
            changes = [", ".join(f"{n} {a} → {b}".strip() for n, a, b in one if a != b) for one in listed]
        # Other answers than a class are worked out at the end.
        predicted = self.problem.objective.predicted(logits) if self.problem.classes else np.zeros(len(x), int)
        made_by = np.array([self.change] * len(x) if changes is None else changes, object)
        store.add(x, index, predicted, *distances, made_by, salts=self.salts[index])

    def _seed_norms(self) -> np.ndarray:
        low = self.region.low
        pixels = (self.x0 - np.where(np.isfinite(low), low, 0)) / self.region.arrays["pixel"]
        norms = np.linalg.norm(_flat(pixels if self._free is None else pixels * self._free), axis=1)
        if not norms.all():
            raise InputError(
                f"Seed {np.argmin(norms)} is blank, so a limit relative to its norm allows no change. "
                f"Give {self.name} a threat, such as kc.Threat(eps=2, norm='l2')."
            )
        return norms.astype("float32")

    def _unit(self) -> np.ndarray:
        radius, width = self.region.radius, self.region.high - self.region.low
        share = (radius / np.where(width > 0, width, np.inf)).max()
        unit = radius / share if share > 0 else radius
        return unit if self.limited else np.where(np.isfinite(width), width, self.region.arrays["pixel"])


def unfinished(strategy: Strategy, active: list[SeedState], restart: bool) -> list[SeedState]:
    """The seeds that go on after a round. With `restart`, a search that ended early begins again."""
    active = [seed for seed in active if seed.left and (restart or not seed.done)]
    again = [seed for seed in active if seed.done]
    for seed in again:
        seed.done = False
    if again:
        strategy.open(again)
    return active


def indices(active: Sequence[SeedState]) -> np.ndarray:
    return np.array([seed.index for seed in active], np.int64)


def rms_scaled(gradient: Tensor) -> Tensor:
    """DeepXplore's normalisation: each row at a root mean square of about 1."""
    size = ops.sqrt(ops.mean(gradient * gradient, axis=rows.feature_axes(gradient), keepdims=True))
    return gradient / (size + 1e-5)


def _flat(x: np.ndarray) -> np.ndarray:
    return x.reshape(len(x), -1)
