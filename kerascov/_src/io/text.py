"""Text files, in the encodings that people and spreadsheets save them in, and files of synonyms."""

import contextlib
import encodings.aliases
import io
import itertools
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import chardet

from kerascov._src.core.errors import InputError

MOST_BYTES = 2_000_000_000
_END_MARKS = b"\x1a\0"
_WESTERN = "Windows-1252"
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "euc_jis_2004", "big5hkscs", "gb18030"),
    *(f"cp{page}" for page in (874, 932, 949, *range(1250, 1258))),
)
_WORD = re.compile("[a-z\x80-\U0010ffff]+")
_ACCENTED = re.compile(rb"(?<![A-Za-z])[A-Za-z]*[\x80-\xff][\x40-\xff ]*")


def as_utf8(path: Path, vocabulary: Collection[str] = ()) -> bytes:
    """The file's text, without the Ctrl-Z or the padding with which old programs end a file."""
    if path.stat().st_size > MOST_BYTES:
        raise InputError(
            f"{path} is over {MOST_BYTES / 1e9:g} GB, the limit for text files. Save it as .npz, or use a part."
        )
    raw = path.read_bytes()
    encoding = _encoding(raw.rstrip(_END_MARKS), vocabulary)
    if encoding is None:
        raise InputError(f"{path} is not text. If it is a workbook or an archive, save or unpack it as CSV.")
    if encoding != "ascii":
        try:  # Windows itself writes the five bytes that its Western page leaves undefined
            text = raw.removesuffix(b"\x1a").decode(encoding, "replace" if encoding == _WESTERN else "strict")
        except UnicodeDecodeError as error:
            raise InputError(
                f"{path} seems to have the encoding {encoding}, but byte {error.start:,} does not fit it. "
                "Save it as UTF-8."
            ) from None
        raw = raw if encoding == "utf-8" else text.encode()
    return raw.rstrip(_END_MARKS)


def text_of(path: Path, vocabulary: Collection[str] = ()) -> str:
    return re.sub("\r\n?", "\n", as_utf8(path, vocabulary).decode())


def _encoding(raw: bytes, vocabulary: Collection[str]) -> str | None:
    if b"\0" not in raw[:1000]:  # so neither UTF-16 nor binary, and its plain words would only drown the others
        lines = () if raw.isascii() else itertools.filterfalse(bytes.isascii, io.BytesIO(raw))
        raw = b" ".join(dict.fromkeys(_ACCENTED.findall(b"".join(itertools.islice(lines, 10_000))))) + b" \n\n"
    fits = chardet.detect_all(raw, ignore_threshold=True, max_bytes=MOST_BYTES, include_encodings=_ENCODINGS)
    western = next((fit["confidence"] for fit in fits if fit["encoding"] == _WESTERN), 0)
    # A few accented letters fit many code pages, so another one must fit clearly better.
    guess = fits[0]["encoding"] if fits[0]["confidence"] > 2 * western + 0.01 else _WESTERN
    is_sure = not guess or guess.lower().startswith(("ascii", "utf"))
    return guess if is_sure or not vocabulary else _by_vocabulary(raw[:200_000], str(guess), vocabulary)


def _by_vocabulary(raw: bytes, guess: str, vocabulary: Collection[str]) -> str:
    """The code page in which the model knows the most words beyond ASCII. In a tie, the guess stands."""
    split: Any = list if max(map(len, vocabulary)) == 1 else _WORD.findall  # a model may read single characters
    known = {word for word in split(" ".join(vocabulary).casefold()) if not word.isascii()}
    found = {}
    for page in (guess, *_ENCODINGS, *sorted(set(encodings.aliases.aliases.values()))):
        with contextlib.suppress(LookupError, UnicodeError):  # some of Python's codecs are no code pages
            if b"label,1\n".decode(page) == "label,1\n":
                found[page] = len(known.intersection(split(raw.decode(page, "replace").casefold())))
    return max(found, key=found.__getitem__)


# In quotes, or up to a separator. A colon between digits is none.
_CELL = re.compile(r' *"((?:[^"]|"")*)"|((?:[^,:;\t]|(?<=\d):(?=\d))+)')
_FORMS = 'Write a line for each word, such as: free, gratis, at no cost. Or write JSON: {"free": ["gratis"]}.'


def lines_in(path: Path, vocabulary: Collection[str] = ()) -> list[str]:
    lines = list(filter(None, map(str.strip, text_of(path, vocabulary).split("\n")))) if path.is_file() else []
    if not lines:
        raise InputError(f"There is no file at {path}, or it is empty. Write one sentence on each line.")
    return lines


def synonyms_in(path: Path, vocabulary: Collection[str] = ()) -> dict[str, Any]:
    """From a JSON object, or from lines of a word and then its synonyms."""
    if not path.is_file():
        raise InputError(f"There is no file of synonyms at {path}.")
    text = text_of(path, vocabulary).strip()
    if text.startswith(("{", "[")):
        try:
            return json.loads(text)
        except ValueError as error:
            raise InputError(f"{path} is no valid JSON: {error}. {_FORMS}") from None
    found: dict[str, list[str]] = {}
    for number, line in enumerate(text.split("\n"), 1):
        cells = (quoted.replace('""', '"') or plain for quoted, plain in _CELL.findall(line))
        words = list(filter(None, map(str.strip, cells)))
        if len(words) == 1:
            raise InputError(f"{path}, line {number}: {words[0]!r} has no synonyms. {_FORMS}")
        if words and (found or not words[1].casefold().startswith("synonym")):  # that is a header
            found.setdefault(words[0], []).extend(words[1:])
    if not found:
        raise InputError(f"{path} lists no synonyms. {_FORMS}")
    return found
