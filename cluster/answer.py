"""An answer, in parts that join to the whole. Fields mean what `inference.proto` says."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from tandem.workers.protocol import Finished, FinishReason, Job, Logprob, Origin, Piece, Progress
from tandem.workers.request import Message, ToolCall

if TYPE_CHECKING:
    from tandem.workers.frontend.chat.parser import AnswerParser

LARGE_ANSWER = 2048  # past this size, serialising on the event loop would stall other streams

Parsed = TypeVar("Parsed")
Reason = Literal["stop", "length", "tool_calls"]
REASONS: dict[int, Reason] = {
    FinishReason.STOP: "stop",
    FinishReason.LENGTH: "length",
    3: "tool_calls",
}  # by number on the wire
_ACCEPTED = Origin.ACCEPTED


@dataclass(slots=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    target_steps: int = 0
    migrations: int = 0
    reasoning_tokens: int = 0
    resumes: int = 0

    @property
    def acceptance(self) -> float | None:
        """The share of proposals that the target agreed with, if there were any."""
        return self.accepted_tokens / self.drafted_tokens if self.drafted_tokens else None


@dataclass(slots=True)
class Choice(Generic[Parsed]):
    """One answer, or in a stream the next piece of one. Its thought comes first, then its text, then its calls."""

    index: int = 0
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)
    finish_reason: Reason | None = None
    matched_stop: str = ""
    parsed: Parsed = None  # type: ignore[assignment]  # an instance of the client's `schema` class, if it gave one
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)  # in the first choice only

    @property
    def message(self) -> Message:
        """A whole answer as the next message of its conversation."""
        parts = {"content": self.text, "reasoning_content": self.reasoning_content, "tool_calls": self.tool_calls}
        return Message.model_validate({"role": "assistant", **parts})


@dataclass(slots=True)
class Answer:
    """A whole answer, or one part of a stream. Only the whole and the last part have `usage`."""

    request_id: str = ""
    choices: list[Choice[Any]] = field(default_factory=list)
    usage: Usage | None = None
    worker_id: str = ""
    unenforced: list[str] = field(default_factory=list)  # comes with the usage
    system_fingerprint: str = field(default="", kw_only=True)
    resume_token: bytes = field(default=b"", kw_only=True, compare=False, repr=False)

    @property
    def size(self) -> int:
        """Its tokens and logprobs, counted together."""
        size = 0
        for choice in self.choices:
            size += len(choice.token_ids)
            if choice.logprobs or choice.prompt_logprobs:
                size += sum(1 + len(own.top) for own in choice.logprobs + choice.prompt_logprobs)
        return size


def finite(logprob: float) -> float:
    """JSON has no infinity. OpenAI's API writes -9999 for a token that cannot be drawn."""
    return logprob if logprob > -9999 else -9999.0


def join(parts: Iterable[Answer]) -> Answer:
    """Consecutive parts of one stream as one, with its choices in order."""
    parts = list(parts)
    last = parts[-1] if parts else Answer()
    return replace(last, choices=_by_index(choice for part in parts for choice in part.choices))


def _as_choice(piece: Piece) -> Choice[Any]:
    choice: Choice[Any] = Choice(piece.index, piece.text, [*piece.token_ids], [*piece.logprobs], [*piece.origins])
    choice.prompt_logprobs += piece.prompt_logprobs
    if isinstance(piece, Finished):
        choice.finish_reason, choice.matched_stop = REASONS.get(piece.reason), piece.matched_stop
    return choice


def _by_index(pieces: Iterable[Choice[Any]]) -> list[Choice[Any]]:
    choices: dict[int, Choice[Any]] = {}
    for piece in pieces:
        if piece.index not in choices:
            choices[piece.index] = Choice(piece.index)
        choice = choices[piece.index]
        choice.text += piece.text
        choice.token_ids += piece.token_ids
        choice.logprobs += piece.logprobs
        choice.prompt_logprobs += piece.prompt_logprobs
        choice.origins += piece.origins
        choice.reasoning_content += piece.reasoning_content
        if piece.tool_calls:
            _add_calls(choice.tool_calls, piece.tool_calls)
        if piece.finish_reason:
            choice.finish_reason, choice.matched_stop = piece.finish_reason, piece.matched_stop
    return [choices[index] for index in sorted(choices)]


