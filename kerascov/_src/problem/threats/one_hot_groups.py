"""A table's one-hot columns. Changing them wrongly gives a plausible figure for records that cannot exist."""

import functools
from typing import Any

import numpy as np

from kerascov._src.core.errors import InputError, warn


def dummies(frame: Any, prefix: Any) -> list[str | None]:
    """The one-hot group that `pd.get_dummies` would have made of a column of this name, if the frame has one."""
    names = [name for name in frame.columns if str(name).startswith(f"{prefix}_") and frame[name].isin([0, 1]).all()]
    if len(names) < 2:
        return []
    ones = frame[names].astype(int).sum(axis=1)
    return [] if ones.max() > 1 else names + [None] * bool(ones.min() == 0)


def warn_of_loose_columns(frame: Any, moving: list[Any]) -> None:
    """`moving` are the columns that may change by themselves."""
    group_of = functools.cache(functools.partial(dummies, frame))
    for name in moving:
        if prefix := _prefix(name, group_of):
            return warn(
                f"{name!r} seems to be one of a one-hot group, and changing it alone gives records that cannot "
                f"exist. If so, pass one_hot={{{prefix!r}: {group_of(prefix)}}} and categories=[{prefix!r}]."
            )


def _prefix(name: Any, group_of: Any) -> str | None:
    """Of the largest group that has this column."""
    prefixes = [name[:at] for at, letter in enumerate(str(name)) if letter == "_" and isinstance(name, str)]
    fitting = [prefix for prefix in reversed(prefixes) if name in group_of(prefix)]
    return max(fitting, key=lambda prefix: len(set(group_of(prefix)) - {None}), default=None)


def check_group(frame: Any, name: Any, columns: tuple[Any, ...]) -> None:
    listed = [one for one in columns if one is not None]
    if not listed:
        raise InputError(f"The one-hot group {name!r} has no columns. List them, or leave the group out.")
    group_of, block = functools.partial(dummies, frame), frame[listed].to_numpy()
    seen = group_of(prefix) if (prefix := _prefix(listed[0], group_of)) else []
    if set(listed) <= set(seen) and (lacking := [one for one in seen if one is not None and one not in listed]):
        warn(
            f"{lacking} seem to belong to the one-hot group {name!r} too. If so, add them to its list, or a changed "
            "record may have two categories at once."
        )
    positions = one_hot_positions(name, block, None in columns, "The reference's row")
    if None in columns and positions.max() < len(listed):
        warn(
            f"The one-hot group {name!r} lists None, but no record of the reference is all zeros there. Unless a "
            "category has no column, remove None, or a changed record may have no category."
        )


def one_hot_positions(name: Any, block: np.ndarray, dropped: bool, row: str = "Input") -> np.ndarray:
    """With `dropped`, a row of zeros is the last category."""
    whole = np.column_stack([block, ~block.any(axis=1)]) if dropped else block
    binary = np.isin(whole, (0, 1))
    if len(bad := np.flatnonzero(~(binary.all(axis=1) & (whole.sum(axis=1) == 1)))):
        raise InputError(
            f"{row} {bad[0]} is not one-hot in the group {name!r}: it has {block[bad[0]].tolist()}. "
            + (
                "A group needs a column for every category, and exactly one 1. If one category has no column, as with "
                "drop_first=True, add None to the group's list."
                if binary[bad[0]].all()
                else "Its columns must hold only 0 and 1. If you scale them, move that into the model, as a "
                "Normalization layer."
            )
        )
    return whole.argmax(axis=1)
