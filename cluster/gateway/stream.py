"""One request in its gateway: its unread output, back-pressure, and the attempts that `Failover` makes for it."""

import asyncio
import pickle
import time
from collections import deque
from collections.abc import AsyncIterable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from tandem.cluster.answer import Answer, JobProgress, join
from tandem.cluster.gateway.failover import Failover
from tandem.cluster.gateway.metrics import Metrics
from tandem.cluster.messages import Cause, OutputBatch
from tandem.workers import limits
from tandem.workers.errors import DeadlineExceeded, InvalidRequest, Overloaded, RequestError
from tandem.workers.protocol import Failed, Job, Output, Piece

if TYPE_CHECKING:
    from tandem.cluster.gateway.router_link import RouterLink

# With this many tokens and logprobs unread, a request leaves its worker until its client has caught up.
MAX_UNREAD = 8192
_PART_WEIGHT = 4  # what a buffered part costs besides its tokens, counted in tokens
_KEPT_ATTEMPTS = 32


@dataclass(slots=True)
class AttemptTimes:
    """By `time.monotonic`, for a trace. The worker and its times are known only from the attempt's first output."""

    submitted: float
    placed: float = 0.0
    first_token: float = 0.0
    ended: float = 0.0
    worker_id: str = ""
    outcome: str = ""


