"""All that a worker actor knows of its engine: jobs go in, typed outputs come out."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import ClassVar, Protocol

from tandem.workers.chat_format import AnswerLayout
from tandem.workers.config import EngineConfig
from tandem.workers.errors import RequestError
from tandem.workers.request import Request

BLOCK_SIZE = 16  # tokens in a block of the KV cache


@dataclass(frozen=True, slots=True)
class Progress:
    """How far one choice had come when its job left a worker."""

    token_ids: tuple[int, ...] = ()  # every token received, its text held back or not
    text_length: int = 0  # characters already sent
    finished: bool = False


@dataclass(frozen=True, slots=True)
class Job:
    """A request that is checked, tokenized and ready for any worker."""

    id: str  # unique, unlike the client's request_id
    request: Request  # with the model's sampling defaults filled in
    prompt: tuple[int, ...]
    max_tokens: int  # the request's, or what the context leaves if that is less
    prediction: tuple[int, ...] = ()
    progress: tuple[Progress, ...] = ()  # one per choice when the job is resumed, else empty
    layout: AnswerLayout | None = None  # set if the answer may have a thought or calls; the gateway parses them
    unenforced: tuple[str, ...] = ()  # what the grammar leaves out of the tools' schemas
    grammar: str = ""  # the request's constraint in llguidance's form, tried under the guard
    scored: int = 0  # when the job is resumed, the `prompt_logprobs` that were received
    first_id: str = ""  # if a client has resumed it, the id that it had in its first gateway


class FinishReason(IntEnum):
    """Numbered as on the wire."""

    STOP = 1
    LENGTH = 2


class Origin(IntEnum):
    """How a token came about. Numbered as on the wire."""

    ACCEPTED = 1  # a proposal that the target accepted
    RECOVERED = 2  # drawn after a rejection
    BONUS = 3  # drawn after the last acceptance, or with nothing proposed


@dataclass(frozen=True, slots=True)
class Logprob:
    token_id: int
    logprob: float
    token: bytes
    top: tuple["Logprob", ...] = ()
    rank: int = 0  # 1 plus the number of likelier tokens; 0 if it is not known


@dataclass(slots=True)
class Piece:
    """More of one choice's answer, with more to come. The counts are this piece's own, not totals."""

    job_id: str
    text: str = ""
    token_ids: tuple[int, ...] = ()
    index: int = 0
    logprobs: tuple[Logprob, ...] = ()  # one per token, if the request asks
    origins: tuple[Origin, ...] = ()  # one per token, from an engine that speculates
    drafted_tokens: int = 0
    cached_tokens: int = 0
    target_steps: int = 1  # 0 where an earlier piece of this job has counted the same pass
    # The next of the prompt's, in choice 0, before the job's first token.
    prompt_logprobs: tuple[Logprob, ...] = field(default=(), kw_only=True)


@dataclass(slots=True)
class Finished(Piece):
    """The last piece of one choice. A job is over when all its choices are."""

    reason: FinishReason = FinishReason.STOP
    matched_stop: str = ""


@dataclass(slots=True)
class Failed:
    """The end of a whole job. Nothing more comes for any of its choices."""

    job_id: str
    error: RequestError


Output = Piece | Finished | Failed


@dataclass(slots=True)
class EngineStats:
    """What an engine may tell about itself through an optional `stats()` method."""

    device: str = "cpu"
    device_memory_bytes: int = 0
    used_blocks: int = 0  # of `BLOCK_SIZE` tokens, by which the router places requests and scales
    total_blocks: int = 0
    fork_failures: int = 0  # since the start
    preemptions: int = 0  # since the start
    registry: dict[str, str] = field(default_factory=dict)  # `Registry.fingerprints()`
    self_draft: bool = False  # whether it drafts with a copy of its target
    arithmetic: str = ""  # any text that changes when its seeded answers may, for `system_fingerprint`
    max_sequences: int = 0  # choices that it runs at once now, which a lack of memory lowers; 0 if it does not say


class Engine(Protocol):
    """One thread makes every call, and calls `step` only while a job is unfinished."""

    honours: ClassVar[frozenset[str]]  # the fields of `Request` that it obeys; the others are refused
    can_resume: ClassVar[bool]  # whether it goes on from `Job.progress`

    def setup(self, config: EngineConfig) -> None:
        """Load whatever is needed, or raise `StartupError`."""

    def add(self, job: Job) -> None:
        """Take a job, without blocking. A `RequestError` raised here fails that job alone."""

    def abort(self, job_id: str) -> None:
        """Drop a job and free what it holds. An unknown id is no error."""

    def step(self) -> list[Output]:
        """Do a bounded amount of work. The list may be empty, as in the middle of a long prompt."""
