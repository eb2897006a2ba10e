"""What commands print."""

import json
import os
import sys
import tempfile
from collections.abc import Iterable, Mapping
from typing import Any

import typer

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
