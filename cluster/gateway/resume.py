"""Resuming a stream in any gateway, from what its client has received. No server stores anything for it.

Each part of a stream ends with a resume token. That and the client's token ids are the stream's `JobProgress`, from
which `Failover` goes on as it does after a lost worker. The token is not signed, so none of it is trusted: the request
is prepared as any other, the history is held to the job's limits here, and to its grammar on the worker. The token's
checksums only keep a client's mistake from becoming an answer with a gap or a repeat.
"""

import hashlib
import struct
import time
import zlib
from array import array
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Self

from tandem.cluster.answer import JobProgress, Received, Usage
from tandem.cluster.gateway.failover import attempt_id, split_attempt_id
from tandem.workers import limits
from tandem.workers.errors import InvalidRequest
from tandem.workers.processors.grammar.guard import client_left
from tandem.workers.protocol import Job, Piece, Progress
from tandem.workers.request import Request

if TYPE_CHECKING:
    from tandem.workers.frontend.chat.parser import AnswerParser
    from tandem.workers.frontend.preprocessor import Preprocessor

FORMAT = 1
# The format; digests of the model and of the prompt; the first job's id; when its template was rendered; the job and
# the number of the attempt that gave the part.
_HEAD = struct.Struct("<B8s8s16sQ16sI")
# Then 8 counts; for each choice its tokens, its characters and whether it has ended; and a checksum of the token ids.
_COUNTS = 8
_SEAL_BYTES = 4  # last, a checksum of all that
_MICROSECOND = timedelta(microseconds=1)
_REPLAY_TOKENS = 64  # that a parser reads between two looks at the clock


def digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=8).digest()


def sealed(body: bytes) -> bytes:
    return body + zlib.crc32(body).to_bytes(_SEAL_BYTES)


def _prompt_digest(job: Job) -> bytes:
    return digest(array("I", job.prompt).tobytes())


def _tail(choices: int) -> str:
    return f"{_COUNTS + 2 * choices}I{choices}?I"


class _IdChecksum:
    """Of the token ids of all choices. They only grow, so each is read once."""

    def __init__(self, choices: int) -> None:
        self._read, self._sums = [0] * choices, array("I", [0] * choices)

    def __call__(self, token_ids: Iterable[Sequence[int]]) -> int:
        for index, ids in enumerate(token_ids):
            if (read := self._read[index]) < len(ids):
                self._read[index], self._sums[index] = len(ids), zlib.crc32(array("I", ids[read:]), self._sums[index])
        return zlib.crc32(self._sums)


class TokenWriter:
    """Makes the resume tokens of one stream. It runs for every part, so all that is constant is packed once."""

    def __init__(self, job: Job, model_digest: Callable[[], bytes], rendered_at: datetime) -> None:
        """`model_digest` is called with the first part: the weights may not be known until a worker is ready."""
        self._job, self._model_digest, self._rendered_at = job, model_digest, rendered_at
        self._format, self._checksum = f"<{_HEAD.size}s{_tail(job.request.n)}", _IdChecksum(job.request.n)
        self._attempt, self._head = "", b""

    def __call__(self, progress: JobProgress, attempt: str) -> bytes:
        if attempt != self._attempt:
            self._attempt, self._head = attempt, self._pack_head(attempt)
        usage = progress.usage
        body = struct.pack(
            self._format,
            self._head,
            progress.scored,
            usage.cached_tokens,
            usage.drafted_tokens,
            usage.accepted_tokens,
            usage.target_steps,
            usage.migrations,
            usage.reasoning_tokens,
            usage.resumes,
            *map(len, progress.token_ids),
            *progress.text_lengths,
            *progress.ended,
            self._checksum(progress.token_ids),
        )
        return sealed(body)

    def _pack_head(self, attempt: str) -> bytes:
        job, (job_id, number) = self._job, split_attempt_id(attempt)
        first_id, moment = bytes.fromhex(job.first_id or job.id), (self._rendered_at - datetime.min) // _MICROSECOND
        digests = self._model_digest(), _prompt_digest(job)
        return _HEAD.pack(FORMAT, *digests, first_id, moment, bytes.fromhex(job_id), number)


