"""Typos, synonyms and added sentences in raw text, in any script."""

import difflib
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import regex
from keras import ops, tree

from kerascov._src import backend
from kerascov._src.core.errors import InputError, whole_number
from kerascov._src.problem.checks import input_names, position, unwrapped
from kerascov._src.problem.inputs import Encoding, Layout
from kerascov._src.problem.threats.base import AttackSpec, ThreatModel
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.problem.wrappers import Wrapper

_UNSPACED = r"[\p{L}&&[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Line_Break=SA}\p{Tibetan}]]"
_LETTERS = rf"(?:(?=[\p{{L}}--{_UNSPACED}])\X)+"
# Any word in square brackets might be the one that matters, so only tokenizers' own count as markers.
_MARKER = r"<[/|]?\w+(?:\|| ?/)?>|\[(?i:cls|sep|pad|unk|mask|bos|eos|start|end|unused\d+)\]"
_TOKEN = regex.compile(rf"{_MARKER}|(?P<word>{_LETTERS}(?:['’]{_LETTERS})*)|(?={_UNSPACED})(?P<character>\X)", regex.V1)
_RUN, _LETTER = regex.compile(rf"(?:(?={_UNSPACED})\X)+", regex.V1), regex.compile(r"\X")
_SHORTEST = 3
_ROWS = "qwertyuiop", "asdfghjkl", "zxcvbnm"


def _neighbours(row: int, at: int) -> str:
    """Each row of a keyboard begins half a key further right than the one above."""
    places = (row, at - 1), (row, at + 1), (row - 1, at), (row - 1, at + 1), (row + 1, at - 1), (row + 1, at)
    return "".join(_ROWS[r][i] for r, i in places if 0 <= r < len(_ROWS) and 0 <= i < len(_ROWS[r]))


_KEYS = {key: _neighbours(row, at) for row, keys in enumerate(_ROWS) for at, key in enumerate(keys)}
_KEYS |= {key.upper(): near.upper() for key, near in _KEYS.items()}
# Latin letters, with the Cyrillic and Greek ones that are drawn alike.
_ALIKE = "aа cс eе iі jј oоο pрρ sѕ vν xх yу AАΑ BВΒ CС EЕΕ HНΗ IІΙ JЈ KКΚ MМΜ NΝ OОΟ PРΡ SЅ TТΤ XХΧ YΥ ZΖ"
_LOOKALIKES = {letter: group.replace(letter, "") for group in _ALIKE.split() for letter in group}
Span = tuple[int, int]


@functools.lru_cache(maxsize=8192)
def words_of(text: str, listed: tuple[str, ...] = ()) -> list[Span]:
    """The spans of the words that may be edited.

    In a script without spaces each character is one. Its span takes in the next, with which it may swap, and any of
    the `listed` words that it begins.
    """
    spans = []
    for token in _TOKEN.finditer(text):
        (start, stop), word = token.span(), token["word"]
        if token["character"]:
            following = _TOKEN.match(text, stop)
            stop = following.end() if following and following["character"] else stop
            spans.append((start, max([stop, *(start + len(one) for one in listed if text.startswith(one, start))])))
        # A letter of a script without capitals often stands for a whole syllable.
        elif word and (sum(map(str.isalpha, word)) >= _SHORTEST or word.lower() == word.upper()):
            spans.append((start, stop))
    return spans


@functools.lru_cache(maxsize=20_000)
def typos_of(word: str, lookalikes: bool) -> tuple[str, ...]:
    """With two neighbouring letters swapped, one dropped or repeated, a neighbouring key hit, or a space put in."""
    made, letters = [], _LETTER.findall(word)
    for i, letter in enumerate(letters[:1] if _RUN.match(word) else letters):
        before, after = "".join(letters[:i]), "".join(letters[i + 1 :])
        if letter not in "'’":
            others = _KEYS.get(letter, "") + (_LOOKALIKES.get(letter, "") if lookalikes else "")
            made += [before + instead + after for instead in ("", 2 * letter, *others)]
            if after[:1].isalpha():
                made += [before + letters[i + 1] + letter + "".join(letters[i + 2 :]), f"{before}{letter} {after}"]
    return tuple(typo for typo in dict.fromkeys(made) if typo != word)


def spliced(text: str, changes: list[tuple[Span, str]]) -> str:
    """With these spans replaced. Of two changes to one character, the later span's is made."""
    tail, limit = "", len(text)
    for (start, stop), new in sorted(changes, reverse=True):
        if new.endswith(shared := text[limit:stop]):
            tail, limit = new.removesuffix(shared) + text[stop:limit] + tail, start
    return text[:limit] + tail


