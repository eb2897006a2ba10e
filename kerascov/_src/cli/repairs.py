"""The commands that an audit's findings suggest, with the flags that this run was given."""

import dataclasses
import shlex
import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from kerascov._src.cli import paths
from kerascov._src.cli.options import IMAGE_THREATS, RECORD_THREATS, ThreatOptions


def commands(
    model: Path,
    data: Path,
    training: Path | None,
    options: Iterable[Any],
    changing: ThreatOptions,
    threats: Collection[str],
    eps: str | None,
) -> dict[str, Any]:
    """Without `training` data, a placeholder stands in: hardening on the audited inputs would spoil them as a test."""
    names = (field.name for group in options for field in dataclasses.fields(group))
    kept = {name for name in names if name != "labels" or training == data}
    reading = [flag for group in options for flag in _flags(group, kept)]
    owned = IMAGE_THREATS | RECORD_THREATS

    def against(name: str) -> str:
        budget = [f"--eps={eps}"] * (eps is not None and name in ("linf", "l2", "table"))
        return shlex.join(["--threat", name, *budget, *_flags(changing, owned.get(name, ()))])

    files = [_as_argument(str(path)) for path in (model, training or "TRAINING_DATA")]
    if model.name == "hardened.keras":  # the default output would be refused
        files.append("--out=hardened-again.keras")
    return {
        "audit": this_command(),
        "way_out": paths.way_out(),
        "harden": shlex.join(["kerascov", "harden", *files, *reading]),
        "threats": {name: against(name) for name in threats},
    }


def this_command(*flags: str) -> str:
    """Without any "--", since flags that are added after one would be taken for files."""
    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)
    return shlex.join(["kerascov", *words[:end], *map(_as_argument, words[end + 1 :]), *flags])


def _as_argument(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path


def _flags(options: Any, names: Collection[str]) -> list[str]:
    given = (field for field in dataclasses.fields(options) if field.name in names)
    changed = {
        field.name.replace("_", "-"): value
        for field in given
        if (value := getattr(options, field.name)) != field.default
    }
    return [
        f"--{'' if value else 'no-'}{name}" if isinstance(value, bool) else f"--{name}={value}"
        for name, value in changed.items()
    ]
