"""One request, as its gateway holds it from admission to the last token, through any number of workers."""

import asyncio
import pickle
import time
from collections import deque
from collections.abc import AsyncIterable, Callable
from dataclasses import replace
from typing import Protocol, Self

from tandem.cluster.answer import Answer, Ledger, join
from tandem.cluster.gateway.metrics import Metrics
from tandem.cluster.messages import Cause, Parcel, Ticket
from tandem.cluster.router.affinity import prefix_hashes
from tandem.workers import limits
from tandem.workers.errors import DeadlineExceeded, InvalidRequest, RequestError, Unavailable
from tandem.workers.protocol import Failed, Job, Output, Piece

# A request whose workers die twice before it gets this many tokens further is run alone until it does.
CLEARING_TOKENS = 16
DEATHS_TO_SUSPECT = 2
DEATHS_ALONE_TO_FAIL = 2

# With this many tokens and logprobs unread, a request leaves its worker until its client has caught up.
MOST_UNREAD = 8192
_PART_WEIGHT = 4


class Line(Protocol):
    """What a stream needs of the router."""

    def submit(self, ticket: Ticket, stream: "Stream") -> None: ...

    def cancel(self, ticket_id: str) -> None: ...


class Stream:
    """The parts of one answer. Close it: that is what stops the work of a request which is given up."""

    def __init__(
        self,
        job: Job,
        line: Line,
        metrics: Metrics,
        on_close: Callable[["Stream"], None],
        *,
        can_resume: bool = True,
        arrived: float | None = None,
    ) -> None:
        self.job = job
        self.request_id = job.request.request_id
        self.ledger = Ledger(job)
        self.code = ""  # the name of the gRPC status that it closed with
        self.arrived = time.monotonic() if arrived is None else arrived
        self.first_token_at = self.last_token_at = 0.0
        self._line, self._metrics, self._on_close, self._can_resume = line, metrics, on_close, can_resume
        self._prefixes = prefix_hashes(job.prompt)
        self._ticket_id: str | None = None  # None: over, or parked until the client catches up
        self._attempts = 0
        self._admitted = False
        self._worker_id = ""
        self._deaths = 0  # since the request was last cleared
        self._cleared_at = 0  # the count of tokens that clears it
        self._unread: deque[Answer] = deque()
        self._unread_weight = 0
        self._error: RequestError | None = None
        self._news = asyncio.Event()
        self._expiry: asyncio.TimerHandle | None = None

    async def start(self) -> None:
        """Return once the router has taken the request in, or raise its refusal."""
        self._submit()
        while not self._admitted:
            if self._error:
                raise self._error
            await self._wait()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Answer:
        while not self._unread:
            if self._error:
                raise self._error
            if self.ledger.finished or self.code:
                raise StopAsyncIteration
            if self._ticket_id is None:
                self._submit()
            await self._wait()
        self._stop_expiry()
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
            complete = self.ledger.finished and not self._unread
            self.code = self._error.code if self._error else "OK" if complete else unfinished
            self._withdraw()
            self._stop_expiry()
            self._unread.clear()
            self._news.set()
            self._on_close(self)

    def admit(self) -> None:
        if not self._admitted:
            self._admitted = True
            self._news.set()

    def fail(self, error: RequestError) -> None:
        """End the stream, after the parts that it holds."""
        if not (self._error or self.ledger.finished):
            self._error = error
            self._withdraw()
            self._news.set()

    def receive(self, parcel: Parcel) -> None:
        self.admit()
        if parcel.last:
            self._ticket_id = None
        behind = self._unread_weight > MOST_UNREAD
        outputs: list[Output] = pickle.loads(parcel.outputs)
        if pieces := [output for output in outputs if isinstance(output, Piece)]:
            self._record(pieces, parcel.worker_id)
        if isinstance(outputs[-1], Failed):
            self.fail(outputs[-1].error)
        elif self._deaths and self.ledger.usage.completion_tokens >= self._cleared_at:
            was_alone, self._deaths = self._deaths >= DEATHS_TO_SUSPECT, 0
            if was_alone and self._can_resume and self._ticket_id:
                self._withdraw()
                self._submit()
        if behind and self._can_resume and self._ticket_id:
            self._withdraw()
            self._metrics.parked += 1
        if self._unread and (behind or not self._ticket_id) and not self._expiry:
            self._expiry = asyncio.get_running_loop().call_later(limits.MAX_UNREAD_SECONDS, self._expire)

    def recover(self, cause: Cause, detail: str) -> None:
        """The ticket is void: go on from what has been received, if that is possible and safe."""
        self._ticket_id = None
        if cause == Cause.WORKER_LOST:
            self._deaths += 1
            self._cleared_at = self.ledger.usage.completion_tokens + CLEARING_TOKENS
        if cause == Cause.OUTAGE:
            self.fail(Unavailable(f"no worker can answer: {detail}"))
        elif self.ledger.started and not self._can_resume:
            self.fail(Unavailable(f"the answer was cut off ({detail}), and this engine cannot resume it: ask again"))
        elif self._deaths >= DEATHS_TO_SUSPECT + DEATHS_ALONE_TO_FAIL:
            self.fail(RequestError(f"this request took down its worker each time, also when run alone: {detail}"))
        else:
            if cause != Cause.ROUTER_LOST:  # then it may well go on where it was, or never have left the queue
                self._count_migration(cause)
            self._submit()

    def _expire(self) -> None:
        self._error = DeadlineExceeded(f"the client read nothing of its answer for {limits.MAX_UNREAD_SECONDS} s")
        self.close()

    def _stop_expiry(self) -> None:
        if self._expiry:
            self._expiry.cancel()
            self._expiry = None

    def _record(self, pieces: list[Piece], worker_id: str) -> None:
        if self._worker_id not in ("", worker_id):
            self._count_migration(Cause.HANDOVER)
        self._worker_id = worker_id
        part = self.ledger.record(pieces, worker_id)
        self.last_token_at = time.monotonic()
        if not self.first_token_at:
            self.first_token_at = self.last_token_at
            self._metrics.time_to_first_token.observe(self.first_token_at - self.arrived)
        self._metrics.count_pieces(pieces)
        per_token = 1 if self.job.request.logprobs is None else 2 + self.job.request.logprobs
        self._unread_weight += _PART_WEIGHT + per_token * sum(len(piece.token_ids) for piece in pieces)
        self._unread.append(part)
        self._news.set()

    def _count_migration(self, cause: Cause) -> None:
        self._worker_id = ""
        self.ledger.usage.migrations += 1
        self._metrics.migrations[cause] += 1

    def _submit(self) -> None:
        self._attempts += 1
        self._ticket_id = f"{self.job.id}.{self._attempts}"
        job = replace(self.ledger.remainder(), id=self._ticket_id)
        ticket = Ticket(
            id=job.id,
            job=pickle.dumps(job),
            choices=job.request.n - sum(progress.finished for progress in job.progress),
            prompt_tokens=len(job.prompt),
            prefixes=self._prefixes,
            resumed=self._admitted,
            alone=self._deaths >= DEATHS_TO_SUSPECT,
        )
        self._line.submit(ticket, self)

    def _withdraw(self) -> None:
        if self._ticket_id:
            self._line.cancel(self._ticket_id)
            self._ticket_id = None

    async def _wait(self) -> None:
        self._news.clear()
        await self._news.wait()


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
                "ask for it as a stream, or lower n, max_tokens or logprobs"
            )
    return join(held)
