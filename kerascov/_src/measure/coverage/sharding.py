"""Coverage on Ray. A shard is a few whole batches, so each input is read just as it would be here."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from kerascov._src.core.errors import InputError
from kerascov._src.measure.coverage.criterion import State, reader_of_classes
from kerascov._src.measure.coverage.state import Builders, CoverageState
from kerascov._src.measure.probe.reader import Activations, Probe
from kerascov._src.problem import data
from kerascov._src.problem.cluster import Cluster
from kerascov._src.problem.shipping import check_travels

_BATCHES_PER_SHARD = 8

Shared = tuple[Any, CoverageState]


def gather(
    address: str, model: Any, coverage_state: CoverageState, sample: Any, batches: Iterator[data.Batch]
) -> Builders:
    return coverage_state.gather((), _mapped(address, _gather, model, coverage_state, sample, batches))


def feed(address: str, model: Any, coverage_state: CoverageState, sample: Any, batches: Iterator[data.Batch]) -> None:
    if ordered := [name for name, criterion in coverage_state.criteria.items() if not criterion.order_free]:
        raise InputError(f"'{ordered[0]}' depends on the order of the inputs, so it cannot be sharded. Leave out ray=.")
    coverage_state.merge(_mapped(address, _feed, model, coverage_state, sample, batches))


def _mapped(
    address: str,
    work: Callable[..., Any],
    model: Any,
    coverage_state: CoverageState,
    sample: Any,
    batches: Iterator[data.Batch],
) -> Iterator[Any]:
    cluster = Cluster(address)
    check_travels(model, sample)
    shards = iter(lambda: list(itertools.islice(batches, _BATCHES_PER_SHARD)), [])
    return cluster.map(work, (model, coverage_state.portable()), shards)


def _readings(shared: Shared, shard: list[data.Batch]) -> Iterator[Activations]:
    model, coverage_state = shared
    return Probe(model, shard[0].x, reader_of_classes(coverage_state.criteria.values())).stream(
        iter(shard), coverage_state.views
    )


def _gather(shared: Shared, shard: list[data.Batch]) -> Builders:
    return shared[1].gather(_readings(shared, shard))


def _feed(shared: Shared, shard: list[data.Batch]) -> tuple[dict[str, State], int]:
    coverage_state = shared[1]
    coverage_state.reset()
    coverage_state.feed(_readings(shared, shard))
    return coverage_state.states, coverage_state.inputs
