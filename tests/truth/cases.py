"""The axes of a random problem, and the strategy that draws one value on each."""

import dataclasses

import keras
from hypothesis import HealthCheck, Phase, assume, settings
from hypothesis import strategies as st

TENSORFLOW = keras.backend.backend() == "tensorflow"
BALLS = ("linf", "l2", "bounded", "uneven", "levels")
PICTURES = ("darkness", "stripes", "occlusion", "shift")
CLASSIFIERS = ("binary", "softmax", "logits")
BLACK_BOXES = ("function", "litert")


@dataclasses.dataclass(frozen=True, repr=False)
class Case:
    """A problem in a few words. The defaults are the plainest, and a failure shrinks towards them."""

    kind: str = "vectors"
    threat: str = "linf"
    task: str = "binary"
    quirk: str | None = None
    body: str = "linear"
    bits: int = 32
    threshold: float = 0.5
    inputs: str = "one"
    column: str | None = None
    script: str = "latin"
    pixels: str = "0..1"
    channels: int = 1
    size: float = 1.0
    offset: float = 0
    stored: str = "float32"
    rare: bool = False
    labels: str = "numbers"
    form: str = "plain"
    budget: float = 0.3
    seed: int = 1
    # These two only say the same problem in another way, and are never drawn.
    rows_reversed: bool = False
    classes_reversed: bool = False

    def __repr__(self):
        told = (field.name for field in dataclasses.fields(self) if getattr(self, field.name) != field.default)
        return f"Case({', '.join(f'{name}={getattr(self, name)!r}' for name in told)})"

    def _repr_pretty_(self, printer, cycle):
        printer.text(repr(self))


def _when(condition, *values):
    return values if condition else ()


def _threats(case):
    return {
        "vectors": ("linf", "l2", "bounded", "uneven"),
        "images": ("linf", "l2", "levels", *PICTURES),
        "table": ("whole numbers", "amounts"),
        "text": ("typos", "synonyms"),
    }[case.kind]


def _quirks(case):
    arrays = case.kind in ("vectors", "images")
    return (
        None,
        "two heads",
        "subclassed",
        "function",
        *_when(case.task not in ("logits", "regression"), "saturated"),
        *_when(case.kind != "text", "rounding"),
        *_when(TENSORFLOW and arrays and case.task in ("binary", "softmax"), "litert"),
    )


def _bits(case):
    # Where rounding is as large as the margins, nothing is left to compare.
    coarse = case.quirk == "saturated" or case.task == "segmentation"
    return (32,) if case.quirk == "litert" else (32, *_when(TENSORFLOW, 64), *_when(not coarse, 16))


def _inputs(case):
    several = {"vectors": "two", "table": "named"}.get(case.kind)
    return ("one", *_when(several and case.quirk != "litert", several))


def _columns(case):
    named = case.inputs == "named"
    return (
        None,
        *_when(case.kind in ("vectors", "table") and case.quirk != "litert", "constant"),
        *_when(named, "ids", "dates"),
        *_when(named and TENSORFLOW, "words", "long ids", "milliseconds"),
        *_when(case.kind in ("vectors", "table") and case.quirk != "litert", "gaps"),
    )


def _pixels(case):
    whole = case.threat == "levels" and case.quirk != "litert"
    return ("0..1", *_when(case.kind == "images", "0..255", "-1..1", "standardised", *_when(whole, "uint8")))


def _forms(case):
    if case.kind == "table":
        return ("plain", "own index", *_when(case.inputs == "named", "columns reversed"))
    return (
        "plain",
        "generator",
        *_when(TENSORFLOW, "dataset", "shuffled"),
        *_when(case.kind == "vectors" and case.inputs == "one", "frame"),
    )


def _has_units(case):
    return case.kind in ("vectors", "table") and case.quirk != "litert"


# Each axis gives the values that fit those drawn before it.
AXES = {
    "kind": lambda case: ("vectors", "images", "table", *_when(TENSORFLOW, "text")),
    "threat": _threats,
    "task": lambda case: (
        *CLASSIFIERS,
        "regression",
        "multi-label",
        *_when(case.kind == "images" and case.threat != "shift", "segmentation"),
    ),
    "quirk": _quirks,
    "body": lambda case: ("linear", "relu", "tanh", "batch norm", "residual"),
    "bits": _bits,
    "threshold": lambda case: (0.5, *_when(case.task in ("binary", "multi-label"), 0.2, 0.9)),
    "inputs": _inputs,
    "column": _columns,
    "script": lambda case: (
        "latin",
        *_when(case.kind == "text" or case.column == "words", "cyrillic", "arabic", "devanagari", "chinese"),
    ),
    "pixels": _pixels,
    "channels": lambda case: (1, *_when(case.kind == "images", 3)),
    "size": lambda case: (1.0, *_when(_has_units(case), 1e-6, 1e-3, 1e4, 1e9)),
    "offset": lambda case: (0, *_when(_has_units(case), 100)),
    "stored": lambda case: ("float32", *_when(case.kind in ("vectors", "images"), "float64")),
    "rare": lambda case: (False, *_when(case.task == "binary", True)),
    "labels": lambda case: ("numbers", *_when(case.task in ("softmax", "logits"), "one-hot"), "none"),
    "form": _forms,
    "budget": lambda case: (0.3, 0.1, 1.0),
}


@st.composite
def seeds(draw):
    """Hypothesis begins with its plainest draw. A test has few draws to spare, so that one is turned away."""
    seed = draw(st.integers(0, 2**16))
    assume(seed)
    return seed


@st.composite
def cases(draw, **wanted):
    """A random case. A tuple narrows an axis to those of its values that fit, and any other value is imposed."""
    case = Case(seed=draw(seeds()))
    for axis, fitting in AXES.items():
        values = wanted.get(axis, fitting(case))
        values = [value for value in values if value in fitting(case)] if isinstance(values, tuple) else [values]
        assume(values)
        case = dataclasses.replace(case, **{axis: draw(st.sampled_from(values))})
    return case


def draws(count):
    """The settings of a test with that many draws. Each traces a model, which takes about half a second."""
    phases = [phase for phase in settings().phases if phase != Phase.explain]
    unhealthy = [HealthCheck.function_scoped_fixture, HealthCheck.too_slow, HealthCheck.filter_too_much]
    return settings(max_examples=count, phases=phases, suppress_health_check=unhealthy, report_multiple_bugs=False)
