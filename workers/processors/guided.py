"""Structured output: the hard mask of a JSON schema, a regex, a grammar or a list of texts."""

import copy
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Self

import llguidance
import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, Field, field_validator
from torch import Tensor

from tandem.workers import limits
from tandem.workers.processors import grammars
from tandem.workers.processors.base import Tokens
from tandem.workers.processors.builtin import Builtin, Ids, Stage, StrictParams, as_ids, cells, keep_only, spread
from tandem.workers.request import ConstraintText

MASK_SECONDS = 0.25

Bits = NDArray[np.uint8]  # one bit per token, lowest first


@dataclass(frozen=True, slots=True)
class Forced:
    """The grammar dictates the next text. It is spelled as the model learned it, unless that token is banned."""

    usual: int
    spellings: Ids  # every token that the text starts with


class Guided(Builtin):
    """Keeps a matcher, but catches up from `tokens.output` on any call, so it may be called with any history."""

    pure = False
    version = f"1+llguidance-{llguidance.__version__}"
    stage = Stage.GRAMMAR
    translate: ClassVar[Callable[..., str]]  # from the value of its one parameter to llguidance's own form

    @classmethod
    def vet(cls, params: BaseModel) -> None:
        """Raise `ValueError` if it would not be safe to build an instance."""
        grammars.vet(cls.translate, *dict(params).values())

    def prepare(self) -> None:
        self._start = grammars.compiled(self.setting.vocabulary, type(self).translate, *dict(self.params).values())
        self._matcher = self._start.deep_copy()
        self._consumed: tuple[int, ...] = ()
        self._end_bits = _bits(self.setting.end_ids, self.setting.vocabulary.size)
        self._text_bits = self.setting.vocabulary.text_bits & ~self._end_bits

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def forced(self, tokens: Tokens) -> list[int]:
        """The tokens that must come next, unless another rule bans one of them."""
        forced = self._matcher.compute_ff_tokens() if self._catch_up(tokens.output) else []
        return forced[: next((i for i, token_id in enumerate(forced) if not self._is_text(token_id)), None)]

    def mask(self, tokens: Tokens) -> Bits | Forced:
        """The tokens that may come next."""
        if not self._catch_up(tokens.output):
            return self._nothing("the output so far breaks it")
        matcher = self._matcher
        if forced := matcher.compute_ff_tokens():
            spellings = self.setting.vocabulary.starts_of(matcher.compute_ff_bytes())
            return Forced(forced[0], as_ids([token_id for token_id in spellings if self._is_text(token_id)]))
        satisfied, start = matcher.is_accepting(), time.thread_time()
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8, len(self._text_bits)) & self._text_bits
        if matcher.is_error():
            return self._nothing(grammars.trouble(matcher))
        # llguidance's own limits let the masks of an ambiguous grammar grow slower without end, and the batch waits.
        if time.thread_time() - start > MASK_SECONDS:
            return self._nothing(f"a mask must take under {MASK_SECONDS} s of CPU time; make it less ambiguous")
        return bits | self._end_bits if satisfied else bits

    @classmethod
    def apply(cls, instances: Sequence[Self], tokens: Sequence[Tokens], logits: Tensor, rows: Sequence[int]) -> None:
        masks = {row: each.mask(seen) for row, each, seen in zip(rows, instances, tokens, strict=True)}
        if forced := {row: mask for row, mask in masks.items() if isinstance(mask, Forced)}:
            _force(logits, forced)
        if free := {row: mask for row, mask in masks.items() if not isinstance(mask, Forced)}:
            _restrict(logits, free)

    def _catch_up(self, output: tuple[int, ...]) -> bool:
        """Move the matcher to the end of `output`, if the grammar allows it."""
        if output[: len(self._consumed)] != self._consumed or self._matcher.is_error():
            self._matcher, self._consumed = self._start.deep_copy(), ()
        if fresh := list(output[len(self._consumed) :]):
            self._consumed = output[: len(self._consumed) + self._matcher.try_consume_tokens(fresh)]
        return len(self._consumed) == len(output)

    def _is_text(self, token_id: int) -> bool:
        return token_id < self.setting.vocabulary.size and bool(self._text_bits[token_id >> 3] >> (token_id & 7) & 1)

    def _nothing(self, why: str) -> Bits:
        self.why_empty = f"it leaves no token to choose: {why}"
        return np.zeros_like(self._text_bits)


class JsonSchema(Guided):
    """Make the answer one line of JSON that is valid under a schema."""

    translate = staticmethod(grammars.from_json_schema)

    class Params(StrictParams):
        text: ConstraintText = Field(alias="schema", description="A JSON Schema, as an object or as its text.")

        @field_validator("text", mode="before", json_schema_input_type=dict[str, Any] | str)
        @classmethod
        def _as_text(cls, value: Any) -> Any:
            return json.dumps(value, ensure_ascii=False, separators=(",", ":")) if isinstance(value, dict) else value


class Regex(Guided):
    """Make the whole answer match a regular expression."""

    translate = staticmethod(grammars.from_regex)

    class Params(StrictParams):
        pattern: ConstraintText


class Grammar(Guided):
    """Make the answer a sentence of a context-free grammar."""

    translate = staticmethod(grammars.from_grammar)

    class Params(StrictParams):
        grammar: ConstraintText = Field(description="Lark or GBNF.")


class AllowedTexts(Guided):
    """Make the answer one of the listed texts."""

    translate = staticmethod(grammars.from_texts)

    class Params(StrictParams):
        texts: tuple[ConstraintText, ...] = Field(min_length=1, max_length=limits.MAX_ALLOWED_TEXTS)


def _force(logits: Tensor, masks: dict[int, Forced]) -> None:
    rows, ids = list(masks), [mask.spellings for mask in masks.values()]
    width = logits.shape[1]
    # A usual token that is no spelling, such as one of the request's stop tokens, is as good as banned.
    usable = spread(logits, np.array([mask.usual in mask.spellings for mask in masks.values()]), ids)
    usual = spread(logits, np.array([row * width + min(mask.usual, width - 1) for row, mask in masks.items()]), ids)
    index = cells(logits, rows, ids)
    outranked = usable & (index != usual) & (logits.take(usual) > -torch.inf)
    keep_only(logits, rows, index, logits.take(index).masked_fill_(outranked, -torch.inf))


def _restrict(logits: Tensor, masks: dict[int, Bits]) -> None:
    width = logits.shape[1]
    packed = np.zeros((len(masks), (width + 7) // 8), np.int32)
    for line, bits in zip(packed, masks.values(), strict=True):
        line[: len(bits)] = bits[: len(line)]
    table = _byte_to_bias(logits.device)
    bias = torch.embedding(table, torch.from_numpy(packed).to(logits.device)).flatten(1)  # [rows, vocab]: 0 or -inf
    logits.index_add_(0, torch.tensor(list(masks), device=logits.device), bias[:, :width])


def _bits(token_ids: Sequence[int], size: int) -> Bits:
    bits = bytearray((size + 7) // 8)
    for token_id in token_ids:
        bits[token_id >> 3] |= 1 << (token_id & 7)
    return np.frombuffer(bits, np.uint8)


@cache
def _byte_to_bias(device: torch.device) -> Tensor:
    """[256, 8]: what each byte of a mask adds to its eight logits."""
    allowed = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return torch.from_numpy(np.where(allowed, 0, -np.inf).astype(np.float32)).to(device)
