"""A position in a grammar: llguidance's matcher after some tokens, and the text that is forced from there."""

import copy
from functools import cache
from typing import Self

from llguidance import LLExecutor, LLMatcher

from tandem.workers.processors.grammar import matchers
from tandem.workers.processors.grammar.compiler import Compiled
from tandem.workers.processors.grammar.jump_forward import JumpForward


class Cursor:
    """On the lexer that all requests with its grammar share, within the limits of the step loop."""

    def __init__(self, compiled: Compiled) -> None:
        self._vocabulary = compiled.vocabulary
        self.matcher, self.jump_forward = self._start(compiled)
        self.broken = False  # by a token that the grammar does not allow
        self.satisfied = False  # whether the answer may end here; set by `mask`
        self._mask: bytes | None = None

    @property
    def at_limit(self) -> bool:
        return self.matcher.is_error() or self.jump_forward.failed

    def fork(self) -> Self:
        forked = copy.copy(self)
        forked.matcher, forked.jump_forward = self.matcher.deep_copy(), self.jump_forward.fork()
        return forked

    def mask(self) -> bytes:
        """One bit for each token that may come next."""
        if self._mask is None:
            self._mask = self.matcher.compute_bitmask()
            self.satisfied = self.matcher.is_accepting()
            self.jump_forward.extend()
        return self._mask

    def advance(self, token_id: int) -> None:
        if token_id < self._vocabulary.size and self._consume(token_id):
            self._mask = None
            self.jump_forward.consume(self._vocabulary.text_of([token_id]))
        else:
            self._mask, self.broken = None, True
            self.mask()  # a lexer at its limit rejects all tokens, and reports it only here

    def _start(self, compiled: Compiled) -> tuple[LLMatcher, JumpForward]:
        return compiled.matcher.deep_copy(), JumpForward(compiled.byte_matcher)

    def _consume(self, token_id: int) -> bool:
        return bool(self.matcher.try_consume_tokens([token_id]))


class PrivateCursor(Cursor):
    """Compiles the grammar again for itself, so its limits are reached at a point that depends on its tokens alone.

    Its calls can take seconds, and release the GIL.
    """

    @property
    def at_limit(self) -> bool:
        return self.matcher.is_error()  # at the byte matcher's, jump-forward just ends

    def _start(self, compiled: Compiled) -> tuple[LLMatcher, JumpForward]:
        matcher, byte_matcher = (
            LLMatcher(tokenizer, compiled.grammar, log_level=0, limits=matchers.LIMITS)
            for tokenizer in (compiled.vocabulary.ll_tokenizer, matchers.BYTES)
        )
        return matcher, JumpForward(byte_matcher, _consume_without_gil)

    def _consume(self, token_id: int) -> bool:
        return bool(self.mask()[token_id >> 3] >> (token_id & 7) & 1) and _consume_without_gil(self.matcher, token_id)


def _consume_without_gil(matcher: LLMatcher, token_id: int) -> bool:
    """llguidance releases it only for a batch of two or more."""
    executor, filler = _batch_parts()
    return executor.consume_token_par([(matcher, token_id), (filler.deep_copy(), 0)])[0]


@cache
def _batch_parts() -> tuple[LLExecutor, LLMatcher]:
    return LLExecutor(2), matchers.byte_matcher(lark_grammar="start: /(?s:.)/")
