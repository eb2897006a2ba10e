"""An audit's verdict and advice, in plain words."""

import re
from typing import Any

import numpy as np

from kerascov._src.problem.recipe import Recipe
from kerascov._src.report import weak_classes

Record = dict[str, Any]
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


def classifies(record: Record) -> bool:
    return record["model"]["task"] == "classification"


def _metric(metrics: dict[str, Any], under: str) -> str:
    """The sentence on a task's first metric."""
    for name, (clean, changed) in list(metrics.items())[:1]:
        if clean is not None and changed is not None:
            return f" Its {METRICS[name]} goes from {clean:.4g} to {changed:.4g} {under}."
    return ""


def budget(record: Record, eps: float | None = None) -> str:
    """Such as "8/255", where that is how it would be written."""
    threat = record["settings"]["threat"]
    stated, bounds = float(np.max(threat["eps"])), threat["space"]["bounds"]
    value = stated if eps is None else eps
    if bounds == [0, 255] and threat["norm"] == "linf" and value:
        return f"{value:.4g}/255"
    in_levels = bounds == [0, 1] and abs(510 * stated - round(510 * stated)) < 1e-6 and round(stated, 3) != stated
    return f"{255 * value:.4g}/255" if in_levels and value else f"{value:.4g}"


def threat(record: Record) -> str:
    stated = record["settings"]["threat"]
    if stated["eps"] is None:
        return stated["text"]
    per_feature = " at most, by feature" if np.ndim(stated["eps"]) else ""
    return f"{'L∞' if stated['norm'] == 'linf' else 'L2'} {budget(record)}{per_feature}"


def threats_as_code(record: Record) -> str:
    settings = record["settings"]
    texts = settings["threats"]
    code = "{" + ", ".join(f"{name!r}: {text}" for name, text in texts.items()) + "}"
    code = re.sub(
        r"\b(Corruptions|Spatial|Occlusion|Table|Text)\(",
        r"kc.threats.\1(",
        code if len(texts) > 1 else settings["threat"]["text"],
    )
    return re.sub(r"\b(Threat|InputSpace)\(", r"kc.\1(", code)


def model_as_code(record: Record) -> str:
    about = record["model"]
    if classifies(record) and about["threshold"]:
        return f"kc.Classifier(model, threshold={about['threshold']})"
    return "model" if classifies(record) else f"kc.{'tasks.' * (about['task'] != 'task')}{about['judged']}"


def breaking_point(record: Record) -> str | None:
    point = record["curve"] and record["curve"]["breaking_point"]
    if not point:
        return None
    number, slash, levels = budget(record, point).partition("/")
    return f"{float(f'{float(number):.2g}'):g}{slash}{levels}"


def breaking(record: Record) -> str:
    return f" A change of {point} undoes half of them." if (point := breaking_point(record)) else ""


def likely_mislabelled(record: Record) -> int:
    """Where most of a class is missed, the fault is the model's."""
    ranked = record["suspects"]["ranked"]
    missed = {row["name"] for row in record["classes"] if row["clean"] < 0.5 and row["inputs"] > 1}
    pairs = zip(ranked["margin"], ranked["label"], strict=True)
    return sum(margin <= -_SURE and label not in missed for margin, label in pairs)


def worst_class(record: Record) -> str:
    """The sentence on the classes, if labels were given."""
    ranked = weak_classes.ranked(record["classes"])
    if not (record["classes"] and record["accuracy"]["labelled"]):
        return ""
    few = len(record["classes"]) - len(ranked)
    unranked = f" There are too few inputs to rank {few:,} of the {len(record['classes']):,} classes seen." * bool(few)
    return (
        "".join(
            f" Its worst class, {row['name']!r}, has {row['clean']:.1%} of {row['inputs']:,} clean inputs right."
            for row in ranked[:1]
        )
        + unranked
    )


