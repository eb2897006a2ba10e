"""Groups of inputs on which a model does worse than on the rest: by the user's metadata, or by how images look."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from kerascov._src.core.errors import InputError
from kerascov._src.core.statistics import ALPHA, FEWEST, clopper_pearson, fisher_test, holm
from kerascov._src.problem import data
from kerascov._src.problem.data import is_frame
from kerascov._src.problem.frames import check_row_order
from kerascov._src.problem.threats.space import InputSpace

COLUMNS = ("slice", "column", "value", "inputs", "accuracy", "low", "high", "rest", "p_value")
PROPERTIES = ("brightness", "contrast", "sharpness")
_QUANTILES = (0, 0.1, 0.3, 0.7, 0.9, 1)  # narrow at the ends, where trouble usually is
_MOST_VALUES = 10  # a column of numbers with more is cut into ranges
_EXPLAINED = 0.8
_MOST_LISTED = 100


@dataclass(frozen=True)
class WeakSlice:
    slice: str
    column: str
    value: str
    inputs: int
    accuracy: float
    low: float
    high: float
    rest: float  # the accuracy outside it
    p_value: float
    of_images: bool
    wrong: list[str] = field(default_factory=list)  # the names of some of its errors
    shown: list[dict[str, Any]] = field(default_factory=list)


class Sliced(NamedTuple):
    weak: list[tuple[WeakSlice, np.ndarray]]  # each with the rows of its inputs
    tested: int
    too_few: int


def metadata_of(given: Any, x: Any, total: int) -> pd.DataFrame:
    """A row for each of all inputs. A table's own columns serve if nothing is given."""
    if given is None:
        own = data.unpack(x)[0]
        return own if isinstance(own, pd.DataFrame) else pd.DataFrame(index=range(total))
    if not (is_frame(given) or isinstance(given, pd.Series | Mapping)):
        raise InputError(f"slices must be a data frame or a dict of columns; got {type(given).__name__}.")
    try:
        frame = pd.DataFrame({k: np.asarray(v) for k, v in given.items()} if isinstance(given, Mapping) else given)
    except ValueError as error:
        raise InputError(
            f"Each column of slices needs one value for each of the {total:,} inputs. ({error})"
        ) from error
    if len(frame) != total:
        raise InputError(
            f"slices has {len(frame):,} rows, but there are {total:,} inputs. Give a row for each, in order."
        )
    check_row_order(data.unpack(x)[0], given, "slices")
    return frame


def untested_columns(metadata: pd.DataFrame) -> list[str]:
    """A message for each column that has most inputs in slices too small to test."""
    small: Counter[str] = Counter()
    for column, _, rows in _groups(metadata):
        if len(rows) < FEWEST:
            small[column] += len(rows)
    return [
        f"Most values of the column {column!r} have fewer than {FEWEST} inputs, so they were not tested as slices. "
        "Group them, or if they are numbers or dates, write them as 1.5 or 2024-05-31."
        for column, count in small.items()
        if 2 * count > len(metadata)
    ]


def without_labels(metadata: pd.DataFrame, labels: np.ndarray) -> pd.DataFrame:
    """The slices of a column that restates the labels are the classes, which are judged anyway."""
    classes = pd.factorize(labels)[0]
    return metadata.loc[
        :, [not np.array_equal(pd.factorize(one.astype(str))[0], classes) for _, one in metadata.items()]
    ]


def image_properties(space: InputSpace, values: np.ndarray) -> pd.DataFrame:
    """Contrast and sharpness are ratios, so that making an image darker changes its brightness alone."""
    parts = []
    for start in range(0, len(values), 256):
        grey = space.to_images(values[start : start + 256]).mean(axis=3)
        mean, spread = grey.mean(axis=(1, 2)), grey.std(axis=(1, 2))
        edges = sum(np.abs(np.diff(grey, axis=axis)).mean(axis=(1, 2)) for axis in (1, 2)) / 2
        parts.append(np.stack([mean, spread / (np.abs(mean) + 1e-6), edges / (spread + 1e-6)], axis=1))
    return pd.DataFrame(np.concatenate(parts), columns=list(PROPERTIES))


def weak_slices(metadata: pd.DataFrame, properties: pd.DataFrame | None, right: np.ndarray) -> Sliced:
    """Those significantly below the rest, worst first."""
    groups = [(False, *group) for group in _groups(metadata)]
    groups += [] if properties is None else [(True, *group) for group in _groups(properties)]
    tested = [group for group in groups if FEWEST <= len(group[-1]) < len(right)]
    sizes, hits = (np.array([way(right[group[-1]]) for group in tested], int) for way in (len, np.sum))
    rest = right.sum() - hits, len(right) - sizes
    adjusted = holm(fisher_test(hits, sizes, *rest))
    weak = []
    for at in np.flatnonzero(adjusted <= ALPHA):
        of_images, column, value, rows = tested[at]
        figures = sizes[at], hits[at] / sizes[at], *clopper_pearson(hits[at], sizes[at]), rest[0][at] / rest[1][at]
        weak.append((WeakSlice(f"{column}: {value}", column, value, *figures, adjusted[at], of_images), rows))
    weak = sorted(weak, key=lambda found: found[0].high)[:_MOST_LISTED]

    def rank(found: tuple[WeakSlice, np.ndarray]) -> tuple[float, bool]:
        """The user's own slice comes before a property that only describes it."""
        one, rows = found
        named = ((other, theirs) for other, theirs in weak if one.of_images and not other.of_images)
        holding = [other.high for other, theirs in named if np.isin(rows, theirs).mean() >= _EXPLAINED]
        return max(one.high, min(holding, default=0)), one.of_images

    return Sliced(sorted(weak, key=rank), len(tested), sum(len(group[-1]) < FEWEST for group in groups))


def _groups(frame: Any) -> Iterator[tuple[str, str, np.ndarray]]:
    """(column, value, rows)."""
    for name, column in frame.reset_index(drop=True).items():
        known = column.dropna().infer_objects()
        if known.dtype.kind in "iufMm" and len(known.unique()) > _MOST_VALUES:
            # Equal values stay in one range, also where they hold several quantiles.
            shares = (known.rank() - 0.5) / len(known)
            parts = [part for _, part in known.groupby(np.digitize(shares, _QUANTILES))]
            words = _in_words({end for part in parts for end in (part.min(), part.max())})
            for part in parts:
                ends = dict.fromkeys(words[end] for end in (part.min(), part.max()))
                yield str(name), " to ".join(ends), part.index.to_numpy()
        else:
            for value, rows in known.groupby(known.astype(str)).indices.items():
                yield str(name), str(value), known.index.to_numpy()[rows]
        if len(known) < len(column):
            yield str(name), "missing", np.flatnonzero(column.isna())


def _in_words(ends: set[Any]) -> dict[Any, str]:
    """With three digits of the span between them, so that a narrow range far from zero keeps its ends apart."""
    floats = [float(end) for end in ends if isinstance(end, float | np.floating) and np.isfinite(end)]
    if not floats:
        return {end: str(end).removesuffix(" 00:00:00") for end in ends}
    # The middle ends, since one outlier would widen the span.
    span = np.subtract(*np.quantile(floats, [0.75, 0.25])) or 1
    decimals = max(2 - int(np.floor(np.log10(span))), 0)
    return {end: np.format_float_positional(end, decimals, trim="-") for end in ends}
