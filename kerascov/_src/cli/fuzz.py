"""`kerascov fuzz`, with the networks that it uses beside the tested model, and `kerascov train-aeg`."""

import contextlib
import dataclasses
import math
import shlex
import tempfile
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

import kerascov as kc
from kerascov._src import cli
from kerascov._src.cli import options, output
from kerascov._src.cli.options import option
from kerascov._src.core.errors import InputError
from kerascov._src.core.storage import atomic, publish, save_table, unmarked

_SHARE, _FEWEST_PAIRS, _CALIBRATION_INPUTS = 0.01, 100, 1000


def fuzz(
    model: options.ModelFile,
    data: options.DataPath,
    reading: options.DataOptions,
    judging: options.TaskOptions,
    changing: options.RecordOptions,
    method: Annotated[
        Literal["fol", "dlfuzz", "adapt", "deephunter", "cagfuzz", "deepxplore", "noise"] | None,
        option("The fuzzer to run.", default="fol; noise for a table, text or a black box"),
    ] = None,
    threat: Annotated[
        Literal["linf", "l2", "table", "text"] | None,
        option("What may change.", default="table or text if the model takes those, else that of --norm"),
    ] = None,
    eps: options.Eps = None,
    norm: options.Norm = "linf",
    budget: Annotated[int, option("How many candidates to try.", min=1)] = 10_000,
    seeds: Annotated[int, option("How many random inputs to start from.", min=1)] = 500,
    out: Annotated[
        Path,
        option("An .npz file, a new folder for PNG files, or a .csv file for records or texts."),
        output.Output(".npz", ".csv", ""),
    ] = Path("findings.npz"),
    reference: Annotated[
        Path | None, option("For table: the data whose ranges and categories hold.", default="DATA")
    ] = None,
    aeg: Annotated[Path | None, option("For cagfuzz: a generator from train-aeg.")] = None,
    filter: Annotated[
        str | None, option("For cagfuzz, in place of VGG-19: a model file, or a KerasHub backbone's name.")
    ] = None,
    filter_range: Annotated[
        str | None, option("The filter's values for black and white, such as 0,255. By default found out.")
    ] = None,
    filter_layer: Annotated[str | None, option("The layer of the filter whose features are read.")] = None,
    steer: Annotated[bool, option("For cagfuzz: search the generator by the gradient.", flags="--steer")] = False,
    other: Annotated[list[Path] | None, option("For deepxplore: another model; may be repeated.")] = None,
    time_limit: options.TimeLimit = None,
    ray: options.Ray = None,
    seed: options.Seed = 0,
) -> None:
    """Search around the data for many distinct inputs that the model gets wrong."""
    from kerascov._src.problem.checks import is_black_box

    if out.is_dir() and any(out.iterdir()):
        raise InputError(f"The folder {out} is not empty. Name a new one.")
    for needs, flag, given in (("cagfuzz", "--aeg", aeg), ("deepxplore", "--other", other)):
        if (method == needs) != bool(given):
            raise InputError(f"--method {needs} and {flag} go together.")
    if (steer or filter) and not aeg:
        raise InputError("--steer and --filter are for --method cagfuzz, which also needs --aeg.")
    if (filter_range or filter_layer) and not filter:
        raise InputError("--filter-range and --filter-layer describe a --filter. Give one, or leave them out.")
    ends = options.numbers("--filter-range", filter_range) if filter_range else None
    if ends is not None and (len(ends) != 2 or not 0 < ends[1] - ends[0] < math.inf):
        raise InputError(f"--filter-range is LOW,HIGH, such as 0,255; got {filter_range!r}.")
    subject = cli.subject.open_model(model, reading, judging)
    name = changing.only_threat(threat, eps, subject.records.threat or norm)
    cli.threats.check_apply([name], subject)
    of_records = name in ("table", "text")
    if out.suffix.lower() == ("" if of_records else ".csv"):
        raise InputError(
            f"Findings under {name} go in an .npz file or {'a .csv file' if of_records else 'a folder'}, not in {out}."
        )
    if reference and name != "table":
        raise InputError(f"--reference is for --threat table, but this run is for {name}.")
    method = method or ("noise" if of_records or is_black_box(subject.judged) else "fol")
    second = (reference, cli.inputs.TRAIN_FIRST) if reference else None
    inputs = cli.inputs.open_inputs(subject, data, reference=second, under=[name], rounded=not out.suffix)
    if aeg is not None:
        generator, inputs = _generator(aeg, inputs)
    allowed = None
    if of_records:
        allowed = cli.threats.threat_named(name, inputs, changing, eps)
        if name == "table" and not reference:
            subject.records.check(inputs.data.x, data, allowed.categories)
    elif threat or eps or method not in ("deephunter", "cagfuzz", "deepxplore"):  # which have limits of their own
        allowed = cli.threats.within_norm(inputs, eps, name, exact=not out.suffix)
    if aeg is None:
        fuzzer = _fuzzer(method, allowed, other or [], inputs)
    else:
        judge = _feature_filter(filter, filter_layer, ends, inputs, seed) if filter else None
        fuzzer = kc.fuzzing.CAGFuzz(generator, allowed, filter=judge, steer=steer)
        fuzzer.space = inputs.space  # the generator may count the same arrays in other pixel units
    start = inputs.data.sample(seeds, seed)
    cases = fuzzer(subject.judged, start.x, start.y, budget=budget, time_limit=time_limit or None, seed=seed, ray=ray)
    pool = cases.pool and dataclasses.replace(cases.pool, seed_index=start.rows[cases.pool.seed_index])
    cases = dataclasses.replace(cases, seed_index=start.rows[cases.seed_index], pool=pool)
    if not out.suffix:
        out = _save_images(cases, out, inputs)
    elif (out := output.destination(out, cases.stop_reason)).suffix.lower() == ".npz":
        cases.save(out)
    else:
        _save_records(cases, out, inputs)
    figures = {"cases": len(cases), **output.picked(cases, "tried", "seeds", "stop_reason"), "out": out}
    if aeg is not None:
        figures["filter_threshold"] = fuzzer.filter.threshold
    text = (
        f"{type(fuzzer).__name__} tried {cases.tried:,} candidates, and found {len(cases):,} failures around "
        f"{cases.seeds['failing']:,} of {cases.seeds['fuzzed']:,} seeds. Wrote {out}."
    )
    output.finish(figures, text, cases.stop_reason)


