"""The router actor: it queues and places attempts, and relays outputs. A gateway can resend all that it holds."""

import asyncio
import logging
import os
import time
import uuid
from collections import deque
from dataclasses import dataclass, field

import tandem
from tandem.cluster.deployment_config import DeploymentConfig
from tandem.cluster.messages import Cause, Commands, LogLine, OutputBatch, Overview, PollResult, Returned, State
from tandem.cluster.router.dispatch import Dispatcher, WorkerState, serving
from tandem.cluster.router.supervisor import Supervisor
from tandem.cluster.router.worker_link import WorkerLink
from tandem.cluster.tasks import HeartbeatTimer, wait_for

log = logging.getLogger(__name__)

TICK_SECONDS = 1.0


@dataclass(slots=True)
class _Session:
    """One gateway's session: what its next poll will return."""

    items: list[OutputBatch | Returned] = field(default_factory=list)
    logs: deque[LogLine] = field(default_factory=lambda: deque(maxlen=200))
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    heartbeat: HeartbeatTimer = field(default_factory=HeartbeatTimer)
    sends: int = 0
    polls: int = 0


class Router:
    """An async actor. `send` and `poll` return None for a session that it does not know, and for a repeat."""

    def __init__(self, config: DeploymentConfig) -> None:
        self._config = config
        self._supervisor = Supervisor(config, self)
        self._dispatcher = Dispatcher()
        self._sessions: dict[str, _Session] = {}
        self._owners: dict[str, _Session] = {}  # by attempt id, waiting or placed
        self._placed: dict[str, WorkerState] = {}  # by attempt id, once placed
        self._queued_at: dict[str, float] = {}  # by attempt id, while it waits
        self._waited: dict[str, float] = {}  # by attempt id, from then until its first output
        self._serving = False
        self._last_served = time.monotonic()
        self._supervision: asyncio.Task[None] | None = None

    async def start(self) -> str:
        """Start supervising workers, unless it already does. Returns the release that runs here."""
        if self._supervision is None and tandem.__version__ == self._config.version:
            self._last_served = time.monotonic()  # a standby may have waited for days
            self._supervision = asyncio.create_task(self._supervise())
        return tandem.__version__

    async def reconfigure(self, config: DeploymentConfig) -> None:
        """Take new bounds for the workers' number and the queue. The workers themselves stay as they are.

        A gateway may lag behind a change, so an older config is ignored. A standby has the config of its birth:
        call this before `start`.
        """
        if config.serial > self._config.serial:
            self._config = config
            self._supervisor.reconfigure(config)

    async def attach(self, previous: str) -> str:
        """A new session's id. The gateway's previous one ends, so that its attempts do not run beside their copies."""
        await self.detach(previous)
        session_id = uuid.uuid4().hex
        self._sessions[session_id] = _Session()
        self._sessions[session_id].changed.set()
        return session_id

    async def expect(self, registry: dict[str, str], weights: str) -> None:
        """Fingerprints of the processors and the weights that workers must have. None gets a request before this."""
        await self._supervisor.adopted.wait()
        self._supervisor.registry = registry
        self._supervisor.weights = weights or self._supervisor.weights
        for link in self._supervisor.links:
            self._supervisor.check_compatibility(link)
        self.dispatch()

    async def detach(self, session_id: str) -> None:
        if session := self._sessions.pop(session_id, None):
            for attempt_id in [attempt_id for attempt_id, owner in self._owners.items() if owner is session]:
                self._cancel(attempt_id)
            session.changed.set()
            self.dispatch()

    async def send(self, session_id: str, number: int, commands: Commands) -> list[str] | None:
        """Returns the attempts that the queue has no room for."""
        if (session := self._sessions.get(session_id)) is None or number <= session.sends:
            return None
        session.sends = number
        refused = []
        for attempt_id, attempt in commands.items():
            if attempt is None:
                self._cancel(attempt_id)
                continue
            if self._owners.get(attempt.replaces, session) is not session:
                # A lost gateway's attempt would run until its heartbeat timed out. A live gateway submits it again.
                self._return(attempt.replaces, Cause.HANDOVER, "its stream was resumed through another gateway")
            self._owners[attempt_id] = session
            self._queued_at[attempt_id] = time.monotonic()
            self._dispatcher.add(attempt)
            self.dispatch()
            full = len(self._dispatcher) > self._config.max_queue
            if full and not attempt.resumed and attempt_id not in self._placed:
                self._cancel(attempt_id)
                refused.append(attempt_id)
        self.dispatch()
        return refused

    async def poll(self, session_id: str, number: int) -> PollResult | None:
        if (session := self._sessions.get(session_id)) is None or number <= session.polls:
            return None
        session.polls = number
        session.heartbeat.reset()
        await wait_for(session.changed, self._config.poll_seconds)
        result = PollResult(session.items, self._serving, list(session.logs), self._supervisor.weights)
        session.items = []
        session.logs.clear()
        session.changed.clear()
        return result

    async def overview(self) -> Overview:
        return self._supervisor.overview(queued=len(self._dispatcher))

    def deliver(self, link: WorkerLink, batches: list[OutputBatch]) -> None:
        for batch in batches:
            if batch.id in link.attempts:
                waited = self._waited.pop(batch.id, None)
                self._enqueue(batch if waited is None else batch._replace(queue_seconds=waited))
                link.mark_started(batch.id)
                if batch.last:
                    link.release(batch.id)
                    del self._placed[batch.id], self._owners[batch.id]

    def return_attempts(self, link: WorkerLink, cause: Cause, detail: str) -> None:
        """Return a worker's attempts to their gateways, after every output that it has delivered."""
        for attempt_id in list(link.attempts):
            self._return(attempt_id, cause, detail)

    def log(self, level: int, text: str) -> None:
        for session in self._sessions.values():
            session.logs.append(LogLine(level, text))
            session.changed.set()

    def dispatch(self) -> None:
        """Dispatch what can start now, and wake the gateways if `serving` has changed."""
        if not self._supervisor.pings:
            for attempt_id, worker in self._dispatcher.dispatch(self._supervisor.links):
                self._placed[attempt_id] = worker
                self._waited[attempt_id] = time.monotonic() - self._queued_at.pop(attempt_id)
        if self._serving != bool(serving(self._supervisor.links)):
            self._serving, self._last_served = not self._serving, time.monotonic()
            for session in self._sessions.values():
                session.changed.set()

    def _enqueue(self, item: OutputBatch | Returned) -> None:
        session = self._owners[item.id]
        session.items.append(item)
        session.changed.set()

    def _return(self, attempt_id: str, cause: Cause, detail: str) -> None:
        self._enqueue(Returned(attempt_id, cause, detail))
        self._cancel(attempt_id)

    def _cancel(self, attempt_id: str) -> None:
        for table in (self._owners, self._queued_at, self._waited):
            table.pop(attempt_id, None)
        self._dispatcher.discard(attempt_id)
        if worker := self._placed.pop(attempt_id, None):
            worker.release(attempt_id)
            worker.outbox.cancel(attempt_id)

    async def _supervise(self) -> None:
        try:
            await self._supervisor.adopt()
            while True:
                await self._supervisor.reconcile(self._dispatcher.waiting())
                for session_id, session in list(self._sessions.items()):
                    if session.heartbeat.elapsed() > self._config.heartbeat_timeout:
                        await self.detach(session_id)
                self._fail_queue_in_outage()
                await asyncio.sleep(TICK_SECONDS)
        except Exception:
            log.exception("the router cannot supervise its workers")
            os._exit(1)  # a gateway starts another, which adopts them

    def _fail_queue_in_outage(self) -> None:
        workers = self._supervisor.overview().workers  # with those yet to be started, which may be compatible
        if workers and all(worker.state == State.REFUSED for worker in workers):
            why = f"every worker is refused: {workers[0].detail}"
        elif not self._serving and time.monotonic() - self._last_served > self._config.outage_timeout:
            why = f"no worker has been ready for {self._config.outage_timeout:g} s"
        else:
            return
        for attempt in self._dispatcher.waiting():
            self._return(attempt.id, Cause.OUTAGE, why)
