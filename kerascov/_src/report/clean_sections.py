"""The sections of an audit about the model and its clean inputs, in the order of the page."""

import dataclasses
import math
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from keras import tree

from kerascov._src.core.statistics import in_turns
from kerascov._src.measure.coverage.prioritization import apfd, ctm
from kerascov._src.problem.checks import is_black_box
from kerascov._src.problem.identity import declaration_of, weights_checksum, wrapper_settings
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.wrappers import Classifier
from kerascov._src.report import gallery, weak_classes
from kerascov._src.report.gallery import Case
from kerascov._src.report.sections import Columns, Section, without_labels
from kerascov._src.report.slices import WeakSlice
from kerascov._src.report.stages import Stages
from kerascov._src.report.weak_classes import ClassRow
from kerascov._src.search.evaluation.answers import Answers

_SUSPECT_COLUMNS = ("index", "input", "label", "predicted", "margin")
_SHOWN, _SHOWN_OF_A_GROUP, _GROUPS_SHOWN = 8, 4, 3
_LISTED, _LISTED_OF_A_SLICE, _RANKED = 2000, 50, 1000
_BINS, _CONFUSED = 20, 12


def _cases(stages: Stages, rows: Any) -> list[Case]:
    problem, words = stages.problem, (stages.names.inputs, stages.clean.label, stages.clean.answer)
    return gallery.inputs(problem, stages.space, stages.sample.x, rows, *words)


@dataclass(frozen=True)
class Model(Section):
    key = "model"

    name: str
    parameters: int | None  # None for a black box
    classes: int
    threshold: Any = None
    recipe: dict[str, Any] | None = None
    task: str = "classification"
    judged: str | None = None  # a task, as code
    scoring: Any = None
    head: str = ""  # only if several are judged
    shape: Any = None  # of one input's values
    weights: int | None = None  # their checksum
    output: str | None = None  # the judged head, if the model has several

    @classmethod
    def of(cls, stages: Stages) -> "Model":
        problem, heads = stages.problem, stages.problem.inspection.heads
        return dataclasses.replace(
            cls.named(problem, stages.name),
            head=stages.head,
            shape=problem.shape,
            weights=None if is_black_box(problem.model) else weights_checksum(problem.model),
            output=heads[problem.inspection.head] if len(heads) > 1 else None,
        )

    @classmethod
    def named(cls, problem: Problem, name: str | None) -> "Model":
        stated = ", ".join(f"{setting}={value!r}" for setting, value in wrapper_settings(problem.spec).items())
        recipe = declaration_of(problem.spec).recipe
        return cls(
            name or problem.model.name,
            None if is_black_box(problem.model) else problem.model.count_params(),
            problem.classes,
            getattr(problem.spec, "threshold", None),
            dataclasses.asdict(recipe) if recipe else None,
            problem.objective.name,
            None if isinstance(problem.spec, Classifier) else f"{type(problem.spec).__name__}(model, {stated})",
            problem.objective.scoring,
        )

    @property
    def classifies(self) -> bool:
        return bool(self.classes)


@dataclass(frozen=True)
class Accuracy(Section):
    key = "accuracy"

    value: float
    inputs: int
    of_: int  # all the inputs
    labelled: bool
    data: int  # a checksum of the first ones
    metrics: dict[str, float] = field(default_factory=dict)
    interval: Any = None

    @classmethod
    def of(cls, stages: Stages) -> "Accuracy":
        clean, arrays = stages.unattacked, tree.flatten(stages.sample.x)
        first = [array[:16].tobytes() for array in arrays if not array.dtype.hasobject]
        summed = zlib.crc32(b"".join(first or [ascii(array[:16].tolist()).encode() for array in arrays]))
        labelled = stages.sample.y is not None
        metrics = {name: value for name, (_, value) in clean.metrics.items()}
        return cls(clean.clean_accuracy, clean.inputs, stages.drawn.total, labelled, summed, metrics, clean.interval)


@dataclass(frozen=True)
class Each(Section):
    """What a later audit needs to pair its inputs with these. The attacked inputs are the first ones."""

    key = "each"

    index: Any
    class_: Any
    class_names: list[str]
    right: str
    robust: str
    undecided: str = ""
    totals: Any = ()  # of each class in all the data, if the sample was drawn by class
    statistics: Any = (None, None)  # clean and attacked

    @classmethod
    def of(cls, stages: Stages) -> "Each | None":
        labels, clean, first = stages.labels, stages.unattacked, stages.first
        kept = clean.held, first.held, first.open, stages.drawn.totals, (clean.statistics, first.statistics)
        return cls(stages.sample.indices[: len(labels)], labels, stages.names.classes, *kept)


