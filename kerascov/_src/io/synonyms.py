"""A file of the words that may stand for others."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from kerascov._src.core.errors import InputError
from kerascov._src.io.text import text_of

# In quotes, or up to a separator. A colon between digits is none.
_CELL = re.compile(r' *"((?:[^"]|"")*)"|((?:[^,:;\t]|(?<=\d):(?=\d))+)')
_FORMS = 'Write a line for each word, such as: free, gratis, at no cost. Or write JSON: {"free": ["gratis"]}.'


def read(path: Path, vocabulary: Collection[str] = ()) -> dict[str, Any]:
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
