"""Text files, in the encodings that people and spreadsheets save them in."""

from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import chardet

from kerascov._src.core.errors import InputError

MOST_BYTES = 2_000_000_000
END_MARKS = "\x1a\0"  # Ctrl-Z and padding, with which old programs end a file
# Among all code pages, a few accented letters fit many.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")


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
    raw = path.read_bytes().rstrip(END_MARKS.encode())  # all of it, since the first accent may come late
    raw += b"\n\n" * (not raw[-1:].isascii())  # as the very last byte, an accent would pass for cut-off UTF-8
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise InputError(f"{path} is a workbook or an archive, not text. Save or unpack it as CSV.")
    encoding = chardet.detect(raw, max_bytes=MOST_BYTES, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise InputError(f"{path} does not look like text. Save it as UTF-8.")
    return TextFile(path, encoding)


def text_of(path: Path) -> str:
    with text_file(path).open() as stream:
        return stream.read().rstrip(END_MARKS)
