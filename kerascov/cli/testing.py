"""The commands that look for failures: audit, fuzz and select."""

import math
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from kerascov.cli import console
from kerascov.cli.options import AsJson, DataOptions, DataPath, Eps, ModelFile, Norm, Ray, Seed, TimeLimit
from kerascov.core.errors import InputError

Reference = Annotated[Path | None, typer.Option(help="Training data. By default DATA's training part, if it has one.")]


def audit(
    model: ModelFile,
    data: DataPath,
    reading: DataOptions,
    eps: Eps = None,
    norm: Norm = "linf",
    out: Annotated[
        list[Path] | None,
        typer.Option(help="An .html, .json or .csv file; may be repeated.", show_default="report.html"),
    ] = None,
    min_robust_accuracy: Annotated[
        float | None, typer.Option(min=0, max=1, help="Exit with 1 below this share.")
    ] = None,
    compare: Annotated[Path | None, typer.Option(help="An earlier audit's .json, to show beside this one.")] = None,
    reference: Reference = None,
    time_limit: Annotated[float, typer.Option(min=0, help="Seconds, once the data is read. 0 is no limit.")] = 120,
    plan: Annotated[
        str, typer.Option(help="Fixed sizes, such as effort=4 or attacked=1000, with commas.", show_default=False)
    ] = "",
    ray: Ray = None,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Attack, measure and fuzz a model, print the verdict, and write a report."""
    outputs = out or [Path("report.html")]
    for path in outputs:
        console.check_output(path, (".html", ".json", ".csv"), model, data, reference, compare, reading.labels)
    sizes = _plan(plan)
    console.load_backend_quietly()
    from kerascov import report
    from kerascov.cli.preparing import Bench

    before = compare and report.Audit.load(compare)
    bench = Bench(model, reading, seed)
    found = bench.read(data, sampled=True)
    if found.y is None and min_robust_accuracy is not None:
        raise InputError(
            f"{data} has no labels, so even a constant model would pass the gate. Give them with --labels."
        )
    threat, known = bench.threat(eps, norm), _reference(bench, data, reference)
    for path in outputs:
        console.check_output(path, [path.suffix.lower()], *found.files)
    result = report.audit(
        bench.model,
        found.x,
        found.y,
        threat,
        reference=known,
        time_limit=time_limit or None,
        plan=sizes,
        class_names=bench.class_names,
        input_names=found.names,
        name=model.name,
        seed=seed,
        ray=ray,
        verbose=True,
    )
    fixed = ",".join(f"{part}={size}" for part, size in result.plan.items())
    result._record["settings"]["command"] = shlex.join(["kerascov", *sys.argv[1:], "--time-limit=0", f"--plan={fixed}"])
    result._record["warnings"][:0] = bench.doubts
    if before:
        warned, result = result.warnings, before.compare(result)
        for message in result.warnings[len(warned) :]:
            console.note(f"Warning: {message}")
    for path in outputs:
        result.save(path)
    passed = None if min_robust_accuracy is None else result.robust_accuracy >= min_robust_accuracy
    attacks = "".join(
        f"\n  {s['attack']} broke {s['broken']:,} of {s['attacked']:,}"
        for s in result.to_dict()["robustness"]["stages"]
    )
    text = f"{result!r}\nAttacks:{attacks or ' none'}\nWrote {', '.join(map(str, outputs))}."
    console.finish(as_json, {**result.to_dict(), "passed": passed}, text)
    if passed is False:
        console.note(
            "Gate failed: the attacks decided no input, so robust accuracy is unknown."
            if math.isnan(result.robust_accuracy)
            else f"Gate failed: robust accuracy is {result.robust_accuracy:.1%}, below {min_robust_accuracy:.1%}."
        )
        raise typer.Exit(console.FAILED_GATE)


def _plan(text: str) -> dict[str, int]:
    try:
        return {part.strip(): int(size) for part, size in (item.split("=") for item in text.split(",") if item)}
    except ValueError:
        raise InputError(f"--plan has the form attacked=1000,effort=4; got {text!r}.") from None


def _reference(bench: Any, data: Path, reference: Path | None) -> Any:
    from kerascov.cli.preparing import TRAIN_FIRST

    found = bench.read(
        reference or data, TRAIN_FIRST if reference else ("train",), sampled=True, extra=True, inputs_only=True
    )
    return found and found.x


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
    filter: Annotated[Path | None, typer.Option(help="For cagfuzz: another classifier, in place of VGG-19.")] = None,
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
    console.load_backend_quietly()
    import dataclasses

    import numpy as np

    from kerascov import fuzzing, generative
    from kerascov.cli.preparing import Bench, part
    from kerascov.io import load_model

    bench = Bench(model, reading, seed)
    found = bench.read(data, sampled=True, rounded=not out.suffix)
    rows = np.sort(np.random.default_rng(seed).permutation(len(found.x))[:seeds])
    own_limits = eps is None and method in ("deephunter", "cagfuzz", "deepxplore")
    threat = None if own_limits else bench.threat(eps, norm, exact=not out.suffix)
    fuzzer: Any
    if aeg:
        judge = filter and generative.DeepFeatureFilter(load_model(filter))
        if judge and found.y is not None:
            judge.calibrate(found.x[:1000], found.y[:1000], 0.01)
        fuzzer = fuzzing.CAGFuzz(load_model(aeg), threat, filter=judge or None)
    else:
        others = [[load_model(path) for path in other]] if other else []
        names = {"fol": "FOLFuzz", "noise": "RandomNoise"} | {name.lower(): name for name in fuzzing.__all__}
        fuzzer = getattr(fuzzing, names[method])(*others, **({"threat": threat} if threat else {"space": bench.space}))
    start = part(found, rows)
    cases = fuzzer(bench.model, start.x, start.y, budget=budget, time_limit=time_limit or None, seed=seed, ray=ray)
    pool = cases.pool and dataclasses.replace(cases.pool, seed_index=rows[cases.pool.seed_index])
    cases = dataclasses.replace(cases, seed_index=rows[cases.seed_index], pool=pool)
    if out.suffix:
        cases.save(out)
    else:
        _save_images(cases, out, bench, found)
    figures = {
        "cases": len(cases),
        "tried": cases.tried,
        "seeds": cases.seeds,
        "stop_reason": cases.stop_reason,
        "out": out,
    }
    text = (
        f"{type(fuzzer).__name__} tried {cases.tried:,} candidates, and found {len(cases):,} failures around "
        f"{cases.seeds['failing']:,} of {cases.seeds['fuzzed']:,} seeds. Wrote {out}."
    )
    console.finish(as_json, figures, text)


def _save_images(cases: Any, folder: Path, bench: Any, found: Any) -> None:
    import pandas as pd

    from kerascov.core.storage import save_table

    folder.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.absolute().parent) as scratch:
        index = cases.to_png(Path(scratch, "draft"))
        names = {"seed": bench.described(found, cases.seed_index), "label": [bench.class_name(y) for y in cases.y]}
        save_table(index, pd.read_csv(index).to_dict("list") | names)
        index.parent.replace(folder)


def select(
    model: ModelFile,
    data: Annotated[
        Path, typer.Argument(metavar="POOL", help="Findings of fuzz, or data in any form.", show_default=False)
    ],
    reading: DataOptions,
    n: Annotated[int, typer.Option("-n", "--count", min=1, help="How many to choose.")] = 100,
    by: Annotated[
        Literal["deep_gini", "fol", "zol", "entropy", "margin", "dsa", "lsa", "mdsa"], typer.Option(help="The score.")
    ] = "deep_gini",
    strategy: Annotated[
        Literal["top", "be_st", "km_st", "random"] | None, typer.Option(help="By default be_st for fol, else top.")
    ] = None,
    eps: Eps = None,
    norm: Norm = "linf",
    reference: Reference = None,
    out: Annotated[Path, typer.Option(help="A .csv list, or an .npz of the inputs as the model takes them.")] = Path(
        "selected.csv"
    ),
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Choose the inputs most worth labelling or retraining on."""
    console.check_output(out, (".csv", ".npz"), model, data, reference, reading.labels)
    console.load_backend_quietly()
    import numpy as np

    from kerascov import selection
    from kerascov.cli.preparing import Bench, Data, findings_in
    from kerascov.core import storage

    bench, cases = Bench(model, reading, seed), findings_in(data)
    pool: Any
    if cases is None:
        found = bench.read(data)
        console.check_output(out, (".csv", ".npz"), *found.files)
        pool, threat = (found.x, found.y), bench.threat(eps, norm) if by == "fol" else None
    else:
        found, pool = Data(cases.x, cases.y, None, []), cases
        threat = bench.threat_of(cases, eps, norm) if by == "fol" else None
    known = _reference(bench, data, reference) if by.endswith("sa") and (reference or cases is None) else None
    chosen = selection.select(bench.model, pool, n, by, strategy, threat, reference=known, seed=seed)
    columns = {"input": bench.described(found, chosen.indices), by: chosen.scores.tolist()}
    if chosen.y is not None:
        columns["label"] = [bench.class_name(y) for y in chosen.y]
    if out.suffix.lower() == ".csv":
        storage.save_table(out, columns)
    else:
        arrays = {
            name: part for name in ("x", "y", "x0", "scores", "indices") if (part := getattr(chosen, name)) is not None
        }
        with storage.atomic(out) as draft, draft.open("wb") as file:
            np.savez_compressed(file, **arrays)
    text = f"Chose {len(chosen):,} of {chosen.pool_size:,} by {by} ({chosen.strategy}). Wrote {out}."
    columns[by] = [score if np.isfinite(score) else None for score in columns[by]]
    console.finish(as_json, {"pool": chosen.pool_size, "strategy": chosen.strategy, "out": out, **columns}, text)
