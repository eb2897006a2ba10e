"""An audit's verdict, advice and main findings, in plain words."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from kerascov._src.report import weak_classes
from kerascov._src.report.record import Record
from kerascov._src.report.weak_classes import ClassRow

_STRONG_EFFORT = 3
_HELD = 0.9  # the share of its right answers that a model must keep
_SURE = 0.98  # the lead in probability of another class over the label
METRICS = {
    "mae": "mean absolute error",
    "max_error": "largest error",
    "f1": "F1",
    "macro_f1": "mean F1 of the labels",
    "miou": "mean IoU",
    "pixel_accuracy": "pixel accuracy",
}


def percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"


def _metric(metrics: dict[str, Any], under: str) -> str:
    """The sentence on a task's first metric."""
    for name, (clean, changed) in list(metrics.items())[:1]:
        if clean is not None and changed is not None:
            return f" Its {METRICS[name]} goes from {clean:.4g} to {changed:.4g} {under}."
    return ""


def budget(record: Record, eps: float | None = None) -> str:
    """Such as "8/255", where that is how it would be written."""
    threat = record.settings.threat
    stated, bounds = float(np.max(threat["eps"])), threat["space"]["bounds"]
    value = stated if eps is None else eps
    if bounds == [0, 255] and threat["norm"] == "linf" and value:
        return f"{value:.4g}/255"
    in_levels = bounds == [0, 1] and abs(510 * stated - round(510 * stated)) < 1e-6 and round(stated, 3) != stated
    return f"{255 * value:.4g}/255" if in_levels and value else f"{value:.4g}"


def threat(record: Record) -> str:
    stated = record.settings.threat
    if stated["eps"] is None:
        return stated["text"]
    per_feature = " at most, by feature" if np.ndim(stated["eps"]) else ""
    return f"{'L∞' if stated['norm'] == 'linf' else 'L2'} {budget(record)}{per_feature}"


def threats_as_code(record: Record) -> str:
    settings = record.settings
    texts = settings.threats
    code = "{" + ", ".join(f"{name!r}: {text}" for name, text in texts.items()) + "}"
    code = re.sub(
        r"\b(Corruptions|Spatial|Occlusion|Table|Text)\(",
        r"kc.threats.\1(",
        code if len(texts) > 1 else settings.threat["text"],
    )
    return re.sub(r"\b(Threat|InputSpace)\(", r"kc.\1(", code)


def model_as_code(record: Record) -> str:
    about = record.model
    if record.model.classifies and about.threshold:
        return f"kc.Classifier(model, threshold={about.threshold})"
    return "model" if record.model.classifies else f"kc.{'' if about.task == 'task' else 'tasks.'}{about.judged}"


def audit_as_code(record: Record) -> str:
    settings, y = record.settings, "y" if record.accuracy.labelled else "None"
    reference = "reference=x_train, " if record.coverage and record.coverage.references else ""
    return (
        f"threat = {threats_as_code(record)}\nkc.audit({model_as_code(record)}, x, {y}, threat, {reference}"
        f"seed={settings.seed}, batch_size={settings.batch_size}, time_limit=None, plan={settings.plan})"
    )


def breaking_point(record: Record) -> str | None:
    point = record.curve.breaking_point if record.curve else None
    if not point:
        return None
    number, slash, levels = budget(record, point).partition("/")
    return f"{float(f'{float(number):.2g}'):g}{slash}{levels}"


def breaking(record: Record, of: str = "them") -> str:
    return f" A change of {point} undoes half of {of}." if (point := breaking_point(record)) else ""


def likely_mislabelled(record: Record) -> int:
    """Where most of a class is missed, the fault is the model's."""
    ranked = record.suspects.ranked
    missed = {row.name for row in record.classes if row.clean < 0.5 and row.inputs > 1}
    pairs = zip(ranked["margin"], ranked["label"], strict=True)
    return sum(margin <= -_SURE and label not in missed for margin, label in pairs)


def worst_class(record: Record) -> str:
    """The sentence on the classes, if labels were given."""
    ranked = weak_classes.ranked(record.classes)
    if not (record.classes and record.accuracy.labelled):
        return ""
    text = ""
    for row in ranked[:1]:
        text += f" Its worst class, {row.name!r}, has {row.clean:.1%} of {row.inputs:,} clean inputs right."
    if few := len(record.classes) - len(ranked):
        text += f" There are too few inputs to rank {few:,} of the {len(record.classes):,} classes seen."
    return text


