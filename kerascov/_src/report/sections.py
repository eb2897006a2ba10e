"""Results as the plain values that an audit stores. A change of their form needs a new format version."""

import dataclasses
import math
import platform
import sys
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from kerascov._src.core.errors import InputError
from kerascov._src.core.identity import fingerprint
from kerascov._src.core.statistics import clopper_pearson
from kerascov._src.measure.coverage.prioritization import apfd, ctm
from kerascov._src.problem import data
from kerascov._src.problem.checks import is_black_box
from kerascov._src.problem.identity import declaration_of, wrapper_settings
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.base import FiniteThreat, mask_by_input
from kerascov._src.problem.threats.lp import threat_config
from kerascov._src.problem.threats.space import space_config
from kerascov._src.report.clean_pass import CleanPass
from kerascov._src.search.evaluation.evaluate import Evaluation
from kerascov._src.search.evaluation.sweep import Sweep, kind_of

Section = dict[str, Any]
_SHOWN_KINDS = 4
_BINS = 20
_RANKED = 1000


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


def plain(value: Any) -> Any:
    """Fit for strict JSON: what is not finite becomes None."""
    if isinstance(value, dict):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def without_labels(table: Section) -> Section:
    """For a task, whose labels are no classes but values of the user's records."""
    return table | {name: [""] * len(table[name]) for name in ("label", "predicted")}


def model(problem: Problem, name: str | None) -> Section:
    parameters = None if is_black_box(problem.model) else problem.model.count_params()
    about = {"name": name or problem.model.name, "parameters": parameters, "classes": problem.classes}
    stated = ", ".join(f"{name}={value!r}" for name, value in wrapper_settings(problem.spec).items())
    judged = {} if problem.classes else {"judged": f"{type(problem.spec).__name__}(model, {stated})"}
    recipe = declaration_of(problem.spec).recipe
    about |= {"threshold": getattr(problem.spec, "threshold", None), "recipe": recipe and dataclasses.asdict(recipe)}
    return {**about, "task": problem.objective.name, **judged}


def _kind(threat: Any) -> str:
    if isinstance(threat, FiniteThreat):
        return "finite"
    return "continuous" if threat.follows_gradients else "plain"


def settings(
    threats: dict[str, Any],
    shape: tuple[int, ...],
    seed: int,
    batch_size: int,
    time_limit: float | None,
    plan: dict[str, int],
) -> Section:
    threat = next(iter(threats.values()))
    # A mask per input is as large as the data.
    mask = {} if mask_by_input(threat, shape) is None else {"mask": f"per input, {fingerprint(threat.mask)}"}
    versions = {
        "kerascov": sys.modules["kerascov"].__version__,
        "keras": keras.__version__,
        "python": platform.python_version(),
    }
    return {
        "threat": {
            **(threat_config(threat) or {"eps": None, "identity": threat.identity(), "kind": _kind(threat)}),
            **mask,
            "space": space_config(threat.space),
            "text": repr(threat),
        },
        "threats": {name: repr(one) for name, one in threats.items()},
        "seed": seed,
        "batch_size": batch_size,
        "time_limit": time_limit,
        "plan": plan,
        "backend": keras.backend.backend(),
        "versions": versions,
        "command": None,
        "commands": {},
    }


def accuracy(rows: data.Batch, clean: CleanPass, total: int) -> Section:
    sample = [array[:16].tobytes() for array in tree.flatten(rows.x) if not array.dtype.hasobject]
    sample = sample or [ascii(array[:16].tolist()).encode() for array in tree.flatten(rows.x)]
    return {
        "value": np.mean(~clean.wrong),
        "metrics": clean.metrics,
        "inputs": len(clean.wrong),
        "of": total,
        "labelled": rows.y is not None,
        "data": zlib.crc32(b"".join(sample)),
    }


def _task_metrics(verdict: Evaluation) -> dict[str, tuple[float, float]]:
    """A classifier's classes have a section of their own."""
    return {} if verdict.per_class else verdict.metrics


def robustness(verdict: Evaluation) -> Section:
    stages = [{"attack": s.attack, "attacked": s.attacked, "broken": s.broken} for s in verdict.stages if s.attacked]
    return {
        "value": verdict.robust_accuracy,
        "exhaustive": verdict.exhaustive,
        "certified": verdict.certified_accuracy,
        "metrics": _task_metrics(verdict),
        "interval": verdict.interval,
        "inputs": verdict.inputs,
        "correct": verdict.correct.sum(),
        "robust": verdict.robust.sum(),
        "undecided": verdict.undecided,
        "stages": stages,
        "checks": {check.name: check.status for check in verdict.checks},
    }


def attacked(verdict: Evaluation, shown: list[Section]) -> Section:
    """A further threat, of which only the worst case is known."""
    names = "inputs", "clean_accuracy", "robust_accuracy", "interval"
    figures = {name: getattr(verdict, name) for name in names} | {"metrics": _task_metrics(verdict)}
    return {
        **figures,
        "mean_accuracy": None,
        "worst": None,
        "grid": None,
        "gallery": shown,
        "held": _digits(verdict.robust),
    }


