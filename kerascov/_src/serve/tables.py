"""Data frames in `diagnose`: their numbers as a matrix, their categories, and the names of what differs."""

from typing import Any

import numpy as np
from scipy import stats

from kerascov._src.core.errors import InputError
from kerascov._src.problem import frames
from kerascov._src.problem.checks import keras_model
from kerascov._src.serve.drift import Yardstick
from kerascov._src.serve.layers.frames import in_guards_order
from kerascov._src.serve.layers.guarded import Guarded, columns_in

_MOST_ROWS, _MOST_CATEGORIES, _MOST_NAMED = 5000, 12, 3
_SIGNIFICANCE, _LEAST_NEW = 0.001, 0.05


class Table:
    """A reference frame and one of requests, with the same columns in the same order.

    Attributes:
        names: Those of the columns that hold numbers, which `numbers` gives for both frames.
    """

    def __init__(self, reference: Any, requests: Any, model: Any, seed: int, notes: list[str]) -> None:
        plain = model and keras_model(model.model if isinstance(model, Guarded) else model)
        if plain is not None and frames.takes_columns(plain, reference):
            reference = frames.with_columns(reference, frames.named_inputs(plain), "the model takes")
            requests = frames.with_columns(requests, reference.columns, "the model takes")
        else:
            if isinstance(model, Guarded) and (columns := columns_in(model)):
                reference = in_guards_order(columns, reference)
            if list(requests.columns) != list(reference.columns):
                requests = frames.with_columns(requests, reference.columns, "the reference data has")
                notes.append(matched_by_name(list(reference.columns)))
        self._seed = seed
        self._ours, self._theirs = (
            frame.iloc[np.sort(np.random.default_rng(seed).permutation(len(frame))[:_MOST_ROWS])]
            for frame in (reference, requests)
        )
        for name, frame in (("reference", reference), ("requests", requests)):
            if frame.empty:
                raise InputError(f"{name} is empty: there are no inputs.")
        self.names = [name for name, column in self._ours.items() if _as_numbers(column) is not None]
        self._categories = [name for name in reference.columns if name not in self.names]
        self.numbers = self._matrix(self._ours), self._matrix(self._theirs)

    def _matrix(self, frame: Any) -> np.ndarray:
        """A column of zeros stands in if there are no numbers."""
        matrix = np.zeros((len(frame), len(self.names) or 1), np.float32)
        for position, name in enumerate(self.names):
            if (values := _as_numbers(frame[name])) is None:
                raise InputError(f"The column {name!r} holds numbers in training, and text in the requests.")
            matrix[:, position] = values
        return matrix

    def with_numbers(self, numbers: np.ndarray) -> Any:
        """The requests whose numbers are finite, with these in their place."""
        frame = self._theirs[np.isfinite(self.numbers[1]).all(axis=1)].copy()
        for position, name in enumerate(self.names):
            frame[name] = numbers[:, position]
        for name in self._categories:
            frame[name] = frame[name].astype(object).fillna("")
        return frame

    def new_categories(self) -> str:
        """Advice if a column has far more unseen values than its rarest ones in training foretell, else ""."""
        found = []
        for name in self._categories:
            ours, theirs = (_as_text(frame[name]) for frame in (self._ours, self._theirs))
            counts, new = ours.value_counts(), theirs[~theirs.isin(ours)]
            expected = min(((counts == 1).sum() + 1) / len(ours), 1)  # Good-Turing
            beyond_chance = stats.binom.sf(len(new) - 1, len(theirs), expected) < _SIGNIFICANCE / len(self._categories)
            if beyond_chance and len(new) / len(theirs) > expected + _LEAST_NEW:
                found.append(
                    f"In the column {name!r}, {len(new) / len(theirs):.0%} of the requests hold a value that training "
                    f"lacked, such as {new.mode().iloc[0]!r}, where training had such as {counts.index[0]!r}."
                )
        return f"{' '.join(found[:_MOST_NAMED])} Spell and encode the categories as in training." if found else ""

    def shifts(self, least: float) -> dict[Any, float]:
        """The effect in each column by itself, largest first, where it exceeds both `least` and chance."""
        ours, theirs = (x[np.isfinite(x).all(axis=1)] for x in self.numbers)
        pairs = {name: (ours[:, [i]], theirs[:, [i]]) for i, name in enumerate(self.names)}
        return self._beyond_chance(pairs | self._indicators(), least)

    def category_shifts(self, least: float) -> dict[Any, float]:
        return self._beyond_chance(self._indicators(), least)

    def _indicators(self) -> dict[Any, tuple[np.ndarray, np.ndarray]]:
        pairs = {}
        for name in self._categories:
            ours, theirs = (_as_text(frame[name]) for frame in (self._ours, self._theirs))
            counts = ours.value_counts()[:_MOST_CATEGORIES]
            # A value that is common only by the luck of the sample, as in a column of ids, would seem to have gone.
            if len(common := counts.index[counts >= 10].to_numpy(object)):
                first, second = ((c.to_numpy(object)[:, None] == common).astype(np.float32) for c in (ours, theirs))
                pairs[name] = first, second
        return pairs

    def _beyond_chance(self, pairs: dict[Any, tuple[np.ndarray, np.ndarray]], least: float) -> dict[Any, float]:
        effects = {}
        for name, (ours, theirs) in pairs.items():
            yardstick = Yardstick(ours, self._seed)
            if (effect := yardstick.effect(theirs)) > least and effect > yardstick.by_chance(len(theirs)).max():
                effects[name] = effect
        return dict(sorted(effects.items(), key=lambda item: -item[1]))


def matched_by_name(columns: list[Any]) -> str:
    return (
        "The requests' columns differ from those of training in order or in number, and were matched by name. "
        f"A served model that takes a matrix does not do that: send it {columns}."
    )


def most_shifted(shifts: dict[Any, float]) -> str:
    named = ", ".join(f"{name!r} ({effect:.1f})" for name, effect in list(shifts.items())[:_MOST_NAMED])
    return f" The columns with the largest effect by themselves: {named}." if named else ""


def _as_numbers(column: Any) -> np.ndarray | None:
    import pandas as pd

    if column.dtype.kind not in "fiub":
        column = column.astype(object)
        if pd.api.types.infer_dtype(column) not in ("integer", "floating", "mixed-integer-float", "boolean", "decimal"):
            return None
    with np.errstate(over="ignore"):
        return column.to_numpy(np.float32, na_value=np.nan)


def _as_text(column: Any) -> Any:
    return column.astype(object).fillna("").map(str)
