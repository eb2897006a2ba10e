"""`diagnose`: why do requests differ from training inputs? The fix that removes the difference names the cause."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from scipy import stats

from kerascov._src.backend import layers_of
from kerascov._src.core.errors import InputError, real_number, whole_number
from kerascov._src.core.results import Result
from kerascov._src.core.statistics import sampler
from kerascov._src.problem import data, frames
from kerascov._src.problem.checks import keras_model
from kerascov._src.problem.data import is_frame
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.source import Source
from kerascov._src.serve import channels, fixes
from kerascov._src.serve.fixes import Fix, Yardstick, planes_of, pooled
from kerascov._src.serve.layers.guarded import Guarded, columns_in, in_guards_order, task_of, vocabularies

_MOST_RECORDS, _MOST_CATEGORIES, _MOST_NAMED = 5000, 12, 3
_CATEGORY_SIGNIFICANCE, _LEAST_NEW = 0.001, 0.05


class FramePair:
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
            frame.iloc[np.sort(sampler(seed).permutation(len(frame))[:_MOST_RECORDS])]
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
            beyond_chance = stats.binom.sf(len(new) - 1, len(theirs), expected) < _CATEGORY_SIGNIFICANCE / len(
                self._categories
            )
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


_LEAST_REFERENCE = 20
_MOST_ROWS, _MOST_VALUES = 5000, 20_000_000
_SIGNIFICANCE = 0.001
_MIN_EFFECT, _MIN_PAIRED_EFFECT = 0.8, 0.02
_EXPLAINED = 0.5  # a fix names the cause if it leaves at most this share of the effect
_NO_FIX = "No usual mistake explains it. The requests may be of another kind than the training data: look at some."
_RENUMBERED = "The ids that were frequent in training are rare here. Use the tokenizer and vocabulary of training."


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(Result):
    """How requests differ from training inputs, and why.

    Attributes:
        cause: None, "scale", "channel_order", "normalisation", "inverted", "layout", "resize", "vocabulary", for
            channels of a series "stuck", "resampled" or "shifted", or "drift" if none of those explains the difference.
        fix: What to do to the requests.
        effect: The size of the difference in standard deviations; infinite if the shapes differ. Unseen categories
            do not add to it, so it may be 0 for "vocabulary".
        remaining: The effect once the fix is applied. NaN where the fix cannot be tried here, as for "vocabulary".
        p_value: How often chance alone gives this effect. None where nothing was left to chance.
        detectable: The least effect that this many rows could have shown.
        changed: The share of predictions that the fix changes; for a task, the share that would fail if the fixed
            requests' predictions were the labels. None without a model or a fix, or if the model cannot take the
            requests at all.
        inputs: How many requests were compared.
        reference_inputs: How many training inputs they were compared with.
        notes: What limits the finding, such as too few rows.
    """

    cause: str | None
    fix: str
    effect: float
    remaining: float
    p_value: float | None
    detectable: float
    changed: float | None
    inputs: int
    reference_inputs: int
    notes: list[str]


def diagnose(
    reference: Any,
    requests: Any,
    model: Any = None,
    *,
    files: Sequence[Any] | None = None,
    min_effect: float | None = None,
    batch_size: int | None = None,
    seed: int = 0,
) -> Diagnosis:
    """Name the likely cause of a difference between what a model was trained on and what it is sent.

    Of a dataset, the first 5,000 rows are read. Data frames are matched by column name.

    Args:
        reference: Training inputs, as the model gets them. Or, with `files`, the preprocessing function of training,
            from one raw file to one input.
        requests: Request inputs, of which 200 are enough. Or, with `files`, the preprocessing function of serving.
        model: Optional, to report the share of predictions that change.
        files: Whatever both functions take, such as paths or bytes.
        min_effect: A smaller difference is no skew, however many rows show it. By default 0.8 standard deviations
            between samples, and 0.02 between two functions on the same files.

    Returns:
        A `Diagnosis`.

    Example:
        ```python
        found = kc.serving.diagnose(x_train, 255 * x_val)
        print(found.cause, found.fix)
        ```
    """
    seed, paired, notes = whole_number("seed", seed, 0), files is not None, list[str]()
    least = (
        (_MIN_PAIRED_EFFECT if paired else _MIN_EFFECT)
        if min_effect is None
        else real_number("min_effect", min_effect, 0)
    )
    if (callable(reference), callable(requests)) != (paired, paired):
        raise InputError("Pass two sets of inputs, or two preprocessing functions together with files=.")
    pair, table, names = [data.unpack(part)[0] for part in (reference, requests)], None, list[Any]()
    if files is not None:
        ours, theirs = _preprocessed(reference, files), _preprocessed(requests, files)
    elif all(map(is_frame, pair)):
        table = FramePair(pair[0], pair[1], model, seed, notes)
        (ours, theirs), names = table.numbers, table.names
    else:
        if isinstance(model, Guarded) and (names := columns_in(model) or []):
            if is_frame(pair[1]) and list(map(str, pair[1].columns)) != names:
                notes.append(matched_by_name(names))
            pair = [in_guards_order(names, part) for part in pair]
        ours, theirs = _rows("reference", pair[0], seed), _rows("requests", pair[1], seed)
        # The requests' names need not be those that training had in the same places.
        names = list(pair[0].columns) if is_frame(pair[0]) else names
    ours, theirs = _finite(ours, theirs, paired, notes)
    if not paired and len(ours) < _LEAST_REFERENCE:
        raise InputError(f"{len(ours)} training inputs are too few to compare with. Give 1,000 or more if you can.")

    view = _View(ours.shape[1:])
    measure, chance = _paired(view.of(ours)) if paired else _unpaired(view.of(ours), len(theirs), seed)
    detectable = max(least, float(np.quantile(chance, 1 - _SIGNIFICANCE)))
    if not paired and (detectable > 1.25 * least or len(theirs) < 30):
        notes.append(
            f"{len(theirs):,} requests against {len(ours):,} training inputs are too few to show an effect below "
            f"{detectable:.1f}, or to be sure of a cause. Give 200 and 1,000, or more."
        )
    found = Diagnosis(None, "", math.inf, math.inf, None, detectable, None, len(theirs), len(ours), notes)
    if theirs.shape[1:] != ours.shape[1:]:
        return _of_shape(found, theirs, view, measure)

    effect = measure(view.of(theirs))
    p_value = None if paired else float((1 + (chance >= effect).sum()) / (1 + len(chance)))
    found = dataclasses.replace(found, effect=effect, remaining=effect, p_value=p_value)
    ids = _are_ids(ours, theirs, model, view)
    renumbered = _RENUMBERED if ids and fixes.numbered_otherwise(ours, theirs) else ""
    if advice := renumbered or (table and table.new_categories()):
        return dataclasses.replace(found, cause="vocabulary", fix=advice, remaining=math.nan)

    def changed(fixed: np.ndarray) -> float | None:
        sent, mended = (x if table is None else table.with_numbers(x) for x in (theirs, fixed))
        return _changed(model, sent, mended, batch_size, notes)

    fix = None
    if effect > detectable and not ids:
        fix = _best(view.of(ours), view.of(theirs), measure, effect, detectable, paired, names)
    may_be_a_sensor = channels.is_series(view.shape) and not (ids or paired) and (fix is None or fix.freedom)
    if may_be_a_sensor and (faulty := channels.faulty_channels(ours, theirs, least)):
        (cause, advice, undo, _), effect = faulty[0], max(effect, faulty[1])
        found = dataclasses.replace(found, cause=cause, fix=advice, effect=effect, remaining=math.nan, p_value=None)
        if cause != "shifted":  # what a sensor did not record cannot be put back
            return found
        return dataclasses.replace(found, remaining=measure(view.of(undo(theirs))), changed=changed(undo(theirs)))
    if effect <= detectable:
        if table and (shifts := table.category_shifts(detectable)):
            effect, advice = max(shifts.values()), _NO_FIX + most_shifted(shifts)
            return dataclasses.replace(found, cause="drift", fix=advice, effect=effect, remaining=effect, p_value=None)
        return dataclasses.replace(found, changed=changed(ours if paired else theirs))
    fixed = ours if paired else fix and view.back(fix.apply(view.of(theirs)))
    return dataclasses.replace(
        found,
        cause=fix.cause if fix else "drift",
        fix=fix.advice if fix else _NO_FIX + most_shifted(table.shifts(least / 2) if table else {}),
        remaining=measure(fix.apply(view.of(theirs))) if fix else effect,
        changed=None if fixed is None else changed(fixed),
    )


def _are_ids(ours: np.ndarray, theirs: np.ndarray, model: Any, view: "_View") -> bool:
    """Ids have no units, so no scaling can be their mistake. Without an Embedding, they are told by their values."""
    if any((x != np.round(x)).any() for x in (ours, theirs)):
        return False
    if model is not None:
        plain = keras_model(model.model if isinstance(model, Guarded) else model)
        embeds = any(isinstance(layer, keras.layers.Embedding) for layer in layers_of(plain))
        if any(vocabularies(plain, 1)) or (embeds and not view.is_image):
            return True
    return not view.is_image and fixes.look_like_ids(view.of(ours), view.of(theirs))


class _View:
    """Inputs of one shape as channels-last images, or else as a table."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self._first = len(shape) == 3 and shape[0] <= 4 < shape[2]
        sides = shape[1:] if self._first else shape[:2]
        self.is_image = len(shape) in (2, 3) and min(sides) >= 8

    def of(self, x: np.ndarray) -> np.ndarray:
        if not self.is_image:
            return x.reshape(len(x), -1)
        return x[..., None] if x.ndim == 3 else np.moveaxis(x, 1, 3) if self._first else x

    def back(self, x: np.ndarray) -> np.ndarray:
        return (np.moveaxis(x, 3, 1) if self.is_image and self._first else x).reshape(-1, *self.shape)