def swept(table: Sweep, x0: np.ndarray, pictured: Callable[[np.ndarray, np.ndarray], list[Section]]) -> Section:
    """A further threat with every variation tried. x0 is shown under the worst variation of the worst kinds."""
    figures = {name: getattr(table, name) for name in ("inputs", "clean_accuracy", "robust_accuracy", "mean_accuracy")}
    order, threat = np.argsort(table.accuracy, kind="stable"), table.threat
    firsts = np.unique([kind_of(table.variations[i]) for i in order], return_index=True)[1]
    worst = [table.variations[i] for i in order[np.sort(firsts)[:_SHOWN_KINDS]]]
    clean, positions = np.repeat(x0[None], len(worst), axis=0), [list(threat.variations).index(one) for one in worst]
    changed = ops.convert_to_numpy(threat.apply(ops.convert_to_tensor(clean), np.array(positions, "int32")))
    return {
        **figures,
        "metrics": table.metrics,
        "interval": clopper_pearson(round(table.robust_accuracy * table.inputs), table.inputs),
        "worst": {"variation": str(worst[0]), "accuracy": table.accuracy[order[0]]},
        "grid": dict(zip(("rows", "columns", "accuracy"), table.grid(), strict=True)),
        "gallery": [
            {"variation": str(one), **shown} for one, shown in zip(worst, pictured(clean, changed), strict=True)
        ],
    }


def outputs(names: Names, verdict: Evaluation, better: int) -> list[Section]:
    """A task's metric for each output, label or class of a mask, the worst first."""
    rows = [
        {"name": names.classes[i], "clean": clean, "attacked": attacked}
        for i, (clean, attacked) in verdict.per_output.items()
        if not math.isnan(clean)
    ]
    return sorted(rows, key=lambda row: better * np.nan_to_num(row["attacked"], nan=row["clean"]))


def classes(names: Names, labels: np.ndarray, predicted: np.ndarray, verdict: Evaluation) -> list[Section]:
    """Weakest first. A class of which no input was attacked has no robust figure."""
    rows = [
        {
            "name": names.classes[c],
            "inputs": np.sum(labels == c),
            "clean": np.mean(predicted[labels == c] == c),
            "attacked": np.sum(verdict.y == c),
            "robust": verdict.per_class.get(c, math.nan),
        }
        for c in (np.unique(labels).tolist() if verdict.per_class else ())
    ]
    return sorted(rows, key=lambda row: (np.nan_to_num(row["robust"], nan=2), row["clean"]))


def _digits(flags: np.ndarray) -> str:
    return "".join(map(str, flags.astype(int)))


def each(rows: data.Batch, names: Names, labels: np.ndarray, clean: CleanPass, verdict: Evaluation) -> Section:
    """What a later audit needs to pair its inputs with these. The attacked inputs are the first ones."""

    flags = {"right": _digits(~clean.wrong), "robust": _digits(verdict.robust)}
    return {"index": rows.indices[: len(labels)], "class": labels, "class_names": names.classes, **flags}


def curve(found: Any) -> Section:
    names = ("eps", "robust_accuracy", "intervals", "undecided", "inputs", "attacks", "breaking_point")
    return {name: getattr(found, name) for name in names}


def attack_metrics(found: Any) -> Section:
    return {name: getattr(found, name) for name in ("successes", "acac", "actc", "l2", "linf", "ass", "rgb", "ric")}


def fuzz(cases: Any) -> Section:
    return {
        "tried": cases.tried,
        "cases": len(cases),
        "seeds": cases.seeds["fuzzed"],
        "failing": cases.seeds["failing"],
    }


def distribution(values: np.ndarray) -> Section | None:
    values = values[np.isfinite(values)]
    if not len(values):
        return None
    top = np.quantile(values, 0.98) or values.max() or 1.0  # the last bin takes the tail
    counts, edges = np.histogram(np.minimum(values, top), _BINS, (0, top))
    return {"inputs": len(values), "median": np.median(values), "counts": counts, "edges": edges}


def coverage(found: Any, references: int) -> Section | None:
    if found is None:
        return None
    return {"inputs": found.inputs, "references": references, "scores": found.scores, "by_layer": found.by_layer}


def priority(names: Names, clean_pass: CleanPass) -> Section:
    wrong, order, by = clean_pass.wrong, ctm(clean_pass.score), clean_pass.scored_by
    orders = {"DeepGini": order} if by == "deep_gini" else {}  # a loss knows the labels, so its order proves nothing
    if clean_pass.surprise is not None:
        orders["DSA"] = np.argsort(-np.nan_to_num(clean_pass.surprise, nan=np.inf), kind="stable")
    top = order[: _RANKED if orders or clean_pass.score.any() else 0]
    return {
        "by": by,
        "errors": wrong.sum(),
        "apfd": {name: apfd(ranking, wrong) for name, ranking in orders.items() if wrong.any()},
        "errors_in_first_tenth": wrong[order[: math.ceil(len(order) / 10)]].sum(),
        "ranked": {
            "input": [names.inputs[row] for row in top],
            "label": clean_pass.label[top],
            "predicted": clean_pass.answer[top],
            by: clean_pass.score[top].round(5),
        },
    }