def _fuzzer(method: str, threat: Any, others: list[Path], inputs: "cli.inputs.Inputs") -> Any:
    keywords: dict[str, Any] = {"threat": threat} if threat else {"space": inputs.space}
    if method == "deepxplore":
        rivals = [kc.load_model(path) for path in others]
        for path, rival in zip(others, rivals, strict=True):
            cli.inputs.check_same_scale(path, rival, inputs)
        return kc.fuzzing.DeepXplore(rivals, **keywords)
    if method == "deephunter" and inputs.gives_masks:  # the others move pixels
        keywords["transforms"] = "contrast", "brightness", "blur", "noise"
    names = {"fol": "FOLFuzz", "noise": "RandomNoise"} | {one.lower(): one for one in kc.fuzzing.__all__}
    return getattr(kc.fuzzing, names[method])(**keywords)


def _generator(path: Path, inputs: "cli.inputs.Inputs") -> tuple[Any, "cli.inputs.Inputs"]:
    """The AEG in a file, if its images are in the model's units, and the inputs within its bounds."""
    from kerascov._src.problem.threats.space import array_bounds

    def units(space: Any) -> str:
        low, high = array_bounds(space, shape)
        return f"{'BGR values' if space.channel_order == 'bgr' else 'values'} from {low.min():.4g} to {high.max():.4g}"

    aeg, shape, space = kc.load_model(path), inputs.shape, inputs.space
    if not isinstance(aeg, kc.generative.AEG):
        raise InputError(f"{path} is no generator. --aeg takes a file that kerascov train-aeg wrote.")
    if (*shape, 1)[:3] != (*aeg.image_shape, 1)[:3]:
        raise InputError(
            f"The generator {path} makes images of shape {aeg.image_shape}, but the model gets {shape}. Train one on "
            "images of that shape with kerascov train-aeg, whose --shape resizes files. Channels must come last."
        )
    ours, its = (np.array(array_bounds(one, aeg.image_shape)) for one in (space, aeg.space))
    same_order = space.channel_order == aeg.space.channel_order or aeg.image_shape[-1] == 1
    if same_order and inputs.open_bounds:
        # Such bounds are only the extremes of the part that was read, and the generator saw another part.
        margins = np.array([ours[0] - its[0], its[1] - ours[1]])
        if (margins >= -1e-5).all() and (margins <= (ours[1] - ours[0]) / 4).all():
            return aeg, dataclasses.replace(inputs, space=aeg.space)
    if same_order and np.allclose(ours, its, atol=1e-5):
        return aeg, inputs
    flags = cli.evidence.flags_of(inputs.recipe) if inputs.recipe else ""
    if bounds := inputs.subject.options.bounds:
        flags += f" --bounds={shlex.quote(bounds)}"
    raise InputError(
        f"The generator {path} was trained on {units(aeg.space)}, but the model gets {units(space)}. "
        "If the model does take the generator's units, give fuzz the --scale, --mean, --std, --bounds and --bgr that "
        f"train-aeg had. Otherwise train another with: kerascov train-aeg DATA {flags}"
    )