class Classes(Section):
    key, title = "classes", "Weakest classes"
    about = "A class with fewer than ten inputs is not ranked, unless even those show that the model misses it."
    template = """
        {% set ranked = weak_classes.ranked(section) %}
        {% if ranked %}
        <table>
          <tr><th>Class</th><th>Clean</th><th>of</th><th>Under attack</th><th>of</th></tr>
          {% for row in ranked[:10] %}
          <tr><td>{{ row.name }}</td>{{ charts.share(row.clean) }}<td>{{ row.inputs | commas }}</td>
            {% if row.attacked >= weak_classes.FEWEST %}{{ charts.change(row.before, row.robust) }}
            {% else %}<td class="soft">too few</td>{% endif %}
            <td>{{ row.attacked | commas }}</td></tr>
          {% endfor %}
        </table>
        {% endif %}
        {% set few = section | reject("in", ranked) | map(attribute="name") | list %}
        {% if few %}
        <p class="soft">Too few inputs to rank: {{ few[:12] | join(", ") }}
          {%- if few | length > 12 %} and {{ (few | length - 12) | commas }} more{% endif %}.</p>
        {% endif %}
        {% for row in ranked if row.shown %}<h3>Mistakes on {{ row.name }}</h3>{{ gallery(row.shown) }}{% endfor %}
    """

    @classmethod
    def of(cls, stages: Stages) -> list[ClassRow]:
        """Weakest first. A class of which no input was attacked has no robust figure."""
        if not stages.problem.classes:
            return []
        clean, found = stages.clean, Answers(stages.verdict.robust, stages.state.undecided)
        rows = stages.drawn.classes(stages.labels, ~clean.wrong, found)
        rows.sort(key=lambda row: (2 if row.robust is None else row.robust, row.clean))
        for row in weak_classes.ranked(rows)[:_GROUPS_SHOWN]:
            wrong = np.flatnonzero(clean.wrong & (clean.label == row.name))
            row.shown.extend(_cases(stages, wrong[:_SHOWN_OF_A_GROUP]))
        return rows


@dataclass(frozen=True)
class Confusion(Section):
    key, title = "confusion", "Confusion matrix"
    about = """Each row is a true class, and each column an answer, on clean inputs.
        {% if section.names | length < audit.model.classes %}These classes are confused most.{% endif %}"""
    template = """
        <div class="scroll tall" tabindex="0"><table>
          <tr><th></th>{% for name in section.names %}<th>{{ name }}</th>{% endfor %}</tr>
          {% for row in section.counts %}{% set at = loop.index0 %}
          <tr><td>{{ section.names[at] }}</td>
            {% for count in row %}<td class="{{ 'right' if loop.index0 == at else 'heat' }}"
              style="--share: {{ (100 * (count / (section.inputs[at] or 1)) ** 0.5) | round | int }}%">
              {{- count | commas }}</td>{% endfor %}</tr>
          {% endfor %}
        </table></div>
        {% if audit.accuracy.inputs < audit.accuracy.of_ %}<p class="soft">Counts in the sample.</p>{% endif %}
    """

    names: list[str]
    inputs: Any
    counts: Any

    @classmethod
    def of(cls, stages: Stages) -> "Confusion | None":
        if not stages.problem.classes or stages.sample.y is None:
            return None
        pairs, counts = np.unique(np.column_stack([stages.labels, stages.clean.predicted]), axis=0, return_counts=True)
        order = np.lexsort((-counts, pairs[:, 0] == pairs[:, 1]))
        shown = sorted(list(dict.fromkeys(pairs[order].ravel().tolist()))[:_CONFUSED])
        cells = dict(zip(map(tuple, pairs.tolist()), counts, strict=True))
        matrix = [[cells.get((label, answer), 0) for answer in shown] for label in shown]
        return cls([stages.names.classes[c] for c in shown], [np.sum(stages.labels == c) for c in shown], matrix)


