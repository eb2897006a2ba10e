"""The `kerascov` command: arguments in, messages out."""

import os
from pathlib import Path
from typing import Annotated

import typer

from kerascov.core.errors import InputError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def _kerascov() -> None:
    """Find where a Keras model breaks, repair it, and prove the repair with a fresh attack."""


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="The folder to save the hardened model in.")] = Path("demo-output"),
    seed: Annotated[int, typer.Option(min=0, help="Seeds everything random.")] = 0,
    quick: Annotated[bool, typer.Option(help="Check the installation on a tenth of the data.")] = False,
) -> None:
    """Train, fuzz, select, harden and verify a LeNet on the packaged Fashion-MNIST sample. Offline."""
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot use {out} as the output folder: {error.strerror}. Name another with --out."
        ) from error
    from kerascov.cli.quiet import load_backend_quietly

    load_backend_quietly()
    from kerascov.cli.main_job import run

    run(out / "hardened.keras", seed, 0.1 if quick else 1.0)


def main() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        app()
    except InputError as error:
        typer.echo(f"Error: {error}", err=True)
        raise SystemExit(2) from None
