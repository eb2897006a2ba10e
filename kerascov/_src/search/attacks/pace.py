"""When to give up on an input. The idea is from Liu et al.'s adaptive attack, which ranks inputs against each other.

Here each input is judged by its own progress, so that a result does not depend on the batch or on the shard.
"""

import math

from keras import ops

from kerascov._src.backend import Tensor
from kerascov._src.search.attacks.batch import AttackBatch
from kerascov._src.search.attacks.method import MethodState, StepContext, filled

# The share of its steps that every input gets. APGD first halves its step just before.
_GRACE = 0.23


def can_be_judged(batch: AttackBatch) -> bool:
    """A random model's margin is too noisy, and a task's own metrics need the worst point of every input."""
    return bool(batch.problem.classes) and batch.samples == 1 and not batch.measuring


def started(context: StepContext) -> MethodState:
    return {"first": filled(context, -math.inf), "best": filled(context, -math.inf)}


def updated(context: StepContext, pace: MethodState, margin: Tensor) -> MethodState:
    """`margin` is any measure that passes 0 where the attack succeeds."""
    return {"first": ops.where(context.step == 0, margin, pace["first"]), "best": ops.maximum(pace["best"], margin)}


def too_slow(context: StepContext, pace: MethodState, steps: Tensor, allowance: float = 1.0) -> Tensor:
    """Whether the steps that are left would fall short, even at `allowance` times the mean pace so far.

    Attacks slow down as they go, so that is generous. An input that has not moved at all is kept: on a model whose
    outputs jump, a plateau says nothing about the distance to its edge.
    """
    done = ops.cast(context.step + 1, "float32") / ops.cast(steps, "float32")
    gained = pace["best"] - pace["first"]
    return (done >= _GRACE) & (gained > 0) & (-pace["best"] * done > allowance * gained * (1 - done))
