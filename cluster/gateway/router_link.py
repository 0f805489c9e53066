"""A gateway's line to the router. It outlives any one router: a dead or frozen one is replaced, and told all again."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import Callable
from typing import Any, NoReturn

import ray
from ray.exceptions import ActorUnavailableError, RayError

from tandem.cluster.gateway.stream import Stream
from tandem.cluster.messages import Cause, Mail, Orders, Overview, Parcel, Plan, Returned, Ticket
from tandem.cluster.outbox import Courier
from tandem.cluster.router.standby import Succession
from tandem.cluster.runtime.deployment import Deployment
from tandem.cluster.tasks import Silence, in_thread, race
from tandem.workers.errors import Overloaded, RequestError, StartupError, TandemError, Unavailable

log = logging.getLogger(__name__)

HEAD_PATIENCE = 15.0  # seconds for Ray's head to answer, unless the heartbeat timeout is longer
START_PATIENCE = 60.0  # seconds for a new router's process to come up
MOST_FAILED_STARTS = 5
# gRPC takes in at most one new call per turn of the event loop, so turns must stay short however much is relayed.
STREAMS_PER_TURN = 4
STANDBY_DELAY = 0.5  # seconds in which streams that have just been recovered have the head's cores


class Stopped(TandemError):
    """The deployment was taken down on purpose."""


class _SessionOver(Exception):
    """The router has given this gateway up for dead."""


class RouterLink:
    def __init__(self, deployment: Deployment, plan: Plan) -> None:
        self.plan = plan
        self.serving = False
        self.on_change: Callable[[], None] = lambda: None  # called when `serving` has changed
        self.routers_lost = 0
        self._deployment = deployment
        self._registry: asyncio.Future[dict[str, str]] = asyncio.get_running_loop().create_future()
        self._succession = Succession(plan)
        self._has_served = asyncio.Event()
        self._router: Any = None
        self._session = ""
        self._attached = asyncio.Event()
        self._streams: dict[str, Stream] = {}  # by ticket id
        self._courier = Courier()
        self._silence = Silence()

    def expect(self, registry: dict[str, str]) -> None:
        """Name the processors that workers must have. No worker is ready before this."""
        self._registry.set_result(registry)

    def submit(self, ticket: Ticket, stream: Stream) -> None:
        self._streams[ticket.id] = stream
        self._courier.submit(ticket)

    def cancel(self, ticket_id: str) -> None:
        if self._streams.pop(ticket_id, None):
            self._courier.cancel(ticket_id)

    async def overview(self, seconds: float) -> Overview:
        with contextlib.suppress(RayError, TimeoutError):
            async with asyncio.timeout(seconds):
                await self._attached.wait()
                return await self._router.overview.remote()
        raise Unavailable("the router is being replaced: try again")

    async def run(self) -> NoReturn:
        """Relay until the deployment is stopped or Ray's head is lost."""
        failed_starts = 0
        while True:
            self._router = await self._ask_head(self._succession.current)
            self._session = ""
            reason = await self._talk()
            failed_starts = 0 if self._session else failed_starts + 1
            self._attached.clear()
            self._set_serving(False)
            await self._check_deployment()
            if failed_starts == MOST_FAILED_STARTS:
                raise StartupError(f"the router does not start on Ray's head ({reason}): is Tandem installed there?")
            level = logging.WARNING if self._has_served.is_set() else logging.INFO
            log.log(level, "the router is lost with %d request(s): %s", len(self._streams), reason)
            self.routers_lost += 1
            streams, self._streams = self._streams, {}
            self._courier.clear()
            for stream in streams.values():
                stream.recover(Cause.ROUTER_LOST, "the router was lost")

    async def leave(self) -> None:
        """Spare the router the wait for this gateway's silence."""
        if self._attached.is_set():
            with contextlib.suppress(RayError, TimeoutError):
                await asyncio.wait_for(self._router.detach.remote(self._session), 2)

    async def _ask_head(self, call: Callable[..., Any], *arguments: Any) -> Any:
        patience, began = max(HEAD_PATIENCE, self.plan.heartbeat_timeout), time.monotonic()
        answer = in_thread(call, *arguments)
        with contextlib.suppress(RayError):
            await race(asyncio.shield(answer), Silence().exceeds(lambda: patience))
            if answer.done():
                return answer.result()
        raise Unavailable(f"Ray's head is lost: no answer in {time.monotonic() - began:.0f} s")

    async def _talk(self) -> str:
        """One session with one router. Returns why it ended."""
        self._silence.reset()
        try:
            await race(self._relay(), self._silence.exceeds(self._patience))
        except _SessionOver:
            return "it has not heard from this gateway for too long"
        except RayError as error:
            if isinstance(error, ActorUnavailableError):  # dead, or just out of reach: the next call will tell
                await asyncio.sleep(0.05 if self._session else 1)
            else:
                self._succession.bury(self._router)
            last_line = str(error).strip().splitlines()[-1][:200]
            return "its process ended" if self._session else last_line
        self._succession.bury(self._router)
        await self._ask_head(ray.kill, self._router)
        return f"it has been silent for {self._patience():g} s"

    def _patience(self) -> float:
        return self.plan.heartbeat_timeout if self._session else max(START_PATIENCE, self.plan.heartbeat_timeout)

    async def _relay(self) -> None:
        session = uuid.uuid4().hex
        if (version := await self._router.start.remote()) != self.plan.version:
            raise StartupError(f"Ray's head has Tandem {version}, and this gateway {self.plan.version}: install one")
        await self._router.attach.remote(session)
        self._session = session
        self._silence.reset()
        self._attached.set()
        await race(self._listen(), self._order(), self._keep_standby(), self._watch_head())

    async def _keep_standby(self) -> None:
        await self._has_served.wait()  # until then the cores are better spent on loading
        await asyncio.sleep(STANDBY_DELAY)
        if not self.plan.placement.is_solitary:
            await self._ask_head(self._succession.prepare_standby)
        await asyncio.Future()

    async def _watch_head(self) -> None:
        """Ray itself waits a minute for a head that has gone. On a private Ray the question is not worth the CPU."""
        while not self.plan.placement.is_private:
            await asyncio.sleep(HEAD_PATIENCE / 3)
            await self._check_deployment()
        await asyncio.Future()

    async def _check_deployment(self) -> None:
        if not await self._ask_head(self._deployment.stands):
            raise Stopped(f"deployment {self._deployment.name!r} was stopped")

    async def _order(self) -> NoReturn:
        await self._router.expect.remote(await asyncio.shield(self._registry))
        await self._courier.run(self._send)

    async def _send(self, orders: Orders) -> None:
        refused: list[str] | None = await self._router.send.remote(self._session, orders)
        if refused is None:
            raise _SessionOver
        for ticket_id in refused:
            if stream := self._streams.pop(ticket_id, None):
                stream.fail(Overloaded(f"the queue is full, at max_queue of {self.plan.max_queue}: try again later"))
        for ticket_id in orders:
            if stream := self._streams.get(ticket_id):
                stream.admit()

    async def _listen(self) -> NoReturn:
        while True:
            mail: Mail | None = await self._router.poll.remote(self._session)
            if mail is None:
                raise _SessionOver
            self._silence.reset()
            for level, text in mail.notes:
                log.log(level, "%s", text)
            self._set_serving(mail.serving)
            # When this gateway falls behind, a stream's parcels are taken together, and leave as one message.
            by_ticket: dict[str, list[Parcel | Returned]] = {}
            for item in mail.items:
                by_ticket.setdefault(item.id, []).append(item)
            for count, items in enumerate(by_ticket.values(), 1):
                for item in items:
                    if isinstance(item, Parcel):
                        self._deliver(item)
                    elif stream := self._streams.pop(item.id, None):
                        stream.admit()
                        stream.recover(item.cause, item.detail)
                if count % STREAMS_PER_TURN == 0:
                    await asyncio.sleep(0)

    def _deliver(self, parcel: Parcel) -> None:
        if stream := (self._streams.pop if parcel.last else self._streams.get)(parcel.id, None):
            try:
                stream.receive(parcel)
            except Exception as error:  # an engine of someone else's may put anything in a piece
                log.exception("an engine's output cannot be read")
                stream.fail(RequestError(f"the engine's output cannot be read: {type(error).__name__}"))

    def _set_serving(self, serving: bool) -> None:
        if serving != self.serving:
            self.serving = serving
            self._has_served.set()
            self.on_change()
