"""Choosing the cases of a pool by their scores. Each strategy returns exactly as many as were asked for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from kerascov._src.core.context import Cost, RunContext
from kerascov._src.core.errors import InputError, one_of, whole_number
from kerascov._src.core.random import keys
from kerascov._src.core.results import Result, frame_of
from kerascov._src.core.statistics import sampler
from kerascov._src.measure import scores as scoring
from kerascov._src.measure.diversity import diverse
from kerascov._src.measure.surprise import Scorer
from kerascov._src.problem import data, frames
from kerascov._src.problem.checks import keras_model
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.base import ContinuousThreat, ThreatModel, check_threat
from kerascov._src.problem.threats.lp import Threat, for_inputs
from kerascov._src.problem.threats.space import InputSpace

SURPRISE = ("dsa", "lsa", "mdsa")
SCORES = ("fol", "zol", *scoring.UNCERTAINTY, *SURPRISE)
STRATEGIES = ("top", "be_st", "km_st", "diverse", "random")
_CANDIDATES, _FEWEST_CANDIDATES = 10, 2000  # for each case of a diverse choice, and in all


def _checked(scores: Any, n: int) -> np.ndarray:
    try:
        values = np.asarray(scores, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"Scores must be numbers: {error}.") from error
    if values.ndim != 1:
        raise InputError(f"Expected one score per case; got shape {values.shape}.")
    if np.isnan(values).any():
        raise InputError(f"The score of case {np.argmax(np.isnan(values))} is NaN. Leave such cases out.")
    check_size(n, len(values))
    return values


def check_size(n: int, pool: int) -> None:
    if whole_number("n", n, 0) > pool:
        raise InputError(f"Cannot select {n} cases from a pool of {pool}. Lower n, or generate more cases.")


def top(scores: ArrayLike, n: int, *, seed: int | None = None) -> np.ndarray:
    """Take the cases with the highest scores.

    Args:
        seed: Breaks ties at random. Without one they go to the lower index.

    Returns:
        Their indices, highest score first.

    Example:
        ```python
        kc.selection.top([0.1, 0.9, 0.5, 0.3], 2)  # [1, 2]
        ```
    """
    values = _checked(scores, n)
    order = tie_order(np.arange(len(values)), seed)
    return order[np.argsort(-values[order], kind="stable")[:n]]


def be_st(scores: ArrayLike, n: int, *, seed: int | None = 0) -> np.ndarray:
    """RobOT's bi-end strategy: take half of the cases from each end of the scores.

    Args:
        seed: Breaks ties, since most clipped FOLs are 0 and pools are often sorted by class. With None they go to the
            lower index.

    Returns:
        The indices of the ⌈n/2⌉ highest scores, then those of the ⌊n/2⌋ lowest.

    Example:
        ```python
        kc.selection.be_st([0.1, 0.9, 0.5, 0.3], 2)  # [1, 0]
        ```
    """
    values = _checked(scores, n)
    highest, rising = top(values, n - n // 2, seed=seed), top(-values, len(values), seed=seed)
    return np.concatenate([highest, rising[~np.isin(rising, highest)][: n // 2]])


def tie_order(indices: np.ndarray, seed: int | None) -> np.ndarray:
    """Positions in `indices`, in the order in which they win ties. It is the same for any part of a pool."""
    return np.argsort(indices if seed is None else keys(seed, indices, "ties"), kind="stable")


def random(scores: ArrayLike | int, n: int, *, seed: int = 0) -> np.ndarray:
    """Draw cases uniformly: the baseline for any other strategy.

    Args:
        scores: One number for each case, or the number of cases.

    Returns:
        That many distinct indices.

    Example:
        ```python
        kc.selection.random(100, 5)
        ```
    """
    pool = whole_number("The pool size", scores, 0) if np.ndim(scores) == 0 else len(np.asarray(scores))
    return top(lots(np.arange(pool), seed), n)


def lots(indices: np.ndarray, seed: int) -> np.ndarray:
    return keys(seed, indices, "selection")


def sections_of(scores: np.ndarray, k: int) -> np.ndarray:
    if not np.isfinite(scores).all():
        raise InputError(f"KM-ST needs finite scores; that of case {np.argmin(np.isfinite(scores))} is not.")
    span = np.ptp(scores) if len(scores) else 0
    if span == 0:
        return np.zeros(len(scores), int)
    return np.minimum((k * (scores - scores.min()) / span).astype(int), k - 1)


def km_st(scores: ArrayLike, n: int, *, sections: int = 4, seed: int = 0) -> np.ndarray:
    """RobOT's k-multisection strategy: draw equally many cases at random from each section of the scores' range.

    What the sections cannot give is drawn uniformly from the cases left.

    Args:
        sections: How many equal parts the range has.

    Returns:
        That many distinct indices.

    Example:
        ```python
        kc.selection.km_st(kc.selection.margin(model, x), 8, sections=4)
        ```
    """
    values, k = _checked(scores, n), whole_number("sections", sections)
    shuffled = random(values, len(values), seed=seed)
    section = sections_of(values, k)[shuffled]
    chosen = np.concatenate([shuffled[section == number][: n // k] for number in range(k)])
    # A second shuffle: what is left of the first is not in uniform order.
    rest = top(keys(seed, np.arange(len(values)), "filling"), len(values))
    return np.concatenate([chosen, rest[~np.isin(rest, chosen)][: n - len(chosen)]])


@dataclass(frozen=True, eq=False, repr=False)
class Selected(Result):
    """The cases that `select` chose.

    Attributes:
        x: Their inputs.
        y: Their labels, or None if the pool had none.
        x0: Their clean forms, or None if the pool had none.
        scores: The score of each.
        indices: Their positions in the data, or in its `file_paths`. For any other dataset that shuffles, they are
            those of the pass that was made.
        files: Their files, if the data names them as Keras's folder loaders do.
        predicted: For a classifier, the class that it gives each.
        threat: The one that the cases were made under, if the pool says.
        pool_size: How many cases were scored.
        by: The name of the score.
        strategy: The name of the strategy.
        per_section: For "km_st", how many of the pool's cases each section has.
        filled: For "km_st", how many were drawn outside the sections' quotas.
    """

    x: Any
    y: Any
    scores: np.ndarray
    x0: Any = field(repr=False)
    indices: np.ndarray = field(repr=False)
    threat: Threat | None = field(repr=False)
    space: InputSpace | None = field(repr=False)
    pool_size: int
    by: str
    strategy: str
    per_section: tuple[int, ...] | None
    filled: int | None
    cost: Cost
    files: np.ndarray | None = field(default=None, repr=False)
    predicted: np.ndarray | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.scores)

    def to_frame(self) -> Any:
        predicted = {} if self.predicted is None else {"predicted": self.predicted}
        return frame_of({"index": self.indices, **predicted, self.by: self.scores}, self.files)


@dataclass(frozen=True, eq=False, repr=False)
class Cases(Result):
    """A pool put together from several results."""

    x: Any
    y: np.ndarray
    x0: Any


def check_choice(by: str, strategy: str | None) -> tuple[str, str]:
    by = one_of("by", by, SCORES)
    return by, one_of("strategy", strategy or ("be_st" if by == "fol" else "top"), STRATEGIES)


def parts_of(cases: Any) -> tuple[Any, Any, Any]:
    """(x, y, x0) of a result, of a tuple (x, y), of inputs alone, or of a dataset."""
    if isinstance(cases, Result) and hasattr(cases, "x"):
        return cases.x, getattr(cases, "y", None), getattr(cases, "x0", None)
    return *data.unpack(cases), None


def select(
    model: Any,
    cases: Any,
    n: int,
    by: str = "deep_gini",
    strategy: str | None = None,
    threat: Any = None,
    *,
    reference: Any = None,
    sections: int = 4,
    clipped: bool = False,
    batch_size: int | None = None,
    seed: int = 0,
) -> Selected:
    """Score a pool of cases in one pass, and choose those most worth labelling or training on.

    Args:
        cases: The pool: the result of an attack or a fuzzer, `(x, y)`, inputs alone, or a batched dataset.
        by: The score: "fol", "zol", "deep_gini", "entropy", "margin", or the surprise "dsa", "lsa" or "mdsa". Of a
            multi-label model or a segmenter, the three uncertainties are means over labels or pixels. A regression has
            none, and is chosen by "zol" in place of the default.
        strategy: How scores become a choice: "top", "be_st", "km_st", "diverse" or "random". By default "be_st" for
            "fol" and "top" for the rest. "diverse" is for a classifier, and passes over near-duplicates.
        threat: For "fol"; by default the one that the cases were made under.
        reference: For the surprise scores, the training inputs.
        sections: For "km_st", how many equal parts the range of scores has.
        clipped: For "fol" and "zol", clip probabilities at 1e-7 as RobOT's experiments did. FOL is then 0 for the cases
            that the model is surest of.
        seed: Draws the cases of "km_st" and "random", and breaks ties between equal scores.

    Returns:
        A `Selected`, which holds the cases themselves.

    Example:
        ```python
        chosen = kc.selection.select(model, (x_val, y_val), 20, by="deep_gini")
        print(chosen.x.shape, chosen.indices)
        ```
    """
    run, (by, strategy) = RunContext(), check_choice(by, strategy)
    if clipped and by not in ("fol", "zol"):
        raise InputError(f"Only FOL and ZOL can be clipped, not {by}. Select by 'fol', or leave out clipped.")
    if by in SURPRISE and reference is None:
        raise InputError(f"Selecting by {by} needs the training inputs: pass reference=x_train.")
    (x, y, x0), n = parts_of(cases), whole_number("n", n, 0)
    made_under = getattr(cases, "threat", None) if isinstance(cases, Result) else None
    stated = threat or made_under
    if by == "fol" or stated:
        check_threat(stated, ContinuousThreat if by == "fol" else ThreatModel, "FOL")
    if not (stated and stated.encoding):
        x, x0 = (frames.in_order_for(keras_model(model), reference, part) for part in (x, x0))
    problem = Problem(model, x, y, stated, gradients=by == "fol", batch_size=batch_size)
    if made_under and len(roots := getattr(cases, "seed_index", ())):  # a fuzzer's mask has a row per seed
        same, made_under = stated is made_under, for_inputs(made_under, problem.shape, roots)
        problem = problem.under(made_under, by == "fol") if same else problem
    if strategy == "diverse":
        problem.check_classes("A diverse choice")
    if problem.source.length is not None:
        check_size(n, problem.source.length)
    given, x0 = x0, scoring.clean_forms(problem, x0)
    surprise = None
    if by in SURPRISE:
        known = problem.read(reference).whole().x if stated and stated.encoding else reference
        surprise = Scorer(model, known, by, None, batch_size)
    if by == "deep_gini" and problem.source.first.y is not None and not scoring.has_uncertainty(problem):
        by = "zol"

    def score(chunk: data.Batch) -> np.ndarray:
        if by == "fol":
            return scoring.fol_of(problem, scoring.seeds_of(problem, chunk, x0), chunk.x, clipped=clipped)
        if by == "zol":
            labels = None if chunk.y is None else problem.objective.labels(chunk.y, chunk.indices)
            return scoring.zol_of(problem, chunk._replace(y=labels), clipped)
        return surprise(chunk.x) if surprise else scoring.uncertainty_of(by, problem, chunk)

    kept = max(_CANDIDATES * n, _FEWEST_CANDIDATES) if strategy == "diverse" else n
    parts, size = _contenders(problem.source.chunks(), score, kept, strategy, seed)
    scores, indices = _scores(parts)
    check_size(n, size)
    per_section = filled = None
    if strategy == "km_st":
        chosen = km_st(scores, n, sections=sections, seed=seed)
        counts = np.bincount(sections_of(scores, sections), minlength=sections)
        per_section, filled = tuple(counts.tolist()), n - int(np.minimum(counts, n // sections).sum())
    elif strategy == "random":
        chosen = top(lots(indices, seed), n)
    elif strategy == "diverse":
        chosen = top(_ranks(scores, indices, strategy, seed), min(kept, len(scores)))
        chosen = chosen[diverse(problem, _rows(parts, chosen)["x"], n, sampler(seed))]
        run.spend(Cost(2 * min(kept, len(scores))))
    else:
        order = tie_order(indices, seed)
        chosen = order[{"top": top, "be_st": be_st}[strategy](scores[order], n, seed=None)]
    taken = _rows(parts, chosen)
    predicted = problem.predict(taken["x"]) if problem.classes and n else None
    cost = Cost(
        run.cost.forward + size + (surprise.references if surprise else 0), size if by == "fol" else 0, run.seconds
    )
    rows = taken["indices"]
    return Selected(
        **taken | {"x": problem.source.presented(taken["x"], rows)},
        x0=None if x0 is None else problem.read(given).presented(data.take(x0, rows), rows),
        files=problem.source.files_at(rows),
        threat=for_inputs(made_under, problem.shape, rows) if made_under and n else made_under,
        space=getattr(made_under or cases, "space", None) if isinstance(cases, Result) else None,
        predicted=predicted,
        pool_size=size,
        by=by,
        strategy=strategy,
        per_section=per_section,
        filled=filled,
        cost=cost,
    )


def _contenders(
    chunks: Iterator[data.Batch], score: Callable[[data.Batch], np.ndarray], n: int, strategy: str, seed: int
) -> tuple[list[dict[str, Any]], int]:
    """The cases that may still be chosen, in their order, and the size of the pool.

    KM-ST cannot place a case before it knows the range of all scores, so it keeps every one.
    """
    parts: list[dict[str, Any]] = []
    for chunk in chunks:
        scores = score(chunk)
        if np.isnan(scores).any():
            raise InputError(f"The score of case {chunk.indices[np.argmax(np.isnan(scores))]} is NaN. Leave it out.")
        parts.append({"x": chunk.x, "y": chunk.y, "scores": scores, "indices": chunk.indices})
        if strategy != "km_st" and sum(len(part["scores"]) for part in parts) > 4 * n:
            scores, indices = _scores(parts)
            ranks = _ranks(scores, indices, strategy, seed)
            order = tie_order(indices, None if strategy == "random" else seed)
            kept = np.union1d(*(order[top(side * ranks[order], n)] for side in (1, -1)))
            parts = [_rows(parts, kept)]
    return parts, int(chunk.indices[-1]) + 1


def _ranks(scores: np.ndarray, indices: np.ndarray, strategy: str, seed: int) -> np.ndarray:
    """A diverse choice is among a sample weighted by the score, since the very highest may all be copies of a few."""
    if strategy != "diverse":
        return lots(indices, seed).astype(float) if strategy == "random" else scores
    return np.maximum(scores, 1e-300) / -np.log((lots(indices, seed) + 2.0**31 + 0.5) / 2**32)


def _scores(parts: list[dict[str, Any]]) -> tuple[np.ndarray, np.ndarray]:
    return data.concatenate([(part["scores"], part["indices"]) for part in parts])


def _rows(parts: list[dict[str, Any]], rows: np.ndarray) -> dict[str, Any]:
    """Rows of the parts laid end to end. They may be views of a large pool, which must not be copied."""
    order, ends = np.argsort(rows), np.cumsum([len(part["scores"]) for part in parts])
    groups = np.split(rows[order], np.searchsorted(rows[order], ends[:-1]))
    taken = [data.take(part, group - start) for part, group, start in zip(parts, groups, [0, *ends], strict=False)]
    return data.take(data.concatenate(taken), np.argsort(order))