Measure = Callable[[np.ndarray], float]


def _unpaired(reference: np.ndarray, rows: int, seed: int) -> tuple[Measure, np.ndarray]:
    yardstick = Yardstick(reference, seed)
    return lambda x: yardstick.effect(x.astype(np.float32, copy=False)), yardstick.by_chance(rows)


def _paired(reference: np.ndarray) -> tuple[Measure, np.ndarray]:
    spread = reference.std(axis=None if reference.ndim == 4 else 0)
    spread = np.where(spread > 0, spread, np.maximum(np.abs(reference).max(axis=0), 1))
    return lambda x: float(np.sqrt(np.square((x - reference) / spread).mean())), np.zeros(1)


def _best(
    ours: np.ndarray,
    theirs: np.ndarray,
    measure: Measure,
    effect: float,
    detectable: float,
    paired: bool,
    names: list[Any],
) -> Fix | None:
    # A factor for each column would explain swapped columns too.
    orders = [(measure(fix.apply(theirs)), fix) for fix in fixes.reorderings(ours, theirs, names)]
    if orders and (least := min(left for left, _ in orders)) <= detectable:
        return next(fix for left, fix in orders if left <= min(1.25 * least, detectable))
    tried = [(measure(fix.apply(theirs)), fix) for fix in fixes.candidates(ours, theirs, paired, names)]
    # What was fitted to the requests must remove the difference, since it takes something off any drift.
    good = [
        (left, fix)
        for left, fix in tried
        if left <= _EXPLAINED * effect and (left <= detectable or not fix.freedom or fix.cause == "resize")
    ]
    if paired and ours.ndim == 4 and not any(left <= detectable for left, _ in good):
        # Resizing moves detail about, and leaves the means of large blocks alone.
        difference = theirs - ours
        if pooled(planes_of(difference)).std() + abs(difference.mean()) < 0.4 * difference.std():
            advice = "Only fine detail differs. Decode, interpolate and antialias as training did."
            return Fix("resize", advice, lambda _: ours)
    return min(
        good,
        key=lambda entry: math.hypot(entry[0], detectable / 2) + 0.08 * detectable * entry[1].freedom,
        default=(0, None),
    )[1]


