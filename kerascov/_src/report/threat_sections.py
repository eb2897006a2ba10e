"""The sections of an audit about its threats, in the order of the page."""

import math
import platform
import sys
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from kerascov._src.core.identity import fingerprint
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.threats.base import FiniteThreat
from kerascov._src.problem.threats.lp import mask_by_input, threat_config
from kerascov._src.problem.threats.space import space_config
from kerascov._src.report.clean_sections import Histogram, histogram
from kerascov._src.report.gallery import Case
from kerascov._src.report.sections import Section
from kerascov._src.report.stages import Stages
from kerascov._src.report.trials import Metric, Requirement, Trial


class Metrics(Section):
    key, title, place = "metrics", "Metrics", "first"
    about = """Each has its 95% interval below it. Under a threat, the figure follows the clean one of the same inputs.
        {% if audit.model.classes == 2 %}Precision and recall are those of {{ audit.class_names[1] }}.{% endif %}
        {% if audit.model.threshold %}The threshold is {{ audit.model.threshold }}.{% endif %}"""
    shown_if = "wording.metric_table(audit)"
    template = """
        {% set unders = section | map(attribute="under") | unique | list %}
        <div class="scroll tall" tabindex="0"><table>
          <tr><th>Metric</th>{% for under in unders %}<th>{{ under }}</th>{% endfor %}</tr>
          {% for name, row in wording.metric_table(audit).items() %}
          <tr><td>{{ name }}</td>
            {% for under in unders %}<td>{% if under in row %}{% set one = row[under] %}
              {% if under != "clean" %}{{ terms.figure(one.metric, one.clean) }} → {% endif %}
              <b>{{ terms.figure(one.metric, one.value) }}</b><br><span class="soft">
              {{- terms.figure(one.metric, one.low) }} to {{ terms.figure(one.metric, one.high) }}</span>
            {% endif %}</td>{% endfor %}</tr>
          {% endfor %}
        </table></div>
    """

    @classmethod
    def of(cls, stages: Stages) -> list[Metric]:
        return sorted(stages.drawn.estimates, key=lambda one: one.under != "clean")


@dataclass(frozen=True)
class Curve(Section):
    key, title, place, together = "curve", "Robustness curve", "beside", True
    about = """Accuracy as the budget grows. It comes from short attacks on
        {{ audits | map(attribute="1.curve.inputs") | unique | join(" and ") }} inputs, so it can differ from the figure
        at the top. The band is the 95% interval.
        {% if audits | map(attribute="1.curve.undecided") | map("max") | max %}
        It reaches up over the inputs left undecided.{% endif %}"""
    template = "{{ charts.curves(audits) }}"

    eps: Any
    robust_accuracy: Any
    intervals: Any
    undecided: Any
    inputs: int
    attacks: Any
    breaking_point: float | None = None

    @classmethod
    def of(cls, stages: Stages) -> "Curve | None":
        return cls.copied(stages.curve)


@dataclass(frozen=True)
class Feature(Section):
    key, title, place = "features", "Columns that matter", "beside"
    about = "The share of right answers that a change to this column alone undoes, within its budget."
    template = """
        <table>
          <tr><th>Column</th><th>Undone</th><th>of</th></tr>
          {% for row in section[:15] %}
          <tr><td>{{ row.feature }}</td>{{ charts.share(row.undone) }}<td>{{ row.inputs | commas }}</td></tr>
          {% endfor %}
        </table>
    """

    feature: str
    undone: float
    inputs: int

    @classmethod
    def of(cls, stages: Stages) -> "list[Feature]":
        return sorted((cls(*row) for row in stages.features), key=lambda row: -row.undone)


@dataclass(frozen=True)
class Output(Section):
    key, title, place = "outputs", "Weakest outputs", "beside"
    about = """The {{ terms.name(audit.robustness.metrics | first) }} of each, on the attacked inputs."""
    template = """
        <table>
          <tr><th>Output</th><th>Clean</th><th>Attacked</th></tr>
          {% for row in section[:10] %}
          <tr><td>{{ row.name }}</td><td>{{ row.clean | figure }}</td><td>{{ row.attacked | figure }}</td></tr>
          {% endfor %}
        </table>
    """

    name: str
    clean: float
    attacked: float

    @classmethod
    def of(cls, stages: Stages) -> "list[Output]":
        """A task's metric for each output, label or class of a mask, the worst first."""
        names, better = stages.names.classes, stages.problem.objective.better
        rows = [cls(names[at], *pair) for at, pair in stages.verdict.per_output.items() if not math.isnan(pair[0])]
        return sorted(rows, key=lambda row: better * np.nan_to_num(row.attacked, nan=row.clean))


