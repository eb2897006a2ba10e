"""What commands print, and the files that they may write."""

import json
import os
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import typer

from kerascov.core.errors import InputError

FAILED_GATE, BAD_INPUT, OTHER_FAILURE, INTERRUPTED = 1, 2, 3, 130


def note(text: str) -> None:
    typer.echo(text, err=True)


def finish(as_json: bool, figures: Mapping[str, Any], text: str, stop_reason: str | None = None) -> None:
    """The result is all that goes to stdout."""
    plain = json.loads(json.dumps(figures, default=str), parse_constant=lambda _: None)  # JSON has no NaN
    typer.echo(json.dumps(plain) if as_json else text)
    if stop_reason == "interrupted":
        raise typer.Exit(INTERRUPTED)


def fail_gate(failures: Iterable[str]) -> None:
    """Exit with 1 if there are any."""
    if text := "\n".join(f"Gate failed: {failure}" for failure in failures):
        note(text)
        raise typer.Exit(FAILED_GATE)


def destination(path: Path, stop_reason: str | None) -> Path:
    """What an interrupted command has is written beside an earlier output, never over it."""
    while stop_reason == "interrupted" and path.is_file():
        path = path.with_suffix(f".interrupted{path.suffix}")
    return path


def check_output(path: Path, suffixes: Iterable[str], *inputs: Path | None) -> None:
    """Before any work is done: the output can be written, and is neither an input nor among one's images."""
    if path.suffix.lower() not in (allowed := tuple(suffixes)):
        kinds = " or ".join(suffix or "a folder" for suffix in allowed)
        raise InputError(f"The output {path} must be {kinds}.")
    for source in filter(None, inputs):
        if path.exists() and source.exists() and path.samefile(source):
            raise InputError(f"The output {path} is also an input. Name another.")
        if source.is_dir() and source.resolve() in path.resolve().parents and path.suffix.lower() in ("", ".csv"):
            raise InputError(f"The output {path} would become part of the data in {source}. Put it elsewhere.")
    if path.exists() and path.is_dir() == bool(path.suffix):
        raise InputError(f"The output {path} is a {'folder' if path.is_dir() else 'file'} already. Name another.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"The output {path} cannot be written: {folder} is not a writable folder.")


def load_backend_quietly() -> None:
    """Import Keras and find the devices. No log level silences their notices, which show only if that fails."""
    if "keras" in sys.modules:
        return
    sys.stderr.flush()
    stderr, loaded = os.dup(2), False
    with tempfile.TemporaryFile() as notices:
        os.dup2(notices.fileno(), 2)
        try:
            import keras

            keras.ops.zeros(())
            loaded = True
        finally:
            sys.stderr.flush()
            os.dup2(stderr, 2)
            os.close(stderr)
            if not loaded:
                notices.seek(0)
                sys.stderr.write(notices.read().decode(errors="replace"))
