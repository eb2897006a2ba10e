"""The options that several commands share. Nothing here may import Keras, so that --help is quick."""

import dataclasses
import functools
import math
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import typer

from kerascov._src.core.errors import InputError, one_of


def argument(help: str, name: str | None = None) -> Any:
    return typer.Argument(metavar=name, help=help, show_default=False)


def option(help: str, default: str | bool = True, flags: str = "", **settings: Any) -> Any:
    """`default` is what the help says of it: the value itself if True, nothing if False, or else these words."""
    return typer.Option(*flags.split(), help=help, show_default=default, **settings)


MODEL_FORMS = "A .keras, .h5 or .tflite file."
_DATA_FORMS = "An .npz, .npy, IDX or CSV file, a folder per class of images or WAV files, or images with a labels CSV."
ModelFile = Annotated[Path, argument(MODEL_FORMS, "MODEL")]
DataPath = Annotated[Path, argument(_DATA_FORMS, "DATA")]
Eps = Annotated[
    str | None,
    option(
        "How far an input may change, in the units after scaling, such as 0.03. N/255 always means N grey "
        "levels, and for images 8/255 is the default. For a table, give amount=100,income=10%,age=0:2 (an amount, a "
        "share, or the lowest and highest change), or one number of standard deviations for all columns."
    ),
]
Norm = Annotated[Literal["linf", "l2"], option("How --eps is measured: for each value, or as a length.")]
#: Each with the flags that belong to it.
IMAGE_THREATS = {
    "corruptions": ("corruptions", "severities"),
    "spatial": ("rotation", "shift"),
    "occlusion": ("occlusion",),
}
SIGNAL_THREATS = {"sensor_faults": ("faults", "severities", "fill"), "audio": ("faults", "severities")}
FLAGS_OF = {
    **IMAGE_THREATS,
    **SIGNAL_THREATS,
    "table": ("categories", "changes", "missing", "attacked_classes"),
    "text": ("edits", "synonyms", "lookalikes", "sentences"),
}
BUDGETED = {"linf", "l2", "table"}
AnyThreat = Literal["linf", "l2", "corruptions", "spatial", "occlusion", "sensor_faults", "audio", "table", "text"]
Seed = Annotated[int, option("Seeds everything random.", min=0)]
WithExamples = Annotated[
    bool, option("Keep the page's examples in the JSON too. They are your records.", flags="--with-examples")
]
Ray = Annotated[str | None, option("Share the work over Ray: local, or a cluster's HOST:PORT.", metavar="ADDRESS")]
Reference = Annotated[
    Path | None, option("Training data, for surprise and a table's ranges. By default DATA's training part.")
]
MostInputs = Annotated[int, option("The most inputs to use, chosen at random.", min=1)]
TimeLimit = Annotated[float | None, option("Stop after this many seconds. 0 is no limit.", min=0)]

_of_data = functools.partial(option, rich_help_panel="Data and preprocessing: input = (value × scale − mean) / std")
_of_tasks = functools.partial(option, rich_help_panel="Tasks other than classification")
_of_images = functools.partial(option, rich_help_panel="Threats on images, series and sound")
_of_records = functools.partial(option, rich_help_panel="Threats on tables and text")


