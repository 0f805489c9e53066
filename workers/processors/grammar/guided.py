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
from tandem.workers.processors.builtin.base import Builtin, Stage, StrictParams, as_ids, flat_index, keep_only, per_id
from tandem.workers.processors.grammar import compiler
from tandem.workers.processors.grammar.jump_forward import JumpForward
from tandem.workers.request import ConstraintText, Several

MASK_SECONDS = 0.25
CATCH_UP_SECONDS = 0.001  # more for each token that a call has to catch up on, as after a failover
_MASK_INTERVAL = 16  # while catching up, a mask is computed after this many tokens

Bits = NDArray[np.uint8]  # one bit per token, lowest first


@dataclass(frozen=True, slots=True)
class Forced:
    """The grammar forces the next text. Only its canonical token is allowed, or every prefix if that is banned."""

    canonical: int  # the first token of the tokenizer's own encoding
    prefixes: NDArray[np.int64]  # every token that the text starts with


class _NoValidToken(Exception):
    """The constraint allows no token. The message says why."""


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
        self._vocabulary = self.request_info.vocabulary
        constraint = type(self).translate, *dict(self.params).values()
        self._start = compiler.compiled(self._vocabulary, *constraint)
        self._byte_start = compiler.compiled_for_bytes(*constraint)
        self._reset()
        self._end_bits = self._vocabulary.bits(self.request_info.end_ids)
        # A grammar for tools names its markers by id. An ordinary stop token is text until the constraint is satisfied.
        layout = self.request_info.layout
        self._text_bits = self._vocabulary.text_bits | self._vocabulary.bits(layout.markers if layout else ())

    def fork(self) -> Self:
        forked = copy.copy(self)
        forked._matcher, forked._jump_forward = self._matcher.deep_copy(), self._jump_forward.fork()
        return forked

    def forced(self, tokens: Tokens) -> list[int]:
        """The jump-forward tokens: they must come next, unless another processor bans one of them."""
        try:
            self._catch_up(tokens.output)
        except _NoValidToken:
            return []
        forced = list(takewhile(self._is_text, self._jump_forward.tokens(self._vocabulary, tokens.output)))
        return forced[: self._matcher.validate_tokens(forced)]

    def is_satisfied(self, tokens: Tokens) -> bool:
        """Whether the answer may end here."""
        try:
            self._catch_up(tokens.output)
        except _NoValidToken:
            return False
        return self._matcher.is_accepting()

    def mask(self, tokens: Tokens) -> Bits | Forced:
        """The tokens that may come next."""
        try:
            self._catch_up(tokens.output)
            mask = self._mask(tokens.output)
            self._check_time()
        except _NoValidToken as reason:
            self.no_token_message = f"it leaves no token to choose: {reason}"
            return np.zeros_like(self._text_bits)
        return mask

    @classmethod
    def apply(cls, instances: Sequence[Self], tokens: Sequence[Tokens], logits: Tensor, rows: Sequence[int]) -> None:
        masks = {row: each.mask(seen) for row, each, seen in zip(rows, instances, tokens, strict=True)}
        if forced := {row: mask for row, mask in masks.items() if isinstance(mask, Forced)}:
            _apply_forced(logits, forced)
        if free := {row: mask for row, mask in masks.items() if not isinstance(mask, Forced)}:
            _apply_bitmasks(logits, free)

    def _mask(self, output: tuple[int, ...]) -> Bits | Forced:
        vocabulary, satisfied = self._vocabulary, self._matcher.is_accepting()
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8, len(self._text_bits)) & self._text_bits
        self._check_errors()
        if satisfied:
            return bits | self._end_bits
        if forced := self._jump_forward.tokens(vocabulary, output):
            prefixes = list(filter(self._is_text, vocabulary.prefix_tokens(self._jump_forward.text)))
            # Jump-forward only chooses a tokenization. The token-level matcher decides what is allowed.
            if bits.tobytes() == vocabulary.bits(prefixes).tobytes():
                return Forced(forced[0], as_ids(prefixes))
        return bits

    def _reset(self) -> None:
        self._matcher, self._jump_forward = self._start.deep_copy(), JumpForward(self._byte_start)
        self._consumed: tuple[int, ...] = ()

    def _catch_up(self, output: tuple[int, ...]) -> None:
        """Set the call's deadline, consume the rest of `output`, and find the text that is forced after it."""
        self._deadline = time.thread_time() + MASK_SECONDS
        if output[: len(self._consumed)] != self._consumed or self._matcher.is_error() or self._jump_forward.failed:
            self._reset()
        done, vocabulary = len(self._consumed), self._vocabulary
        self._deadline += CATCH_UP_SECONDS * (len(output) - done)
        try:
            for token_id in output[done:]:
                if token_id >= vocabulary.size or not self._matcher.try_consume_tokens([token_id]):
                    self._matcher.compute_bitmask()  # a lexer at its limit rejects all tokens, and reports it only here
                    self._check_errors()
                    raise _NoValidToken("the output so far breaks it")
                self._jump_forward.consume(vocabulary.text_of([token_id]))
                done += 1
                if (len(output) - done) % _MASK_INTERVAL == _MASK_INTERVAL - 1:
                    # Only a mask resets llguidance's `step_lexer_fuel`, however many tokens were consumed.
                    self._matcher.compute_bitmask()
                    self._jump_forward.extend(self._check_time)
                self._check_time()
        finally:
            self._consumed = output[:done]
        self._jump_forward.extend(self._check_time)

    def _check_errors(self) -> None:
        if self._matcher.is_error() or self._jump_forward.failed:
            failed = self._matcher if self._matcher.is_error() else self._jump_forward.matcher
            raise _NoValidToken(compiler.error_message(failed))

    def _check_time(self) -> None:
        # llguidance's own limits do not bound the time of an ambiguous grammar's mask, and the batch waits for it.
        if time.thread_time() > self._deadline:
            raise _NoValidToken(f"a mask must take under {MASK_SECONDS} s of CPU time; make it less ambiguous")

    def _is_text(self, token_id: int) -> bool:
        return token_id < self._vocabulary.size and bool(self._text_bits[token_id >> 3] >> (token_id & 7) & 1)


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