@dataclass(frozen=True, slots=True)
class History:
    """What a client says that it has received."""

    model_digest: bytes
    prompt_digest: bytes
    first_id: str
    rendered_at: datetime
    last_attempt: str  # which may still run, for a gateway that is lost
    scored: int
    usage: Usage
    choices: tuple[Progress, ...]
    checksum: int  # that the choices' token ids must have

    @classmethod
    def read(cls, received: Received, request: Request) -> Self:
        """Raises `InvalidRequest` unless the token is whole, and fits the request's choices and their token ids."""
        token, n = received.resume_token, request.n
        tail = struct.Struct(f"<{_tail(n)}")
        malformed = InvalidRequest(
            f"must be that of the last message received, unchanged, from a stream with this request's n of {n} "
            f"(got {len(token)} bytes)",
            "resume_token",
        )
        if len(token) != _HEAD.size + tail.size + _SEAL_BYTES or token != sealed(token[:-_SEAL_BYTES]):
            raise malformed
        version, model_digest, prompt_digest, first_id, moment, job_id, number = _HEAD.unpack_from(token)
        *numbers, checksum = tail.unpack_from(token, _HEAD.size)
        # The counts go on growing, and must still fit 32 bits.
        if version != FORMAT or max(numbers) >= 2**31 or moment > (datetime.max - datetime.min) // _MICROSECOND:
            raise malformed
        scored, cached, drafted, accepted, steps, migrations, reasoning, resumes = numbers[:_COUNTS]
        counts, text_lengths, ended = (numbers[_COUNTS + n * part :][:n] for part in range(3))
        if strays := [index for index in received.token_ids if index >= n]:
            raise InvalidRequest(f"each index must be below n, {n} (got {strays[0]})", "choices")
        ids = [tuple(received.token_ids.get(index, ())) for index in range(n)]
        for index, count in enumerate(counts):
            if len(ids[index]) != count:
                text = f"choice {index} had {count} token ids when resume_token was sent (got {len(ids[index])})"
                raise InvalidRequest(text, "choices")
        if all(ended):
            raise InvalidRequest("every choice has ended, so there is nothing to resume", "resume_token")
        usage = Usage(0, cached, sum(counts), drafted, accepted, steps, migrations, reasoning, resumes + 1)
        choices = tuple(map(Progress, ids, text_lengths, ended))
        rendered_at, attempt = datetime.min + moment * _MICROSECOND, attempt_id(job_id.hex(), number)
        return cls(model_digest, prompt_digest, first_id.hex(), rendered_at, attempt, scored, usage, choices, checksum)

    def restore(self, preprocessor: "Preprocessor", job: Job) -> JobProgress:
        """The job as far as the client has it. Raises `InvalidRequest`. It can take a while: keep it off a loop.

        The job keeps its new id, since the router may still hold the attempts of a gateway that was lost.
        """
        self._check(preprocessor, job)
        job = replace(job, first_id=self.first_id)
        parsers = preprocessor.parsers(job)
        _replay(parsers, self.choices)
        progress = JobProgress(job, parsers)
        progress.restore(self.choices, self.scored, replace(self.usage, prompt_tokens=len(job.prompt)))
        return progress

    def _check(self, preprocessor: "Preprocessor", job: Job) -> None:
        if _prompt_digest(job) != self.prompt_digest:
            raise InvalidRequest("must be the one that began the stream (got one with another prompt)", "request")
        for index, choice in enumerate(self.choices):
            most = job.max_tokens if choice.finished else max(0, job.max_tokens - 1)
            if len(choice.token_ids) > most:
                text = f"choice {index} can have at most {most} token ids, by max_tokens and the context"
                raise InvalidRequest(f"{text} (got {len(choice.token_ids)})", "choices")
            preprocessor.check_ids("choices", choice.token_ids)
        if _IdChecksum(len(self.choices))(choice.token_ids for choice in self.choices) != self.checksum:
            raise InvalidRequest("must hold the token ids that were received, each choice's own in order", "choices")
        due = 0 if job.request.prompt_logprobs is None else len(job.prompt)
        has_output = any(choice.token_ids or choice.finished for choice in self.choices)
        if self.scored > due or (has_output and self.scored < due):
            text = f"the request gives {due} prompt_logprobs before any token, and the stream had {self.scored}"
            raise InvalidRequest(text, "resume_token")


def _replay(parsers: Sequence["AnswerParser"], choices: Sequence[Progress]) -> None:
    """Bring each parser to where it was, so that it holds back the same text and is inside the same call."""
    deadline, left = time.thread_time() + limits.MAX_REPLAY_SECONDS, client_left.get()
    for index, (parser, choice) in enumerate(zip(parsers, choices, strict=False)):
        if choice.finished:
            continue
        if choice.text_length and not choice.token_ids:
            raise InvalidRequest("a thought or a call can be resumed only from token ids (got none)", "choices")
        for start in range(0, len(choice.token_ids), _REPLAY_TOKENS):
            if left and left.is_set():
                raise CancelledError
            if time.thread_time() > deadline:
                raise InvalidRequest(f"must be parsed within {limits.MAX_REPLAY_SECONDS} s of CPU time", "choices")
            try:
                parser.read(Piece("", token_ids=choice.token_ids[start : start + _REPLAY_TOKENS]))
            except Exception:  # the parser of calls relies on their grammar, which no worker has checked yet
                raise InvalidRequest(f"choice {index} breaks the grammar of its tools", "choices") from None
