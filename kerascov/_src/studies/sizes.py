"""How much work each study does. Any of these settings can be given to its function by name."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from kerascov._src.core.errors import InputError, one_of, real_number, whole_number

_ALL = 10**9


@dataclass(frozen=True)
class Size:
    seeds: int
    train: int  # the most training and test inputs used
    test: int
    attacked: int  # test inputs under fresh attack
    epochs: int
    retraining_epochs: int
    batch_size: int = 64
    width: float = 1.0  # of the zoo's models other than LeNets
    attacks: str = "quick"


@dataclass(frozen=True)
class Yan(Size):
    mutated: int = _ALL  # training inputs that DeepHunter mutates
    steps: int = 10  # nested suites
    added: int = 250  # inputs per step
    adversarial_epochs: int = 30
    preserved: int = 1000  # inputs under the coverage-preserving attack


@dataclass(frozen=True)
class Dong(Size):
    generated: int = _ALL  # training inputs per attack and strength
    augmented: int = _ALL  # likewise, test inputs whose adversarial forms join the test set
    cw_steps: int = 1000
    least_accuracy: float = 0  # the gate: a model below it is left out, with all that was retrained from it
    clever_inputs: int = 100
    clever_batches: int = 50
    clever_samples: int = 128
    clever_norms: tuple[str, ...] = ("l1", "l2", "linf")


@dataclass(frozen=True)
class Robot(Size):
    replayed: int = _ALL  # training inputs in an epoch of retraining, and under attack for the pool
    percents: tuple[float, ...] = (1, 2, 3, 4, 5, 6, 8, 10)  # of twice `replayed`, from the attacks' pool
    fuzzer_percents: tuple[float, ...] = (1, 2, 3, 4, 5, 6, 8, 10)  # likewise, from the fuzzers' pools
    fuzzed: int = 2000  # seeds for ADAPT's pool. The other two pools get as many candidates in all
    candidates: int = 1000  # for a seed under ADAPT, which starts to adapt after about 300
    baseline_candidates: int = 1000  # for a seed under DeepXplore's and DLFuzz's choice of neurons
    passes: tuple[int, ...] = (250_000, 500_000, 1_000_000)  # at which FOL-Fuzz and ADAPT are compared


@dataclass(frozen=True)
class Cagfuzz(Size):
    generator_size: str = "paper"  # the AEG's size; at "paper" the filter is VGG-19
    generator_epochs: int = 20
    mutated: int = 2000  # test inputs
    per_class: int = 0  # training inputs in the transfer experiment; 0 is the paper's 10, or 100 in colour
    transfer_epochs: int = 50
    steered_l2: float = 2.0  # the threat of our steered variant, with pixels from 0 to 1


_SMOKE: dict[str, Any] = {"seeds": 1, "train": 640, "test": 120, "attacked": 20, "epochs": 4, "retraining_epochs": 1}
_SMALL: dict[str, Any] = {"train": 6000, "width": 1 / 8}
_PAPER: dict[str, Any] = {"train": _ALL, "test": _ALL, "attacked": 1000, "attacks": "standard"}

SIZES: dict[str, dict[str, Size]] = {
    "yan": {
        "smoke": Yan(**_SMOKE, mutated=200, steps=3, added=5, adversarial_epochs=1, preserved=8),
        "small": Yan(
            **_SMALL,
            seeds=2,
            test=2000,
            epochs=5,
            attacked=200,
            retraining_epochs=1,
            mutated=6000,
            added=25,
            adversarial_epochs=8,
            preserved=50,
        ),
        "paper": Yan(**_PAPER, seeds=5, epochs=30, retraining_epochs=30, batch_size=512),
    },
    "dong": {
        "smoke": Dong(
            **_SMOKE,
            generated=8,
            augmented=8,
            cw_steps=20,
            clever_inputs=3,
            clever_batches=4,
            clever_samples=8,
            clever_norms=("l2",),
        ),
        "small": Dong(
            **_SMALL,
            seeds=2,
            test=2000,
            epochs=4,
            attacked=50,
            retraining_epochs=4,
            generated=150,
            augmented=50,
            cw_steps=30,
            clever_inputs=20,
            clever_batches=8,
            clever_samples=8,
            clever_norms=("l2",),
        ),
        "paper": Dong(**_PAPER, seeds=1, epochs=30, retraining_epochs=30, batch_size=128),
    },
    "robot": {
        "smoke": Robot(
            **_SMOKE,
            percents=(1, 10),
            fuzzer_percents=(2,),
            fuzzed=20,
            candidates=15,
            baseline_candidates=15,
            passes=(600,),
        ),
        "small": Robot(
            seeds=5,
            train=_ALL,
            test=2000,
            epochs=4,
            width=1 / 8,
            attacked=200,
            retraining_epochs=6,
            replayed=1500,
            percents=(10,),
            fuzzer_percents=(5,),
            fuzzed=24,
            candidates=600,
            baseline_candidates=60,
            passes=(30_000,),
        ),
        "paper": Robot(**_PAPER, seeds=5, epochs=10, retraining_epochs=10),
    },
    "cagfuzz": {
        "smoke": Cagfuzz(
            **_SMOKE, generator_size="small", generator_epochs=1, mutated=60, per_class=3, transfer_epochs=4
        ),
        "small": Cagfuzz(
            **_SMALL,
            seeds=2,
            test=4000,
            epochs=5,
            attacked=100,
            retraining_epochs=3,
            generator_size="small",
            generator_epochs=3,
        ),
        "paper": Cagfuzz(**_PAPER, seeds=5, epochs=50, retraining_epochs=5),
    },
}

_LENETS = ("lenet1", "lenet4", "lenet5")
_DEEP = (
    *("vgg11", "vgg13", "vgg16", "vgg19", "resnet18", "resnet34", "resnet50", "resnet101"),
    *("googlenet12", "googlenet16", "googlenet22"),
)
_NARROW = ("vgg11",)  # a ResNet or a GoogLeNet would double the time, and a verdict on a family takes five


def default_models(study: str, size: str, data: str | None, colour: bool) -> tuple[str, ...]:
    if size == "smoke":
        return ("lenet4", "lenet5") if study == "cagfuzz" else ("lenet5",)
    if study == "dong":
        return (*_LENETS, *_NARROW) if size == "small" else _DEEP if colour else (*_LENETS, *_DEEP)
    if size == "small" or not colour or (study, data) == ("robot", "svhn"):
        return ("lenet5",) if study == "robot" else _LENETS
    if (study, data) == ("yan", "svhn"):
        return "sadl1", "sadl2", "sadl3"
    return {"yan": ("vgg16", "resnet20"), "robot": ("resnet20",), "cagfuzz": ("vgg16", "vgg19", "resnet20")}[study]


_CHOICES = {
    "attacks": ("quick", "standard"),
    "generator_size": ("small", "paper"),
    "clever_norms": ("l1", "l2", "linf"),
}


_BY_DATA: dict[tuple[str, str, str | None], dict[str, Any]] = {
    **{("cagfuzz", size, "cifar10"): {"steered_l2": 0.5} for size in ("small", "paper")},
    ("dong", "small", "mnist"): {"least_accuracy": 0.9},
    ("dong", "paper", "mnist"): {"least_accuracy": 0.98},
    ("dong", "small", "cifar10"): {"least_accuracy": 0.35},
    ("dong", "paper", "cifar10"): {"least_accuracy": 0.8},
}


def sized(study: str, size: str, settings: dict[str, Any], data: str | None = None) -> Any:
    preset = SIZES[study][one_of("size", size, SIZES[study])]

    def checked(name: str, value: Any) -> Any:
        if name in _CHOICES:
            return one_of(name, value, _CHOICES[name])
        if name == "least_accuracy":
            return real_number(name, value, 0, 1)
        if name in ("width", "steered_l2") or name.endswith("percents"):
            return real_number(name, value, 1e-3, 100)
        return whole_number(name, value, 0 if name == "per_class" else 1)

    changes = dict(_BY_DATA.get((study, size, data), {}))
    for name, value in settings.items():
        if name not in vars(preset):
            raise InputError(f"The {study} study has no setting {name!r}. It has {', '.join(vars(preset))}.")
        if isinstance(getattr(preset, name), tuple):
            values = value if isinstance(value, list | tuple) and value else [value]
            changes[name] = tuple(sorted({checked(name, one) for one in values}))
        else:
            changes[name] = checked(name, value)
    return dataclasses.replace(preset, **changes)
