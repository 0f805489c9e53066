"""Incremental detokenization, with stop strings."""

import codecs
from collections.abc import Sequence

_Utf8 = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Releases text as soon as it is whole characters and can no longer begin a stop string."""

    def __init__(self, stops: Sequence[str], *, strip_first_space: bool = False, already_sent: int = 0) -> None:
        self._stops = stops
        self._strip = strip_first_space
        self._skip = already_sent
        self._decoder = _Utf8(errors="replace")
        self._unsent = ""

    def push(self, token_bytes: bytes, *, may_stop: bool = True) -> str | None:
        """Add one token's bytes. If that completes a stop string, cut the text there and return it."""
        fresh = self._decoder.decode(token_bytes)
        if self._strip and fresh:
            fresh, self._strip = fresh.removeprefix(" "), False
        known = len(self._unsent)
        self._unsent += fresh
        if not (may_stop and fresh):
            return None
        # The stop that ends first wins, so the text does not depend on where tokens are divided.
        starts = ((self._unsent.find(stop, max(0, known - len(stop) + 1)), stop) for stop in self._stops)
        first = min(((start + len(stop), start, stop) for start, stop in starts if start >= 0), default=None)
        if first is None:
            return None
        self._unsent = self._unsent[: first[1]]
        return first[2]

    def take(self, *, final: bool = False) -> str:
        """The text that is safe to send. At the end that is all of it, except an incomplete last character."""
        cut = min(map(self._partial_stop_start, () if final else self._stops), default=len(self._unsent))
        ready, self._unsent = self._unsent[:cut], self._unsent[cut:]
        fresh, self._skip = ready[self._skip :], max(0, self._skip - len(ready))
        return fresh

    def _partial_stop_start(self, stop: str) -> int:
        """Where the longest tail of the text starts that `stop` could still complete."""
        text = self._unsent
        at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
        while at >= 0 and not stop.startswith(text[at:]):
            at = text.find(stop[0], at + 1)
        return len(text) if at < 0 else at