def _feature_filter(
    name: str, layer: str | None, ends: list[float] | None, inputs: "cli.inputs.Inputs", seed: int
) -> Any:
    """From a file or a backbone's name, calibrated on the data. `ends` are its values for black and for white."""
    from kerascov._src.problem.problem import Problem
    from kerascov._src.serve.layers.guarded import Guarded

    is_file = Path(name).exists() or Path(name).suffix in (".keras", ".h5")
    extractor: Any = kc.load_model(name) if is_file else name
    extractor = extractor.model if isinstance(extractor, Guarded) else extractor
    sample, space = inputs.data.sample(_CALIBRATION_INPUTS, seed), inputs.space
    x, y = sample.x, sample.y
    y = Problem(inputs.subject.judged, x).predict(x) if y is None else y
    try:
        own = kc.InputSpace((ends[0], ends[1])) if ends else _filter_space(extractor, inputs) if is_file else None
        judge = kc.generative.DeepFeatureFilter(extractor, layer, extractor_space=own)
        counts = np.unique(y, return_counts=True)[1]
        if (len(y) ** 2 - np.sum(counts**2)) // 2 < _FEWEST_PAIRS:
            raise InputError(
                f"It cannot be calibrated on under {_FEWEST_PAIRS} pairs of images from different classes, and might "
                "pass anything. Give more images, of several classes."
            )
        judge.calibrate(x, y, _SHARE, space=space)
    except InputError as error:
        raise InputError(f"--filter {name}: {error}") from error
    source = "the model's predictions" if sample.y is None else "the labels"
    output.note(
        f"The filter's threshold is {judge.threshold:.4f}, which passes {_SHARE:.0%} of the pairs of images whose "
        f"classes differ by {source}."
    )
    return judge


def _filter_space(extractor: Any, inputs: "cli.inputs.Inputs") -> Any:
    """What it carries, or what the evidence shows, as for the tested model."""
    from kerascov._src.problem.recipe import declared

    def prepared(x: np.ndarray, space: Any) -> np.ndarray:
        return kc.generative.DeepFeatureFilter(extractor, extractor_space=space).extractor_inputs(x, inputs.space)

    left = [one for one in [declared(extractor).recipe] if one and one.white]
    if not left:
        with contextlib.suppress(cli.evidence.Question):
            left = cli.evidence.scalings(cli.inputs.trial_of(extractor, inputs, prepared), cli.evidence.RAW)[0]
    if len(left) != 1:
        raise InputError(
            "Cannot tell how it takes its images. State its values for black and white with --filter-range, such as "
            "0,1 or 0,255. If it takes a mean for each channel, save it behind a Normalization layer."
        )
    output.note(f"The filter gets the images as with {cli.evidence.flags_of(left[0])}.")
    return cli.sources.space_of(left[0], inputs.subject)


def _save_images(cases: Any, folder: Path, inputs: "cli.inputs.Inputs") -> Path:
    """Returns the folder that holds them, which is another if this one was filled meanwhile."""
    import pandas as pd

    place = folder.resolve()
    place.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=place.parent) as scratch:
        index = cases.to_png(Path(scratch, "draft"))
        names = {"seed": inputs.data.part(cases.seed_index).names, **inputs.label_columns(cases.y)}
        listed = pd.read_csv(index, converters={"changes": unmarked})
        if cases.y.size != len(cases):  # a mask or a row of labels is no cell
            listed = listed.drop(columns=["y", "predicted"])
        save_table(index, listed.to_dict("list") | names)
        published = publish(index.parent, place)
    return folder if published == place else published


