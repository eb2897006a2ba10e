"""What `harden` is to repair: the threats that it is given, or the findings of an audit."""

import ast
import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kerascov import threats as built_in
from kerascov._src.core.errors import InputError, Remedy
from kerascov._src.core.statistics import ALPHA, fisher_test
from kerascov._src.problem.checks import keras_model
from kerascov._src.problem.identity import declaration_of, weights_checksum
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.recipe import Declaration
from kerascov._src.problem.threats.base import ThreatModel, named_threats
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.problem.wrappers import Classifier, Wrapper
from kerascov._src.report import conditions, weak_classes, wording
from kerascov._src.report.audit import Audit, declared_in, record_of, threats_of
from kerascov._src.report.clean_sections import Model
from kerascov._src.report.record import Record
from kerascov._src.report.weak_classes import ClassRow


@dataclass(frozen=True)
class Repair:
    """The model as it is judged, and what is wrong with it.

    Attributes:
        threats: All that are judged, beginning with the `trained` ones.
        weak: The classes that are weak on clean inputs.
        has_weak_part: Whether a slice is, or a label or a class of a task's masks.
    """

    model: Any
    declaration: Declaration
    threats: dict[str, ThreatModel]
    trained: list[str]
    weak: Sequence[int] = ()
    has_weak_part: bool = False
    record: Record | None = field(default=None, repr=False)

    @property
    def first(self) -> ThreatModel:
        return next(iter(self.threats.values()))

    @property
    def audited(self) -> dict[int, ClassRow]:
        """The audit's figures of each class, if it had labels."""
        if not (self.record and self.record.accuracy.labelled and self.record.classes):
            return {}
        names = self.record.class_names
        return {names.index(row.name): row for row in self.record.classes} if self.class_names else {}

    @property
    def class_names(self) -> list[str] | None:
        """None also for an older audit that names only the classes that it met."""
        names = self.record.class_names if self.record else []
        return names if self.record and names and self.record.model.classes in (0, len(names)) else None

    def check_fits(self, problem: Problem, names: Sequence[str] | None, learnt: Sequence[np.ndarray]) -> None:
        """`names` are the data's own or the caller's. `learnt` is as in `Prepared`."""
        if self.record is None:
            return
        about, own = self.record.model, Model.named(problem, None)
        if about.judged != own.judged:
            raise InputError(
                f"The audit is of {about.judged or 'a classifier'}, but the model is given as "
                f"{own.judged or 'a classifier'}.",
                Remedy(f"Give it as {wording.model_as_code(self.record)}.", "Give the audit's --task and its flags."),
            )
        if about.output not in (None, head := problem.inspection.heads[problem.inspection.head]):
            raise InputError(f"The audit is about the head {about.output!r}, not {head!r}. Audit that head first.")
        if about.classes != own.classes:
            raise InputError(f"The audit is of {about.classes:,} classes, and this model has {own.classes:,}. {_AGAIN}")
        audited = self.class_names or []
        if names and list(map(str, names)) != audited and not all(map(str.isdigit, audited)):
            raise InputError(
                f"The audit has the classes {', '.join(audited[:20])}, but this data has "
                f"{', '.join(map(str, names[:20]))}. Give data with the audit's classes, in the same order."
            )
        if self.audited:
            self._check_classes(*learnt)

    def _check_classes(self, right: np.ndarray, labels: np.ndarray) -> None:
        if lacking := [row.name for number, row in self.audited.items() if number not in labels]:
            raise InputError(
                f"The audit has {weak_classes.in_words(lacking)}, of which the training data has no input, so the "
                "model would forget it. Give data with all of the audit's classes."
            )
        for number, row in self.audited.items():
            own = right[labels == number]
            chance = fisher_test(own.sum(), len(own), round(row.clean * row.inputs), row.inputs) * len(self.audited)
            if own.mean() < weak_classes.FLOOR * row.clean and chance < ALPHA / 50:
                raise InputError(
                    f"The audit has {row.clean:.0%} of the class {row.name!r} right, but of its training inputs the "
                    f"model gets {own.mean():.0%} right. Check that the model, the scaling and the numbers of the "
                    "classes are the audit's. If this data is of another kind, audit the model on some of it."
                )

    @property
    def doubts(self) -> list[str]:
        others = [one.model.head for one in (self.record.heads if self.record else ()) if wording.repair(one)]
        text = "One run repairs one head, so the audit's findings about {!r} remain. Audit the result."
        return [text.format(head) for head in others]


_AGAIN = "Audit this model, or give the one that was audited."