def _add_calls(calls: list[ToolCall], deltas: Iterable[ToolCall]) -> None:
    for delta in deltas:
        if calls and calls[-1].index == delta.index:
            calls[-1] = calls[-1].model_copy(update={"arguments": calls[-1].arguments + delta.arguments})
        else:
            calls.append(delta)


@dataclass(slots=True)
class Received:
    """What a client has read of a stream. With the request, it is all that any gateway needs to go on."""

    resume_token: bytes = b""
    token_ids: dict[int, list[int]] = field(default_factory=dict)  # by choice

    def add(self, part: Answer) -> None:
        self.resume_token = part.resume_token
        for choice in part.choices:
            self.token_ids.setdefault(choice.index, []).extend(choice.token_ids)


class JobProgress:
    """What has been received of one job: enough to sum its usage, and to go on with it on another worker."""

    def __init__(self, job: Job, parsers: Sequence["AnswerParser"] = ()) -> None:
        self.job = job
        self._parsers = parsers
        self.usage = Usage(prompt_tokens=len(job.prompt))
        self.token_ids: list[list[int]] = [[] for _ in range(job.request.n)]
        self.text_lengths = [0] * job.request.n  # of the engine's text, before it is parsed
        self.ended = [False] * job.request.n
        self.scored = 0
        self.started = self.finished = False

    def restore(self, choices: Sequence[Progress], scored: int, usage: Usage) -> None:
        """The reverse of `remainder`, for a job that began in another gateway. Its parsers have read the tokens."""
        self.token_ids = [list(choice.token_ids) for choice in choices]
        self.text_lengths = [choice.text_length for choice in choices]
        self.ended = [choice.finished for choice in choices]
        self.scored, self.usage, self.started = scored, usage, True

    def record(self, pieces: Iterable[Piece], worker_id: str = "", fingerprint: str = "") -> Answer:
        """Take in the next pieces, and give them back as one part of the answer."""
        pieces, usage = list(pieces), self.usage
        for piece in pieces:
            self.started = True
            self.token_ids[piece.index] += piece.token_ids
            self.text_lengths[piece.index] += len(piece.text)
            self.scored += len(piece.prompt_logprobs)
            usage.completion_tokens += len(piece.token_ids)
            usage.accepted_tokens += piece.origins.count(_ACCEPTED)
            usage.drafted_tokens += piece.drafted_tokens
            usage.target_steps += piece.target_steps
            # The choices share one prompt, and a later one, or a resumed one, may find what the first computed.
            if usage.completion_tokens == len(piece.token_ids):
                usage.cached_tokens = min(usage.cached_tokens + piece.cached_tokens, usage.prompt_tokens)
            if isinstance(piece, Finished):
                self.ended[piece.index] = True
                self.finished = all(self.ended)
        choices = list(map(self._parsed if self._parsers else _as_choice, pieces))
        if len(choices) > 1:
            choices = _by_index(choices)
        part = Answer(self.job.request.request_id, choices, None, worker_id, system_fingerprint=fingerprint)
        if self.finished:
            part.usage, part.unenforced = usage, list(self.job.unenforced)
        return part

    def _parsed(self, piece: Piece) -> Choice[Any]:
        parser, choice = self._parsers[piece.index], _as_choice(piece)
        events = parser.read(piece)
        choice.reasoning_content, choice.text, choice.tool_calls = (
            events.reasoning_content,
            events.text,
            events.tool_calls,
        )
        self.usage.reasoning_tokens += events.reasoning_tokens
        if choice.finish_reason == "stop" and parser.has_calls:
            choice.finish_reason = "tool_calls"
        return choice

    def remainder(self) -> Job:
        """The job, to go on from what has been received."""
        if not self.started:
            return self.job
        progress = tuple(map(Progress, map(tuple, self.token_ids), self.text_lengths, self.ended))
        return replace(self.job, progress=progress, scored=self.scored)
