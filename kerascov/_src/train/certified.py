"""Training on interval bounds (Gowal et al.), with the short warm-up of Shi et al."""

from typing import NamedTuple

from keras import ops

from kerascov._src.backend import Tensor
from kerascov._src.problem.threats.ball import LpBall
from kerascov._src.search.certification.boxes import Boxes
from kerascov._src.search.certification.linear import interval_margins
from kerascov._src.search.certification.program import VALUES, Program
from kerascov._src.search.certification.steps import Relu

GRADIENT_NORM = 10.0
_BEND = 0.25  # the share of the ramp that is a fourth power. The rest is straight.
_GROWTH_WEIGHT, _GROWTH_ALLOWED = 0.5, 2.0


class Bounded(NamedTuple):
    margins: Tensor
    penalty: Tensor


def ramp(progress: Tensor) -> Tensor:
    """From 0 to 1. It starts very slowly, since the boxes of an ordinary model are huge even at a small budget."""
    slope = 1 / (1 - 0.75 * _BEND)
    bent = slope * _BEND / 4 * (progress / _BEND) ** 4
    return ops.where(progress < _BEND, bent, 1 - slope * (1 - progress))


def bounded(
    program: Program, ball: LpBall, x0: Tensor, other_inputs: list[Tensor], labels: Tensor, ramped: Tensor | None
) -> Bounded:
    """`ramped` is how far the budget has risen, or None outside training."""
    x0 = ops.cast(x0, "float32")
    if ramped is not None:
        program = program.in_training(x0, other_inputs)
    boxes = Boxes(program, ball, x0, other_inputs, estimates=ramped is not None)
    margins = interval_margins(boxes, program.problem.objective.conditions(labels))
    inner = [node.sources[0] for node in program.nodes.values() if isinstance(node.step, Relu)]
    if ramped is None or not inner:
        return Bounded(margins, ops.zeros(()))
    # While the budget rises, boxes that grow from layer to layer are penalised.
    first, *later = (ops.mean(boxes[i].radius) + 1e-12 for i in (VALUES, *inner))
    growth = sum(ops.relu(1 - _GROWTH_ALLOWED * first / one) for one in later) / len(later)
    return Bounded(margins, _GROWTH_WEIGHT * (1 - ramped) * growth)
