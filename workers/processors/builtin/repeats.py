"""Processors against repeated token sequences: a ban on repeated n-grams, and the DRY penalty."""

from collections.abc import Sequence
from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from tandem.workers import limits
from tandem.workers.processors.base import Tokens
from tandem.workers.processors.builtin.base import NO_IDS, Builtin, Ids, Stage, StrictParams, add, ban
from tandem.workers.processors.builtin.indexes import MAX_MATCH, Repeats
from tandem.workers.request import Several

MAX_DRY_PENALTY = 1e9
MAX_BREAKERS = 64

Breaker = Annotated[str, Field(min_length=1, max_length=64)]


class NoRepeatNgram(Builtin):
    """Ban any token that would complete an n-gram which is already in the prompt or the output."""

    stage = Stage.NGRAMS

    class Params(StrictParams):
        size: int = Field(ge=1, le=MAX_MATCH, description="Tokens in an n-gram.")

    def _banned(self, tokens: Tokens) -> Ids:
        ids, lengths = tokens.view.index_of(Repeats).at(tokens.view)
        return ids[lengths >= self.params.size - 1].astype(np.int64)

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
        params = self.params
        amounts = [params.multiplier * params.base ** (n - params.allowed_length) for n in range(MAX_MATCH + 1)]
        self._amounts = -np.minimum(amounts, MAX_DRY_PENALTY)  # by the repeat's length

    def _is_breaker(self, token_id: int) -> bool:
        if token_id not in self._breaker_cache:
            text = self.request_info.vocabulary.model_info.token_bytes.token(token_id)
            self._breaker_cache[token_id] = any(breaker in text for breaker in self._breakers)
        return self._breaker_cache[token_id]

    def _penalties(self, tokens: Tokens) -> tuple[Ids, NDArray[np.float64]]:
        params, view = self.params, tokens.view
        ids, lengths = view.index_of(Repeats).at(view)
        start = max(0, len(ids) - (params.window or len(ids)))
        at = np.flatnonzero(lengths[start:] >= params.allowed_length)  # also the longest repeat within the window
        if not len(at):
            return NO_IDS, self._amounts[:0]
        repeats = np.minimum(lengths[start:][at], at)
        suffix = view.last(int(repeats.max()))[::-1]
        unbroken = next((back for back, token_id in enumerate(suffix) if self._is_breaker(token_id)), len(suffix))
        pairs = np.sort(ids[start:][at].astype(np.int64) << 8 | np.minimum(repeats, unbroken))
        pairs = pairs[np.append(pairs[1:] >> 8 != pairs[:-1] >> 8, True)]  # each token with its longest repeat
        pairs = pairs[pairs & 255 >= params.allowed_length]
        pairs = pairs[[not self._is_breaker(token_id) for token_id in (pairs >> 8).tolist()]]
        return pairs >> 8, self._amounts[pairs & 255]

    @classmethod
    def apply(cls, instances: Sequence[Self], tokens: Sequence[Tokens], logits: Tensor, rows: Sequence[int]) -> None:
        ids, amounts = zip(*(each._penalties(seen) for each, seen in zip(instances, tokens, strict=True)), strict=True)
        add(logits, rows, ids, amounts)
