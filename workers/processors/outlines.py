"""Outlines' own regex and JSON processors. This module needs the `outlines` package, which is optional."""

import copy
import json
from functools import lru_cache
from typing import Any, Self

import numpy as np
import torch
from outlines.backends.outlines_core import OutlinesCoreLogitsProcessor
from outlines_core import Index, Vocabulary
from outlines_core.json_schema import build_regex_from_schema
from pydantic import BaseModel, Field
from torch import Tensor

from tandem.workers.checkpoint.hf_types import PreTrainedTokenizerBase
from tandem.workers.checkpoint.token_bytes import TokenBytes
from tandem.workers.errors import InvalidRequest
from tandem.workers.processors.base import LogitsProcessor, Tokens

CACHED_INDEXES = 16


class _Outlines(LogitsProcessor):
    _seen: int  # tokens of the output that the inner processor has consumed

    def __init__(self, tokenizer: PreTrainedTokenizerBase, params: Any) -> None:
        super().__init__(tokenizer, params)
        try:
            self._index = _index(tokenizer, self.regex())
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"Outlines refuses it: {error}") from None
        self._restart()

    def regex(self) -> str:
        raise NotImplementedError

    def __call__(self, tokens: Tokens, logits: Tensor) -> Tensor:
        row = logits.cpu().numpy()
        if tokens.output and self._inner.is_first_token:  # a fork, which starts partway through the output
            self._inner(np.array(tokens.prompt[-1:]), row.copy())
        for skipped in tokens.output[self._seen : -1]:
            self._inner._guides[0].advance(skipped, return_tokens=False)
        self._seen = len(tokens.output)
        return torch.from_numpy(self._inner(np.array((tokens.output or tokens.prompt)[-1:]), row))

    def fork(self) -> Self:
        """A deep copy would serialize the whole index at every step. Replaying the output is faster."""
        forked = copy.copy(self)
        forked._restart()
        return forked

    def _restart(self) -> None:
        # Its torch kernel goes through torch.compile, which needs a C++ compiler on every worker.
        self._inner = OutlinesCoreLogitsProcessor(self._index, "numpy")
        self._seen = 0


class OutlinesRegex(_Outlines):
    """Make the answer match a regular expression, with Outlines."""

    class Params(BaseModel):
        pattern: str

    def regex(self) -> str:
        return str(self.params.pattern)


class OutlinesJson(_Outlines):
    """Make the answer JSON under a schema, with Outlines."""

    class Params(BaseModel):
        json_schema: dict[str, Any] = Field(alias="schema")
        whitespace_pattern: str | None = None

    def regex(self) -> str:
        return str(build_regex_from_schema(json.dumps(self.params.json_schema), self.params.whitespace_pattern))


@lru_cache(maxsize=CACHED_INDEXES)
def _index(tokenizer: PreTrainedTokenizerBase, regex: str) -> Index:
    return Index(regex, _vocabulary(tokenizer))


@lru_cache(maxsize=2)
def _vocabulary(tokenizer: PreTrainedTokenizerBase) -> Vocabulary:
    token_bytes = TokenBytes(tokenizer, len(tokenizer))
    ids: dict[Any, list[int]] = {}
    for token_id in range(len(tokenizer)):
        if token_id != tokenizer.eos_token_id and (text := token_bytes.text(token_id)):
            ids.setdefault(text, []).append(token_id)
    return Vocabulary(tokenizer.eos_token_id, ids)