def in_case_of(word: str, other: str) -> str:
    if word.isupper():
        return other.upper()
    return other[:1].upper() + other[1:] if word[0].isupper() else other


#: An edit is the number 1 + word + WORDS × choice, which float32 holds exactly. 0 is no edit.
WORDS, CHOICES = 8192, 1023
_TRAINING_EDITS = 4


class Text(ThreatModel):
    """The threat that a few words of a text each get one typo, or are replaced by a synonym.

    A typo swaps two neighbouring letters, drops one, repeats one, hits a neighbouring key or splits the word. Scripts
    without spaces are edited by character. Markers such as [SEP] stay, as do words under three letters in a script
    with capitals. The model takes raw strings: it holds its `TextVectorization`, or is a KerasHub task.

    Args:
        edits: The most words that may change in one text.
        synonyms: The words or phrases that may stand for a word, as `{"free": ["gratis", "at no cost"]}`. Case is
            ignored in looking a word up, and kept in replacing it.
        lookalikes: Whether a typo may also swap a Latin, Cyrillic or Greek letter for one that is drawn alike.
        sentences: Harmless sentences that may be put before or after a text. Each counts as one of `edits`.

    Example:
        ```python
        threat = kc.threats.Text(edits=1, synonyms={"free": ["gratis"]})
        print(threat.sample(texts))
        ```
    """

    space = InputSpace((0, WORDS * CHOICES))
    calls_python = True
    training_draws, training_rate = 40, 5e-3

    # Instances have these only where they differ, which keeps the identity that older files hold.
    lookalikes: bool = False
    sentences: tuple[str, ...] = ()
    _unspaced: tuple[str, ...] = ()

    def __init__(
        self,
        edits: int = 2,
        synonyms: Mapping[str, Iterable[str] | str] | None = None,
        *,
        lookalikes: bool = False,
        sentences: Iterable[str] | str = (),
    ) -> None:
        self.edits = whole_number("edits", edits)
        added = _listed(sentences)
        if len(added) > CHOICES or not all(isinstance(one, str) and one.strip() for one in added):
            raise InputError(f"sentences must be at most {CHOICES:,} strings, and none empty; got {sentences!r:.200}.")
        if not isinstance(synonyms, Mapping | None):
            raise InputError(f"synonyms maps a word to others, as in {{'free': ['gratis']}}; got {synonyms!r}.")
        self.synonyms: dict[str, tuple[str, ...]] = {}
        for word, given in (synonyms or {}).items():
            others = _listed(given)
            if not all(isinstance(one, str) for one in (word, *others)):
                raise InputError(f"synonyms must hold strings; got {word!r}: {given!r}.")
            if words_of(word) != [(0, len(word))] and not _RUN.fullmatch(word):
                raise InputError(
                    f"{word!r} in synonyms is not one word of three letters or more, so it would never apply."
                )
            self.synonyms[word.casefold()] = (*self.synonyms.get(word.casefold(), ()), *others)
        unspaced = tuple(filter(_RUN.match, self.synonyms))
        given = {"lookalikes": bool(lookalikes), "sentences": added, "_unspaced": unspaced}
        vars(self).update({name: value for name, value in given.items() if value})

    def replacements(self, word: str) -> tuple[str, ...]:
        """All that may stand for a word."""
        own = [in_case_of(word, other) for other in self.synonyms.get(word.casefold(), ())]
        own += [new + word[len(old) :] for old in self._unspaced if word.startswith(old) for new in self.synonyms[old]]
        typos = typos_of(word, self.lookalikes)
        return (tuple(one for one in dict.fromkeys((*own, *typos)) if one != word) if own else typos)[:CHOICES]

    def spans(self, text: str) -> list[Span]:
        """Where a text may be edited. A sentence goes in an empty span."""
        ends = [(0, 0), *[(len(text), len(text))] * self.edits] if self.sentences else []
        return (ends + words_of(text, self._unspaced))[:WORDS]

    def choices(self, text: str, span: Span) -> tuple[str, ...]:
        """All that may go in one of `spans`."""
        if word := text[span[0] : span[1]]:
            return self.replacements(word)
        return tuple(f" {one}" if span[0] else f"{one} " for one in self.sentences)

    @property
    def encoding(self) -> Any:
        return TextEncoding(self)

    def draw(self, x0: Any, random: Any) -> Any:
        word, choice = (ops.floor(random.uniform(tuple(x0.shape[1:])) * count) for count in (WORDS, CHOICES))
        return ops.where(ops.arange(x0.shape[1]) < self.edits, 1 + word + WORDS * choice, 0.0)

    def for_training(self) -> "Text":
        """A model knows so many words of its own training texts that a few edits hardly trouble it there."""
        return Text(_TRAINING_EDITS * self.edits, self.synonyms, lookalikes=self.lookalikes, sentences=self.sentences)

    def redraw(self, worst: Any, x0: Any, random: Any, number: Any) -> Any:
        """One edit anew and the others kept, so that training climbs as the search does."""
        return ops.where(ops.arange(x0.shape[1], dtype="int32") == number % self.edits, self.draw(x0, random), worst)

    def contains(self, x: Any, x0: Any) -> Any:
        return ops.all(x == ops.round(x), axis=1)

    def sample(self, x: Any, seed: int = 0) -> np.ndarray:
        """One random variation of each string."""
        texts = np.asarray(x, object)
        layout = self.encoding.layout(None, texts, None)
        return layout.join(super().sample(layout.split(texts)[0], seed), [texts])

    def default_attacks(self, effort: int, shape: tuple[int, ...], classes: int) -> list[AttackSpec]:
        return [AttackSpec("TextSearch", {"queries": self.edits * (200, 400, 1000, 2500, 10_000)[effort]})]

    def describe(self) -> str:
        lists = {"synonyms": self.synonyms, "sentences": self.sentences}
        stated = [f"{name}=<a list of {len(given):,}>" for name, given in lists.items() if given]
        return f"Text({', '.join([f'edits={self.edits}', *stated, *(['lookalikes=True'] if self.lookalikes else [])])})"

    def __str__(self) -> str:
        kinds = {"look-alike letters": self.lookalikes, "synonyms": self.synonyms, "added sentences": self.sentences}
        listed = ", ".join(["typos", *(kind for kind, given in kinds.items() if given)])
        return f"up to {self.edits} edit{'s' if self.edits > 1 else ''} of a text ({listed})"