def grade(record: Record) -> tuple[str, str]:
    """(tone, headline)."""
    found = record.robustness
    if record.near_chance or not found.correct:
        return "unsure", "Check the data first: it does not seem to fit the model"
    kept, at_best = (count / found.correct for count in (found.robust, found.robust + found.undecided))
    if at_best < 0.25:
        return "bad", "Fragile: small changes fool this model"
    if missed := weak_classes.missed(record.classes):
        return "bad", f"It misses {_classes(missed)}"
    if at_best - kept > 0.1:
        return "unsure", "No verdict: too many inputs are undecided"
    if kept < _HELD:
        return "mixed", f"Partly robust: small changes undo {1 - kept:.0%} of its right answers"
    if fragile := weak_classes.fragile(record.classes):
        return "mixed", f"Partly robust: small changes undo {_classes(fragile)}"
    if failed := _failed_threats(record):
        return "mixed", f"It held up within {threat(record)}, but not against {' or '.join(failed)}"
    if weak := [one for one in record.slices.weak if one.high < weak_classes.FLOOR * one.rest]:
        return "mixed", f"It held up on most inputs, but not on the slice “{weak[0].slice}”"
    if doubtful := weak_classes.doubtful(record.classes):
        return "unsure", f"It held up, but may miss {_classes(doubtful)}: there are too few inputs to be sure"
    if record.warnings:
        return "unsure", "It held up, but read the warnings"
    return "good", "It held up against these attacks, at this budget"


def key_figures(record: Record) -> list[tuple[str, str]]:
    """Each as (value, name)."""
    found, labelled = record.robustness, record.accuracy.labelled
    holds = "unchanged" if not labelled else "right" if record.model.classifies else "pass"
    figures = []
    if labelled:
        figures.append((percent(record.accuracy.value), f"of {record.accuracy.inputs:,} {holds} when clean"))
        for row in weak_classes.ranked(record.classes)[:1]:
            figures.append((percent(row.clean), f"in the worst class, {row.name}"))
    first = record.settings.first
    under = first if record.settings.threat["eps"] is None else threat(record)
    figures.append((percent(found.value), f"of {found.inputs:,} {holds} under attack ({under})"))
    if found.certified is not None:
        figures.append((percent(found.certified), "proved by bounds"))
    if point := breaking_point(record):
        figures.append((point, "is the change that undoes half"))
    for one in record.threats:
        share, how = (one.mean_accuracy, "on average") if one.worst else (one.robust_accuracy, "at worst")
        figures.append((percent(share), f"of {one.inputs:,} under {one.name}, {how}"))
    for name, pair in list(found.metrics.items())[:1]:
        figures.append((" → ".join("n/a" if value is None else f"{value:.4g}" for value in pair), METRICS[name]))
    return figures


def _classes(rows: list[ClassRow]) -> str:
    others = {1: "", 2: " and 1 other class"}.get(len(rows), f" and {len(rows) - 1:,} other classes")
    return f"the class {rows[0].name!r}{others}"


def effort_matters(record: Record) -> bool:
    """Whether stronger attacks could lower the robust accuracy."""
    found = record.robustness
    return bool(found.robust) and not found.exhaustive and record.settings.threat.get("kind") != "finite"


def verdict(record: Record) -> str:
    clean, found = record.accuracy, record.robustness
    low, high = found.interval
    if clean.labelled and not record.model.classifies:
        start, holds = f"It passes on {clean.value:.1%} of {clean.inputs:,} clean inputs.", "still pass"
    elif clean.labelled:
        start, holds = f"It gets {clean.value:.1%} of {clean.inputs:,} clean inputs right.", "are still right"
    else:
        start, holds = "No labels were given, so its own predictions stand in.", "keep their prediction"
    start += worst_class(record)
    if found.value is None:
        attacks = "The attacks decided no input" if found.stages else "No attack ran"
        return f"{start} {attacks}, so its robust accuracy within {threat(record)} is unknown."
    text = (
        f"{start} Under a fresh attack within {threat(record)}, {found.value:.1%} of {found.inputs:,} {holds} "
        f"(95% interval: {low:.1%} to {high:.1%})."
    )
    if found.undecided:
        text += f" Another {found.undecided:,} are undecided, and do not count as robust."
    if found.certified is not None:
        text += (
            f" Bounds prove it for {found.certified:.1%}, so on these inputs the true figure lies between "
            f"{found.certified:.1%} and {found.value + found.undecided / found.inputs:.1%}."
        )
    text += _metric(found.metrics, "under attack")
    for row in weak_classes.fallen(record.classes)[:1]:
        text += (
            f" The attack takes the class {row.name!r} from {row.clean:.1%} down to {row.robust:.1%}, on "
            f"{row.attacked:,} inputs."
        )
    return text + breaking(record, "its right answers")


