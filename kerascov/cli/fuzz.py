"""`kerascov fuzz`."""

import math
import tempfile
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from kerascov.cli import console
from kerascov.cli.options import AsJson, DataOptions, DataPath, Eps, ModelFile, Norm, Ray, Seed, TimeLimit, numbers
from kerascov.core.errors import InputError


def fuzz(
    model: ModelFile,
    data: DataPath,
    reading: DataOptions,
    method: Annotated[
        Literal["fol", "dlfuzz", "adapt", "deephunter", "cagfuzz", "deepxplore", "noise"],
        typer.Option(help="The fuzzer."),
    ] = "fol",
    eps: Eps = None,
    norm: Norm = "linf",
    budget: Annotated[int, typer.Option(min=1, help="Candidates to try.")] = 10_000,
    seeds: Annotated[int, typer.Option(min=1, help="Random inputs to start from.")] = 500,
    out: Annotated[Path, typer.Option(help="An .npz file, or a new folder for PNG files.")] = Path("findings.npz"),
    aeg: Annotated[Path | None, typer.Option(help="For cagfuzz: a generator from train-aeg.")] = None,
    filter: Annotated[
        str | None, typer.Option(help="For cagfuzz, in place of VGG-19: a model file, or a KerasHub backbone's name.")
    ] = None,
    filter_range: Annotated[
        str | None, typer.Option(help="The filter's values for black and white, such as 0,255. By default found out.")
    ] = None,
    filter_layer: Annotated[str | None, typer.Option(help="The layer of the filter whose features are read.")] = None,
    steer: Annotated[bool, typer.Option("--steer", help="For cagfuzz: search the generator by the gradient.")] = False,
    other: Annotated[list[Path] | None, typer.Option(help="For deepxplore: another model; may be repeated.")] = None,
    time_limit: TimeLimit = None,
    ray: Ray = None,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Search around the data for many distinct inputs that the model gets wrong."""
    console.check_output(out, (".npz", ""), model, data, reading.labels)
    if out.is_dir() and any(out.iterdir()):
        raise InputError(f"The folder {out} is not empty. Name a new one.")
    for needs, option, given in (("cagfuzz", "--aeg", aeg), ("deepxplore", "--other", other)):
        if (method == needs) != bool(given):
            raise InputError(f"--method {needs} and {option} go together.")
    if (steer or filter) and not aeg:
        raise InputError("--steer and --filter are for --method cagfuzz, which also needs --aeg.")
    if (filter_range or filter_layer) and not filter:
        raise InputError("--filter-range and --filter-layer describe a --filter. Give one, or leave them out.")
    ends = numbers("--filter-range", filter_range) if filter_range else None
    if ends is not None and (len(ends) != 2 or not 0 < ends[1] - ends[0] < math.inf):
        raise InputError(f"--filter-range is LOW,HIGH, such as 0,255; got {filter_range!r}.")
    console.load_backend_quietly()
    import dataclasses

    import numpy as np

    from kerascov import fuzzing
    from kerascov.cli import companions
    from kerascov.cli.inputs import Preprocessor, part
    from kerascov.io import load_model

    preprocessor = Preprocessor(model, reading, seed)
    found = preprocessor.read(data, sampled=True, rounded=not out.suffix)
    rows = np.sort(np.random.default_rng(seed).permutation(len(found.x))[:seeds])
    generator = None if aeg is None else companions.generator(aeg, preprocessor, reading, found.x.shape[1:])
    own_limits = eps is None and method in ("deephunter", "cagfuzz", "deepxplore")
    threat = None if own_limits else preprocessor.threat(eps, norm, exact=not out.suffix)
    fuzzer: Any
    if generator is not None:
        judge = companions.feature_filter(filter, filter_layer, ends, preprocessor, found, seed) if filter else None
        fuzzer = fuzzing.CAGFuzz(generator, threat, filter=judge, steer=steer)
        fuzzer.space = preprocessor.space  # the generator may count the same arrays in other pixel units
    else:
        rivals = [load_model(path) for path in other or ()]
        for path, rival in zip(other or (), rivals, strict=True):
            companions.check_same_scale(path, rival, preprocessor, found)
        others = [rivals] if rivals else []
        names = {"fol": "FOLFuzz", "noise": "RandomNoise"} | {name.lower(): name for name in fuzzing.__all__}
        fuzzer = getattr(fuzzing, names[method])(
            *others, **({"threat": threat} if threat else {"space": preprocessor.space})
        )
    start = part(found, rows)
    cases = fuzzer(
        preprocessor.model, start.x, start.y, budget=budget, time_limit=time_limit or None, seed=seed, ray=ray
    )
    pool = cases.pool and dataclasses.replace(cases.pool, seed_index=rows[cases.pool.seed_index])
    cases = dataclasses.replace(cases, seed_index=rows[cases.seed_index], pool=pool)
    out = console.destination(out, cases.stop_reason) if out.suffix else out  # a folder is new or empty
    if out.suffix:
        cases.save(out)
    else:
        _save_images(cases, out, preprocessor, found)
    figures = {
        "cases": len(cases),
        "tried": cases.tried,
        "seeds": cases.seeds,
        "stop_reason": cases.stop_reason,
        "out": out,
    }
    if generator is not None:
        figures["filter_threshold"] = fuzzer.filter.threshold
    text = (
        f"{type(fuzzer).__name__} tried {cases.tried:,} candidates, and found {len(cases):,} failures around "
        f"{cases.seeds['failing']:,} of {cases.seeds['fuzzed']:,} seeds. Wrote {out}."
    )
    console.finish(as_json, figures, text, cases.stop_reason)


def _save_images(cases: Any, folder: Path, preprocessor: Any, found: Any) -> None:
    import pandas as pd

    from kerascov.core.storage import save_table

    folder.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.absolute().parent) as scratch:
        index = cases.to_png(Path(scratch, "draft"))
        names = {
            "seed": preprocessor.described(found, cases.seed_index),
            "label": [preprocessor.class_name(y) for y in cases.y],
        }
        save_table(index, pd.read_csv(index).to_dict("list") | names)
        index.parent.replace(folder)
