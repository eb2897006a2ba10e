"""The options that several commands share. Nothing here may import Keras, so that --help is quick."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from kerascov.core.errors import InputError

ModelFile = Annotated[Path, typer.Argument(metavar="MODEL", help="A .keras or .h5 file.", show_default=False)]
DataPath = Annotated[
    Path,
    typer.Argument(
        metavar="DATA",
        help="An .npz, .npy, IDX or CSV file, a folder per class, or a folder of images with a labels CSV.",
        show_default=False,
    ),
]
Eps = Annotated[
    str | None,
    typer.Option(
        help="The budget, in scaled pixel units, such as 0.03. N/255 always means N grey levels. Images: 8/255."
    ),
]
Norm = Annotated[Literal["linf", "l2"], typer.Option(help="How a change is measured.")]
Seed = Annotated[int, typer.Option(min=0, help="Seeds everything random.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Ray = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Share the work over Ray: local, or a cluster's HOST:PORT.")
]
Reference = Annotated[Path | None, typer.Option(help="Training data. By default DATA's training part, if it has one.")]
TimeLimit = Annotated[float | None, typer.Option(min=0, help="Seconds. 0 is no limit.")]


def _of_data(help: str, *names: str) -> Any:
    return typer.Option(
        *names, help=help, rich_help_panel="Data and preprocessing: input = (value × scale − mean) / std"
    )


@dataclasses.dataclass(frozen=True)
class DataOptions:
    scale: Annotated[
        str | None,
        _of_data("For 8-bit pixels 1/255, or 1 if the model is found to take 0..255 or the mean is above 1."),
    ] = None
    mean: Annotated[str, _of_data("One number, or one per channel or column, with commas.")] = "0"
    std: Annotated[str, _of_data("Likewise.")] = "1"
    bounds: Annotated[
        str | None, _of_data("LOW,HIGH of valid values after scaling, if the data does not show them.")
    ] = None
    bgr: Annotated[bool, _of_data("The model takes BGR, and the data is RGB.", "--bgr")] = False
    resize: Annotated[
        Literal["auto", "keras", "bilinear", "nearest", "bicubic", "lanczos"],
        _of_data(
            "For image files: the model's own way if it has one, else Keras's folder loader's; or a Pillow filter."
        ),
    ] = "auto"
    upright: Annotated[bool, _of_data("Turn images by their EXIF tag, which Keras's loaders ignore.")] = True
    labels: Annotated[Path | None, _of_data("A file of labels: CSV, .npy or IDX.")] = None
    label_column: Annotated[str | None, _of_data("The name or number (from 1) of a CSV's label column.")] = None
    columns: Annotated[str | None, _of_data("A CSV's feature columns in the model's order, with commas.")] = None
    classes: Annotated[str | None, _of_data("Class names in the model's order: with commas, or a file of lines.")] = (
        None
    )
    output: Annotated[str | None, _of_data("The head to judge, if the model has several.")] = None
    threshold: Annotated[float | None, _of_data("The decision threshold of a binary model.")] = None


def with_data_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show the fields of `DataOptions` as options, in place of the command's `reading` parameter."""
    shared, signature = inspect.signature(DataOptions).parameters, inspect.signature(command)

    @functools.wraps(command)
    def expanded(**given: Any) -> None:
        command(reading=DataOptions(**{name: given.pop(name) for name in shared}), **given)

    parameters = [*(p for p in signature.parameters.values() if p.name != "reading"), *shared.values()]
    expanded.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded


def numbers(option: str, text: str) -> list[float]:
    """From "0.03", "8/255" or "1,2,3"."""
    try:
        parts = [[float(term) for term in item.split("/", 1)] for item in text.strip("()[] ").split(",")]
        values = [terms[0] / terms[1] if len(terms) > 1 else terms[0] for terms in parts]
    except (ValueError, ZeroDivisionError):
        values = [math.nan]
    if any(map(math.isnan, values)):
        raise InputError(f"{option} takes numbers such as 0.03 or 8/255, with commas between several; got {text!r}.")
    return values