def other_threats(record: Record) -> list[str]:
    """A sentence for each."""
    holds, sentences = "are right" if record.accuracy.labelled else "keep their prediction", []
    holds = holds if record.model.classifies else "pass"
    for one in record.threats:
        inputs = f"of {one.inputs:,} inputs {holds}"
        if one.robust_accuracy is None:
            sentences.append(f"Under {one.name}, the attacks decided no input.")
        elif one.worst is None:
            sentences.append(f"In the worst case under {one.name}, {one.robust_accuracy:.1%} {inputs}.")
        else:
            sentences.append(
                f"Under {one.name}, {one.mean_accuracy:.1%} {inputs} on average, and "
                f"{one.worst.accuracy:.1%} under the worst one, {one.worst.variation}."
            )
        sentences[-1] += _metric(one.metrics, "over all of them" if one.worst else "there")
    return sentences


def _failed_threats(record: Record) -> list[str]:
    """The further threats whose worst case undoes over a tenth of the right answers."""
    others = (one for one in record.threats if one.name != record.settings.first)
    return [one.name for one in others if (one.robust_accuracy or 0) < _HELD * one.clean_accuracy]


def advice(record: Record) -> list[str]:
    found, plan, steps = record.robustness, record.settings.plan, []
    if record.near_chance:
        return ["Fix the scaling or the class order, as the warning describes, and audit again."]
    if missed := weak_classes.missed(record.classes):
        steps.append(f"Retrain it with more inputs of {_classes(missed)}, or with balanced class weights.")
    elif doubtful := weak_classes.doubtful(record.classes):
        steps.append(f"Audit it on more inputs of {_classes(doubtful)}.")
    for one in record.slices.weak[:1]:
        steps.append(f"Find out why it gets only {one.accuracy:.0%} right on the slice “{one.slice}”.")
    if count := likely_mislabelled(record):
        steps.append(f"Check the suspect labels: on {count:,} of the inputs it is all but sure of another class.")
    if found.undecided:
        steps.append("Decide the undecided inputs: allow more time, or see the warning on gradients.")
    black_box = record.model.parameters is None
    if black_box and (found.robust + found.undecided < _HELD * found.correct or _failed_threats(record)):
        steps.append("If such changes can reach your model, harden the Keras model behind it, or train on them.")
    elif found.robust + found.undecided < _HELD * found.correct or weak_classes.fragile(record.classes):
        steps.append(
            "If such changes can reach your model, retrain it with kerascov harden or kc.harden. Then compare the two "
            "models with kerascov compare or kc.compare."
        )
    if not black_box and (failed := _failed_threats(record)):
        steps.append(
            f"Retrain it against those of these threats that it can meet in use: {', '.join(failed)}. Give one to "
            "kerascov harden as --threat, or to kc.harden."
        )
    value, kind = found.value or 0, record.settings.threat.get("kind", "continuous")
    if value > 0.1 and effort_matters(record) and plan["effort"] < _STRONG_EFFORT:
        steps.append(
            "Time allowed only short attacks, so the true figure may be lower. Before you quote it, audit with a "
            "longer time limit or run kc.evaluate."
        )
    elif value > 0.1 and kind == "continuous" and not plan["checks"]:
        steps.append(
            "The checks for masked gradients did not fit the time limit. Allow more before you quote the figure."
        )
    if found.robust >= _HELD * found.correct:
        others = "; the curve shows others" if record.curve else ""
        steps.append(f"Make sure that this budget is as large as the changes you expect{others}.")
    ranked = record.priority
    if record.features and (top := record.features[0]).undone:
        steps.append(
            f"Make sure that {top.feature!r} cannot be misstated in use: a change to it alone undoes "
            f"{top.undone:.0%} of the right answers."
        )
    if ranked.by == "deep_gini" and ranked.errors_in_first_tenth >= max(0.25 * ranked.errors, 2):
        steps.append(
            f"Look at the inputs it is least sure of: the first tenth holds {ranked.errors_in_first_tenth:,} of its "
            f"{ranked.errors:,} clean errors."
        )
    return steps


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
    if record.near_chance:
        return []
    found = [*_of_classes(record), *_of_slices(record), *_of_threats(record), *_of_labels(record), *_of_errors(record)]
    return sorted(found, key=lambda one: -one.weight)[:_SHOWN]


def _first(cases: list[Any]) -> Any:
    return next(iter(cases), None)


def _harden(record: Record, flags: str, code: str, balanced: bool = False) -> str:
    """In the form that the audit was run in: as a command with these flags, or in Python with this threat."""
    if record.model.parameters is None:
        return "# Harden the Keras model behind this black box, and convert it again."
    if command := record.settings.commands.get("harden"):
        return f"{command} {flags}{' --balanced' if balanced else ''}"
    weights = ', class_weight="balanced"' if balanced else ""
    return f"kc.harden({model_as_code(record)}, (x_train, y_train), (x_val, y_val), {code}{weights})"


