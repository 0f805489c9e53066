"""Hard masks that need no text: the allowed token ids, and the end tokens before the minimum length."""

from collections.abc import Sequence
from typing import Self

import torch
from pydantic import Field
from torch import Tensor

from tandem.workers import limits
from tandem.workers.processors.base import TokenId, Tokens
from tandem.workers.processors.builtin.base import (
    Builtin,
    Constant,
    Stage,
    StrictParams,
    as_ids,
    constant_index,
    flat_index,
    keep_only,
)
from tandem.workers.request import Count, Several


class AllowedTokenIds(Builtin):
    """Allow only the listed tokens. The answer can end only if an end token is among them."""

    stage = Stage.ALLOWED_IDS
    reads_tokens = False

    class Params(StrictParams):
        token_ids: Several[TokenId] = Field(min_length=1, max_length=limits.MAX_ALLOWED_TOKEN_IDS)

    def prepare(self) -> None:
        self._ids = Constant(as_ids(list(set(self.params.token_ids))))

    @classmethod
    def apply(cls, instances: Sequence[Self], tokens: Sequence[Tokens], logits: Tensor, rows: Sequence[int]) -> None:
        index = constant_index(logits, rows, [each._ids for each in instances])
        keep_only(logits, rows, index, logits.take(index))


class MinTokens(Builtin):
    """Ban the end tokens until the output has this many tokens, unless nothing else is left."""

    stage = Stage.MIN_TOKENS
    reads_tokens = False

    class Params(StrictParams):
        count: Count

    def prepare(self) -> None:
        self._ends = as_ids(self.request_info.end_ids)

    @classmethod
    def apply(cls, instances: Sequence[Self], tokens: Sequence[Tokens], logits: Tensor, rows: Sequence[int]) -> None:
        short = [i for i, each in enumerate(instances) if tokens[i].view.produced < each.params.count]
        if not short:
            return
        index = flat_index(logits, [rows[i] for i in short], [instances[i]._ends for i in short])
        ends = logits.take(index)
        logits.put_(index, torch.full_like(ends, -torch.inf))
        emptied = logits.amax(1) == -torch.inf
        logits.put_(index, torch.where(emptied[index // logits.shape[1]], ends, -torch.inf))