class Stream:
    """Iterates over the parts of one answer. Closing it cancels a request that is still running."""

    def __init__(
        self,
        job: Job,
        router: "RouterLink",
        metrics: Metrics,
        on_close: Callable[["Stream"], None],
        *,
        can_resume: bool = True,
        arrived: float | None = None,
        parked: "dict[Stream, None] | None" = None,
        model: str = "",
        progress: JobProgress | None = None,
        fingerprint: Callable[[str], str] = str,
        resume_token: Callable[[JobProgress, str], bytes] | None = None,
        replaces: str = "",
    ) -> None:
        """`parked` is the gateway's: its streams that wait only for their clients, oldest first.

        `progress` has the job's parsers, and for a resumed stream what its client has already; it then `replaces`
        the attempt that gave that. `fingerprint` makes `system_fingerprint` of a worker's arithmetic.
        """
        self._fingerprint, self._resume_token = fingerprint, resume_token
        self._parked = {} if parked is None else parked
        self.job = job
        self.request_id = job.request.request_id
        self.progress = progress or JobProgress(job)
        self.code = ""  # the name of the gRPC status that it closed with
        self.prepared = time.monotonic()
        self.arrived = self.prepared if arrived is None else arrived
        self.first_token_at = self.last_token_at = 0.0
        self.attempts: deque[AttemptTimes] = deque(maxlen=_KEPT_ATTEMPTS)
        self._model, self._model_metrics = model, metrics.of(model)
        self._is_resumed = self.progress.started
        self._last_heard = ""  # the id of the attempt that gave the newest output in this gateway
        self._router, self._metrics, self._on_close, self._can_resume = router, metrics, on_close, can_resume
        self._failover = Failover(self.progress, can_resume, replaces)
        self._attempt_id: str | None = None  # None: ended, or parked until the client catches up
        self._admitted = False
        self._worker_id = ""
        self._unread: deque[Answer] = deque()
        self._unread_weight = 0
        self._token_weight = 1 if job.request.logprobs is None else 2 + job.request.logprobs
        self._score_weight = 1 + (job.request.prompt_logprobs or 0)
        self._error: RequestError | None = None
        self._changed = asyncio.Event()
        self._expiry: asyncio.TimerHandle | None = None

    async def start(self) -> None:
        """Return once the router has admitted the request, or raise its refusal."""
        self._submit()
        while not self._admitted:
            if self._error:
                raise self._error
            self._changed.clear()
            await self._changed.wait()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Answer:
        while not self._unread:
            if self._error:
                raise self._error
            if self.progress.finished or self.code:
                raise StopAsyncIteration
            if self._attempt_id is None:
                self._submit()
            self._changed.clear()
            await self._changed.wait()
        self._stop_expiry()
        self._add_resume_token()
        parts = [self._unread.popleft()]
        while self._unread and self._unread[0].worker_id == parts[0].worker_id:
            parts.append(self._unread.popleft())
        if not self._unread:
            self._unread_weight = 0
        return parts[0] if len(parts) == 1 else join(parts)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self, unfinished: str = "CANCELLED") -> None:
        """`unfinished` is the status to record if the answer was still under way."""
        if not self.code:
            complete = self.progress.finished and not self._unread
            self.code = self._error.code if self._error else "OK" if complete else unfinished
            self._cancel_attempt("cancelled")
            self._stop_expiry()
            self._unread.clear()
            self._changed.set()
            self._count_end()
            self._on_close(self)

    def admit(self) -> None:
        if not self._admitted:
            self._admitted = True
            self._changed.set()

    def fail(self, error: RequestError) -> None:
        """End the stream, after the parts that it holds."""
        if not (self._error or self.progress.finished):
            self._error = error
            self._cancel_attempt("failed")
            self._changed.set()

    def receive(self, batch: OutputBatch) -> None:
        self.admit()
        if batch.queue_seconds is not None:
            self._count_wait(batch.queue_seconds, batch.worker_id)
        behind = self._unread_weight > MAX_UNREAD
        outputs: list[Output] = pickle.loads(batch.outputs)
        if pieces := [output for output in outputs if isinstance(output, Piece)]:
            self._record(pieces, batch)
        if batch.last:
            self._end_attempt("failed" if isinstance(outputs[-1], Failed) else "finished")
        if isinstance(outputs[-1], Failed):
            self.fail(outputs[-1].error)
        elif self._failover.on_progress() and self._can_resume and self._attempt_id:
            self._cancel_attempt("no_longer_isolated")
            self._submit()
        if behind and self._can_resume and self._attempt_id:
            self._cancel_attempt("parked")
            self._metrics.parked += 1
        if self._unread and (behind or not self._attempt_id) and not self._expiry:
            self._park()

    def recover(self, cause: Cause, detail: str) -> None:
        """The current attempt is lost: resubmit the request, or end it."""
        self._end_attempt(cause.value)
        if error := self._failover.on_loss(cause, detail):
            self.fail(error)
        else:
            if cause != Cause.ROUTER_LOST:  # after that, it may stay on its worker, or may still have been queued
                self._count_migration(cause)
            self._submit()

    def _park(self) -> None:
        late = DeadlineExceeded(f"the client read nothing of its answer for {limits.MAX_UNREAD_SECONDS} s")
        self._expiry = asyncio.get_running_loop().call_later(limits.MAX_UNREAD_SECONDS, self._expire, late)
        self._parked[self] = None
        if len(self._parked) > (most := limits.MAX_PARKED_STREAMS):
            reason = f"at most {most} answers may wait unread, and this one had waited longest"
            next(iter(self._parked))._expire(Overloaded(reason))

    def _expire(self, error: RequestError) -> None:
        self._error = error
        self.close()

    def _stop_expiry(self) -> None:
        if self._expiry:
            self._expiry.cancel()
            self._expiry = None
            del self._parked[self]

    def _record(self, pieces: list[Piece], batch: OutputBatch) -> None:
        if self._unread and self._unread[-1].worker_id != batch.worker_id:
            self._add_resume_token()
        if self._worker_id not in ("", batch.worker_id):
            self._count_migration(Cause.HANDOVER)
        self._worker_id, self._last_heard = batch.worker_id, batch.id
        part = self.progress.record(pieces, batch.worker_id, self._fingerprint(batch.arithmetic))
        if not pieces[-1].prompt_logprobs:
            self._time_tokens()
        self._model_metrics.count_pieces(pieces)
        self._unread_weight += _PART_WEIGHT
        for piece in pieces:
            self._unread_weight += self._token_weight * len(piece.token_ids)
            self._unread_weight += self._score_weight * len(piece.prompt_logprobs)
        self._unread.append(part)
        self._changed.set()

    def _add_resume_token(self) -> None:
        """To the newest part, which `progress` ends with. Parts that are joined need only that of their last."""
        if self._resume_token and not (part := self._unread[-1]).usage:
            part.resume_token = part.resume_token or self._resume_token(self.progress, self._last_heard)

    def _count_wait(self, seconds: float, worker_id: str) -> None:
        attempt = self.attempts[-1]
        attempt.placed, attempt.worker_id = attempt.submitted + seconds, worker_id
        if not self._last_heard:
            self._model_metrics.queue_time.observe(seconds)

    def _time_tokens(self) -> None:
        """A pause for a failover counts as latency. One in which the request waited for its own client does not."""
        now, attempt = time.monotonic(), self.attempts[-1]
        if not self.first_token_at:
            self.first_token_at = now
            if not self._is_resumed:
                self._metrics.time_to_first_token.observe(now - self.arrived)
                self._model_metrics.time_to_first_token.observe(now - self.arrived)
        elif attempt.first_token or self.attempts[-2].outcome != "parked":
            self._model_metrics.inter_token_latency.observe(now - self.last_token_at)
        self.last_token_at, attempt.first_token = now, attempt.first_token or now

    def _count_end(self) -> None:
        """The usage of a resumed stream is in part its client's word, so no metric is taken from it."""
        usage, totals = self.progress.usage, self._model_metrics.usage
        self._metrics.count_end(self.code, self._model)
        if self._last_heard:
            totals.prompt_tokens += usage.prompt_tokens
            totals.cached_tokens += 0 if self._is_resumed else usage.cached_tokens
            totals.resumes += self._is_resumed
        later_tokens, seconds = (
            usage.completion_tokens / self.job.request.n - 1,
            self.last_token_at - self.first_token_at,
        )
        if self.code == "OK" and later_tokens > 0 and seconds > 0 and not self._is_resumed:
            self._metrics.time_per_token.observe(seconds / later_tokens)
            self._model_metrics.time_per_token.observe(seconds / later_tokens)

    def _count_migration(self, cause: Cause) -> None:
        self._worker_id = ""
        self.progress.usage.migrations += 1
        self._metrics.migrations[cause] += 1

    def _submit(self) -> None:
        # A client's resume is not yet admitted, so it has no place in the queue that a new request would not get.
        attempt = self._failover.next_attempt(resumed=self._admitted)
        self.attempts.append(AttemptTimes(time.monotonic()))
        self._attempt_id = attempt.id
        self._router.submit(attempt, self)

    def _cancel_attempt(self, outcome: str) -> None:
        if self._attempt_id:
            self._router.cancel(self._attempt_id)
            self._end_attempt(outcome)

    def _end_attempt(self, outcome: str) -> None:
        self._attempt_id = None
        self.attempts[-1].ended, self.attempts[-1].outcome = time.monotonic(), outcome


async def read_whole(parts: AsyncIterable[Answer], *streams: Stream) -> Answer:
    """`parts`, which come from `streams`, as one answer. Its size is known only as it grows, so it is checked then."""
    held, size = [], 0
    async for part in parts:
        held.append(part)
        if (size := size + part.size) > limits.MAX_WHOLE_ANSWER:
            for stream in streams:
                stream.close(InvalidRequest.code)
            raise InvalidRequest(
                f"a whole answer holds at most {limits.MAX_WHOLE_ANSWER} tokens and logprobs, and this one has more: "
                "ask for it as a stream, or lower n, max_tokens, logprobs or prompt_logprobs"
            )
    return join(held)