@dataclass(frozen=True)
class Slices(Section):
    key, title = "slices", "Weak slices"
    about = "Groups of clean inputs on which the model does worse than on the rest, beyond chance."
    shown_if = "audit.accuracy.labelled and (section.tested or section.too_few)"
    template = """
        {% if section.weak %}
        <table>
          <tr><th>Slice</th><th>Inputs</th><th>Right</th><th>95% interval</th><th>The rest</th></tr>
          {% for row in section.weak[:10] %}
          <tr><td>{{ row.slice }}</td><td>{{ row.inputs | commas }}</td>{{ charts.share(row.accuracy) }}
            <td>{{ row.low | percent }} to {{ row.high | percent }}</td><td>{{ row.rest | percent }}</td></tr>
          {% endfor %}
        </table>
        {% endif %}
        <p class="soft">{{ section.weak | length | commas }} of the {{ section.tested | commas }} slices tested are
          weak.
          {%- if section.too_few %} Another {{ section.too_few | commas }} have fewer than ten inputs, which is too few
          to test.{% endif %}</p>
        {% for row in section.weak if row.shown %}<h3>Mistakes on {{ row.slice }}</h3>{{ gallery(row.shown) }}
        {% endfor %}
    """

    weak: list[WeakSlice] = field(default_factory=list)
    tested: int = 0
    too_few: int = 0
    given: bool = False  # whether the user chose the columns

    @classmethod
    def of(cls, stages: Stages) -> "Slices":
        found, weak = stages.slices, []
        for place, (one, rows) in enumerate(found.weak):
            failing = stages.sliced[rows][stages.clean.wrong[stages.sliced[rows]]]
            named = [stages.names.inputs[row] for row in failing[:_LISTED_OF_A_SLICE]]
            shown = _cases(stages, failing[:_SHOWN_OF_A_GROUP]) if place < _GROUPS_SHOWN else []
            weak.append(dataclasses.replace(one, wrong=named, shown=shown))
        return cls(weak, found.tested, found.too_few, stages.own_slices)

    @classmethod
    def withheld(cls, value: "Slices", record: Any) -> "Slices":
        def without_values(one: WeakSlice) -> WeakSlice:
            if one.of_images or value.given or one.value == "missing":
                return one
            return dataclasses.replace(one, value="values withheld", slice=f"{one.column}: values withheld")

        return dataclasses.replace(value, weak=list(map(without_values, value.weak)))


@dataclass(frozen=True)
class Suspects(Section):
    """By the given label's probability less the best other's (Northcutt et al.), lowest first."""

    key, title = "suspects", "Suspect labels"
    about = """These are its clean errors, with those that it is surest of first. Where it is all but sure of another
        class, the label may be the mistake, so have a person look."""
    shown_if, template = "section.shown", "{{ gallery(section.shown) }}"

    ranked: Columns = field(default_factory=lambda: {name: [] for name in _SUSPECT_COLUMNS})
    shown: list[Case] = field(default_factory=list)

    @classmethod
    def of(cls, stages: Stages) -> "Suspects":
        clean = stages.clean
        rows = np.flatnonzero(clean.wrong & (clean.margin < 0))
        rows = rows[np.argsort(clean.margin[rows], kind="stable")][:_LISTED]
        named, margins = [stages.names.inputs[row] for row in rows], clean.margin[rows].round(6)
        columns = stages.sample.indices[rows], named, clean.label[rows], clean.answer[rows], margins
        return cls(dict(zip(_SUSPECT_COLUMNS, columns, strict=True)), _cases(stages, rows[:_SHOWN]))


class Mistakes(Section):
    key, title, about = "mistakes", "Clean errors", "A sample of the inputs that it gets wrong as they are."
    shown_if, template = "section | reject('in', audit.suspects.shown) | list", "{{ gallery(section) }}"

    @classmethod
    def of(cls, stages: Stages) -> list[Case]:
        """Of as many classes as can be."""
        rows = np.flatnonzero(stages.clean.wrong)
        if len(rows) and stages.problem.classes:
            rows = rows[in_turns(stages.sample.y[rows])]
        return _cases(stages, rows[:_SHOWN])


