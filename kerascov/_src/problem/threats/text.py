"""Typos and synonyms in raw text."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from kerascov._src.core.errors import InputError, whole_number
from kerascov._src.problem.threats import typos
from kerascov._src.problem.threats.base import AttackSpec, ThreatModel
from kerascov._src.problem.threats.space import InputSpace

#: An edit is the number 1 + word + WORDS × choice, which float32 holds exactly. 0 is no edit.
WORDS, CHOICES = 8192, 1023
_TRAINING_EDITS = 4


class Text(ThreatModel):
    """The threat that a few words of a text each get one typo, or are replaced by a synonym.

    A typo swaps two neighbouring letters, drops one, repeats one, hits a neighbouring key or splits the word. Words
    under three letters stay. The model takes raw strings: it holds its `TextVectorization`, or is a KerasHub task.

    Args:
        edits: The most words that may change in one text.
        synonyms: The words or phrases that may stand for a word, as `{"free": ["gratis", "at no cost"]}`. Case is
            ignored in looking a word up, and kept in replacing it.

    Example:
        ```python
        threat = kc.threats.Text(edits=1, synonyms={"free": ["gratis"]})
        print(threat.sample(texts))
        ```
    """

    space = InputSpace((0, WORDS * CHOICES))
    calls_python = True
    training_draws, training_rate = 40, 5e-3

    def __init__(self, edits: int = 2, synonyms: Mapping[str, Iterable[str] | str] | None = None) -> None:
        self.edits = whole_number("edits", edits)
        if not isinstance(synonyms, Mapping | None):
            raise InputError(f"synonyms maps a word to others, as in {{'free': ['gratis']}}; got {synonyms!r}.")
        self.synonyms: dict[str, tuple[str, ...]] = {}
        for word, given in (synonyms or {}).items():
            others = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
            if not all(isinstance(one, str) for one in (word, *others)):
                raise InputError(f"synonyms must hold strings; got {word!r}: {given!r}.")
            if typos.words_of(word) != [(0, len(word))]:
                raise InputError(
                    f"{word!r} in synonyms is not one word of three letters or more, so it would never apply."
                )
            self.synonyms[word.casefold()] = (*self.synonyms.get(word.casefold(), ()), *others)

    def replacements(self, word: str) -> tuple[str, ...]:
        """All that may stand for a word."""
        own = [typos.in_case_of(word, other) for other in self.synonyms.get(word.casefold(), ())]
        every = tuple(one for one in dict.fromkeys((*own, *typos.typos_of(word))) if one != word) if own else None
        return (every or typos.typos_of(word))[:CHOICES]

    @property
    def encoding(self) -> Any:
        from kerascov._src.problem.threats.text_layout import TextEncoding

        return TextEncoding(self)

    def draw(self, x0: Any, random: Any) -> Any:
        from keras import ops

        word, choice = (ops.floor(random.uniform(tuple(x0.shape[1:])) * count) for count in (WORDS, CHOICES))
        return ops.where(ops.arange(x0.shape[1]) < self.edits, 1 + word + WORDS * choice, 0.0)

    def for_training(self) -> "Text":
        """A model knows so many words of its own training texts that a few edits hardly trouble it there."""
        return Text(_TRAINING_EDITS * self.edits, self.synonyms)

    def redraw(self, worst: Any, x0: Any, random: Any, number: Any) -> Any:
        """One edit anew and the others kept, so that training climbs as the search does."""
        from keras import ops

        return ops.where(ops.arange(x0.shape[1], dtype="int32") == number % self.edits, self.draw(x0, random), worst)

    def contains(self, x: Any, x0: Any) -> Any:
        from keras import ops

        return ops.all(x == ops.round(x), axis=1)

    def sample(self, x: Any, seed: int = 0) -> np.ndarray:
        """One random variation of each string."""
        texts = np.asarray(x, object)
        layout = self.encoding.layout(None, texts, None)
        return layout.join(super().sample(layout.split(texts)[0], seed), [texts])

    def default_attacks(self, effort: int, shape: tuple[int, ...], classes: int) -> list[AttackSpec]:
        return [AttackSpec("TextSearch", {"queries": self.edits * (200, 400, 1000, 2500, 10_000)[effort]})]

    def describe(self) -> str:
        return f"Text(edits={self.edits}{f', synonyms=<a list of {len(self.synonyms):,}>' * bool(self.synonyms)})"