def _listed(given: Any) -> tuple[Any, ...]:
    return tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)


Edit = tuple[int, int]  # a word's position, and that of its replacement


def as_text(one: Any) -> str:
    return one.decode(errors="replace") if isinstance(one, bytes) else one


def codes_of(edits: Iterable[Edit], slots: int) -> list[int]:
    codes = sorted(1 + word + WORDS * choice for word, choice in edits)
    return codes + [0] * (slots - len(codes))


class _Strings(Layout):
    """One input holds a string for each row. The other inputs are all of the model's, as they were."""

    def __init__(self, model: Any, sample: Any, wanted: Any) -> None:
        super().__init__(model, sample)
        strings = [i for i, kind in enumerate(self.types) if kind.hasobject]
        self.position = strings[0] if wanted is None and len(strings) == 1 else position("inputs", wanted, self.names)
        if self.position not in strings or any(size != 1 for size in self.shapes[self.position]):
            raise InputError(
                f"This needs one raw string for each input, but {self.names[self.position]!r} has the type "
                f"{self.types[self.position]} and the shape {self.shapes[self.position]}. Pass the texts, and a "
                "model that takes them: keras.Sequential([keras.Input((), dtype='string'), text_vectorization, model])."
            )

    def texts(self, arrays: list[np.ndarray]) -> list[str]:
        texts = [as_text(one) for one in arrays[self.position].ravel()]
        if others := [one for one in texts if not isinstance(one, str)]:
            raise InputError(
                f"Every input must be a string, but one is a {type(others[0]).__name__}. Remove or fill it."
            )
        return texts

    def with_texts(self, texts: Any, arrays: list[Any]) -> Any:
        """The model's inputs, with these strings in place of its own."""
        if isinstance(texts, list):
            texts = np.array(texts, object).reshape(arrays[self.position].shape)
        return tree.pack_sequence_as(self.template, [texts if i == self.position else a for i, a in enumerate(arrays)])

    def _decoded(self, text: str, values: list[int]) -> str:
        raise NotImplementedError

    def join(self, values: Any, other_inputs: list[Any]) -> Any:
        def decoded(texts: np.ndarray, values: np.ndarray) -> list[str]:
            return list(map(self._decoded, map(as_text, texts.ravel()), values.astype(np.int32).tolist()))

        def in_graph(texts: np.ndarray, values: np.ndarray) -> np.ndarray:
            return np.array([one.encode(errors="replace") for one in decoded(texts, values)], object).reshape(
                texts.shape
            )

        texts = other_inputs[self.position]
        made = decoded(texts, values) if isinstance(values, np.ndarray) else backend.on_host(in_graph, texts, values)
        return self.with_texts(made, other_inputs)

    def changes(self, x: Any, x0: Any) -> list[list[tuple[str, str, str]]]:
        """Each text in stretches without names. Those that did not change are listed too."""

        def stretches(before: str, after: str) -> list[tuple[str, str, str]]:
            old, new = (regex.findall(r"\s+|\S+", text) for text in (before, after))
            parts = difflib.SequenceMatcher(str.isspace, old, new, autojunk=False).get_opcodes()
            return [("", "".join(old[a:b]), "".join(new[c:d])) for _, a, b, c, d in parts]

        return list(map(stretches, *(self.texts(tree.flatten(part)) for part in (x0, x))))


