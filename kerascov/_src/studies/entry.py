"""The studies as functions: from a user's arguments to a context, its units, and a result."""

import ast
import base64
import contextlib
import dataclasses
import functools
import io
import math
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd

from kerascov import zoo
from kerascov._src import backend
from kerascov._src.core import storage
from kerascov._src.core.errors import InputError, one_of, warn, whole_number
from kerascov._src.core.identity import another_call, check_same_call, described, digest_of_state, fingerprint
from kerascov._src.core.storage import PathLike
from kerascov._src.measure.coverage.criteria import resolve
from kerascov._src.problem import data as batching
from kerascov._src.problem.checks import conform, keras_model
from kerascov._src.problem.cluster import check_ray, check_travels
from kerascov._src.problem.identity import architecture, wrapper_settings
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.source import Source
from kerascov._src.problem.threats.base import check_threat
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.wrappers import Classifier
from kerascov._src.report.page import save, template
from kerascov._src.search.generative.features import DeepFeatureFilter
from kerascov._src.studies import cagfuzz as cagfuzz_paper
from kerascov._src.studies import dong as dong_paper
from kerascov._src.studies import robot as robot_paper
from kerascov._src.studies import sizes, steps
from kerascov._src.studies import yan as yan_paper
from kerascov._src.studies.claims import Analysis, Claim, Control, wide
from kerascov._src.studies.correlation import Correlation
from kerascov._src.studies.steps import COLUMNS, Pair, StudyContext
from kerascov._src.studies.zoo.architectures import BY_NAME, TINY

_FORMAT_1_CAVEAT = "The folder is of format 1, whose protocol was not the paper's"
_TRAINING_INPUTS = {"smoke": 640, "small": 6000, "paper": 10**9}  # a folder does not name its size, but these tell it
#: Each data set's loader, and the L∞ budget that goes with it.
DATA_SETS: dict[str, tuple[Any, float]] = {
    "mnist": (zoo.mnist, 0.3),
    "fashion_mnist": (zoo.fashion_mnist, 0.1),
    "fashion_mnist_sample": (zoo.fashion_mnist_sample, 0.1),
    "cifar10": (zoo.cifar10, 8 / 255),
    "svhn": (zoo.svhn, 8 / 255),
}
#: Where a paper's own budget differs from the data set's usual one.
_PAPERS_EPS: dict[tuple[str, str | None], float] = {
    ("robot", "fashion_mnist"): 0.03,
    ("robot", "svhn"): 0.03,
    ("robot", "cifar10"): 0.01,
    ("dong", "cifar10"): 0.02,
}
_CRITERIA = ("nc", "kmnc", "nbc", "snac", "tknc", "tknp", "lsc", "dsc")
_ARGUMENTS = """

    Args:
        models: A list, or a dict by name, of trained classifiers (which are copied), of functions that build
            untrained ones, and of names from the zoo such as "vgg16". By default the paper's, if the size allows.
        data: `(x_train, y_train), (x_test, y_test)`, or "mnist", "fashion_mnist", "cifar10" or "svhn", which are
            downloaded. By default MNIST, and at the smoke size the packaged sample.
        threat: Needed with data of your own. By default the paper's, for a named data set.
        size: "smoke" (about a minute), "small" (about 20 minutes of one core), "medium" (about an hour, which
            decides more claims) or "paper".
        dataset: The name of the data set that `data` holds as arrays. Verdicts on a paper need one that it used.
        beside: The result or the CSV file of the same study on another data set. Dong's study compares the two. Yan's
            pools them, and takes a list too.
        criteria: Coverage criteria, yours included. Yan's and Dong's studies read them.
        filter: For CAGFuzz's study, a `DeepFeatureFilter`.
        out: A folder for the table, the page and each finished unit. The same call resumes from it.
        **settings: Changes to the size, such as seeds=5 or batch_size=128. The result's `settings` lists them all.

    Returns:
        A `Study`.

    Example:
        ```python
        print(kc.studies.yan({"mine": model}, ((x_train, y_train), (x_val, y_val)), threat).claims)
        print(kc.studies.dong(size="smoke", out="results").table)
        print(kc.studies.robot(size="small", dataset="fashion_mnist", seeds=3))
        print(kc.studies.cagfuzz(size="smoke").controls)
        ```
    """


