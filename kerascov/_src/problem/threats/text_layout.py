"""Strings as values: a list of edits for `Text`, or the characters themselves for a mutator of the user's."""

import difflib
import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops, tree

from kerascov._src import backend
from kerascov._src.core.errors import InputError
from kerascov._src.problem.checks import input_names, position, unwrapped
from kerascov._src.problem.inputs import Encoding, Layout
from kerascov._src.problem.threats import typos
from kerascov._src.problem.threats.space import InputSpace
from kerascov._src.problem.threats.text import WORDS, Text
from kerascov._src.problem.wrappers import Wrapper

Edit = tuple[int, int]  # a word's position, and that of its replacement


def as_text(one: Any) -> str:
    return one.decode(errors="replace") if isinstance(one, bytes) else one


@functools.lru_cache(maxsize=8192)
def editable(text: str) -> list[tuple[int, int]]:
    return typos.words_of(text)[:WORDS]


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
            old, new = (re.findall(r"\s+|\S+", text) for text in (before, after))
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
        spans = editable(text)
        edits: dict[int, int] = {}
        for choice, word in (divmod(code - 1, WORDS) for code in codes if code and spans):
            start, stop = spans[word % len(spans)]
            edits.setdefault(word % len(spans), choice % len(self._threat.replacements(text[start:stop])))
        return edits

    def _decoded(self, text: str, values: list[int]) -> str:
        if not any(values):
            return text
        spans = editable(text)
        for word, choice in sorted(self._edits(text, values).items(), reverse=True):
            start, stop = spans[word]
            text = text[:start] + self._threat.replacements(text[start:stop])[choice] + text[stop:]
        return text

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
