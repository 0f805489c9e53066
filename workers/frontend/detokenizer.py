"""Incremental detokenization, with stop strings."""

import codecs
from collections.abc import Sequence
from functools import reduce

_FIRST_SYMBOL = 0xD800  # lone surrogates, which no decoded text holds


class Detokenizer:
    """Releases text as soon as it is whole characters and can no longer begin a stop string."""

    def __init__(
        self,
        stops: Sequence[str],
        *,
        strip_first_space: bool = False,
        already_sent: int = 0,
        keep_stop: bool = False,
        keep_special: bool = False,
    ) -> None:
        self._keep_stop, self.keep_special = keep_stop, keep_special
        self._stops = {stop: stop for stop in stops}  # each as it is looked for, and as it was given
        self._specials: dict[str, str] = {}  # those that a stop names, each with the character that stands for it
        self._strip = strip_first_space
        self._skip = already_sent
        self._undecoded = b""  # the start of a character
        self._unsent = ""

    def push(self, token_bytes: bytes, *, may_stop: bool = True) -> str | None:
        """Add one token's bytes. If that completes a stop string, cut the text there and return it."""
        data = self._undecoded + token_bytes
        fresh, used = codecs.utf_8_decode(data, "replace", False)
        self._undecoded = data[used:]
        if self._strip and fresh:
            fresh, self._strip = fresh.removeprefix(" "), False
        return self._add(fresh, may_stop)

    def push_special(self, name: bytes, *, may_stop: bool = True) -> str | None:
        """Add a special token. Even if it adds no text, a stop string that holds its whole name sees it."""
        if self.keep_special:
            return self.push(name, may_stop=may_stop)
        text = name.decode(errors="replace")
        if text not in self._specials:
            if not (text and any(text in stop for stop in self._stops.values())):
                return None
            self._specials[text] = chr(_FIRST_SYMBOL + len(self._specials))
            self._stops = {stop: stop for stop in self._stops.values()}
            for stop in list(self._stops):
                self._stops[reduce(lambda form, pair: form.replace(*pair), self._specials.items(), stop)] = stop
        return self._add(self._specials[text], may_stop)

    def push_end(self, text: bytes, name: bytes) -> None:
        """Add the token that ends the answer, which shows only as a stop string would."""
        if self._keep_stop:
            self.push(name if self.keep_special else text, may_stop=False)

    def _add(self, fresh: str, may_stop: bool) -> str | None:
        known = len(self._unsent)
        self._unsent += fresh
        if not (may_stop and fresh and self._stops):
            return None
        # The stop that ends first wins, so the text does not depend on where tokens are divided.
        starts = ((self._unsent.find(stop, max(0, known - len(stop) + 1)), stop) for stop in self._stops)
        first = min(((start + len(stop), start, stop) for start, stop in starts if start >= 0), default=None)
        if first is None:
            return None
        self._unsent = self._unsent[: first[0] if self._keep_stop else first[1]]
        return self._stops[first[2]]

    def take(self, *, final: bool = False) -> str:
        """The text that is safe to send. At the end that is all of it, except an incomplete last character."""
        cut = len(self._unsent) if final or not self._stops else min(map(self._partial_stop_start, self._stops))
        ready, self._unsent = self._unsent[:cut], self._unsent[cut:]
        ready = ready.translate(dict.fromkeys(map(ord, self._specials.values()))) if self._specials else ready
        fresh, self._skip = ready[self._skip :], max(0, self._skip - len(ready))
        return fresh

    def _partial_stop_start(self, stop: str) -> int:
        """Where the longest tail of the text starts that `stop` could still complete."""
        text = self._unsent
        at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
        while at >= 0 and not stop.startswith(text[at:]):
            at = text.find(stop[0], at + 1)
        return len(text) if at < 0 else at
