"""`kerascov train-aeg`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from kerascov._src.cli import console, paths
from kerascov._src.cli.options import AsJson, DataOptions, DataPath, Seed, numbers
from kerascov._src.core.errors import InputError


def train_aeg(
    data: DataPath,
    reading: DataOptions,
    out: Annotated[
        Path, typer.Option(help="Where to save the generator, after each epoch."), paths.Output(".keras")
    ] = Path("aeg.keras"),
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the data.")] = 3,
    size: Annotated[Literal["small", "paper"], typer.Option(help="Of the networks.")] = "small",
    domains: Annotated[
        Literal["halves", "class_pairs"], typer.Option(help="What to translate between. Class pairs need labels.")
    ] = "halves",
    shape: Annotated[
        str | None, typer.Option(help="HEIGHT,WIDTH,CHANNELS of the model's input, for image files.")
    ] = None,
    grids: Annotated[Path | None, typer.Option(help="A folder for each epoch's samples."), paths.Output()] = None,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Train CAGFuzz's CycleGAN generator on images."""
    for epoch in range(epochs) if grids else ():
        paths.writes(Path(f"{grids}/epoch_{epoch + 1:03d}.png"), [".png"])
    sides = shape and tuple(numbers("--shape", shape))
    if sides and (len(sides) != 3 or not all(side >= 1 and side % 1 == 0 for side in sides)):
        raise InputError(f"--shape has the form 32,32,3; got {shape!r}.")
    console.load_backend_quietly()
    import keras

    from kerascov import generative
    from kerascov._src.cli.inputs import TRAIN_FIRST, Preprocessor
    from kerascov._src.core.context import RunContext
    from kerascov._src.core.storage import atomic

    preprocessor = Preprocessor(None, reading, seed, tuple(map(int, sides)) if sides else None)
    found = preprocessor.read(data, TRAIN_FIRST)
    x, y = found.x, found.y if domains == "class_pairs" else None
    keras.utils.set_random_seed(seed)
    aeg = generative.AEG((*x.shape[1:], 1)[:3], size, domains=domains, space=preprocessor.space, seed=seed)
    x = x.reshape(-1, *aeg.image_shape)
    aeg.compile()

    unfinished = paths.destination(out, "interrupted")
    saved: list[Path] = []

    def save(epoch: int, logs: object) -> None:
        saved.append(paths.destination(out if epoch + 1 == epochs else unfinished))
        with atomic(saved[-1]) as draft:
            aeg.save(draft)
        paths.wrote(saved[-1])

    with RunContext(verbose=True).progress("Epochs", epochs) as advance:
        steps: Any = keras.callbacks.LambdaCallback(
            on_epoch_end=save, on_train_batch_end=lambda batch, logs: advance(1 / steps.params["steps"])
        )
        callbacks = [steps, *([generative.SampleGrid(x, grids, labels=y)] if grids else [])]
        history = aeg.fit(x, y, epochs=epochs, callbacks=callbacks, verbose=0).history
    out = saved[-1]
    for path in set(saved) - {out}:
        if paths.destination(path) == path:  # it is still ours
            path.unlink(missing_ok=True)
    text = f"The cycle loss went from {history['cycle'][0]:.3g} to {history['cycle'][-1]:.3g}. Wrote {out}."
    console.finish(as_json, {"out": out, "history": history}, text)
