"""An audit's verdict, advice and main findings, in plain words."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from kerascov import threats as built_in
from kerascov._src.core import judgement
from kerascov._src.core.judgement import FAILED, PASSED
from kerascov._src.problem.threats.base import STANDARD
from kerascov._src.report import conditions, terms, weak_classes
from kerascov._src.report.changes import Judgement
from kerascov._src.report.record import Record
from kerascov._src.report.trials import Metric, Trial
from kerascov._src.report.weak_classes import ClassRow
from kerascov._src.search.evaluation.answers import CLEAN, is_shown

_SURE = 0.98  # the lead in probability of another class over the label
_REASONS, _PARTS = 3, 5


def percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"


def _leading(record: Record, metrics: dict[str, Any]) -> list[tuple[str, str, str]]:
    """(name, clean, changed) of the first two, in words. Among many classes, accuracy leads alone."""
    known = [(name, pair) for name, pair in metrics.items() if None not in pair][: 2 * (record.model.classes <= 2)]
    return [
        (terms.name(name), terms.figure(name, clean), terms.figure(name, changed)) for name, (clean, changed) in known
    ]


def _metric(record: Record, metrics: dict[str, Any], under: str) -> str:
    found = [f"{name} goes from {clean} to {changed}" for name, clean, changed in _leading(record, metrics)]
    about = conditions.positive(record, next(iter(metrics), ""))
    return (
        f" {under}, on those inputs{f' and for the class {about!r}' if about else ''}, {' and '.join(found)}."
        if found
        else ""
    )


def accuracies(record: Record) -> list[Metric]:
    trials = {one.name: one for one in reversed(record.trials[not record.accuracy.labelled :])}
    return [
        Metric(
            one.name,
            "accuracy",
            None,
            one.inputs,
            1,
            one.robust_accuracy,
            one.interval[0],
            one.interval[1],
            one.clean_accuracy,
        )
        for one in reversed(trials.values())
    ]


def metric_table(record: Record) -> dict[str, dict[str, Metric]]:
    """Each row's figures by threat. Of a metric with a figure for each part, the worst parts."""
    shown = [one for one in record.metrics if is_shown(one.metric, record.settings.metrics) and one.value is not None]
    parts = sorted((one for one in shown if one.part is not None), key=lambda one: one.better * one.value)
    worst = list(dict.fromkeys(one.part for one in parts))[:_PARTS]
    table: dict[str, dict[str, Metric]] = {}
    for one in sorted(shown, key=lambda one: one.part is not None):
        if one.part is None or one.part in worst:
            name = terms.name(one.metric) + ("" if one.part is None else f" of {one.part}")
            table.setdefault(name[0].upper() + name[1:] if not one.of_keras else name, {})[one.under] = one
    return table


def attack(text: str) -> str:
    """An attack's repr in words, without its threat."""
    name = text.partition("(")[0].strip()
    settings = re.findall(r"\b(loss|steps|queries|restarts|targets)='?(\w+)", text)
    stated = (
        f"{value.upper() if setting == 'loss' else value} {setting}" for setting, value in settings if value != "1"
    )
    return ", ".join([name, *stated])


def task(record: Record) -> str:
    about = record.model
    if not about.judged and about.classifies:
        return f"{about.classes:,} classes" + (f", threshold {about.threshold:g}" if about.threshold else "")
    settings = re.findall(r"(\w+)=(\[.*?\]|\(.*?\)|[^,)]+)", about.judged or "")
    stated = (f"{name.replace('_', ' ')} {value}" for name, value in settings if value != "None" and "<" not in value)
    return ", ".join([about.task, *stated])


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
        return record.settings.words or record.settings.first
    per_feature = " at most, by feature" if np.ndim(stated["eps"]) else ""
    return f"{'L∞' if stated['norm'] == 'linf' else 'L2'} {budget(record)}{per_feature}"


