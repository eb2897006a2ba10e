"""The quick attacks' check for masked gradients, which costs a few hundred forward passes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from kerascov._src import backend
from kerascov._src.core.cost import Cost
from kerascov._src.problem import precision
from kerascov._src.problem.threats.region import Region
from kerascov._src.search.attacks.batch import AttackBatch
from kerascov._src.search.evaluation.cascade import CascadeState, Stage
from kerascov._src.search.evaluation.checks import SMOOTH, Check, verdict

NAME = "black_box_is_weaker"
_SURVIVORS, _DIRECTIONS = 8, 48
# One step along so rough an estimate gains a fraction of what true gradients do.
_CLEARLY_MORE = 1.25


def estimated_slopes(state: CascadeState, threat: Any) -> tuple[list[Check], list[Stage]]:
    """Step along a slope estimated from outputs alone. If that raises the loss more, the gradients mislead."""
    record = state.record
    if threat.encoding is not None:
        return [Check(NAME, "skipped", "The threat's own search needs no gradients.")], []
    rows = state.batch.some(
        state.robust & record.asked_gradient & record.had_gradient & np.isfinite(record.loss), _SURVIVORS
    )
    if not len(rows) or state.batch.samples > 1 or state.batch.run.stopped() or not threat.budget:
        return [Check(NAME, "skipped", "No input survived gradient attacks, time ran out, or the model is random.")], []
    batch, step = state.batch.take(rows), _stepper(state.batch.problem.region(threat))
    clean, reached, broken = _loss(batch, batch.outputs), np.zeros(len(rows)), 0
    for at, row in enumerate(rows):
        one = batch.take(np.full(_DIRECTIONS + 1, at))
        rng = np.random.default_rng([batch.seed, batch.indices[at]])
        x = step(one, rng.standard_normal(one.x0.shape, "float32"))
        outputs = one.take(slice(-1)).outputs_at(x[:-1])
        losses = np.nan_to_num(_loss(one.take(slice(-1)), outputs), nan=clean[at])
        slope = np.tensordot(losses - losses.mean(), x[:-1] - x[:-1].mean(axis=0), 1)
        x[-1:] = step(one.take([0]), slope[None])
        outputs = np.concatenate([outputs, one.take([0]).outputs_at(x[-1:])])
        failing, finite = batch.problem.objective.verdict(outputs, one.y)
        reached[at] = np.where(finite, _loss(one, outputs), -np.inf).max()
        if failing.any():
            record.x[row], record.broken[row], broken = x[failing.argmax()], True, broken + 1
    rounding = precision.tolerance(batch.problem.model, in_16_bits=5e-2) * np.maximum(np.abs(clean), 1)
    beaten = int((reached - clean > _CLEARLY_MORE * (record.loss[rows] - clean) + rounding).sum())
    message = (
        f"A short search without gradients did better than the gradient attacks on {max(beaten, broken)} of "
        f"{len(rows)} sampled survivors, so the gradients mislead and robust accuracy may be far lower. Use "
        f"attacks='standard', which ends in a long search. {SMOOTH}"
    )
    stage = Stage("check: estimated slopes", False, len(rows), broken, Cost(len(rows) * (_DIRECTIONS + 1)))
    return [verdict(NAME, broken or 2 * beaten >= len(rows), message, broken=broken, beaten=beaten)], [stage]


def _stepper(region: Region) -> Callable[[AttackBatch, np.ndarray], np.ndarray]:
    def stepped(rows: dict[str, Any], arrays: Any) -> Any:
        ball, x0 = region.with_arrays(arrays).only(rows.get("free")), rows["x0"]
        direction = ball.relative(ball.relative(rows["direction"]))  # from a change to a gradient
        return ball.snap(ball.project(x0 + ball.ascent(direction), x0), x0)

    run = backend.compile(stepped, key=("step", region.key))
    return lambda batch, direction: np.array(
        run({"x0": batch.x0, "direction": direction, **batch.freedom}, region.arrays)
    )


def _loss(batch: AttackBatch, outputs: np.ndarray) -> np.ndarray:
    return ops.convert_to_numpy(
        batch.problem.objective.harm(ops.convert_to_tensor(outputs), ops.convert_to_tensor(batch.y))
    )
