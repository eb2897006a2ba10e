"""A coverage state in a file, and the checks before two states are combined."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kerascov._src.core import storage
from kerascov._src.core.cost import Cost
from kerascov._src.core.errors import InputError
from kerascov._src.measure.coverage.criterion import Criterion
from kerascov._src.measure.coverage.reference import Reference
from kerascov._src.measure.coverage.registry import BUILT_IN
from kerascov._src.measure.coverage.state import CoverageState
from kerascov._src.measure.probe.columns import Columns
from kerascov._src.measure.probe.neurons import Layout
from kerascov._src.measure.probe.taps import Layers, is_preset

_KIND, _VERSION = "coverage tracker", 1

Choice = tuple[Layers, str]  # the layers and the granularity that a criterion reads


class Stored(NamedTuple):
    coverage_state: CoverageState
    choices: list[Choice]
    weights: int | None
    skipped: dict[str, str]
    cost: Cost
    columns: Columns


def save(
    path: storage.PathLike,
    coverage_state: CoverageState,
    presets: Sequence[Any],
    weights: int | None,
    skipped: dict[str, str],
    cost: Cost,
    columns: Columns,
) -> None:
    arrays: dict[str, np.ndarray] = {}
    criteria = []
    for index, (name, criterion) in enumerate(coverage_state.criteria.items()):
        layout = dataclasses.asdict(coverage_state.layouts[name])
        ours = type(criterion) in BUILT_IN.values()
        criteria.append({**_identity(criterion), "built_in": ours, "preset": presets[index], "layout": layout})
        arrays |= {f"state.{index}.{key}": array for key, array in coverage_state.states[name].items()}
    for index, reference in coverage_state.references.items():
        arrays |= {f"reference.{index}.{key}": a for key, a in vars(reference).items() if a is not None}
    header = {
        "criteria": criteria,
        "inputs": coverage_state.inputs,
        "growth": [(count, {name: float(v) for name, v in values.items()}) for count, values in coverage_state.growth],
        "weights": weights,
        "skipped": skipped,
        "cost": dataclasses.asdict(cost),
        "columns": columns,  # files without it are read alike
    }
    storage.save_arrays(path, _KIND, _VERSION, header, arrays)


def load(path: storage.PathLike, criteria: list[Criterion] | None, memory_limit: int) -> Stored:
    header, arrays = storage.load_arrays(path, _KIND, _VERSION)

    def group(prefix: str) -> dict[str, np.ndarray]:
        return {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}

    entries = header["criteria"]
    if criteria is None:
        criteria = [_rebuilt(entry, path) for entry in entries]
    _compare([_identity(c) for c in criteria], [{key: e[key] for key in _FIELDS} for e in entries], str(path))
    coverage_state = CoverageState(criteria, [_layout(entry["layout"]) for entry in entries], memory_limit)
    references = {
        i: Reference(**parts) for i in range(len(coverage_state.views)) if (parts := group(f"reference.{i}."))
    }
    if references:
        coverage_state.use_references(references)
    coverage_state.states = {name: group(f"state.{index}.") for index, name in enumerate(coverage_state.criteria)}
    coverage_state.inputs, coverage_state.growth = header["inputs"], [tuple(point) for point in header["growth"]]
    choices = [(e["preset"] or e["layout"]["paths"], e["layout"]["granularity"]) for e in entries]
    cost = Cost(**header["cost"])
    return Stored(coverage_state, choices, header["weights"], header["skipped"], cost, header.get("columns"))


def transplant(stored: CoverageState, fresh: CoverageState) -> CoverageState:
    """Move a loaded state into one made for the model at hand."""
    _check_same_neurons(fresh, stored, "The stored state")
    fresh.references, fresh.fitted = stored.references, stored.fitted
    fresh.states, fresh.inputs, fresh.growth = stored.states, stored.inputs, stored.growth
    return fresh


def check_mergeable(coverage_state: CoverageState, other: CoverageState) -> None:
    check_same_criteria(list(coverage_state.criteria.values()), list(other.criteria.values()), "The other tracker")
    _check_same_neurons(coverage_state, other, "The other tracker")
    ours, theirs = (
        [a for r in side.references.values() for a in (r.low, r.high, r.mean)] for side in (coverage_state, other)
    )
    # Batch size moves the last bits of an activation, which is no reason to refuse.
    if len(ours) != len(theirs) or not all(np.allclose(a, b, 1e-4, 1e-5) for a, b in zip(ours, theirs, strict=True)):
        raise InputError(
            "The two trackers were adapted to different reference data or weights, so their sections and "
            "buckets differ. Adapt one, save it, and load that file into the other."
        )


def check_chosen(
    coverage_state: CoverageState, choices: list[Choice], layers: Layers, granularity: str, source: str
) -> None:
    """Refuse a suite of which no criterion reads what the tracker was told to, as far as names can show."""

    def fits(choice: Choice, layout: Layout) -> bool:
        if granularity not in ("channel", choice[1]):
            return False
        if layers is None or is_preset(layers):
            return layers in (None, choice[0])
        # Unnamed layers are numbered afresh in each process, so their numbers do not count.
        names = [getattr(one, "name", one) for one in (layers if isinstance(layers, list | tuple) else [layers])]
        parts = {_unnumbered(part) for path in layout.paths for part in re.split("[/#:]", path)}
        return all(_unnumbered(part) in parts for name in names for part in re.split("[/#:]", str(name)))

    if not any(map(fits, choices, coverage_state.layouts.values())):
        layout = next(iter(coverage_state.layouts.values()))
        raise InputError(
            f"{source} has {layout.granularity} neurons in {list(layout.paths)}, which are not this tracker's. Give "
            "it the same layers and granularity, or leave them out."
        )


def _unnumbered(name: str) -> str:
    return re.sub(r"_\d+$", "", name)


def check_same_criteria(ours: list[Criterion], theirs: list[Criterion], source: str) -> None:
    _compare([_identity(c) for c in ours], [_identity(c) for c in theirs], source)


_FIELDS = ("name", "class", "settings")


def _identity(criterion: Criterion) -> dict[str, Any]:
    return dict(zip(_FIELDS, (criterion.name, type(criterion).__name__, criterion.settings()), strict=True))


def _compare(ours: list[dict[str, Any]], theirs: list[dict[str, Any]], source: str) -> None:
    if ours != theirs:
        here, there = (", ".join(f"{e['name']} {e['settings']}" for e in side) for side in (ours, theirs))
        raise InputError(f"{source} has the criteria {there}, but this tracker has {here}. Give both the same.")


def _check_same_neurons(ours: CoverageState, theirs: CoverageState, source: str) -> None:
    for name, layout in ours.layouts.items():
        other = theirs.layouts[name]
        # Not the paths: Keras numbers unnamed layers afresh each time a model is built.
        if dataclasses.replace(layout, paths=other.paths) != other:
            here, there = (f"{x.size:,} {x.granularity} neurons in {list(x.paths)}" for x in (layout, other))
            raise InputError(
                f"{source} has '{name}' over {there}, but this tracker reads {here}. "
                "Use the same model, layers and granularity."
            )


def _layout(stored: dict[str, Any]) -> Layout:
    paths, widths, kinds, positions = (tuple(stored[k]) for k in ("paths", "widths", "kinds", "positions"))
    return Layout(paths, widths, kinds, positions, stored["granularity"])


def _rebuilt(entry: dict[str, Any], path: storage.PathLike) -> Criterion:
    if not entry["built_in"]:
        raise InputError(
            f"{path} holds the criterion {entry['class']}, which is not part of kerascov. Pass the same "
            "criteria again: Tracker(model, criteria=[...]).load(path)."
        )
    layout = entry["layout"]
    return BUILT_IN[entry["class"].lower()](
        **entry["settings"],
        name=entry["name"],
        layers=entry["preset"] or layout["paths"],
        granularity=layout["granularity"],
    )