def threats_as_code(record: Record) -> str:
    settings = record.settings
    texts = settings.threats
    code = "{" + ", ".join(f"{name!r}: {text}" for name, text in texts.items()) + "}"
    code = re.sub(
        rf"\b({'|'.join(built_in.__all__)})\(",
        r"kc.threats.\1(",
        code if len(texts) > 1 else settings.threat["text"],
    )
    return re.sub(r"\b(Threat|InputSpace)\(", r"kc.\1(", code)


def model_as_code(record: Record) -> str:
    about = record.model
    if about.judged:
        return f"kc.{'' if about.task == 'task' else 'tasks.'}{about.judged}"
    return f"kc.Classifier(model, threshold={about.threshold})" if about.threshold else "model"


def _asked(record: Record) -> str:
    keys = (
        f"{one.under}_{one.metric}"
        if one.part is None
        else f"{one.under}_{one.metric.replace('accuracy', 'recall')}[{one.part}]"
        for one in record.settings.require
    )
    limits = dict(zip(keys, (one.limit for one in record.settings.require), strict=True))
    return f", require={limits}" if limits else ""


def audit_as_code(record: Record) -> str:
    settings, y = record.settings, "y" if record.accuracy.labelled else "None"
    reference = "reference=x_train, " if record.coverage and record.coverage.references else ""
    return (
        f"threat = {threats_as_code(record)}\nkc.audit({model_as_code(record)}, x, {y}, threat, {reference}"
        f"seed={settings.seed}, batch_size={settings.batch_size}, time_limit=None, "
        f"plan={settings.plan}{_asked(record)})"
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


def _undone(trial: Trial) -> float:
    """The share of its right answers that were seen to be undone."""
    return 1 - trial.kept[2 if trial.undecided else 0]


def grade(record: Record) -> tuple[str, str]:
    """(tone, headline). Of several faults it names the most harmful, so one that needs no attacker comes first."""
    status, first = judgement.status_of(conditions.rulings(record)), record.trials[1]
    if record.settings.require:
        graded = {PASSED: ("good", "It meets the requirements"), FAILED: ("bad", "It fails a requirement")}
        return graded.get(status, ("unsure", "No verdict: a requirement is not shown to hold"))
    if status == PASSED:
        return "good", "It held up against these attacks, at this budget"
    if record.near_chance or not record.robustness.correct:
        return "unsure", "Check the data first: it does not seem to fit the model"
    if status != FAILED:
        why = "too many inputs are undecided" if first.undecided > first.inputs / 10 else "the evidence is not enough"
        return "unsure", f"No verdict: {'read the warnings' if record.warnings and not first.undecided else why}"
    if missed := _missed(record):
        return "bad", f"It misses {missed}"
    if failing := conditions.failing_slices(record):
        return "bad", f"It fails on the slice “{failing[0].slice}”"
    if conditions.keeps_answers(record, first).status == FAILED:
        if _undone(first) > 0.75:
            return "bad", "Fragile: small changes fool this model"
        return "mixed", f"Partly robust: small changes undo {_undone(first):.0%} of its right answers"
    if fragile := weak_classes.fragile(record.classes):
        return "mixed", f"Partly robust: small changes undo {_classes(fragile)}"
    if failed := _failed_threats(record):
        return "mixed", f"Partly robust: it fails under {' and '.join(failed)}"
    return "mixed", "Partly robust: small changes harm one class"


def reasons(record: Record) -> list[str]:
    """Those that the headline and the figures do not already give."""
    found = conditions.rulings(record)
    if record.settings.require and judgement.status_of(found) == PASSED:
        return [one.reason for one in found if one.reason][: 2 * _REASONS]
    if not record.settings.require and not grade(record)[1].startswith(
        ("No verdict", "Partly robust: small changes harm")
    ):
        return []
    return [one for one in judgement.reasons(found) if one not in record.warnings][:_REASONS]


def in_full(record: Record) -> str:
    head = f" (head {record.model.head!r})" if record.model.head else ""
    return " ".join([f"{grade(record)[1]}{head}.", *reasons(record), verdict(record), *other_threats(record)])


def key_figures(record: Record) -> list[tuple[str, str]]:
    """Each as (value, name). A figure under a threat follows the clean figure of the same inputs."""
    found, labelled = record.robustness, record.accuracy.labelled
    holds = "unchanged" if not labelled else "right" if record.model.classifies else "pass"

    def beside(clean: float, changed: float | None) -> str:
        return f"{percent(clean)} → {percent(changed)}" if labelled else percent(changed)

    figures = []
    if labelled:
        figures.append((percent(record.accuracy.value), f"of {record.accuracy.inputs:,} {holds} when clean"))
        for row in weak_classes.ranked(record.classes)[:1]:
            figures.append((percent(row.clean), f"in the worst class, {row.name}"))
    under = record.settings.first if record.settings.threat["eps"] is None else threat(record)
    open_ = f", or up to {found.standing:.1%} with the undecided" if found.undecided else ""
    figures.append((beside(found.clean, found.value), f"of {found.inputs:,} {holds} under attack ({under}){open_}"))
    figures += [(f"{was} → {now}", f"{name} under attack") for name, was, now in _leading(record, found.metrics)]
    if found.certified is not None:
        figures.append((percent(found.certified), "proved by bounds"))
    if point := breaking_point(record):
        figures.append((point, "is the change that undoes half"))
    for one in record.threats:
        share, how = (one.mean_accuracy, "on average") if one.worst else (one.robust_accuracy, "at worst")
        if one.inputs >= min(conditions.ENOUGH, found.inputs):
            figures.append((beside(one.clean_accuracy, share), f"of {one.inputs:,} under {one.name}, {how}"))
    return figures


def _classes(rows: list[ClassRow]) -> str:
    others = {1: "", 2: " and 1 other class"}.get(len(rows), f" and {len(rows) - 1:,} other classes")
    return f"the class {rows[0].name!r}{others}"


def _missed(record: Record) -> str:
    """The classes, or a task's labels or classes of masks, that fail on clean inputs."""
    if parts := conditions.missed_parts(record):
        return weak_classes.in_words([str(one.part) for one in parts], "label" if parts[0].metric == "f1" else "class")
    return _classes(missed) if (missed := weak_classes.missed(record.classes)) else ""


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
    before = f", against {found.clean:.1%} before it" if clean.labelled else ""
    text = (
        f"{start} Under a fresh attack within {threat(record)}, {found.value:.1%} of {found.inputs:,} {holds} "
        f"(95% interval: {low:.1%} to {high:.1%}){before}."
    )
    if record.each and len(record.each.totals) and found.inputs < clean.of_:
        text += " Those inputs were drawn by class, and the figures are weighted back to the data."
    if found.undecided:
        text += f" Another {found.undecided:,} are undecided, and do not count as robust."
        text += f" With them it is {found.standing:.1%}."
    if found.certified is not None:
        between = f", so on these inputs the true figure lies between {found.certified:.1%} and {found.value:.1%}"
        has_gap = not found.undecided and found.certified < found.value - 1e-9
        exact = "" if found.undecided else ", so on these inputs the figure is exact"
        text += f" Bounds prove it for {found.certified:.1%}{between if has_gap else exact}."
    text += _metric(record, found.metrics, "Under attack")
    for row in weak_classes.fallen(record.classes)[:1]:
        text += (
            f" The attack takes the class {row.name!r} from {weak_classes.before(row):.1%} down to "
            f"{row.robust or 0:.1%}, on {row.attacked:,} inputs."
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
        sentences[-1] += f" When clean, {one.clean_accuracy:.1%} of those {holds}." * record.accuracy.labelled
        is_mean = one.worst and not record.model.classifies
        sentences[-1] += _metric(record, one.metrics, "Over all of them" if is_mean else "At worst")
    return sentences


def _failed_threats(record: Record) -> list[str]:
    others = (one for one in record.threats if one.name != record.settings.first)
    return [one.name for one in others if conditions.keeps_answers(record, one).status == FAILED]


def advice(record: Record, since: Judgement | None = None) -> list[str]:
    found, plan, steps = record.robustness, record.settings.plan, []
    if record.near_chance:
        return ["Fix the scaling or the class order, as the warning describes, and audit again."]
    is_trade = since is not None and since.is_trade  # more of the same would not mend it
    if is_trade:
        steps.append("Decide whether the gain is worth the loss. If it is not, retrain at a smaller budget.")
    if missed := _missed(record):
        steps.append(f"Retrain it with more inputs of {missed}, or with more weight on them.")
    for one in record.slices.weak[:1]:
        steps.append(f"Find out why it gets only {one.accuracy:.0%} right on the slice “{one.slice}”.")
    if count := likely_mislabelled(record):
        steps.append(f"Check the suspect labels: on {count:,} of the inputs it is all but sure of another class.")
    if found.undecided:
        steps.append("Decide the undecided inputs: allow more time, or see the warning on gradients.")
    black_box, gives_way = record.model.parameters is None, _undone(record.trials[1]) > 1 - conditions.HELD
    if black_box and (gives_way or _failed_threats(record)):
        steps.append("If such changes can reach your model, harden the Keras model behind it, or train on them.")
    elif (gives_way or weak_classes.fallen(record.classes) or _failed_threats(record)) and not is_trade:
        steps.append(
            "If such changes can reach your model, retrain it with kerascov harden --from or kc.harden. Either takes "
            "this audit, and repairs all of its findings in one run."
        )
    if (found.value or 0) > 0.1 and effort_matters(record) and plan["effort"] < STANDARD:
        steps.append("The plan had short attacks, so the true figure may be lower. Before you quote it, use effort 4.")
    if found.kept[0] >= conditions.HELD:
        others = "; the curve shows others" if record.curve else ""
        steps.append(f"Make sure that this budget is as large as the changes you expect{others}.")
    ranked = record.priority
    if record.features and (top := record.features[0]).undone >= _NOTABLE:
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


class Finding(NamedTuple):
    weight: float  # about the share of right answers at stake, and over 1 for what needs no attacker
    title: str
    text: str
    case: Any  # for the gallery, or None
    export: str = ""  # how to list its inputs, where retraining alone is no remedy


def top_findings(record: Record, since: Judgement | None = None) -> list[Finding]:
    """None for a trade, where the page is about the choice between two models."""
    if record.near_chance or (since and since.is_trade):
        return []
    found = [*_of_classes(record), *_of_slices(record), *_of_threats(record), *_of_labels(record), *_of_errors(record)]
    return sorted(found, key=lambda one: -one.weight)[:_SHOWN]


def _first(cases: list[Any]) -> Any:
    return next(iter(cases), None)


def threats_to_repair(record: Record) -> list[str]:
    """Those that undo a notable share of the right answers or of one class's, or that there was no time for."""
    trials = {one.name: one for one in reversed(record.trials[1:])}
    return [
        name
        for name in record.settings.threats
        if name not in trials or _undone(trials[name]) >= _NOTABLE or weak_classes.undone(trials[name].classes)
    ]


def repair(record: Record) -> str | None:
    """The one call that mends all the findings, in the form that the audit was run in."""
    threats, commands = threats_to_repair(record), record.settings.commands
    weak = record.accuracy.labelled and weak_classes.weak(record.classes)
    if not (threats or weak or record.slices.weak or _missed(record)):
        return None
    if record.model.parameters is None:
        return "# Harden the Keras model behind this black box, and convert it again."
    if "harden" not in commands:
        return f"kc.harden({model_as_code(record)}, (x_train, y_train), (x_val, y_val), report)"
    if "repair" in commands:
        return commands["repair"]
    flags = [commands["threats"][name] for name in threats or [record.settings.first]]
    return " ".join([commands["harden"], *flags, *(["--balanced"] if weak else [])])


def _export(record: Record, flag: str, table: str | None = None) -> str:
    commands, file = record.settings.commands, f"found_{table}.csv" if table else "least_sure.csv"
    if "audit" in commands:
        return f"{commands['audit']} {flag} {commands.get('way_out', '')}{file}"
    return f'report.save("{file}", "{table}")' if table else f'report.save("{file}")'


def _of_classes(record: Record) -> Iterator[Finding]:
    classes = record.classes
    missed, weak = weak_classes.missed(classes), weak_classes.weak(classes) if record.accuracy.labelled else []
    for row in weak[:1]:
        others = f" So it is with {len(weak) - 1:,} more of the classes." if len(weak) > 1 else ""
        text = (
            f"It gets {round(row.clean * row.inputs):,} of its {row.inputs:,} clean inputs right, against "
            f"{record.accuracy.value:.0%} of all inputs.{others}"
        )
        title = f"It {'misses' if missed else 'is weak on'} the class {row.name!r}"
        yield Finding(3, title, text, _first(row.shown))
    for part in conditions.missed_parts(record)[:1]:
        text = f"{terms.subject(part.metric, part.part, CLEAN)} is {part.value:.0%}, on {part.inputs:,} inputs."
        repair = f"{_export(record, '--out')}  # then train on more inputs like the first ones"
        yield Finding(3, f"It misses {_missed(record)}", text, _first(record.mistakes), repair)
    for row in [row for row in weak_classes.fallen(classes) if row not in weak][:1]:
        text = (
            f"Under attack, {row.robust or 0:.0%} of its {row.attacked:,} inputs hold, against "
            f"{weak_classes.before(row):.0%} of them before it and {record.robustness.value:.0%} of all."
        )
        case = _first([one for one in record.gallery if one["label"] == row.name])
        yield Finding(weak_classes.before(row) - (row.robust or 0), f"The class {row.name!r} is fragile", text, case)


def _of_slices(record: Record) -> Iterator[Finding]:
    for one in record.slices.weak[:1]:
        text = f"It gets {one.accuracy:.0%} of these {one.inputs:,} inputs right, and {one.rest:.0%} of the rest."
        repair = f"{_export(record, '--slices-out', 'slices')}  # then train on more inputs like these"
        weight = 1 + one.rest - one.high if one in conditions.failing_slices(record) else 3 * (one.rest - one.high)
        yield Finding(weight, f"It is weak on the slice “{one.slice}”", text, _first(one.shown), repair)


def _of_threats(record: Record) -> Iterator[Finding]:
    found, first = record.robustness, record.settings.first
    swept = {one.name for one in record.threats if one.worst}
    if found.correct and (undone := _undone(record.trials[1])) >= _NOTABLE and first not in swept:
        column = record.features[0] if record.features and record.features[0].undone else None
        text = f"Changes within {threat(record)} undo {undone:.0%} of its right answers.{breaking(record)}"
        text += f" A change to {column.feature!r} alone undoes {column.undone:.0%}." if column else ""
        yield Finding(undone, "Small changes fool it", text, _first(record.gallery))
    for one in record.threats:
        held = one.worst.accuracy if one.worst else one.robust_accuracy
        too_few = one.inputs < conditions.ENOUGH and one.name != first
        if too_few or held is None or not one.clean_accuracy or (undone := 1 - held / one.clean_accuracy) < _NOTABLE:
            continue
        under = f"under {one.worst.variation}" if one.worst else "in the worst case"
        text = f"Its accuracy on {one.inputs:,} inputs falls from {one.clean_accuracy:.0%} to {held:.0%} {under}."
        yield Finding(undone, f"It fails under {one.name}", text, _first(one.gallery))


def _of_labels(record: Record) -> Iterator[Finding]:
    if count := likely_mislabelled(record):
        text = f"On {count:,} of the {record.accuracy.inputs:,} inputs, the model is all but sure of another class."
        repair = f"{_export(record, '--suspects-out', 'suspect_labels')}  # then check those labels"
        weight = min(5 * count / record.accuracy.inputs, 0.5)
        yield Finding(weight, "Some labels may be wrong", text, _first(record.suspects.shown), repair)


def _of_errors(record: Record) -> Iterator[Finding]:
    if record.priority.errors and not (_missed(record) or weak_classes.weak(record.classes)):
        text = f"It fails on {record.priority.errors:,} of {record.accuracy.inputs:,} inputs as they are."
        repair = f"{_export(record, '--out')}  # then train on more inputs like the first ones"
        yield Finding(1 - record.accuracy.value, "It makes clean errors", text, _first(record.mistakes), repair)
