"""The greedy search for typos and synonyms, by forward passes alone."""

from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np

from kerascov._src.backend import Tensor
from kerascov._src.core.context import Advance
from kerascov._src.problem import data
from kerascov._src.problem.threats.text import Text
from kerascov._src.problem.threats.text_layout import codes_of, editable
from kerascov._src.search.attacks.batch import AttackBatch, BestSoFar
from kerascov._src.search.attacks.queries import Judge, QuerySearch, Verdicts


class _Found(NamedTuple):
    edits: dict[int, int]
    verdict: Verdicts


#: It yields texts to judge with its best find so far, and is sent the verdicts on them.
_Search = Generator[tuple[list[str], _Found | None], Verdicts, None]


class TextSearch(QuerySearch):
    """Searches the typos and synonyms that a `kc.threats.Text` allows, by forward passes alone.

    It ranks words by the margin lost when each is left out, and makes the worst edit, one word after another.

    Args:
        queries: About the most texts to try for each input, shared by its edits. With enough of them every edit of
            every word is tried, which for one edit is exact. Any that are left go to other first edits.

    Example:
        ```python
        found = kc.attacks.TextSearch(kc.threats.Text(edits=1))(text_model, texts)
        print(found.x[found.flipped])
        ```
    """

    threat_kind = Text
    threat: Text

    def __init__(self, threat: Text, queries: int = 5000) -> None:
        super().__init__(threat, queries)

    def _run(self, batch: AttackBatch, advance: Advance) -> BestSoFar:
        layout: Any = batch.problem.inputs

        def outputs_of(given: Any) -> tuple[Tensor, Tensor]:
            return batch.problem.objective.decision(batch.problem.forward(given[0])[1]), given[1]

        judge, texts = Judge(batch, outputs_of, "text"), layout.texts(batch.other_inputs)
        found, waiting = judge.found, judge.open(np.arange(len(batch))).tolist()[::-1]
        found.finished[:] = True
        found.finished[waiting] = False
        advance(len(batch) - len(waiting))
        active: dict[int, tuple[_Search, list[str]]] = {}
        with batch.run.interruptible():
            while (waiting or active) and not batch.run.stopped():
                asked = sum(len(some) for _, some in active.values())
                while waiting and (asked < 2 * judge.rows):
                    search = self._search(texts[row := waiting.pop()], batch.measuring)
                    active[row] = search, next(search)[0]
                    asked += len(active[row][1]) + 100  # its next request is larger
                counts = [len(some) for _, some in active.values()]
                others, aim = data.take((batch.other_inputs, batch.aim), np.repeat(list(active), counts))
                seen = judge((layout.with_texts([text for _, some in active.values() for text in some], others), aim))
                for (row, (search, _)), stop, count in zip(
                    list(active.items()), np.cumsum(counts), counts, strict=True
                ):
                    some, best = search.send(Verdicts(*(part[stop - count : stop, 0] for part in seen)))
                    active[row] = search, some
                    if best is not None and not some:
                        codes = np.array([codes_of(best.edits.items(), self.threat.edits)], np.float32)
                        judge.keep(np.array([row]), codes, best.verdict)
                    if not some:
                        found.finished[row] = True
                        del active[row]
                        advance(1)
        return found

    def _search(self, text: str, measuring: bool) -> _Search:
        spans = editable(text)
        choices = [self.threat.replacements(text[start:stop]) for start, stop in spans]

        def around(edits: dict[int, int], word: int) -> tuple[str, str]:
            """The edited text before a word, and after it."""
            before, after = text[: spans[word][0]], text[spans[word][1] :]
            for other in sorted(edits, reverse=True):
                (start, stop), new = spans[other], choices[other][edits[other]]
                if other < word:
                    before = before[:start] + new + before[stop:]
                else:
                    after = after[: start - spans[word][1]] + new + after[stop - spans[word][1] :]
            return before, after

        seen = yield [text, *(text[:start] + text[stop:] for start, stop in spans)], None
        order, best = np.argsort(-seen.merit[1:], kind="stable").tolist(), _Found({}, _one(seen, 0))
        left, share = self.queries, self.queries // self.threat.edits
        firsts: list[_Found] = [best]
        while firsts and left > 0:
            here = firsts.pop(0)
            while len(here.edits) < min(self.threat.edits, len(spans)):
                words, spent, each, size = [word for word in order if word not in here.edits], 0, [], 2
                # The likeliest words go first, and in growing groups, so that an easy input costs little.
                while words and spent < share and not (best.verdict.success[0] and not measuring):
                    group: list[int] = []
                    asked: list[str] = []
                    while words and len(group) < size and spent + len(asked) < share:
                        group.append(words.pop(0))
                        before, after = around(here.edits, group[-1])
                        asked += [before + new + after for new in choices[group[-1]]]
                    seen = yield asked, None
                    merit, start = seen.merit, 0
                    for word in group:
                        at = int(merit[start : start + len(choices[word])].argmax())
                        each.append(
                            (-merit[start + at], word, _Found({**here.edits, word: at}, _one(seen, start + at)))
                        )
                        start += len(choices[word])
                    best = max([best, *(one for _, _, one in each[-len(group) :])], key=_worth)
                    spent, size = spent + len(asked), 4 * size
                left -= spent
                if best.verdict.success[0] and not measuring:
                    yield [], best
                each.sort(key=lambda entry: entry[:2])
                if not here.edits:
                    order = [word for _, word, _ in each] + words
                    firsts = [one for _, _, one in each[1:3]] if self.threat.edits > 1 else []
                here = each[0][2]
        yield [], best


def _one(seen: Verdicts, at: int) -> Verdicts:
    return Verdicts(*(part[at : at + 1] for part in seen))


def _worth(found: _Found) -> tuple[bool, float]:
    return found.verdict.success[0], found.verdict.score[0]