@dataclass(frozen=True, eq=False)
class TextEncoding(Encoding):
    threat: Text

    def layout(self, model: Any, sample: Any, wanted: Any) -> "EditLayout":
        return EditLayout(model, sample, wanted, self.threat)


class EditLayout(_Strings):
    """The values are edits of the clean text. Any whole number is one, since it is taken modulo what there is."""

    def __init__(self, model: Any, sample: Any, wanted: Any, threat: Text) -> None:
        super().__init__(model, sample, wanted)
        self._threat, self.shape = threat, (threat.edits,)
        self.key = threat.identity(), self.position, repr(self.template), *self.shapes

    def split(self, x: Any) -> tuple[Any, list[Any]]:
        arrays = tree.flatten(x)
        if isinstance(arrays[0], np.ndarray):
            return np.zeros((len(self.texts(arrays)), *self.shape), np.float32), arrays
        return ops.zeros((ops.shape(arrays[0])[0], *self.shape)), arrays

    def _edits(self, text: str, codes: list[int]) -> dict[int, int]:
        spans = self._threat.spans(text)
        edits: dict[int, int] = {}
        for choice, word in (divmod(code - 1, WORDS) for code in codes if code and spans):
            edits.setdefault(word % len(spans), choice % len(self._threat.choices(text, spans[word % len(spans)])))
        return edits

    def _decoded(self, text: str, values: list[int]) -> str:
        if not any(values):
            return text
        spans, edits = self._threat.spans(text), self._edits(text, values).items()
        return spliced(text, [(spans[word], self._threat.choices(text, spans[word])[at]) for word, at in edits])

    def canonical(self, values: np.ndarray, other_inputs: list[np.ndarray]) -> np.ndarray:
        edits = map(self._edits, self.texts(other_inputs), values.astype(int).tolist())
        return np.array([codes_of(one.items(), *self.shape) for one in edits], np.float32)

    def delta(self, values: np.ndarray, clean: np.ndarray) -> np.ndarray:
        """Each edit counts as 1."""
        return (values != clean).astype(np.float32)


@dataclass(frozen=True)
class CharacterEncoding(Encoding):
    """For texts of at most `width` characters."""

    width: int
    space = InputSpace((0, 0x110000))

    def layout(self, model: Any, sample: Any, wanted: Any) -> Layout:
        return _CharacterLayout(model, sample, wanted, self.width)


def characters_of(spec: Any, x: Any) -> CharacterEncoding | None:
    """If the input to change holds strings. They may grow to twice the longest, and a little more."""
    arrays, wanted = tree.flatten(x), spec.inputs if isinstance(spec, Wrapper) else None
    if len(arrays) > 1 and not isinstance(wanted, str | int):
        return None
    texts = arrays[position("inputs", wanted, input_names(unwrapped(spec), x))]
    return CharacterEncoding(2 * max(map(len, texts.ravel())) + 100) if texts.dtype.hasobject else None


class _CharacterLayout(_Strings):
    """The values are each code point plus 1, and then zeros."""

    def __init__(self, model: Any, sample: Any, wanted: Any, width: int) -> None:
        super().__init__(model, sample, wanted)
        self.shape = (width,)
        self.key = "characters", width, self.position, repr(self.template), *self.shapes

    def split(self, x: Any) -> tuple[np.ndarray, list[np.ndarray]]:
        arrays = tree.flatten(x)
        values = np.zeros((len(arrays[0]), *self.shape), np.float32)
        for row, text in zip(values, self.texts(arrays), strict=True):
            if len(text) > len(row):
                raise InputError(
                    f"A text has grown to {len(text):,} characters, and {len(row):,} is the most for these seeds. "
                    "Have the mutator shorten it."
                )
            row[: len(text)] = np.frombuffer(text.encode("utf-32-le", "replace"), np.uint32) + 1
        return values, arrays

    def _decoded(self, text: str, values: list[int]) -> str:
        return "".join(chr(value - 1) for value in values if value)

    def delta(self, values: np.ndarray, clean: np.ndarray) -> np.ndarray:
        """Each position that differs counts as 1."""
        return (values != clean).astype(np.float32)