@dataclasses.dataclass(frozen=True)
class DataOptions:
    scale: Annotated[
        str | None,
        _of_data("What each value is multiplied by, such as 1/255. For images it is found out, or asked for."),
    ] = None
    mean: Annotated[
        str | None, _of_data("Subtracted after --scale: one number, or one per channel or column, with commas.")
    ] = None
    std: Annotated[str | None, _of_data("What the result is divided by, in the same form as --mean.")] = None
    bounds: Annotated[
        str | None, _of_data("LOW,HIGH of valid values after scaling, if the data does not show them.")
    ] = None
    bgr: Annotated[bool | None, _of_data("The model takes BGR, and the data is RGB. By default found out.")] = None
    resize: Annotated[
        Literal["auto", "keras", "bilinear", "nearest", "bicubic", "lanczos"],
        _of_data(
            "How image files are resized. keras is as image_dataset_from_directory does it, and auto is that unless "
            "the model resizes by itself. The others are Pillow's filters."
        ),
    ] = "auto"
    fit: Annotated[
        str | None,
        _of_data(
            "For images of other proportions than the model's: stretch, crop, pad, or center, which resizes and then "
            "keeps the middle 87.5%. center:0.95 keeps another share."
        ),
    ] = None
    upright: Annotated[bool | None, _of_data("Turn images by their EXIF tag, which Keras's loaders ignore.")] = None
    labels: Annotated[
        Path | None, _of_data("Labels that DATA lacks: a CSV, .npy or IDX file, or a folder of masks.")
    ] = None
    label_column: Annotated[
        str | None,
        _of_data(
            "A CSV's column of labels, by name or by number from 1; several with commas. By default the one named "
            "label, class, target or y."
        ),
    ] = None
    columns: Annotated[str | None, _of_data("A CSV's feature columns in the model's order, with commas.")] = None
    classes: Annotated[str | None, _of_data("Class names in the model's order: with commas, or a file of lines.")] = (
        None
    )
    forecast: Annotated[str | None, _of_data("For a CSV of readings: the columns that the model predicts.")] = None
    window: Annotated[int | None, _of_data("The readings in an input, if the model takes any number.", min=3)] = None
    stride: Annotated[int | None, _of_data("The readings from one window to the next.", min=1)] = None
    sample_rate: Annotated[int | None, _of_data("The model's, in hertz. By default the WAV files'.", min=1000)] = None
    output: Annotated[str | None, _of_data("The head to judge, if the model has several.")] = None
    threshold: Annotated[
        str | None,
        _of_data(
            "Where a binary model or an anomaly score says yes. For multi-label: one number, or one for each label."
        ),
    ] = None
    from_logits: Annotated[
        bool | None, _of_data("Whether the head gives logits or probabilities. By default that is found out.")
    ] = None

    @property
    def states_scaling(self) -> bool:
        return (self.scale, self.mean, self.std) != (None, None, None)


@dataclasses.dataclass(frozen=True)
class TaskOptions:
    task: Annotated[
        Literal["classification", "regression", "multi-label", "segmentation", "anomaly"] | None,
        _of_tasks("What the model does.", "what its flags say, or classification"),
    ] = None
    tolerance: Annotated[
        str | None, _of_tasks("For regression: the largest error that passes. One number, or one for each output.")
    ] = None
    min_iou: Annotated[
        float | None, _of_tasks("For segmentation: the least mean IoU of an image that passes.", "0.5", min=0, max=1)
    ] = None
    ignore_class: Annotated[int | None, _of_tasks("For segmentation: the number that marks unlabelled pixels.")] = None

    def name(self) -> str:
        owners = {"tolerance": "regression", "min_iou": "segmentation", "ignore_class": "segmentation"}
        given = {flag: task for flag, task in owners.items() if getattr(self, flag) is not None}
        name = self.task or [*given.values(), "classification"][0]
        for flag, task in given.items():
            if task != name:
                raise InputError(f"--{flag.replace('_', '-')} is for --task {task}, but this run is for {name}.")
        return name


