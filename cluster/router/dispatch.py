"""Which attempt goes to which worker, and when. Plain Python: no Ray, no clock."""

import math
from collections.abc import Iterable, Sequence
from itertools import count
from typing import TypeVar

from tandem.cluster.messages import Attempt, State, WorkerStats
from tandem.cluster.outbox import Outbox
from tandem.cluster.router.affinity import PrefixIndex
from tandem.cluster.router.footprint import Footprint
from tandem.cluster.router.queue import RequestQueue
from tandem.workers.protocol import BLOCK_SIZE

# Each choice that runs on a worker adds as much to its cost as prefilling this many tokens.
TOKENS_PER_CHOICE = 128
HELD_PER_TOKEN = 16  # and so many tokens in its KV cache, which every step reads, as much as prefilling one
FULL_KV = 0.95
MOST_OVERTAKES = 32  # after these, the worker that is kept for a waiting attempt takes no other

_assignments = count(1)


class WorkerState:
    """One worker, as far as routing is concerned."""

    def __init__(self, worker_id: str, capacity: int) -> None:
        self.id = worker_id
        self.state = State.STARTING
        self.unresponsive = False  # it has missed a ping, and has not reported since
        self.stats = WorkerStats()
        self.attempts: dict[str, Attempt] = {}
        self.choices = 0
        self.outbox = Outbox()
        self._configured_capacity = capacity
        self._prefixes = PrefixIndex()
        self._last_assignment = 0
        self._footprint = Footprint()
        self._grown = 0  # tokens that its last report showed beyond the footprint: those of the answers so far
        self._prefills: dict[str, int] = {}  # the tokens to compute, by attempt that has no output yet
        self._prefill_tokens = 0

    @property
    def capacity(self) -> int:
        """The choices that it may be given. An engine may run fewer than configured, as when it lacks memory."""
        return min(self._configured_capacity, self.stats.max_sequences or self._configured_capacity)

    @property
    def pool_tokens(self) -> float:
        """The tokens that it may be given. An engine that reports no blocks has no such limit."""
        return FULL_KV * BLOCK_SIZE * self.stats.total_blocks or math.inf

    @property
    def tokens(self) -> int:
        return self._footprint.tokens + self._grown if self.attempts else 0

    @property
    def load(self) -> float:
        """1 when it is full, of choices or of tokens."""
        return max(self.choices / self.capacity, self.tokens / self.pool_tokens)

    def observe(self, stats: WorkerStats) -> None:
        self.stats, self._grown = stats, max(0, BLOCK_SIZE * stats.used_blocks - self._footprint.tokens)

    @property
    def is_isolating(self) -> bool:
        return len(self.attempts) == 1 and next(iter(self.attempts.values())).isolated

    def has_room(self, attempt: Attempt) -> bool:
        if not self.attempts:
            return True
        if self.is_isolating or self.choices + attempt.choices > self.capacity:
            return False
        return self.tokens + self._footprint.more_for(attempt) <= self.pool_tokens

    def cost(self, attempt: Attempt) -> tuple[int, int]:
        """In tokens of prefill. A prefix that the worker has, or is computing, is neither computed nor waited for."""
        cached = self._prefixes.cached_tokens(attempt.prefixes)
        running = self.choices * TOKENS_PER_CHOICE + self.tokens // HELD_PER_TOKEN
        return running + max(0, self._prefill_tokens - cached) - cached, self._last_assignment

    def assign(self, attempt: Attempt) -> None:
        self.attempts[attempt.id] = attempt._replace(job=b"")
        self.choices += attempt.choices
        self._footprint.add(attempt)
        prefill = attempt.prompt_tokens + attempt.output_tokens - self._prefixes.cached_tokens(attempt.prefixes)
        self._prefills[attempt.id] = prefill
        self._prefill_tokens += prefill
        self._prefixes.add(attempt.prefixes)
        self._last_assignment = next(_assignments)
        self.outbox.submit(attempt)

    def mark_started(self, attempt_id: str) -> None:
        self._prefill_tokens -= self._prefills.pop(attempt_id, 0)

    def release(self, attempt_id: str) -> None:
        attempt = self.attempts.pop(attempt_id)
        self.mark_started(attempt_id)
        self.choices -= attempt.choices
        self._footprint.remove(attempt)