def grade(record: Record) -> tuple[str, str]:
    """(tone, headline)."""
    found = record["robustness"]
    if record["near_chance"] or not found["correct"]:
        return "unsure", "Check the data first: it does not seem to fit the model"
    kept, at_best = (count / found["correct"] for count in (found["robust"], found["robust"] + found["undecided"]))
    if at_best < 0.25:
        return "bad", "Fragile: small changes fool this model"
    if missed := weak_classes.missed(record["classes"]):
        return "bad", f"It misses {_classes(missed)}"
    if at_best - kept > 0.1:
        return "unsure", "No verdict: too many inputs are undecided"
    if kept < _HELD:
        return "mixed", f"Partly robust: small changes undo {1 - kept:.0%} of its right answers"
    if fragile := weak_classes.fragile(record["classes"]):
        return "mixed", f"Partly robust: small changes undo {_classes(fragile)}"
    if failed := _failed_threats(record):
        return "mixed", f"It held up within {threat(record)}, but not against {' or '.join(failed)}"
    if weak := [one for one in record["slices"]["weak"] if one["high"] < weak_classes.FLOOR * one["rest"]]:
        return "mixed", f"It held up on most inputs, but not on the slice “{weak[0]['slice']}”"
    if doubtful := weak_classes.doubtful(record["classes"]):
        return "unsure", f"It held up, but may miss {_classes(doubtful)}: there are too few inputs to be sure"
    if record["warnings"]:
        return "unsure", "It held up, but read the warnings"
    return "good", "It held up against these attacks, at this budget"


def key_figures(record: Record) -> list[tuple[str, str]]:
    """Each as (value, name)."""

    def percent(share: float | None) -> str:
        return "n/a" if share is None else f"{share:.1%}"

    found, labelled = record["robustness"], record["accuracy"]["labelled"]
    holds = "unchanged" if not labelled else "right" if classifies(record) else "pass"
    figures = [
        (percent(record["accuracy"]["value"]), f"of {record['accuracy']['inputs']:,} {holds} when clean")
    ] * labelled
    for row in weak_classes.ranked(record["classes"])[:labelled]:
        figures.append((percent(row["clean"]), f"in the worst class, {row['name']}"))
    first = next(iter(record["settings"]["threats"]))
    under = first if record["settings"]["threat"]["eps"] is None else threat(record)
    figures.append((percent(found["value"]), f"of {found['inputs']:,} {holds} under attack ({under})"))
    figures += [(percent(found["certified"]), "proved by bounds")] * (found["certified"] is not None)
    if point := breaking_point(record):
        figures.append((point, "is the change that undoes half"))
    for one in record["threats"]:
        share, how = (one["mean_accuracy"], "on average") if one["worst"] else (one["robust_accuracy"], "at worst")
        figures.append((percent(share), f"of {one['inputs']:,} under {one['name']}, {how}"))
    for name, pair in list(found["metrics"].items())[:1]:
        figures.append((" → ".join("n/a" if value is None else f"{value:.4g}" for value in pair), METRICS[name]))
    return figures


def _classes(rows: list[dict[str, Any]]) -> str:
    others = f" and {len(rows) - 1:,} other class{'es' * (len(rows) > 2)}" * (len(rows) > 1)
    return f"the class {rows[0]['name']!r}{others}"


def _effort_matters(record: Record) -> bool:
    """Whether stronger attacks could lower the robust accuracy."""
    found = record["robustness"]
    return bool(found["robust"]) and not found["exhaustive"] and record["settings"]["threat"].get("kind") != "finite"


