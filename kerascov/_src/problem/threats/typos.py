"""The edits that one word can take (Pruthi et al.; Gao et al., DeepWordBug)."""

import functools
import re

# Letters, with the apostrophes inside a word.
_WORD = re.compile(r"[^\W\d_]+(?:['’][^\W\d_]+)*")
_SHORTEST = 3
_ROWS = "qwertyuiop", "asdfghjkl", "zxcvbnm"


def _neighbours(row: int, at: int) -> str:
    """Each row of a keyboard begins half a key further right than the one above."""
    places = (row, at - 1), (row, at + 1), (row - 1, at), (row - 1, at + 1), (row + 1, at - 1), (row + 1, at)
    return "".join(_ROWS[r][i] for r, i in places if 0 <= r < len(_ROWS) and 0 <= i < len(_ROWS[r]))


_KEYS = {key: _neighbours(row, at) for row, keys in enumerate(_ROWS) for at, key in enumerate(keys)}
_KEYS |= {key.upper(): near.upper() for key, near in _KEYS.items()}


def words_of(text: str) -> list[tuple[int, int]]:
    """The spans of the words that may be edited."""
    spans = (match.span() for match in _WORD.finditer(text))
    return [(a, b) for a, b in spans if b - a >= _SHORTEST and sum(map(str.isalpha, text[a:b])) >= _SHORTEST]


@functools.lru_cache(maxsize=20_000)
def typos_of(word: str) -> tuple[str, ...]:
    """With two neighbouring letters swapped, one dropped or repeated, a neighbouring key hit, or a space put in."""
    made = []
    for i, letter in enumerate(word):
        before, after = word[:i], word[i + 1 :]
        if letter.isalpha():
            made += [
                before + after,
                before + 2 * letter + after,
                *(before + key + after for key in _KEYS.get(letter, "")),
            ]
            if after[:1].isalpha():
                made += [before + after[0] + letter + after[1:], f"{before}{letter} {after}"]
    return tuple(typo for typo in dict.fromkeys(made) if typo != word)


def in_case_of(word: str, other: str) -> str:
    if word.isupper():
        return other.upper()
    return other[:1].upper() + other[1:] if word[0].isupper() else other
