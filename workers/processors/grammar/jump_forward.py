"""Jump-forward decoding: the text that a constraint forces next, found in a bounded number of steps.

llguidance's own search follows a forced run to its end in one call, and a small grammar can force gigabytes.
So that search is off, and a second matcher, whose tokens are single bytes, runs up to 64 bytes ahead of the output.
"""

import codecs
import copy
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Self

from llguidance import LLMatcher

from tandem.workers.processors.vocabulary import Vocabulary

LOOKAHEAD_BYTES = 64

_ALL_BYTES = 2**256 - 1


class JumpForward:
    """The matcher has consumed the output and `text`. Results depend on the output's bytes, not on its tokens."""

    def __init__(self, start: LLMatcher, consume_byte: Callable[[LLMatcher, int], bool] | None = None) -> None:
        self._consume_byte = consume_byte or _try_consume
        self.matcher = start.deep_copy()
        self.text = b""  # forced, and not yet written
        self.next_bytes: int | None = None  # one bit per byte that may follow `text`; None until computed
        self._disabled = start.is_error()  # the grammar counts or names the model's tokens, which a byte matcher cannot

    def fork(self) -> Self:
        forked = copy.copy(self)
        forked.matcher = self.matcher.deep_copy()
        return forked

    @property
    def failed(self) -> bool:
        return not self._disabled and self.matcher.is_error()

    def consume(self, written: bytes) -> None:
        """Advance past the next bytes of the output."""
        known, fresh = written[: len(self.text)], written[len(self.text) :]
        self._disabled = self._disabled or not self.text.startswith(known)
        self.text = self.text[len(known) :]
        if fresh and not self._disabled:
            self.next_bytes = None
            if not all(self._consume_byte(self.matcher, byte) for byte in fresh):
                self.matcher.compute_bitmask()  # a lexer at its limit rejects all bytes, and reports it only here
                self._disabled = not self.matcher.is_error()

    def extend(self) -> None:
        """Append to `text` while exactly one byte can follow, up to `LOOKAHEAD_BYTES`."""
        if self._disabled or self.matcher.is_error():
            self.text, self.next_bytes = b"", 0
            return
        while True:
            if self.next_bytes is None:
                self.next_bytes = int.from_bytes(self.matcher.compute_bitmask(), "little")
            # The end token's bit lies above those of the bytes, and a text that may end forces nothing.
            if self.next_bytes.bit_count() != 1 or self.next_bytes > _ALL_BYTES or len(self.text) >= LOOKAHEAD_BYTES:
                return
            byte = self.next_bytes.bit_length() - 1
            self._consume_byte(self.matcher, byte)
            self.text, self.next_bytes = self.text + bytes([byte]), None

    def tokens(self, vocabulary: Vocabulary, output: Sequence[int]) -> tuple[int, ...]:
        """The canonical tokens of `text`, without the last ones if they could merge with the bytes that follow."""
        if not self.text:
            return ()
        partial: tuple[int, ...] = ()  # the tokens of a character that is incomplete at the end of the output
        while len(partial) < len(output) and (vocabulary.text_of(partial) + self.text)[0] & 0xC0 == 0x80:
            partial = tuple(output[-len(partial) - 1 :])
        return _stable_tokens(vocabulary, partial, self.text, self.next_bytes or 0)


def _try_consume(matcher: LLMatcher, byte: int) -> bool:
    return bool(matcher.try_consume_tokens([byte]))


@lru_cache(maxsize=4096)
def _stable_tokens(vocabulary: Vocabulary, partial: tuple[int, ...], text: bytes, next_bytes: int) -> tuple[int, ...]:
    whole_characters = codecs.getincrementaldecoder("utf-8")("replace").decode(vocabulary.text_of(partial) + text)
    canonical = tuple(vocabulary.tokenize(whole_characters))
    ids = canonical[len(partial) :]
    if canonical[: len(partial)] != partial or not text.startswith(vocabulary.text_of(ids)):
        ids = tuple(vocabulary.tokenize_greedily(text))
    stable_end = next((at for at in range(len(text)) if vocabulary.bytes_after(text[at:]) & next_bytes), len(text))
    ends = accumulate(len(vocabulary.text_of([token_id])) for token_id in ids)
    return tuple(token_id for token_id, end in zip(ids, ends, strict=True) if end <= stable_end)
