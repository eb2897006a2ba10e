"""What the running command prints and writes. No output may replace an input."""

import contextlib
import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import typer

from kerascov._src.core.errors import InputError
from kerascov._src.core.judgement import FAILED, PASSED
from kerascov._src.core.storage import changed_at

FAILED_GATE, NO_VERDICT = 1, 2
BAD_INPUT, OTHER_FAILURE, INTERRUPTED = 2, 3, 130
_REASONS = 8

as_json = False
_inputs: list[Path] = []
_folders: list[Path] = []
_outputs: dict[Path, int | None] = {}  # each with the time of its last change when the command began


def note(text: str) -> None:
    typer.echo(text, err=True)


def finish(figures: Mapping[str, Any], text: str, stop_reason: str | None = None) -> None:
    """The result is all that goes to stdout."""
    typer.echo(json.dumps(as_plain(figures)) if as_json else text)
    if stop_reason == "interrupted":
        raise typer.Exit(INTERRUPTED)


def as_plain(figures: Mapping[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(figures, default=str), parse_constant=lambda _: None)  # JSON has no NaN


def picked(result: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(result, name) for name in names}


def gate(status: str, reasons: Iterable[str]) -> None:
    """Exit with 1 if the gate has failed, and with 2 if it is inconclusive."""
    if status != PASSED:
        note("\n".join(f"Gate {status}: {reason}" for reason in list(reasons)[:_REASONS]))
        raise typer.Exit(FAILED_GATE if status == FAILED else NO_VERDICT)


class Output:
    """In a parameter's annotation, marks a path that is written. Every other argument counts as an input."""

    def __init__(self, *suffixes: str) -> None:
        self.suffixes = suffixes  # "" is a folder; with none, a folder of any name


@contextlib.contextmanager
def of_command(arguments: Iterable[object], in_json: bool) -> Iterator[None]:
    """Any text may name a file, as that of --classes does."""
    global as_json
    as_json = in_json
    for path in (Path(os.path.expanduser(one)) for one in arguments if isinstance(one, str | Path)):
        is_model = all(os.path.exists(path / name) for name in ("config.json", "metadata.json"))
        reads(path.rglob("*") if is_model else [path])
    try:
        yield
    finally:
        _inputs.clear()
        _folders.clear()
        _outputs.clear()


def reads(sources: Iterable[Path]) -> None:
    _inputs.extend(sources)
    for path in filter(os.path.isfile, _outputs):
        if any(os.path.exists(source) and path.samefile(source) for source in _inputs):
            raise InputError(f"The output {path} is also an input. Name another.")


def reads_folder(folder: Path) -> None:
    """Data may be any table, image or folder inside it."""
    _folders.append(folder.resolve())
    for path in _outputs:
        places = path.resolve(), *path.resolve().parents, *(path.parent.resolve() / path.name).parents
        if folder.resolve() in places and (path.is_dir() or path.suffix.lower() in ("", ".csv", ".png")):
            raise InputError(f"The output {path} would become part of the data in {folder}. Put it elsewhere.")


def writes(path: Path, suffixes: Collection[str]) -> None:
    """Before any work is done: the output can be written, and is neither an input nor another output."""
    if suffixes and path.suffix.lower() not in suffixes:
        raise InputError(f"The output {path} must be {' or '.join(suffix or 'a folder' for suffix in suffixes)}.")
    if path.resolve() in map(Path.resolve, _outputs):
        raise InputError(f"{path} is named for two outputs. Give each its own file.")
    _outputs[path] = changed_at(path)
    reads([])
    if path.exists() and path.is_dir() == bool(suffixes and path.suffix):
        raise InputError(f"The output {path} is a {'folder' if path.is_dir() else 'file'} already. Name another.")
    folder = next(one for one in (path, *path.absolute().parents) if one.is_dir() or (one != path and one.exists()))
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"The output {path} cannot be written: {folder} is not a writable folder.")


def destination(path: Path, stop_reason: str | None = None) -> Path:
    """A result goes beside what another run wrote meanwhile, and an unfinished one beside any earlier output."""
    mark = stop_reason if stop_reason in ("interrupted", FAILED) else None
    while path.exists() and (mark or changed_at(path) != _outputs.get(path)):
        path = path.with_suffix(f".{mark or 'new'}{path.suffix}")
    return path


def wrote(path: Path) -> None:
    """For a file that is saved more than once: this change is not another run's."""
    _outputs[path] = changed_at(path)


def way_out() -> str:
    """What a printed command must put before the name of a table, so that it lands outside the folders of data."""
    here = Path.cwd().resolve()
    return "../" * max(
        (len(here.relative_to(one).parts) + 1 for one in _folders if here.is_relative_to(one)), default=0
    )