AnyWorker = TypeVar("AnyWorker", bound=WorkerState)


def serving(workers: Iterable[AnyWorker]) -> list[AnyWorker]:
    """The workers that take requests. One that is draining does so only while there is no other."""
    workers = list(workers)
    ready = [worker for worker in workers if worker.state == State.READY]
    return ready or [worker for worker in workers if worker.state == State.DRAINING]


def demand(workers: Sequence[WorkerState], waiting: Sequence[Attempt], capacity: int) -> tuple[float, float]:
    """The load that runs and the load that waits, in choices. Whatever fills a worker counts as `capacity`."""
    pool = min((worker.pool_tokens for worker in workers), default=math.inf)
    queued = Footprint()
    for attempt in waiting:
        queued.add(attempt)
    running = sum(
        max(capacity * worker.choices / worker.capacity, capacity * worker.tokens / worker.pool_tokens)
        for worker in workers
    )
    return running, max(sum(attempt.choices for attempt in waiting), capacity * queued.tokens / pool)


class Dispatcher:
    def __init__(self) -> None:
        self._queue = RequestQueue()
        self._isolated: dict[str, Attempt] = {}
        self._overtaken: dict[str, int] = {}  # by waiting attempt: how often another took the worker kept for it

    def __len__(self) -> int:
        return len(self._queue) + len(self._isolated)

    def waiting(self) -> list[Attempt]:
        return [*self._isolated.values(), *self._queue]

    def add(self, attempt: Attempt) -> None:
        if attempt.isolated:
            self._isolated[attempt.id] = attempt
        else:
            self._queue.add(attempt)

    def discard(self, attempt_id: str) -> None:
        self._isolated.pop(attempt_id, None)
        self._overtaken.pop(attempt_id, None)
        self._queue.discard(attempt_id)

    def dispatch(self, workers: Sequence[WorkerState]) -> list[tuple[str, WorkerState]]:
        """Assign every attempt that can start now."""
        placed: list[tuple[str, WorkerState]] = []
        if not len(self):
            return placed
        available = [worker for worker in serving(workers) if not worker.unresponsive]
        # An isolated attempt may crash its worker, so at most half of the workers hold one.
        slots = max(1, len(available) // 2) - sum(worker.is_isolating for worker in workers)
        for attempt in list(self._isolated.values())[: max(0, slots)]:
            shared = [worker for worker in available if not worker.is_isolating]
            worker = min(shared, key=lambda worker: worker.choices, default=None)
            if worker and not worker.attempts:
                worker.assign(self._isolated.pop(attempt.id))
                placed.append((attempt.id, worker))
            elif worker:
                available.remove(worker)  # give it no more until it is empty: a starting worker may never be ready
        while available and (found := self._next(available)):
            attempt, worker = found
            self._queue.take(attempt)
            self._overtaken.pop(attempt.id, None)
            worker.assign(attempt)
            placed.append((attempt.id, worker))
        return placed

    def _next(self, workers: list[WorkerState]) -> tuple[Attempt, WorkerState] | None:
        """The first attempt that fits, and its cheapest worker.

        The emptiest worker is kept for the first attempt that fits nowhere. Those behind it run on the others, and on
        that one too if they must, but only `MOST_OVERTAKES` times. So it neither holds them up nor starves.
        """
        blocked, kept = "", None
        for attempt in self._queue.heads():
            with_room = [worker for worker in workers if worker.has_room(attempt)]
            if others := [worker for worker in with_room if worker is not kept]:
                costs = [worker.cost(attempt) for worker in others]
                return attempt, others[costs.index(min(costs))]
            if kept is None:
                blocked, kept = attempt.id, min(workers, key=lambda worker: (worker.is_isolating, worker.load))
            elif with_room and (overtaken := self._overtaken.get(blocked, 0)) < MOST_OVERTAKES:
                self._overtaken[blocked] = overtaken + 1
                return attempt, kept
        return None