@dataclass(frozen=True)
class _Format1:
    """A folder of format 1. Its protocol was not the paper's own, so it is read but not continued."""

    folder: Path
    headers: dict[Path, dict[str, Any]]  # of each unit

    @property
    def settings(self) -> dict[str, Any]:
        """_Format1 as the `repr` of a size."""
        call = ast.parse(self._identity["settings"], mode="eval").body
        return {str(one.arg): ast.literal_eval(one.value) for one in getattr(call, "keywords", ())}

    @property
    def models(self) -> list[str]:
        return ast.literal_eval(self._identity["models"].partition("] ")[0] + "]")

    @property
    def _identity(self) -> dict[str, Any]:
        return next(iter(self.headers.values()))["identity"]

    def sized(self, size: str, amounts: sizes.Size, given: set[str], first_seed: int) -> Any:
        """The folder's settings in place of today's preset, unless the call asks for others."""
        stored = self.settings
        asked = {"train": _TRAINING_INPUTS.get(size)} | {name: getattr(amounts, name) for name in given - {"seeds"}}
        if any(stored.get(name) != value for name, value in asked.items()):
            raise another_call(self.folder, ["settings"])
        held = {row[2] for header in self.headers.values() for row in header["rows"]}
        seeds = amounts.seeds if "seeds" in given else max(sum(seed >= first_seed for seed in held), 1)
        if not held >= set(range(first_seed, first_seed + seeds)):
            raise InputError(
                f"{self.folder} has the seeds {sorted(held)}, and a folder of format 1 cannot take more. Ask for "
                "those, or name another folder."
            )
        return dataclasses.replace(dataclasses.replace(amounts, **stored), seeds=seeds)

    def read(self, identity: dict[str, Any], seeds: range) -> tuple[list[list[Any]], dict[str, float]]:
        """As `steps.run` returns them."""
        rows: list[list[Any]] = []
        spent: dict[str, float] = {}
        for file, header in self.headers.items():
            check_same_call(header["identity"], {**identity, "settings": self._identity["settings"]}, self.folder)
            kind = file.name.partition("-")[0]
            spent[kind] = spent.get(kind, 0) + header["seconds"]
            rows += [row for row in header["rows"] if row[2] in seeds]
        return sorted(rows, key=lambda row: (row[2], row[4])), spent


def _format_1(folder: Path) -> _Format1 | None:
    headers = {}
    for file in sorted(folder.glob("[!.]*.npz")):
        headers[file] = storage.load_arrays(file, steps.KIND, steps.VERSION, arrays=False)[0]
        if headers[file].get("format", 1) > 1:
            return None
    return _Format1(folder, headers) if headers else None


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """A study's figures, and what they say of its paper.

    Attributes:
        name: "yan", "dong", "robot" or "cagfuzz".
        table: One figure a row: part, model, seed, variant, amount, metric and value.
        claims: The paper's claims, each with its figure, ours and a verdict: "reproduced", "contradicted", "undecided",
            "not comparable" or "not run".
        controls: Questions that the paper did not ask, each with our figures and "yes", "no" or "undecided".
        correlations: Each `Correlation`, by title.
        figures: Each plot, by title.
        settings: The data, the models, the threat and every amount of the run.
        seconds: The work that each kind of unit took, in earlier runs too.
        page: The HTML file that the run wrote, if it had `out`. The CSV file is beside it.
    """

    name: str
    table: pd.DataFrame
    claims: pd.DataFrame
    correlations: dict[str, Correlation]
    figures: dict[str, Any]
    settings: dict[str, Any]
    seconds: dict[str, float]
    controls: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=Control._fields))
    page: Path | None = None

    def to_frame(self, part: str | None = None) -> pd.DataFrame:
        """The tidy table, or one part of it with a column per metric."""
        if part is None:
            return self.table.copy()
        return wide(self.table, one_of("part", part, list(self.table["part"].unique()))).reset_index()

    def save(self, folder: PathLike) -> Path:
        """Write NAME.csv and NAME.html, whose path is returned."""
        storage.save_table(Path(folder, f"{self.name}.csv"), self.table.to_dict("list"))
        drawn = {**self.figures, **{title: found.plot() for title, found in self.correlations.items()}}
        page = template("study.html").render(
            study=self,
            figures={title: _png(figure) for title, figure in drawn.items()},
            parts={part: _summary(wide(self.table, part)) for part in self.table["part"].unique()},
        )
        save(Path(folder, f"{self.name}.html"), page)
        return Path(folder, f"{self.name}.html")

    def __repr__(self) -> str:
        lines = [
            f"{c.verdict.upper()}: {c.claim}\n  paper: {c.paper}\n  ours:  {c.ours}" for c in self.claims.itertuples()
        ]
        lines += [f"Our control: {c.question} {c.answer.upper()}\n  {c.ours}" for c in self.controls.itertuples()]
        return "\n".join([f"{self.settings['paper']}, at the {self.settings['size']} size", *lines])


