"""A model as a list of steps from the perturbed values to the judged head's logits."""

import dataclasses
import math
from typing import Any, NamedTuple

from keras import ops

from kerascov._src.backend import Tensor
from kerascov._src.problem.problem import Problem
from kerascov._src.search.certification.steps import Affine, Step

VALUES = 0  # the position of the perturbed values. The other inputs follow them.


class Node(NamedTuple):
    step: Step | None  # None for an input
    sources: tuple[int, ...]
    shape: tuple[int, ...]
    path: str
    fixed: bool  # the threat does not reach it, and its value is Keras's own

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """`nodes` holds, in order, the perturbed values and what the `head` depends on.

    Attributes:
        takes_float64: Whether an input keeps more of the data than our float32 copy has.
        key: Identifies it, for `backend.compile`.
    """

    problem: Problem
    nodes: dict[int, Node]
    head: int
    takes_float64: bool
    key: Any

    def leaves(self, norm: str) -> set[int]:
        """The inputs after their scaling. Linear bounds stop there, since a box is still exact."""

        def readers(i: int) -> list[int]:
            return [j for j, node in self.nodes.items() if i in node.sources]

        def last(i: int) -> int:
            if len(following := readers(i)) != 1:
                return i
            node = self.nodes[following[0]]
            exact = isinstance(node.step, Affine) and node.step.one_to_one and node.size == self.nodes[i].size
            return last(following[0]) if exact else i

        return set(map(last, readers(VALUES) if norm == "linf" else [VALUES]))  # an L2 ball ties its parts together

    def in_training(self, values: Tensor, other_inputs: list[Tensor]) -> "Program":
        """With the statistics of this clean batch, which batch normalisation also remembers."""
        found, nodes = dict(enumerate([values, *other_inputs])), dict(self.nodes)
        for i in ancestors(nodes, [i for i, node in nodes.items() if getattr(node.step, "trained", None)]):
            if (node := nodes[i]).step is not None:
                inputs = [found[j] if node.fixed else ops.cast(found[j], "float32") for j in node.sources]
                nodes[i] = node._replace(step=(step := node.step.in_training(*inputs)))
                found[i] = step.point(*inputs)
        return dataclasses.replace(self, nodes=nodes)


def ancestors(nodes: dict[int, Node], ends: list[int], known: Any = ()) -> list[int]:
    """In order, the ends and all that they depend on, without going beyond the `known`."""
    needed = set(ends)
    for i in reversed(nodes):
        needed.update(nodes[i].sources if i in needed and i not in known else ())
    return sorted(needed)