class Gallery(Section):
    key, title, place, shown_if = "gallery", "What fools it", "attacks", "true"
    about = """
        {% set case = section[0] if section else {} %}
        {% if "curves" in case %}The original series in grey, and the changed one in blue.
        {% elif "text" in case %}Each text before and after.
        {% elif "images" not in case %}The values that changed, in their own units.
        {% elif audit.model.task == "segmentation" %}
        The original under its true mask, the perturbation (magnified), and the result under the predicted mask.
        {% else %}The original, the perturbation (magnified), and the result.
        {% endif %}
    """
    template = """
        {% if section %}{{ gallery(section) }}
        {% elif audit.robustness.stages | sum("broken") %}<p>This audit was saved without its examples.</p>
        {% else %}<p>{{ "No attack changed a right answer." if audit.robustness.stages else "No attack ran." }}</p>
        {% endif %}
        {% set metrics = audit.attack_metrics %}
        {% if metrics %}
        <p>Over {{ metrics.successes | commas }} such cases, the wrong class has a mean probability of
          {{ metrics.acac | percent }} and the right one {{ metrics.actc | percent }}; the mean L2 distance is
          {{ metrics.l2 | figure }}.
          {% if metrics.ass is not none %}Their structural similarity to the originals is {{ metrics.ass | figure }}.
          {% endif %}
          {% if metrics.ric is not none %}
          {{ metrics.ric | percent }} still work after JPEG compression, and {{ metrics.rgb | percent }} after a blur.
          {% endif %}
          <span class="soft">Attacks stop at their first success, so stronger cases exist.</span></p>
        {% endif %}
    """

    @classmethod
    def of(cls, stages: Stages) -> list[Case]:
        return stages.gallery


@dataclass(frozen=True)
class AttackMetrics(Section):
    key = "attack_metrics"

    successes: int
    acac: float | None
    actc: float | None
    l2: float | None
    linf: float | None
    ass: float | None
    rgb: float | None
    ric: float | None

    @classmethod
    def of(cls, stages: Stages) -> "AttackMetrics | None":
        return cls.copied(stages.attack_metrics)


class Threats(Section):
    key, title, place = "threats", "Accuracy under each further threat", "attacks"
    about = """The mean is over all variations. In the worst case, an input counts only if no variation fools the model,
        and the interval belongs to that figure."""
    absent = "This audit tried no further threat."
    template = """
        <table>
          <tr><th>Threat</th><th>Inputs</th><th>Clean</th><th>Mean</th><th>Worst case</th><th>95% interval</th></tr>
          {% for one in section %}
          <tr><td>{{ one.name }}</td><td>{{ one.inputs | commas }}</td><td>{{ one.clean_accuracy | percent }}</td>
            <td>{{ one.mean_accuracy | percent }}</td><td>{{ one.robust_accuracy | percent }}</td>
            <td>{{ one.interval | map("percent") | join(" to ") }}</td></tr>
          {% endfor %}
        </table>
        {% for one in section %}
        <h3>{{ one.name }}{% if one.words %}: {{ one.words }}{% endif %}</h3>
        {% if one.grid %}{{ charts.heat(one.grid) }}{% endif %}
        {% if one.gallery %}{{ gallery(one.gallery) }}{% endif %}
        {% endfor %}
    """

    @classmethod
    def of(cls, stages: Stages) -> list[Trial]:
        return stages.further


class Flatness(Section):
    key, title, place = "fol", "First-order loss", "details"
    about = "FOL is the loss still to be gained where the quick attacks stopped; lower is flatter."
    template = "{{ charts.histogram(section, 'FOL') }}"

    @classmethod
    def of(cls, stages: Stages) -> Histogram | None:
        return histogram(stages.flatness)


@dataclass(frozen=True)
class AttackRun:
    attack: str
    attacked: int
    broken: int