def _beside(name: str, given: Any, dataset: str | None, out: PathLike | None) -> list[pd.DataFrame]:
    runs = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    if runs and name not in ("dong", "yan"):
        raise InputError("Only the dong and yan studies compare data sets. Leave out beside=.")
    if len(runs) > 1 and name == "dong":
        raise InputError("The dong study compares two data sets. Give one run as beside=.")
    for run in runs:
        if isinstance(run, Study) and run.settings["data"] == dataset:
            raise InputError(f"beside= is a run on {dataset} too. Give a run on another data set, or leave it out.")
        if out and isinstance(run, str | Path) and Path(run).resolve() == Path(out, f"{name}.csv").resolve():
            raise InputError(f"This run would replace {run}, which it reads. Name another folder as out.")
    return [_table_of(run, "models" if name == "dong" else "settings") for run in runs]


def _table_of(study: Study | PathLike, part: str) -> pd.DataFrame:
    """The tidy table of a study, or of the CSV file that it saved. It must have the given part."""
    advice = "Give the result of the same study on another data set, or the CSV file that it wrote."
    try:
        texts = dict.fromkeys(("model", "variant", "metric"), storage.unmarked)
        table = study.table if isinstance(study, Study) else pd.read_csv(Path(study), converters=texts)
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"{study!r} cannot be read as a study's table ({error}). {advice}") from error
    if tuple(table.columns) != COLUMNS or part not in set(table["part"]):
        raise InputError(f"That table is not one of this study: it has no part {part!r}. {advice}")
    return table


def _summary(frame: pd.DataFrame) -> tuple[list[str], list[list[str]]]:
    """(the header, the rows), each cell as its mean and standard deviation over seeds."""
    groups, rows = frame.groupby(["model", "variant", "amount"]), []
    for (model, variant, amount), seeds in groups:
        cells = [
            "n/a" if pd.isna(mean) else f"{mean:.4g}" + ("" if pd.isna(spread) else f" ± {spread:.2g}")
            for mean, spread in zip(seeds.mean(), seeds.std(), strict=True)
        ]
        rows.append([" ".join(filter(None, (model, variant, amount and f"{amount:g}"))), *cells])
    return ["", *frame.columns], rows


def _png(figure: Any) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=90)
    return base64.b64encode(file.getvalue()).decode()


