"""Coverage on Ray. A shard is a few whole batches, so each input is read just as it would be here."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from kerascov.core.errors import InputError
from kerascov.coverage.criterion import State, reader_of_classes
from kerascov.coverage.state import Builders, Ledger
from kerascov.distributed import Cluster, check_travels
from kerascov.models import data
from kerascov.probe.reader import Probe, Reading

_BATCHES_PER_SHARD = 8

Shared = tuple[Any, Ledger]


def gather(address: str, model: Any, ledger: Ledger, sample: Any, batches: Iterator[data.Batch]) -> Builders:
    return ledger.gather((), _mapped(address, _gather, model, ledger, sample, batches))


def feed(address: str, model: Any, ledger: Ledger, sample: Any, batches: Iterator[data.Batch]) -> None:
    if ordered := [name for name, criterion in ledger.criteria.items() if not criterion.order_free]:
        raise InputError(f"'{ordered[0]}' depends on the order of the inputs, so it cannot be sharded. Leave out ray=.")
    ledger.merge(_mapped(address, _feed, model, ledger, sample, batches))


def _mapped(
    address: str, work: Callable[..., Any], model: Any, ledger: Ledger, sample: Any, batches: Iterator[data.Batch]
) -> Iterator[Any]:
    cluster = Cluster(address)
    check_travels(model, sample)
    shards = iter(lambda: list(itertools.islice(batches, _BATCHES_PER_SHARD)), [])
    return cluster.map(work, (model, ledger.portable()), shards)


def _readings(shared: Shared, shard: list[data.Batch]) -> Iterator[Reading]:
    model, ledger = shared
    return Probe(model, shard[0].x, reader_of_classes(ledger.criteria.values())).stream(iter(shard), ledger.views)


def _gather(shared: Shared, shard: list[data.Batch]) -> Builders:
    return shared[1].gather(_readings(shared, shard))


def _feed(shared: Shared, shard: list[data.Batch]) -> tuple[dict[str, State], int]:
    ledger = shared[1]
    ledger.reset()
    ledger.feed(_readings(shared, shard))
    return ledger.states, ledger.inputs
