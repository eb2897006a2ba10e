"""The studies as functions: from a user's arguments to a context, its units, and a result."""

import dataclasses
import functools
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd

from kerascov import zoo
from kerascov.core.errors import InputError, one_of, whole_number
from kerascov.core.storage import PathLike
from kerascov.coverage.registry import resolve
from kerascov.distributed import check_ray, check_travels
from kerascov.generative import DeepFeatureFilter
from kerascov.models import data as batching
from kerascov.models.bound import BoundModel
from kerascov.models.checks import conform, keras_model
from kerascov.models.identity import architecture, wrapper_settings
from kerascov.models.wrappers import Classifier
from kerascov.runtime.identity import described, fingerprint
from kerascov.studies import sizes, steps, units
from kerascov.studies.claims import Claim
from kerascov.studies.context import Pair, StudyContext
from kerascov.studies.protocols import cagfuzz as cagfuzz_protocol
from kerascov.studies.protocols import dong as dong_protocol
from kerascov.studies.protocols import robot as robot_protocol
from kerascov.studies.protocols import yan as yan_protocol
from kerascov.studies.result import Study
from kerascov.threats.base import check_threat
from kerascov.threats.limits import check_inputs
from kerascov.threats.lp import Threat
from kerascov.zoo.architectures import BY_NAME

#: Each data set's loader, and the L∞ budget that goes with it.
DATA_SETS: dict[str, tuple[Any, float]] = {
    "mnist": (zoo.mnist, 0.3),
    "fashion_mnist": (zoo.fashion_mnist, 0.1),
    "fashion_mnist_sample": (zoo.fashion_mnist_sample, 0.1),
    "cifar10": (zoo.cifar10, 8 / 255),
    "svhn": (zoo.svhn, 8 / 255),
}
_CRITERIA = ("nc", "kmnc", "nbc", "snac", "tknc", "tknp", "lsc", "dsc")
_ARGUMENTS = """

    Args:
        models: A list, or a dict by name, of trained classifiers (which are copied), of functions that build
            untrained ones, and of names from the zoo such as "vgg16". By default the paper's, if the size allows.
        data: `(x_train, y_train), (x_test, y_test)`, or "mnist", "fashion_mnist", "cifar10" or "svhn", which are
            downloaded. By default MNIST, and at the smoke size the packaged sample.
        threat: Needed with data of your own.
        size: "smoke" (about a minute), "small" (about 20 minutes of one core) or "paper".
        criteria: Coverage criteria, yours included. Yan's and Dong's studies read them.
        filter: For CAGFuzz's study, a `DeepFeatureFilter`.
        out: A folder for the table, the page and each finished unit. The same call resumes from it.
        ray: "local", or the address of a Ray cluster that runs the units.
        settings: Changes to the size, such as seeds=5 or batch_size=128. The result's `settings` lists them all.
    """


def _study(name: str, protocol: Any) -> Any:
    def run_study(
        models: Any = None,
        data: Any = None,
        threat: Threat | None = None,
        *,
        size: str = "small",
        criteria: Any = None,
        filter: DeepFeatureFilter | None = None,
        out: PathLike | None = None,
        seed: int = 0,
        ray: str | None = None,
        verbose: bool = True,
        **settings: Any,
    ) -> Study:
        amounts, seed, ray = sizes.sized(name, size, settings), whole_number("seed", seed, 0), check_ray(ray)
        if filter is not None and (name != "cagfuzz" or not isinstance(filter, DeepFeatureFilter)):
            raise InputError("filter= is a kc.generative.DeepFeatureFilter, and only the cagfuzz study takes one.")
        data = ("fashion_mnist_sample" if size == "smoke" else "mnist") if data is None else data
        called = one_of("data", data, DATA_SETS) if isinstance(data, str) else None
        if called:
            data, threat = DATA_SETS[called][0](), threat or Threat(DATA_SETS[called][1])
        chosen = resolve(_CRITERIA if criteria is None else criteria)
        study = StudyContext(
            *_splits(data, amounts), check_threat(threat, Threat, "A study"), {}, chosen, amounts, filter
        )
        _add_models(study, sizes.default_models(name, size, called, study.colour) if models is None else models)
        for model in study.models if ray else ():
            check_travels(study.model(model), study.train[0])
        work = [unit for one in range(seed, seed + amounts.seeds) for unit in protocol.units(study, one)]
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch if out is None else out, f"{name}-units")
            folder.mkdir(parents=True, exist_ok=True)
            rows, seconds = units.run(study, work, folder, _identity(study), ray, verbose)
        table = pd.DataFrame(rows, columns=units.COLUMNS).astype({"value": float})
        found = protocol.analyse(table, study)
        about = {
            "paper": protocol.PAPER,
            "size": size,
            "data": called or "the given data",
            "models": list(study.models),
        }
        about |= {"threat": repr(threat), "criteria": [repr(one) for one in chosen], "seed": seed, **vars(amounts)}
        about |= {"train": len(study.train[1]), "test": len(study.test[1])}
        claims = pd.DataFrame(found.claims, columns=Claim._fields)
        result = Study(name, table, claims, found.correlations, found.figures, about, seconds)
        if out is not None:
            result.save(out)
        return result

    run_study.__name__ = run_study.__qualname__ = name
    run_study.__module__, run_study.__doc__ = "kerascov.studies", protocol.__doc__ + _ARGUMENTS
    return run_study


