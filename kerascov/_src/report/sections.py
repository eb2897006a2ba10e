"""What a section of an audit is, what it is made from, and its way to JSON and back."""

import dataclasses
import inspect
import math
import typing
from types import UnionType
from typing import Any, ClassVar

import numpy as np

from kerascov._src.report.gallery import Case
from kerascov._src.report.stages import Stages

#: The columns of a table, by name.
Columns = dict[str, Any]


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
        place: On the page: "first", among the "clean" figures, "beside" the curve, among the "attacks", in the
            "details", or "last".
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
    def of(cls, stages: Stages) -> Any:
        """Its value: an instance, a list of rows, or None. The return annotation says how JSON is read back.

        Older files lack a new section, so its annotation must be a list, or allow None.
        """
        raise NotImplementedError

    @classmethod
    def withheld(cls, value: Any, record: Any) -> Any:
        """The value without the user's records, as the JSON file and the summary have it unless examples are asked.

        Every `list[Case]` in it is empty already.
        """
        return value

    @classmethod
    def copied(cls, found: Any) -> Any:
        """With those of a result's attributes that are its fields, if there is a result."""
        return None if found is None else cls(*(getattr(found, name) for name in inspect.signature(cls).parameters))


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


def restored(kind: Any, stored: Any, examples: bool) -> Any:
    """What `plain` gave, as the annotation `kind` describes it. A field that an older file lacks has its default."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (UnionType, typing.Union):
        return None if stored is None else restored(arguments[0], stored, examples)
    if origin is list:
        return [restored(arguments[0], item, examples) for item in stored or () if examples or kind != list[Case]]
    if not hasattr(kind, "__dataclass_fields__"):
        return stored
    keys = {field.name.removesuffix("_"): field for field in dataclasses.fields(kind)}
    return kind(**{one.name: restored(one.type, stored[key], examples) for key, one in keys.items() if key in stored})


def without_labels(table: Columns) -> Columns:
    """For a task, whose labels are no classes but values of the user's records."""
    return table | {name: [""] * len(table[name]) for name in ("label", "predicted")}
