"""The promises of a threat."""

from typing import Any

import numpy as np

from kerascov._src import backend
from kerascov._src.core import random
from kerascov._src.core.errors import InputError
from kerascov._src.problem.threats import base
from kerascov._src.problem.threats.base import ContinuousThreat, FiniteThreat, ThreatModel
from kerascov._src.problem.threats.lp import mask_by_input
from kerascov._src.problem.threats.space import check_bounds
from kerascov._src.report.testing.promises import alike, expect


def check_threat(threat: ThreatModel, x: Any) -> None:
    """Check on a few clean inputs that a threat compiles, treats each input by itself, and agrees with itself.

    A broken promise raises an `AssertionError` that names it. The threat must be one on arrays of numbers.

    Example:
        ```python
        kc.testing.check_threat(threat, x)
        ```
    """
    if base.check_threat(threat).encoding is not None:
        raise InputError(f"check_threat takes threats on arrays of numbers. To try {threat!r}, look at its sample(x).")
    x0 = np.asarray(x, np.float32)
    threat.check_shape(x0.shape[1:])
    check_bounds(threat.space, x0)
    region, free = threat.region(x0.shape[1:]), mask_by_input(threat, x0.shape[1:])
    traces: dict[Any, backend.Compiled] = {}

    def run(what: str, function: Any, *arrays: np.ndarray, shape: tuple[int, ...] = x0.shape) -> np.ndarray:
        """`function(region, x0, *arrays)`, compiled as the loops compile it."""

        def traced(rows: list[Any], _: Any) -> Any:
            return function(region.only(None if free is None else rows[0]), *rows[1:])

        compiled = traces.setdefault(function, backend.compile(traced))
        given = [np.zeros(len(x0), bool) if free is None else free, x0, *arrays]
        whole = compiled(given)
        expect(threat, whole.shape == shape, f"gives shape {whole.shape} from `{what}`, where {shape} is needed.")
        expect(threat, np.isfinite(whole), f"gives NaN or infinity from `{what}`.")
        alone = compiled([array[-1:] for array in given])
        expect(threat, alike(alone, whole[-1:]), f"lets other inputs, or random numbers of its own, affect `{what}`.")
        return whole

    def contains(own: Any, x0: Any, x: Any) -> Any:
        return own.extent(x, x0) <= 1.001

    def allows(x: np.ndarray) -> np.ndarray:
        return run("contains", contains, x, shape=x0.shape[:1])

    def draw(own: Any, x0: Any, keys: Any) -> Any:
        return own.snap(own.clip(own.draw(x0, keys), x0), x0)

    if isinstance(threat, FiniteThreat):

        def apply(_: Any, x0: Any, variation: Any) -> Any:
            return threat.apply(x0, variation)

        for number in range(len(threat.variations)):
            run("apply", apply, np.full(len(x0), number, "int32"))
    expect(threat, allows(x0), "does not contain the clean inputs.")
    draws = [run("draw", draw, random.keys(seed, np.arange(len(x0)), "check")) for seed in range(3)]
    expect(threat, [allows(drawn) for drawn in draws], "draws variations that it does not contain.")
    expect(threat, any((drawn != x0).any() for drawn in draws), "draws nothing but the clean inputs.")
    if not isinstance(threat, ContinuousThreat):
        return

    def project(x: np.ndarray) -> np.ndarray:
        return run("project", lambda own, x0, x: own.project(x, x0), x)

    gradient = np.random.default_rng(0).normal(size=x0.shape).astype(np.float32)
    near = project(x0 + 10 * gradient * region.radius)
    expect(threat, allows(near) & alike(project(near), near), "projects onto points that it does not contain.")
    expect(threat, alike(project(draws[0]), draws[0]), "moves an allowed point in `project`.")
    for scale in (0, 1):  # a flat model must not turn the step into NaN
        step = run("direction", lambda own, _, gradient: own.ascent(gradient), scale * gradient)
    rise = (step * gradient).reshape(len(x0), -1).sum(axis=1)
    expect(threat, (rise >= 0).all() and rise.any(), "gives a `direction` that does not follow the gradient.")
