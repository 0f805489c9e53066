"""A gateway's connection to a model's router. It replaces a dead or frozen router, and resubmits every request."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from itertools import count
from typing import Any, NoReturn

import ray
from ray.exceptions import ActorUnavailableError, RayError

from tandem.cluster.deployment_config import DeploymentConfig
from tandem.cluster.gateway.stream import Stream
from tandem.cluster.messages import Attempt, Cause, Commands, OutputBatch, Overview, PollResult, Returned
from tandem.cluster.outbox import Outbox
from tandem.cluster.router.standby import RouterElection
from tandem.cluster.runtime.deployment import Deployment
from tandem.cluster.tasks import HeartbeatTimer, in_thread, race
from tandem.workers.errors import Overloaded, RequestError, StartupError, TandemError, Unavailable

log = logging.getLogger(__name__)

HEAD_TIMEOUT = 15.0  # seconds for Ray's head to answer, unless the heartbeat timeout is longer
START_TIMEOUT = 60.0  # seconds for a new router's process to come up
MAX_FAILED_STARTS = 5
# gRPC takes in at most one new call per turn of the event loop, so turns must stay short however much is relayed.
STREAMS_PER_TURN = 4
STANDBY_DELAY = 0.5  # seconds to wait before starting a standby, so that resubmitted streams get the head's CPU first
STANDBY_RECHECK = 10.0  # seconds between looks at whether the standby is gone, or a resize calls for one


class Stopped(TandemError):
    """The deployment was taken down on purpose."""


class _SessionExpired(Exception):
    """The router has detached this gateway, because its heartbeat timed out. The gateway must attach again."""


class RouterLink:
    def __init__(self, deployment: Deployment, config: DeploymentConfig, label: str = "") -> None:
        """`label` names the model in the log."""
        self.config = config
        self._label = label and f"{label}: "
        self.serving = False
        self.on_change: Callable[[], None] = lambda: None  # called when `serving` has changed
        self.routers_lost = 0
        self.weights = ""  # `fingerprint` of the model; a gateway without its files learns it from the router
        self._deployment = deployment
        self._expected: asyncio.Future[dict[str, str]] = asyncio.get_running_loop().create_future()
        self._election = RouterElection(config)
        self._has_served = asyncio.Event()
        self._router: Any = None
        self._session = ""
        self._last_session = ""
        self._attached = asyncio.Event()
        self._reconfigured = asyncio.Event()
        self._streams: dict[str, Stream] = {}  # by attempt id
        self._outbox = Outbox()
        self._heartbeat = HeartbeatTimer()

    @property
    def has_served(self) -> bool:
        return self._has_served.is_set()

    def expect(self, registry: dict[str, str], weights: str) -> None:
        """Name the processors and the weights that workers must have. No worker is ready before this."""
        self.weights = weights or self.weights
        self._expected.set_result(registry)

    def reconfigure(self, config: DeploymentConfig) -> None:
        """Take a config of the same generation, and pass it on to the router."""
        if config.serial > self.config.serial:
            self.config = config
            self._reconfigured.set()

    def submit(self, attempt: Attempt, stream: Stream) -> None:
        self._streams[attempt.id] = stream
        self._outbox.submit(attempt)

    def cancel(self, attempt_id: str) -> None:
        if self._streams.pop(attempt_id, None):
            self._outbox.cancel(attempt_id)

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
            self._router = await self._call_head(self._election.current)
            self._session = ""
            reason = await self._run_session()
            failed_starts = 0 if self._session else failed_starts + 1
            self._attached.clear()
            self._set_serving(False)
            await self._check_deployment()
            if failed_starts == MAX_FAILED_STARTS:
                raise StartupError(f"the router does not start on Ray's head ({reason}): is Tandem installed there?")
            level = logging.WARNING if self.has_served else logging.INFO
            log.log(level, "%sthe router is lost with %d request(s): %s", self._label, len(self._streams), reason)
            self.routers_lost += 1
            streams, self._streams = self._streams, {}
            self._outbox.clear()
            for stream in streams.values():
                stream.recover(Cause.ROUTER_LOST, "the router was lost")

    async def detach(self) -> None:
        """End the session now, so that the router need not wait for its heartbeat to time out."""
        if self._attached.is_set():
            with contextlib.suppress(RayError, TimeoutError):
                await asyncio.wait_for(self._router.detach.remote(self._session), 2)

    async def _call_head(self, call: Callable[..., Any], *arguments: Any) -> Any:
        timeout, began = max(HEAD_TIMEOUT, self.config.heartbeat_timeout), time.monotonic()
        answer = in_thread(call, *arguments)
        with contextlib.suppress(RayError):
            await race(asyncio.shield(answer), HeartbeatTimer().exceeds(lambda: timeout))
            if answer.done():
                return answer.result()
        raise Unavailable(f"Ray's head is lost: no answer in {time.monotonic() - began:.0f} s")

    async def _run_session(self) -> str:
        """One session with one router. Returns why it ended."""
        self._heartbeat.reset()
        try:
            await race(self._relay(), self._heartbeat.exceeds(self._timeout))
        except _SessionExpired:
            return "it has not heard from this gateway for too long"
        except RayError as error:
            if isinstance(error, ActorUnavailableError):  # dead or only unreachable: the next call shows which
                await asyncio.sleep(0.05 if self._session else 1)
            else:
                self._election.mark_dead(self._router)
            last_line = str(error).strip().splitlines()[-1][:200]
            return "its process ended" if self._session else last_line
        self._election.mark_dead(self._router)
        await self._call_head(ray.kill, self._router)
        return f"it has been silent for {self._timeout():g} s"

    def _timeout(self) -> float:
        return self.config.heartbeat_timeout if self._session else max(START_TIMEOUT, self.config.heartbeat_timeout)

    async def _relay(self) -> None:
        await self._router.reconfigure.remote(self.config)
        if (version := await self._router.start.remote()) != self.config.version:
            raise StartupError(f"Ray's head has Tandem {version}, and this gateway {self.config.version}: install one")
        self._session = self._last_session = await self._router.attach.remote(self._last_session)
        self._heartbeat.reset()
        self._attached.set()
        await race(self._poll(), self._send_commands(), self._send_configs(), self._keep_standby(), self._watch_head())

    async def _send_configs(self) -> NoReturn:
        while True:
            await self._reconfigured.wait()
            self._reconfigured.clear()
            await self._router.reconfigure.remote(self.config)

    async def _keep_standby(self) -> NoReturn:
        await self._has_served.wait()  # until then, model loading needs the CPU
        await asyncio.sleep(STANDBY_DELAY)
        while True:
            placement = self.config.placement
            if not placement.is_private or placement.max_workers > 1:  # even an idle process slows a lone local worker
                with contextlib.suppress(RayError):
                    await in_thread(self._election.prepare_standby)
            await asyncio.sleep(STANDBY_RECHECK)

    async def _watch_head(self) -> None:
        """Ray takes a minute to notice a lost head. A private Ray is not polled, to leave its CPU to the engine."""
        while not self.config.placement.is_private:
            await asyncio.sleep(HEAD_TIMEOUT / 3)
            await self._check_deployment()
        await asyncio.Future()

    async def _check_deployment(self) -> None:
        if not await self._call_head(self._deployment.is_current):
            raise Stopped(f"deployment {self._deployment.name!r} was stopped")

    async def _send_commands(self) -> NoReturn:
        await self._router.expect.remote(await asyncio.shield(self._expected), self.weights)
        await self._outbox.run(self._send)

    async def _send(self, number: int, commands: Commands) -> None:
        refused: list[str] | None = await self._router.send.remote(self._session, number, commands)
        if refused is None:
            raise _SessionExpired
        for attempt_id in refused:
            if stream := self._streams.pop(attempt_id, None):
                stream.fail(Overloaded(f"the queue is full, at max_queue of {self.config.max_queue}: try again later"))
        for attempt_id in commands:
            if stream := self._streams.get(attempt_id):
                stream.admit()

    async def _poll(self) -> NoReturn:
        numbers = count(1)
        while True:
            result: PollResult | None = await self._router.poll.remote(self._session, next(numbers))
            if result is None:
                raise _SessionExpired
            self._heartbeat.reset()
            for level, text in result.logs:
                log.log(level, "%s%s", self._label, text)
            self.weights = self.weights or result.weights
            self._set_serving(result.serving)
            # Grouped, so that when this gateway falls behind, a stream's output batches become one message.
            by_attempt: dict[str, list[OutputBatch | Returned]] = {}
            for item in result.items:
                by_attempt.setdefault(item.id, []).append(item)
            for delivered, items in enumerate(by_attempt.values(), 1):
                for item in items:
                    if isinstance(item, OutputBatch):
                        self._deliver(item)
                    elif stream := self._streams.pop(item.id, None):
                        stream.admit()
                        stream.recover(item.cause, item.detail)
                if delivered % STREAMS_PER_TURN == 0:
                    await asyncio.sleep(0)

    def _deliver(self, batch: OutputBatch) -> None:
        if stream := (self._streams.pop if batch.last else self._streams.get)(batch.id, None):
            try:
                stream.receive(batch)
            except Exception as error:  # a third-party engine may put anything in a piece
                log.exception("an engine's output cannot be read")
                stream.fail(RequestError(f"the engine's output cannot be read: {type(error).__name__}"))

    def _set_serving(self, serving: bool) -> None:
        if serving != self.serving:
            self.serving = serving
            self._has_served.set()
            self.on_change()
