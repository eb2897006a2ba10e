"""`kerascov demo`."""

from pathlib import Path
from typing import Annotated

import typer

from kerascov._src.cli import console, paths
from kerascov._src.cli.options import AsJson, Seed


def demo(
    out: Annotated[Path, typer.Option(help="A folder for the model and report."), paths.Output()] = Path("demo-output"),
    quick: Annotated[bool, typer.Option("--quick", help="Check the installation on a tenth of the data.")] = False,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Train a LeNet on the packaged Fashion-MNIST sample, break it, repair it and prove the repair. Offline."""
    for path in (out / "hardened.keras", out / "report.html"):
        paths.writes(path, [path.suffix])
    console.load_backend_quietly()
    from kerascov._src.cli.demo_loop import run

    figures = run(out, seed, 0.1 if quick else 1.0, to_stderr=as_json)
    console.finish(
        as_json, figures, f"Wrote {figures['model']} and {figures['report']} after {figures['seconds']:.0f} s."
    )