def repair_of(model: Any, given: Any) -> Repair:
    if not isinstance(given, Audit):
        threats = named_threats(given)
        return Repair(model, declaration_of(model), threats, list(threats))
    record = record_of(given)
    check_same_model(given, keras_model(model))
    if record.near_chance:
        raise InputError(f"The audit's data does not fit the model, so mend that first. {record.near_chance}")
    model, carried = _as_audited(model, record.model), declared_in(given)
    threats = threats_of(given) or {name: _rebuilt(record, name) for name in record.settings.threats}
    repair = Repair(model, declaration_of(model), threats, [], record=record)
    numbers = {row.name: number for number, row in repair.audited.items()}
    weak = [numbers[row.name] for row in weak_classes.weak(record.classes) if row.name in numbers]
    has_weak_part = bool(record.slices.weak or conditions.missed_parts(record))
    trained = wording.threats_to_repair(record) or ([] if weak or has_weak_part else list(threats))
    if trained and record.model.threshold:  # its owner has weighed the two classes by that
        weak = []
    recipe, names = repair.declaration.recipe or carried.recipe, repair.class_names
    if recipe and not recipe.classes and names and not all(map(str.isdigit, names)):
        recipe = dataclasses.replace(recipe, classes=tuple(names))
    return dataclasses.replace(
        repair,
        declaration=dataclasses.replace(repair.declaration, recipe=recipe),
        threats={name: threats[name] for name in [*trained, *threats]},
        trained=trained,
        weak=weak,
        has_weak_part=has_weak_part,
    )


def check_same_model(audit: Audit, model: Any) -> None:
    about = record_of(audit).model
    if about.parameters is None:
        raise InputError(f"The audit is of the black box {about.name!r}. {_AGAIN}")
    if about.parameters != model.count_params():
        raise InputError(
            f"The audit is of {about.name!r} with {about.parameters:,} parameters, and this model has "
            f"{model.count_params():,}. {_AGAIN}"
        )
    if about.weights not in (None, weights_checksum(model)):
        raise InputError(f"The audit is of {about.name!r}, whose weights are not those of this model. {_AGAIN}")


def _as_audited(model: Any, about: Model) -> Any:
    """With the audit's head and threshold."""
    spec = model if isinstance(model, Wrapper) else Classifier(model)
    if about.judged or not isinstance(spec, Classifier):
        return model
    if spec is model and spec.threshold is not None and spec.threshold != (about.threshold or 0.5):
        raise InputError(
            f"The audit is at the threshold {about.threshold or 0.5:g}, and the model is given {spec.threshold:g}. "
            "Leave out the threshold, or audit the model at this one."
        )
    return dataclasses.replace(
        spec, threshold=about.threshold, output=about.output if spec.output is None else spec.output
    )


_KINDS: dict[str, Any] = {name: getattr(built_in, name) for name in built_in.__all__}
_KINDS |= {"Threat": Threat, "InputSpace": InputSpace}


def _rebuilt(record: Record, name: str) -> ThreatModel:
    """From its text in the file, which is parsed and never run. The first one's exact settings are stored too."""
    text, first = record.settings.threats[name], record.settings.threat

    def value(node: ast.expr) -> Any:
        if not isinstance(node, ast.Call):
            return ast.literal_eval(node)
        return _KINDS[ast.unparse(node.func)](**{str(one.arg): value(one.value) for one in node.keywords})

    try:
        ends = zip(first["space"]["bounds"], (-np.inf, np.inf), strict=True)  # JSON has null for either
        bounds: Any = [np.where(np.isnan(stored := np.array(one, float)), end, stored) for one, end in ends]
        space = InputSpace(**first["space"] | {"bounds": bounds})
        if name == record.settings.first and first["eps"] is not None:
            return Threat(first["eps"], first["norm"], mask=first["mask"], space=space, levels=first["levels"])
        call: Any = ast.parse(re.sub(r"\binf\b", "1e999", text.replace(repr(space), "None")), mode="eval").body
        if call.args or ast.unparse(call.func) == "Text":  # its words are abbreviated
            raise ValueError
        stated = {str(one.arg): value(one.value) for one in call.keywords}
        return _KINDS[ast.unparse(call.func)](**stated | ({"space": space} if repr(space) in text else {}))
    except (InputError, SyntaxError, ValueError, LookupError, TypeError, AttributeError):
        raise InputError(
            f"The audit's file does not hold all of its threat {name!r}, which has data or code in it.",
            Remedy(
                "Give the Audit that kc.audit returned, or the threats themselves.",
                "Audit the model with kerascov audit, or leave out --from and give --threat.",
            ),
        ) from None
