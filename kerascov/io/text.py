"""Text files, in the encodings that people and spreadsheets save them in."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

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
    if (declared := json.detect_encoding(raw)) != "utf-8":  # by a byte order mark, or the zeros of UTF-16
        return TextFile(path, declared)
    # Statistical detectors take some valid UTF-8 for another encoding, and some Windows-1252 for Windows-1250.
    for encoding in ("utf-8", "cp1252"):
        with contextlib.suppress(UnicodeDecodeError):
            raw.decode(encoding)
            return TextFile(path, encoding)
    raise InputError(f"{path} does not look like text in the encoding UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")


def text_of(path: Path) -> str:
    with text_file(path).open() as stream:
        return stream.read().rstrip(END_MARKS)