@dataclass(frozen=True)
class Coverage(Section):
    key, title, place, shown_if = "coverage", "Coverage by layer", "details", "true"
    about = "How much of the model this data exercises. It describes the data, and is no robustness score."
    template = """
        {% if section %}
        {% set layers = section.by_layer %}
        <div class="scroll" tabindex="0"><table>
          <tr><th>Layer</th>{% for name in layers %}<th>{{ name | upper }}</th>{% endfor %}</tr>
          <tr><td><b>All</b></td>{% for name in layers %}{{ charts.share(section.scores[name]) }}{% endfor %}</tr>
          {% for path in layers.nc %}
          <tr><td style="min-width: 6.5rem">{{ path }}</td>
            {% for name in layers %}{{ charts.share(layers[name].get(path)) }}{% endfor %}</tr>
          {% endfor %}
        </table></div>
        <p class="soft">{{ section.inputs | commas }} inputs
          {%- if section.references %}, against the ranges of {{ section.references | commas }} training inputs
          {%- endif %}. A neuron is a channel.</p>
        {% else %}
        <p>{{ "A black box shows no neurons." if audit.model.parameters is none else "No neurons could be read." }}</p>
        {% endif %}
    """

    inputs: int
    references: int
    scores: dict[str, float]
    by_layer: dict[str, dict[str, float]]

    @classmethod
    def of(cls, stages: Stages) -> "Coverage | None":
        found = stages.clean.coverage
        return None if found is None else cls(found.inputs, stages.clean.references, found.scores, found.by_layer)


@dataclass(frozen=True)
class Histogram:
    inputs: int
    median: float
    counts: Any
    edges: Any


def histogram(values: np.ndarray | None) -> Histogram | None:
    if values is None or not len(values := values[np.isfinite(values)]):
        return None
    top = np.quantile(values, 0.98) or values.max() or 1.0  # the last bin takes the tail
    return Histogram(len(values), np.median(values), *np.histogram(np.minimum(values, top), _BINS, (0, top)))


class Surprise(Section):
    key, title, place = "surprise", "Surprise", "details"
    about, template = "DSA is how unlike the training data a clean input is.", "{{ charts.histogram(section, 'DSA') }}"

    @classmethod
    def of(cls, stages: Stages) -> Histogram | None:
        return histogram(stages.clean.surprise)


@dataclass(frozen=True)
class Priority(Section):
    key, title, place = "priority", "Inputs to look at first", "details"
    about = """{% if section.by == "deep_gini" %}The clean inputs that the model is least sure of, by DeepGini.
        {% else %}The clean inputs with the highest loss. This needs labels.{% endif %}"""
    template = """
        {% set ranked = section.ranked %}
        <table>
          <tr><th>Input</th><th class="text">Label</th><th class="text">Predicted</th>
            <th>{{ "DeepGini" if section.by == "deep_gini" else "Loss" }}</th></tr>
          {% for name in ranked.input[:8] %}
          <tr><td>{{ name }}</td><td class="text">{{ ranked.label[loop.index0] }}</td>
            <td class="text">{{ ranked.predicted[loop.index0] }}</td>
            <td>{{ ranked[section.by][loop.index0] | figure }}</td></tr>
          {% endfor %}
        </table>
        {% if section.apfd %}
        <p class="soft">How early each order finds the errors (APFD):
          {% for name, value in section.apfd.items() %}{{ name }} {{ value | figure }}, {% endfor %}random 0.5.</p>
        {% endif %}
    """

    errors: int
    apfd: dict[str, float]
    errors_in_first_tenth: int
    ranked: Columns
    by: str = "deep_gini"

    @classmethod
    def of(cls, stages: Stages) -> "Priority":
        clean = stages.clean
        wrong, order, by = clean.wrong, ctm(clean.score), clean.scored_by
        orders = {"DeepGini": order} if by == "deep_gini" else {}  # a loss knows the labels, so it proves nothing
        if clean.surprise is not None:
            orders["DSA"] = np.argsort(-np.nan_to_num(clean.surprise, nan=np.inf), kind="stable")
        top = order[: _RANKED if orders or clean.score.any() else 0]
        named = [stages.names.inputs[row] for row in top]
        ranked = {"input": named, "label": clean.label[top], "predicted": clean.answer[top]}
        scores = {name: apfd(ranking, wrong) for name, ranking in orders.items() if wrong.any()}
        early = wrong[order[: math.ceil(len(order) / 10)]].sum()
        return cls(wrong.sum(), scores, early, ranked | {by: clean.score[top].round(5)}, by)

    @classmethod
    def withheld(cls, value: "Priority", record: Any) -> "Priority":
        return value if record.model.classifies else dataclasses.replace(value, ranked=without_labels(value.ranked))