def _apply_forced(logits: Tensor, masks: dict[int, Forced]) -> None:
    rows, ids = list(masks), [mask.prefixes for mask in masks.values()]
    width = logits.shape[1]
    # A canonical token that is not among the prefixes counts as banned.
    usable = per_id(logits, np.array([mask.canonical in mask.prefixes for mask in masks.values()]), ids)
    canonical_indices = np.array([row * width + min(mask.canonical, width - 1) for row, mask in masks.items()])
    canonical = per_id(logits, canonical_indices, ids)
    index = flat_index(logits, rows, ids)
    banned = usable & (index != canonical) & (logits.take(canonical) > -torch.inf)
    keep_only(logits, rows, index, logits.take(index).masked_fill_(banned, -torch.inf))


def _apply_bitmasks(logits: Tensor, masks: dict[int, Bits]) -> None:
    width = logits.shape[1]
    packed = np.zeros((len(masks), (width + 7) // 8), np.int32)
    for line, bits in zip(packed, masks.values(), strict=True):
        line[: len(bits)] = bits[: len(line)]
    table = _byte_to_bias(logits.device)
    bias = torch.embedding(table, torch.from_numpy(packed).to(logits.device)).flatten(1)  # [rows, vocab]: 0 or -inf
    logits.index_add_(0, torch.tensor(list(masks), device=logits.device), bias[:, :width])


@cache
def _byte_to_bias(device: torch.device) -> Tensor:
    """[256, 8]: what each byte of a mask adds to its eight logits."""
    allowed = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return torch.from_numpy(np.where(allowed, 0, -np.inf).astype(np.float32)).to(device)
