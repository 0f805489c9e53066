"""Which ticket goes to which worker, and when. Plain Python: no Ray, no clock."""

from collections.abc import Iterable, Sequence
from itertools import count
from typing import TypeVar

from tandem.cluster.messages import State, Ticket, Vitals
from tandem.cluster.outbox import Courier
from tandem.cluster.router.affinity import Prefixes
from tandem.cluster.router.queue import Backlog

# Sharing a worker with one more running choice is rated as dear as prefilling this many tokens.
TOKENS_PER_CHOICE = 128
FULL_KV = 0.95

_turns = count(1)


class Seat:
    """One worker, as far as routing is concerned."""

    def __init__(self, worker_id: str, capacity: int) -> None:
        self.id = worker_id
        self.state = State.STARTING
        self.in_doubt = False  # it has missed a roll call, and not been heard since
        self.vitals = Vitals()
        self.tickets: dict[str, Ticket] = {}
        self.choices = 0
        self.courier = Courier()
        self._capacity = capacity
        self._prefixes = Prefixes()
        self._last_turn = 0

    @property
    def on_trial(self) -> bool:
        return len(self.tickets) == 1 and next(iter(self.tickets.values())).alone

    def has_room(self, ticket: Ticket) -> bool:
        if not self.tickets:
            return True
        full = self.vitals.used_blocks > FULL_KV * self.vitals.total_blocks
        return not (full or self.on_trial) and self.choices + ticket.choices <= self._capacity

    def cost(self, ticket: Ticket) -> tuple[int, int]:
        return self.choices * TOKENS_PER_CHOICE - self._prefixes.cached_tokens(ticket.prefixes), self._last_turn

    def assign(self, ticket: Ticket) -> None:
        self.tickets[ticket.id] = ticket._replace(job=b"", prefixes=())
        self.choices += ticket.choices
        self._prefixes.remember(ticket.prefixes)
        self._last_turn = next(_turns)
        self.courier.submit(ticket)

    def release(self, ticket_id: str) -> None:
        self.choices -= self.tickets.pop(ticket_id).choices


AnySeat = TypeVar("AnySeat", bound=Seat)


def serving(seats: Iterable[AnySeat]) -> list[AnySeat]:
    """The workers that take requests. One that is draining does so only while there is no other."""
    seats = list(seats)
    ready = [seat for seat in seats if seat.state == State.READY]
    return ready or [seat for seat in seats if seat.state == State.DRAINING]


class Dispatcher:
    def __init__(self) -> None:
        self._backlog = Backlog()
        self._suspects: dict[str, Ticket] = {}

    def __len__(self) -> int:
        return len(self._backlog) + len(self._suspects)

    def waiting(self) -> list[Ticket]:
        return [*self._suspects.values(), *self._backlog]

    def add(self, ticket: Ticket) -> None:
        if ticket.alone:
            self._suspects[ticket.id] = ticket
        else:
            self._backlog.add(ticket)

    def discard(self, ticket_id: str) -> None:
        self._suspects.pop(ticket_id, None)
        self._backlog.discard(ticket_id)

    def dispatch(self, seats: Sequence[Seat]) -> list[tuple[str, Seat]]:
        """Assign every ticket that can start now."""
        placed: list[tuple[str, Seat]] = []
        if not len(self):
            return placed
        open_seats = [seat for seat in serving(seats) if not seat.in_doubt]
        # A trial may kill its worker, so at most half of the workers hold one.
        trials = max(1, len(open_seats) // 2) - sum(seat.on_trial for seat in seats)
        for ticket in list(self._suspects.values())[: max(0, trials)]:
            seat = min((seat for seat in open_seats if not seat.on_trial), key=lambda seat: seat.choices, default=None)
            if seat and not seat.tickets:
                seat.assign(self._suspects.pop(ticket.id))
                placed.append((ticket.id, seat))
            elif seat:
                open_seats.remove(seat)  # let it run dry: a worker that is starting may never come
        while next_up := self._backlog.first():
            with_room = [seat for seat in open_seats if seat.has_room(next_up)]
            if not with_room:
                break
            costs = [seat.cost(next_up) for seat in with_room]
            best = with_room[costs.index(min(costs))]
            self._backlog.take(next_up)
            best.assign(next_up)
            placed.append((next_up.id, best))
        return placed