def _study(name: str, paper: Any) -> Any:
    def run_study(
        models: Any = None,
        data: Any = None,
        threat: Threat | None = None,
        *,
        size: str = "small",
        dataset: str | None = None,
        criteria: Any = None,
        filter: DeepFeatureFilter | None = None,
        beside: Study | PathLike | Sequence[Study | PathLike] | None = None,
        out: PathLike | None = None,
        seed: int = 0,
        ray: str | None = None,
        verbose: bool = True,
        **settings: Any,
    ) -> Study:
        data, dataset = _named(data, dataset, size)
        amounts, seed, ray = sizes.sized(name, size, settings, dataset), whole_number("seed", seed, 0), check_ray(ray)
        if filter is not None and (name != "cagfuzz" or not isinstance(filter, DeepFeatureFilter)):
            raise InputError("filter= is a kc.generative.DeepFeatureFilter, and only the cagfuzz study takes one.")
        others = _beside(name, beside, dataset, out)
        earlier = None if out is None else _last_saved(out, name)
        old = None if out is None else _format_1(Path(out, f"{name}-units"))
        if old:
            amounts, models = old.sized(size, amounts, set(settings), seed), old.models if models is None else models
        if dataset and threat is None:
            threat = Threat(DATA_SETS[dataset][1]) if old else _papers_threat(name, dataset)
        as_yan = name == "yan" and not old
        chosen = resolve(criteria if criteria is not None else yan_paper.default_criteria() if as_yan else _CRITERIA)
        pooled = others if name == "yan" else []
        if lacking := [one.name for table in pooled for one in chosen if one.name not in set(table["metric"])]:
            raise InputError(f"A run of beside= has no figures for {lacking[0]!r}. Give runs with the same criteria.")
        splits = _splits(DATA_SETS[data][0]() if isinstance(data, str) else data, amounts)
        study = StudyContext(*splits, check_threat(threat, Threat, "A study"), {}, chosen, amounts, filter, others)
        models = _by_name(sizes.default_models(name, size, dataset, study.colour) if models is None else models)
        _add_models(study, models, "valid" if as_yan else "same")

        seeds = range(seed, seed + amounts.seeds)
        if old:
            rows, seconds = old.read(_identity(study), seeds)
        else:
            work = dict.fromkeys(unit for one in seeds for unit in paper.units(study, one))
            rows, seconds = _run(study, list(work), out, f"{name}-units", ray, verbose)
        table = pd.DataFrame(rows, columns=COLUMNS).astype({"value": float})
        caveat = _FORMAT_1_CAVEAT if old else _caveat(name, size, dataset, paper.DATA_SETS, study.threat, models)
        found = Analysis(dataset, caveat)
        paper.analyse(found, table, study)

        about = {"paper": paper.PAPER, "size": size, "data": dataset or "the given data"}
        about |= {"models": list(study.models), "threat": repr(threat), "criteria": [repr(one) for one in chosen]}
        about |= {"seed": seed} | {key: getattr(amounts, key) for key in (old.settings if old else vars(amounts))}
        about |= {"train": len(study.train[1]), "test": len(study.test[1])}
        claims = pd.DataFrame(found.claims, columns=Claim._fields)
        controls = pd.DataFrame(found.controls, columns=Control._fields)
        result = Study(name, table, claims, found.correlations, found.figures, about, seconds, controls)
        if out is not None and _last_saved(out, name) != earlier:
            out = Path(out, f"{name}-{uuid.uuid4().hex[:8]}")
            warn(f"Another run saved its page or table meanwhile, so ours are in {out}.")
        return result if out is None else dataclasses.replace(result, page=result.save(out))

    run_study.__name__ = run_study.__qualname__ = name
    run_study.__module__, run_study.__doc__ = "kerascov.studies", paper.__doc__ + _ARGUMENTS
    return run_study


yan = _study("yan", yan_paper)
"""Run the study of Yan et al.: does coverage track robustness, find faults, guide retraining, or agree with itself?"""
dong = _study("dong", dong_paper)
"""Run the study of Dong et al.: what does coverage say of the robustness of models retrained on three attacks?"""
robot = _study("robot", robot_paper)
"""Run RobOT's experiments (Wang et al.): does the first-order loss choose and find better cases to retrain on?"""
cagfuzz = _study("cagfuzz", cagfuzz_paper)
"""Run CAGFuzz's experiments (Zhang et al.): do a generator's mutants find errors, and help as training data?"""