def _of_shape(found: Diagnosis, theirs: np.ndarray, view: _View, measure: Measure) -> Diagnosis:
    shape, said = theirs.shape[1:], f"The requests have shape {theirs.shape[1:]}, and training inputs {view.shape}."
    tried = [(measure(view.of(fix.apply(theirs))), fix) for fix in fixes.reshapings(shape, view.shape)]
    if not tried and view.is_image and len(shape) in (2, 3):
        wanted = view.of(np.empty((0, *view.shape))).shape[1:]
        if fix := fixes.refitting(view.of(theirs).shape[1:], wanted):
            tried = [(measure(fix.apply(view.of(theirs))), fix)]
    if not tried:
        single = " That is one input without its batch axis." if theirs.shape == view.shape else ""
        return dataclasses.replace(found, cause="layout", fix=said + single)
    left, fix = min(tried, key=lambda entry: entry[0])
    more = [] if left <= found.detectable else ["A difference remains after that fix. Apply it, and diagnose again."]
    return dataclasses.replace(
        found, cause=fix.cause, fix=f"{said} {fix.advice}", remaining=left, notes=found.notes + more
    )


def _rows(name: str, x: Any, seed: int) -> np.ndarray:
    rows = Source(None, x).head(_MOST_ROWS).x if data.is_stream(x) else data.as_arrays(data.unpack(x)[0], 1)
    if not isinstance(rows, np.ndarray):
        raise InputError(f"{name} must be one array. For a model with several inputs, diagnose each in turn.")
    if not rows.size:
        raise InputError(f"{name} is empty: there are no inputs.")
    most = int(np.clip(_MOST_VALUES // np.size(rows[0]), 200, _MOST_ROWS))
    return _numeric(name, rows[np.sort(sampler(seed).permutation(len(rows))[:most])])


def _numeric(name: str, rows: np.ndarray) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            return rows.astype(np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must hold numbers, as the model gets them. Decode images first.") from error


def _preprocessed(function: Callable[[Any], Any], files: Sequence[Any]) -> np.ndarray:
    name, rows = getattr(function, "__name__", "a function"), [np.asarray(function(file)) for file in files]
    if not rows:
        raise InputError("files is empty: there is nothing to compare.")
    if len(shapes := {row.shape for row in rows}) > 1:
        raise InputError(f"{name} gives inputs of several shapes, such as {sorted(shapes)[:2]}. It must resize them.")
    stacked = np.stack(rows)
    return _numeric(f"The result of {name}", stacked[:, 0] if stacked.ndim == 5 and stacked.shape[1] == 1 else stacked)


def _finite(ours: np.ndarray, theirs: np.ndarray, paired: bool, notes: list[str]) -> tuple[np.ndarray, np.ndarray]:
    sound, usable = (np.isfinite(x).reshape(len(x), -1).all(axis=1) for x in (ours, theirs))
    if not sound.all() or not usable.any():
        which = "Every request" if sound.all() else "A training input"
        raise InputError(f"{which} holds NaN or infinity. Look for a division by zero in its preprocessing.")
    if not usable.all():
        notes.append(f"{(~usable).sum():,} of {len(usable):,} requests hold NaN or infinity, and were left out.")
    return ours[usable] if paired else ours, theirs[usable]


def _changed(model: Any, sent: Any, fixed: Any, batch_size: int | None, notes: list[str]) -> float | None:
    if model is None:
        return None
    if isinstance(model, Guarded) and (model := task_of(model)) is None:
        notes.append("A guard does not keep a Task's functions. For the share of changed predictions, pass the Task.")
        return None
    sent, fixed = (Source(model, x).whole().x for x in (sent, fixed))
    problem, changed = Problem(model, fixed, batch_size=batch_size), []
    size = problem.batch_size
    for start in range(0, data.count(fixed), size):  # masks are large
        before, after = data.take((sent, fixed), slice(start, start + size))
        outputs = problem.objective.decision(problem.predict_logits(before, start))
        changed.append(problem.objective.failed(outputs, problem.predict(after)))
    return float(np.concatenate(changed).mean())
