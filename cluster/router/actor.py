"""The router actor: it queues and places tickets, and relays outputs. It holds nothing that a gateway cannot resend."""

import asyncio
import logging
import os
import time
from collections import deque
from dataclasses import dataclass, field

import tandem
from tandem.cluster.messages import Cause, Mail, Note, Orders, Overview, Parcel, Plan, Returned, State
from tandem.cluster.router.dispatch import Dispatcher, Seat, serving
from tandem.cluster.router.supervisor import Pool
from tandem.cluster.router.worker_link import WorkerLink
from tandem.cluster.tasks import Silence, wait_for

log = logging.getLogger(__name__)

TICK_SECONDS = 1.0


@dataclass(slots=True)
class _Mailbox:
    """One gateway's session."""

    items: list[Parcel | Returned] = field(default_factory=list)
    notes: deque[Note] = field(default_factory=lambda: deque(maxlen=200))
    news: asyncio.Event = field(default_factory=asyncio.Event)
    silence: Silence = field(default_factory=Silence)


class Router:
    """An async actor. `send` and `poll` return None for a session that it does not know."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._pool = Pool(plan, self)
        self._dispatcher = Dispatcher()
        self._mailboxes: dict[str, _Mailbox] = {}
        self._owners: dict[str, _Mailbox] = {}  # by ticket id, waiting or placed
        self._seats: dict[str, Seat] = {}  # by ticket id, once placed
        self._serving = False
        self._last_served = time.monotonic()
        self._supervisor: asyncio.Task[None] | None = None

    async def start(self) -> str:
        """Begin to keep workers, if it has not yet. Returns the release that runs here."""
        if self._supervisor is None and tandem.__version__ == self._plan.version:
            self._last_served = time.monotonic()  # a standby may have waited for days
            self._supervisor = asyncio.create_task(self._supervise())
        return tandem.__version__

    async def attach(self, session: str) -> None:
        self._mailboxes[session] = _Mailbox()
        self._mailboxes[session].news.set()

    async def expect(self, registry: dict[str, str]) -> None:
        """The fingerprints of the processors that workers must have. None gets a request before this call."""
        await self._pool.adopted.wait()
        self._pool.registry = registry
        for link in self._pool.links:
            self._pool.judge(link)
        self.advance()

    async def detach(self, session: str) -> None:
        if mailbox := self._mailboxes.pop(session, None):
            for ticket_id in [ticket_id for ticket_id, owner in self._owners.items() if owner is mailbox]:
                self._cancel(ticket_id)
            mailbox.news.set()
            self.advance()

    async def send(self, session: str, orders: Orders) -> list[str] | None:
        """Returns the tickets that the queue has no room for."""
        if (mailbox := self._mailboxes.get(session)) is None:
            return None
        refused = []
        for ticket_id, ticket in orders.items():
            if ticket is None:
                self._cancel(ticket_id)
                continue
            self._owners[ticket_id] = mailbox
            self._dispatcher.add(ticket)
            self.advance()
            if len(self._dispatcher) > self._plan.max_queue and not ticket.resumed and ticket_id not in self._seats:
                self._cancel(ticket_id)
                refused.append(ticket_id)
        self.advance()
        return refused

    async def poll(self, session: str) -> Mail | None:
        if (mailbox := self._mailboxes.get(session)) is None:
            return None
        mailbox.silence.reset()
        await wait_for(mailbox.news, self._plan.poll_seconds)
        mail = Mail(mailbox.items, self._serving, list(mailbox.notes))
        mailbox.items = []
        mailbox.notes.clear()
        mailbox.news.clear()
        return mail

    async def overview(self) -> Overview:
        pool = self._pool
        return Overview(os.getpid(), len(self._dispatcher), pool.views(), pool.lost, pool.start_failure)

    def deliver(self, link: WorkerLink, parcels: list[Parcel]) -> None:
        for parcel in parcels:
            if parcel.id in link.tickets:
                self._post(parcel)
                if parcel.last:
                    link.release(parcel.id)
                    del self._seats[parcel.id], self._owners[parcel.id]

    def recall(self, link: WorkerLink, cause: Cause, detail: str) -> None:
        """Give a worker's tickets back to their gateways, behind every output that it has delivered."""
        for ticket_id in list(link.tickets):
            self._post(Returned(ticket_id, cause, detail))
            self._cancel(ticket_id)

    def note(self, level: int, text: str) -> None:
        for mailbox in self._mailboxes.values():
            mailbox.notes.append(Note(level, text))
            mailbox.news.set()

    def advance(self) -> None:
        """Start what can start, and tell the gateways if workers have come or gone."""
        if not self._pool.roll_calls:
            self._seats.update(self._dispatcher.dispatch(self._pool.links))
        if self._serving != bool(serving(self._pool.links)):
            self._serving, self._last_served = not self._serving, time.monotonic()
            for mailbox in self._mailboxes.values():
                mailbox.news.set()

    def _post(self, item: Parcel | Returned) -> None:
        mailbox = self._owners[item.id]
        mailbox.items.append(item)
        mailbox.news.set()

    def _cancel(self, ticket_id: str) -> None:
        self._owners.pop(ticket_id, None)
        self._dispatcher.discard(ticket_id)
        if seat := self._seats.pop(ticket_id, None):
            seat.release(ticket_id)
            seat.courier.cancel(ticket_id)

    async def _supervise(self) -> None:
        try:
            await self._pool.adopt()
            while True:
                await self._pool.tend(sum(ticket.choices for ticket in self._dispatcher.waiting()))
                for session, mailbox in list(self._mailboxes.items()):
                    if mailbox.silence.read() > self._plan.heartbeat_timeout:
                        await self.detach(session)
                self._end_hopeless_waits()
                await asyncio.sleep(TICK_SECONDS)
        except Exception:
            log.exception("the router cannot keep its workers")
            os._exit(1)  # a gateway starts another, which adopts them

    def _end_hopeless_waits(self) -> None:
        workers = self._pool.views()  # one that is only due is still a hope
        if workers and all(worker.state == State.REFUSED for worker in workers):
            why = f"every worker is refused: {workers[0].detail}"
        elif not self._serving and time.monotonic() - self._last_served > self._plan.outage_timeout:
            why = f"no worker has been ready for {self._plan.outage_timeout:g} s"
        else:
            return
        for ticket in self._dispatcher.waiting():
            self._post(Returned(ticket.id, Cause.OUTAGE, why))
            self._cancel(ticket.id)
