"""Where an answer's thought begins and ends, from its tokens alone. Masks, stops and the parser all follow this."""

import codecs
import copy
import re
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import Self

from tandem.workers.chat_format import AnswerLayout
from tandem.workers.checkpoint.token_bytes import TokenBytes

MAX_GAP_TOKENS = 2  # of white space between a thought and a constrained answer
MAX_INDENT = 4  # characters of white space before a thought
_FIRST_SYMBOL = 0xD800


class Markers:
    """Writes each marker token as a lone surrogate. No decoded text holds one, so spelling a marker gives no marker."""

    def __init__(self, names: Mapping[int, str]) -> None:
        self.symbols = {token: chr(_FIRST_SYMBOL + rank) for rank, token in enumerate(names)}
        self.ids = {symbol: token for token, symbol in self.symbols.items()}
        self._by_name = {names[token]: symbol for token, symbol in self.symbols.items()}
        self._names = {ord(symbol): name for name, symbol in self._by_name.items()}
        self._any = re.compile("|".join(map(re.escape, sorted(self._by_name, key=len, reverse=True))) or "(?!)")

    def encode(self, text: str) -> str:
        return self._any.sub(lambda match: self._by_name[match[0]], text)

    def decode(self, text: str) -> str:
        return text.translate(self._names)

    def split(self, encoded: str) -> Iterator[str | int]:
        """Its runs of text and its markers' ids, in order."""
        return (self.ids.get(part, part) for part in re.split("([\ud800-\udfff])", encoded) if part)


def overlap(text: str, marker: str) -> int:
    """The length of the longest end of `text` that `marker` could still complete."""
    return next((size for size in range(min(len(text), len(marker) - 1), 0, -1) if text.endswith(marker[:size])), 0)


class Phase(Enum):
    START = auto()  # the tokens so far may still open a thought
    THOUGHT = auto()
    GAP = auto()  # between a thought and a constrained answer
    ANSWER = auto()


class ThoughtTracker:
    def __init__(self, layout: AnswerLayout, token_bytes: TokenBytes) -> None:
        self.markers = Markers(layout.markers)
        self.read = 0  # tokens
        self.answer_start = 0  # the position of the answer's first token, if no more of a thought or a gap comes
        self.has_thought = layout.thought_is_open
        self.thought_tokens = 0  # between the markers
        self._layout, self._bytes_of = layout, token_bytes.text
        self._open, self._close = map(self.markers.encode, layout.thought or ("", ""))
        # A grammar for tools writes the answer's opening itself. A client's constraint does not know of it.
        self._lead = ""
        if layout.answer_openings and layout.text_is_constrained and not layout.calls:
            self._lead = self.markers.encode(layout.answer_openings[0])
        self.phase = Phase.THOUGHT if layout.thought_is_open else Phase.START
        if not (self._open or self._lead):
            self.phase = Phase.ANSWER
        self._held, self._held_tokens, self._undecoded, self._gap = "", 0, b"", 0

    def copy(self) -> Self:
        return copy.copy(self)

    def push(self, token: int) -> tuple[str, str]:
        """What the token adds to the thought and to the answer, with markers encoded."""
        self.read += 1
        if token in self.markers.symbols:
            text, self._undecoded = self.markers.symbols[token], b""
        else:
            data = self._undecoded + self._bytes_of(token)
            text, used = codecs.utf_8_decode(data, "replace", False)
            self._undecoded = data[used:]
        return self.push_text(text)

    def push_text(self, text: str) -> tuple[str, str]:
        if self.phase is Phase.START:
            return self._start(text)
        if self.phase is Phase.THOUGHT:
            return self._think(text, 1)
        return "", self._skip_gap(text) if self.phase is Phase.GAP else text

    def flush(self) -> tuple[str, str]:
        """At the end, what was held back as the possible start of a marker."""
        held, self._held = self._held, ""
        if self.phase is Phase.THOUGHT:
            return "" if held[:1] in self.markers.ids else held, ""
        return "", "" if self._lead else held

    @property
    def may_answer(self) -> bool:
        """Whether the answer's constraint may take the next token."""
        return self.phase is Phase.ANSWER or (self.phase is not Phase.THOUGHT and not self._lead)

    @property
    def takes_white_space(self) -> bool:
        return self.phase is Phase.GAP and not self._lead

    def expected(self) -> list[str]:
        """The rest of each marker that may come next, before the thought or after it."""
        if self.phase is Phase.START:
            opening = [(self._open, self._held), (self._open.strip(), self._held.lstrip())]
        else:
            opening = []
        candidates = [*opening, (self._lead, self._held)]
        return [marker[len(held) :] for marker, held in candidates if marker.startswith(held) and marker != held]

    def closing(self) -> str:
        """The rest of the thought's close, if it must come now: the budget is spent, or its first marker has come."""
        budget = self._layout.thinking_budget
        is_spent = budget is not None and self.thought_tokens + self._held_tokens >= budget
        if self.phase is Phase.THOUGHT and (is_spent or self._held[:1] in self.markers.ids):
            return self._close[len(self._held) :]
        return ""

    def _start(self, text: str) -> tuple[str, str]:
        self._held += text
        bare, opening = self._held.lstrip(), self._open.strip()
        if opening and len(self._held) - len(bare) <= MAX_INDENT:
            if bare.startswith(opening):
                self.phase, self.has_thought, self._held = Phase.THOUGHT, True, ""
                return self._think(bare[len(opening) :], 0)
            if opening.startswith(bare):
                return "", ""
        return "", self._follow_lead()

    def _think(self, text: str, tokens: int) -> tuple[str, str]:
        thought, closed, rest = (self._held + text).partition(self._close)
        cut = len(thought) - (0 if closed else overlap(thought, self._close))
        thought, self._held = thought[:cut], thought[cut:]
        self._held_tokens += tokens
        if thought or not (closed or self._held):  # tokens that hold nothing but the close are not the thought's
            self.thought_tokens, self._held_tokens = self.thought_tokens + self._held_tokens, 0
        if not closed:
            return thought, ""
        self.answer_start = self.read
        self.phase = Phase.GAP if self._layout.has_grammar else Phase.ANSWER
        return thought, "" if self._layout.has_grammar else rest  # a constraint starts with a whole token

    def _skip_gap(self, text: str) -> str:
        if not self._lead and text and not text.strip(" \t\r\n") and not self._undecoded:
            self.answer_start, self._gap = self.read, self._gap + 1
            self.phase = Phase.GAP if self._gap < MAX_GAP_TOKENS else Phase.ANSWER
            return ""
        self._held += text
        return self._follow_lead()

    def _follow_lead(self) -> str:
        if self._lead and self._lead.startswith(self._held):
            if self._lead != self._held:
                return ""
            self.answer_start, self._held = self.read, ""
        self.phase, held, self._held = Phase.ANSWER, self._held, ""
        return held
