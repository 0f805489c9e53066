"""From one choice's tokens to its thought, its text and its calls. However they are cut, the parts join to the same.

A gateway runs it to make the answer. A worker runs it too, to find a stop string in the text alone.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field

from tandem.workers.chat_format import CallSyntax
from tandem.workers.checkpoint.model_info import ModelInfo
from tandem.workers.frontend.chat.call_parser import CallParser
from tandem.workers.frontend.detokenizer import Detokenizer
from tandem.workers.processors.thought import Phase, ThoughtTracker, overlap
from tandem.workers.protocol import Finished, FinishReason, Job, Piece
from tandem.workers.request import ToolCall


@dataclass(slots=True)
class Events:
    """What is new in each part of the answer."""

    reasoning_content: str = ""
    text: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning_tokens: int = 0


class _Trimmed:
    """Holds white space back until something follows it."""

    def __init__(self) -> None:
        self.held = ""

    def __call__(self, text: str) -> str:
        text = self.held + text
        ready = text.rstrip()
        self.held = text[len(ready) :]
        return ready


class AnswerParser:
    def __init__(self, job: Job, index: int, model_info: ModelInfo) -> None:
        assert job.layout
        self._job, self._index, self._layout, self._token_bytes = job, index, job.layout, model_info.token_bytes
        self._ends = {*job.request.stop_token_ids, *(() if job.request.ignore_eos else model_info.end_token_ids)}
        self._tracker = ThoughtTracker(job.layout, model_info.token_bytes)
        self._markers, is_free = self._tracker.markers, not job.layout.text_is_constrained
        starts_turn = is_free and not job.request.continue_final_message
        self._text = Detokenizer(
            job.request.stop if is_free else (),
            strip_first_space=starts_turn and self._token_bytes.adds_prefix_space,
            keep_stop=is_free and job.request.include_stop_str_in_output,
            keep_special=is_free and job.request.skip_special_tokens is False,
        )
        self._thought, self._has_thought, self._counted = "", False, 0
        self._trim_thought, self._trim_text = _Trimmed(), _Trimmed()
        self._held, self._skips_space, self._may_stop = "", False, True
        self._calls: CallParser | None = None
        self._stop: str | None = None
        self._end: int | None = None  # the token that ended the answer
        self._preamble_end = ""
        self._read: Callable[[], None] = self._read_start
        encode = self._markers.encode
        self._triggers = {encode(syntax.trigger): syntax for syntax in job.layout.calls if syntax.trigger}
        self._heads = {
            encode((syntax.open + name + syntax.after_name).lstrip()): syntax
            for syntax in job.layout.calls
            if not syntax.trigger
            for name in job.layout.tools
        }

    @property
    def has_calls(self) -> bool:
        return bool(self._calls and self._calls.ids)

    def push(self, token: int) -> str | None:
        """Add a token that does not end the answer. Returns the stop string that it completes, if any."""
        self._add(*self._tracker.push(token))
        is_special = not (self._token_bytes.text(token) or token in self._markers.symbols)
        if is_special and not (self._calls or self._stop):
            self._add_special(self._token_bytes.token(token))
        return self._stop

    def read(self, piece: Piece) -> Events:
        """The events of an engine's next piece."""
        tokens, is_last = piece.token_ids, isinstance(piece, Finished)
        stopped = isinstance(piece, Finished) and piece.reason is FinishReason.STOP and not piece.matched_stop
        if stopped and tokens and tokens[-1] in self._ends:
            tokens, self._end = tokens[:-1], tokens[-1]
        for token in tokens:
            if self.push(token):
                break
        if not (piece.token_ids or self._tracker.read):  # an engine that gives text alone
            self._add(*self._tracker.push_text(self._markers.encode(piece.text)))
        return self.take(final=is_last)

    def take(self, *, final: bool = False) -> Events:
        if final and not self._stop:
            self._add(*self._tracker.flush())
            in_header = self._read == self._read_start and self._layout.answer_openings and self._layout.has_grammar
            if not (self._calls or in_header):
                self._write(self._held)
            self._held = ""
            if self._end is not None and not (self._calls or self._tracker.phase is Phase.THOUGHT):
                self._text.push_end(self._token_bytes.text(self._end), self._token_bytes.token(self._end))
        text = self._text.take(final=final or self._calls is not None)
        if self._layout.calls and not self._layout.text_is_constrained:  # white space before calls is no text
            text = self._trim_text(text) + (self._trim_text.held if final and not self._calls else "")
        thought, self._thought = self._trim_thought(self._thought), ""
        counted, self._counted = self._counted, self._tracker.thought_tokens
        return Events(thought, text, self._calls.take() if self._calls else [], self._counted - counted)

    def _add(self, thought: str, answer: str) -> None:
        self._may_stop = self._tracker.read > self._job.request.min_tokens
        if thought := self._visible(thought if self._has_thought else thought.lstrip()):
            self._thought, self._has_thought = self._thought + thought, True
        if answer:
            self._held += answer
            self._read()

    def _add_special(self, name: bytes) -> None:
        if self._tracker.phase is Phase.THOUGHT:
            self._add(name.decode() if self._job.request.skip_special_tokens is False else "", "")
        elif self._text.keep_special:
            self._add("", name.decode())  # after any text that is held back
        else:
            self._stop = self._text.push_special(name, may_stop=self._may_stop)

    def _read_start(self) -> None:
        """What comes only in place of text, or before it."""
        layout, encode = self._layout, self._markers.encode
        self._skips_space |= self._tracker.has_thought and not layout.text_is_constrained
        heads = self._heads | (self._triggers if layout.text_is_constrained else {})
        openings = [*map(encode, layout.answer_openings), *map(encode, (layout.preamble or ())[:1])]
        if layout.text_is_constrained and not layout.calls:
            openings = []  # the tracker has read it
        bare = self._held.lstrip()
        for head, syntax in heads.items():
            if bare.startswith(head):
                return self._begin_calls(syntax)
        if opening := next((each for each in openings if bare.startswith(each)), None):
            self._held = bare[len(opening) :]
            if layout.preamble and opening == encode(layout.preamble[0]):
                self._preamble_end = encode(layout.preamble[1])
        elif any(each.startswith(bare) for each in (*heads, *openings)):
            return None
        self._read = self._read_text
        return self._read_text()

    def _read_text(self) -> None:
        is_free = not self._layout.text_is_constrained
        ends = [self._preamble_end] if self._preamble_end else list(self._triggers) if is_free else []
        at, end = min(((self._held.find(end), end) for end in ends if end in self._held), default=(-1, ""))
        if not end:
            at = len(self._held) - max((overlap(self._held, end) for end in ends), default=0)
        text, self._held = self._held[:at], self._held[at:]
        self._write(text)
        if end in self._triggers and not self._stop:
            self._begin_calls(self._triggers[end])
        elif end and not self._stop:
            self._held, self._preamble_end, self._read = self._held[len(end) :], "", self._read_start
            self._read_start()

    def _begin_calls(self, syntax: CallSyntax) -> None:
        self._calls = CallParser(syntax, self._markers, self._layout.tools, self._make_id)
        self._read = self._read_calls
        self._read_calls()

    def _read_calls(self) -> None:
        assert self._calls
        self._calls.feed(self._held)
        self._held = ""

    def _write(self, encoded: str) -> None:
        for part in self._markers.split(encoded):
            if self._stop:
                return
            if isinstance(part, int) and not self._token_bytes.text(part):
                self._stop = self._text.push_special(self._token_bytes.token(part), may_stop=self._may_stop)
                continue
            text = self._layout.markers[part] if isinstance(part, int) else part
            if text := text.lstrip() if self._skips_space else text:
                self._skips_space = False
                self._stop = self._text.push(text.encode(), may_stop=self._may_stop)

    def _visible(self, encoded: str) -> str:
        parts = self._markers.split(encoded)
        return "".join(self._token_bytes.text(part).decode() if isinstance(part, int) else part for part in parts)

    def _make_id(self) -> str:
        """It follows from the prompt, the seed and the call's place, so a seeded answer is the same in its ids too."""
        assert self._calls
        job = self._job
        is_repeatable = job.request.seed is not None or job.request.temperature == 0
        source = (job.prompt, job.request.seed) if is_repeatable else job.first_id or job.id
        place = source, self._index, len(self._calls.ids)
        return "call_" + hashlib.blake2b(repr(place).encode(), digest_size=12).hexdigest()
