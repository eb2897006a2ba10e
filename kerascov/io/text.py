"""Text files, in the encodings that people and spreadsheets save them in."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from bs4 import UnicodeDammit

from kerascov.core.errors import InputError

MOST_BYTES = 2_000_000_000
END_MARKS = "\x1a\0"  # Ctrl-Z and padding, with which old programs end a file


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    def open(self) -> TextIO:
        return self.path.open(encoding=self.encoding, errors="replace")


def text_file(path: Path) -> TextFile:
    if path.stat().st_size > MOST_BYTES:
        raise InputError(
            f"{path} is over {MOST_BYTES / 1e9:g} GB, the limit for text files. Save it as .npz, or use a part."
        )
    raw = path.read_bytes()  # all of it, since the first accent may come late
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise InputError(f"{path} is a workbook or an archive, not text. Save or unpack it as CSV.")
    # Strict decoding comes first, since statistical detectors take some valid UTF-8 and Windows-1252 for others.
    found = UnicodeDammit(raw or b"\n", [json.detect_encoding(raw)], user_encodings=["cp1252"])
    if found.original_encoding is None or found.contains_replacement_characters:
        raise InputError(f"{path} does not look like text in any known encoding. Save it as UTF-8.")
    return TextFile(path, found.original_encoding)


def text_of(path: Path) -> str:
    with text_file(path).open() as stream:
        return stream.read().rstrip(END_MARKS)