def _named(data: Any, dataset: str | None, size: str) -> tuple[Any, str | None]:
    """(the arrays or the name to load them by, the name of the data set if it has one)."""
    dataset = None if dataset is None else one_of("dataset", dataset, DATA_SETS)
    if data is None:
        data = dataset or ("fashion_mnist_sample" if size == "smoke" else "mnist")
    if not isinstance(data, str):
        return data, dataset
    data = one_of("data", data, DATA_SETS)
    if dataset not in (None, data):
        raise InputError(f"data is {data!r}, but dataset is {dataset!r}. dataset= is for naming arrays; leave it out.")
    return data, data


def _papers_threat(study: str, dataset: str) -> Threat:
    return Threat(_PAPERS_EPS.get((study, dataset), DATA_SETS[dataset][1]))


def _caveat(study: str, size: str, dataset: str | None, papers: tuple[str, ...], threat: Threat, models: Any) -> str:
    """Why this run is no test of the paper, if it is none."""
    if dataset is None or dataset not in papers:
        return "The data is not named as one of the paper's data sets"
    theirs = _papers_threat(study, dataset)
    if threat.norm != theirs.norm or not math.isclose(threat.eps, theirs.eps, rel_tol=1e-2):
        return f"The paper's threat on this data is L∞ {theirs.eps:.3g}"
    if not all(isinstance(model, str) for model in models.values()):
        return "The models are not the paper's"
    return "The smoke size is too small to judge a paper" if size == "smoke" else ""


def _run(
    study: StudyContext, work: list[steps.Unit], out: PathLike | None, name: str, ray: str | None, verbose: bool
) -> tuple[list[list[Any]], dict[str, float]]:
    for model in study.models if ray else ():
        check_travels(study.model(model), study.train[0])
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch if out is None else out, name)
        folder.mkdir(parents=True, exist_ok=True)
        return steps.run(study, work, folder, _identity(study), ray, verbose)


