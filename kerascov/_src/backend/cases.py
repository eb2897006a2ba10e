"""Giving each row of a batch its own function, inside a compiled step."""

import functools
from collections.abc import Callable, Sequence

from keras import ops

from kerascov._src.backend.native import Tensor, native


def by_case(case: Tensor, functions: Sequence[Callable[..., Tensor]], x: Tensor, *others: Tensor) -> Tensor:
    """For each row, `functions[case](x, *others)`, which has the shape of x. A function without rows is not run."""
    if len(functions) == 1:
        return functions[0](x, *others)
    if not native.wants_xla():
        return native.partitioned(case, functions, x, *others)

    # XLA needs fixed shapes, so a function that has any row runs on all of them.
    def with_case(number: int, result: Tensor) -> Tensor:
        chosen = ops.reshape(case == number, (-1,) + (1,) * (len(x.shape) - 1))
        return ops.where(chosen, functions[number](x, *others), result)

    result = x
    for number in range(len(functions)):
        run, skip = functools.partial(with_case, number, result), functools.partial(ops.convert_to_tensor, result)
        result = native.cond(ops.any(case == number), run, skip)
    return result
