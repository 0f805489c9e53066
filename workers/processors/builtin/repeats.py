"""Processors against repeated token sequences: a ban on repeated n-grams, and the DRY penalty."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from tandem.workers import limits
from tandem.workers.processors.base import Tokens
from tandem.workers.processors.builtin.base import NO_IDS, Builtin, Ids, Stage, StrictParams, add, ban
from tandem.workers.request import Several

MAX_MATCH = 64  # the longest repeat that is compared, in tokens
MAX_DRY_PENALTY = 1e9
MAX_BREAKERS = 64

Breaker = Annotated[str, Field(min_length=1, max_length=64)]


def continuations(history: Ids, longest: int) -> Iterator[Ids]:
    """For each suffix of `history`, of 0 to `longest` tokens: the tokens that followed its earlier occurrences."""
    positions = np.arange(len(history))
    yield history
    for length in range(1, min(longest, len(history)) + 1):
        positions = positions[positions >= length]
        positions = positions[history[positions - length] == history[-length]]
        if not len(positions):
            return
        yield history[positions]


class NoRepeatNgram(Builtin):
    """Ban any token that would complete an n-gram which is already in the prompt or the output."""

    stage = Stage.NGRAMS

    class Params(StrictParams):
        size: int = Field(ge=1, le=MAX_MATCH, description="Tokens in an n-gram.")

    def _banned(self, tokens: Tokens) -> Ids:
        found = list(continuations(self.history(tokens), self.params.size - 1))
        return found[-1] if len(found) == self.params.size else NO_IDS

    @classmethod
    def apply(cls, instances: Sequence[Self], tokens: Sequence[Tokens], logits: Tensor, rows: Sequence[int]) -> None:
        ban(logits, rows, [each._banned(seen) for each, seen in zip(instances, tokens, strict=True)])


class Dry(Builtin):
    """Don't repeat yourself: penalise a token that would extend a repeat, the more the longer the repeat."""

    stage = Stage.LISTED

    class Params(StrictParams):
        multiplier: float = Field(
            default=0.8, ge=0, le=limits.MAX_PENALTY, description="The penalty after a repeat of allowed_length."
        )
        base: float = Field(default=1.75, ge=1, le=16, description="Each further token multiplies the penalty by it.")
        allowed_length: int = Field(default=2, ge=1, le=MAX_MATCH, description="Longest repeat that costs nothing.")
        sequence_breakers: Several[Breaker] = Field(
            default=("\n", ":", '"', "*"),
            max_length=MAX_BREAKERS,
            description="A token that holds one of these is never part of a repeat.",
        )
        window: int | None = Field(default=None, ge=1, lt=2**32, description="Last tokens to search. Unset: all.")

    def prepare(self) -> None:
        self._breakers = [text.encode() for text in self.params.sequence_breakers]
        self._breaker_cache: dict[int, bool] = {}

    def _is_breaker(self, token_id: int) -> bool:
        if token_id not in self._breaker_cache:
            text = self.request_info.vocabulary.model_info.token_bytes.token(token_id)
            self._breaker_cache[token_id] = any(breaker in text for breaker in self._breakers)
        return self._breaker_cache[token_id]

    def _penalties(self, tokens: Tokens) -> tuple[Ids, NDArray[np.float64]]:
        params = self.params
        history = self.history(tokens)[-(params.window or 0) :]
        suffix = history[: -MAX_MATCH - 1 : -1].tolist()
        unbroken = next((at for at, token_id in enumerate(suffix) if self._is_breaker(token_id)), len(suffix))
        repeats: dict[int, int] = {}  # a token, and the longest repeat that it would extend
        for length, ids in enumerate(continuations(history, unbroken)):
            if length >= params.allowed_length:
                repeats |= {token: length for token in np.unique(ids).tolist() if not self._is_breaker(token)}
        amounts = [params.multiplier * params.base ** (length - params.allowed_length) for length in repeats.values()]
        return np.array(list(repeats), np.int64), -np.minimum(amounts, MAX_DRY_PENALTY)

    @classmethod
    def apply(cls, instances: Sequence[Self], tokens: Sequence[Tokens], logits: Tensor, rows: Sequence[int]) -> None:
        ids, amounts = zip(*(each._penalties(seen) for each, seen in zip(instances, tokens, strict=True)), strict=True)
        add(logits, rows, ids, amounts)
