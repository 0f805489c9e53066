"""An answer, in parts that join to the whole. Fields mean what `inference.proto` says."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, TypeVar

from tandem.workers.protocol import Finished, FinishReason, Job, Logprob, Origin, Piece, Progress

LARGE_ANSWER = 2048  # past this size, serialising on the event loop would stall other streams

Parsed = TypeVar("Parsed")
Reason = Literal["stop", "length"]
REASONS: dict[int, Reason] = {FinishReason.STOP: "stop", FinishReason.LENGTH: "length"}


@dataclass(slots=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    target_steps: int = 0
    migrations: int = 0

    @property
    def acceptance(self) -> float | None:
        """The share of proposals that the target agreed with, if there were any."""
        return self.accepted_tokens / self.drafted_tokens if self.drafted_tokens else None


@dataclass(slots=True)
class Choice(Generic[Parsed]):
    """One answer, or in a stream the next piece of one."""

    index: int = 0
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)
    finish_reason: Reason | None = None
    matched_stop: str = ""
    parsed: Parsed = None  # type: ignore[assignment]  # an instance of the client's `schema` class, if it gave one


@dataclass(slots=True)
class Answer:
    """A whole answer, or one part of a stream. Only the whole and the last part have `usage`."""

    request_id: str = ""
    choices: list[Choice[Any]] = field(default_factory=list)
    usage: Usage | None = None
    worker_id: str = ""

    @property
    def size(self) -> int:
        """Its tokens and logprobs, counted together."""
        return sum(len(c.token_ids) + sum(1 + len(own.top) for own in c.logprobs) for c in self.choices)


def finite(logprob: float) -> float:
    """JSON has no infinity. OpenAI's API writes -9999 for a token that cannot be drawn."""
    return logprob if logprob > -9999 else -9999.0


def join(parts: Iterable[Answer]) -> Answer:
    """Consecutive parts of one stream as one, with its choices in order."""
    parts = list(parts)
    last = parts[-1] if parts else Answer()
    return replace(last, choices=_by_index(choice for part in parts for choice in part.choices))


def _by_index(pieces: Iterable[Choice[Any] | Piece]) -> list[Choice[Any]]:
    choices: dict[int, Choice[Any]] = {}
    for piece in pieces:
        if piece.index not in choices:
            choices[piece.index] = Choice(piece.index)
        choice = choices[piece.index]
        choice.text += piece.text
        choice.token_ids += piece.token_ids
        choice.logprobs += piece.logprobs
        choice.origins += piece.origins
        if isinstance(piece, Finished):
            choice.finish_reason, choice.matched_stop = REASONS.get(piece.reason), piece.matched_stop
        elif isinstance(piece, Choice) and piece.finish_reason:
            choice.finish_reason, choice.matched_stop = piece.finish_reason, piece.matched_stop
    return [choices[index] for index in sorted(choices)]


class JobProgress:
    """What has been received of one job: enough to sum its usage, and to go on with it on another worker."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.usage = Usage(prompt_tokens=len(job.prompt))
        self._token_ids: list[list[int]] = [[] for _ in range(job.request.n)]
        self._text_lengths = [0] * job.request.n
        self._open = set(range(job.request.n))
        self.started = False

    @property
    def finished(self) -> bool:
        return not self._open

    def record(self, pieces: Iterable[Piece], worker_id: str = "") -> Answer:
        """Take in the next pieces, and give them back as one part of the answer."""
        pieces, usage = list(pieces), self.usage
        for piece in pieces:
            self.started = True
            self._token_ids[piece.index] += piece.token_ids
            self._text_lengths[piece.index] += len(piece.text)
            usage.completion_tokens += len(piece.token_ids)
            usage.accepted_tokens += piece.origins.count(Origin.ACCEPTED)
            usage.drafted_tokens += piece.drafted_tokens
            usage.target_steps += piece.target_steps
            # The choices share one prompt, and a later one, or a resumed one, may find what the first computed.
            if usage.completion_tokens == len(piece.token_ids):
                usage.cached_tokens = min(usage.cached_tokens + piece.cached_tokens, usage.prompt_tokens)
            if isinstance(piece, Finished):
                self._open.discard(piece.index)
        return Answer(self.job.request.request_id, _by_index(pieces), usage if self.finished else None, worker_id)

    def remainder(self) -> Job:
        """The job, to go on from what has been received."""
        if not self.started:
            return self.job
        progress = tuple(
            Progress(tuple(token_ids), length, index not in self._open)
            for index, (token_ids, length) in enumerate(zip(self._token_ids, self._text_lengths, strict=True))
        )
        return replace(self.job, progress=progress)
