"""Structured output: the hard mask of a JSON schema, a regex, a grammar or a list of texts."""

import copy
import json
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
from tandem.workers.processors.grammar import compiler, matchers, translation
from tandem.workers.processors.grammar.cursor import Cursor
from tandem.workers.processors.grammar.tracker import Tracker
from tandem.workers.processors.history import View
from tandem.workers.processors.vocabulary import Vocabulary
from tandem.workers.request import ConstraintText, Several
from tandem.workers.transfer import upload

_CHARACTER_TOKENS = 3  # the most that an incomplete character can span

Bits = NDArray[np.uint8]  # one bit per token, lowest first


@dataclass(frozen=True, slots=True)
class Forced:
    """The grammar forces the next text. Only its canonical token is allowed, or every prefix if that is banned."""

    canonical: int  # the first token of the tokenizer's own encoding
    prefixes: NDArray[np.int64]  # every token that the text starts with


class Guided(Builtin):
    """Keeps a matcher, but catches up with the output on any call, so it may be called with any history."""

    pure = False
    version = f"3+llguidance-{llguidance.__version__}"
    stage = Stage.GRAMMAR
    translate: ClassVar[Callable[..., str]]  # from the value of its one parameter to llguidance's own form

    @classmethod
    def checked(cls, vocabulary: Vocabulary, params: BaseModel) -> str:
        """What `RequestInfo.grammar` should be. Raises `ValueError` if no instance can safely be built."""
        return compiler.checked(vocabulary, cls.translate, *dict(params).values())

    def prepare(self) -> None:
        vocabulary = self._vocabulary = self.request_info.vocabulary
        [source] = dict(self.params).values()
        grammar = self.request_info.grammar or compiler.translated(vocabulary, type(self).translate, source)
        compiled = compiler.compiled(vocabulary, grammar)
        self._tracker = Tracker(compiled)
        self._end_bits = vocabulary.bits(self.request_info.end_ids)
        # An ordinary stop token is text until the constraint is satisfied. A special token must be named by its id.
        named = {*compiled.named_tokens} - {*self.request_info.end_ids}
        layout = self.request_info.layout
        self._text_bits = vocabulary.text_bits | vocabulary.bits([*named, *(layout.markers if layout else ())])

    def fork(self) -> Self:
        forked = copy.copy(self)
        forked._tracker = self._tracker.fork()
        return forked

    def ready(self, tokens: Tokens) -> bool:
        """Whether `mask` would return at once. If not, this has done a bounded part of its work."""
        return self._tracker.ready(tokens.view)

    def forced(self, tokens: Tokens) -> list[int]:
        """The jump-forward tokens: they must come next, unless another processor bans one of them."""
        cursor = self._tracker.cursor(tokens.view)
        if cursor is None or cursor.broken or self._tracker.private:
            return []
        cursor.jump_forward.extend()
        forced = list(takewhile(self._is_text, self._forced_tokens(cursor, tokens.view)))
        return forced[: cursor.matcher.validate_tokens(forced)]

    def is_satisfied(self, tokens: Tokens) -> bool:
        """Whether the answer may end here."""
        cursor = self._tracker.cursor(tokens.view)
        return cursor is not None and bool(cursor.mask()) and cursor.satisfied and not cursor.broken

    def mask(self, tokens: Tokens) -> Bits | Forced:
        """The tokens that may come next."""
        if (cursor := self._tracker.cursor(tokens.view)) is None:
            return self._nothing("its masks are too costly to compute for proposals")
        vocabulary = self._vocabulary
        bits = np.frombuffer(cursor.mask(), np.uint8, len(self._text_bits)) & self._text_bits
        if cursor.at_limit:
            return self._nothing(matchers.error_message(cursor.matcher))
        if cursor.broken:
            return self._nothing("the output so far breaks it")
        if cursor.satisfied:
            return bits | self._end_bits
        if forced := self._forced_tokens(cursor, tokens.view):
            prefixes = list(filter(self._is_text, vocabulary.prefix_tokens(cursor.jump_forward.text)))
            # Jump-forward only chooses a tokenization. The token-level matcher decides what is allowed.
            if bits.tobytes() == vocabulary.bits(prefixes).tobytes():
                return Forced(forced[0], as_ids(prefixes))
        return bits

    @classmethod
    def apply(cls, instances: Sequence[Self], tokens: Sequence[Tokens], logits: Tensor, rows: Sequence[int]) -> None:
        masks = {row: each.mask(seen) for row, each, seen in zip(rows, instances, tokens, strict=True)}
        if forced := {row: mask for row, mask in masks.items() if isinstance(mask, Forced)}:
            _apply_forced(logits, forced)
        if free := {row: mask for row, mask in masks.items() if not isinstance(mask, Forced)}:
            _apply_bitmasks(logits, free)

    def _forced_tokens(self, cursor: Cursor, view: View) -> tuple[int, ...]:
        return cursor.jump_forward.tokens(self._vocabulary, view.last(min(view.produced, _CHARACTER_TOKENS)))

    def _nothing(self, reason: str) -> Bits:
        self.no_token_message = f"it leaves no token to choose: {reason}"
        return np.zeros_like(self._text_bits)

    def _is_text(self, token_id: int) -> bool:
        return token_id < self._vocabulary.size and bool(self._text_bits[token_id >> 3] >> (token_id & 7) & 1)


class JsonSchema(Guided):
    """Make the answer one line of JSON that is valid under a schema."""

    translate = staticmethod(translation.from_json_schema)

    class Params(StrictParams):
        text: ConstraintText = Field(alias="schema", description="A JSON Schema, as an object or as its text.")

        @field_validator("text", mode="before", json_schema_input_type=dict[str, Any] | str)
        @classmethod
        def _as_text(cls, value: Any) -> Any:
            return json.dumps(value, ensure_ascii=False, separators=(",", ":")) if isinstance(value, dict) else value


class Regex(Guided):
    """Make the whole answer match a regular expression."""

    translate = staticmethod(translation.from_regex)

    class Params(StrictParams):
        pattern: ConstraintText


class Grammar(Guided):
    """Make the answer a sentence of a context-free grammar."""

    translate = staticmethod(translation.from_grammar)

    class Params(StrictParams):
        grammar: ConstraintText = Field(description="Lark or GBNF.")


class AllowedTexts(Guided):
    """Make the answer one of the listed texts."""

    translate = staticmethod(translation.from_texts)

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
    bias = torch.embedding(table, upload(packed, logits.device)).flatten(1)  # [rows, vocab]: 0 or -inf
    logits.index_add_(0, upload(list(masks), logits.device), bias[:, :width])


@cache
def _byte_to_bias(device: torch.device) -> Tensor:
    """[256, 8]: what each byte of a mask adds to its eight logits."""
    allowed = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return upload(np.where(allowed, 0, -np.inf).astype(np.float32), device)
