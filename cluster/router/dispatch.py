"""Which attempt goes to which worker, and when. Plain Python: no Ray, no clock."""

from collections.abc import Iterable, Sequence
from itertools import count
from typing import TypeVar

from tandem.cluster.messages import Attempt, State, WorkerStats
from tandem.cluster.outbox import Outbox
from tandem.cluster.router.affinity import PrefixIndex
from tandem.cluster.router.queue import RequestQueue

# Each choice that runs on a worker adds as much to its cost as prefilling this many tokens.
TOKENS_PER_CHOICE = 128
FULL_KV = 0.95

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
        self._capacity = capacity
        self._prefixes = PrefixIndex()
        self._last_assignment = 0

    @property
    def is_isolating(self) -> bool:
        return len(self.attempts) == 1 and next(iter(self.attempts.values())).isolated

    def has_room(self, attempt: Attempt) -> bool:
        if not self.attempts:
            return True
        full = self.stats.used_blocks > FULL_KV * self.stats.total_blocks
        return not (full or self.is_isolating) and self.choices + attempt.choices <= self._capacity

    def cost(self, attempt: Attempt) -> tuple[int, int]:
        return self.choices * TOKENS_PER_CHOICE - self._prefixes.cached_tokens(attempt.prefixes), self._last_assignment

    def assign(self, attempt: Attempt) -> None:
        self.attempts[attempt.id] = attempt._replace(job=b"", prefixes=())
        self.choices += attempt.choices
        self._prefixes.add(attempt.prefixes)
        self._last_assignment = next(_assignments)
        self.outbox.submit(attempt)

    def release(self, attempt_id: str) -> None:
        self.choices -= self.attempts.pop(attempt_id).choices


AnyWorker = TypeVar("AnyWorker", bound=WorkerState)


def serving(workers: Iterable[AnyWorker]) -> list[AnyWorker]:
    """The workers that take requests. One that is draining does so only while there is no other."""
    workers = list(workers)
    ready = [worker for worker in workers if worker.state == State.READY]
    return ready or [worker for worker in workers if worker.state == State.DRAINING]


class Dispatcher:
    def __init__(self) -> None:
        self._queue = RequestQueue()
        self._isolated: dict[str, Attempt] = {}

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
        while first := next(iter(self._queue), None):
            with_room = [worker for worker in available if worker.has_room(first)]
            if not with_room:
                break
            costs = [worker.cost(first) for worker in with_room]
            best = with_room[costs.index(min(costs))]
            self._queue.take(first)
            best.assign(first)
            placed.append((first.id, best))
        return placed
