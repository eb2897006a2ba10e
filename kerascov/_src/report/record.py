"""All the sections of one audit, as its JSON file holds them."""

import re
import typing
from typing import Any

from kerascov._src.core.context import Cost
from kerascov._src.report import clean_sections, threat_sections
from kerascov._src.report.gallery import Case
from kerascov._src.report.sections import Section, plain, restored
from kerascov._src.report.stages import FurtherThreat, Stages
from kerascov._src.report.weak_classes import ClassRow

_BESIDE_SECTIONS = {
    "near_chance": str | None,
    "warnings": list[str],
    "notes": list[str],
    "stop_reason": str | None,
    "cost": Cost,
}


def every_section() -> list[type[Section]]:
    """In the order of the page."""
    return sorted(Section.__subclasses__(), key=lambda section: section.__module__)


class Record:
    """Each section is an attribute under its key. Those that code reads are declared, for the type checker."""

    model: clean_sections.Model
    accuracy: clean_sections.Accuracy
    each: clean_sections.Each | None
    classes: list[ClassRow]
    slices: clean_sections.Slices
    suspects: clean_sections.Suspects
    mistakes: list[Case]
    coverage: clean_sections.Coverage | None
    priority: clean_sections.Priority
    curve: threat_sections.Curve | None
    features: list[threat_sections.Feature]
    gallery: list[Case]
    threats: list[FurtherThreat]
    robustness: threat_sections.Robustness
    settings: threat_sections.Settings
    near_chance: str | None  # why the data does not seem to fit the model
    warnings: list[str]
    notes: list[str]
    stop_reason: str | None
    cost: Cost

    def __init__(self, **parts: Any) -> None:
        vars(self).update(parts)

    @classmethod
    def of(cls, stages: Stages, **beside: Any) -> "Record":
        """It goes through its stored form, so that a new audit and one from a file are alike."""
        return cls.from_dict(plain({section.key: section.of(stages) for section in every_section()} | beside))

    @classmethod
    def from_dict(cls, stored: dict[str, Any], examples: bool = True) -> "Record":
        """A section that an older file lacks is None, or an empty list."""
        kinds = {section.key: typing.get_type_hints(section.of)["return"] for section in every_section()}
        kinds |= _BESIDE_SECTIONS
        return cls(**{key: restored(kind, stored.get(key), examples) for key, kind in kinds.items()})

    def to_dict(self) -> dict[str, Any]:
        return plain(vars(self))

    def replace(self, **parts: Any) -> "Record":
        return Record(**vars(self) | parts)

    def withheld(self) -> "Record":
        """With no examples, no values of a table's own columns, and no labels other than classes."""
        bare = self.from_dict(self.to_dict(), examples=False)
        present = (section for section in every_section() if getattr(bare, section.key) is not None)
        return bare.replace(**{one.key: one.withheld(getattr(bare, one.key), bare) for one in present})


def upgrade(stored: dict[str, Any]) -> Record:
    """A record of any format. What the fields' defaults do not supply is worked out here.

    Format 1 had one threat, without a name. Formats 1 to 3 kept nothing of single clean inputs. Formats 1 to 4 had a
    threshold only among the flags of their command, and an early format 4 did not note who chose the slices.
    """
    threat, command = stored["settings"]["threat"], stored["settings"].get("command") or ""
    flag = re.search(r" --threshold[ =](0?\.\d+)(?: |$)", command)
    own = {one["feature"] for one in stored.get("features", ())}
    weak = {one["column"] for one in stored.get("slices", {}).get("weak", ())}
    given = bool(re.search(r" '?--slices[ =]", command)) if command.startswith("kerascov ") else own.isdisjoint(weak)
    added: dict[str, dict[str, Any]] = {
        "settings": {"threats": {threat.get("norm", "threat"): threat["text"]}},
        "model": {"threshold": flag and float(flag[1])},
        "slices": {"given": given and bool(weak)},
        "suspects": {},
    }
    return Record.from_dict(stored | {key: values | stored.get(key, {}) for key, values in added.items()})
