"""Sizes, projections and distances to a plane in L∞, L2, L1 and L0, for changes that must stay inside a box.

Tensors have a row per input. `room` is how far each feature may move in the direction at hand, and may be infinite.
"""

from collections.abc import Callable

from keras import ops

from kerascov._src import backend
from kerascov._src.backend import Tensor
from kerascov._src.core import rows

NORMS = ("linf", "l2", "l1", "l0")
_TINY = 1e-30
_OCTAVES = 32.0


def size(norm: str, change: Tensor) -> Tensor:
    if norm in ("linf", "l2"):
        return (rows.largest if norm == "linf" else rows.length)(change)
    return rows.total(ops.abs(change) if norm == "l1" else ops.cast(change != 0, "float32"))


def project(norm: str, change: Tensor, room: Tensor, radius: Tensor) -> Tensor:
    """The change, brought within its room and within the radius."""
    wanted = ops.abs(change)
    allowed = ops.minimum(wanted, room)
    if norm == "linf":
        return ops.sign(change) * ops.minimum(allowed, rows.per_row(radius, change))
    if norm == "l0":
        worth = allowed * (2 * wanted - allowed)  # how much nearer to the change a feature brings the result
        cut = _least(lambda cut: rows.total(ops.cast(worth > cut, "float32")) <= radius, rows.largest(worth), worth, 22)
        return ops.where(worth > cut, ops.sign(change) * allowed, 0.0)
    if norm == "l1":

        def shrunk(cut: Tensor) -> Tensor:
            return ops.minimum(ops.maximum(wanted - cut, 0.0), room)

        # The cut is a little too low, and the scaling below makes up for that.
        allowed = shrunk(0.998 * _least(lambda cut: rows.total(shrunk(cut)) <= radius, rows.largest(wanted), room, 14))
    return ops.sign(change) * allowed * rows.per_row(ops.minimum(radius / (size(norm, allowed) + _TINY), 1.0), change)


def linear_distance(norm: str, slope: Tensor, room: Tensor, gap: Tensor, needed: Tensor) -> Tensor:
    """The least size of a change that gains `gap`, if each feature gains `slope` for each unit that it moves.

    Where the room is too small for that, it is scaled up by the shortfall. It is worked out only if `needed`.
    """
    gap = ops.maximum(gap, _TINY)
    room = ops.where(slope > 0, ops.minimum(room, rows.per_row(gap, slope) / (slope + _TINY)), 0.0)
    rounds, most = ops.where(needed, 16, 0), rows.total(slope * room)
    if norm in ("linf", "l2"):
        shape = 1.0 if norm == "linf" else slope / rows.per_row(rows.largest(slope) + _TINY, slope)
        far = 2**16 * gap / (rows.largest(slope) + _TINY)
        reach = _least(lambda reach: rows.total(slope * ops.minimum(room, reach * shape)) >= gap, far, room, rounds)
        found = size(norm, ops.minimum(room, reach * shape))
    else:  # the best features move all the way, and the next one as far as is still needed
        worth = slope if norm == "l1" else slope * room
        gains = slope * room
        cut = _least(
            lambda cut: rows.total(ops.where(worth > cut, gains, 0.0)) < gap, rows.largest(worth), room, rounds
        )
        taken = ops.where(worth > cut, room, 0.0)
        rest = ops.minimum(gap, most) - rows.total(slope * taken)
        found = size(norm, taken) + rest / (ops.reshape(cut, (-1,)) + _TINY)
    return ops.where(most > 0, found * ops.maximum(gap / (most + _TINY), 1.0), float("inf"))


def _least(holds: Callable[[Tensor], Tensor], top: Tensor, like: Tensor, rounds: Tensor) -> Tensor:
    """The least value up to `top` for which a test holds, by halving its exponent's range. Shaped to fit `like`."""

    def value(exponent: Tensor) -> Tensor:
        return rows.per_row(top * 2.0**exponent, like)

    def halved(state: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        done, exponent, span = state
        return done + 1, ops.where(holds(value(exponent - span)), exponent - span, exponent), span / 2

    start = ops.zeros((), "int32"), ops.zeros_like(top), ops.convert_to_tensor(_OCTAVES / 2)
    return value(backend.while_loop(lambda state: state[0] < rounds, halved, start)[1])
