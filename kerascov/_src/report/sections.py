"""What a section of an audit is, what it is made from, and its way to JSON and back."""

import dataclasses
import math
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from types import UnionType
from typing import Any, ClassVar

import numpy as np

from kerascov._src.core.errors import InputError
from kerascov._src.problem import data
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.base import ThreatModel
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.report.clean_pass import CleanPass
from kerascov._src.report.slices import Sliced
from kerascov._src.search.evaluation.curve import RobustnessCurve
from kerascov._src.search.evaluation.evaluate import Evaluation
from kerascov._src.search.fuzzing.findings import Findings

#: One input as the gallery shows it: a caption, and pictures, curves, cells or text.
Case = dict[str, Any]
#: The columns of a table, by name.
Columns = dict[str, Any]


class Names:
    def __init__(
        self, classes: Sequence[str] | None, count: int, inputs: Sequence[str] | None, total: int, indices: np.ndarray
    ) -> None:
        for argument, given, wanted in (("class_names", classes, count), ("input_names", inputs, total)):
            if given is not None and len(given) != wanted:
                raise InputError(f"{argument} has {len(given):,} names, but {wanted:,} are needed.")
        self.classes = [str(name) for name in (range(count) if classes is None else classes)]
        every = None if inputs is None else list(inputs)
        self.inputs = [f"#{index}" if every is None else str(every[index]) for index in indices]


@dataclass(frozen=True)
class Call:
    """What `audit` was given, and the sizes that it chose."""

    name: str | None
    threats: dict[str, ThreatModel]
    listed: bool
    own_slices: bool
    seed: int
    time_limit: float | None
    plan: dict[str, int]

    @property
    def space(self) -> InputSpace:
        return next(iter(self.threats.values())).space


@dataclass(frozen=True)
class Worst:
    variation: str
    accuracy: float


@dataclass(frozen=True)
class FurtherThreat:
    """Only a sweep, which tries every variation, has a mean, a worst variation and a grid."""

    name: str
    text: str
    identity: str
    inputs: int
    clean_accuracy: float
    robust_accuracy: Any  # None if no input was decided
    interval: Any
    gallery: list[Case]
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    held: Any = None  # for each input, a digit for whether it held, or the share of variations under which it did
    mean_accuracy: Any = None
    worst: Worst | None = None
    grid: dict[str, Any] | None = None


@dataclass(frozen=True, eq=False)
class Measured:
    """What an audit's stages found. Rows are those of `sample`, and the attacked ones come first."""

    call: Call
    problem: Problem
    sample: data.Batch
    total: int  # the inputs that the sample was drawn from
    names: Names
    labels: np.ndarray  # the class of each row of `clean`
    clean: CleanPass
    verdict: Evaluation
    curve: RobustnessCurve | None
    fuzzed: Findings | None
    flatness: np.ndarray
    slices: Sliced
    features: list[tuple[str, float, int]]  # a column, the share that it undoes alone, and of how many inputs
    gallery: list[Case]
    attack_metrics: Any
    further: list[FurtherThreat]


class Section:
    """A part of an audit. A subclass in `clean_sections` or `threat_sections` is in the JSON file and the HTML page.

    Nothing looks for one in any other module. The Markdown summary draws no sections, but only the key figures and the
    findings of `wording`.

    Attributes:
        key: Its name in the JSON file, and as an attribute of the record.
        title: Its heading. A section without one is only stored.
        about: A template for the line under the heading.
        template: HTML, in which `section` is its value and `audit` the whole record.
        shown_if: An expression over the same two.
        absent: What stands for it in a comparison, beside an audit that does show it.
        place: On the page: among the "clean" figures, "beside" the curve, among the "attacks", in the "details",
            or "last".
        together: Whether one template draws both audits of a comparison, which it finds in `audits`.
    """

    key: ClassVar[str]
    title: ClassVar[str] = ""
    about: ClassVar[str] = ""
    template: ClassVar[str] = ""
    shown_if: ClassVar[str] = "section"
    absent: ClassVar[str] = "This audit has none."
    place: ClassVar[str] = "clean"
    together: ClassVar[bool] = False

    @classmethod
    def of(cls, measured: Measured) -> Any:
        """Its value: an instance, a list of rows, or None. The return annotation says how JSON is read back.

        Older files lack a new section, so its annotation must be a list, or allow None.
        """
        raise NotImplementedError

    @classmethod
    def withheld(cls, value: Any, record: Any) -> Any:
        """The value without the user's records, as the JSON file and the summary have it unless examples are asked."""
        return value


def plain(value: Any) -> Any:
    """Fit for strict JSON: what is not finite becomes None. A field `class_` is stored as "class"."""
    if dataclasses.is_dataclass(value):
        return {name.removesuffix("_"): plain(item) for name, item in vars(value).items()}
    if isinstance(value, dict):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def restored(kind: Any, stored: Any) -> Any:
    """What `plain` gave, as the annotation `kind` describes it. A field that an older file lacks has its default."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (UnionType, typing.Union):
        return None if stored is None else restored(arguments[0], stored)
    if origin is list:
        return [restored(arguments[0], item) for item in stored or ()]
    if not dataclasses.is_dataclass(kind):
        return stored
    return _instance(kind, stored)


def _instance(kind: Any, stored: dict[str, Any]) -> Any:
    keys = {field.name.removesuffix("_"): field for field in dataclasses.fields(kind)}
    return kind(**{field.name: restored(field.type, stored[key]) for key, field in keys.items() if key in stored})


def digits(flags: np.ndarray) -> str:
    return "".join(map(str, flags.astype(int)))


def without_labels(table: Columns) -> Columns:
    """For a task, whose labels are no classes but values of the user's records."""
    return table | {name: [""] * len(table[name]) for name in ("label", "predicted")}