def verdict(record: Record) -> str:
    clean, found = record["accuracy"], record["robustness"]
    low, high = found["interval"]
    if clean["labelled"] and not classifies(record):
        start, holds = f"It passes on {clean['value']:.1%} of {clean['inputs']:,} clean inputs.", "still pass"
    elif clean["labelled"]:
        start, holds = f"It gets {clean['value']:.1%} of {clean['inputs']:,} clean inputs right.", "are still right"
    else:
        start, holds = "No labels were given, so its own predictions stand in.", "keep their prediction"
    start += worst_class(record)
    if found["value"] is None:
        attacks = "The attacks decided no input" if found["stages"] else "No attack ran"
        return f"{start} {attacks}, so its robust accuracy within {threat(record)} is unknown."
    undecided = f" Another {found['undecided']:,} are undecided, and do not count as robust." * bool(found["undecided"])
    if found["certified"] is not None:
        undecided += (
            f" Bounds prove it for {found['certified']:.1%}, so on these inputs the true figure lies between "
            f"{found['certified']:.1%} and {found['value'] + found['undecided'] / found['inputs']:.1%}."
        )
    return (
        f"{start} Under a fresh attack within {threat(record)}, {found['value']:.1%} of {found['inputs']:,} {holds} "
        f"(95% interval: {low:.1%} to {high:.1%}).{undecided}{_metric(found['metrics'], 'under attack')}"
        + "".join(
            f" The attack takes the class {row['name']!r} from {row['clean']:.1%} down to {row['robust']:.1%}, on "
            f"{row['attacked']:,} inputs."
            for row in weak_classes.fallen(record["classes"])[:1]
        )
        + (f" A change of {point} undoes half of its right answers." if (point := breaking_point(record)) else "")
    )


def other_threats(record: Record) -> list[str]:
    """A sentence for each."""
    holds, sentences = "are right" if record["accuracy"]["labelled"] else "keep their prediction", []
    holds = holds if classifies(record) else "pass"
    for one in record["threats"]:
        inputs = f"of {one['inputs']:,} inputs {holds}"
        if one["robust_accuracy"] is None:
            sentences.append(f"Under {one['name']}, the attacks decided no input.")
        elif one["worst"] is None:
            sentences.append(f"In the worst case under {one['name']}, {one['robust_accuracy']:.1%} {inputs}.")
        else:
            sentences.append(
                f"Under {one['name']}, {one['mean_accuracy']:.1%} {inputs} on average, and "
                f"{one['worst']['accuracy']:.1%} under the worst one, {one['worst']['variation']}."
            )
        sentences[-1] += _metric(one["metrics"], "over all of them" if one["worst"] else "there")
    return sentences


def _failed_threats(record: Record) -> list[str]:
    """The further threats whose worst case undoes over a tenth of the right answers."""
    others = (one for one in record["threats"] if one["name"] != next(iter(record["settings"]["threats"])))
    return [one["name"] for one in others if (one["robust_accuracy"] or 0) < _HELD * one["clean_accuracy"]]


def advice(record: Record) -> list[str]:
    found, plan, steps = record["robustness"], record["settings"]["plan"], []
    if record["near_chance"]:
        return ["Fix the scaling or the class order, as the warning describes, and audit again."]
    if missed := weak_classes.missed(record["classes"]):
        steps.append(f"Retrain it with more inputs of {_classes(missed)}, or with balanced class weights.")
    elif doubtful := weak_classes.doubtful(record["classes"]):
        steps.append(f"Audit it on more inputs of {_classes(doubtful)}.")
    for one in record["slices"]["weak"][:1]:
        steps.append(f"Find out why it gets only {one['accuracy']:.0%} right on the slice “{one['slice']}”.")
    if count := likely_mislabelled(record):
        steps.append(f"Check the suspect labels: on {count:,} of the inputs it is all but sure of another class.")
    if found["undecided"]:
        steps.append("Decide the undecided inputs: allow more time, or see the warning on gradients.")
    black_box = record["model"]["parameters"] is None
    if black_box and (found["robust"] + found["undecided"] < _HELD * found["correct"] or _failed_threats(record)):
        steps.append("If such changes can reach your model, harden the Keras model behind it, or train on them.")
    elif found["robust"] + found["undecided"] < _HELD * found["correct"] or weak_classes.fragile(record["classes"]):
        steps.append(
            "If such changes can reach your model, retrain it with kerascov harden or kc.harden. Then compare the two "
            "models with kerascov compare or kc.compare."
        )
    if not black_box and (failed := _failed_threats(record)):
        steps.append(
            f"Retrain it against those of these threats that it can meet in use: {', '.join(failed)}. Give one to "
            "kerascov harden as --threat, or to kc.harden."
        )
    value, kind = found["value"] or 0, record["settings"]["threat"].get("kind", "continuous")
    if value > 0.1 and _effort_matters(record) and plan["effort"] < _STRONG_EFFORT:
        steps.append(
            "Time allowed only short attacks, so the true figure may be lower. Before you quote it, audit with a "
            "longer time limit or run kc.evaluate."
        )
    elif value > 0.1 and kind == "continuous" and not plan["checks"]:
        steps.append(
            "The checks for masked gradients did not fit the time limit. Allow more before you quote the figure."
        )
    if found["robust"] >= _HELD * found["correct"]:
        others = "; the curve shows others" * bool(record["curve"])
        steps.append(f"Make sure that this budget is as large as the changes you expect{others}.")
    ranked = record["priority"]
    if record["features"] and (top := record["features"][0])["undone"]:
        steps.append(
            f"Make sure that {top['feature']!r} cannot be misstated in use: a change to it alone undoes "
            f"{top['undone']:.0%} of the right answers."
        )
    if ranked["by"] == "deep_gini" and ranked["errors_in_first_tenth"] >= max(0.25 * ranked["errors"], 2):
        steps.append(
            f"Look at the inputs it is least sure of: the first tenth holds {ranked['errors_in_first_tenth']:,} of its "
            f"{ranked['errors']:,} clean errors."
        )
    return steps


