"""Structured output: the hard mask of a JSON schema, a regex, a grammar or a list of texts."""

import copy
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from typing import Any, ClassVar, Self

import llguidance
import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, Field, field_validator
from torch import Tensor

from tandem.workers import limits
from tandem.workers.processors.base import Tokens
from tandem.workers.processors.builtin.base import Builtin, Ids, Stage, StrictParams, as_ids, cells, keep_only, spread
from tandem.workers.processors.grammar import compiler
from tandem.workers.processors.grammar.jump_forward import Scout
from tandem.workers.request import ConstraintText, Several

MASK_SECONDS = 0.25
CATCH_UP_SECONDS = 0.001  # more for each token that a call has to catch up on, as after a failover
_REFUEL_TOKENS = 16

Bits = NDArray[np.uint8]  # one bit per token, lowest first


@dataclass(frozen=True, slots=True)
class Forced:
    """The grammar dictates the next text. It is spelled as the model learned it, unless that token is banned."""

    usual: int
    spellings: Ids  # every token that the text starts with


class _Stuck(Exception):
    """Why the constraint has no token to offer."""


class Guided(Builtin):
    """Keeps a matcher, but catches up from `tokens.output` on any call, so it may be called with any history."""

    pure = False
    version = f"2+llguidance-{llguidance.__version__}"
    stage = Stage.GRAMMAR
    translate: ClassVar[Callable[..., str]]  # from the value of its one parameter to llguidance's own form

    @classmethod
    def check_compile_limits(cls, params: BaseModel) -> None:
        """Raise `ValueError` if it would not be safe to build an instance."""
        compiler.check_compile_limits(cls.translate, *dict(params).values())

    def prepare(self) -> None:
        constraint = type(self).translate, *dict(self.params).values()
        self._start = compiler.compiled(self.setting.vocabulary, *constraint)
        self._byte_start = compiler.compiled_for_bytes(*constraint)
        self._rewind()
        self._end_bits = _bits(self.setting.end_ids, self.setting.vocabulary.size)
        self._text_bits = self.setting.vocabulary.text_bits & ~self._end_bits

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._matcher, twin._scout = self._matcher.deep_copy(), self._scout.fork()
        return twin

    def forced(self, tokens: Tokens) -> list[int]:
        """The tokens that must come next, unless another rule bans one of them."""
        try:
            self._catch_up(tokens.output)
        except _Stuck:
            return []
        forced = list(takewhile(self._is_text, self._scout.tokens(self.setting.vocabulary, tokens.output)))
        return forced[: self._matcher.validate_tokens(forced)]

    def mask(self, tokens: Tokens) -> Bits | Forced:
        """The tokens that may come next."""
        try:
            self._catch_up(tokens.output)
            mask = self._mask(tokens.output)
            self._check_time()
        except _Stuck as why:
            self.why_empty = f"it leaves no token to choose: {why}"
            return np.zeros_like(self._text_bits)
        return mask

    @classmethod
    def apply(cls, instances: Sequence[Self], tokens: Sequence[Tokens], logits: Tensor, rows: Sequence[int]) -> None:
        masks = {row: each.mask(seen) for row, each, seen in zip(rows, instances, tokens, strict=True)}
        if forced := {row: mask for row, mask in masks.items() if isinstance(mask, Forced)}:
            _force(logits, forced)
        if free := {row: mask for row, mask in masks.items() if not isinstance(mask, Forced)}:
            _restrict(logits, free)

    def _mask(self, output: tuple[int, ...]) -> Bits | Forced:
        vocabulary, satisfied = self.setting.vocabulary, self._matcher.is_accepting()
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8, len(self._text_bits)) & self._text_bits
        self._check_limits()
        if satisfied:
            return bits | self._end_bits
        if forced := self._scout.tokens(vocabulary, output):
            spellings = list(filter(self._is_text, vocabulary.starts_of(self._scout.text)))
            # The scout only picks among spellings. What is allowed is for the model's own matcher to say.
            if bits.tobytes() == _bits(spellings, vocabulary.size).tobytes():
                return Forced(forced[0], as_ids(spellings))
        return bits

    def _rewind(self) -> None:
        self._matcher, self._scout = self._start.deep_copy(), Scout(self._byte_start)
        self._consumed: tuple[int, ...] = ()

    def _catch_up(self, output: tuple[int, ...]) -> None:
        """Start the call's clock, move to the end of `output`, and look ahead from there."""
        self._deadline = time.thread_time() + MASK_SECONDS
        if output[: len(self._consumed)] != self._consumed or self._matcher.is_error() or self._scout.failed:
            self._rewind()
        done, vocabulary = len(self._consumed), self.setting.vocabulary
        self._deadline += CATCH_UP_SECONDS * (len(output) - done)
        try:
            for token_id in output[done:]:
                if token_id >= vocabulary.size or not self._matcher.try_consume_tokens([token_id]):
                    self._matcher.compute_bitmask()  # a lexer at its limit turns all tokens down, and says so only here
                    self._check_limits()
                    raise _Stuck("the output so far breaks it")
                self._scout.follow(vocabulary.text_of([token_id]))
                done += 1
                if (len(output) - done) % _REFUEL_TOKENS == _REFUEL_TOKENS - 1:
                    # The lexer's allowance of work runs from one mask to the next, however many tokens lie between.
                    self._matcher.compute_bitmask()
                    self._scout.look(self._check_time)
                self._check_time()
        finally:
            self._consumed = output[:done]
        self._scout.look(self._check_time)

    def _check_limits(self) -> None:
        if self._matcher.is_error() or self._scout.failed:
            raise _Stuck(compiler.trouble(self._matcher if self._matcher.is_error() else self._scout.matcher))

    def _check_time(self) -> None:
        # llguidance's own limits let the masks of an ambiguous grammar grow slower without end, and the batch waits.
        if time.thread_time() > self._deadline:
            raise _Stuck(f"a mask must take under {MASK_SECONDS} s of CPU time; make it less ambiguous")

    def _is_text(self, token_id: int) -> bool:
        return token_id < self.setting.vocabulary.size and bool(self._text_bits[token_id >> 3] >> (token_id & 7) & 1)


class JsonSchema(Guided):
    """Make the answer one line of JSON that is valid under a schema."""

    translate = staticmethod(compiler.from_json_schema)

    class Params(StrictParams):
        text: ConstraintText = Field(alias="schema", description="A JSON Schema, as an object or as its text.")

        @field_validator("text", mode="before", json_schema_input_type=dict[str, Any] | str)
        @classmethod
        def _as_text(cls, value: Any) -> Any:
            return json.dumps(value, ensure_ascii=False, separators=(",", ":")) if isinstance(value, dict) else value


class Regex(Guided):
    """Make the whole answer match a regular expression."""

    translate = staticmethod(compiler.from_regex)

    class Params(StrictParams):
        pattern: ConstraintText


class Grammar(Guided):
    """Make the answer a sentence of a context-free grammar."""

    translate = staticmethod(compiler.from_grammar)

    class Params(StrictParams):
        grammar: ConstraintText = Field(description="Lark or GBNF.")


class AllowedTexts(Guided):
    """Make the answer one of the listed texts."""

    translate = staticmethod(compiler.from_texts)

    class Params(StrictParams):
        texts: Several[ConstraintText] = Field(min_length=1, max_length=limits.MAX_ALLOWED_TEXTS)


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
