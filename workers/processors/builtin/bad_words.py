"""Words and phrases that must not be written."""

from collections.abc import Sequence
from typing import Self

from pydantic import Field
from torch import Tensor

from tandem.workers import limits
from tandem.workers.processors.base import Tokens
from tandem.workers.processors.builtin.base import Builtin, Ids, Stage, StrictParams, as_ids, ban
from tandem.workers.request import BadWord, Several


class BadWords(Builtin):
    """Ban each word's canonical token sequence, with and without a leading space, over prompt and output."""

    stage = Stage.BAD_WORDS

    class Params(StrictParams):
        words: Several[BadWord] = Field(min_length=1, max_length=limits.MAX_BAD_WORDS)

    def prepare(self) -> None:
        self._banned_after: dict[tuple[int, ...], list[int]] = {}
        for *prefix, last in {ids for word in self.params.words for ids in self._tokenizations(word)}:
            self._banned_after.setdefault(tuple(prefix), []).append(last)
        self._prefix_lengths = sorted({len(prefix) for prefix in self._banned_after})

    def _tokenizations(self, word: str) -> set[tuple[int, ...]]:
        vocabulary = self.request_info.vocabulary
        bare = word.lstrip(" ") or word
        variants = (vocabulary.canonical_tokens(text) or vocabulary.encode(text) for text in {word, bare, f" {bare}"})
        return {tuple(ids) for ids in variants if ids and max(ids) < vocabulary.size}

    def _banned(self, tokens: Tokens) -> Ids:
        longest = max(self._prefix_lengths, default=0) or 1
        tail = tuple(tokens.view.last(longest))
        prefixes = (tail[len(tail) - length :] for length in self._prefix_lengths if length <= len(tail))
        return as_ids([last for prefix in prefixes for last in self._banned_after.get(prefix, ())])

    @classmethod
    def apply(cls, instances: Sequence[Self], tokens: Sequence[Tokens], logits: Tensor, rows: Sequence[int]) -> None:
        ban(logits, rows, [each._banned(seen) for each, seen in zip(instances, tokens, strict=True)])
