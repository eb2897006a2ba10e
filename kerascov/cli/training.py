"""The commands that train: harden, train-aeg and demo."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from kerascov.cli import console
from kerascov.cli.options import AsJson, DataOptions, DataPath, Eps, ModelFile, Norm, Seed, TimeLimit, numbers
from kerascov.core.errors import InputError

_VALIDATION = 1000


def harden(
    model: ModelFile,
    data: DataPath,
    reading: DataOptions,
    eps: Eps = None,
    norm: Norm = "linf",
    out: Annotated[Path, typer.Option(help="Where to save the hardened copy.")] = Path("hardened.keras"),
    validation: Annotated[
        Path | None, typer.Option(help="By default a tenth of DATA is held out, 1,000 at most.")
    ] = None,
    target: Annotated[float | None, typer.Option(min=0, max=1, help="Stop at this robust accuracy.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Of generating, selecting and retraining.")] = 4,
    updates: Annotated[int | None, typer.Option(min=1, help="Batches of 50 per round.")] = None,
    max_clean_drop: Annotated[float, typer.Option(min=0, max=1, help="The clean accuracy that may be lost.")] = 0.15,
    checkpoint: Annotated[Path | None, typer.Option(help="An .npz written each round, to resume from.")] = None,
    time_limit: TimeLimit = None,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Retrain a copy of the model against fresh attacks. Of split DATA, only the training part is used."""
    for path, suffix in ((out, ".keras"), (checkpoint, ".npz")):
        if path is not None:
            console.check_output(path, [suffix], model, data, validation, reading.labels)
    console.load_backend_quietly()
    import numpy as np

    from kerascov import training
    from kerascov.cli.preparing import TEST_FIRST, TRAIN_FIRST, Bench, part
    from kerascov.core.storage import atomic

    bench = Bench(model, reading, seed)
    train = bench.labelled(data, TRAIN_FIRST)
    if validation is None:
        rows = np.random.default_rng(seed).permutation(len(train.x))
        held_out, train = (part(train, some) for some in np.split(rows, [np.clip(len(rows) // 10, 1, _VALIDATION)]))
    else:
        held_out = bench.labelled(validation, TEST_FIRST, extra=True)
    done = training.harden(
        bench.model,
        (train.x, train.y),
        (held_out.x, held_out.y),
        bench.threat(eps, norm),
        target,
        rounds=rounds,
        updates=updates,
        max_clean_drop=max_clean_drop,
        time_limit=time_limit or None,
        checkpoint=checkpoint,
        seed=seed,
    )
    with atomic(out) as draft:
        done.model.save(draft)
    history = [
        {name: getattr(one, name) for name in ("round", "clean_accuracy", "robust_accuracy")} for one in done.history
    ]
    lines = [
        f"Round {one.round}: clean {one.clean_accuracy:.1%}, robust {one.robust_accuracy:.1%}" for one in done.history
    ]
    kept = f"round {done.best_round}" if done.best_round else "the model as it was, since no round was better"
    lines.append(f"Stopped ({done.stop_reason}), and saved {kept} to {out}.")
    lines.append(f"These figures, on {len(held_out.x):,} inputs, chose the model. Verify it with kerascov audit.")
    figures = {"out": out, "best_round": done.best_round, "stop_reason": done.stop_reason, "history": history}
    console.finish(as_json, {**figures, "warnings": [*bench.doubts, *done.warnings]}, "\n".join(lines))


def train_aeg(
    data: DataPath,
    reading: DataOptions,
    out: Annotated[Path, typer.Option(help="Where to save the generator, after each epoch.")] = Path("aeg.keras"),
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the data.")] = 3,
    size: Annotated[Literal["small", "paper"], typer.Option(help="Of the networks.")] = "small",
    shape: Annotated[
        str | None, typer.Option(help="HEIGHT,WIDTH,CHANNELS of the model's input, for image files.")
    ] = None,
    grids: Annotated[Path | None, typer.Option(help="A folder for a picture of samples after each epoch.")] = None,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Train CAGFuzz's CycleGAN generator on images."""
    console.check_output(out, [".keras"], data)
    if grids is not None:
        console.check_output(grids, [""], data)
    sides = shape and tuple(numbers("--shape", shape))
    if sides and (len(sides) != 3 or not all(side >= 1 and side % 1 == 0 for side in sides)):
        raise InputError(f"--shape has the form 32,32,3; got {shape!r}.")
    console.load_backend_quietly()
    import keras

    from kerascov import generative
    from kerascov.cli.preparing import TRAIN_FIRST, Bench
    from kerascov.core.progress import progress
    from kerascov.core.storage import atomic

    bench = Bench(None, reading, seed, tuple(map(int, sides)) if sides else None)
    x = bench.read(data, TRAIN_FIRST).x
    keras.utils.set_random_seed(seed)
    aeg = generative.AEG((*x.shape[1:], 1) if x.ndim == 3 else x.shape[1:], size, space=bench.space, seed=seed)
    x = x.reshape(-1, *aeg.image_shape)
    aeg.compile()

    def save(epoch: int, logs: object) -> None:
        with atomic(out) as draft:
            aeg.save(draft)

    with progress("Epochs", epochs, True) as advance:
        steps: Any = keras.callbacks.LambdaCallback(
            on_epoch_end=save, on_train_batch_end=lambda batch, logs: advance(1 / steps.params["steps"])
        )
        callbacks = [steps, *([generative.SampleGrid(x[:8], grids)] if grids else [])]
        history = aeg.fit(x, epochs=epochs, callbacks=callbacks, verbose=0).history
    text = f"The cycle loss went from {history['cycle'][0]:.3g} to {history['cycle'][-1]:.3g}. Wrote {out}."
    console.finish(as_json, {"out": out, "history": history}, text)


def demo(
    out: Annotated[Path, typer.Option(help="The folder for the hardened model and the report.")] = Path("demo-output"),
    quick: Annotated[bool, typer.Option("--quick", help="Check the installation on a tenth of the data.")] = False,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Train, fuzz, select, harden and verify a LeNet on the packaged Fashion-MNIST sample. Offline."""
    console.check_output(out / "report.html", [".html"])
    console.load_backend_quietly()
    from kerascov.cli.main_job import run

    figures = run(out, seed, 0.1 if quick else 1.0, to_stderr=as_json)
    console.finish(
        as_json, figures, f"Wrote {figures['model']} and {figures['report']} after {figures['seconds']:.0f} s."
    )