def same_threat(before: Record, after: Record) -> bool:
    stated = [record["settings"]["threat"] for record in (before, after)]
    threats = [one if one["eps"] is None else {**one, "text": ""} for one in stated]
    return threats[0] == threats[1]


def was_cut_short(record: Record) -> bool:
    """Whether its robust accuracy is too low, or unknown, for want of time."""
    found = record["robustness"]
    return found["value"] is None or (
        any("stopped early" in one for one in record["warnings"]) and found["undecided"] > 0
    )


def judged_otherwise(before: Record, after: Record) -> list[str]:
    """Why no figure of the two audits can be compared."""
    old, new = before["model"], after["model"]
    if old.get("judged") != new.get("judged"):
        return ["The two audits have different tasks or tolerances, so their pass rates cannot be compared."]
    notes = []
    if classifies(after) and (was := old["threshold"] or 0.5) != (now := new["threshold"] or 0.5):
        notes.append(f"The threshold was {was:g} before and {now:g} after, so the figures cannot be compared.")
    recipes = [Recipe.from_dict(one["recipe"]) for one in (old, new) if one["recipe"]]
    if len(recipes) == 2 and (parts := recipes[0].differences(recipes[1])):
        notes.append(f"The two audits differ in their {' and '.join(parts)}, so the figures cannot be compared.")
    return notes


def differences(before: Record, after: Record) -> list[str]:
    """Why two audits' figures may not be comparable."""
    notes = []
    if not same_threat(before, after):
        notes.append("The two audits have different threats, so their robust accuracies cannot be compared.")
    elif was_cut_short(before) or was_cut_short(after):
        notes.append("The attacks of an audit left inputs undecided, so the robust accuracies are not compared.")
    earlier = {one["name"]: one["identity"] for one in before["threats"]}
    for one in after["threats"]:
        if earlier.get(one["name"], one["identity"]) != one["identity"]:
            notes.append(f"The threat {one['name']!r} differs between the two audits, so its figures do too.")
    notes += judged_otherwise(before, after)
    if any(before["accuracy"][key] != after["accuracy"][key] for key in ("of", "data")):
        notes.append("The two audits are of different data, or of different samples of it.")
    efforts = [record["settings"]["plan"]["effort"] for record in (before, after)]
    if efforts[1] < efforts[0] and _effort_matters(after):
        notes.append(
            f"The attacks had effort {efforts[0]} before and {efforts[1]} after, of 4. Less effort flatters a model."
        )
    elif efforts[1] > efforts[0] and _effort_matters(before):
        notes.append(
            f"The attacks had effort {efforts[0]} before and {efforts[1]} after, of 4, which alone may lower the "
            "figure. Give the later audit the earlier one's plan."
        )
    return notes