def _splits(data: Any, size: sizes.Size) -> tuple[Pair, Pair]:
    """A fixed random part of each, in random order, so that sorted data does no harm."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise InputError("data must be a name, or a training and a test part: (x_train, y_train), (x_test, y_test).")

    def part(examples: Any, most: int) -> Pair:
        x, y = Source(None, *batching.unpack(examples)).head(10**9)[:2]
        if not isinstance(x, np.ndarray) or not isinstance(y, np.ndarray):
            raise InputError("A study needs one array of inputs and one of labels, for training and for testing.")
        rows = np.random.default_rng(0).permutation(len(y))[:most]
        return x[rows], y[rows]

    return part(data[0], size.train), part(data[1], size.test)


def _by_name(models: Any) -> Mapping[Any, Any]:
    if not isinstance(models, Mapping):
        listed = list(models) if isinstance(models, list | tuple) else [models]
        models = {_name(model): model for model in listed}
        if len(models) < len(listed):
            raise InputError("Several models have one name. Pass a dict, such as {'wide': a, 'narrow': b}.")
    if not models:
        raise InputError("models is empty. Name at least one, or leave it out for the paper's.")
    return models


def _add_models(study: StudyContext, models: Mapping[Any, Any], padding: str) -> None:
    """Check the data against each model before any training."""
    if any(isinstance(model, str) for model in models.values()) and study.train[0].ndim == 3:
        study.train, study.test = ((x[..., None], y) for x, y in (study.train, study.test))
    for name, model in models.items():
        study.models[str(name)] = _from_zoo(model, study, padding) if isinstance(model, str) else model
        working = study.model(str(name))
        problem = Problem(working, study.train[0][:8], None, study.threat, classes_for="A study")
        study.train, study.test = (
            (conform(problem.model, x), problem.objective.labels(y)) for x, y in (study.train, study.test)
        )
        for x, _ in (study.train, study.test):
            study.threat.check_inputs(x)
        if study.is_trained(str(name)) and steps.accuracy(working, study.test) < 1.2 / problem.classes:
            raise InputError(
                f"{name} is at chance on the test data. Check the data's scale. To have a model trained, pass a "
                "function that builds it."
            )


def _name(model: Any) -> str:
    if isinstance(model, str):
        return model
    if callable(model) and not isinstance(model, keras.Layer | Classifier):
        return getattr(model, "__name__", "model")
    return keras_model(model).name


def _from_zoo(name: str, study: StudyContext, padding: str) -> Any:
    (builder, version), (x, y) = TINY.get(name) or BY_NAME[one_of("A model's name", name, BY_NAME)], study.train
    if y.dtype.kind not in "biuf":
        raise InputError("Labels must be class numbers or one-hot rows, not names.")
    classes = y.shape[1] if y.ndim > 1 and y.shape[1] > 1 else int(max(y.max(), study.test[1].max())) + 1
    options = {"padding": padding} if builder is zoo.lenet else {} if name in TINY else {"width": study.size.width}
    return functools.partial(builder, version, input_shape=x.shape[1:], classes=classes, **options)


def _last_saved(folder: PathLike, name: str) -> list[int | None]:
    return [storage.changed_at(Path(folder, f"{name}.{suffix}")) for suffix in ("html", "csv")]


def _identity(study: StudyContext) -> dict[str, Any]:
    """What the units depend on. More seeds, or another first seed, only add units."""
    weights = [
        steps.weights_of(model) if study.is_trained(name) else study.initial_weights(name, 0)
        for name, model in study.models.items()
    ]
    models = {name: model if study.is_trained(name) else study.model(name) for name, model in study.models.items()}
    stated = [f" {name}: {settings}" for name, model in study.models.items() if (settings := wrapper_settings(model))]
    checkpoints = getattr(study.size, "checkpoints", 0)
    return {
        "settings": repr(dataclasses.replace(study.size, seeds=0)) + (f" {checkpoints=}" if checkpoints else ""),
        "data": fingerprint([study.train, study.test]),
        "models": f"{list(study.models)} {fingerprint(weights)}{''.join(stated)}",
        **{f"architecture of {name}": architecture(model, study.test[0]) for name, model in models.items()},
        **{f"layers of {name} in Keras {keras.__version__}": _layer_settings(study.model(name)) for name in models},
        "threat": study.threat.identity(),
        "criteria": repr(study.criteria),
        "filter": repr(study.filter and described(study.filter)),
    }


def _layer_settings(model: Any) -> str:
    """Outputs do not show what acts in training alone, such as a regulariser or the angle of a random rotation."""
    kinds = int, float, str, tuple, keras.regularizers.Regularizer, keras.constraints.Constraint
    layers = list(backend.layers_of(keras_model(model)))
    settings: list[Any] = [
        (name, value)
        for layer in layers
        if not isinstance(layer, keras.Model)  # whose attributes change with compile and predict
        for name, value in sorted(vars(layer).items())
        if isinstance(value, kinds) and name not in ("name", "seed") and not name.startswith("_")
    ]
    settings += [layer.activity_regularizer for layer in layers]
    unsteady = {"name", "seed", "inbound_nodes", "input_layers", "output_layers"}  # which may hold counters
    for layer in layers:
        if not type(layer).__module__.startswith("keras."):  # the user's own may keep its settings private
            with contextlib.suppress(Exception):  # and need not have a configuration
                leaves = keras.tree.flatten_with_path(layer.get_config())
                settings += [(at, leaf) for at, leaf in leaves if isinstance(leaf, kinds) and unsteady.isdisjoint(at)]
    for weight in keras_model(model).weights:
        for rule in filter(None, (weight.regularizer, weight.constraint)):  # a function is known by what it does
            probe = keras.ops.cast(np.resize([-1.5, 0.25, 2.0], weight.shape), weight.dtype)
            settings.append(f"{np.sum(keras.ops.convert_to_numpy(rule(probe)), dtype=float):.3g}")
    return digest_of_state(settings)