@dataclass(frozen=True)
class Robustness(Section):
    key, title, place = "robustness", "What the figure rests on", "details"
    about = """Each attack ran on the inputs still standing. Robust accuracy is an upper bound: a stronger attack can
        only lower it."""
    template = """
        <table>
          <tr><th>Step</th><th>Inputs</th><th>Broken</th></tr>
          <tr><td>No attack</td><td>{{ section.inputs | commas }}</td>
            <td>{{ (section.inputs - section.correct) | commas }}</td></tr>
          {% for stage in section.stages %}
          <tr><td>{{ wording.attack(stage.attack) }}</td><td>{{ stage.attacked | commas }}</td>
            <td>{{ stage.broken | commas }}</td></tr>
          {% endfor %}
        </table>
        {% set outcomes, fuzz = section.checks.values() | list, audit.fuzz %}
        <p>Checks for masked gradients: {{ outcomes.count("pass") }} passed, {{ outcomes.count("warn") }} warned,
          {{ outcomes.count("skipped") }} not run.
          {% if fuzz %}FOL-Fuzz tried {{ fuzz.tried | commas }} candidates, and found {{ fuzz.cases | commas }} failures
          around {{ fuzz.failing | commas }} of {{ fuzz.seeds | commas }} seeds.{% endif %}</p>
    """

    value: float | None  # None if no input was decided
    interval: Any
    inputs: int
    correct: int
    robust: int
    undecided: int
    stages: list[AttackRun]
    checks: dict[str, str]
    exhaustive: bool = False
    certified: float | None = None
    metrics: dict[str, Any] = field(default_factory=dict)  # each as (clean, attacked)
    clean: Any = None  # the accuracy of the same inputs
    kept: Any = None
    standing: Any = None  # with the undecided inputs

    @classmethod
    def of(cls, stages: Stages) -> "Robustness":
        verdict, first = stages.verdict, stages.first
        weights = stages.drawn.weights(first.inputs)
        return cls(
            value=first.robust_accuracy,
            interval=first.interval,
            inputs=verdict.inputs,
            correct=verdict.correct.sum(),
            robust=verdict.robust.sum(),
            undecided=verdict.undecided,
            stages=[AttackRun(one.attack, one.attacked, one.broken) for one in verdict.stages if one.attacked],
            checks={check.name: check.status for check in verdict.checks},
            exhaustive=verdict.exhaustive,
            certified=None if verdict.certified is None else np.average(verdict.certified, weights=weights),
            metrics=first.metrics,
            clean=first.clean_accuracy,
            kept=first.kept,
            standing=np.average(~stages.state.record.broken, weights=weights),
        )


@dataclass(frozen=True)
class Fuzz(Section):
    key = "fuzz"

    tried: int
    cases: int
    seeds: int
    failing: int

    @classmethod
    def of(cls, stages: Stages) -> "Fuzz | None":
        cases = stages.fuzzed
        return None if cases is None else cls(cases.tried, len(cases), cases.seeds["fuzzed"], cases.seeds["failing"])


@dataclass(frozen=True)
class Settings(Section):
    key, title, place = "settings", "To repeat this run", "last"
    about = "Sizes follow the machine's speed. The plan fixes them."
    template = """
        {% if section.command %}<pre>{{ section.command }}</pre>{% endif %}
        <pre>{{ wording.audit_as_code(audit) }}</pre>
        <p class="soft">{{ audit.cost.forward | commas }} forward and {{ audit.cost.backward | commas }} backward passes
          in {{ audit.cost.seconds | round | int }} s, on {{ section.backend }}
          {%- for name, version in section.versions.items() %}, {{ name }} {{ version }}{% endfor %}.</p>
    """

    threat: dict[str, Any]  # the first one's settings, which differ with its class
    threats: dict[str, str]  # each one as code, by name
    seed: int
    batch_size: int
    time_limit: float | None
    plan: dict[str, int]
    backend: str
    versions: dict[str, str]
    listed: bool = False  # whether the threats were given as a list
    command: str | None = None
    commands: dict[str, Any] = field(default_factory=dict)  # those that the findings suggest
    words: str = ""  # the first threat
    metrics: list[str] = field(default_factory=list)
    require: list[Requirement] = field(default_factory=list)

    @classmethod
    def of(cls, stages: Stages) -> "Settings":
        versions = {"kerascov": sys.modules["kerascov"].__version__, "keras": keras.__version__}
        return cls(
            threat=_threat_settings(next(iter(stages.threats.values())), stages.problem),
            threats={name: repr(one) for name, one in stages.threats.items()},
            seed=stages.run.seed,
            batch_size=stages.problem.batch_size,
            time_limit=stages.time_limit,
            plan=stages.schedule.chosen,
            backend=keras.backend.backend(),
            versions=versions | {"python": platform.python_version()},
            listed=stages.listed,
            words=stages.first.words,
            metrics=stages.drawn.metrics.chosen,
            require=stages.require,
        )

    @property
    def first(self) -> str:
        """The name of the first threat."""
        return next(iter(self.threats))


def _threat_settings(threat: Any, problem: Problem) -> dict[str, Any]:
    kind = "finite" if isinstance(threat, FiniteThreat) else "continuous" if threat.follows_gradients else "plain"
    stated = threat_config(threat) or {"eps": None, "identity": threat.identity(), "kind": kind}
    if mask_by_input(threat, problem.shape) is not None:  # which is as large as the data
        stated["mask"] = f"per input, {fingerprint(threat.mask)}"
    return stated | {"space": space_config(threat.space), "text": repr(threat)}
