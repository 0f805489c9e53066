"""An answer as every door gives it: in parts that join to the whole. Fields mean what `inference.proto` says."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from tandem.workers.protocol import Finished, FinishReason, Job, Logprob, Origin, Piece, Progress

LARGE_ANSWER = 2048  # past this size, serialising on the event loop would stall other streams


@dataclass(slots=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    target_steps: int = 0
    migrations: int = 0


@dataclass(slots=True)
class Choice:
    index: int = 0
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    matched_stop: str = ""

    def extend(self, more: "Choice | Piece") -> None:
        self.text += more.text
        self.token_ids += more.token_ids
        self.logprobs += more.logprobs
        self.origins += more.origins
        if isinstance(more, Finished):
            self.finish_reason, self.matched_stop = more.reason, more.matched_stop
        elif isinstance(more, Choice) and more.finish_reason:
            self.finish_reason, self.matched_stop = more.finish_reason, more.matched_stop


@dataclass(slots=True)
class Answer:
    """A whole answer, or one part of a stream. Only the whole and the last part have `usage`."""

    request_id: str = ""
    choices: list[Choice] = field(default_factory=list)
    usage: Usage | None = None
    worker_id: str = ""

    @property
    def size(self) -> int:
        """Its tokens and logprobs, counted together."""
        return sum(len(c.token_ids) + sum(1 + len(own.top) for own in c.logprobs) for c in self.choices)


def join(parts: Iterable[Answer]) -> Answer:
    """Consecutive parts of one stream as one, with its choices in order."""
    parts = list(parts)
    last = parts[-1] if parts else Answer()
    return replace(last, choices=_by_index(choice for part in parts for choice in part.choices))


def _by_index(pieces: Iterable[Choice | Piece]) -> list[Choice]:
    choices: dict[int, Choice] = {}
    for piece in pieces:
        if piece.index not in choices:
            choices[piece.index] = Choice(piece.index)
        choices[piece.index].extend(piece)
    return [choices[index] for index in sorted(choices)]


class Ledger:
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
