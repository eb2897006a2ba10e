"""All the sections of one audit, as its JSON file holds them."""

import dataclasses
import re
import typing
from typing import Any

from kerascov._src.core.context import Cost
from kerascov._src.core.statistics import clopper_pearson
from kerascov._src.problem.threats.base import STANDARD
from kerascov._src.report import clean_sections, threat_sections, weak_classes
from kerascov._src.report.gallery import Case
from kerascov._src.report.sections import Section, plain, restored
from kerascov._src.report.stages import Stages
from kerascov._src.report.trials import Metric, Trial
from kerascov._src.report.weak_classes import ClassRow
from kerascov._src.search.evaluation.answers import CLEAN

_BESIDE_SECTIONS = {
    "near_chance": str | None,
    "warnings": list[str],
    "doubts": list[str],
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
    outputs: list[threat_sections.Output]
    gallery: list[Case]
    threats: list[Trial]
    metrics: list[Metric]
    robustness: threat_sections.Robustness
    settings: threat_sections.Settings
    near_chance: str | None  # why the data does not seem to fit the model
    warnings: list[str]
    doubts: list[str]  # why the survivors do not show that it holds
    notes: list[str]
    stop_reason: str | None
    cost: Cost
    heads: list["Record"]  # those of the model's other heads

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
        heads = [cls.from_dict(one, examples) for one in stored.get("heads", ())]
        return cls(**{key: restored(kind, stored.get(key), examples) for key, kind in kinds.items()}, heads=heads)

    def to_dict(self) -> dict[str, Any]:
        return plain(vars(self) | {"heads": [one.to_dict() for one in self.heads]})

    @property
    def every_head(self) -> list["Record"]:
        return [self, *self.heads]

    def head_like(self, other: "Record") -> "Record":
        return next((one for one in self.heads if one.model.head == other.model.head), self)

    @property
    def class_names(self) -> list[str]:
        return self.each.class_names if self.each else [row.name for row in self.classes]

    @property
    def absent_classes(self) -> list[str]:
        """Or a task's labels or classes of masks. No input has them."""
        parts = [one.part for one in self.metrics if one.under == CLEAN and one.part is not None]
        present = [row.name for row in self.classes] or parts
        return weak_classes.absent(self.class_names, present) if present and self.accuracy.labelled else []

    @property
    def trials(self) -> list[Trial]:
        """On clean inputs, under the first threat, and under the further ones."""
        clean, found, each = self.accuracy, self.robustness, self.each or clean_sections.Each((), (), [], "", "")
        first = Trial(self.settings.first, "", "", found.inputs, found.clean, found.value, found.interval)
        own: dict[str, Any] = {"kept": found.kept, "undecided": found.undecided, "open": each.undecided}
        unattacked = Trial(CLEAN, "", "", clean.inputs, clean.value, clean.value, clean.interval)
        return [
            dataclasses.replace(unattacked, held=each.right, classes=self.classes, statistics=each.statistics[0]),
            dataclasses.replace(first, held=each.robust, classes=self.classes, statistics=each.statistics[1], **own),
            *self.threats,
        ]

    def replace(self, **parts: Any) -> "Record":
        return Record(**vars(self) | parts)

    def withheld(self) -> "Record":
        """With no examples, no values of a table's own columns, and no labels other than classes."""
        bare = self.from_dict(self.to_dict(), examples=False)
        present = (section for section in every_section() if getattr(bare, section.key) is not None)
        parts = {one.key: one.withheld(getattr(bare, one.key), bare) for one in present}
        return bare.replace(**parts, heads=[one.withheld() for one in self.heads])


def upgrade(stored: dict[str, Any]) -> Record:
    """A record of any format. What the fields' defaults do not supply is worked out here.

    Format 1 had one threat, without a name. Formats 1 to 3 kept nothing of single clean inputs. Formats 1 to 4 had a
    threshold only among the flags of their command, and an early format 4 did not note who chose the slices. Formats 1
    to 5 had plain samples, and lowered the attacks' effort to suit the time.
    """
    threat, command = stored["settings"]["threat"], stored["settings"].get("command") or ""
    flag = re.search(r" --threshold[ =](0?\.\d+)(?: |$)", command)
    clean, found = stored["accuracy"], stored["robustness"]
    own = {one["feature"] for one in stored.get("features", ())}
    weak = {one["column"] for one in stored.get("slices", {}).get("weak", ())}
    given = bool(re.search(r" '?--slices[ =]", command)) if command.startswith("kerascov ") else own.isdisjoint(weak)
    added: dict[str, dict[str, Any]] = {
        "settings": {"threats": {threat.get("norm", "threat"): threat["text"]}},
        "model": {"threshold": flag and float(flag[1])},
        "slices": {"given": given and bool(weak)},
        "suspects": {},
        "accuracy": {"interval": clopper_pearson(clean["value"] * clean["inputs"], clean["inputs"])},
        "robustness": {
            "clean": found["correct"] / found["inputs"],
            "standing": (found["robust"] + found["undecided"]) / found["inputs"],
        }
        | _kept(found["robust"], found["correct"], found["undecided"]),
    }
    further = [
        _kept((one["robust_accuracy"] or 0) * one["inputs"], one["clean_accuracy"] * one["inputs"], 0) | one
        for one in stored.get("threats", ())
    ]
    hurried = stored["settings"]["time_limit"] is not None and stored["settings"]["plan"]["effort"] < STANDARD
    doubts = ["Time allowed only short attacks. Audit it again."] if hurried and found["robust"] else []
    filled = {key: values | stored.get(key, {}) for key, values in added.items()}
    return Record.from_dict({"doubts": doubts} | stored | filled | {"threats": further})


def _kept(held: float, right: float, undecided: int) -> dict[str, Any]:
    held = min(held, right)
    return {"kept": (held / (right or 1), *clopper_pearson(held, right, undecided))}
