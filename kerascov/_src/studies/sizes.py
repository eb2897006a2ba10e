"""How much work each study does. Any of these settings can be given to its function by name."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from kerascov._src.core.errors import InputError, one_of, real_number, whole_number
from kerascov._src.studies.zoo.architectures import TINY

_ALL = 10**9
_SIZES = ("smoke", "small", "medium", "paper")
_PERCENTS = (1, 2, 3, 4, 5, 6, 8, 10)
_NORMS = ("l1", "l2", "linf")
_CHOICES = {"attacks": ("quick", "standard"), "generator_size": ("small", "paper"), "clever_norms": _NORMS}
_BY_DATA: dict[tuple[str, str, str | None], dict[str, Any]] = {
    **{("cagfuzz", size, "cifar10"): {"steered_l2": 0.5} for size in ("small", "paper")},
    ("dong", "small", "mnist"): {"least_accuracy": 0.9},
    ("dong", "paper", "mnist"): {"least_accuracy": 0.98},
    ("dong", "small", "cifar10"): {"least_accuracy": 0.35},
    ("dong", "paper", "cifar10"): {"least_accuracy": 0.8},
}
#: The small size, with what it lacks to decide a paper's claims.
_MEDIUM: dict[str, dict[str, Any]] = {
    "yan": {},
    "dong": {"seeds": 1, "clever_inputs": 50},
    "robot": {"seeds": 6, "replayed": 60_000, "retraining_epochs": 2, "fuzzer_percents": ()},
    "cagfuzz": {"seeds": 6, "generator_epochs": 1, "checkpoints": 8},
}
_LENETS = ("lenet1", "lenet4", "lenet5")
_DEEP = (
    *("vgg11", "vgg13", "vgg16", "vgg19", "resnet18", "resnet34", "resnet50", "resnet101"),
    *("googlenet12", "googlenet16", "googlenet22"),
)
_NARROW = ("vgg11",)  # a ResNet or a GoogLeNet would double the time, and a verdict on a family takes five


def _by_size(smoke: Any, small: Any, paper: Any) -> Any:
    return dataclasses.field(default=paper, metadata={"smoke": smoke, "small": small})


@dataclass(frozen=True)
class Size:
    """Stored units hold the `repr` of these classes, so their names and the order of their fields must stay."""

    seeds: int = _by_size(1, 2, 5)
    train: int = _by_size(640, 6000, _ALL)  # the most training and test inputs used
    test: int = _by_size(120, 2000, _ALL)
    attacked: int = _by_size(20, 200, 1000)  # test inputs under fresh attack
    epochs: int = _by_size(4, 5, 30)
    retraining_epochs: int = _by_size(1, 1, 30)
    batch_size: int = 64
    width: float = _by_size(1.0, 1 / 8, 1.0)  # of the zoo's models other than LeNets
    attacks: str = _by_size("quick", "quick", "standard")


@dataclass(frozen=True)
class Yan(Size):
    batch_size: int = _by_size(64, 64, 512)
    mutated: int = _by_size(200, 6000, _ALL)  # training inputs that DeepHunter mutates
    steps: int = _by_size(3, 10, 10)  # nested suites
    added: int = _by_size(5, 25, 250)  # inputs per step
    adversarial_epochs: int = _by_size(1, 8, 30)
    preserved: int = _by_size(8, 50, 1000)  # inputs under the coverage-preserving attack


@dataclass(frozen=True)
class Dong(Size):
    seeds: int = _by_size(1, 2, 1)
    attacked: int = _by_size(20, 50, 1000)
    epochs: int = _by_size(4, 4, 30)
    retraining_epochs: int = _by_size(1, 4, 30)
    batch_size: int = _by_size(64, 64, 128)
    generated: int = _by_size(8, 150, _ALL)  # training inputs per attack and strength
    augmented: int = _by_size(8, 50, _ALL)  # likewise, test inputs whose adversarial forms join the test set
    cw_steps: int = _by_size(20, 30, 1000)
    least_accuracy: float = 0  # the gate: a model below it is left out, with all that was retrained from it
    clever_inputs: int = _by_size(3, 20, 100)
    clever_batches: int = _by_size(4, 8, 50)
    clever_samples: int = _by_size(8, 8, 128)
    clever_norms: tuple[str, ...] = _by_size(("l2",), ("l2",), _NORMS)


@dataclass(frozen=True)
class Robot(Size):
    seeds: int = _by_size(1, 5, 5)
    train: int = _by_size(640, _ALL, _ALL)
    epochs: int = _by_size(4, 4, 10)
    retraining_epochs: int = _by_size(1, 6, 10)
    replayed: int = _by_size(_ALL, 1500, _ALL)  # training inputs in an epoch of retraining, and attacked for the pool
    percents: tuple[float, ...] = _by_size((1, 10), (10,), _PERCENTS)  # of twice `replayed`, from the attacks' pool
    fuzzer_percents: tuple[float, ...] = _by_size((2,), (5,), _PERCENTS)  # likewise, from the fuzzers' pools
    fuzzed: int = _by_size(20, 24, 2000)  # seeds for ADAPT's pool. The other two pools get as many candidates in all
    candidates: int = _by_size(15, 600, 1000)  # for a seed under ADAPT, which starts to adapt after about 300
    baseline_candidates: int = _by_size(15, 60, 1000)  # for a seed under DeepXplore's and DLFuzz's choice of neurons
    # At which FOL-Fuzz and ADAPT are compared.
    passes: tuple[int, ...] = _by_size((600,), (30_000,), (250_000, 500_000, 1_000_000))


@dataclass(frozen=True)
class Cagfuzz(Size):
    test: int = _by_size(120, 4000, _ALL)
    attacked: int = _by_size(20, 100, 1000)
    epochs: int = _by_size(4, 5, 50)
    retraining_epochs: int = _by_size(1, 3, 5)
    generator_size: str = _by_size("small", "small", "paper")  # the AEG's size; at "paper" the filter is VGG-19
    generator_epochs: int = _by_size(1, 3, 20)
    mutated: int = _by_size(60, 2000, 2000)  # test inputs
    per_class: int = _by_size(3, 0, 0)  # training inputs for the transfer; 0 is the paper's 10, or 100 in colour
    transfer_epochs: int = _by_size(4, 50, 50)
    steered_l2: float = 2.0  # the threat of our steered variant, with pixels from 0 to 1
    # If any, each seed trains a generator of its own, and so many of its states in training take turns to mutate.
    checkpoints: int = dataclasses.field(default=0, repr=False)


def default_models(study: str, size: str, data: str | None, colour: bool) -> tuple[str, ...]:
    if size == "smoke":
        return ("lenet4", "lenet5") if study == "cagfuzz" else ("lenet5",)
    if size == "medium" and study in ("dong", "cagfuzz"):
        return ("lenet4", "lenet5") if study == "cagfuzz" else tuple(TINY)[:: 3 if colour else 1]
    if study == "dong":
        return (*_LENETS, *_NARROW) if size == "small" else _DEEP if colour else (*_LENETS, *_DEEP)
    if size != "paper" or not colour or (study, data) == ("robot", "svhn"):
        return ("lenet5",) if study == "robot" else _LENETS
    if (study, data) == ("yan", "svhn"):
        return "sadl1", "sadl2", "sadl3"
    return {"yan": ("vgg16", "resnet20"), "robot": ("resnet20",), "cagfuzz": ("vgg16", "vgg19", "resnet20")}[study]


def sized(study: str, size: str, settings: dict[str, Any], data: str | None = None) -> Any:
    kind, size = {"yan": Yan, "dong": Dong, "robot": Robot, "cagfuzz": Cagfuzz}[study], one_of("size", size, _SIZES)
    changes, size = (dict(_MEDIUM[study]), "small") if size == "medium" else ({}, size)
    preset = kind(**{one.name: one.metadata[size] for one in dataclasses.fields(kind) if size in one.metadata})

    def checked(name: str, value: Any) -> Any:
        if name in _CHOICES:
            return one_of(name, value, _CHOICES[name])
        if name == "least_accuracy":
            return real_number(name, value, 0, 1)
        if name in ("width", "steered_l2") or name.endswith("percents"):
            return real_number(name, value, 1e-3, 100)
        return whole_number(name, value, 0 if name in ("per_class", "checkpoints") else 1)

    changes |= _BY_DATA.get((study, size, data), {})
    for name, value in settings.items():
        if name not in vars(preset):
            raise InputError(f"The {study} study has no setting {name!r}. It has {', '.join(vars(preset))}.")
        if isinstance(getattr(preset, name), tuple):
            values = value if isinstance(value, list | tuple) and value else [value]
            changes[name] = tuple(sorted({checked(name, one) for one in values}))
        else:
            changes[name] = checked(name, value)
    return dataclasses.replace(preset, **changes)
