"""The `kerascov` command: arguments in, messages out."""

import io
import logging
import os
import sys
import warnings
from typing import Annotated, Any

import typer

import kerascov
from kerascov._src.cli import (
    audit,
    certify,
    check_serving,
    compare,
    console,
    demo,
    export,
    fuzz,
    harden,
    select,
    study,
    sweep,
    train_aeg,
)
from kerascov._src.cli.options import with_shared_options
from kerascov._src.core.errors import InputError, KerascovWarning, ServingError, in_command

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit codes: 0 done, 1 a failed gate or check, 2 bad input, 3 any other failure, 130 Ctrl-C.",
)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(kerascov.__version__)
        raise typer.Exit


@app.callback()
def _kerascov(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Find where a Keras model breaks, repair it, and prove the repair with a fresh attack."""


for _command in (
    audit.audit,
    compare.compare,
    certify.certify,
    sweep.sweep,
    fuzz.fuzz,
    select.select,
    harden.harden,
    train_aeg.train_aeg,
    export.export,
    check_serving.check_serving,
    study.study,
    demo.demo,
):
    app.command()(with_shared_options(_command))


def _show_warning(message: Any, category: Any, *_: Any, **__: Any) -> None:
    if category is KerascovWarning:
        console.note(f"Warning: {message}")


@in_command()
def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # not every terminal has "∞"
    debugging = bool(os.environ.get("KERASCOV_DEBUG"))
    if not debugging:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = warnings.showwarning if debugging else _show_warning
            app()
    except Exception as error:
        if debugging:
            raise
        # Python's own exit code for an exception is 1, which would read as a failed gate.
        if isinstance(error, InputError | OSError | ServingError):
            console.note(f"Error: {error}")
        else:
            console.note(f"Error: {type(error).__name__}: {error}\nSet KERASCOV_DEBUG=1 to see where it arose.")
        raise SystemExit(
            console.BAD_INPUT if isinstance(error, InputError | OSError) else console.OTHER_FAILURE
        ) from None
    finally:
        logging.disable(logging.NOTSET)
