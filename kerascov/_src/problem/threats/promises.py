"""What a threat promises. One that a user wrote is held to it before any figure rests on it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kerascov._src import backend
from kerascov._src.core import random
from kerascov._src.core.errors import InputError
from kerascov._src.problem.threats.base import ContinuousThreat, FiniteThreat, ThreatModel, mask_by_input
from kerascov._src.problem.threats.space import array_bounds

_FEW, _IDLE = 8, "draws nothing but the clean inputs, so every model would seem robust."
_NEARLY = 0.999  # x0 + δ is rounded, so a point on the edge may lie just beyond it


class _Broken(Exception):
    """A promise without which the others cannot be tried."""


def check_own_threat(threat: ThreatModel, x0: np.ndarray) -> None:
    if type(threat).__module__.startswith("kerascov.") or threat.encoding is not None:
        return
    known = backend.memo(None, ("promises", threat.identity(), threat.region(x0.shape[1:]).key, x0.shape[1:]))
    if not known:
        x0 = np.clip(x0, *array_bounds(threat.space, x0.shape[1:])).astype(np.float32)  # padding may lie outside
        fault = broken_promise(threat, x0[:_FEW], first_use=True)
        if fault == _IDLE:  # it may change only rare inputs
            fault = broken_promise(threat, x0, first_use=True)
        if fault:
            raise InputError(f"{threat!r} {fault} Mend it until kc.testing.check_threat passes.")
        known["kept"] = True


def broken_promise(threat: ThreatModel, x0: np.ndarray, first_use: bool = False) -> str | None:
    """The first, in words. On `first_use`, only those count that a figure depends on."""
    try:
        return next((fault for holds, fault in _promises(threat, x0, first_use) if not np.all(holds)), None)
    except _Broken as error:
        return str(error)


def _promises(threat: ThreatModel, x0: np.ndarray, first_use: bool) -> Iterator[tuple[Any, str]]:
    region, free = threat.region(x0.shape[1:]), mask_by_input(threat, x0.shape[1:])
    traces: dict[Any, backend.Compiled] = {}

    def run(what: str, function: Any, *arrays: np.ndarray, shape: tuple[int, ...] = x0.shape) -> np.ndarray:
        """`function(region, x0, *arrays)`, compiled as the loops compile it."""

        def traced(rows: list[Any], _: Any) -> Any:
            return function(region.only(None if free is None else rows[0]), *rows[1:])

        compiled = traces.setdefault(function, backend.compile(traced))
        given = [np.zeros(len(x0), bool) if free is None else free[: len(x0)], x0, *arrays]
        whole = compiled(given)
        if whole.shape != shape:
            raise _Broken(f"gives shape {whole.shape} from `{what}`, where {shape} is needed.")
        if not np.isfinite(whole).all():
            raise _Broken(f"gives NaN or infinity from `{what}`.")
        if not _alike(compiled([array[-1:] for array in given]), whole[-1:]):
            raise _Broken(f"lets other inputs, or random numbers of its own, affect `{what}`.")
        return whole

    def contains(own: Any, x0: Any, x: Any) -> Any:
        return own.extent(x, x0) <= 1.001

    def allows(x: np.ndarray) -> np.ndarray:
        exactly, nearly = (run("contains", contains, one, shape=x0.shape[:1]) for one in (x, x0 + _NEARLY * (x - x0)))
        return exactly | nearly

    def draw(own: Any, x0: Any, keys: Any) -> Any:
        return own.snap(own.clip(own.draw(x0, keys), x0), x0)

    def apply(_: Any, x0: Any, variation: Any) -> Any:
        return threat.apply(x0, variation)  # type: ignore[attr-defined]

    def project(x: np.ndarray) -> np.ndarray:
        return run("project", lambda own, x0, x: own.project(x, x0), x)

    moves = False
    for number in threat.search_order(x0.shape[1:]) if isinstance(threat, FiniteThreat) else ():
        moves |= bool((run("apply", apply, np.full(len(x0), number, "int32")) != x0).any())
    yield first_use or allows(x0), "does not contain the clean inputs."
    draws = [run("draw", draw, random.keys(seed, np.arange(len(x0)), "check")) for seed in range(3)]
    yield [allows(drawn) for drawn in draws], "draws variations that it does not contain."
    yield moves or not threat.budget or any((drawn != x0).any() for drawn in draws), _IDLE
    if isinstance(threat, ContinuousThreat):
        gradient = np.random.default_rng(0).normal(size=x0.shape).astype(np.float32)
        near = project(x0 + 10 * gradient * region.radius)
        yield allows(near) & _alike(project(near), near), "projects onto points that it does not contain."
        yield _alike(project(draws[0]), draws[0]), "moves an allowed point in `project`."
        for scale in (0, 1):  # a flat model must not turn the step into NaN
            step = run("direction", lambda own, _, gradient: own.ascent(gradient), scale * gradient)
        rise = (step * gradient).reshape(len(x0), -1).sum(axis=1)
        yield (
            (rise >= 0).all() and (rise.any() or not threat.budget),
            "gives a `direction` that does not follow the gradient.",
        )


def _alike(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and np.allclose(a, b, 1e-4, 1e-4)