def _save_records(cases: Any, path: Path, inputs: "cli.inputs.Inputs") -> None:
    """The inputs come first and under their own names, so that the file serves as data again."""
    columns: dict[str, Any]
    if hasattr(cases.x, "items"):
        columns = {name: _cells(np.ravel(values)) for name, values in cases.x.items()}
    else:
        columns = {"text": np.ravel(cases.x).tolist()}
    about = {
        **inputs.label_columns(cases.y),
        **inputs.label_columns(cases.predicted, "predicted"),
        "seed": inputs.data.part(cases.seed_index).names,
        "changes": cases.changes,
    }
    for name, cells in about.items():
        columns[f"{name} (kerascov)" if name in columns else name] = cells
    save_table(path, columns)


def _cells(values: np.ndarray) -> list[Any]:
    """A float32 is written as the shortest decimal that gives it back."""
    return (values.astype(str).astype(float) if values.dtype == np.float32 else values).tolist()


def train_aeg(
    data: options.DataPath,
    reading: options.DataOptions,
    out: Annotated[Path, option("Where to save the generator, after each epoch."), output.Output(".keras")] = Path(
        "aeg.keras"
    ),
    epochs: Annotated[int, option("Passes over the data.", min=1)] = 3,
    size: Annotated[Literal["small", "paper"], option("The size of the networks.")] = "small",
    domains: Annotated[
        Literal["halves", "class_pairs"], option("What to translate between. Class pairs need labels.")
    ] = "halves",
    shape: Annotated[str | None, option("HEIGHT,WIDTH,CHANNELS of the model's input, for image files.")] = None,
    grids: Annotated[Path | None, option("A folder for each epoch's samples."), output.Output()] = None,
    seed: options.Seed = 0,
) -> None:
    """Train CAGFuzz's CycleGAN generator on images."""
    import keras

    from kerascov._src.core.context import RunContext

    for epoch in range(epochs) if grids else ():
        output.writes(Path(f"{grids}/epoch_{epoch + 1:03d}.png"), [".png"])
    sides = shape and tuple(options.numbers("--shape", shape))
    if sides and (len(sides) != 3 or not all(side >= 1 and side % 1 == 0 for side in sides)):
        raise InputError(f"--shape has the form 32,32,3; got {shape!r}.")
    subject = cli.subject.Subject(reading, tuple(map(int, sides)) if sides else None)
    inputs = cli.inputs.open_inputs(subject, data, cli.inputs.TRAIN_FIRST)
    x, y = inputs.data.x, inputs.data.y if domains == "class_pairs" else None
    keras.utils.set_random_seed(seed)
    aeg = kc.generative.AEG((*x.shape[1:], 1)[:3], size, domains=domains, space=inputs.space, seed=seed)
    x = x.reshape(-1, *aeg.image_shape)
    aeg.compile()

    unfinished = output.destination(out, "interrupted")
    saved: list[Path] = []

    def save(epoch: int, logs: object) -> None:
        saved.append(output.destination(out if epoch + 1 == epochs else unfinished))
        with atomic(saved[-1]) as draft:
            aeg.save(draft)
        output.wrote(saved[-1])

    with RunContext(verbose=True).progress("Epochs", epochs) as advance:
        steps: Any = keras.callbacks.LambdaCallback(
            on_epoch_end=save, on_train_batch_end=lambda batch, logs: advance(1 / steps.params["steps"])
        )
        callbacks = [steps, *([kc.generative.SampleGrid(x, grids, labels=y)] if grids else [])]
        history = aeg.fit(x, y, epochs=epochs, callbacks=callbacks, verbose=0).history
    out = saved[-1]
    for path in set(saved) - {out}:
        if output.destination(path) == path:  # it is still ours
            path.unlink(missing_ok=True)
    text = f"The cycle loss went from {history['cycle'][0]:.3g} to {history['cycle'][-1]:.3g}. Wrote {out}."
    output.finish({"out": out, "history": history}, text)