class _ThreatFlags:
    def asked_for(self, eps: str | None = None, likely: Collection[str] = ()) -> dict[str, str]:
        """The threats that the given flags belong to, each with one of its flags. A shared one goes to the `likely`."""
        found: dict[str, str] = {}
        owners = {
            flag: [name for name in FLAGS_OF if flag in FLAGS_OF[name]] for some in FLAGS_OF.values() for flag in some
        }
        for flag, names in sorted(owners.items(), key=lambda item: len(item[1])):
            if getattr(self, flag, None) is not None:
                found[next((one for one in names if one in (*likely, *found)), names[0])] = (
                    f"--{flag.replace('_', '-')}"
                )
        if "=" in (eps or ""):
            found["table"] = "--eps with names of columns"
        return found

    def check_used(self, threats: Collection[str], eps: str | None = None) -> None:
        for name, flag in self.asked_for(eps, threats).items():
            if name not in threats:
                raise InputError(f"{flag} is for --threat {name}, but this run is for {', '.join(threats)}.")
        if eps is not None and not BUDGETED & set(threats):
            raise InputError(f"--eps is the budget of linf, l2 or table, but this run is for {', '.join(threats)}.")

    def named(self, given: list[str] | None, eps: str | None) -> list[str]:
        """For a command that takes several threats: those of --threat."""
        listed = (name.strip() for text in given or () for name in text.split(","))
        names = list(dict.fromkeys(one_of("--threat", name, get_args(AnyThreat)) for name in listed))
        if len(budgeted := [name for name in names if name in BUDGETED]) > 1:
            raise InputError(f"--eps gives one budget, so {' and '.join(budgeted)} need a run each.")
        if names:
            self.check_used(names, eps)
        return names

    def only_threat(self, named: str | None, eps: str | None, usual: str) -> str:
        """For a command that takes one threat: that of --threat, or the one that the flags ask for, or the usual."""
        name = named or next(iter(self.asked_for(eps, [usual])), usual)
        self.check_used([name], eps)
        return name


@dataclasses.dataclass(frozen=True)
class ImageOptions(_ThreatFlags):
    corruptions: Annotated[str | None, _of_images("For corruptions: kinds such as gaussian_blur,darkness.", "all")] = (
        None
    )
    severities: Annotated[
        str | None, _of_images("The strengths of the corruptions or faults, such as 1,3,5.", "all")
    ] = None
    faults: Annotated[str | None, _of_images("For sensor_faults or audio: kinds such as noise,stuck.", "all")] = None
    fill: Annotated[
        str | None, _of_images("For sensor_faults: what fills a gap, which is mean, linear or a number.", "mean")
    ] = None
    rotation: Annotated[float | None, _of_images("For spatial: the largest angle, in degrees.", "30")] = None
    shift: Annotated[float | None, _of_images("For spatial: the largest shift, in pixels.", "3")] = None
    occlusion: Annotated[
        float | None, _of_images("For occlusion: the patch's side, as a share of the image's.", "0.25")
    ] = None


@dataclasses.dataclass(frozen=True)
class RecordOptions(_ThreatFlags):
    categories: Annotated[
        str | None, _of_records("For table: the columns that may take another of their values, with commas.")
    ] = None
    changes: Annotated[
        int | None, _of_records("For table: how many of --categories and --missing may change at once.", "1", min=0)
    ] = None
    missing: Annotated[str | None, _of_records("For table: the columns that may lose their value.")] = None
    attacked_classes: Annotated[str | None, _of_records("For table: the classes whose records may change.", "all")] = (
        None
    )
    edits: Annotated[int | None, _of_records("For text: how many words may get a typo or a synonym.", "2", min=1)] = (
        None
    )
    synonyms: Annotated[
        Path | None,
        _of_records('For text: a file of lines such as "free, gratis", or JSON such as {"free": ["gratis"]}.'),
    ] = None
    lookalikes: Annotated[bool | None, _of_records("For text: let typos use letters that are drawn alike.")] = None
    sentences: Annotated[Path | None, _of_records("For text: a file of harmless sentences to add, one a line.")] = None


@dataclasses.dataclass(frozen=True)
class ThreatOptions(RecordOptions, ImageOptions):
    """The flags of all threats."""


def numbers(flag: str, text: str) -> list[float]:
    """From "0.03", "8/255" or "1,2,3"."""
    try:
        parts = [[float(term) for term in item.split("/", 1)] for item in text.strip("()[] ").split(",")]
        values = [terms[0] / terms[1] if len(terms) > 1 else terms[0] for terms in parts]
    except (ValueError, ZeroDivisionError):
        values = [math.nan]
    if any(map(math.isnan, values)):
        raise InputError(f"{flag} takes numbers such as 0.03 or 8/255, with commas between several; got {text!r}.")
    return values
