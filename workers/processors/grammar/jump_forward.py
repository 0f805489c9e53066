"""The text that a constraint forces next, found in a bounded number of steps.

llguidance's own search follows a forced run to its end in one call, and a small grammar can force gigabytes.
So that search is off, and a second matcher, whose tokens are single bytes, walks a little way ahead of the answer.
"""

import codecs
import copy
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Self

from llguidance import LLMatcher

from tandem.workers.processors.vocabulary import Vocabulary

AHEAD_BYTES = 64

_ALL_BYTES = 2**256 - 1


class Scout:
    """Stands at the end of `text`. What it finds follows from the answer's bytes, however they were handed to it."""

    def __init__(self, start: LLMatcher) -> None:
        self.matcher = start.deep_copy()
        self.text = b""  # forced, and not yet written
        self.then: int | None = None  # one bit per byte that may follow `text`; None until it has looked
        self._lost = start.is_error()  # the grammar counts or names the model's tokens, which bytes cannot mimic

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.matcher = self.matcher.deep_copy()
        return twin

    @property
    def failed(self) -> bool:
        return not self._lost and self.matcher.is_error()

    def follow(self, written: bytes) -> None:
        """Take the next bytes of the answer."""
        known, fresh = written[: len(self.text)], written[len(self.text) :]
        self._lost = self._lost or not self.text.startswith(known)
        self.text = self.text[len(known) :]
        if fresh and not self._lost:
            self.then = None
            self._lost = self.matcher.try_consume_tokens(list(fresh)) < len(fresh) and not self.matcher.is_error()

    def look(self, check_time: Callable[[], None]) -> None:
        """Walk on while one byte alone can follow, until `text` is `AHEAD_BYTES` long."""
        if self._lost:
            self.text, self.then = b"", 0
            return
        while True:
            if self.then is None:
                self.then = int.from_bytes(self.matcher.compute_bitmask(), "little")
            # The end token's bit lies above those of the bytes, and a text that may end forces nothing.
            if self.then.bit_count() != 1 or self.then > _ALL_BYTES or len(self.text) >= AHEAD_BYTES:
                return
            byte = self.then.bit_length() - 1
            self.matcher.consume_token(byte)
            self.text, self.then = self.text + bytes([byte]), None
            check_time()

    def tokens(self, vocabulary: Vocabulary, output: Sequence[int]) -> tuple[int, ...]:
        """The usual tokens of the text that it has found, short of any that what follows could merge with."""
        if not self.text:
            return ()
        begun: tuple[int, ...] = ()  # the tokens of a character that the output stops in the middle of
        while len(begun) < len(output) and (vocabulary.text_of(begun) + self.text)[0] & 0xC0 == 0x80:
            begun = tuple(output[-len(begun) - 1 :])
        return _settled(vocabulary, begun, self.text, self.then or 0)


@lru_cache(maxsize=4096)
def _settled(vocabulary: Vocabulary, begun: tuple[int, ...], text: bytes, then: int) -> tuple[int, ...]:
    whole_characters = codecs.getincrementaldecoder("utf-8")("replace").decode(vocabulary.text_of(begun) + text)
    usual = tuple(vocabulary.spell(whole_characters))
    ids = usual[len(begun) :]
    if usual[: len(begun)] != begun or not text.startswith(vocabulary.text_of(ids)):
        ids = tuple(vocabulary.spell_greedily(text))
    open_from = next((at for at in range(len(text)) if vocabulary.bytes_after(text[at:]) & then), len(text))
    ends = accumulate(len(vocabulary.text_of([token_id])) for token_id in ids)
    return tuple(token_id for token_id, end in zip(ids, ends, strict=True) if end <= open_from)
