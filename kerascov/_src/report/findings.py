"""The findings of an audit that matter most, each with a picture and the command that repairs it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from kerascov._src.report import weak_classes, wording
from kerascov._src.report.wording import Record

_SHOWN = 3
_NOTABLE = 0.05  # the share of right answers that a threat must undo
_CORRUPTIONS = {"brightness": ("darkness", "brightness"), "contrast": ("contrast",), "sharpness": ("gaussian_blur",)}


class Finding(NamedTuple):
    weight: float  # about the share of right answers at stake, and more for what needs no attacker
    title: str
    text: str
    case: Any  # for the gallery, or None
    repair: str


def top_findings(record: Record) -> list[Finding]:
    if record["near_chance"]:
        return []
    found = [*_of_classes(record), *_of_slices(record), *_of_threats(record), *_of_labels(record), *_of_errors(record)]
    return sorted(found, key=lambda one: -one.weight)[:_SHOWN]


def _first(cases: list[Any]) -> Any:
    return next(iter(cases), None)


def _harden(record: Record, flags: str, code: str, balanced: bool = False) -> str:
    """In the form that the audit was run in: as a command with these flags, or in Python with this threat."""
    if record["model"]["parameters"] is None:
        return "# Harden the Keras model behind this black box, and convert it again."
    if command := record["settings"]["commands"].get("harden"):
        return f"{command} {flags}{' --balanced' * balanced}"
    weights = ', class_weight="balanced"' * balanced
    return f"kc.harden({wording.model_as_code(record)}, (x_train, y_train), (x_val, y_val), {code}{weights})"


def _threat_as_code(record: Record, name: str) -> str:
    names = list(record["settings"]["threats"])
    if record["settings"]["listed"]:
        return f"threat[{names.index(name)}]"
    return "threat" if len(names) == 1 else f"threat[{name!r}]"


def _against(record: Record, name: str, balanced: bool = False) -> str:
    flags = record["settings"]["commands"].get("threats", {}).get(name, "")
    return _harden(record, flags, _threat_as_code(record, name), balanced)


def _export(record: Record, flag: str, table: str | None = None) -> str:
    commands, file = record["settings"]["commands"], f"found_{table}.csv" if table else "least_sure.csv"
    if "audit" in commands:
        return f"{commands['audit']} {flag} {commands.get('way_out', '')}{file}"
    return f'report.save("{file}", "{table}")' if table else f'report.save("{file}")'


def _of_classes(record: Record) -> Iterator[Finding]:
    classes, first = record["classes"], next(iter(record["settings"]["threats"]))
    missed = weak_classes.missed(classes)
    for row in missed[:1]:
        others = f" So it is with {len(missed) - 1:,} more of the classes." * (len(missed) > 1)
        text = (
            f"It gets {round(row['clean'] * row['inputs']):,} of its {row['inputs']:,} clean inputs right, against "
            f"{record['accuracy']['value']:.0%} of all inputs.{others}"
        )
        yield Finding(
            3, f"It misses the class {row['name']!r}", text, _first(row["shown"]), _against(record, first, True)
        )
    for row in [row for row in weak_classes.fragile(classes) if row not in missed][:1]:
        text = (
            f"Under attack, {row['robust']:.0%} of its {row['attacked']:,} inputs hold, against "
            f"{record['robustness']['value']:.0%} of all."
        )
        case = _first([one for one in record["gallery"] if one["label"] == row["name"]])
        yield Finding(0.5, f"The class {row['name']!r} is fragile", text, case, _against(record, first, True))


def _of_slices(record: Record) -> Iterator[Finding]:
    for one in record["slices"]["weak"][:1]:
        text = (
            f"It gets {one['accuracy']:.0%} of these {one['inputs']:,} inputs right, and {one['rest']:.0%} of the rest."
        )
        repair = f"{_export(record, '--slices-out', 'slices')}  # then train on more inputs like these"
        if one["of_images"]:
            kinds = _CORRUPTIONS[one["column"]]
            first = _threat_as_code(record, next(iter(record["settings"]["threats"])))
            code = f"kc.threats.Corruptions({list(kinds)}, space={first}.space)"
            repair = _harden(record, f"--threat corruptions --corruptions {','.join(kinds)}", code)
        weight = 3 * (one["rest"] - one["high"])
        yield Finding(weight, f"It is weak on the slice “{one['slice']}”", text, _first(one["shown"]), repair)


def _of_threats(record: Record) -> Iterator[Finding]:
    found, first = record["robustness"], next(iter(record["settings"]["threats"]))
    swept = {one["name"] for one in record["threats"] if one["worst"]}
    undone = 1 - (found["robust"] + found["undecided"]) / max(found["correct"], 1)
    if found["correct"] and undone >= _NOTABLE and first not in swept:
        column = record["features"][0] if record["features"] and record["features"][0]["undone"] else None
        text = (
            f"Changes within {wording.threat(record)} undo {undone:.0%} of its right answers.{wording.breaking(record)}"
        )
        text += f" A change to {column['feature']!r} alone undoes {column['undone']:.0%}." if column else ""
        yield Finding(undone, "Small changes fool it", text, _first(record["gallery"]), _against(record, first))
    for one in record["threats"]:
        held = one["worst"]["accuracy"] if one["worst"] else one["robust_accuracy"]
        if held is None or not one["clean_accuracy"] or (undone := 1 - held / one["clean_accuracy"]) < _NOTABLE:
            continue
        under = f"under {one['worst']['variation']}" if one["worst"] else "in the worst case"
        text = f"Its accuracy on {one['inputs']:,} inputs falls from {one['clean_accuracy']:.0%} to {held:.0%} {under}."
        yield Finding(
            undone, f"It fails under {one['name']}", text, _first(one["gallery"]), _against(record, one["name"])
        )


def _of_labels(record: Record) -> Iterator[Finding]:
    if count := wording.likely_mislabelled(record):
        text = (
            f"On {count:,} of the {record['accuracy']['inputs']:,} inputs, the model is all but sure of another class."
        )
        repair = f"{_export(record, '--suspects-out', 'suspect_labels')}  # then check those labels"
        weight = min(5 * count / record["accuracy"]["inputs"], 0.5)
        yield Finding(weight, "Some labels may be wrong", text, _first(record["suspects"]["shown"]), repair)


def _of_errors(record: Record) -> Iterator[Finding]:
    if record["priority"]["errors"] and not weak_classes.missed(record["classes"]):
        text = f"It fails on {record['priority']['errors']:,} of {record['accuracy']['inputs']:,} inputs as they are."
        repair = f"{_export(record, '--out')}  # then train on more inputs like the first ones"
        yield Finding(
            1 - record["accuracy"]["value"], "It makes clean errors", text, _first(record["mistakes"]), repair
        )
