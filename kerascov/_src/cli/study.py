"""`kerascov study`."""

import contextlib
import enum
import json
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from kerascov._src.cli import console, paths
from kerascov._src.cli.options import AsJson, DataOptions, Norm, Ray, Seed, numbers
from kerascov._src.core.errors import InputError


class Name(str, enum.Enum):
    yan = "yan"
    dong = "dong"
    robot = "robot"
    cagfuzz = "cagfuzz"


def study(
    name: Annotated[Name, typer.Argument(help="The paper.", show_default=False)],
    reading: DataOptions,
    size: Annotated[
        Literal["smoke", "small", "paper"], typer.Option(help="A minute, half an hour, or days.")
    ] = "small",
    out: Annotated[Path, typer.Option(help="A folder, to resume from too."), paths.Output()] = Path("results"),
    dataset: Annotated[
        Literal["mnist", "fashion_mnist", "cifar10", "svhn"] | None,
        typer.Option(help="Downloaded, unless --data has it. By default MNIST, or for smoke a packaged sample."),
    ] = None,
    data: Annotated[Path | None, typer.Option(help="Data with a training and a test part.")] = None,
    model: Annotated[
        list[str] | None, typer.Option(help="A model file, or a name such as vgg16; may be repeated.")
    ] = None,
    eps: Annotated[str | None, typer.Option(help="By default the paper's: 0.3 for MNIST.")] = None,
    norm: Norm = "linf",
    criteria: Annotated[str | None, typer.Option(help="Names such as nc,kmnc,nlc.")] = None,
    beside: Annotated[Path | None, typer.Option(help="For dong, its .csv from another data set.")] = None,
    setting: Annotated[
        list[str] | None, typer.Option("--set", help="Such as seeds=5 or percents=1,10; may be repeated.")
    ] = None,
    ray: Ray = None,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Run one of the four papers' studies, and set its claims beside the result."""
    page, table = (out / f"{name.value}.{suffix}" for suffix in ("html", "csv"))
    for path in (page, table):
        paths.writes(path, [path.suffix])
    settings = dict(map(_setting, setting or []))
    console.load_backend_quietly()
    from kerascov import studies, zoo
    from kerascov._src.cli import companions
    from kerascov._src.cli.inputs import Preprocessor
    from kerascov._src.problem.threats.lp import Threat
    from kerascov._src.studies.entry import BY_NAME

    files = {text: Preprocessor(Path(text), reading, seed) for text in model or [] if text not in BY_NAME}
    named = {text: Path(text).stem if len({Path(t).stem for t in files}) == len(files) else text for text in files}
    models = {named.get(text, text): files[text].model if text in files else text for text in model or []}
    splits: Any = None
    known: str | None = None
    threat: Threat | None
    if data is not None and dataset is None:
        preprocessor = next(iter(files.values()), None) or Preprocessor(None, reading, seed)
        parts = [preprocessor.read(data, (part,), extra=True) for part in ("train", "test")]
        if any(part is None or part.y is None for part in parts):
            raise InputError(
                f"{data} needs a labelled training and test part, such as x_train, y_train, x_test, y_test."
            )
        for text in list(files)[1:]:
            companions.check_same_scale(Path(text), files[text].loaded, preprocessor, parts[1])
        splits, threat = [(part.x, part.y) for part in parts], preprocessor.threat(eps, norm)
    else:
        if reading != DataOptions(output=reading.output, threshold=reading.threshold, from_logits=reading.from_logits):
            raise InputError("A named data set runs from 0 to 1. To preprocess, give --data and leave out --dataset.")
        if eps is None and norm != "linf":
            raise InputError("Give the budget with --eps. The data sets' own are for L∞.")
        known = dataset or ("fashion_mnist_sample" if size == "smoke" else "mnist")
        splits = known if data is None else getattr(zoo, known)(data)
        threat = None if eps is None else Threat(numbers("--eps", eps)[0], norm)
    options = {"size": size, "criteria": criteria and criteria.split(","), "out": out, "seed": seed, "ray": ray}
    options |= {"dataset": known, "beside": beside}
    with contextlib.redirect_stdout(sys.stderr):  # Keras reports a download on stdout
        result = getattr(studies, name.value)(models or None, splits, threat, **options, **settings)
    page, table = result.page, result.page.with_suffix(".csv")
    figures = {part: getattr(result, part).to_dict("records") for part in ("claims", "controls")}
    figures |= {"settings": result.settings, "seconds": result.seconds}
    console.finish(as_json, {**figures, "page": page, "table": table}, f"{result!r}\nWrote {page} and {table}.")


def _setting(text: str) -> tuple[str, Any]:
    def value(item: str) -> Any:
        with contextlib.suppress(ValueError):
            return json.loads(item)
        return item

    name, _, items = text.partition("=")
    if not items:
        raise InputError(f"--set has the form seeds=5; got {text!r}.")
    values = [value(item) for item in items.split(",")]
    return name.replace("-", "_"), values if len(values) > 1 else values[0]
