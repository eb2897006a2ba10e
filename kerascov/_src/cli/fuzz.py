"""`kerascov fuzz`."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from kerascov._src.cli import console, paths
from kerascov._src.cli.options import (
    AsJson,
    DataOptions,
    DataPath,
    Eps,
    ModelFile,
    Norm,
    Ray,
    RecordOptions,
    Seed,
    TaskOptions,
    TimeLimit,
    numbers,
)
from kerascov._src.core.errors import InputError


def fuzz(
    model: ModelFile,
    data: DataPath,
    reading: DataOptions,
    judging: TaskOptions,
    changing: RecordOptions,
    method: Annotated[
        Literal["fol", "dlfuzz", "adapt", "deephunter", "cagfuzz", "deepxplore", "noise"] | None,
        typer.Option(help="The fuzzer.", show_default="fol; noise for a table, text or a black box"),
    ] = None,
    threat: Annotated[
        Literal["linf", "l2", "table", "text"] | None,
        typer.Option(
            help="What may change.", show_default="table or text if the model takes those, else that of --norm"
        ),
    ] = None,
    eps: Eps = None,
    norm: Norm = "linf",
    budget: Annotated[int, typer.Option(min=1, help="Candidates to try.")] = 10_000,
    seeds: Annotated[int, typer.Option(min=1, help="Random inputs to start from.")] = 500,
    out: Annotated[
        Path,
        typer.Option(help="An .npz file, a new folder for PNG files, or a .csv file for records or texts."),
        paths.Output(".npz", ".csv", ""),
    ] = Path("findings.npz"),
    reference: Annotated[
        Path | None, typer.Option(help="For table: the data whose ranges and categories hold.", show_default="DATA")
    ] = None,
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
    name = changing.only_threat(threat, eps)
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
    from kerascov._src.cli import companions, findings
    from kerascov._src.cli.inputs import Preprocessor, part
    from kerascov._src.cli.threats import prepare, threat_named
    from kerascov._src.io.models import load_model
    from kerascov._src.problem.checks import is_black_box

    preprocessor = Preprocessor(model, reading, seed, task=judging)
    preprocessor.ordered_by = reference
    name = name or preprocessor.records.threat or norm
    changing.check_used([name], eps)
    prepare([name], preprocessor)
    of_records = name in ("table", "text")
    if out.suffix.lower() == ("" if of_records else ".csv"):
        raise InputError(
            f"Findings under {name} go in an .npz file or {'a .csv file' if of_records else 'a folder'}, not in {out}."
        )
    if reference and name != "table":
        raise InputError(f"--reference is for --threat table, but this run is for {name}.")
    method = method or ("noise" if of_records or is_black_box(preprocessor.model) else "fol")
    found = preprocessor.read(data, sampled=True, rounded=not out.suffix)
    rows = np.sort(np.random.default_rng(seed).permutation(len(found.x))[:seeds])
    generator = None if aeg is None else companions.generator(aeg, preprocessor, reading, found.x.shape[1:])
    own_limits = eps is None and method in ("deephunter", "cagfuzz", "deepxplore")
    if of_records:
        typical = preprocessor.reference(data, reference) if reference else found.x
        allowed = threat_named(name, preprocessor, changing, typical, eps)
        if name == "table" and not reference:
            preprocessor.records.check(found.x, data, allowed.categories)
    else:
        allowed = None if own_limits and not threat else preprocessor.threat(eps, name, exact=not out.suffix)
    fuzzer: Any
    if generator is not None:
        judge = companions.feature_filter(filter, filter_layer, ends, preprocessor, found, seed) if filter else None
        fuzzer = fuzzing.CAGFuzz(generator, allowed, filter=judge, steer=steer)
        fuzzer.space = preprocessor.space  # the generator may count the same arrays in other pixel units
    else:
        rivals = [load_model(path) for path in other or ()]
        for path, rival in zip(other or (), rivals, strict=True):
            companions.check_same_scale(path, rival, preprocessor, found)
        others = [rivals] if rivals else []
        names = {"fol": "FOLFuzz", "noise": "RandomNoise"} | {one.lower(): one for one in fuzzing.__all__}
        limits: dict[str, Any] = {"threat": allowed} if allowed else {"space": preprocessor.space}
        if method == "deephunter" and preprocessor.gives_masks:  # the others move pixels
            limits["transforms"] = "contrast", "brightness", "blur", "noise"
        fuzzer = getattr(fuzzing, names[method])(*others, **limits)
    start = part(found, rows)
    cases = fuzzer(
        preprocessor.model, start.x, start.y, budget=budget, time_limit=time_limit or None, seed=seed, ray=ray
    )
    pool = cases.pool and dataclasses.replace(cases.pool, seed_index=rows[cases.pool.seed_index])
    cases = dataclasses.replace(cases, seed_index=rows[cases.seed_index], pool=pool)
    if not out.suffix:
        out = findings.save_images(cases, out, preprocessor, found)
    elif (out := paths.destination(out, cases.stop_reason)).suffix.lower() == ".npz":
        cases.save(out)
    else:
        findings.save_records(cases, out, preprocessor, found)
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