yan = _study("yan", yan_protocol)
dong = _study("dong", dong_protocol)
robot = _study("robot", robot_protocol)
cagfuzz = _study("cagfuzz", cagfuzz_protocol)


def _splits(data: Any, size: sizes.Size) -> tuple[Pair, Pair]:
    """A fixed random part of each, in random order, so that sorted data does no harm."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise InputError("data must be a name, or a training and a test part: (x_train, y_train), (x_test, y_test).")

    def part(examples: Any, most: int) -> Pair:
        x, y = batching.head(*batching.unpack(examples), 10**9)
        if not isinstance(x, np.ndarray) or not isinstance(y, np.ndarray):
            raise InputError("A study needs one array of inputs and one of labels, for training and for testing.")
        rows = np.random.default_rng(0).permutation(len(y))[:most]
        return x[rows], y[rows]

    return part(data[0], size.train), part(data[1], size.test)


def _add_models(study: StudyContext, models: Any) -> None:
    """Name the models, and check the data against each before any training."""
    if not isinstance(models, Mapping):
        listed = list(models) if isinstance(models, list | tuple) else [models]
        models = {_name(model): model for model in listed}
        if len(models) < len(listed):
            raise InputError("Several models have one name. Pass a dict, such as {'wide': a, 'narrow': b}.")
    if not models:
        raise InputError("models is empty. Name at least one, or leave it out for the paper's.")
    if any(isinstance(model, str) for model in models.values()) and study.train[0].ndim == 3:
        study.train, study.test = ((x[..., None], y) for x, y in (study.train, study.test))
    for name, model in models.items():
        study.models[str(name)] = _from_zoo(model, study) if isinstance(model, str) else model
        working = study.model(str(name))
        bound = BoundModel(working, conform(keras_model(working), study.train[0][:8]), classes_for="A study")
        study.train, study.test = (
            (conform(bound.model, x), bound.objective.labels(y)) for x, y in (study.train, study.test)
        )
        for x, _ in (study.train, study.test):
            check_inputs(study.threat, x)
        if study.is_trained(str(name)) and steps.accuracy(working, study.test) < 1.2 / bound.classes:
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


def _from_zoo(name: str, study: StudyContext) -> Any:
    (builder, version), (x, y) = BY_NAME[one_of("A model's name", name, BY_NAME)], study.train
    if y.dtype.kind not in "biuf":
        raise InputError("Labels must be class numbers or one-hot rows, not names.")
    classes = y.shape[1] if y.ndim > 1 and y.shape[1] > 1 else int(max(y.max(), study.test[1].max())) + 1
    width = 1.0 if builder is zoo.lenet else study.size.width
    return functools.partial(builder, version, input_shape=x.shape[1:], classes=classes, width=width)


def _identity(study: StudyContext) -> dict[str, Any]:
    """What the units depend on. More seeds, or another first seed, only add units."""
    weights = [
        units.weights_of(model) if study.is_trained(name) else study.initial_weights(name, 0)
        for name, model in study.models.items()
    ]
    trained = {name: model for name, model in study.models.items() if study.is_trained(name)}
    stated = [f" {name}: {settings}" for name, model in study.models.items() if (settings := wrapper_settings(model))]
    return {
        "settings": repr(dataclasses.replace(study.size, seeds=0)),
        "data": fingerprint([study.train, study.test]),
        "models": f"{list(study.models)} {fingerprint(weights)}{''.join(stated)}",
        **{f"architecture of {name}": architecture(model, study.test[0]) for name, model in trained.items()},
        "threat": study.threat.identity(),
        "criteria": repr(study.criteria),
        "filter": repr(study.filter and described(study.filter)),
    }