def _threat_as_code(record: Record, name: str) -> str:
    names = list(record.settings.threats)
    if record.settings.listed:
        return f"threat[{names.index(name)}]"
    return "threat" if len(names) == 1 else f"threat[{name!r}]"


def _against(record: Record, name: str, balanced: bool = False) -> str:
    flags = record.settings.commands.get("threats", {}).get(name, "")
    return _harden(record, flags, _threat_as_code(record, name), balanced)


def _export(record: Record, flag: str, table: str | None = None) -> str:
    commands, file = record.settings.commands, f"found_{table}.csv" if table else "least_sure.csv"
    if "audit" in commands:
        return f"{commands['audit']} {flag} {commands.get('way_out', '')}{file}"
    return f'report.save("{file}", "{table}")' if table else f'report.save("{file}")'


def _of_classes(record: Record) -> Iterator[Finding]:
    classes, first = record.classes, record.settings.first
    missed = weak_classes.missed(classes)
    for row in missed[:1]:
        others = f" So it is with {len(missed) - 1:,} more of the classes." if len(missed) > 1 else ""
        text = (
            f"It gets {round(row.clean * row.inputs):,} of its {row.inputs:,} clean inputs right, against "
            f"{record.accuracy.value:.0%} of all inputs.{others}"
        )
        yield Finding(3, f"It misses the class {row.name!r}", text, _first(row.shown), _against(record, first, True))
    for row in [row for row in weak_classes.fragile(classes) if row not in missed][:1]:
        text = (
            f"Under attack, {row.robust:.0%} of its {row.attacked:,} inputs hold, against "
            f"{record.robustness.value:.0%} of all."
        )
        case = _first([one for one in record.gallery if one["label"] == row.name])
        yield Finding(0.5, f"The class {row.name!r} is fragile", text, case, _against(record, first, True))


def _of_slices(record: Record) -> Iterator[Finding]:
    for one in record.slices.weak[:1]:
        text = f"It gets {one.accuracy:.0%} of these {one.inputs:,} inputs right, and {one.rest:.0%} of the rest."
        repair = f"{_export(record, '--slices-out', 'slices')}  # then train on more inputs like these"
        if one.of_images:
            kinds = _CORRUPTIONS[one.column]
            first = _threat_as_code(record, record.settings.first)
            code = f"kc.threats.Corruptions({list(kinds)}, space={first}.space)"
            repair = _harden(record, f"--threat corruptions --corruptions {','.join(kinds)}", code)
        weight = 3 * (one.rest - one.high)
        yield Finding(weight, f"It is weak on the slice “{one.slice}”", text, _first(one.shown), repair)


def _of_threats(record: Record) -> Iterator[Finding]:
    found, first = record.robustness, record.settings.first
    swept = {one.name for one in record.threats if one.worst}
    undone = 1 - (found.robust + found.undecided) / max(found.correct, 1)
    if found.correct and undone >= _NOTABLE and first not in swept:
        column = record.features[0] if record.features and record.features[0].undone else None
        text = f"Changes within {threat(record)} undo {undone:.0%} of its right answers.{breaking(record)}"
        text += f" A change to {column.feature!r} alone undoes {column.undone:.0%}." if column else ""
        yield Finding(undone, "Small changes fool it", text, _first(record.gallery), _against(record, first))
    for one in record.threats:
        held = one.worst.accuracy if one.worst else one.robust_accuracy
        if held is None or not one.clean_accuracy or (undone := 1 - held / one.clean_accuracy) < _NOTABLE:
            continue
        under = f"under {one.worst.variation}" if one.worst else "in the worst case"
        text = f"Its accuracy on {one.inputs:,} inputs falls from {one.clean_accuracy:.0%} to {held:.0%} {under}."
        yield Finding(undone, f"It fails under {one.name}", text, _first(one.gallery), _against(record, one.name))


def _of_labels(record: Record) -> Iterator[Finding]:
    if count := likely_mislabelled(record):
        text = f"On {count:,} of the {record.accuracy.inputs:,} inputs, the model is all but sure of another class."
        repair = f"{_export(record, '--suspects-out', 'suspect_labels')}  # then check those labels"
        weight = min(5 * count / record.accuracy.inputs, 0.5)
        yield Finding(weight, "Some labels may be wrong", text, _first(record.suspects.shown), repair)


def _of_errors(record: Record) -> Iterator[Finding]:
    if record.priority.errors and not weak_classes.missed(record.classes):
        text = f"It fails on {record.priority.errors:,} of {record.accuracy.inputs:,} inputs as they are."
        repair = f"{_export(record, '--out')}  # then train on more inputs like the first ones"
        yield Finding(1 - record.accuracy.value, "It makes clean errors", text, _first(record.mistakes), repair)
